"""A group's members side by side, from the message at which their main conversations part."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from gateway.errors import NotFound
from recorder.messages import Message
from recorder.session import SessionRecord
from recorder.store.queries import members_of
from recorder.store.reader import Store
from recorder.terms import Outcome
from recorder.turn import Turn
from tokentape.figures import telling_apart
from tokentape.viewer.forks import Piece, text_difference, visible_text
from tokentape.viewer.reading import Reading, find, standings_of

_MOST_COLUMNS = 8
_USUAL_COLUMNS = 4
_ROWS_A_PAGE = 60
_OPENING_ROWS = 10


@dataclass(frozen=True, slots=True)
class _Said:
    """A message, with the turn that read it or, if it `is_reply`, wrote it."""

    message: Message
    turn: Turn
    is_reply: bool

    @property
    def text(self) -> str:
        """All that is compared. Call ids are left out, since no two sessions share one."""
        return "\n".join(filter(None, [self.message.reasoning.strip(), visible_text(self.message)]))

    @property
    def identity(self) -> tuple[str, str]:
        """What a replay keeps of it."""
        return self.message.role, visible_text(self.message)


@dataclass(frozen=True, slots=True)
class _Cell:
    said: _Said
    is_as_first: bool
    pieces: list[Piece] | None
    """For a message of the opening: how it differs from that in the first column."""


_Row = Sequence[_Said | None]


def side_by_side(store: Store, name: str, session_ids: Sequence[str], start: int, shows_all: bool) -> dict[str, Any]:
    """Gather what the page shows. Without `session_ids` it compares the group's best and worst members."""
    members = members_of(store, name)
    standings = {standing.session.id: standing for standing in standings_of(members)}
    if not members:
        raise NotFound(f"There is no group {name!r}.")
    if strangers := [session_id for session_id in session_ids if session_id not in standings]:
        raise NotFound(f"The group {name!r} has no session {strangers[0]!r}.")
    chosen = list(dict.fromkeys(session_ids)) or _best_and_worst(members)
    readings = [Reading.of(find(store, session_id), shows_all) for session_id in chosen[:_MOST_COLUMNS]]
    steps = [_steps(reading) for reading in readings]
    rows = _rows(steps)
    # A harness writes paths and dates into its opening, so a difference there is shown apart.
    opening = _rows([each[:1] for each in steps])
    shared = next((index for index in range(len(opening), len(rows)) if not _all_agree(rows[index])), len(rows))
    first = shared + start
    return {
        "name": name,
        "columns": [standings[reading.record.id] for reading in readings],
        "readings": readings,
        "left_out": len(chosen) - len(readings),
        "written": telling_apart(member.reward for member in members),
        "shared": shared,
        "last_shared": rows[shared - 1][0] if shared and _all_agree(rows[shared - 1]) else None,
        "openings": [_cells(row, True) for row in opening if not _all_agree(row)][:_OPENING_ROWS],
        "rows": [_cells(row, False) for row in rows[first : first + _ROWS_A_PAGE]],
        "next_start": start + _ROWS_A_PAGE if first + _ROWS_A_PAGE < len(rows) else None,
    }


def _best_and_worst(members: Sequence[SessionRecord]) -> list[str]:
    played = [member for member in members if member.outcome is not Outcome.ABORTED] or members
    ranked = [member.id for member in sorted(played, key=lambda member: -(member.reward or 0))]
    if len(ranked) <= _USUAL_COLUMNS:
        return ranked
    return ranked[: _USUAL_COLUMNS // 2] + ranked[-_USUAL_COLUMNS // 2 :]


def _steps(reading: Reading) -> list[list[_Said]]:
    """The main conversation as it was played: the messages that were new before each reply, and then that reply.

    The last stream won't do, since a compaction or an edit may have taken out of it what the members differ in.
    """
    steps: list[list[_Said]] = []
    seen: set[tuple[str, str]] = set()
    for turn in reading.main_turns():
        read = [_Said(message, turn, is_reply=False) for message in turn.context.shown]
        # A fork reads earlier steps again. Of those, only what the harness has changed is new.
        replayed = max((number for number, said in enumerate(read, 1) if said.message.role == "assistant"), default=0)
        changed = [said for said in read[:replayed] if said.identity not in seen]
        if steps and changed and changed[0].message.role == steps[0][0].message.role == "system":
            steps[0][0] = changed.pop(0)  # Such as one with a clock in it, which belongs to the opening.
        steps += [changed + read[replayed:], [_Said(turn.reply, turn, is_reply=True)]]
        seen.update(said.identity for said in (*read, *steps[-1]))
    return steps


def _rows(columns: list[list[list[_Said]]]) -> list[_Row]:
    """Replies stay level with each other, however many messages come between them."""
    rows: list[_Row] = []
    for steps in zip_longest(*columns, fillvalue=[]):
        rows += zip_longest(*steps)
    return rows


def _all_agree(row: _Row) -> bool:
    return all(_agree(row[0], said) for said in row)


def _agree(one: _Said | None, other: _Said | None) -> bool:
    return bool(one and other and (one.message.role, one.text) == (other.message.role, other.text))


def _cells(row: _Row, as_difference: bool) -> list[_Cell | None]:
    first, *others = row
    cells = [_Cell(first, False, None) if first else None]
    for said in others:
        is_as_first = _agree(first, said)
        pieces = None
        if as_difference and first and said and not is_as_first:
            pieces = text_difference(first.text, said.text)
        cells.append(_Cell(said, is_as_first, pieces) if said else None)
    return cells
