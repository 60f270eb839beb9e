"""A run: one group, or one whole group for each task of a dataset that lacks one, as the recording shows."""

import asyncio
import contextlib
import fcntl
import logging
import secrets
import shlex
import signal
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gateway.logs import printable
from gateway.settings import flags_from_environment
from recorder.errors import TokentapeError
from recorder.session import SessionRecord
from recorder.store.reader import open_store
from recorder.terms import GroupState, Outcome
from recorder.threads import each_of
from recorder.trajectory import Trajectory
from tokentape.figures import shown
from tokentape.runs.tasks import Dataset, Task
from tokentape.terminal import console, counted, warn_once
from trainer_bridge.client.control import Control, ControlError, Json, ListedSession, Unacceptable
from trainer_bridge.client.episode import TIME_LIMIT, Session
from trainer_bridge.client.recorder import Recorder, control_of
from trainer_bridge.client.runner import FailuresInARow, Plan, Runner, Score, why_left_out
from trainer_bridge.selection import run_of

_CONTROL_TIMEOUT = 60
_ID_IN_GROUP_NAME = 200
_OWN = ("exit_status", "log_folder", "task_digest")
"""What the run itself records of a session, which a field of the same name doesn't replace."""

_LOSSES_SHOWN = 10
_REASONS_SHOWN = 5


def described(session: Trajectory) -> str:
    """A line on how a session ended."""
    line = f"Session {session.id}: {session.outcome}"
    if session.reason:
        line += f" ({printable(session.reason)})"
    if session.reward is None:
        return f"{line}, no reward"
    return f"{line}, reward {session.reward:g}"


class RunProgress:
    """Counts what this start of a run has sampled, of so many `sessions`. It keeps none, so it doesn't grow."""

    def __init__(self, sessions: int, finished_before: int) -> None:
        self._outcomes: Counter[Outcome] = Counter()
        self._rewarded = 0
        self._reward_sum = 0.0
        self._losses: Counter[str] = Counter()
        self.bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("sessions, {task.description}"),
            TimeRemainingColumn(),
            console=Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True),
            refresh_per_second=2,
        )
        self._line = self.bar.add_task(self._figures(), total=sessions, completed=finished_before)

    def add_session(self, session: Trajectory) -> None:
        """Count a session. One that is retried doesn't move the bar."""
        self._outcomes[session.outcome] += 1
        if session.outcome is Outcome.ABORTED:
            self._add_loss(session)
        elif session.reward is not None:
            self._rewarded += 1
            self._reward_sum += session.reward
        self.bar.update(self._line, description=self._figures(), advance=0 if session.retried else 1)

    def show_summary(self) -> None:
        """Print what was sampled, and why sessions were lost."""
        if self._outcomes:
            sessions = counted(self._outcomes.total(), "session")
            truncated = self._outcomes[Outcome.TRUNCATED]
            console.print(f"Sampled {sessions}: {self._figures()}, {truncated:,} truncated.")
        for reason, times in self._losses.most_common(_REASONS_SHOWN):
            console.print(f"  {times:,} lost: {printable(reason)}")

    def _add_loss(self, session: Trajectory) -> None:
        self._losses[(session.reason or "with no reason given")[:200]] += 1
        losses = self._losses.total()
        if losses <= _LOSSES_SHOWN:
            log_folder = session.metadata.get("log_folder")
            self.bar.console.print(f"{described(session)}. See {log_folder}" if log_folder else described(session))
        if losses == _LOSSES_SHOWN:
            self.bar.console.print("Further losses are only counted.")

    def _figures(self) -> str:
        mean = self._reward_sum / self._rewarded if self._rewarded else None
        return f"mean reward {shown('reward', mean)}, {self._outcomes[Outcome.ABORTED]:,} aborted"


def runs_recorder(url: str, admin_key: str | None, **given: Any) -> Recorder:
    """The gateway at `url` or, if a `model` is given, one that the run starts. The arguments are the run's flags."""
    if not given["model"]:
        return Recorder(Control(url, admin_key, timeout=_CONTROL_TIMEOUT, waits_for_start=False))
    given["admin_key"] = admin_key
    flags = flags_from_environment() | {name: flag for name, flag in given.items() if flag}
    recorder = Recorder.embedded(**flags)
    logging.getLogger("tokentape").setLevel(logging.WARNING)  # It would log a line for each session.
    return recorder


def until_interrupted(recorder: Recorder, work: Callable[[], Awaitable[bool]]) -> bool:
    """Do the work, close the Recorder, and return the result. SIGINT and SIGTERM cancel it."""

    async def main() -> bool:
        task = asyncio.current_task()
        assert task
        async with recorder:
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
            return await work()

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise TokentapeError("Interrupted. The sessions that had not ended are aborted.") from None


@contextlib.contextmanager
def sole_run(folder: Path) -> Iterator[None]:
    """Make a run's folder, and keep a second start of that run out. It would sample the same tasks."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise TokentapeError(f"Can't keep the run's logs in {folder}: {error}. Give --logs.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TokentapeError(f"A run named {folder.name} is going on already, with its logs in {folder}.") from None
        yield


@dataclass(frozen=True, slots=True)
class _Group:
    """One task as it is being played. `played` has the latest session of each member that has been scored."""

    task: Task
    played: dict[int, str] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class Run:
    """What to sample of each task. `tokentape run --help` describes the fields.

    A task's row and its scorer's metadata may hold its answer, and an episode may be able to read the finished
    sessions. So they are recorded only when nobody is left to play the task, just before its group can reach a feed.

    Attributes:
        own_store: The store, if the run has started the gateway itself.
    """

    recorder: Recorder
    name: str
    group_size: int
    jobs: int
    retries: int
    max_failures: int
    options: Json
    own_store: Path | None
    _finished: int = 0
    _unrecorded: dict[str, Json] = field(default_factory=dict)
    """For each session, the metadata that is still kept from it."""
    _endings: dict[str, asyncio.Future[Trajectory]] = field(default_factory=dict)

    async def sample_group(self, task: Task) -> bool:
        """Sample one group, with a line for each session, and tell whether any survived."""
        group = f"{self.name}-{secrets.token_hex(4)}"
        await self.recorder.policy()  # A wrong address is named before anything else is said.
        console.print(f"Group {group}")
        await self._play([(group, task)], lambda session: console.print(described(session)))
        return bool(self._finished)

    async def sample_dataset(self, dataset: Dataset, log_folder: Path) -> bool:
        """Sample what is missing, print a summary even if that is cut short, and tell whether all is finished."""
        digests = await self._finished_before()
        tasks = 0
        for task in dataset():
            tasks += 1
            self._finished += task.id in digests
            if digests.get(task.id) not in (None, task.digest):
                raise TokentapeError(
                    f"The task {task.id!r} has changed since the run {self.name} sampled it. "
                    "Give it a new id, or give another --name."
                )
        if self._finished:
            console.print(f"Resuming {self.name}: {self._finished:,} of {counted(tasks, 'task')} were finished before.")
        progress = RunProgress(tasks * self.group_size, self._finished * self.group_size)
        try:
            with progress.bar:
                missing = (task for task in dataset() if task.id not in digests)
                groups = (
                    (f"{self.name}/{task.id[:_ID_IN_GROUP_NAME]}/{secrets.token_hex(4)}", task) for task in missing
                )
                await self._play(groups, progress.add_session)
        finally:
            progress.show_summary()
            self._show_next_steps(tasks, log_folder)
        return self._finished == tasks

    async def _member(self, index: int, session: Session, group: _Group) -> Score:
        task, played = group.task, group.played
        score = await task.play(session, index)
        printed = score.pop("metadata", None) if isinstance(score, dict) else None
        self._unrecorded[session.id] = _without_own(task.metadata | (printed if isinstance(printed, dict) else {}))
        others = [self._endings[each] for number, each in played.items() if number != index]
        played[index] = session.id
        self._endings[session.id] = asyncio.get_running_loop().create_future()
        if len(played) == self.group_size and not any(each.retried for each in await asyncio.gather(*others)):
            for other in others:
                await self._add_metadata(other.result().id, self._unrecorded[other.result().id])
                self._unrecorded[other.result().id] = {}
            session.metadata |= self._unrecorded[session.id]
            self._unrecorded[session.id] = session.metadata  # One field that is refused takes all the others with it.
        return score

    async def _play(self, groups: Iterable[tuple[str, Task]], show: Callable[[Trajectory], object]) -> None:
        def on_session(session: Trajectory) -> None:
            show(session)
            if session.id in self._endings:
                self._endings[session.id].set_result(session)

        def plan(name: str, task: Task) -> Plan:
            options: Json = self.options | {"limit_reward": 0 if task.is_scored else None}
            if task.id:
                options |= {"task": task.id, "metadata": options.get("metadata", {}) | {"task_digest": task.digest}}
            agents = [partial(self._member, index) for index in range(self.group_size)]
            return Plan(name, agents, _Group(task), options, failures=failures)

        failures = FailuresInARow(self.max_failures, _why_aborted)
        runner = Runner(self.recorder, self.jobs, self.retries, on_session)
        await runner.run(each_of(starmap(plan, groups)), self._end_group)

    async def _end_group(self, plan: Plan, sessions: list[Trajectory]) -> None:
        group: _Group = plan.task
        is_finished = sessions[0].group_state is GroupState.COMPLETE and not all(map(_why_aborted, sessions))
        self._finished += is_finished
        for session in sessions:
            self._endings.pop(session.id, None)
            metadata = self._unrecorded.pop(session.id, _without_own(group.task.metadata))
            if is_finished and session.metadata | metadata != session.metadata:
                await self._add_metadata(session.id, metadata)

    async def _add_metadata(self, session_id: str, metadata: Json) -> None:
        try:
            await control_of(self.recorder).finish_session(session_id, {"metadata": metadata})
        except Unacceptable as refusal:
            if len(metadata) == 1:
                warn_once(f"Some sessions are recorded without their metadata {next(iter(metadata))!r}. {refusal}")
                return
            for name, value in metadata.items():
                await self._add_metadata(session_id, {name: value})

    async def _finished_before(self) -> dict[str, str | None]:
        """The digest of each task that has a whole group in this run, and in it a session that wasn't aborted."""
        await self._give_up_unfinished()
        digests = {}
        async for session in self._recorded():
            is_in_whole_group = run_of(session.group) == self.name and session.group_state is GroupState.COMPLETE
            if not is_in_whole_group or session.outcome is Outcome.ABORTED or session.task is None:
                continue
            if session.group_size != self.group_size:
                raise TokentapeError(
                    f"The run {self.name} has groups of {session.group_size}, and -n is {self.group_size}. "
                    f"Resume it with -n {session.group_size}, or give another --name."
                )
            digests[session.task] = session.metadata.get("task_digest")
        return digests

    async def _recorded(self) -> AsyncIterator[SessionRecord | ListedSession]:
        if not self.own_store:
            async for session in control_of(self.recorder).sessions():
                yield session
            return
        with open_store(self.own_store) as store:  # An earlier start may have had another shard of it.
            for shard in store.shards:
                for record in shard.by_group():
                    yield record

    async def _give_up_unfinished(self) -> None:
        """Give up the groups in which a killed start was still playing or scoring a session."""
        control = control_of(self.recorder)
        async for session in control.sessions(outcome=Outcome.OPEN):
            if run_of(session.group) == self.name:
                # Without an admin key that is refused. The gateway then aborts it by itself, for its owner's silence.
                with contextlib.suppress(ControlError):
                    await control.finish_session(session.id, {"interrupted": True, "reason": "the run was killed"})
        async for session in control.sessions(outcome=Outcome.TRUNCATED):
            # A session is finished at its time limit, and gets its exit status with a second finish, after scoring.
            awaits_score = session.reason == TIME_LIMIT and "exit_status" not in session.metadata
            if run_of(session.group) == self.name and awaits_score and session.reward is None:
                await control.finish_session(session.id, {"interrupted": True})

    def _show_next_steps(self, tasks: int, log_folder: Path) -> None:
        console.print(f"Tasks with a whole group: {self._finished:,} of {tasks:,}.")
        console.print(f"Each session's output is under {log_folder}.")
        if self._finished < tasks:
            console.print(f"The same command again samples the other {counted(tasks - self._finished, 'task')}.")
        if not self._finished:
            return
        store = shlex.quote(str(self.own_store)) if self.own_store else "STORE"
        pass_at = ",".join(map(str, sorted({1, self.group_size})))
        split = " --split eval" if self.options.get("split") == "eval" else ""
        console.print("Next:" if self.own_store else "Next, with the gateway's folder as STORE:")
        console.print(f"  tokentape report {store} --run {self.name} --pass-at {pass_at} --by-task")
        console.print(f"  tokentape export {store} --group '{self.name}/*'{split} -o {self.name}.parquet")


def _without_own(metadata: Json) -> Json:
    return {name: value for name, value in metadata.items() if name not in _OWN}


def _why_aborted(session: Trajectory) -> str | None:
    """A session without a reward is no failure here, since a run may be scored later."""
    return why_left_out(session) if session.outcome is Outcome.ABORTED else None
