"""Writes the record of each take to a worker's shard, where readers and the archive find it."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from gateway.control import groups
from gateway.control.links import Link, Links
from gateway.control.tables import Tables
from recorder.groups import Exclusion
from recorder.run import LogEntry
from recorder.takes import DrawnGroup, TakeRecord, drawn_group

_GROUPS_AT_ONCE = 64
_GROUP_AT = 'SELECT "group" FROM entries WHERE log = ? AND number = ?'
_NAME = "SELECT name FROM groups WHERE number = ?"


@dataclass(slots=True)
class Asking:
    """A trainer's calls from one position, up to the one that gives it all that it asks for.

    Attributes:
        kept_places: The numbers of the running groups for which a place was kept.
    """

    policy: str
    position: str
    began_at: float
    kept_places: set[int] = field(default_factory=set)
    fates: Mapping[LogEntry, Exclusion | None] = field(default_factory=dict)
    known: dict[LogEntry, tuple[int | None, DrawnGroup]] = field(default_factory=dict)
    """The number and the facts of each group that it has met."""
    was_filled: bool = False


class Takes:
    """Keeps the record of all feeds. A call that gives nothing new writes nothing."""

    def __init__(self, tables: Tables, links: Links) -> None:
        self._tables = tables
        self._links = links
        self._latest: dict[str, Asking] = {}
        self._unwritten: dict[tuple[str, float], TakeRecord] = {}
        """What no shard has taken yet, as on a full disk. It goes with the next take."""

    def begin(self, feed: str, policy: str, position: str, has_refused_some: bool) -> Asking:
        """Take note of a call. It goes on with the last from its position, unless that gave all that was wanted."""
        last = self._latest.get(feed)
        if not last or last.position != position:
            self._latest[feed] = Asking(policy, position, time.time())
        elif last.was_filled and not has_refused_some:
            self._latest[feed] = Asking(policy, position, time.time(), fates=last.fates)
        return self._latest[feed]

    async def end(
        self, feed: str, asking: Asking, fates: Mapping[LogEntry, Exclusion | None], count: int, version: int | None
    ) -> None:
        """Record a call for `count` groups. `fates` says why each entry was skipped, or None if it was given."""
        asking.was_filled = sum(not cause for cause in fates.values()) == count
        if fates and fates != asking.fates:
            asking.fates = fates
            self._unwritten[feed, asking.began_at] = await self._record(feed, asking, fates, count, version)
        await self._write()

    async def _record(
        self, feed: str, asking: Asking, fates: Mapping[LogEntry, Exclusion | None], count: int, version: int | None
    ) -> TakeRecord:
        ended_at = time.time()
        in_vain = set(asking.kept_places)
        drawn = []
        for entry, cause in fates.items():
            if entry not in asking.known:
                asking.known[entry] = self._group_at(entry)
            number, group = asking.known[entry]
            drawn.append(replace(group, entry=entry, skipped=cause, kept_a_place=number in asking.kept_places))
            if number and not cause:
                in_vain.discard(number)
            if len(drawn) % _GROUPS_AT_ONCE == 0:
                await asyncio.sleep(0)
        names = tuple(name for number in sorted(in_vain) for (name,) in self._tables.read(_NAME, number))
        return TakeRecord(
            feed=feed,
            policy=asking.policy,
            began_at=asking.began_at,
            ended_at=ended_at,
            version=version,
            count=count,
            groups=tuple(drawn),
            waited_in_vain=names,
        )

    def _group_at(self, entry: LogEntry) -> tuple[int | None, DrawnGroup]:
        number = next((row["group"] for row in self._tables.read(_GROUP_AT, *entry)), None)
        members = self._tables.read(groups.MEMBERS, number)
        return number, drawn_group([groups.record_in(row["record"]) for row in members])

    async def _write(self) -> None:
        for link in self._links.serving:
            takes = list(self._unwritten.values())
            if takes and await self._links.ask_those_up(partial(_keep, takes), [link]):
                written = set(map(id, takes))
                self._unwritten = {key: take for key, take in self._unwritten.items() if id(take) not in written}


async def _keep(takes: list[TakeRecord], link: Link) -> None:
    await link.worker.keep_takes(takes)
