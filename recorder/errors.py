"""The root of Tokentape's errors. An error takes no argument but its message, so that it survives pickling."""


class TokentapeError(Exception):
    """The base class of every error that Tokentape raises.

    Its only argument is its message, which says what happened and what to do next.
    """


class StoreError(TokentapeError):
    """The store can't be opened, read or written. The message names the file and the cause."""


class DamagedStore(StoreError):
    """Part of the store isn't as it was written."""
