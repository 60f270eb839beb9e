"""Finds out what earlier starts of a run have done, from the recording alone."""

import contextlib
import fcntl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from recorder.errors import TokentapeError
from recorder.session import SessionRecord
from recorder.store.reader import open_store
from recorder.terms import GroupState, Outcome
from trainer_bridge.client.control import Control
from trainer_bridge.client.listing import ListedSession, each_session
from trainer_bridge.client.time_limit import TIME_LIMIT
from trainer_bridge.reports.selection import run_of

_PAGE_SIZE = 200  # A session's metadata is its task's row, which may be large.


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


async def finished_tasks(control: Control, store: Path | None, name: str, group_size: int) -> set[str]:
    """The tasks that have a whole group in this run, and in it a session that isn't lost.

    First, the groups in which a killed start was still playing or scoring a session are given up.

    Args:
        control: The gateway.
        store: Its store, if the run has started the gateway itself. An earlier start may have had another shard of it.
        name: The run's name.
        group_size: The size that the run's groups have to have.
    """
    await _give_up_unfinished(control, name)
    history = _History(name, group_size)
    if store:
        with open_store(store) as opened:
            for shard in opened.shards:
                for record in shard.by_group():
                    history.add(record)
    else:
        async for session in each_session(control, {}, _PAGE_SIZE):
            history.add(session)
    return history.finished


async def _give_up_unfinished(control: Control, name: str) -> None:
    async for session in each_session(control, {"outcome": Outcome.OPEN}, _PAGE_SIZE):
        if run_of(session.group) == name:
            await control.finish_session(session.id, {"interrupted": True, "reason": "the run was killed"})
    async for session in each_session(control, {"outcome": Outcome.TRUNCATED}, _PAGE_SIZE):
        if run_of(session.group) == name and _awaits_its_score(session):
            await control.finish_session(session.id, {"interrupted": True})


def _awaits_its_score(session: ListedSession) -> bool:
    """A session is finished at its time limit, and gets its exit status only with a second finish, after scoring."""
    return session.reason == TIME_LIMIT and session.reward is None and "exit_status" not in session.metadata


@dataclass(slots=True)
class _History:
    name: str
    group_size: int
    finished: set[str] = field(default_factory=set)

    def add(self, session: SessionRecord | ListedSession) -> None:
        is_in_whole_group = run_of(session.group) == self.name and session.group_state is GroupState.COMPLETE
        is_unscored = session.reward is None and "why_unscored" in session.metadata
        if not is_in_whole_group or session.outcome is Outcome.ABORTED or is_unscored or session.task is None:
            return
        if session.group_size != self.group_size:
            raise TokentapeError(
                f"The run {self.name} has groups of {session.group_size}, and -n is {self.group_size}. "
                f"Resume it with -n {session.group_size}, or give another --name."
            )
        self.finished.add(session.task)
