"""`tokentape view`."""

from typing import Annotated

from typer import Argument, Option

from tokentape.terminal import console


def view(
    store: Annotated[str, Argument(help="The folder that the gateway recorded into, or its archive's path or URI.")],
    host: Annotated[str, Option(help="Beyond loopback, --admin-key is needed.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8399,
    admin_key: Annotated[str | None, Option(envvar="TOKENTAPE_ADMIN_KEY", help="The key to sign in with.")] = None,
) -> None:
    """Browse a store: its groups, its conversations, and each stream token by token. No model is needed."""
    from gateway.process import serve_until_signalled
    from tokentape.viewer import running_viewer

    serve_until_signalled(running_viewer(store, host, port, admin_key), lambda url: console.print(f"Open {url}/ui"))
