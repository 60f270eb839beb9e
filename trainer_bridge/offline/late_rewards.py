"""Rewards that were computed later: read from a table, never by guessing, and joined to a store that isn't changed.

A row has `session_id`, `reward`, a `group` if the session had none, and any other signals. In CSV, `untrained` lists
ids, and the others hold JSON objects. Its reward replaces a recorded one. An open session that it names is judged as if
finished, except that a clean stop aborts it only if that cut a request. A spreadsheet's title line, semicolons and
decimal commas are read, and an ambiguous value such as `1,234` is an error.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace
from pydantic import ValidationError

from gateway.errors import InvalidRequest
from gateway.options import explain
from gateway.sessions.outcome import judge, unattended, with_signals
from recorder.errors import TokentapeError
from recorder.groups import was_rolled_back
from recorder.scoring import Scoring, Signals
from recorder.session import SessionRecord
from recorder.store.reader import Store, StoredSession
from recorder.terms import Outcome
from recorder.tree import Tree
from trainer_bridge.tables import Row, parse_json, plain, read_table

_SESSION = ("session_id", "session", "id")
_REWARD = ("reward", "score")
_SCORES = (*_REWARD, "rewards", "turn_rewards", "untrained")
_TRUTHS = {"true": 1.0, "false": 0.0}
_NO_VALUE = ("", "nan", "null", "none")
_NEEDED = "a session_id and a reward"
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(?P<mark>[.,])[0-9]{3}")


@dataclass(frozen=True, slots=True)
class LateReward:
    """What a rewards file says about one session.

    Attributes:
        scoring: The reward, which is None if its cell is empty, and any other signals.
        group: The session's group, if the file names one.
        place: The file and the line, worded to begin an error message.
    """

    scoring: Scoring
    group: str | None
    place: str = field(compare=False)


def read_rewards(path: Path) -> dict[str, LateReward]:
    """Read a rewards file, and return what it says by session id. A line that could mean two things is an error."""
    rows = list(read_table(path, _has_what_is_needed, _NEEDED))
    decimal_mark = _decimal_mark(rows)
    rewards: dict[str, LateReward] = {}
    for row in rows:
        if not _has_what_is_needed(list(map(plain, row.fields))):
            raise TokentapeError(f"{row.place} has to be an object with {_NEEDED}.")
        late = LateReward(_scoring(row, decimal_mark), _text(row.get("group")) or None, row.place)
        session_id = _text(row.get(*_SESSION))
        if not session_id:
            raise TokentapeError(f"{row.place} has no session id.")
        first = rewards.setdefault(session_id, late)
        if first != late:
            raise TokentapeError(f"{row.place} and {first.place} disagree about session {session_id}. Remove one.")
    return rewards


def _has_what_is_needed(names: Collection[str]) -> bool:
    return any(plain(name) in names for name in _SESSION) and any(plain(name) in names for name in _SCORES)


def _scoring(row: Row, decimal_mark: str | None) -> Scoring:
    """A reward's cell holds a number, or an object with the fields of a score."""
    reward = row.get(*_REWARD)
    if isinstance(reward, str) and _is_object(reward):
        reward = parse_json(reward, row.place)
    fields = reward if isinstance(reward, dict) else {"reward": reward}
    for name in Signals.model_fields:
        signal = _signal(name, row.get(name), row.place)
        if signal and fields.setdefault(name, signal) != signal:
            raise TokentapeError(f"{row.place} gives {name} twice. Remove one.")
    fields["reward"] = _number(fields.get("reward"), decimal_mark, row.place)
    try:
        return Scoring.as_written(fields)
    except ValidationError as error:
        raise TokentapeError(f"{row.place} can't be used: {explain(error.errors())}") from None


def _signal(name: str, cell: object, place: str) -> object:
    """In CSV, and in a file that was made from a Parquet export, a signal is text."""
    if name == "metadata":  # People use this name for any note of their own, which is passed over.
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell) if isinstance(cell, str) else cell
        return cell if isinstance(cell, dict) else None
    if str(cell).strip().lower() in _NO_VALUE:
        return None
    if not isinstance(cell, str):
        return cell
    if name == "untrained":  # However the list is punctuated. A word that is no turn's id is refused later.
        return re.findall(r"[^\s,;|'\"()\[\]]+", cell)
    return parse_json(cell, f"{place} under {name},") if _is_object(cell) else cell.strip()


def _is_object(cell: str) -> bool:
    return cell.lstrip().startswith("{")


def _decimal_mark(rows: list[Row]) -> str | None:
    """The file's decimal mark, as shown by the rewards that can be read only one way. None if it can't be told."""
    marks: set[str] = set()
    for row in rows:
        value = row.get(*_REWARD)
        if isinstance(value, str) and not _is_object(value) and not _MAY_BE_THOUSANDS.fullmatch(value.strip()):
            marks.update(mark for mark in ".," if mark in value)
    if len(marks) == 1:
        return marks.pop()
    if not marks and rows and rows[0].delimiter == ",":  # Whoever puts commas between cells writes a decimal point.
        return "."
    return None


def _number(value: object, decimal_mark: str | None, place: str) -> float | None:
    text = _text(value).replace("\N{MINUS SIGN}", "-")
    if not text:
        return None
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    if not math.isfinite(number):
        raise TokentapeError(f"{place} has the reward {value!r}, which isn't a plain, finite number.")
    ambiguous = _MAY_BE_THOUSANDS.fullmatch(text)
    if isinstance(value, str) and ambiguous and ambiguous["mark"] != decimal_mark:
        raise TokentapeError(
            f"{place} has the reward {text}, which may be {number:g} or {number * 1000:g}. "
            f"Write it as {text}0 or as {number * 1000:.0f}."
        )
    return number


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()


def regrouped(store: Store, rewards: Mapping[str, LateReward]) -> Iterator[list[StoredSession]]:
    """Yield the store's groups. A session that was recorded without one joins the group that `rewards` gives it."""
    joining: dict[str | None, list[StoredSession]] = defaultdict(list)
    moved_ids = set()
    for session_id, late in rewards.items():
        stored = _only_session_named(store, session_id, late.place)
        if not late.group:
            continue
        recorded_group = stored.record.group
        if recorded_group is None:
            joining[late.group].append(StoredSession(replace(stored.record, group=late.group), stored.shard))
            moved_ids.add(session_id)
        elif recorded_group and late.group != recorded_group.strip():
            raise TokentapeError(
                f"{late.place} puts session {session_id} in {late.group!r}, but it is in {recorded_group!r}."
            )
    for members in store.groups():
        first = members[0].record
        if first.id not in moved_ids:  # One that moves had no group, and so comes alone.
            joined = joining.pop(first.group, [])
            yield members + [
                StoredSession(replace(each.record, group_id=first.group_id), each.shard) for each in joined
            ]
    yield from joining.values()


def rewarded(stored: StoredSession, tree: Tree, late: LateReward | None) -> SessionRecord:
    """Give a session its `late` reward, if it has one. An open session is finished by it, under the ordinary rule."""
    record = stored.record
    if late is None:
        return record
    try:
        record = with_signals(record, late.scoring, tree, replaces=True)
    except InvalidRequest as error:
        raise TokentapeError(f"{late.place} can't be used: {error}") from None
    if record.outcome is Outcome.OPEN:
        record = judge(record, unattended(record.evidence), tree)
        record = replace(record, rolled_back=was_rolled_back(record, stored.shard.run()))
    if late.scoring.reward is None:
        return record
    return replace(record, reward=late.scoring.reward)


def _only_session_named(store: Store, session_id: str, place: str) -> StoredSession:
    found = store.sessions_named(session_id)
    if len(found) != 1:
        problem = f"{len(found)} shards each have" if found else "the store doesn't have"
        raise TokentapeError(f"{place} names the session {session_id!r}, which {problem}.")
    return found[0]
