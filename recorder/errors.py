"""The root of Tokentape's errors. An error takes no argument but its message, so that it survives pickling."""


class TokentapeError(Exception):
    """The base class of every error that Tokentape raises.

    Its only argument is its message, which says what happened and what to do next.
    """


class SetupError(TokentapeError):
    """The model, the engine or a setting doesn't let the gateway start."""


class StoreError(TokentapeError):
    """The store can't be opened, read or written. The message names the file and the cause."""


class DamagedStore(StoreError):
    """Part of the store isn't as it was written."""


def check_key(key: str | None, name: str) -> None:
    """Refuse a key that no header can carry, as when it was saved with a newline. The error doesn't repeat it."""
    if key and not key.isprintable():
        raise SetupError(f"{name} has a line break or another control character.")
