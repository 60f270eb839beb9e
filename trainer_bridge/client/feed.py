"""A trainer's end of a feed, the rollout queue from which it takes complete groups."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar
from urllib.parse import quote

from recorder.groups import Estimator
from recorder.threads import gather_or_cancel
from recorder.trajectory import Trajectory
from trainer_bridge.client.control import LONG_POLL_SECONDS, Control, ControlError, Json, NotFound
from trainer_bridge.groups import Group, RewardFunction, grpo_groups, has_gradient

Committing = TypeVar("Committing")
OnStale = Literal["wait", "skip"]

_CALLS_AT_ONCE = 16
log = logging.getLogger("tokentape")


@dataclass(frozen=True, slots=True)
class SkippedGroup:
    """A group that a take passed over.

    Attributes:
        name: The group's. It is None if all of its sessions are gone.
        task: That of its sessions.
        cause: Why it was skipped, such as `stale`.
        mean_reward: Of its members that count, if any does.
    """

    name: str | None
    task: str | None
    cause: str
    mean_reward: float | None


@dataclass(frozen=True, slots=True)
class FeedBatch(Generic[Committing]):
    """What one take gave.

    Attributes:
        groups: The complete groups, oldest first, with their trajectories and advantages.
        skipped: How many groups were passed over on the way, by the reason, such as `stale`.
        position: The place after them all. Save it with the checkpoint, and resume with it as `after`.
        skipped_groups: Each of the groups that were passed over.
    """

    groups: list[Group]
    skipped: dict[str, int]
    position: str
    _commit: Callable[[str], Committing] = field(repr=False)
    skipped_groups: list[SkippedGroup] = field(default_factory=list)

    def commit(self) -> Committing:
        """Make this batch's position the feed's, once it is trained and saved. With a `Recorder`, await it."""
        return self._commit(self.position)


class Feed:
    """Reads the gateway's log of complete groups. `Recorder.feed` gives one.

    Each take goes on from the one before, whether or not that was committed.

    Attributes:
        name: The name under which the gateway keeps the committed position.
    """

    def __init__(self, control: Control, name: str, after: str | None, policy: str | None) -> None:
        self.name = name
        self._control = control
        self._path = f"/feeds/{quote(name, safe='')}"
        self._after = after
        self._settings = {"policy": policy} if policy else {}
        self._has_told_policy = False
        self._taking = asyncio.Lock()
        self._connections = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def take(
        self,
        count: int,
        *,
        wait: float = math.inf,
        max_lag: int | None = None,
        on_stale: OnStale = "wait",
        current_version: int | None = None,
        needs_spread: bool = False,
        scale: bool = True,
        reward_function: RewardFunction | None = None,
        estimator: Estimator = "grpo",
    ) -> FeedBatch[Coroutine[Any, Any, None]]:
        """Wait for the next `count` groups, and download them.

        Args:
            count: How many groups the batch is to have.
            wait: The seconds after which a batch with fewer groups, or none, will do.
            max_lag: How many versions a group's oldest token may be behind. Other groups are skipped.
            on_stale: With `wait`, a begun group is waited for before it would go stale, and the producers are paced.
                `skip` gives groups as they end, and so loses the slow ones.
            current_version: The version that the lag is measured from. By default the one last announced or loaded.
            needs_spread: Whether to skip groups whose rewards are all equal, which give no gradient.
            scale: Whether advantages are divided by the standard deviation of the group's rewards.
            reward_function: As for `grpo_groups`. What it gives is stored as the named reward `trained`.
            estimator: `grpo`, `leave_one_out` or `reward_to_go`, as for `grpo_groups`.
        """
        asked: Json = {"count": count, "max_lag": max_lag, "current_version": current_version, "on_stale": on_stale}
        spread_is_ours = needs_spread and (reward_function or estimator == "reward_to_go")  # The gateway can't tell.
        asked |= {"needs_spread": needs_spread and not spread_is_ours, "without_spread": []}
        deadline = time.monotonic() + wait
        known: dict[str, Trajectory] = {}
        async with self._taking:
            while True:
                taken, sessions = await self._fetch(asked, deadline, known)
                groups = grpo_groups(sessions, scale=scale, reward_function=reward_function, estimator=estimator)
                flat = [group.name for group in groups if spread_is_ours and not has_gradient(group)]
                if not flat:
                    break
                asked["without_spread"] += flat
            if reward_function:
                await self._store_rewards(groups)
            self._after = taken["position"]
        skipped = [SkippedGroup(**each) for each in taken["skipped_groups"]]
        return FeedBatch(groups, taken["skipped"], taken["position"], self.commit, skipped)

    async def commit(self, position: str) -> None:
        """Make a position the feed's. The groups before it no longer hold producers back, and may be pruned.

        Args:
            position: That of a batch. It may be earlier than the committed one.
        """
        await self._call("/commit", {"position": position})

    async def set_ahead(self, groups: int | None) -> None:
        """Set how far producers may run ahead of the trainer. The gateway keeps the limit.

        Args:
            groups: Producers that name this feed wait while so many groups are begun and not committed. None lifts it.
        """
        await self._control.json(self._path, {"ahead": groups, **self._settings}, method="PUT")

    async def state(self) -> dict[str, Any]:
        """Return the feed's state, as `GET /feeds/{name}` gives it: its `position`, `backlog`, `begun` and `ahead`."""
        return await self._call("")

    async def delete(self) -> None:
        """Have the gateway forget the feed's position and limit. The groups stay."""
        await self._control.json(self._path, method="DELETE")
        self._after = None
        self._has_told_policy = False

    async def _call(self, route: str, body: Json | None = None) -> Json:
        if self._settings and not self._has_told_policy:
            await self._control.json(self._path, self._settings, method="PUT")
            self._has_told_policy = True
        return await self._control.json(self._path + route, body)

    async def _fetch(self, asked: Json, deadline: float, known: dict[str, Trajectory]) -> tuple[Json, list[Trajectory]]:
        """A group may be deleted, or lost with its node, before it is downloaded. Another take then leaves it out."""
        taken = await self._wait_for(asked, deadline)
        while True:
            try:
                return taken, await self._download(taken["groups"], known)
            except NotFound:
                failed = taken
                taken = await self._wait_for(asked, deadline)
                if taken["groups"] == failed["groups"]:
                    raise

    async def _wait_for(self, asked: Json, deadline: float) -> Json:
        while True:
            wait = min(max(0.0, deadline - time.monotonic()), LONG_POLL_SECONDS)
            taken = await self._call("/take", asked | {"after": self._after, "wait": wait})
            if len(taken["groups"]) == asked["count"] or time.monotonic() >= deadline:
                return taken

    async def _download(self, groups: list[Json], known: dict[str, Trajectory]) -> list[Trajectory]:

        async def download(session_id: str) -> Trajectory:
            if session_id not in known:
                async with self._connections:
                    known[session_id] = await self._control.trajectory(session_id)
            return known[session_id]

        session_ids = []
        for group in groups:
            session_ids += [member["session_id"] for member in group["members"]]
            session_ids += group["aborted"]
        return await gather_or_cancel(map(download, session_ids))

    async def _store_rewards(self, groups: list[Group]) -> None:
        """The first that a session was trained on stays. A take works without that, as on a full disk."""

        async def store(session: Trajectory) -> None:
            async with self._connections:
                await self._control.score(session.id, None, {"rewards": {"trained": session.reward}}, is_brief=True)

        sessions = [member.trajectory for group in groups for member in group.members]
        try:
            await gather_or_cancel(store(session) for session in sessions if "trained" not in session.rewards)
        except ControlError as failure:
            log.error("The rewards that this batch trains on can't be stored. %s", failure)
