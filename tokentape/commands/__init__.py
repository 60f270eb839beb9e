"""The subcommands, and the arguments that several of them take."""

from typing import Annotated

from typer import Argument, Option

Store = Annotated[str, Argument(help="The folder that the gateway recorded into, or its archive's path or URI.")]
EngineKey = Annotated[str | None, Option(envvar="TOKENTAPE_ENGINE_KEY", help="The engine's API key.")]
Policy = Annotated[str | None, Option(help="Only the sessions of this policy.")]
