"""The feed's twin for callers without an event loop."""

import math
from typing import Any

from gateway.runtime.threads import LoopThread
from recorder.advantages import Estimator
from trainer_bridge.client.feed import Feed, FeedBatch
from trainer_bridge.groups import RewardFunction


class BlockingFeed:
    """A `Feed` whose methods block. `BlockingRecorder.feed` gives one.

    Attributes:
        name: The name under which the gateway keeps the committed position.
    """

    def __init__(self, feed: Feed, thread: LoopThread) -> None:
        self.name = feed.name
        self._feed = feed
        self._thread = thread

    def take(
        self,
        count: int,
        *,
        wait: float = math.inf,
        max_lag: int | None = None,
        current_version: int | None = None,
        needs_spread: bool = False,
        scale: bool = True,
        reward_function: RewardFunction | None = None,
        estimator: Estimator = "grpo",
    ) -> FeedBatch[None]:
        """Wait for the next `count` groups, and download them.

        Args:
            count: How many groups the batch is to have.
            wait: The seconds after which a batch with fewer groups, or none, will do.
            max_lag: How many versions a group's oldest token may be behind. Other groups are skipped.
            current_version: The version that the lag is measured from. By default it is the one last announced.
            needs_spread: Whether to skip groups whose rewards are all equal, which give no gradient.
            scale: Whether advantages are divided by the standard deviation of the group's rewards.
            reward_function: As for `grpo_groups`. `needs_spread` still goes by the recorded rewards.
            estimator: `grpo` or `leave_one_out`, as for `grpo_groups`.
        """
        taking = self._feed.take(
            count,
            wait=wait,
            max_lag=max_lag,
            current_version=current_version,
            needs_spread=needs_spread,
            scale=scale,
            reward_function=reward_function,
            estimator=estimator,
        )
        batch = self._thread.run(taking)
        return FeedBatch(batch.groups, batch.skipped, batch.position, self.commit)

    def commit(self, position: str) -> None:
        """Make a position the feed's. The groups before it no longer hold producers back, and may be pruned.

        Args:
            position: That of a batch. It may be earlier than the committed one.
        """
        self._thread.run(self._feed.commit(position))

    def set_ahead(self, groups: int | None) -> None:
        """Set how far producers may run ahead of the trainer. The gateway keeps the limit.

        Args:
            groups: Producers that name this feed wait while so many groups are begun and not committed. None lifts it.
        """
        self._thread.run(self._feed.set_ahead(groups))

    def state(self) -> dict[str, Any]:
        """Return the feed's state, as `GET /feeds/{name}` gives it: its `position`, `backlog`, `begun` and `ahead`."""
        return self._thread.run(self._feed.state())

    def delete(self) -> None:
        """Have the gateway forget the feed's position and limit. The groups stay."""
        self._thread.run(self._feed.delete())
