"""Writes a store as a file of training rows, reading one group at a time."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from recorder.encoding import encode_json
from recorder.errors import DamagedStore, TokentapeError
from recorder.sources import open_source
from recorder.store.reader import OnDamage, Store, StoredSession
from recorder.terms import Purpose
from recorder.trajectory import Trajectory, build_trajectory
from recorder.tree import Tree
from recorder.uris import shown
from trainer_bridge.exports.filter import Filter, exclusion_by, picks_group
from trainer_bridge.exports.formats import FORMATS, RowMaker
from trainer_bridge.exports.late_rewards import regrouped, rewarded
from trainer_bridge.exports.rewards_file import LateReward, read_rewards
from trainer_bridge.groups import Exclusion, Group, Member, grpo_groups, oldest_fresh_version

_OF_A_WHOLE_GROUP = {
    Exclusion.HELD_BACK,
    Exclusion.INCOMPLETE,
    Exclusion.TOO_SMALL,
    Exclusion.STALE,
    Exclusion.UNKNOWN_VERSION,
}

OnProgress = Callable[[int, int], None]
"""Is told how many sessions are done, and how many there are."""


@dataclass(slots=True)
class ExportSummary:
    """What an export wrote, and what it left out.

    Attributes:
        groups: How many groups had a session written.
        sessions: How many sessions were written.
        rows: How many rows they gave, one for each stream.
        trained_tokens: How many tokens of those rows are trained.
        left_out: How many sessions were not written, by the reason.
        abort_reasons: How many sessions were aborted, by the reason that each was finished with.
        side_calls_left_out: How many streams were dropped by `side_calls=False`.
        rewards_replaced: How many sessions had a reward, and were given another by the rewards file.
        damage: With `skip_damaged`, how many sessions or whole shards each error cost.
        groups_left_out: How many groups were left out as a whole, by the reason, such as `held_back`.
    """

    groups: int = 0
    sessions: int = 0
    rows: int = 0
    trained_tokens: int = 0
    left_out: Counter[Exclusion] = field(default_factory=Counter)
    abort_reasons: Counter[str | None] = field(default_factory=Counter)
    side_calls_left_out: int = 0
    rewards_replaced: int = 0
    damage: Counter[str] = field(default_factory=Counter)
    groups_left_out: Counter[Exclusion] = field(default_factory=Counter)


def export(
    store: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str = "streams",
    rewards: str | os.PathLike[str] | None = None,
    only: Filter | None = None,
    scale: bool = True,
    side_calls: bool = True,
    current_version: int | None = None,
    max_lag: int | None = None,
    min_group_size: int = 0,
    incomplete: bool = False,
    skip_damaged: bool = False,
    on_progress: OnProgress | None = None,
) -> ExportSummary:
    """Write a row for each stream of each session that counts. The file appears whole, or not at all.

    Args:
        store: The folder that the gateway recorded into, or its archive. Gateways may go on writing meanwhile.
        output: A path or a URI that ends in `.jsonl` or, for the format `streams`, in `.parquet`.
        format: What a row is: `streams`, `tinker`, `sft` or `atif`.
        rewards: A CSV or JSON Lines file of rewards that were computed later. The store itself isn't changed.
        only: Which sessions to write. By default, all training sessions that count.
        scale: Whether advantages are divided by the standard deviation of the group's rewards.
        side_calls: Whether to write the streams of side calls, such as a harness's request for a title.
        current_version: The version of the trainer's weights. Give it together with `max_lag`.
        max_lag: How many versions a session may be behind before its whole group is left out.
        min_group_size: For groups that declared no size, how many sessions have to count for any to be written.
        incomplete: Whether to write what has ended of the groups that were given up, or are short of their size.
        skip_damaged: Whether to pass over what can't be read, and count it in the summary, instead of raising.
        on_progress: Is called after each group with how many sessions are done, and how many there are.
    """
    from trainer_bridge.exports import destination  # It brings pyarrow, and every gateway imports this package.

    output = os.fspath(output)
    write = _writer(output, format)
    oldest_fresh_version(current_version, max_lag)  # A mistake in them shows even if the store is empty.
    summary = ExportSummary()

    def count_damage(damage: DamagedStore) -> None:
        summary.damage[str(damage)] += 1

    exporter = _Exporter(
        make_rows=FORMATS[format],
        rewards=read_rewards(Path(rewards)) if rewards else {},
        only=only or Filter(),
        side_calls=side_calls,
        make_groups=partial(
            grpo_groups,
            scale=scale,
            current_version=current_version,
            max_lag=max_lag,
            min_group_size=min_group_size,
            incomplete=incomplete,
        ),
        on_damage=count_damage if skip_damaged else None,
        summary=summary,
    )
    with open_source(store, exporter.on_damage) as opened, destination.replacing(output) as file:
        write(exporter.rows(opened, on_progress), file)
    return summary


@dataclass(frozen=True, slots=True, kw_only=True)
class _Exporter:
    """Turns stored groups into rows, and counts in `summary` what became of each session."""

    make_rows: RowMaker
    rewards: Mapping[str, LateReward]
    only: Filter
    side_calls: bool
    make_groups: Callable[[Iterable[Trajectory]], list[Group]]
    on_damage: OnDamage | None
    summary: ExportSummary

    def rows(self, store: Store, on_progress: OnProgress | None) -> Iterator[dict[str, Any]]:
        total = store.count()
        done = 0
        for sessions in regrouped(store, self.rewards):
            yield from self._rows_of_group(sessions)
            done += len(sessions)
            if on_progress:
                on_progress(done, total)

    def _rows_of_group(self, sessions: list[StoredSession]) -> Iterator[dict[str, Any]]:
        if not picks_group(self.only, sessions[0].record.group):
            self.summary.left_out[Exclusion.FILTERED] += len(sessions)
            return
        trees = self._load(self._of_the_split(sessions))
        if not trees:
            return
        (group,) = self.make_groups(trees.keys())
        self._count_left_out(group)
        members = self._filtered(group)
        self._count_written(members)
        for member in members:
            yield from self.make_rows(member, trees[member.trajectory])

    def _of_the_split(self, sessions: list[StoredSession]) -> list[StoredSession]:
        kept = []
        for stored in sessions:
            if stored.record.split == self.only.split:
                kept.append(stored)
            else:
                self.summary.left_out[Exclusion.OTHER_SPLIT] += 1
        return kept

    def _load(self, sessions: list[StoredSession]) -> dict[Trajectory, Tree]:
        """Each session that can be read, with the tree of its turns."""
        trees = {}
        for stored in sessions:
            try:
                tree = stored.shard.tree(stored.record)
                image_bytes = stored.shard.image_bytes(tree.image_digests())
            except DamagedStore as damage:
                if not self.on_damage:
                    raise
                self.on_damage(damage)
            else:
                trees[replace(self._trajectory(stored, tree), image_bytes=image_bytes)] = tree
        return trees

    def _trajectory(self, stored: StoredSession, tree: Tree) -> Trajectory:
        """A session with its late reward, and with only the streams that are asked for."""
        record = rewarded(stored.record, tree, self.rewards.get(stored.record.id))
        if stored.record.reward not in (None, record.reward):
            self.summary.rewards_replaced += 1
        whole = build_trajectory(record, tree)
        if self.side_calls:
            return whole
        kept = whole.select(lambda stream: stream.purpose is not Purpose.SIDE_CALL)
        self.summary.side_calls_left_out += len(whole.streams) - len(kept.streams)
        return kept

    def _filtered(self, group: Group) -> list[Member]:
        kept = []
        for member in group.members:
            exclusion = exclusion_by(self.only, member, group)
            if exclusion:
                self.summary.left_out[exclusion] += 1
            else:
                kept.append(member)
        return kept

    def _count_left_out(self, group: Group) -> None:
        for session, exclusion in group.left_out:
            self.summary.left_out[exclusion] += 1
            if exclusion is Exclusion.ABORTED:
                self.summary.abort_reasons[session.reason] += 1
        self.summary.groups_left_out.update({exclusion for _, exclusion in group.left_out} & _OF_A_WHOLE_GROUP)

    def _count_written(self, members: list[Member]) -> None:
        if members:
            self.summary.groups += 1
        for member in members:
            streams = member.trajectory.streams
            self.summary.sessions += 1
            self.summary.rows += len(streams)
            self.summary.trained_tokens += sum(int(stream.loss_mask.sum()) for stream in streams)


def _writer(output: str, format: str) -> Callable[[Iterable[dict[str, Any]], BinaryIO], None]:
    from trainer_bridge.exports import destination
    from trainer_bridge.exports.formats.parquet import write_parquet

    if format not in FORMATS:
        raise TokentapeError(f"There is no format {format!r}. Choose from: {', '.join(FORMATS)}.")
    suffixes = (".parquet", ".jsonl") if format == "streams" else (".jsonl",)
    suffix = destination.suffix(output)
    if suffix not in suffixes:
        raise TokentapeError(f"Can't write {format} to {shown(output)}. End its name in {' or '.join(suffixes)}.")
    return write_parquet if suffix == ".parquet" else _write_jsonl


def _write_jsonl(rows: Iterable[dict[str, Any]], file: BinaryIO) -> None:
    file.writelines(encode_json(row) + b"\n" for row in rows)
