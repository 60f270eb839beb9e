"""A session: its tree of turns, and a stretch of one stream as a conversation and as tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.errors import NotFound
from gateway.sessions.registry import no_such_session
from gateway.templates.stored import Vocabularies
from recorder.session import SessionRecord
from recorder.store.queries import members_of
from recorder.store.reader import Store, StoredSession
from recorder.trajectory import Stream, build_trajectory
from recorder.tree import Tree
from recorder.turn import Turn
from tokentape.viewer.forks import difference
from tokentape.viewer.tokens import tokens_of
from trainer_bridge.groups import assess_group

TOKENS_A_PAGE = 4000
_TURNS_AROUND = 25


@dataclass(frozen=True, slots=True)
class Node:
    """One line in the page's tree of turns."""

    turn: Turn
    number: int
    indent: int
    stream: int | None
    """The first stream that holds it."""
    delivered: bool | None


def find(store: Store, session_id: str) -> StoredSession:
    """The session with this id, or the newest if several shards have one. Raises NotFound if none does."""
    found = store.sessions_named(session_id)
    if not found:
        raise no_such_session(session_id)
    return max(found, key=lambda each: each.record.created_at)


def image(store: Store, session_id: str, digest: str) -> bytes:
    """The file of one of a session's images. Raises NotFound if it has no such image."""
    file = find(store, session_id).shard.image(session_id, digest)
    if file is None:
        raise NotFound(f"The session {session_id!r} has no image {digest!r}.")
    return file


def stamp(record: SessionRecord) -> str:
    """A text that changes whenever the session is written to. An open page polls it, to know when to reload."""
    return f"{record.outcome} {record.expires_at}"


def facts(store: Store, session_id: str, number: int, at: int, vocabularies: Vocabularies) -> dict[str, Any]:
    """Gather what a session's template shows, for the stream with this `number` and the page with position `at`."""
    stored = find(store, session_id)
    record = stored.record
    tree = stored.shard.tree(record)
    streams = build_trajectory(record, tree).streams
    group = assess_group([record] if record.group is None else members_of(store, record.group)).standings()
    about = {
        "record": record,
        "stamp": stamp(record),
        "standing": next(each for each in group if each.session.id == record.id),
        "nodes": list(_nodes(tree, streams)),
        "streams": streams,
    }
    if not streams:
        return about
    number = min(number, len(streams) - 1)
    stream = streams[number]
    position = min(at, len(stream.token_ids) - 1)
    start = position - position % TOKENS_A_PAGE
    path = tree.path(tree[stream.turn_ids[-1]])
    shown = _turns_around(path, start)
    return about | {
        "number": number,
        "stream": stream,
        "start": start,
        "size": TOKENS_A_PAGE,
        "tools": path[0].context.tools,
        "turns": [(turn, tree.number(turn) + 1, difference(tree, turn)) for turn in path[shown]],
        "turns_before": shown.start,
        "turns_after": len(path[shown.stop :]),
        "tokens": list(tokens_of(stream, start, start + TOKENS_A_PAGE, vocabularies[record.model])),
    }


def _turns_around(path: list[Turn], start: int) -> slice:
    """The turns that the page of tokens from `start` touches, and some on either side."""
    end = start + TOKENS_A_PAGE
    first = next(index for index, turn in enumerate(path) if turn.end > start)
    last = next((index for index, turn in enumerate(path) if turn.end >= end), len(path))
    return slice(max(0, first - _TURNS_AROUND), last + _TURNS_AROUND)


def _nodes(tree: Tree, streams: Sequence[Stream]) -> Iterator[Node]:
    """List the tree depth first. It is indented only where turns have siblings, so a plain episode is a plain list."""
    trained_in: dict[str, int] = {}
    for number, stream in enumerate(streams):
        for turn in tree.path(tree[stream.turn_ids[-1]]):
            trained_in.setdefault(turn.id, number)
    waiting = [(root, 0) for root in reversed(tree.children(None))]
    while waiting:
        turn, indent = waiting.pop()
        yield Node(turn, tree.number(turn) + 1, indent, trained_in.get(turn.id), tree.delivered.get(turn.id))
        children = tree.children(turn)
        if len(children) > 1:
            indent += 1
        waiting += [(child, indent) for child in reversed(children)]
