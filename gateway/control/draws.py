"""The producers' place in their tasks: which task of which epoch each group plays, so that each is trained once.

A draw is a task in one epoch. A group holds it from its start, and no other can have it meanwhile. If the group is
lost to its feed, the draw is free again, and that feed never gives the group. An evaluation's epoch is its version.
"""

import json
from collections.abc import Sequence

from gateway.control.calls import FreeDraw, Loss, Survey, Surveyed
from gateway.control.tables import Tables, Transaction
from recorder.groups import Exclusion, own_exclusion
from recorder.session import Draw, SessionRecord, VersionRange
from recorder.terms import Split

HISTORY_GROUPS = 16
_LOSSES_AT_ONCE = 1000

OF_GROUP = 'SELECT * FROM draws WHERE "group" = ?'
OF_FEED = f"{OF_GROUP} AND feed = ?"
_HELD = "FROM draws WHERE feed = ? AND environment = ? AND task = ? AND lost_to ISNULL"
_HOLDER = f'SELECT "group", group_id {_HELD} AND epoch = ?'
_HISTORY = f"SELECT rewards {_HELD} AND epoch < ? AND rewards NOTNULL ORDER BY epoch DESC LIMIT {HISTORY_GROUPS}"
_LOSSES = "SELECT lost_to FROM draws WHERE feed = ? AND environment = ? AND task = ? AND epoch = ?"
_BEING_PLAYED = """
    SELECT DISTINCT environment FROM groups CROSS JOIN draws ON "group" = number
    WHERE is_awaited AND owner NOTNULL AND feed = ?
"""


def survey(tables: Tables, feed: str, asked: Survey) -> Surveyed:
    """Which of some draws are free, and which others have become so since the producer last asked.

    A group may be lost between any two readings. In this order, the producer hears of that now or the next time.
    """
    being_played = [] if asked.draws else environments_being_played(tables, feed)
    ((last_loss,),) = tables.read("SELECT coalesce(max(loss), 0) FROM draws")
    if asked.after_loss is not None:
        last_loss = min(last_loss, asked.after_loss)  # Tables that were filled anew count from 0.
    free = []
    for task, epoch in asked.draws:
        key = (feed, asked.environment, task, epoch)
        if not tables.read(_HOLDER, *key):
            earlier = tables.read(_HISTORY, *key) if asked.with_history else []
            history = [json.loads(rewards) for (rewards,) in reversed(earlier)]
            losses = [cause for (cause,) in tables.read(_LOSSES, *key) if cause]
            free.append(FreeDraw(task=task, epoch=epoch, losses=losses, history=history))
    query = f"SELECT * FROM draws WHERE loss > ? AND +feed = ? ORDER BY loss LIMIT {_LOSSES_AT_ONCE}"
    rows = tables.read(query, last_loss, feed)
    return Surveyed(
        free=free,
        losses=[Loss.model_validate(dict(row)) for row in rows],
        last_loss=rows[-1]["loss"] if rows else last_loss,
        being_played=being_played,
    )


def environments_being_played(tables: Tables, feed: str) -> list[str]:
    """Those of which a producer has a group open."""
    return [environment for (environment,) in tables.read(_BEING_PLAYED, feed)]


def first_free(
    db: Transaction, feed: str, environment: str, draws: Sequence[tuple[str, int]]
) -> tuple[str, int] | None:
    """The first of some draws that no group holds."""
    return next((draw for draw in draws if not db.execute(_HOLDER, feed, environment, *draw)), None)


def hold(db: Transaction, group: int | None, environment: str | None, task: str | None, draw: Draw) -> None:
    """Give a group its draw. Tables that are filled anew from the shards may meet several, and keep the latest."""
    ((group_id, split, policy),) = db.execute("SELECT id, split, policy FROM groups WHERE number = ?", group)
    key = (draw.feed, environment, task, draw.epoch)
    lost_to = None
    for rival in db.execute(_HOLDER, *key):
        if rival["group_id"] > group_id:
            lost_to = Exclusion.INCOMPLETE
        else:
            lose(db, rival["group"], Exclusion.INCOMPLETE)
    values = (group, group_id, split, policy, *key, lost_to)
    db.execute("INSERT INTO draws VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)", *values)


def settle(db: Transaction, group: int, members: Sequence[SessionRecord]) -> None:
    """Add a complete group to its task's history. If none of its members counts, it is lost."""
    rewards = [member.reward for member in members if not own_exclusion(member)]
    db.execute('UPDATE draws SET rewards = ? WHERE "group" = ?', json.dumps(rewards), group)
    if not rewards:
        lose(db, group, Exclusion.ABORTED)


def evaluated_other_weights(session: SessionRecord) -> bool:
    """Whether a session counts in an evaluation, although the version that this names didn't sample it."""
    if not (session.draw and session.split is Split.EVAL and session.tally) or own_exclusion(session):
        return False
    return session.tally.version_range not in (None, VersionRange(session.draw.epoch, session.draw.epoch))


def lose(db: Transaction, group: int | None, cause: Exclusion) -> None:
    """Free a group's draw, if it holds one."""
    number = "SELECT coalesce(max(loss), 0) + 1 FROM draws"
    db.execute(f'UPDATE draws SET lost_to = ?, loss = ({number}) WHERE "group" = ? AND lost_to ISNULL', cause, group)


def discard(db: Transaction, group: int | None, session: SessionRecord) -> None:
    """Free the draw of a group with a member that was rolled back. By the next take, its producers may have ended."""
    if not own_exclusion(session):
        lose(db, group, Exclusion.ROLLED_BACK)


def give_back(db: Transaction, group: int | None) -> None:
    """Free the draw of a group that won't be completed. One that was, and is pruned now, keeps it."""
    if db.execute(f"{OF_GROUP} AND rewards ISNULL", group):
        lose(db, group, Exclusion.INCOMPLETE)
