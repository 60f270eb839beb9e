"""How much a caller may send or hold. Each limit is far above what harnesses need. See `docs/operating.md`."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gateway.errors import InvalidRequest, SessionLimit, TooLarge
from recorder.tree import Tree

HEAD_BYTES = 1 << 20
BODY_BYTES = 64 << 20
CONTROL_BODY_BYTES = 1 << 20
BODY_SECONDS = 120
NESTING = 128
JSON_VALUES = 1_000_000
MESSAGES = 20_000
TOOLS = 2048
STOP_STRING_CHARACTERS = 1024

SESSION_TURNS = 10_000
SESSION_FORKS = 1000
SESSION_REQUESTS = 256
SESSION_BODIES_AT_ONCE = 2

SMALL_BODY_BYTES = 2 * JSON_VALUES
"""A value and its comma take two bytes, so a smaller body can't have too many."""

TOO_DEEP = f"The JSON is nested more than {NESTING} levels deep."

_CHUNK_BYTES = 1 << 20
_NOT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b'"[]{},')

_DEPTH_CHANGE = np.zeros(256, np.int8)  # Indexed by byte.
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


def check_shape(document: bytes) -> None:
    """Refuse JSON that is nested too deeply or has too many values.

    The JSON is measured without being decoded, since two bytes of it can take a hundred as Python objects.
    """
    if len(document) <= SMALL_BODY_BYTES and document.count(b"[") + document.count(b"{") <= NESTING:
        return
    depth = 0
    values = 0
    for marks in _brackets_and_commas(document):
        changes = _DEPTH_CHANGE[marks]
        depths = np.cumsum(np.append(depth, changes))
        if depths.max() > NESTING:
            raise InvalidRequest(TOO_DEEP)
        depth = int(depths[-1])
        begins_a_value = (marks == ord(",")) | (changes > 0)
        values += int(np.count_nonzero(begins_a_value))
        if values > JSON_VALUES:
            raise TooLarge.of(f"{JSON_VALUES:,} JSON values")


def _brackets_and_commas(document: bytes) -> Iterator[NDArray[np.uint8]]:
    """The brackets and commas that lie outside JSON's strings, for one chunk of the document at a time."""
    in_string = False
    unfinished_escape = b""
    for start in range(0, len(document), _CHUNK_BYTES):
        chunk = unfinished_escape + document[start : start + _CHUNK_BYTES]
        # Once escaped backslashes and quotes are gone, each remaining quote begins or ends a string.
        chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        unfinished_escape = b"\\" if chunk.endswith(b"\\") else b""
        marks = np.frombuffer(chunk.translate(None, _NOT_PUNCTUATION), np.uint8)
        is_quoted = np.logical_xor.accumulate(np.append(in_string, marks == ord('"')))
        in_string = bool(is_quoted[-1])
        yield marks[~is_quoted[1:]]


def check_count(count: int, limit: int, things: str) -> None:
    """Refuse a request that has more than `limit` of some `things`, such as "messages"."""
    if count > limit:
        raise TooLarge.of(f"{limit:,} {things}, not {count:,}")


def check_room_in(tree: Tree, turns: int, forks: int) -> None:
    """Refuse a request if so many more turns and forks would take its session over a limit."""
    if len(tree) + turns > SESSION_TURNS:
        raise SessionLimit.of(SESSION_TURNS, "turns")
    if tree.forks + forks > SESSION_FORKS:
        raise SessionLimit.of(SESSION_FORKS, "forks")
