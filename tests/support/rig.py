"""A real gateway on loopback in front of the scripted engine, and the clients that tests drive it with."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property, partial

import anthropic
import httpx
import openai

from gateway.backends.connect import connect
from gateway.scheduler.policy import Policy
from gateway.server.app import running_gateway
from gateway.settings import GatewaySettings
from gateway.templates.images.runs import ImageRuns
from tests.support.engine import ScriptedEngine
from tests.support.models import link_tokenizer, qwen3
from tests.support.promises import assert_exact_and_once
from tests.support.vision import Eyes
from tokentape.viewer import mount_viewer

STRICT = {"max_retries": 0, "_strict_response_validation": True}  # Replies and events must fit the SDKs' own types.
SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}, "n": {"type": "integer"}}, "required": ["cmd"]}
TOOLS = [{"type": "function", "function": {"name": "bash", "description": "Run a command.", "parameters": SCHEMA}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def results(message, text="ok"):
    return [{"role": "tool", "tool_call_id": call["id"], "content": text} for call in message["tool_calls"]]


def think(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(cmd="ls", name="bash", arguments=None):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments or json.dumps({"cmd": cmd})}}}\n</tool_call>'


async def until(condition, seconds=20):
    """Wait for something that the gateway does in its own time. `condition` may be async."""
    async with asyncio.timeout(seconds):
        while not (await found if asyncio.iscoroutine(found := condition()) else found):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def metric(rig, name):
    return float(re.search(rf"^tokentape_{name} (\S+)", (await rig.http.get("/metrics")).text, re.MULTILINE)[1])


class Agent:
    """One session, from both the harness's side and the trainer's."""

    def __init__(self, rig, created):
        self.rig, self.id, self.key = rig, created["id"], created["api_key"]

    @property
    def url(self):
        return f"{self.rig.url}/sessions/{self.id}/v1"

    @cached_property
    def openai(self):
        return self.rig.closing(openai.AsyncOpenAI(base_url=self.url, api_key=self.key, **STRICT))

    @cached_property
    def anthropic(self):
        base_url = self.url.removesuffix("/v1")
        return self.rig.closing(anthropic.AsyncAnthropic(base_url=base_url, api_key=self.key, **STRICT))

    async def post(self, route="/chat/completions", headers=None, **body):
        headers = {"Authorization": f"Bearer {self.key}", **(headers or {})}
        return await self.rig.http.post(self.url + route, content=json.dumps(body), headers=headers)

    async def chat(self, messages, **body):
        """The reply's message."""
        response = await self.post(messages=messages, **body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["message"]

    async def trajectory(self):
        return (await self.rig.http.get(f"/sessions/{self.id}")).raise_for_status().json()

    async def counters(self):
        return (await self.trajectory())["counters"]

    async def origins(self):
        return [stream["origin"] for stream in (await self.trajectory())["streams"]]

    async def versions(self):
        """Of the last stream: each span's version, or its bounds if it has those."""
        return [span.get("between", span["version"]) for span in (await self.trajectory())["streams"][-1]["versions"]]

    async def engines(self):
        return [turn["provenance"]["replica"] for turn in (await self.trajectory())["turns"]]

    async def uncharged(self):
        return (await self.rig.http.get(f"/sessions/{self.id}/clock")).raise_for_status().json()["uncharged_seconds"]

    async def verdict(self, **body):
        finished = await self.finish(reward=0, **body)
        return finished["outcome"], finished["reason"]

    async def finish(self, **body):
        return (await self.rig.http.post(f"/sessions/{self.id}/finish", json=body)).raise_for_status().json()


class Rig:
    def __init__(self, stack, engine, store, model=None):
        self.engine, self.store, self.model, self._stack = engine, store, model, stack

    def closing(self, client):
        self._stack.push_async_callback(client.close)
        return client

    def attach(self, url, admin_key=None):
        self.url = url
        headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
        self.http = httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=120, verify=False)
        self._stack.push_async_callback(self.http.aclose)

    async def session(self, **settings):
        response = await self.http.post("/sessions", json=settings)
        assert response.status_code == 201, response.text
        return Agent(self, response.json())

    async def control(self, path, /, **body):
        response = await self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    async def another_engine(self, kind="sglang", **settings):
        """Joins the pool. It shares the first engine's log, so that one check covers both."""
        engine = ScriptedEngine(self.engine.vocabulary, kind)
        engine.log, engine.serial, engine.stack = self.engine.log, self.engine.serial, AsyncExitStack()
        await (await self._stack.enter_async_context(engine.stack)).enter_async_context(engine.serving())
        await self.control("/engines", url=engine.url, **settings)
        return engine

    async def trajectories(self):
        listed = (await self.http.get("/sessions", params={"limit": 1000})).json()["sessions"]
        return [(await self.http.get(f"/sessions/{session['id']}")).json() for session in listed]

    async def check(self, **expectations):
        assert_exact_and_once(self.engine.log, await self.trajectories(), **expectations)


def _mount_viewer_on_demand(app, store, admin_key):
    """At the first request that no other route takes. Few tests open a page, and its routes are slow to build."""
    not_found = app.router.default

    async def mount_and_try_again(scope, receive, send):
        app.router.default = not_found
        mount_viewer(app, store, admin_key)
        await app.router(scope, receive, send)

    app.router.default = mount_and_try_again


@asynccontextmanager
async def running_rig(store, model=None, kind="sglang", engine_context=200_000, **settings):
    model = model or qwen3()
    async with AsyncExitStack() as stack:
        engine = ScriptedEngine(model.vocabulary, kind, engine_context)
        if isinstance(model.images, ImageRuns):
            engine.eyes = Eyes(model)
        engine.stack = await stack.enter_async_context(AsyncExitStack())
        await engine.stack.enter_async_context(engine.serving())
        config = GatewaySettings(model=model.files.name, store=store, **({"port": 0, "engine_timeout": 60} | settings))
        policy = Policy(model, config)
        stack.push_async_callback(policy.close)
        await policy.add_engine(engine.url, await connect(engine.url, None, config.engine_timeout))
        rig = Rig(stack, engine, store, model)
        rig.policy = policy
        viewer = partial(_mount_viewer_on_demand, store=store, admin_key=config.admin_key)
        url = await stack.enter_async_context(running_gateway(config, policy, extend=viewer))
        rig.attach(url, config.admin_key)
        yield rig


def quick_rig(store, model=None, **settings):
    """A `running_rig` whose store already has the tokenizer, so that the gateway needn't write and sync 11 MB."""
    model = model or qwen3()
    link_tokenizer(store, model)
    return running_rig(store, model, **settings)
