"""The engine that runs in the gateway's own process, on transformers. Its modules need the `local` extra."""

from importlib.util import find_spec

from gateway.errors import SetupError


def require_local_extra(user: str) -> None:
    """Raise `SetupError` unless torch and transformers are installed. `user` names the feature that needs them."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise SetupError(f"{user} needs torch and transformers. Install them with: pip install 'tokentape[local]'")
