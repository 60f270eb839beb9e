"""The commands that start a server: `serve`, whose flags are the fields of `GatewaySettings`, `view` and `demo`."""

import asyncio
import gc
import logging
import time
from functools import partial
from importlib.util import find_spec
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

from typer import Exit, Option

from gateway import logs
from gateway.settings import FLAGS, Flag, GatewaySettings
from recorder.errors import TokentapeError
from tokentape.commands import Store
from tokentape.terminal import console

log = logging.getLogger("tokentape")


def serve(**flags: Any) -> None:
    """Run the gateway. Every flag can also be set as TOKENTAPE_<FLAG>, such as TOKENTAPE_ADMIN_KEY."""
    settings = GatewaySettings.from_flags(flags)

    gc.disable()  # Until it serves. Imports leave no garbage, and looking for it takes a fifth of their time.
    from gateway.launch import running_server
    from gateway.process import serve_until_signalled
    from tokentape.viewer import mount_viewer

    logs.configure(settings.log_format)
    viewer = partial(mount_viewer, store=settings.store, admin_key=settings.admin_key)
    serve_until_signalled(running_server(settings, viewer), partial(_announce, settings.store))


def _announce(store: Path, url: str) -> None:
    from tokentape.viewer import keep_figures_ready

    log.info("Listening on %s and recording into %s. See /ui.", url, store)
    keep_figures_ready(store)


def _parameter(flag: Flag, default: Any) -> Parameter:
    """Describe a setting to Typer. JSON and choices are passed on as text, so that the settings check them."""
    kind = flag.type
    metavar = None
    if get_origin(kind) is dict:
        kind = str
        metavar = "JSON"
        default = "{}"
    elif get_origin(kind) is tuple:
        kind = list[str] | None
        default = None
    elif get_origin(kind) is Literal:
        kind = str
    help_text = flag.help
    if flag.least is not None:
        help_text += f" Range: {flag.range}."
    spelling = f"{flag.spelling}/--no-{flag.spelling[2:]}" if default is True else flag.spelling
    option = Option(spelling, help=help_text, metavar=metavar)
    return Parameter(flag.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _signature() -> Signature:
    fields = signature(GatewaySettings).parameters
    return Signature([_parameter(flag, fields[flag.field].default) for flag in FLAGS.values()])


serve.__signature__ = _signature()  # type: ignore[attr-defined]  # Typer reads a command's flags from its signature.


def view(
    store: Store,
    host: Annotated[str, Option(help="Beyond loopback, --admin-key is needed.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8399,
    admin_key: Annotated[str | None, Option(envvar="TOKENTAPE_ADMIN_KEY", help="The key to sign in with.")] = None,
) -> None:
    """Browse a store: its groups, its conversations, and each stream token by token. No model is needed."""
    from gateway.process import serve_until_signalled
    from tokentape.viewer import running_viewer

    serve_until_signalled(running_viewer(store, host, port, admin_key), lambda url: console.print(f"Open {url}/ui"))


def demo(
    folder: Annotated[Path, Option(help="Each run makes a folder of its own in here.")] = Path("tokentape-demo"),
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Record a small real model playing a game, audit the recording, and export its GRPO groups."""
    if not all(map(find_spec, ("openai", "torch", "transformers"))):
        raise TokentapeError("The demo needs openai, torch and transformers: pip install 'tokentape[local]'")
    from tokentape.demo.tour import tour

    logging.getLogger("tokentape").setLevel(logging.WARNING)

    passed = asyncio.run(tour(model, folder / time.strftime("%Y%m%d-%H%M%S")))
    raise Exit(0 if passed else 1)
