"""How much a caller may send or hold, on each worker. Each limit is far above what harnesses need.

| What | Limit | Over it |
|---|---|---|
| A request's headers | 1 MiB, and 1,000 of them | 400 |
| A body, before and after decompression | `--max-body-mib`, and 1 MiB on control routes | 413 |
| The time that a body takes to arrive | 120 seconds, not counting a wait for memory | 408 |
| JSON values in a body; messages; tools | 1,000,000; 20,000; 2,048 | 413 |
| Nesting | 128 levels. A sampled call of over 500 is malformed | 400 |
| Stop strings | 16, of 1,024 characters | 400 |
| Images in a request | 1,000 of 2^25 pixels each; 2^30 pixels or 256 MiB of new ones | A note. In the task, 4xx |
| Turns; forks in a session | 10,000; 1,000 | 400 |
| Text that a session records and its template drops | 64 MiB, beyond 2 MB in each prompt | 400 |
| Requests or replies in flight in a session | 256, or fewer when open files are short | 503 |
| Engine calls in flight | `--max-running-turns`, and a third of the open files. One session gets half | It waits |
| Bodies over 256 KiB in memory | 192 MiB, and 80 MiB for one session. Both grow with `--max-body-mib` | It waits |

Each 503 has `Retry-After`. In a pause or an outage, the last 32 connections are kept for the trainer. A connection is
closed if it leaves a large reply unread for 120 seconds, sends over 16 requests ahead of their answers, or is the
oldest of over 128 that are in the middle of large headers.
"""

import resource
from collections.abc import Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from gateway.errors import InvalidRequest, SessionLimit, TooLarge
from recorder.tree import Tree
from recorder.turn import Context

HEAD_BYTES = 1 << 20
HEADERS = 1000
LARGE_HEAD_BYTES = 64 << 10
LARGE_HEADS_AT_ONCE = 128
PIPELINED_REQUESTS = 16

BODY_BYTES = 64 << 20
CONTROL_BODY_BYTES = 1 << 20
FORM_BODY_BYTES = 64 << 10
BODY_SECONDS = 120
NESTING = 128
CALL_NESTING = 500
"""A sampled call whose arguments go deeper is malformed. Its replay could exhaust Python's stack."""
BODY_NESTING = CALL_NESTING + 16
"""A body has room for any call that it replays."""
JSON_VALUES = 1_000_000
MESSAGES = 20_000
TOOLS = 2048
STOP_STRING_CHARACTERS = 1024
IMAGES = 1000
IMAGE_PIXELS = 1 << 25
NEW_IMAGES_PIXELS = 1 << 30
NEW_IMAGES_BYTES = 256 << 20

GROUP_SIZE = 1_000_000
TAKEN_GROUPS = 100_000

SESSION_TURNS = 10_000
SESSION_FORKS = 1000
SESSION_REQUESTS = 256
SESSION_BODIES_BYTES = 80 << 20
SESSION_UNREAD_BYTES = 64 << 20

BODIES_BYTES = 192 << 20
"""The budget that all bodies share. Whatever one session holds, there is room beside it for the largest body."""

TINY_BODY_BYTES = 256 << 10
"""The server reads this much of a body before anyone asks for it, so making such a body wait would save nothing."""

SMALL_BODY_BYTES = 2 * JSON_VALUES
"""A value and its comma take two bytes, so a smaller body can't have too many."""

BYTES_A_TOKEN = 8
"""More than the text of a token takes on average, even in JSON."""

TOO_DEEP = f"The JSON is nested more than {NESTING} levels deep."

CONTROL_CONNECTIONS = 32
"""Those that held requests can't take, so that a trainer can always end the hold."""

_OWN_FILES = 128  # For the store, the event loop, logs and probes.
_CHUNK_BYTES = 1 << 17
_NOT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b'"[]{},')

_DEPTH_CHANGE = np.zeros(256, np.int8)  # Indexed by byte.
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1


def most_connections() -> int:
    """How many connections callers may have open. A third of the process's files is left for calls to engines."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return files - files // 3 - min(_OWN_FILES, files // 4)


def check_shape(document: bytes, nesting: int | None = None) -> None:
    """Refuse JSON that has too many values, or is nested more than `nesting` deep, by default `NESTING`.

    The JSON is measured without being decoded, since two bytes of it can take a hundred as Python objects.
    """
    nesting = nesting or NESTING
    if len(document) <= SMALL_BODY_BYTES and document.count(b"[") + document.count(b"{") <= nesting:
        return
    depth = 0
    values = 0
    for marks in _brackets_and_commas(document):
        changes = _DEPTH_CHANGE[marks]
        depths = np.cumsum(np.append(depth, changes))
        if depths.max() > nesting:
            raise InvalidRequest(TOO_DEEP)
        depth = int(depths[-1])
        begins_a_value = (marks == ord(",")) | (changes > 0)
        values += int(np.count_nonzero(begins_a_value))
        if values > JSON_VALUES:
            raise TooLarge.of(f"{JSON_VALUES:,} JSON values")


def may_have_too_many_values(document: bytes) -> bool:
    """A test for `check_shape` that is many times quicker, since it counts what is inside strings too."""
    if len(document) <= SMALL_BODY_BYTES:
        return False
    data = np.frombuffer(document, np.uint8)
    chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
    return sum(int(np.count_nonzero(chunk == mark)) for chunk in chunks for mark in b",[{") > JSON_VALUES


def count_values(document: bytes) -> int:
    """About how many values JSON has. Each one ends at a comma or a bracket."""
    return sum(len(marks) for marks in _brackets_and_commas(document))


def _brackets_and_commas(document: bytes) -> Iterator[NDArray[np.uint8]]:
    """The brackets and commas that lie outside JSON's strings, for one chunk of the document at a time."""
    in_string = False
    unfinished_escape = b""
    for start in range(0, len(document), _CHUNK_BYTES):
        chunk = _without_escaped_quotes(unfinished_escape + document[start : start + _CHUNK_BYTES])
        unfinished_escape = b"\\" if chunk.endswith(b"\\") else b""
        marks = np.frombuffer(chunk.translate(None, _NOT_PUNCTUATION), np.uint8)
        is_quoted = np.logical_xor.accumulate(np.append(in_string, marks == ord('"')))
        in_string = bool(is_quoted[-1])
        yield marks[~is_quoted[1:]]


def _without_escaped_quotes(chunk: bytes) -> bytes:
    """Take out escaped backslashes and quotes, so that each remaining quote begins or ends a string.

    Only the part that has backslashes is searched, which spares the base64 of images a slow pass.
    """
    start = chunk.find(b"\\")
    if start < 0:
        return chunk
    end = chunk.rfind(b"\\") + 2
    unescaped = chunk[start:end].replace(b"\\\\", b"").replace(b'\\"', b"")
    return chunk[:start] + unescaped + chunk[end:]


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


def check_unread_text(tree: Tree, context: Context) -> None:
    """Refuse a prompt if its session would then keep too much text that the model never read.

    A turn keeps its messages whole, although a template may drop their reasoning or the padding in their arguments.
    """
    unread = _unread_bytes(context)
    if not unread:
        return
    contexts = {turn.context.id: turn.context for turn in tree if turn.context.id != context.id}
    if unread + sum(map(_unread_bytes, contexts.values())) > SESSION_UNREAD_BYTES:
        raise SessionLimit.of(SESSION_UNREAD_BYTES >> 20, "MiB of text that the chat template drops")


def _unread_bytes(context: Context) -> int:
    """By how much a prompt's messages exceed what its tokens and one ordinary body account for."""
    size = len(msgspec.json.encode(context.shown))
    return max(0, size - BYTES_A_TOKEN * len(context.token_ids) - SMALL_BODY_BYTES)
