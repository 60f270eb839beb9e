"""A store to a file of training rows, one group at a time."""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from recorder.encoding import encode_json
from recorder.errors import DamagedStore, TokentapeError
from recorder.store.reader import OnDamage, StoredSession, open_store
from recorder.terms import Outcome, Purpose
from recorder.trajectory import Trajectory, build_trajectory
from recorder.tree import Tree
from trainer_bridge.exports import destination
from trainer_bridge.exports.formats import FORMATS
from trainer_bridge.exports.formats.parquet import write_parquet
from trainer_bridge.exports.late_rewards import regrouped, rewarded
from trainer_bridge.exports.rewards_file import LateReward, read_rewards
from trainer_bridge.groups import Exclusion, Group, Member, grpo_groups, oldest_fresh_version

OnProgress = Callable[[int, int], None]
"""Is told how many sessions are done, and of how many."""


@dataclass(slots=True)
class ExportSummary:
    groups: int = 0
    sessions: int = 0
    rows: int = 0
    trained_tokens: int = 0
    left_out: Counter[Exclusion] = field(default_factory=Counter)
    """Sessions, by why."""
    abort_reasons: Counter[str | None] = field(default_factory=Counter)
    side_calls_left_out: int = 0
    rewards_replaced: int = 0
    """Sessions that had a reward, and were given another by the rewards file."""
    damage: Counter[str] = field(default_factory=Counter)
    """With `skip_damaged`: how many sessions, or whole shards, each error cost."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Filter:
    """Which sessions to write. Advantages are computed first, so a filter never moves a baseline."""

    groups: Collection[str] = ()
    """Names, or patterns with `*` and `?`."""
    outcome: str | None = None
    min_reward: float = -math.inf
    max_reward: float = math.inf
    needs_spread: bool = False

    def __post_init__(self) -> None:
        if self.outcome not in (None, Outcome.COMPLETED, Outcome.TRUNCATED):
            raise TokentapeError(f"Only completed and truncated sessions are exported, so {self.outcome!r} picks none.")
        if isinstance(self.groups, str):
            raise TokentapeError(f"`groups` is a list of names, such as [{self.groups!r}].")

    def _wants(self, name: str | None) -> bool:
        patterns = (pattern.replace("[", "[[]") for pattern in self.groups)
        return not self.groups or (name is not None and any(fnmatchcase(name, pattern) for pattern in patterns))

    def _objection(self, member: Member, group: Group) -> Exclusion | None:
        session = member.trajectory
        if self.needs_spread and len({each.trajectory.reward for each in group.members}) == 1:
            return Exclusion.NO_SPREAD
        passes = self.outcome in (None, session.outcome) and self.min_reward <= (session.reward or 0) <= self.max_reward
        return None if passes else Exclusion.FILTERED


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
    skip_damaged: bool = False,
    on_progress: OnProgress | None = None,
) -> ExportSummary:
    """Write a row for each stream of each session that counts. The file appears whole, or not at all.

    `output` is a path or a URI that ends in `.parquet` or `.jsonl`. Gateways may be writing to the store meanwhile.
    """
    write = _writer(os.fspath(output), format)
    oldest_fresh_version(current_version, max_lag)
    grouping = partial(grpo_groups, scale=scale, current_version=current_version, max_lag=max_lag)
    summary = ExportSummary()
    on_damage: OnDamage | None = (lambda damage: summary.damage.update([str(damage)])) if skip_damaged else None
    run = _Run(
        read_rewards(Path(rewards)) if rewards else {}, only or Filter(), side_calls, grouping, on_damage, summary
    )
    with open_store(Path(store), on_damage) as opened, destination.replacing(os.fspath(output)) as file:
        groups = _reporting(regrouped(opened, run.rewards), opened.count(), on_progress)
        write((row for group in groups for member in run.members(group) for row in FORMATS[format](*member)), file)
    return summary


@dataclass(frozen=True, slots=True)
class _Run:
    rewards: Mapping[str, LateReward]
    only: Filter
    side_calls: bool
    grouping: Callable[[Iterable[Trajectory]], list[Group]]
    on_damage: OnDamage | None
    summary: ExportSummary

    def members(self, stored: list[StoredSession]) -> list[tuple[Member, Tree]]:
        """Those of one group that are to be written. The others are counted."""
        summary = self.summary
        if not self.only._wants(stored[0].record.group):
            summary.left_out[Exclusion.FILTERED] += len(stored)
            return []
        if not (trees := dict(filter(None, map(self._load, stored)))):
            return []
        (group,) = self.grouping(trees)
        verdicts = [(member, self.only._objection(member, group)) for member in group.members]
        summary.left_out.update(why for _, why in (*group.left_out, *verdicts) if why)
        summary.abort_reasons.update(session.reason for session, why in group.left_out if why is Exclusion.ABORTED)
        kept = [member for member, why in verdicts if not why]
        streams = [stream for member in kept for stream in member.trajectory.streams]
        summary.groups += bool(kept)
        summary.sessions += len(kept)
        summary.rows += len(streams)
        summary.trained_tokens += sum(int(stream.loss_mask.sum()) for stream in streams)
        return [(member, trees[member.trajectory]) for member in kept]

    def _load(self, stored: StoredSession) -> tuple[Trajectory, Tree] | None:
        try:
            tree = stored.shard.tree(stored.record)
        except DamagedStore as damage:
            if not self.on_damage:
                raise
            self.on_damage(damage)
            return None
        whole = build_trajectory(rewarded(stored.record, tree, self.rewards.get(stored.record.id)), tree)
        kept = whole if self.side_calls else whole.select(lambda stream: stream.purpose is not Purpose.SIDE_CALL)
        self.summary.side_calls_left_out += len(whole.streams) - len(kept.streams)
        self.summary.rewards_replaced += stored.record.reward not in (None, whole.reward)
        return kept, tree


def _reporting(
    groups: Iterable[list[StoredSession]], total: int, on_progress: OnProgress | None
) -> Iterator[list[StoredSession]]:
    done = 0
    for members in groups:
        yield members
        done += len(members)
        if on_progress:
            on_progress(done, total)


def _writer(output: str, format: str) -> Callable[[Iterable[dict[str, Any]], BinaryIO], None]:
    if format not in FORMATS:
        raise TokentapeError(f"There is no format {format!r}. Choose from: {', '.join(FORMATS)}.")
    endings = (".parquet", ".jsonl") if format == "streams" else (".jsonl",)
    if (ending := destination.ending(output)) not in endings:
        raise TokentapeError(
            f"Can't write {format} to {destination.shown(output)}. End its name in {' or '.join(endings)}."
        )
    return write_parquet if ending == ".parquet" else _write_jsonl


def _write_jsonl(rows: Iterable[dict[str, Any]], file: BinaryIO) -> None:
    file.writelines(encode_json(row) + b"\n" for row in rows)
