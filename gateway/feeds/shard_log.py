"""The log of a gateway's own shard."""

import asyncio
import contextlib
import time
from functools import partial

from gateway.errors import Conflict
from gateway.feeds.calls import GroupName, Skip, TakenGroup, TakenMember
from gateway.feeds.log import FeedName, FeedRow, LogPage, LogQuery, LogState, Offer, OwnedGroup, Skips, Wanted
from gateway.policy.holds import Holds
from gateway.sessions.registry import SessionRegistry
from recorder.advantages import advantages, lacks_spread
from recorder.errors import GroupConflict, StoreError
from recorder.store import group_log, groups
from recorder.store.group_log import LoggedGroup
from recorder.store.reader import Snapshot

_LONGEST_WAIT_SECONDS = 1.0


class ShardLog:
    """A `GroupLog` on the shard that `sessions` writes to. That class describes the methods."""

    def __init__(self, sessions: SessionRegistry, holds: Holds) -> None:
        self._store = sessions.store
        self._metrics = sessions.metrics
        self._owners = sessions.owners
        self._changes = sessions.group_changes
        self._holds = holds
        self._skips_counted_through: dict[str, int] = {}

    async def state(self, asked: FeedName) -> LogState:
        return await self._store.read(partial(_state, feed=asked.feed))

    async def read(self, asked: LogQuery) -> LogPage:
        return await self._store.read(partial(_page, asked=asked))

    async def wait(self, known: LogState) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                while True:
                    change = self._changes.next()
                    if await self.state(known) != known:
                        return
                    await change.wait()

    async def save_feed(self, row: FeedRow) -> None:
        await self._store.transact(lambda db: group_log.save_feed(db, row.feed, row.committed, row.ahead))
        self._changes.announce()

    async def delete_feed(self, asked: FeedName) -> None:
        await self._store.transact(lambda db: group_log.delete_feed(db, asked.feed))
        self._skips_counted_through.pop(asked.feed, None)
        self._changes.announce()

    async def note_skips(self, skips: Skips) -> None:
        counted_through = self._skips_counted_through.get(skips.feed, 0)
        for number, reason in skips.reasons.items():
            if number > counted_through:
                self._metrics.skipped_groups.labels(skips.feed, reason).inc()
        self._skips_counted_through[skips.feed] = max(counted_through, *skips.reasons)
        if skips.frees_room:
            with contextlib.suppress(StoreError):  # A take works on a full disk, where no group could begin anyway.
                await self._store.transact(lambda db: group_log.pass_over(db, skips.feed, skips.reasons))
            self._changes.announce()

    async def has_group(self, asked: GroupName) -> bool:
        return await self._store.read(lambda shard: groups.is_declared(shard, asked.name))

    async def begin_group(self, asked: OwnedGroup) -> None:
        new = asked.group
        stalls_at = time.time() - self._holds.seconds() + new.idle_timeout
        self._owners.hear_from(asked.owner)
        try:
            await self._store.transact(
                lambda db: groups.begin(db, new.name, new.size, new.split, stalls_at, asked.owner)
            )
        except GroupConflict as conflict:
            raise Conflict(str(conflict)) from None

    async def close_group(self, asked: GroupName) -> None:
        await self._store.transact(lambda db: groups.close(db, asked.name))
        self._changes.announce()

    async def update_metrics(self) -> None:
        """Set each feed's backlog in the metrics."""
        backlogs = await self._store.read(group_log.backlogs)
        self._metrics.feed_backlog.clear()
        for feed, backlog in backlogs.items():
            self._metrics.feed_backlog.labels(feed).set(backlog)


def _state(shard: Snapshot, feed: str) -> LogState:
    return LogState(feed=feed, **group_log.marks(shard, feed)._asdict())


def _page(shard: Snapshot, asked: LogQuery) -> LogPage:
    offers = []
    wanted = asked.count
    for entry in group_log.entries(shard, asked.after):
        if not wanted:
            break
        found = _offered(entry.group, asked.wanted)
        offers.append(Offer(number=entry.number, logged_at=entry.logged_at, found=found))
        if isinstance(found, TakenGroup):
            wanted -= 1
    return LogPage(state=_state(shard, asked.feed), offers=offers)


def _offered(group: LoggedGroup | None, wanted: Wanted) -> TakenGroup | Skip:
    if group is None:
        return Skip.INCOMPLETE
    if not group.rewards:
        return Skip.ABORTED
    if wanted.versions:
        oldest, newest = wanted.versions
        if group.versions is None:
            return Skip.UNKNOWN_VERSION
        if group.versions.newest > newest:
            return Skip.FUTURE_VERSION
        if group.versions.oldest < oldest:
            return Skip.STALE
    rewards = list(group.rewards.values())
    if wanted.needs_spread and lacks_spread(rewards):
        return Skip.NO_SPREAD
    members = [
        TakenMember(session_id=session_id, reward=reward, advantage=advantage)
        for session_id, reward, advantage in zip(group.rewards, rewards, advantages(rewards), strict=True)
    ]
    return TakenGroup(name=group.name, members=members, aborted=group.aborted)
