"""What a run shows: a line for each session or, over a dataset, a progress bar, the first losses and a summary."""

from collections import Counter

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gateway.runtime.logs import printable
from recorder.terms import Outcome
from recorder.trajectory import Trajectory
from tokentape.figures import shown
from tokentape.terminal import console, counted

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
