"""Which sessions a report is about."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from recorder.errors import TokentapeError
from recorder.session import SessionRecord
from recorder.sources import open_source
from recorder.terms import Split
from recorder.trajectory import Trajectory, record_of
from trainer_bridge.groups import by_group

Sessions = str | os.PathLike[str] | Iterable[Trajectory]
"""A store's folder, an archive's path or URI, or trajectories."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """Picks the sessions that a report is about. A field that is None matches all.

    Args:
        run: The `--name` of a `tokentape run`. A run's groups are those whose names begin with its own and a slash.
        split: `train` or `eval`.
        task: The sessions' `task`.
        version: The version under which a group began to sample. It goes by the group, since a session that was
            aborted before it sampled has none of its own.
    """

    run: str | None = None
    split: str | None = None
    task: str | None = None
    version: str | int | None = None

    def __post_init__(self) -> None:
        if self.split not in (None, *Split):
            raise TokentapeError(f"A split is train or eval, and not {self.split!r}.")


EVERYTHING = Selection()


def run_of(group: str | None) -> str | None:
    """The name of the run that a group belongs to, if it belongs to any."""
    run, slash, _ = (group or "").partition("/")
    return run if slash else None


def selected_groups(sessions: Sessions, only: Selection) -> Iterator[list[SessionRecord]]:
    """The picked sessions of each group that has any. A store is read a group at a time, and without its tokens."""
    for group in groups_in(sessions):
        if picked := picked_from(group, only):
            yield picked


def groups_in(sessions: Sessions) -> Iterator[Sequence[SessionRecord]]:
    """All the sessions of each group."""
    if not isinstance(sessions, str | os.PathLike):
        yield from (list(map(record_of, group)) for group in by_group(sessions))
        return
    with open_source(sessions) as store:
        for members in store.groups():
            yield [member.record for member in members]


def picked_from(group: Sequence[SessionRecord], only: Selection) -> list[SessionRecord]:
    """Those of one group's sessions that a selection picks."""
    if only.run not in (None, run_of(group[0].group)):
        return []
    if only.version is not None and str(only.version) != _first_version(group):
        return []
    return [session for session in group if only.task in (None, session.task) and only.split in (None, session.split)]


def _first_version(group: Sequence[SessionRecord]) -> str | None:
    for session in sorted(group, key=lambda session: session.created_at):
        if session.tally and session.tally.versions:
            return session.tally.versions[0]
    return None
