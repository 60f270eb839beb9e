"""What a run over a dataset shows: a progress bar, its first losses, and a closing summary."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gateway.runtime.logs import printable
from recorder.terms import Outcome
from tokentape.figures import shown
from tokentape.runs.ending import Ending
from tokentape.terminal import console, counted

_LOSSES_SHOWN = 10
_REASONS_SHOWN = 5


class RunProgress:
    """Counts what this start of a run has sampled. It keeps no ending, so it doesn't grow with the run.

    Args:
        tasks: How many tasks the dataset has.
        finished_before: How many of them an earlier start has finished.
        group_size: How many sessions each task gets.
    """

    def __init__(self, tasks: int, finished_before: int, group_size: int) -> None:
        self.tasks = tasks
        self.finished = finished_before
        self._outcomes: Counter[Outcome] = Counter()
        self._rewarded = 0
        self._reward_sum = 0.0
        self._losses: Counter[str] = Counter()
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("sessions, {task.description}"),
            TimeRemainingColumn(),
            console=Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True),
            refresh_per_second=2,
        )
        self._line = self._bar.add_task(
            self._figures(), total=tasks * group_size, completed=finished_before * group_size
        )

    @contextmanager
    def showing_bar(self) -> Iterator[None]:
        """Show the bar on stderr."""
        with self._bar:
            yield

    def add_session(self, ending: Ending) -> None:
        """Count a session. One that is retried doesn't move the bar."""
        self._outcomes[ending.outcome] += 1
        if ending.is_lost:
            self._add_loss(ending)
        elif ending.reward is not None:
            self._rewarded += 1
            self._reward_sum += ending.reward
        self._bar.update(self._line, description=self._figures(), advance=0 if ending.retried else 1)

    def add_group(self, endings: Sequence[Ending]) -> None:
        """Count a task as finished, unless its group was given up or all its sessions were lost."""
        is_given_up = any(ending.is_group_given_up for ending in endings)
        if not is_given_up and not all(ending.is_lost for ending in endings):
            self.finished += 1

    def show_summary(self) -> None:
        """Print what was sampled, why sessions were lost, and how far the run is."""
        if self._outcomes:
            sessions = counted(self._outcomes.total(), "session")
            truncated = self._outcomes[Outcome.TRUNCATED]
            console.print(f"Sampled {sessions}: {self._figures()}, {truncated:,} truncated.")
        for reason, times in self._losses.most_common(_REASONS_SHOWN):
            console.print(f"  {times:,} lost: {printable(reason)}")
        console.print(f"Tasks with a whole group: {self.finished:,} of {self.tasks:,}.")

    def _add_loss(self, ending: Ending) -> None:
        self._losses[(ending.why_unscored or ending.reason or "with no reason given")[:200]] += 1
        losses = self._losses.total()
        if losses <= _LOSSES_SHOWN:
            self._bar.console.print(f"{ending}. See {ending.log_folder}" if ending.log_folder else str(ending))
        if losses == _LOSSES_SHOWN:
            self._bar.console.print("Further losses are only counted.")

    def _figures(self) -> str:
        mean = self._reward_sum / self._rewarded if self._rewarded else None
        return f"mean reward {shown('reward', mean)}, {self._outcomes[Outcome.ABORTED]:,} aborted"
