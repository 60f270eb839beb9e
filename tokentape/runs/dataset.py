"""A run over a dataset: one whole group for each task that lacks one."""

import secrets
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tokentape.runs.ending import Ending
from tokentape.runs.progress import RunProgress
from tokentape.runs.resume import finished_tasks
from tokentape.terminal import console, counted
from trainer_bridge.client.control import Json
from trainer_bridge.client.recorder import Recorder, control_of
from trainer_bridge.client.scheduler import GroupPlan, Scheduler

_ID_IN_GROUP_NAME = 200


class Task(Protocol):
    """One task of a dataset, checked and ready to be played."""

    @property
    def id(self) -> str:
        """Its name, which becomes its sessions' `task`."""

    @property
    def metadata(self) -> Json:
        """What its sessions are to record of it."""

    async def play(self, recorder: Recorder, options: Json, index: int, retry: bool) -> Ending:
        """Play member number `index` in a new session with these `options`. `retry` is as for `Recorder.session`."""


class Dataset(Protocol):
    """Tasks that can be gone through more than once."""

    def __iter__(self) -> Iterator[Task]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class DatasetRun:
    """What to sample of each task. `tokentape run --help` describes the fields.

    Attributes:
        own_store: The store, if the run has started the gateway itself.
    """

    name: str
    group_size: int
    jobs: int
    retries: int
    session_options: Json
    log_folder: Path
    own_store: Path | None

    async def sample(self, recorder: Recorder, dataset: Dataset) -> bool:
        """Sample what is missing, print a summary even if that is cut short, and tell whether all is finished."""
        finished = await finished_tasks(control_of(recorder), self.own_store, self.name, self.group_size)
        tasks = 0
        finished_before = 0
        for task in dataset:
            tasks += 1
            if task.id in finished:
                finished_before += 1
        if finished_before:
            console.print(
                f"Resuming {self.name}: {finished_before:,} of {counted(tasks, 'task')} were finished before."
            )

        progress = RunProgress(tasks, finished_before, self.group_size)
        plans = (self._plan(recorder, task, progress) for task in dataset if task.id not in finished)
        scheduler = Scheduler(recorder, self.group_size, self.jobs)
        try:
            with progress.showing_bar():
                await scheduler.run(plans, on_group=lambda _, endings: progress.add_group(endings))
        finally:
            progress.show_summary()
            self._show_next_steps(progress)
        return progress.finished == tasks

    def _plan(self, recorder: Recorder, task: Task, progress: RunProgress) -> GroupPlan[Ending]:
        group = f"{self.name}/{task.id[:_ID_IN_GROUP_NAME]}/{secrets.token_hex(4)}"
        metadata = self.session_options.get("metadata", {}) | task.metadata
        options = self.session_options | {"task": task.id, "metadata": metadata}
        members_options = options | {"group": group, "group_size": self.group_size}

        async def play_member(index: int) -> Ending:
            retries_left = self.retries
            while True:
                ending = await task.play(recorder, members_options, index, retry=retries_left > 0)
                progress.add_session(ending)
                if not ending.retried:
                    return ending
                retries_left -= 1

        return GroupPlan(group, options, play_member)

    def _show_next_steps(self, progress: RunProgress) -> None:
        console.print(f"Each session's output is under {self.log_folder}.")
        if progress.finished < progress.tasks:
            console.print(
                f"The same command again samples the other {counted(progress.tasks - progress.finished, 'task')}."
            )
        if not progress.finished:
            return
        store = shlex.quote(str(self.own_store)) if self.own_store else "STORE"
        pass_at = ",".join(map(str, sorted({1, self.group_size})))
        split = " --split eval" if self.session_options.get("split") == "eval" else ""
        console.print("Next:" if self.own_store else "Next, with the gateway's folder as STORE:")
        console.print(f"  tokentape report {store} --run {self.name} --pass-at {pass_at} --by-task")
        console.print(f"  tokentape export {store} --group '{self.name}/*'{split} -o {self.name}.parquet")
