"""Which groups a prune removes, and which it keeps for an archive or a feed."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from recorder.store import backlog, group_log
from recorder.store.reader import StoredSession


class OldGroup(NamedTuple):
    """A group to remove, with the shard and the id of each member."""

    name: str | None
    members: list[tuple[Path, str]]


@dataclass(slots=True)
class PruneChoice:
    """Is shown each group of a store, and collects those to remove. `prune` describes the first four fields."""

    finished_before: float
    unshipped: bool
    committed: bool
    uncommitted: bool
    groups: list[OldGroup] = field(default_factory=list)
    kept_unshipped: int = 0
    owed_to_feeds: Counter[str] = field(default_factory=Counter)

    def consider(self, members: list[StoredSession]) -> None:
        """Add a group to those to remove, or count why it stays."""
        name = members[0].record.group
        shards = {member.shard for member in members if member.record.group_size}
        progress = [group_log.progress(shard, name) for shard in shards]
        # A group that was scored late is as young as its entry, so that the log is pruned from its start.
        times = [member.record.finished_at for member in members]
        times += [each.logged_at for each in progress if each.logged_at]
        if not all(time is not None and time < self.finished_before for time in times):
            return
        owed_to = set().union(*(each.owed_to for each in progress))
        self.owed_to_feeds.update(owed_to)
        if owed_to and not self.uncommitted:
            return
        if self.committed and not any(each.is_committed for each in progress):
            return
        if not self.unshipped and any(backlog.has_session(each.shard.select, each.record.id) for each in members):
            self.kept_unshipped += len(members)
        else:
            self.groups.append(OldGroup(name, [(member.shard.path, member.record.id) for member in members]))
