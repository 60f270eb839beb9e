"""Writes a store as a file of training rows, reading one group at a time."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from recorder.encoding import encode_json
from recorder.errors import DamagedStore, TokentapeError
from recorder.files import shown
from recorder.groups import Estimator, Exclusion
from recorder.messages import ImageBytes
from recorder.sources import source_at
from recorder.store.reader import OnDamage, Store, StoredSession
from recorder.terms import Outcome, Purpose, Split
from recorder.trajectory import Trajectory, build_trajectory, final_stream, without_idle_streams
from recorder.tree import Tree
from trainer_bridge.groups import Group, Member, RewardFunction, grpo_groups, has_gradient
from trainer_bridge.offline.formats import FORMATS, SESSIONS, Annotations, RowSource, check_options, session_row
from trainer_bridge.offline.late_rewards import LateReward, read_rewards, regrouped, rewarded
from trainer_bridge.selection import EVERYTHING, Filter, picks_group, picks_session

_OF_A_WHOLE_GROUP = {
    Exclusion.HELD_BACK,
    Exclusion.INCOMPLETE,
    Exclusion.TOO_SMALL,
    Exclusion.ROLLED_BACK,
    Exclusion.STALE,
    Exclusion.FUTURE_VERSION,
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
        rows: How many rows they gave.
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
    rolled_back: bool = False,
    reward_function: RewardFunction | None = None,
    estimator: Estimator = "grpo",
    final_only: bool = False,
    text: bool = False,
    reasoning: bool = False,
    teacher: str | os.PathLike[str] | None = None,
    teacher_engine: str | None = None,
    engine_key: str | None = None,
    skip_damaged: bool = False,
    on_progress: OnProgress | None = None,
) -> ExportSummary:
    """Write a row for each stream of each session that counts. The file appears whole, or not at all.

    Args:
        store: The folder that the gateway recorded into, or its archive. Gateways may go on writing meanwhile.
        output: A path or a URI that ends in `.jsonl` or, for `streams` and `sessions`, in `.parquet`.
        format: What a row is: `streams`, `tinker`, `sft` or `atif`. With `prompt_completion` there is instead a row
            for each reply, and with `sessions` one for each session, whether or not it counts.
        rewards: A CSV, JSON Lines or JSON file of rewards that were computed later. The store isn't changed.
        only: Which sessions to write. By default, all training sessions that count.
        scale: Whether advantages are divided by the standard deviation of the group's rewards.
        side_calls: Whether to write the streams of side calls, such as a harness's request for a title.
        current_version: The version of the trainer's weights. Give it together with `max_lag`.
        max_lag: How many versions a session may be behind before its whole group is left out.
        min_group_size: For groups that declared no size, how many sessions have to count for any to be written.
        incomplete: Whether to write what has ended of the groups that were given up, or lack members or rewards.
        rolled_back: Whether to write the groups that were sampled by weights which the trainer has discarded.
        reward_function: Gives the reward that a session is trained on, as for `grpo_groups`.
        estimator: `grpo`, `leave_one_out` or `reward_to_go`, as for `grpo_groups`.
        final_only: Whether to write only the conversation that reached the end, of each session.
        text: Whether `streams` rows and their turns are to have their text.
        reasoning: Whether `sft` and `prompt_completion` rows keep the replies' reasoning.
        teacher: A Hugging Face name or a folder, whose logprobs `streams` and `tinker` rows get.
        teacher_engine: The address of an SGLang or vLLM that serves the teacher. Without it, it is loaded here.
        engine_key: That engine's API key.
        skip_damaged: Whether to pass over what can't be read, and count it in the summary, instead of raising.
        on_progress: Is called after each group with how many sessions are done, and how many there are.
    """
    from trainer_bridge.offline import (
        output as destination,
    )  # It brings pyarrow, and every gateway imports this package.

    output = os.fspath(output)
    teacher = os.fspath(teacher) if teacher else None
    check_options(format, {"text": text, "reasoning": reasoning, "teacher": teacher})
    if teacher_engine and not teacher:
        raise TokentapeError("A teacher's engine needs the teacher's name or folder too, to check its vocabulary.")
    write = _writer(output, format)
    make_groups = partial(
        grpo_groups,
        scale=scale,
        current_version=current_version,
        max_lag=max_lag,
        min_group_size=min_group_size,
        incomplete=incomplete,
        rolled_back=rolled_back,
        reward_function=reward_function,
        estimator=estimator,
    )
    make_groups([])  # A mistake in the arguments shows even if the store is empty.
    if only and only.outcome in (Outcome.OPEN, Outcome.ABORTED):
        raise TokentapeError(f"Only completed and truncated sessions are exported, so {only.outcome!r} picks none.")
    late_rewards = read_rewards(Path(rewards)) if rewards else {}
    summary = ExportSummary()

    def count_damage(damage: DamagedStore) -> None:
        summary.damage[str(damage)] += 1

    with ExitStack() as stack:
        source = stack.enter_context(source_at(store))
        exporter = _Exporter(
            format=format,
            rewards=late_rewards,
            only=only or EVERYTHING,
            side_calls=side_calls,
            final_only=final_only,
            keeps_reasoning=reasoning,
            annotations=Annotations(source, stack, text, teacher, teacher_engine, engine_key),
            make_groups=make_groups,
            on_damage=count_damage if skip_damaged else None,
            summary=summary,
        )
        opened = stack.enter_context(source.open(exporter.on_damage))
        with destination.replacing(output) as file:
            write(exporter.rows(opened, on_progress), file)
    return summary


class _Loaded(NamedTuple):
    session: Trajectory
    model_digest: str


@dataclass(frozen=True, slots=True, kw_only=True)
class _Exporter:
    """Turns stored groups into rows, and counts in `summary` what became of each session."""

    format: str
    rewards: Mapping[str, LateReward]
    only: Filter
    side_calls: bool
    final_only: bool
    keeps_reasoning: bool
    annotations: Annotations
    make_groups: Callable[[Iterable[Trajectory]], list[Group]]
    on_damage: OnDamage | None
    summary: ExportSummary

    def rows(self, store: Store, on_progress: OnProgress | None) -> Iterator[dict[str, Any]]:
        total = store.count()
        done = 0
        for members in regrouped(store, self.rewards):
            yield from self._rows_of_group(members)
            done += len(members)
            if on_progress:
                on_progress(done, total)

    def _rows_of_group(self, stored: list[StoredSession]) -> Iterator[dict[str, Any]]:
        if not picks_group(self.only, [each.record for each in stored]):
            self.summary.left_out[Exclusion.FILTERED] += len(stored)
            return
        loaded = self._load(self._of_the_split(stored))
        if not loaded:
            return
        (group,) = self.make_groups(each.session for each in loaded)
        by_tree = {each.session.tree: each for each in loaded}  # Gateways don't compare ids, so two may share one.
        if self.format == SESSIONS:
            yield from self._rows_of_sessions(group, by_tree)
            return
        self._count_left_out(group)
        members = [
            self._with_chosen_streams(member, by_tree[member.trajectory.tree]) for member in self._filtered(group)
        ]
        self._count_written(members)
        for member in members:
            yield from self._rows_of_member(member, by_tree[member.trajectory.tree])

    def _rows_of_member(self, member: Member, loaded: _Loaded) -> Iterable[dict[str, Any]]:
        source = RowSource(
            member=member,
            decode=self.annotations.decoder(loaded.model_digest),
            keeps_reasoning=self.keeps_reasoning,
            teacher_logprobs=self.annotations.teacher_logprobs(member.trajectory, loaded.model_digest),
        )
        return FORMATS[self.format](source)

    def _rows_of_sessions(self, group: Group, by_tree: Mapping[Tree, _Loaded]) -> list[dict[str, Any]]:
        rows = []
        for member in self._filtered(group):
            rows.append(
                session_row(_with_every_stream(member, by_tree[member.trajectory.tree]), member.advantage, None)
            )
        for session, exclusion in group.left_out:
            if picks_session(self.only, session):
                rows.append(session_row(session, None, exclusion))
            else:
                self.summary.left_out[Exclusion.FILTERED] += 1
        if rows:
            self.summary.groups += 1
        self.summary.sessions += len(rows)
        self.summary.rows += len(rows)
        self.summary.trained_tokens += sum(row["trained_tokens"] for row in rows if not row["left_out"])
        return sorted(rows, key=lambda row: row["created_at"])

    def _of_the_split(self, members: list[StoredSession]) -> list[StoredSession]:
        kept = [stored for stored in members if stored.record.split == (self.only.split or Split.TRAIN)]
        self.summary.left_out += Counter({Exclusion.OTHER_SPLIT: len(members) - len(kept)})
        return kept

    def _load(self, members: list[StoredSession]) -> list[_Loaded]:
        """Each session that can be read, with its late reward."""
        loaded = []
        for stored in members:
            try:
                tree = stored.shard.tree(stored.record)
                image_bytes = stored.shard.image_bytes(tree.image_digests())
            except DamagedStore as damage:
                if not self.on_damage:
                    raise
                self.on_damage(damage)
            else:
                loaded.append(_Loaded(self._trajectory(stored, tree, image_bytes), stored.record.model))
        return loaded

    def _trajectory(self, stored: StoredSession, tree: Tree, image_bytes: ImageBytes) -> Trajectory:
        record = rewarded(stored, tree, self.rewards.get(stored.record.id))
        if stored.record.reward not in (None, record.reward):
            self.summary.rewards_replaced += 1
        whole = build_trajectory(record, tree, image_bytes)
        if self.side_calls:
            return whole
        kept = whole.select(lambda stream: stream.purpose is not Purpose.SIDE_CALL)
        self.summary.side_calls_left_out += len(whole.streams) - len(kept.streams)
        return kept

    def _with_chosen_streams(self, member: Member, loaded: _Loaded) -> Member:
        if not self.final_only:
            return member
        whole = _with_every_stream(member, loaded)
        final = final_stream(whole)
        chosen = whole.select(lambda stream: stream is final)
        return replace(member, trajectory=without_idle_streams(chosen))

    def _filtered(self, group: Group) -> list[Member]:
        has_no_spread = self.only.needs_spread and not has_gradient(group)
        kept = [] if has_no_spread else [each for each in group.members if picks_session(self.only, each.trajectory)]
        why = Exclusion.NO_SPREAD if has_no_spread else Exclusion.FILTERED
        self.summary.left_out += Counter({why: len(group.members) - len(kept)})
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


def _with_every_stream(member: Member, loaded: _Loaded) -> Trajectory:
    """A member lacks the streams that train nothing, and the one that reached the end may be among them."""
    return replace(loaded.session, reward=member.trajectory.reward)


def _writer(output: str, format: str) -> Callable[[Iterable[dict[str, Any]], BinaryIO], None]:
    from trainer_bridge.offline import output as destination
    from trainer_bridge.offline.output import write_sessions, write_streams

    writers = {".jsonl": _write_jsonl}
    if parquet_writer := {"streams": write_streams, SESSIONS: write_sessions}.get(format):
        writers = {".parquet": parquet_writer} | writers
    suffix = destination.suffix(output)
    if suffix not in writers:
        raise TokentapeError(f"Can't write {format} to {shown(output)}. End its name in {' or '.join(writers)}.")
    return writers[suffix]


def _write_jsonl(rows: Iterable[dict[str, Any]], file: BinaryIO) -> None:
    file.writelines(encode_json(row) + b"\n" for row in rows)
