"""The pages of groups: their list, one group with its advantages, and its members side by side."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Annotated, NamedTuple

from fastapi import Query, Response
from fastapi.responses import RedirectResponse

from gateway.errors import NotFound
from recorder.groups import lacks_spread
from recorder.messages import Message
from recorder.session import SessionRecord
from recorder.store.queries import members_of, newest_groups
from recorder.store.reader import Store
from recorder.terms import GroupState, Outcome, Split
from recorder.turn import Turn
from tokentape.figures import telling_apart
from tokentape.forks import Piece, identity, text_difference, visible_text
from tokentape.reading import Reading, find, standings_of
from tokentape.viewer.pages import Position, Variables, Visit
from trainer_bridge.selection import columns_of, picked_from

_GROUPS_A_PAGE = 40
_MEMBERS_A_PAGE = 200
_MOST_NAMED_REWARDS = 8
_MOST_COLUMNS = 8
_USUAL_COLUMNS = 4
_ROWS_A_PAGE = 60
_OPENING_ROWS = 10


def groups(visit: Visit, before: float = math.inf) -> Variables | Response:
    """The newest groups that have a member which the address picks, and that began `before` a Unix time."""
    if "text" in visit.asked:
        return RedirectResponse(f"/ui/search?{visit.http.url.query}")
    only = visit.selection()
    rows: list[Variables] = []
    for time, members in newest_groups(visit.store, columns_of(only), before):
        if picked := picked_from(members, only):
            if len(rows) == _GROUPS_A_PAGE:
                return {"groups": rows, "older": rows[-1]["time"]}
            rows.append(_summary(members) | {"time": time, "matches": picked if only.outcome or only.reason else []})
    return {"groups": rows, "older": None}


def group(visit: Visit, name: str, start: Position = 0) -> Variables:
    """One group. Its table of members begins with the one at position `start`."""
    members = _members(visit.store, name)
    commonest = Counter(part for member in members for part in member.rewards).most_common(_MOST_NAMED_REWARDS)
    parts = {part: telling_apart(member.rewards.get(part) for member in members) for part, _ in commonest}
    return {"group": _summary(members), "parts_written": parts, "start": start, "size": _MEMBERS_A_PAGE}


def _members(store: Store, name: str) -> list[SessionRecord]:
    if members := members_of(store, name):
        return members
    raise NotFound(f"There is no group {name!r}.")


def _summary(members: list[SessionRecord]) -> Variables:
    standings = standings_of(members)
    split = Split.TRAIN if any(member.split is Split.TRAIN for member in members) else Split.EVAL
    counted = [each.session for each in standings if not each.exclusion and each.session.split is split]
    rewards = [member.reward for member in counted if member.reward is not None]
    versions = [version for member in members if member.tally for version in member.tally.versions]
    states = {member.group_state for member in members}
    return {
        "name": members[0].group,
        "task": members[0].task,
        "split": split,
        "size": members[0].group_size,
        # A member that is still open hasn't yet been told that its group was given up.
        "state": next((state for state in (GroupState.INCOMPLETE, GroupState.FILLING) if state in states), None),
        "members": standings,
        "counted": len(rewards),
        "mean": fmean(rewards) if rewards else None,
        "written": telling_apart(member.reward for member in members),
        "advantage_written": telling_apart((each.advantage for each in standings), least=3),
        "lacks_spread": lacks_spread(rewards),
        "versions": [version or "none" for version in dict.fromkeys(versions)],
    }


class _Said(NamedTuple):
    """A message, with the turn that read it or, if it `is_reply`, wrote it."""

    message: Message
    turn: Turn
    is_reply: bool

    @property
    def text(self) -> str:
        """All that is compared. Call ids are left out, since no two sessions share one."""
        return "\n".join(filter(None, [self.message.reasoning.strip(), visible_text(self.message)]))


_Row = Sequence[_Said | None]
_Cell = tuple[_Said | None, bool, list[Piece] | None]


def compare(
    visit: Visit, group: str, session: Annotated[list[str] | None, Query()] = None, start: Position = 0
) -> Variables:
    """Some members, or else the best and the worst, from the message at which their main conversations part."""
    members = _members(visit.store, group)
    standings = {standing.session.id: standing for standing in standings_of(members)}
    chosen = list(dict.fromkeys(session or _best_and_worst(members)))
    if strangers := [session_id for session_id in chosen if session_id not in standings]:
        raise NotFound(f"The group {group!r} has no session {strangers[0]!r}.")
    readings = [Reading.of(find(visit.store, session_id), visit.shows_all) for session_id in chosen[:_MOST_COLUMNS]]
    steps = [_steps(reading) for reading in readings]
    rows = _rows(steps)
    # A harness writes paths and dates into its opening, so a difference there is shown apart.
    opening = _rows([each[:1] for each in steps])
    shared = next((index for index in range(len(opening), len(rows)) if not _all_agree(rows[index])), len(rows))
    openings = [row for row in opening if not _all_agree(row)]
    first = shared + start
    return {
        "name": group,
        "columns": [standings[reading.record.id] for reading in readings],
        "readings": readings,
        "left_out": len(chosen) - len(readings),
        "written": telling_apart(member.reward for member in members),
        "shared": shared,
        "last_shared": rows[shared - 1][0] if shared and _all_agree(rows[shared - 1]) else None,
        "openings": [_cells(row, as_differences=True) for row in openings[:_OPENING_ROWS]],
        "rows": [_cells(row) for row in rows[first : first + _ROWS_A_PAGE]],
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
        changed = [said for said in read[:replayed] if identity(said.message) not in seen]
        if steps and changed and changed[0].message.role == steps[0][0].message.role == "system":
            steps[0][0] = changed.pop(0)  # Such as one with a clock in it, which belongs to the opening.
        steps += [changed + read[replayed:], [_Said(turn.reply, turn, is_reply=True)]]
        seen.update(identity(said.message) for said in (*read, *steps[-1]))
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


def _cells(row: _Row, as_differences: bool = False) -> list[_Cell]:
    """Each message, whether it is as in the first column, and perhaps how it differs from that."""
    first, *others = row
    cells: list[_Cell] = [(first, False, None)]
    for said in others:
        is_as_first = _agree(first, said)
        is_compared = as_differences and not is_as_first
        cells.append(
            (said, is_as_first, text_difference(first.text, said.text) if is_compared and first and said else None)
        )
    return cells
