"""`tokentape show`."""

from typing import Annotated

from typer import Argument, Option


def show(
    store: Annotated[str, Argument(help="The folder that the gateway recorded into, or its archive's path or URI.")],
    session_id: Annotated[str, Argument(metavar="ID", help="The session's id.")],
    turn: Annotated[
        str | None,
        Option(help="Print the stream that holds this turn, given by its number, its id or the id of its reply."),
    ] = None,
) -> None:
    """Print a session: how it ended, its streams, and its main conversation. No model is needed."""
    from recorder.sources import open_source
    from tokentape.viewer.transcript import print_session

    with open_source(store) as opened:
        print_session(opened, session_id, turn)
