"""The `tokentape` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import gc
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from gateway import logs
from gateway.errors import InvalidFlag
from recorder.errors import TokentapeError
from tokentape.commands import checks, data, run, servers, watching

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings={"auto_envvar_prefix": "TOKENTAPE"})(servers.serve)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(checks.check)
app.command()(data.export)
app.command()(checks.audit)
app.command()(watching.report)
app.command()(watching.time)
app.command()(servers.view)
app.command()(watching.show)
app.command()(watching.search)
app.command()(watching.tags)
app.command()(data.prune)
app.command()(servers.demo)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tokentape {version('tokentape')}")
        raise typer.Exit


@app.callback()
def _tokentape(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Record unmodified agents token by token, and hand trainers GRPO groups."""


def main() -> None:
    """Run the command line. A failure that Tokentape can explain is printed as one line, with no traceback."""
    gc.set_threshold(20_000)  # At the usual 700, a quarter of the time of a command's imports goes to collections.
    logs.configure()
    try:
        app(prog_name="tokentape")
    except TokentapeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidFlag) else 1)  # Typer gives 2 for the bad flags that it finds itself.
