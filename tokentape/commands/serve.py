"""`tokentape serve`."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from gateway.runtime import logs

log = logging.getLogger("tokentape")


def serve(
    model: Annotated[str, Option(help="A Hugging Face name or a folder, for the tokenizer and chat template.")],
    engine: Annotated[
        list[str] | None,
        Option(help="The URL of SGLang or vLLM; repeat it for a pool. By default: the embedded engine."),
    ] = None,
    backend: Annotated[str | None, Option(help="sglang or vllm. By default the engine is asked.")] = None,
    store: Annotated[Path, Option(help="The folder to record into.")] = Path("tape"),
    shard: Annotated[
        int | None, Option(min=0, help="The store's shard to take, and go on with. By default the first free one.")
    ] = None,
    fsync: Annotated[bool, Option("--fsync", help="Make each turn survive power loss too, before its reply.")] = False,
    host: Annotated[str, Option(help="Beyond loopback, --admin-key is needed.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8400,
    advertise: Annotated[
        str | None, Option(help="The host or URL at which agents reach the gateway, if not the trainer's.")
    ] = None,
    admin_key: Annotated[str | None, Option(help="The key of the control routes.")] = None,
    workers: Annotated[int, Option(min=1, help="How many replicas serve turns, on the ports after --port.")] = 1,
    ray: Annotated[bool, Option("--ray", help="Run the replicas as actors on the running Ray cluster.")] = False,
    session_defaults: Annotated[
        str, Option(metavar="JSON", help="Settings for sessions that don't give them, as in POST /sessions.")
    ] = "{}",
    family: Annotated[
        str | None, Option(help="The model's family, or module:attribute for your own. By default: detected.")
    ] = None,
    chat_template: Annotated[Path | None, Option(help="A Jinja file to use instead of the model's template.")] = None,
    context_length: Annotated[
        int | None, Option(min=2, help="Instead of the model's. A smaller one of the engine's still holds.")
    ] = None,
    engine_key: Annotated[str | None, Option(help="The engines' API key.")] = None,
    labels: Annotated[str, Option(metavar="JSON", help="Your own labels, for each turn's provenance.")] = "{}",
    engine_timeout: Annotated[float, Option(min=0.001, help="Seconds that the engine may stay silent.")] = 3600.0,
    keep_alive: Annotated[
        float, Option(min=0.001, help="Seconds before a waiting stream's status line, and between its keep-alives.")
    ] = 10.0,
    drain_timeout: Annotated[float, Option(min=0, help="Seconds that running turns get after SIGTERM.")] = 30.0,
    max_open_sessions: Annotated[int, Option(min=1, help="Further sessions get a 503.")] = 100_000,
    max_running_turns: Annotated[int, Option(min=1, help="Further requests get a 503.")] = 10_000,
    log_format: Annotated[str, Option(help="text or json.")] = "text",
    device: Annotated[str | None, Option(help="Embedded engine: cpu or cuda. By default a GPU, if any.")] = None,
    dtype: Annotated[
        str | None, Option(help="Embedded engine: by default float32 on a CPU, and the model's own on a GPU.")
    ] = None,
    seed: Annotated[int | None, Option(help="Embedded engine: the seed of its sampler.")] = None,
) -> None:
    """Run the gateway. Every flag can also be set as TOKENTAPE_<FLAG>, such as TOKENTAPE_ADMIN_KEY."""
    flags = locals() | {"labels": json_object(labels, "--labels")}
    flags["session_defaults"] = json_object(session_defaults, "--session-defaults")

    from gateway.replicas.front import running_front
    from gateway.runtime.process import serve_until_signalled
    from gateway.server.app import running_gateway
    from gateway.settings import GatewaySettings
    from tokentape.viewer import mount_viewer

    settings = GatewaySettings.from_flags(flags)
    logs.configure(settings.log_format)
    viewer = partial(mount_viewer, store=settings.store, admin_key=settings.admin_key)
    server = running_front(settings, viewer) if settings.has_replicas else running_gateway(settings, extend=viewer)
    serve_until_signalled(server, partial(_announce, settings.store))


def _announce(store: Path, url: str) -> None:
    from recorder.store.shards import unattended_shards

    log.info("Listening on %s and recording into %s. See /ui.", url, store)
    for path in unattended_shards(store):
        log.warning("%s has open sessions and no gateway. More --workers, or --shard, would take it.", path)


def json_object(text: str, flag: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise BadParameter(f"it isn't JSON: {error}", param_hint=flag) from None
    if not isinstance(value, dict):
        raise BadParameter("it has to be a JSON object", param_hint=flag)
    return value
