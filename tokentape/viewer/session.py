"""A session: its tree of turns, and a stretch of one stream as a conversation and as tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gateway.sessions.registry import no_such_session
from recorder.session import SessionRecord
from recorder.store.queries import members_of
from recorder.store.reader import Store, StoredSession
from recorder.trajectory import build_trajectory
from recorder.tree import Tree
from recorder.turn import Turn
from tokentape.viewer.forks import difference
from tokentape.viewer.tokens import Vocabularies, tokens_of
from trainer_bridge.groups import assess_group

TOKENS_A_PAGE = 4000
_TURNS_AROUND = 25


@dataclass(frozen=True, slots=True)
class Node:
    turn: Turn
    number: int
    indent: int
    stream: int | None
    """The stream in which it is trained."""
    delivered: bool | None


def find(store: Store, session_id: str) -> StoredSession:
    if not (found := store.sessions_named(session_id)):
        raise no_such_session(session_id)
    return max(found, key=lambda each: each.record.created_at)


def stamp(record: SessionRecord) -> str:
    """It changes whenever the session is written to."""
    return f"{record.outcome} {record.expires_at}"


def facts(store: Store, session_id: str, number: int, at: int, vocabularies: Vocabularies) -> dict[str, Any]:
    stored = find(store, session_id)
    record, tree = stored.record, stored.shard.tree(stored.record)
    streams = build_trajectory(record, tree).streams
    homes = {turn_id: index for index, stream in reversed(list(enumerate(streams))) for turn_id in stream.turn_ids}
    group = assess_group([record] if record.group is None else members_of(store, record.group)).standings()
    about = {
        "record": record,
        "stamp": stamp(record),
        "standing": next(each for each in group if each.session.id == record.id),
        "nodes": list(_nodes(tree, homes)),
        "streams": streams,
    }
    if not streams:
        return about
    stream = streams[number := min(number, len(streams) - 1)]
    start = min(at, len(stream.token_ids) - 1) // TOKENS_A_PAGE * TOKENS_A_PAGE
    path = [tree[turn_id] for turn_id in stream.turn_ids]
    here = next(index for index, turn in enumerate(path) if turn.end > start)
    last = next((index for index, turn in enumerate(path) if turn.end >= start + TOKENS_A_PAGE), len(path))
    shown = slice(max(0, here - _TURNS_AROUND), last + _TURNS_AROUND)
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


def _nodes(tree: Tree, homes: dict[str, int]) -> Iterator[Node]:
    """Depth first. Only where turns have siblings is the tree indented, so a plain episode is a plain list."""
    waiting = [(root, 0) for root in reversed(tree.children(None))]
    while waiting:
        turn, indent = waiting.pop()
        yield Node(turn, tree.number(turn) + 1, indent, homes.get(turn.id), tree.delivered.get(turn.id))
        children = tree.children(turn)
        waiting += ((child, indent + (len(children) > 1)) for child in reversed(children))
