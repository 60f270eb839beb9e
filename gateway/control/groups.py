"""What follows from the shards' reports: which groups are complete, which are given up, and their order in the log.

Every function here runs in a transaction. A report may come twice, or late, without harm.
"""

import heapq
import secrets
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gateway.control import draws
from gateway.control.tables import Transaction, log_of
from gateway.errors import Conflict
from gateway.options import IDLE_TIMEOUT
from recorder.groups import Exclusion, group_exclusion, was_rolled_back
from recorder.run import Log, LogPlace, Rollback
from recorder.session import Draw, Mark, SessionRecord
from recorder.store.outbox import Change, Played, Report
from recorder.terms import GroupState, Outcome, Split

NEWEST_NAMED = "SELECT * FROM groups WHERE name = ? ORDER BY number DESC LIMIT 1"
MEMBERS = 'SELECT * FROM sessions WHERE "group" = ?'
MARKS = """
    SELECT sessions.id, state, rolled_back, log, entries.number, at FROM sessions
    LEFT JOIN groups ON groups.number = sessions."group" LEFT JOIN entries USING ("group")
"""

record_in: Callable[[str], SessionRecord] = msgspec.json.Decoder(SessionRecord).decode


class Declaration(NamedTuple):
    """A group as `POST /groups`, or the first of its sessions, describes it."""

    name: str
    size: int | None
    split: Split
    policy: str
    idle_timeout: float = IDLE_TIMEOUT
    owner: str | None = None
    version: int | None = None


def require_agreement(group: sqlite3.Row, asked: Declaration) -> None:
    """Raise Conflict if a group isn't as a later declaration or session takes it to be."""
    name, size = group["name"], group["size"]
    if asked.size and not size:
        raise Conflict(f"The group {name!r} has sessions that declared no group_size. Choose another name.")
    if asked.size and asked.size != size:
        raise Conflict(f"The group {name!r} has the group_size {size}, which can't become {asked.size}.")
    if size and asked.split != group["split"]:
        raise Conflict(f"The group {name!r} is of the split {group['split']}, and can't take one of {asked.split}.")
    if asked.policy != group["policy"]:
        raise Conflict(f"The group {name!r} is of the policy {group['policy']}. Give each policy's group its own name.")


def mark_in(row: sqlite3.Row) -> Mark:
    """The mark that a session ought to have, given its row of the query `MARKS`."""
    session_id, state, rolled_back, *place = row
    return Mark(session_id, state and GroupState(state), bool(rolled_back), LogPlace(*place) if place[0] else None)


def declare(db: Transaction, asked: Declaration) -> None:
    """Begin a group, unless one has its name.

    One without a size may span gateways that don't know of each other, so they have to give it the same id.
    """
    if db.execute(NEWEST_NAMED, asked.name):
        return
    ((uses,),) = db.execute("SELECT coalesce(max(uses), '') FROM used_names WHERE name = ?", asked.name)
    _insert(db, asked, _new_id() if asked.size else str(uses))


def declare_drawn(
    db: Transaction, asked: Declaration, feed: str, environment: str, offered: Sequence[tuple[str, int]]
) -> tuple[str, int] | None:
    """Begin a group for the first of some draws that is free, and give that. A repeat gets the same one."""
    for group in db.execute(NEWEST_NAMED, asked.name):
        for held in db.execute(draws.OF_GROUP, group["number"]):
            return held["task"], held["epoch"]
        raise Conflict(f"The group {asked.name!r} was begun without a draw. Choose another name.")
    if free := draws.first_free(db, feed, environment, offered):
        task, epoch = free
        draws.hold(db, _insert(db, asked, _new_id()), environment, task, Draw(feed, epoch))
    return free


def _new_id() -> str:
    """A later group's sorts after an earlier one's."""
    seconds, milliseconds = divmod(int(time.time() * 1000), 1000)
    return f"{seconds:x}{milliseconds:03x}{secrets.token_hex(3)}"


def close(db: Transaction, number: int, is_deserted: bool = False) -> None:
    """Take it that no more sessions will join a group. If it still has a free place, it is incomplete.

    So is one that `is_deserted` while it awaits its rewards, if another group can be played for its draw.
    """
    has_free_place = db.execute("SELECT 1 FROM groups WHERE number = ? AND places < size", number)
    if has_free_place or (is_deserted and db.execute(f"{draws.OF_GROUP} AND rewards ISNULL", number)):
        _give_up(db, number)
    db.execute("UPDATE groups SET owner = NULL WHERE number = ?", number)
    if not db.execute(draws.OF_GROUP, number):  # Late members would begin it anew, without its draw.
        forget_if_empty(db, number)


def stall(db: Transaction, number: int) -> None:
    """Stop waiting for a group. One that lacks only rewards holds no producer back, and is logged if they do come."""
    db.execute("UPDATE groups SET is_awaited = FALSE WHERE number = ?", number)
    close(db, number, is_deserted=True)


def forget_if_empty(db: Transaction, number: int) -> None:
    """Free the name of a group that has no sessions."""
    db.execute(
        'DELETE FROM groups WHERE number = ?1 AND NOT EXISTS (SELECT * FROM sessions WHERE "group" = ?1)', number
    )


def roll_back(db: Transaction, name: str, to: int) -> None:
    """Discard a policy's versions above one. A group that is left without a version is the first that a take sees."""
    db.announce_policy(name, rollbacks=(*db.run.policy_named(name).rollbacks, Rollback(time.time(), to)))
    may_be_later = "coalesce(json_extract(record, '$.tally.version_range.newest') > ?, TRUE)"
    later = f'SELECT record, "group" FROM sessions WHERE NOT rolled_back AND {may_be_later}'
    for text, group in db.execute(later, float(to)):
        if was_rolled_back(record := record_in(text), db.run):
            db.execute("UPDATE sessions SET rolled_back = TRUE, needs_mark = TRUE WHERE id = ?", record.id)
            draws.discard(db, group, record)
    evaluations = "SELECT * FROM draws WHERE split = 'eval' AND policy = ? AND epoch > ?"
    for draw in db.execute(evaluations, name, float(to)):  # Those that still run, too.
        draws.lose(db, draw["group"], Exclusion.ROLLED_BACK)
    discarded = 'SELECT "group" FROM entries JOIN sessions USING ("group") WHERE rolled_back'
    db.execute(f"UPDATE groups SET version = NULL WHERE version > ? AND number IN ({discarded})", float(to))


def give_up_unserved(db: Transaction, served: Collection[str]) -> None:
    """Stop waiting for the open sessions of all shards but those with these ids."""
    for row in db.execute('SELECT id, shard, "group" FROM sessions WHERE is_open'):
        if row["shard"] not in served:
            db.execute("UPDATE sessions SET is_open = FALSE WHERE id = ?", row["id"])
            _give_up(db, row["group"])


def take_in(db: Transaction, reports: Mapping[int, Report]) -> None:
    """Bring the tables up to date with the reports of the shards that have these numbers."""
    for report in reports.values():
        if report.run:
            is_another_runs = db.run.saved_at and db.run.logs.keys().isdisjoint(report.run.logs)
            with_our_policies = replace(report.run, policy=db.run.policy, named=db.run.named)
            db.run = db.run.merged(with_our_policies if is_another_runs else report.run)
    touched: dict[int | None, None] = {}
    logged_before: dict[LogPlace, int | None] = {}
    for number, report in reports.items():
        is_known = db.execute("SELECT 1 FROM shards WHERE id = ?", report.shard_id)
        for played in [] if is_known else report.played:
            _hold_for_pruned(db, played)
        for change in [*_undone(db, report), *report.changes]:
            group = _apply(db, report.shard_id, change)
            touched[group] = None
            if change.record and change.record.logged:
                logged_before[change.record.logged] = group
                if change.record.logged.log not in db.run.logs:
                    db.run = db.run.with_log(change.record.logged.log, Log(policy=change.record.policy))
        db.execute("INSERT OR REPLACE INTO shards VALUES (?, ?, ?)", report.shard_id, number, report.last_change)
    _take_over_entries(db, logged_before)
    for group in filter(None, touched):
        _advance(db, group)
    for report in reports.values():
        for change in report.changes:
            if change.record and change.record.outcome is not Outcome.OPEN:
                _compare_mark(db, change.record)


def _hold_for_pruned(db: Transaction, played: Played) -> None:
    """A draw goes by its group's number, so the group is made for a moment."""
    record = played.member
    assert record.draw
    number = _insert(db, Declaration("", None, record.split, record.policy), record.group_id)
    draws.hold(db, number, record.environment, record.task, record.draw)
    db.execute('UPDATE draws SET rewards = ? WHERE "group" = ?', msgspec.json.encode(played.rewards).decode(), number)
    db.execute("DELETE FROM groups WHERE number = ?", number)


def _undone(db: Transaction, report: Report) -> list[Change]:
    """What a shard no longer has, and can't report as gone: it has forgotten, or was put back from an older copy."""
    if not report.is_whole:
        return []
    kept = {change.session_id for change in report.changes}
    known = db.execute("SELECT id FROM sessions WHERE shard = ?", report.shard_id)
    return [Change(session_id, None, "deleted") for (session_id,) in known if session_id not in kept]


def _apply(db: Transaction, shard_id: str, change: Change) -> int | None:
    """Take in one session as it now stands, and give the number of its group."""
    known = next(iter(db.execute("SELECT * FROM sessions WHERE id = ?", change.session_id)), None)
    if known and known["shard"] != shard_id:  # Its creation was never answered, and was repeated on another worker.
        return None
    took_a_place = known is not None and not record_in(known["record"]).retried
    record = change.record
    if not record:
        if known:
            _remove(db, known, took_a_place, is_pruned=change.gone == "pruned")
        if change.gone == "pruned":
            _free_name(db, change.group)
        return None

    group = known["group"] if known else _group_of(db, record)
    rolled_back = record.rolled_back or (known and known["rolled_back"]) or was_rolled_back(record, db.run)
    encoded = msgspec.json.encode(record).decode()
    values = (record.outcome is Outcome.OPEN, record.owner, rolled_back, encoded, record.id)
    if known:
        db.execute("UPDATE sessions SET is_open = ?, owner = ?, rolled_back = ?, record = ? WHERE id = ?", *values)
    else:
        columns = 'is_open, owner, rolled_back, record, id, shard, "group", needs_mark'
        db.execute(f"INSERT INTO sessions ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?, FALSE)", *values, shard_id, group)
    if group and (more_places := (not record.retried) - took_a_place):
        db.execute("UPDATE groups SET places = places + ? WHERE number = ?", more_places, group)
    if record.is_abandoned or record.group_state is GroupState.INCOMPLETE:
        _give_up(db, group)
    if rolled_back:
        draws.discard(db, group, record)
    return group


def _group_of(db: Transaction, record: SessionRecord) -> int | None:
    if not record.group:
        return None
    if found := db.execute("SELECT number FROM groups WHERE name = ? AND id = ?", record.group, record.group_id):
        return int(found[0]["number"])
    number = _insert(db, Declaration(record.group, record.group_size, record.split, record.policy), record.group_id)
    if record.draw:
        draws.hold(db, number, record.environment, record.task, record.draw)
    return number


def _insert(db: Transaction, asked: Declaration, group_id: str) -> int:
    columns = "name, size, split, policy, idle_timeout, owner, version, id, state, is_awaited"
    version = None if asked.version is None else float(asked.version)  # A label may be too large for an integer.
    values = (*asked[:-1], version, group_id, asked.size and GroupState.FILLING, bool(asked.size))
    db.execute(f"INSERT INTO groups ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *values)
    return int(db.execute("SELECT last_insert_rowid()")[0][0])


def _remove(db: Transaction, session: sqlite3.Row, took_a_place: bool, is_pruned: bool) -> None:
    """Its group is no longer whole, unless its place was kept for another. Its number in the log stays taken."""
    group = session["group"]
    db.execute("DELETE FROM sessions WHERE id = ?", session["id"])
    if not group:
        return
    if is_pruned:
        for log, number in db.execute('SELECT log, number FROM entries WHERE "group" = ?', group):
            db.run = db.run.with_log(log, Log(pruned=number, last=number))
            db.execute(
                'DELETE FROM entries WHERE log = ?1 AND (number = ?2 OR number < ?2 AND "group" ISNULL)', log, number
            )
    if is_pruned or took_a_place:
        _give_up(db, group)
        db.execute('UPDATE entries SET "group" = NULL WHERE "group" = ?', group)
    forget_if_empty(db, group)


def _free_name(db: Transaction, name: str | None) -> None:
    """Once a prune has taken all of a group, the next of its name gets another id. It may never have reported any."""
    for group in db.execute("SELECT number FROM groups WHERE name = ? AND size ISNULL", name):
        forget_if_empty(db, group["number"])
    if name and not db.execute(NEWEST_NAMED, name):
        db.execute("INSERT INTO used_names VALUES (?, 1) ON CONFLICT DO UPDATE SET uses = uses + 1", name)


def _advance(db: Transaction, number: int) -> None:
    """Mark a group as complete once all its members have ended, and log it once none awaits its reward."""
    has_ended = """
        SELECT state, split, policy, is_awaited FROM groups
        WHERE number = ?1 AND places >= size AND state != 'incomplete'
        AND NOT EXISTS (SELECT * FROM sessions WHERE "group" = ?1 AND is_open = TRUE)
    """
    for state, split, policy, is_awaited in db.execute(has_ended, number):
        if state == GroupState.FILLING:
            _set_state(db, number, GroupState.COMPLETE)
        is_logged = db.execute('SELECT 1 FROM entries WHERE "group" = ?', number)
        if is_awaited or not is_logged:
            members = [record_in(row["record"]) for row in db.execute(MEMBERS, number)]
            if not is_logged and group_exclusion(members) is Exclusion.HELD_BACK:
                return
            if any(map(draws.evaluated_other_weights, members)):
                _give_up(db, number)
                return
            draws.settle(db, number, members)
        if split == Split.TRAIN and not is_logged:
            log = log_of(policy, db.log)
            db.run = db.run.with_log(log, Log(policy=policy))
            _enter(db, LogPlace(log, db.run.logs[log].last + 1, time.time()), number)
        db.execute("UPDATE groups SET is_awaited = FALSE, owner = NULL WHERE number = ? AND is_awaited", number)


def _take_over_entries(db: Transaction, logged_before: Mapping[LogPlace, int | None]) -> None:
    """Enter the groups that others have logged under their old numbers, so that positions keep their meaning."""
    by_log: dict[str, dict[int, tuple[LogPlace, int | None]]] = defaultdict(dict)
    for place, group in logged_before.items():
        if not db.execute('SELECT 1 FROM entries WHERE "group" = ?', group):
            db.run = db.run.with_log(place.log, Log(last=place.number))
            if _is_kept_up(db, group):
                by_log[place.log][place.number] = place, group

    def new_entries(log: str) -> Iterable[tuple[LogPlace, int | None]]:
        """A number whose group is gone, or has lost a member, gets an empty entry."""
        ((entered,),) = db.execute("SELECT coalesce(max(number), 0) FROM entries WHERE log = ?", log)
        missing = range(max(entered, db.run.logs[log].pruned) + 1, db.run.logs[log].last + 1)
        numbers = sorted({*missing, *by_log[log]})
        return [by_log[log].get(number, (LogPlace(log, number, 0), None)) for number in numbers]

    for place, group in heapq.merge(*map(new_entries, db.run.logs), key=lambda entry: entry[0].at):
        _enter(db, place, group)


def _enter(db: Transaction, place: LogPlace, group: int | None) -> None:
    entry = 'INSERT INTO entries (log, number, at, "group") VALUES (?, ?, ?, ?)'
    filling_an_empty_one = 'ON CONFLICT (log, number) DO UPDATE SET "group" = excluded."group" WHERE "group" ISNULL'
    db.execute(f"{entry} {filling_an_empty_one}", place.log, place.number, place.at, group)
    db.execute('UPDATE sessions SET needs_mark = TRUE WHERE "group" = ? AND NOT is_open', group)
    oldest = """
        SELECT min(json_extract(record, '$.tally.version_range.oldest')) FROM sessions WHERE "group" = ?1
        GROUP BY "group" HAVING NOT max(rolled_back)
    """
    db.execute(f"UPDATE groups SET version = ({oldest}) WHERE number = ?1", group)
    db.run = db.run.with_log(place.log, Log(last=place.number))


def _is_kept_up(db: Transaction, number: int | None) -> bool:
    return bool(db.execute("SELECT 1 FROM groups WHERE number = ? AND state != 'incomplete'", number))


def _give_up(db: Transaction, number: int | None) -> None:
    if _is_kept_up(db, number):
        _set_state(db, number, GroupState.INCOMPLETE)
        draws.give_back(db, number)
        db.execute("UPDATE groups SET is_awaited = FALSE, owner = NULL WHERE number = ?", number)


def _set_state(db: Transaction, number: int | None, state: GroupState) -> None:
    """Members that are open get the mark when they end, since until then their worker owns their rows."""
    db.execute("UPDATE groups SET state = ? WHERE number = ?", state, number)
    db.execute('UPDATE sessions SET needs_mark = TRUE WHERE "group" = ? AND NOT is_open', number)


def _compare_mark(db: Transaction, record: SessionRecord) -> None:
    """A session needs its mark until its shard reports that it has it."""
    for row in db.execute(f"{MARKS} WHERE sessions.id = ?", record.id):
        right = mark_in(row)
        has = Mark(record.id, record.group_state, record.rolled_back, right.logged and record.logged)
        db.execute("UPDATE sessions SET needs_mark = ?1 WHERE id = ?2 AND needs_mark != ?1", has != right, record.id)
