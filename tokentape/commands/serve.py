"""`tokentape serve`, whose flags are the fields of `GatewaySettings`."""

import gc
import logging
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

from typer import Option

from gateway import logs
from gateway.settings import SETTINGS, GatewaySettings, Setting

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


def _parameter(setting: Setting, default: Any) -> Parameter:
    """Describe a setting to Typer. JSON and choices are passed on as text, so that the settings check them."""
    kind = setting.type
    metavar = None
    if setting.is_json:
        kind = str
        metavar = "JSON"
        default = "{}"
    elif setting.is_repeatable:
        kind = list[str] | None
        default = None
    elif get_origin(kind) is Literal:
        kind = str
    help_text = setting.flag.help
    if setting.flag.range:
        help_text += f" Range: {setting.flag.range}."
    spelling = f"{setting.spelling}/--no-{setting.spelling[2:]}" if default is True else setting.spelling
    option = Option(spelling, help=help_text, metavar=metavar)
    return Parameter(setting.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _signature() -> Signature:
    fields = signature(GatewaySettings).parameters
    return Signature([_parameter(setting, fields[setting.field].default) for setting in SETTINGS.values()])


serve.__signature__ = _signature()  # type: ignore[attr-defined]  # Typer reads a command's flags from its signature.
