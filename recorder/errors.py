"""The root of Tokentape's errors. Each takes only its message, so each survives pickling."""


class TokentapeError(Exception):
    """A failure whose message says what happened and what to do next."""


class StoreError(TokentapeError):
    """The store can't be opened, read or written."""


class DamagedStore(StoreError):
    """Part of the store isn't as it was written."""
