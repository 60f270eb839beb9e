"""Pruning a store or an archive: which groups go, and what stays of them. Each kind of place removes in its own way."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from recorder.errors import TokentapeError
from recorder.groups import first_version
from recorder.requests import Evidence
from recorder.run import RunState
from recorder.search.index import Index
from recorder.search.text import Query, passages_of, saved_tags
from recorder.session import PrunedGroup, SessionRecord
from recorder.sources import Source, source_at
from recorder.store import outbox
from recorder.store.prune import Removal
from recorder.store.reader import Store, StoredSession
from recorder.terms import GroupState, Split

_LONGEST_KEPT_METADATA = 200


@dataclass(slots=True)
class Pruned:
    """What a prune did, or with `dry_run` would do.

    Attributes:
        sessions: How many sessions it removed.
        bytes_freed: How much space that freed. A dry run estimates it only for a size.
        bytes_over: By how much the store or the archive is still larger than `max_size`.
        kept_unshipped: How many sessions were kept because the archive lacks some of their group.
        uncommitted: For each feed, how many groups were due although it hasn't committed them.
    """

    sessions: int = 0
    bytes_freed: int = 0
    bytes_over: int = 0
    kept_unshipped: int = 0
    uncommitted: Counter[str] = field(default_factory=Counter)


def prune(
    store: str | os.PathLike[str],
    finished_before: float | None = None,
    *,
    max_size: int | None = None,
    keep_evaluations: bool = False,
    keep_per_version: int = 0,
    committed: bool = False,
    uncommitted: bool = False,
    unshipped: bool = False,
    take_over: bool = False,
    dry_run: bool = False,
) -> Pruned:
    """Remove finished groups, oldest first. Gateways may be running, and a store's disk may be full.

    A group goes whole or not at all, since a part of it would have another baseline. Its sessions' records stay,
    without their turns and without any value of their metadata that is over 200 bytes, and so does whether they had
    each tag that is saved by now. So the report, the overview and the tags' lines are as they were.

    Args:
        store: A store's folder, or an archive's path or URI.
        finished_before: Remove the groups whose members had all been finished by then, in seconds since the epoch.
        max_size: Go on removing until it takes at most so many bytes, SQLite's logs aside. While somebody reads a
            store, its files may shrink only afterwards. A group that awaits members or rewards goes only by its age.
        keep_evaluations: Keep every group that has a session for evaluation.
        keep_per_version: Keep so many training groups of each version and environment. They are drawn by a hash, so
            the next prune keeps the same ones.
        committed: Remove only the groups that every feed has committed. Without an age or a size, all of those go.
        uncommitted: Remove also the groups that some feed hasn't committed.
        unshipped: Remove also the groups that are waiting to be shipped to an archive.
        take_over: Prune also the shards that another host left open. Whatever ran there has to have ended.
        dry_run: Only count. For a size, that is an estimate.
    """
    if finished_before is None and max_size is None and not committed:
        raise TokentapeError("Say what to prune: by age, by size, or what is committed.")
    if min(max_size or 0, keep_per_version) < 0:
        raise TokentapeError("Neither a size nor a number of groups to keep can be negative.")
    if finished_before is None:
        finished_before = time.time() if max_size is None else 0
    rules = _Rules(finished_before, keep_evaluations, keep_per_version, committed, uncommitted, unshipped)
    with source_at(store) as source:
        if dry_run:
            return _choose(source, rules, _excess(source, max_size))[1]
        sessions = bytes_freed = 0
        if max_size is not None:
            sessions, bytes_freed = source.remove([], take_over, unshipped)  # A killed prune's would count again.
            if source.size() > 2 * max_size:  # Most of the index's words are about to be outdated.
                Index(source).delete()
        while True:  # Each round goes by estimates of the groups' sizes, and the next sees what it has come to.
            removals, pruned = _choose(source, rules, _excess(source, max_size))
            removed, freed = source.remove(removals, take_over, unshipped)
            if removed:
                Index(source).drop_gone()
            pruned.kept_unshipped += max(0, pruned.sessions - removed)
            pruned.sessions = sessions = sessions + removed
            pruned.bytes_freed = bytes_freed = bytes_freed + freed
            pruned.bytes_over = _excess(source, max_size)
            if not (removed and pruned.bytes_over):
                return pruned


def _excess(source: Source, max_size: int | None) -> int:
    return 0 if max_size is None else max(0, source.size() - max_size)


@dataclass(frozen=True, slots=True)
class _Rules:
    finished_before: float
    keep_evaluations: bool
    keep_per_version: int
    committed: bool
    uncommitted: bool
    unshipped: bool


def _choose(source: Source, rules: _Rules, excess: int) -> tuple[list[Removal], Pruned]:
    """The groups that are old enough, and as many more as hold `excess` bytes."""
    removals, pruned = [], Pruned()
    with source.open() as store:
        tags, runs = saved_tags(source).values(), store.runs()
        for group in _oldest_first(store, rules):
            if group.ended_at >= rules.finished_before:
                if pruned.bytes_freed >= excess:
                    break
                if group.is_filling:
                    continue
            members = group.read()
            owed_to, is_committed = _progress(members, runs)
            pruned.uncommitted.update(owed_to)
            if (owed_to and not rules.uncommitted) or (rules.committed and not is_committed):
                continue
            if not rules.unshipped and any(outbox.is_unshipped(each.shard, each.record.id) for each in members):
                pruned.kept_unshipped += len(members)
                continue
            places = [(member.shard.path, member.record.id) for member in members]
            removals.append(Removal(places, _remains(members, tags).packed()))
            pruned.sessions += len(members)
            pruned.bytes_freed += sum(member.shard.bytes_of(member.record.id) for member in members) if excess else 0
    pruned.bytes_over = max(0, excess - pruned.bytes_freed)
    return removals, pruned


class _Finished:
    """A finished group, without its records, since a long run's wouldn't all fit in memory."""

    def __init__(self, members: Sequence[StoredSession]) -> None:
        records = [member.record for member in members]
        # A group that was scored late is as young as its entry, so that the log is pruned from its start.
        self.ended_at = max(max(each.finished_at or 0, each.logged.at if each.logged else 0) for each in records)
        self.lot = xxhash.xxh3_64_intdigest(min(each.id for each in records).encode())
        self.is_filling = any(each.group_state is GroupState.FILLING for each in records)
        self._group_id = records[0].group_id
        self._members = [(each.shard, each.record.id, each.record.group_state) for each in members]

    def read(self) -> list[StoredSession]:
        """Its members, as `Store.groups` gave them."""
        return [
            StoredSession(replace(record, group_id=self._group_id, group_state=state), shard)
            for shard, session_id, state in self._members
            for record in shard.sessions("WHERE id = ?", session_id)
        ]


def _oldest_first(store: Store, rules: _Rules) -> list[_Finished]:
    """The finished groups that aren't to be kept."""
    alike = defaultdict(list)
    for members in store.groups(lambda shard: shard.outlines('ORDER BY "group", group_id, number')):
        records = [member.record for member in members]
        if all(record.finished_at is not None for record in records):
            is_evaluation = any(record.split is Split.EVAL for record in records)
            kind = is_evaluation, records[0].environment, records[0].policy, first_version(records)
            alike[kind].append(_Finished(members))
    groups = []
    for (is_evaluation, *_), candidates in alike.items():
        kept = len(candidates) * rules.keep_evaluations if is_evaluation else rules.keep_per_version
        groups += sorted(candidates, key=attrgetter("lot"))[kept:]
    return sorted(groups, key=attrgetter("ended_at"))


def _progress(members: Sequence[StoredSession], runs: Mapping[Path, RunState]) -> tuple[set[str], bool]:
    """The feeds that haven't committed a group, and whether there are feeds and each of them has."""
    records = [member.record for member in members]
    is_given_up = any(record.group_state is GroupState.INCOMPLETE for record in records)
    if is_given_up or not records[0].group_size or records[0].split is not Split.TRAIN:
        return set(), False
    place = next((record.logged for record in records if record.logged), None)
    own_runs = [runs[path] for path in {member.shard.path for member in members}]
    owed_to = {feed for run in own_runs for feed in run.owed_to(records[0].policy, place)}
    return owed_to, not owed_to and any(run.owed_to(records[0].policy, None) for run in own_runs)


def _outline(record: SessionRecord) -> SessionRecord:
    """A record with only what figures are made of."""
    metadata = _short_values(record.metadata)
    return replace(record, metadata=metadata, sampling={}, options={}, evidence=Evidence(), key_hash=None)


def _short_values(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Figures can go by a key at any depth."""
    values = {key: _short_values(value) if isinstance(value, dict) else value for key, value in metadata.items()}
    return {
        key: value
        for key, value in values.items()
        if isinstance(value, dict) or len(msgspec.json.encode(value)) <= _LONGEST_KEPT_METADATA
    }


def _remains(members: Sequence[StoredSession], tags: Collection[Query]) -> PrunedGroup:
    texts = [(member.record.id, passages_of(member)) for member in members] if tags else []
    tagged = {query.key: [hits[0].session_id for hits in query.hits(texts) if hits] for query in tags}
    return PrunedGroup([_outline(member.record) for member in members], tagged)
