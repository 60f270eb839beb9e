"""Puts the coordinator's parts together, and ends what has been left: what a lost owner had open, and idle groups."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable
from functools import partial

from gateway.control import groups
from gateway.control.evaluations import Evaluations
from gateway.control.feeds import Feeds
from gateway.control.links import ROUND_SECONDS, Link, Links
from gateway.control.policy import PolicyControl
from gateway.control.sessions import Sessions
from gateway.control.tables import Tables
from gateway.settings import GatewaySettings
from recorder.errors import TokentapeError

log = logging.getLogger("tokentape")

SWEEP_SECONDS = 1.0
SILENCE_SECONDS = 60.0
"""How long an owner may be silent. A Recorder beats every ten seconds."""
_LONGEST_STEP_SECONDS = 5.0
"""Of a longer time between two sweeps, the rest doesn't count: the gateway was frozen."""
_DESERTED_SECONDS = 300.0
"""How long takes wait for the next member or reward of a group that no producer holds open. It may never come."""

_IDLE_GROUPS = """
    SELECT number, idle_timeout, (SELECT count(*) FROM sessions WHERE "group" = groups.number),
        owner ISNULL AND split = 'train', policy FROM groups
    WHERE is_awaited AND NOT EXISTS (SELECT * FROM sessions WHERE "group" = groups.number AND is_open = TRUE)
"""


class Owners:
    """How long each owner has been silent. Time in which the gateway was frozen or down doesn't count."""

    def __init__(self) -> None:
        self._silences: dict[str, float] = {}
        self._looked_at = time.monotonic()

    def hear_from(self, owner: str | None) -> None:
        """Start an owner's silence anew. The next look adds all the time since the last, so that is taken off."""
        if owner:
            self._silences[owner] = -min(time.monotonic() - self._looked_at, _LONGEST_STEP_SECONDS)

    def lost(self) -> list[str]:
        """The owners that have been silent for too long. Call this about once a second."""
        now = time.monotonic()
        step = min(now - self._looked_at, _LONGEST_STEP_SECONDS)
        self._looked_at = now
        self._silences = {owner: silence + step for owner, silence in self._silences.items()}
        return list(filter(self.is_lost, self._silences))

    def is_lost(self, owner: str) -> bool:
        """Whether an owner that was found lost still hasn't been heard from."""
        return self._silences[owner] > SILENCE_SECONDS

    def forget(self, owner: str) -> None:
        """Stop watching an owner, unless it has been heard from since it was found lost."""
        if self.is_lost(owner):
            del self._silences[owner]


class Coordinator:
    """The one owner of a run's groups, feeds, owners and policy. `links` are its workers."""

    def __init__(self, tables: Tables, links: list[Link], settings: GatewaySettings) -> None:
        self.links = Links(links, tables)
        self.policy = PolicyControl(self.links)
        self.sessions = Sessions(self.policy, settings)
        self.feeds = Feeds(self.policy, self.sessions)
        self.evaluations = Evaluations(self.policy)
        self.owners = Owners()
        self._tables = tables
        self._idle_seconds: dict[tuple[int, int], float] = {}
        """For each group that has no open member, with how many it has had."""

    @contextlib.asynccontextmanager
    async def running(self, settings: GatewaySettings, is_new_run: bool) -> AsyncIterator[None]:
        """Take over the run, and keep it going while the block lasts. Owners and groups get their full time anew."""
        await self.links.meet()
        await self.policy.start(settings, is_new_run)
        if not is_new_run:
            self.feeds.restore_paces()
        await self.links.catch_up_with_all()
        owned = "SELECT owner FROM sessions WHERE is_open UNION SELECT owner FROM groups WHERE is_awaited"
        for (owner,) in self._tables.read(owned):
            self.owners.hear_from(owner)
        work = [self._sweep(), self._share_caches(), *map(self.links.keep_in_step, self.links.all)]
        chores = list(map(asyncio.create_task, work))
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
            await asyncio.gather(*chores, return_exceptions=True)
            self.links.close()

    async def _share_caches(self) -> None:
        """Keep telling each worker what the others want of each cache. One that is away wants nothing."""
        demands: dict[Link, dict[str, float]] = {}
        totals: defaultdict[str, float] = defaultdict(float)

        def share(link: Link) -> Awaitable[dict[str, float]]:
            own = demands.get(link, {})
            return link.worker.share_caches({name: total - own.get(name, 0) for name, total in totals.items()})

        while len(self.links.serving) > 1:
            demands = await self.links.ask_those_up(share, self.links.serving)
            totals.clear()
            for of_worker in demands.values():
                for name, tokens in of_worker.items():
                    totals[name] += tokens
            await asyncio.sleep(ROUND_SECONDS)

    async def _sweep(self) -> None:
        while not self.links.is_stopping:  # From then on no heartbeat and no member can arrive.
            began = time.monotonic()
            await asyncio.sleep(SWEEP_SECONDS)
            try:
                await self._end_idle_groups(min(time.monotonic() - began, _LONGEST_STEP_SECONDS))
                for owner in self.owners.lost():
                    await self._end_owned(owner)
            except TokentapeError as error:
                log.error("An idle session or group can't be ended. %s", error)

    async def _end_idle_groups(self, seconds: float) -> None:
        """Time in which no turn of a group's policy can be served doesn't count."""
        rows = self._tables.read(_IDLE_GROUPS)
        policies = {row["policy"] for row in rows}
        passed = {name: 0.0 if await self.policy.is_holding(name) else seconds for name in policies}
        before = self._idle_seconds
        idle = {
            (number, had): before.get((number, had), -passed[name]) + passed[name] for number, _, had, _, name in rows
        }
        self._idle_seconds = idle
        self.feeds.deserted = {
            number for number, _, had, is_left, _ in rows if is_left and idle[number, had] >= _DESERTED_SECONDS
        }
        if overdue := [(number, had) for number, timeout, had, *_ in rows if idle[number, had] >= timeout]:
            await self.links.catch_up_with_all()  # A member may have joined just now.
            for number, _, had, *_ in self._tables.read(_IDLE_GROUPS):
                if (number, had) in overdue:
                    await self._tables.write(partial(groups.stall, number=number))
            self.links.changes.announce()

    async def _end_owned(self, owner: str) -> None:
        await self.links.catch_up_with_all()
        if not self.owners.is_lost(owner):  # It was only idle, and has come back meanwhile.
            return
        sessions = self._tables.read("SELECT id, shard FROM sessions WHERE is_open AND owner = ?", owner)
        links = {session_id: self.links.of_shard(shard) for session_id, shard in sessions}
        reachable = {session_id: link for session_id, link in links.items() if link and link.is_up}
        if reachable:
            log.warning("A client has stopped sending heartbeats. Its open sessions are aborted: %d.", len(reachable))
        await asyncio.gather(*(link.worker.abandon(session_id) for session_id, link in reachable.items()))
        for (name,) in self._tables.read("SELECT name FROM groups WHERE is_awaited AND owner = ?", owner):
            await self.sessions.close_group(name, is_owner_lost=True)
        if len(reachable) == len(sessions):
            self.owners.forget(owner)
