"""Where a run's time goes: what limits it, and what its steps waited for."""

import os

from recorder.bottleneck import Bottleneck, bottleneck_in, steps_in
from recorder.sources import open_source
from recorder.takes import TakeRecord


def bottleneck(
    store: str | os.PathLike[str], *, environment: str | None = None, policy: str | None = None
) -> Bottleneck | None:
    """Name what limits a run now, and what would help. It is None until a training group has ended.

    Args:
        store: A store's folder, or an archive's path or URI.
        environment: Look only at the groups of this environment.
        policy: Look only at the groups and the feeds of this policy.
    """
    with open_source(store) as opened:
        return bottleneck_in(opened, environment, policy)


def steps(store: str | os.PathLike[str], *, version: int | None = None, policy: str | None = None) -> list[TakeRecord]:
    """List the takes of a run's feeds, oldest first, each with the groups that it gave, skipped and waited for.

    In a run without a feed, the groups of each of the newest versions stand for a take.

    Args:
        store: A store's folder, or an archive's path or URI.
        version: List only the takes under this version.
        policy: List only those of this policy.
    """
    with open_source(store) as opened:
        return steps_in(opened, version, policy)
