"""A session: its streams, its tree of turns, and a stretch of one stream as a conversation and as tokens."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import Query

from gateway.errors import NotFound
from gateway.templates.model import Vocabularies
from recorder.groups import Exclusion
from recorder.store.reader import Store
from recorder.terms import Outcome
from recorder.trajectory import Stream
from recorder.turn import Turn
from tokentape.figures import telling_apart
from tokentape.viewer.forks import difference
from tokentape.viewer.reading import LAST_TURN, Reading, find, standings_around
from tokentape.viewer.tokens import tokens_of
from trainer_bridge.groups import Standing

TOKENS_A_PAGE = 4000

_TOKENS_BEFORE_A_TURN = 1000
_TURNS_AROUND = 25
_MAY_CHANGE = (Exclusion.OPEN, Exclusion.NO_REWARD, Exclusion.HELD_BACK)


@dataclass(frozen=True, slots=True)
class View:
    """What the address of a session's page says.

    Attributes:
        turn: The chosen turn, or `last` to follow the newest.
        via: A turn that the stream has to hold. By default that is the chosen one.
        at: The position of the first token to show. By default the tokens are those around the chosen turn.
        colour: What the tokens are coloured by.
    """

    turn: str = ""
    via: str = ""
    at: Annotated[int | None, Query(ge=0)] = None
    colour: Literal["mask", "logprob", "version"] = "mask"

    def link(self, **place: str | int) -> str:
        """The address of another place in the session, with the same colouring."""
        fields = asdict(View(colour=self.colour)) | place
        defaults = asdict(View())
        return "?" + urlencode({name: value for name, value in fields.items() if value != defaults[name]})


def image(store: Store, session_id: str, digest: str) -> bytes:
    """The file of one of a session's images. Raises NotFound if it has no such image."""
    file = find(store, session_id).shard.image(session_id, digest)
    if file is None:
        raise NotFound(f"The session {session_id!r} has no image {digest!r}.")
    return file


def stamp(store: Store, session_id: str, notice: str | None) -> str:
    """A text that changes whenever the session's page would. An open page polls it, to know when to load again."""
    standing, _ = standings_around(store, find(store, session_id).record)
    return _stamp(standing, notice)


def facts(store: Store, session_id: str, view: View, notice: str | None, vocabularies: Vocabularies) -> dict[str, Any]:
    """Gather what a session's template shows."""
    reading = Reading.of(find(store, session_id))
    record = reading.record
    standing, members = standings_around(store, record)
    names_no_place = not view.turn and view.at is None
    is_following = view.turn == LAST_TURN or (names_no_place and record.outcome is Outcome.OPEN)
    chosen = reading.turn_named(view.turn) if view.turn and not is_following else None
    path, stream = reading.path_through(reading.turn_named(view.via) if view.via else chosen)
    if chosen and chosen not in path:
        path, stream = reading.path_through(chosen)
    about = {
        "reading": reading,
        "record": record,
        "view": view,
        "stamp": _stamp(standing, notice) if standing.exclusion in _MAY_CHANGE else None,
        "standing": standing,
        "written": telling_apart(member.reward for member in members),
        "is_following": is_following,
        "path": path,
    }
    if not path:
        return about

    start = _first_token(path, chosen, view.at, is_following)
    end = min(start + TOKENS_A_PAGE, path[-1].end)
    shown = _turns_around(path, start, end)
    fates = {turn.id: reading.fate(turn, stream) for turn in path}
    return about | {
        "stream": stream,
        "chosen": path[-1] if is_following else chosen,
        "nodes": list(_nodes(reading, view, path, stream)),
        "fates": fates,
        "turns": [(turn, difference(reading.tree, turn)) for turn in path[shown]],
        "earlier": path[: shown.start],
        "later": path[shown.stop :],
        "start": start,
        "end": end,
        "size": TOKENS_A_PAGE,
        "tokens": list(tokens_of(path, fates, start, end, vocabularies[record.model])),
    }


def _stamp(standing: Standing, notice: str | None) -> str:
    state = (standing.session.outcome, standing.session.expires_at, standing.exclusion, standing.advantage, notice)
    return hashlib.blake2b(repr(state).encode(), digest_size=8).hexdigest()


def _first_token(path: list[Turn], chosen: Turn | None, at: int | None, is_following: bool) -> int:
    length = path[-1].end
    if at is not None and at < length:
        return at
    if is_following or at is not None:
        return max(0, length - TOKENS_A_PAGE)
    if chosen and chosen.end > TOKENS_A_PAGE:
        return max(0, chosen.start - _TOKENS_BEFORE_A_TURN)
    return 0


def _turns_around(path: list[Turn], start: int, end: int) -> slice:
    """The turns that a page of tokens touches, and some on either side."""
    first = next(index for index, turn in enumerate(path) if turn.end > start)
    last = next(index for index, turn in enumerate(path) if turn.end >= end)
    return slice(max(0, first - _TURNS_AROUND), last + _TURNS_AROUND)


@dataclass(frozen=True, slots=True)
class _Node:
    """One line in the page's tree of turns."""

    turn: Turn
    indent: int
    is_on_the_path: bool
    link: str


def _nodes(reading: Reading, view: View, path: list[Turn], stream: Stream | None) -> Iterator[_Node]:
    """List the tree depth first. It is indented only where turns have siblings, so a plain episode is a plain list."""
    on_the_path = set(path)
    waiting = [(root, 0) for root in reversed(reading.tree.children(None))]
    while waiting:
        turn, indent = waiting.pop()
        would_leave_the_stream = turn in on_the_path and reading.stream_through(turn) is not stream
        link = view.link(turn=turn.id, via=path[-1].id if would_leave_the_stream else "")
        yield _Node(turn, indent, turn in on_the_path, link)
        children = reading.tree.children(turn)
        if len(children) > 1:
            indent += 1
        waiting += [(child, indent) for child in reversed(children)]
