"""The lists of tasks and of groups, and one group: its members with their advantages, in a table or side by side."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean
from typing import Any, Literal

from gateway.errors import NotFound
from recorder.groups import lacks_spread
from recorder.messages import Message
from recorder.session import SessionRecord
from recorder.store.queries import members_of, newest_groups, totals_by_task
from recorder.store.reader import Store
from recorder.terms import GroupState, Outcome, Split
from recorder.turn import Turn
from tokentape.figures import telling_apart
from tokentape.viewer.forks import Piece, text_difference, visible_text
from tokentape.viewer.reading import Reading, find, standings_of
from trainer_bridge.selection import Selection, columns_of, picked_from

_GROUPS_A_PAGE = 40
_MEMBERS_A_PAGE = 200
_MOST_NAMED_REWARDS = 8
Order = Literal["name", "train", "eval"]

_TASKS_A_PAGE = 100
_MOST_COLUMNS = 8
_USUAL_COLUMNS = 4
_ROWS_A_PAGE = 60
_OPENING_ROWS = 10


def listing(store: Store, only: Selection, before: float) -> dict[str, Any]:
    """Gather what the list page shows: the newest groups that have a picked member and began `before` a Unix time."""
    groups: list[dict[str, Any]] = []
    for time, members in newest_groups(store, columns_of(only), before):
        if picked := picked_from(members, only):
            if len(groups) == _GROUPS_A_PAGE:
                return {"groups": groups, "older": groups[-1]["time"]}
            groups.append(_summary(members) | {"time": time, "matches": picked if only.outcome or only.reason else []})
    return {"groups": groups, "older": None}


def one(store: Store, name: str, start: int) -> dict[str, Any]:
    """Gather what one group's page shows. Its table of members begins with the one at position `start`."""
    members = members_of(store, name)
    if not members:
        raise NotFound(f"There is no group {name!r}.")
    names: Counter[str] = Counter()
    for member in members:
        names.update(member.rewards.keys())
    parts = {}
    for part, _ in names.most_common(_MOST_NAMED_REWARDS):
        parts[part] = telling_apart(member.rewards.get(part) for member in members)
    return {"group": _summary(members), "parts_written": parts, "start": start, "size": _MEMBERS_A_PAGE}


def _summary(members: list[SessionRecord]) -> dict[str, Any]:
    standings = standings_of(members)
    split = Split.TRAIN if any(member.split is Split.TRAIN for member in members) else Split.EVAL
    counted = [each.session for each in standings if not each.exclusion and each.session.split is split]
    rewards = [member.reward for member in counted if member.reward is not None]
    versions: list[str | None] = []
    for member in members:
        if member.tally:
            versions += member.tally.versions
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


def task_listing(store: Store, order: Order, start: int) -> dict[str, Any]:
    """Gather what the page shows: the tasks from position `start` on, by name or by the lowest reward in a split."""
    totals = totals_by_task(store)
    names = sorted(totals)
    if order != "name":
        split = Split(order)
        names.sort(key=lambda name: _mean(totals[name][split], math.inf))
    rows = []
    means = []
    for name in names[start : start + _TASKS_A_PAGE]:
        cells = [(split, totals[name][split], _mean(totals[name][split], None)) for split in Split]
        means += [mean for _, _, mean in cells]
        rows.append((name, cells))
    return {
        "tasks": rows,
        "count": len(names),
        "order": order,
        "written": telling_apart(means),
        "next_start": start + _TASKS_A_PAGE if start + _TASKS_A_PAGE < len(names) else None,
    }


def _mean(total: Counter[str], default: Any) -> Any:
    return total["reward"] / total["rewarded"] if total["rewarded"] else default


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


@dataclass(frozen=True, slots=True)
class _Cell:
    said: _Said
    is_as_first: bool
    pieces: list[Piece] | None
    """For a message of the opening: how it differs from that in the first column."""


_Row = Sequence[_Said | None]


def side_by_side(store: Store, name: str, session_ids: Sequence[str], start: int) -> dict[str, Any]:
    """Gather what the page shows. Without `session_ids` it compares the group's best and worst members."""
    members = members_of(store, name)
    standings = {standing.session.id: standing for standing in standings_of(members)}
    if not members:
        raise NotFound(f"There is no group {name!r}.")
    if strangers := [session_id for session_id in session_ids if session_id not in standings]:
        raise NotFound(f"The group {name!r} has no session {strangers[0]!r}.")
    chosen = list(dict.fromkeys(session_ids)) or _best_and_worst(members)
    readings = [Reading.of(find(store, session_id)) for session_id in chosen[:_MOST_COLUMNS]]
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
    """The main conversation, as the messages before each reply and then that reply.

    After a fork, one turn reads many earlier replies. Each is a step too, so that it stays level with its equals.
    """
    steps: list[list[_Said]] = [[]]
    path, _ = reading.path_through(None)
    for turn in path:
        read = [_Said(message, turn, is_reply=False) for message in turn.context.shown]
        for said in (*read, _Said(turn.reply, turn, is_reply=True)):
            if said.message.role == "assistant":
                steps += [[said], []]
            else:
                steps[-1].append(said)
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
    if not (one and other and one.message.role == other.message.role):
        return False
    if one.is_reply != other.is_reply:  # A harness may replay a reply without its reasoning.
        return visible_text(one.message) == visible_text(other.message)
    return one.text == other.text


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
