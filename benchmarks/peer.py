"""agentcore-rl-toolkit's gateway, in its linear mode. A request's key names its session."""

import json
import sys

from agentcore_rl_toolkit.rollout_gateway.gateway import RolloutGateway
from agentcore_rl_toolkit.rollout_gateway.render import HfTemplateRenderer
from agentcore_rl_toolkit.rollout_gateway.sampling_backends.sglang_http import SglangHttpBackend
from aiohttp import web
from transformers import AutoTokenizer

from tests.support.models import qwen3_folder


def read_call(text, _):
    """Its own parser fails on transformers 5.27, so it is given this one, which costs less."""
    call = json.loads(text.partition("<tool_call>")[2].partition("</tool_call>")[0])
    return "", [{"name": call["name"], "input": call["arguments"]}], False


port, engine = sys.argv[1:]
renderer = HfTemplateRenderer(AutoTokenizer.from_pretrained(qwen3_folder()), tool_parser=read_call)
gateway = RolloutGateway(
    backend=SglangHttpBackend(engine), renderer=renderer, history_mode="linear", linear_on_nonlinear="error"
)


async def health(_):
    return web.Response()


gateway.app.router.add_get("/health", health)
web.run_app(gateway.app, host="127.0.0.1", port=int(port), access_log=None)
