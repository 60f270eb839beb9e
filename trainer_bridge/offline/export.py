"""Writes a store as a file of training rows, reading one group at a time."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from gateway.templates.model import Vocabularies
from recorder.errors import DamagedStore, TokentapeError
from recorder.groups import Estimator, Exclusion
from recorder.sources import source_at
from recorder.store.reader import OnDamage, Store, StoredSession
from recorder.terms import Outcome, Purpose, Split
from recorder.trajectory import Trajectory, build_trajectory, final_stream, without_idle_streams
from trainer_bridge.audit.scorers import Teacher, load_teacher, require_vocabulary_of
from trainer_bridge.groups import Group, Member, RewardFunction, grpo_groups, has_gradient
from trainer_bridge.offline.formats import FORMATS, SESSIONS, Row, RowSource, session_row
from trainer_bridge.offline.late_rewards import LateReward, read_rewards, regrouped, rewarded
from trainer_bridge.offline.output import writer_to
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
_FORMATS_WITH = {"text": ["streams"], "reasoning": ["sft", "prompt_completion"], "teacher": ["streams", "tinker"]}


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
    on_progress: Callable[[int, int], None] | None = None,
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
    _check_format(format, {"text": text, "reasoning": reasoning, "teacher": teacher})
    if teacher_engine and not teacher:
        raise TokentapeError("A teacher's engine needs the teacher's name or folder too, to check its vocabulary.")
    write = writer_to(os.fspath(output), format)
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
    on_damage = (lambda damage: summary.damage.update([str(damage)])) if skip_damaged else None

    with ExitStack() as stack:
        source = stack.enter_context(source_at(store))
        teachers: list[Teacher] = []

        @cache
        def teacher_for(model_digest: str) -> Teacher:
            """It is loaded when a row first needs it, and held against each of the store's vocabularies."""
            assert teacher
            student = source.model_folder(model_digest)
            if teachers:
                require_vocabulary_of(student, teacher)
            else:
                loading = load_teacher(teacher, student=student, engine=teacher_engine, engine_key=engine_key)
                teachers.append(stack.enter_context(loading))
            return teachers[0]

        exporter = _Exporter(
            format=format,
            rewards=late_rewards,
            only=only or EVERYTHING,
            side_calls=side_calls,
            final_only=final_only,
            keeps_reasoning=reasoning,
            vocabularies=Vocabularies(source) if text else None,
            teacher_for=teacher_for if teacher else None,
            make_groups=make_groups,
            on_damage=on_damage,
            summary=summary,
        )
        write(exporter.rows(stack.enter_context(source.open(on_damage)), on_progress))
    return summary


def _check_format(format: str, options: Mapping[str, object]) -> None:
    """Raise for an unknown format, and for one of `options` that is set though the format has no room for it."""
    if format not in (*FORMATS, SESSIONS):
        raise TokentapeError(f"There is no format {format!r}. Choose from: {', '.join([*FORMATS, SESSIONS])}.")
    for name, formats in _FORMATS_WITH.items():
        if options[name] and format not in formats:
            raise TokentapeError(f"`{name}` is for the format {' or '.join(formats)}, and not for {format}.")


@dataclass(frozen=True, slots=True, kw_only=True)
class _Exporter:
    """Turns stored groups into rows, and counts in `summary` what became of each session."""

    format: str
    rewards: Mapping[str, LateReward]
    only: Filter
    side_calls: bool
    final_only: bool
    keeps_reasoning: bool
    vocabularies: Vocabularies | None
    teacher_for: Callable[[str], Teacher] | None
    make_groups: Callable[[Iterable[Trajectory]], list[Group]]
    on_damage: OnDamage | None
    summary: ExportSummary

    def rows(self, store: Store, on_progress: Callable[[int, int], None] | None) -> Iterator[Row]:
        total = store.count()
        done = 0
        for members in regrouped(store, self.rewards):
            sessions_before = self.summary.sessions
            for row in self._rows_of_group(members):
                self.summary.rows += 1
                yield row
            self.summary.groups += self.summary.sessions > sessions_before
            done += len(members)
            if on_progress:
                on_progress(done, total)

    def _rows_of_group(self, stored: list[StoredSession]) -> Iterator[Row]:
        if not picks_group(self.only, [each.record for each in stored]):
            self.summary.left_out[Exclusion.FILTERED] += len(stored)
            return
        # Gateways don't compare ids, so two sessions may share one. Each copy of a session has its tree.
        loaded = {session.tree: (session, each.record.model) for each in stored if (session := self._load(each))}
        for group in self.make_groups(session for session, _ in loaded.values()):
            described = self._left_out_of(group)
            for member in self._picked_from(group):
                # A member lacks the streams that train nothing, and the one that reached the end may be among them.
                session, model_digest = loaded[member.trajectory.tree]
                whole = replace(session, reward=member.trajectory.reward)
                if self.format == SESSIONS:
                    described.append(session_row(whole, member.advantage, None))
                else:
                    yield from self._rows_of_member(member, whole, model_digest)
            self.summary.sessions += len(described)
            self.summary.trained_tokens += sum(row["trained_tokens"] for row in described if not row["left_out"])
            yield from sorted(described, key=lambda row: row["created_at"])

    def _load(self, stored: StoredSession) -> Trajectory | None:
        """A session with its late reward, unless it is of the other split or can't be read."""
        if stored.record.split != (self.only.split or Split.TRAIN):
            self.summary.left_out[Exclusion.OTHER_SPLIT] += 1
            return None
        try:
            tree = stored.shard.tree(stored.record)
            image_bytes = stored.shard.image_bytes(tree.image_digests())
        except DamagedStore as damage:
            if not self.on_damage:
                raise
            self.on_damage(damage)
            return None
        record = rewarded(stored, tree, self.rewards.get(stored.record.id))
        if stored.record.reward not in (None, record.reward):
            self.summary.rewards_replaced += 1
        whole = build_trajectory(record, tree, image_bytes)
        if self.side_calls:
            return whole
        kept = whole.select(lambda stream: stream.purpose is not Purpose.SIDE_CALL)
        self.summary.side_calls_left_out += len(whole.streams) - len(kept.streams)
        return kept

    def _picked_from(self, group: Group) -> list[Member]:
        has_no_spread = self.only.needs_spread and not has_gradient(group)
        kept = [] if has_no_spread else [each for each in group.members if picks_session(self.only, each.trajectory)]
        why = Exclusion.NO_SPREAD if has_no_spread else Exclusion.FILTERED
        self.summary.left_out += Counter({why: len(group.members) - len(kept)})
        return kept

    def _left_out_of(self, group: Group) -> list[Row]:
        """Count the sessions that are no members. Only the format `sessions` has rows for them."""
        if self.format == SESSIONS:
            rows = [session_row(each, None, why) for each, why in group.left_out if picks_session(self.only, each)]
            self.summary.left_out += Counter({Exclusion.FILTERED: len(group.left_out) - len(rows)})
            return rows
        reasons = [why for _, why in group.left_out]
        self.summary.left_out.update(reasons)
        self.summary.abort_reasons.update(each.reason for each, why in group.left_out if why is Exclusion.ABORTED)
        self.summary.groups_left_out.update(_OF_A_WHOLE_GROUP.intersection(reasons))
        return []

    def _rows_of_member(self, member: Member, whole: Trajectory, model_digest: str) -> Iterator[Row]:
        if self.final_only:
            final = final_stream(whole)
            member = replace(member, trajectory=without_idle_streams(whole.select(lambda stream: stream is final)))
        self.summary.sessions += 1
        decode = None if self.vocabularies is None else self.vocabularies[model_digest].decode
        teachers = self.teacher_for(model_digest).logprobs(member.trajectory) if self.teacher_for else None
        for number, stream in enumerate(member.trajectory.streams):
            self.summary.trained_tokens += int(stream.loss_mask.sum())
            source = RowSource(member, number, decode, self.keeps_reasoning, teachers[number] if teachers else None)
            yield from FORMATS[self.format](source)
