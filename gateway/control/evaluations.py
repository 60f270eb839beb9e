"""Evaluation on a schedule. An update waits until the version that it would replace has had its evaluations."""

import json
import logging
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from gateway.control import draws
from gateway.control.calls import Due, Schedule
from gateway.control.links import HasLeft
from gateway.control.policy import PolicyControl
from gateway.errors import InvalidRequest, WorkerUnavailable
from recorder.run import Feed
from recorder.terms import DEFAULT_POLICY

log = logging.getLogger("tokentape")

_SILENT_SECONDS = 300.0
"""How long updates wait for an evaluation whose producers have died, and may be started again."""


@dataclass(slots=True)
class _Progress:
    """What is known of one schedule. After a restart, its producers find in the draws what is finished."""

    producers: set[str | None] = field(default_factory=set)
    heard_at: float = field(default_factory=lambda: time.monotonic())
    finished: tuple[int, int] | None = None
    """The version that was evaluated last, and how many rollbacks there had been by then."""


class Evaluations:
    """The run's schedules, each under its feed and its environment."""

    def __init__(self, policy: PolicyControl) -> None:
        self._policy = policy
        self._links = policy.links
        self._tables = policy.links.tables
        self._progress: defaultdict[tuple[str, str], _Progress] = defaultdict(_Progress)

    async def next_due(self, feed: str, asked: Schedule, producer: str | None, has_left: HasLeft) -> Due:
        """Keep a producer's schedule, and give the version that it is to evaluate, once there is one."""
        key = (feed, asked.environment)
        progress = self._progress[key]
        if asked.every is None:
            progress.producers.discard(producer)
            if not progress.producers:
                await self._write("DELETE FROM schedules WHERE feed = ? AND environment = ?", *key)
            return Due()
        progress.producers.add(producer)
        progress.heard_at = time.monotonic()
        if asked.finished is not None:
            progress.finished = (asked.finished, len(self._policy.saved(asked.policy).rollbacks))
        schedule = (*key, asked.policy, asked.every, json.dumps([asked.policy, *asked.other_policies]))
        await self._write("INSERT OR REPLACE INTO schedules VALUES (?, ?, ?, ?, ?)", *schedule)
        async for _ in self._links.each_change(time.monotonic() + asked.wait, has_left):
            if (version := await self._due(progress, asked.policy, asked.every)) is not None:
                return self._pinned(feed, asked, version)
            label = self._policy.saved(asked.policy).version
            if label and await self._policy.current_version(asked.policy) is None:
                raise InvalidRequest(
                    f"The evaluation {asked.environment!r} would never be due, since the version {label!r} is no "
                    "integer. Announce each step's number with resume."
                )
        return Due()

    async def finish_first(self, policy: str, has_left: HasLeft) -> None:
        """Return once no evaluation needs a policy's present weights. Call this before they change."""
        announced: set[str] = set()
        async for _ in self._links.each_change(math.inf, has_left):
            if not (unfinished := await self._unfinished(policy)):
                return
            for environment in unfinished - announced:
                log.info("The update waits for the evaluation on %s.", environment)
            announced |= unfinished
        raise WorkerUnavailable("The gateway is stopping, and an evaluation still needs these weights.")

    def _pinned(self, feed: str, asked: Schedule, version: int) -> Due:
        """Under a policy of its own, an evaluation holds that one's updates, and not the trainer's."""
        if asked.policy == self._tables.run.feeds.get(feed, Feed()).policy:
            return Due(version=version, pinned_by="holding the update")
        policy = self._policy.saved(asked.policy)
        if asked.policy == DEFAULT_POLICY or policy.has_own_engines:
            return Due(version=version, pinned_by="engines of its own")
        if asked.adapter or policy.adapter:
            return Due(version=version, pinned_by="an adapter")
        raise InvalidRequest(
            f"The evaluation {asked.environment!r} would sample whichever weights the trainer has loaded. "
            f"Give it an adapter, or give the policy {asked.policy} engines, or leave the policy out."
        )

    async def _unfinished(self, policy: str) -> set[str]:
        unfinished = set()
        for feed, environment, evaluated, every, held in self._tables.read("SELECT * FROM schedules"):
            if policy not in json.loads(held) or self._policy.saved(policy).paused:
                continue
            progress = self._progress[feed, environment]
            if (version := await self._due(progress, evaluated, every)) is None:
                continue
            if environment in draws.environments_being_played(self._tables, feed):
                progress.heard_at = time.monotonic()
            if time.monotonic() - progress.heard_at < _SILENT_SECONDS:
                unfinished.add(environment)
                continue
            log.warning("No producer is left to evaluate version %d on %s. Its schedule ends.", version, environment)
            await self._write("DELETE FROM schedules WHERE feed = ? AND environment = ?", feed, environment)
        return unfinished

    async def _due(self, progress: _Progress, name: str, every: int) -> int | None:
        """In a pause the weights may be those of either version."""
        version, policy = await self._policy.current_version(name), self._policy.saved(name)
        if version is None or version % every or policy.paused:
            return None
        return None if progress.finished == (version, len(policy.rollbacks)) else version

    async def _write(self, statement: str, *values: object) -> None:
        await self._tables.write(lambda db: db.execute(statement, *values))
        self._links.changes.announce()
