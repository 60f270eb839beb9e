"""How much a caller may send or hold. Each limit is far above what harnesses need. See `docs/operating.md`."""

import numpy as np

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
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_CONTENT = bytes(byte for byte in range(256) if byte not in b'"[]{},')


def check_shape(document: bytes) -> None:
    """Measure JSON without decoding it. Decoded, two bytes of it can take a hundred."""
    if len(document) <= SMALL_BODY_BYTES and document.count(b"[") + document.count(b"{") <= NESTING:
        return
    depth, values, in_string, escape = 0, 0, False, b""
    for start in range(0, len(document), _CHUNK_BYTES):
        chunk = (escape + document[start : start + _CHUNK_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if chunk.endswith(b"\\") else b""
        marks = np.frombuffer(chunk.translate(None, _CONTENT), np.uint8)
        quoted = np.logical_xor.accumulate(np.append(in_string, marks == ord('"')))
        outside, in_string = marks[~quoted[1:]], bool(quoted[-1])
        depths = np.cumsum(np.append(depth, _STEPS[outside]))
        depth, values = int(depths[-1]), values + int(np.count_nonzero((outside == ord(",")) | (_STEPS[outside] > 0)))
        if depths.max() > NESTING:
            raise InvalidRequest(TOO_DEEP)
        if values > JSON_VALUES:
            raise TooLarge.of(f"{JSON_VALUES:,} JSON values")


def check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise TooLarge.of(f"{limit:,} {things}, not {count:,}")


def check_room_in(tree: Tree, turns: int, forks: int) -> None:
    """Whether a session can take so many more turns, and so many more streams."""
    if len(tree) + turns > SESSION_TURNS:
        raise SessionLimit.of(SESSION_TURNS, "turns")
    if tree.forks + forks > SESSION_FORKS:
        raise SessionLimit.of(SESSION_FORKS, "forks")
