"""A store to a file of training rows, one group at a time."""

import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from recorder.encoding import stream_fields
from recorder.errors import TokentapeError
from recorder.store.reader import Store, open_store
from recorder.terms import Purpose
from recorder.trajectory import Trajectory
from trainer_bridge.formats import WRITERS, Row
from trainer_bridge.groups import Exclusion, Group, grpo_groups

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


def export(
    store: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    side_calls: bool = True,
    current_version: int | None = None,
    max_lag: int | None = None,
    on_progress: OnProgress | None = None,
) -> ExportSummary:
    """Write a row for each stream of each session that counts. The file appears whole, or not at all.

    `output` ends in `.parquet` or `.jsonl`. Gateways may be writing to the store meanwhile.
    """
    path = Path(output)
    if not (write := WRITERS.get(path.suffix.lower())):
        raise TokentapeError(f"Can't tell the format of {path}. End its name in {' or '.join(WRITERS)}.")
    summary = ExportSummary()
    with open_store(Path(store)) as opened, _replacing(path) as file:
        batches = _sessions_by_group(opened, side_calls, summary, on_progress)
        groups = (g for each in batches for g in grpo_groups(each, current_version=current_version, max_lag=max_lag))
        write((row for group in groups for row in _rows(group, summary)), file)
    return summary


def _sessions_by_group(
    store: Store, side_calls: bool, summary: ExportSummary, on_progress: OnProgress | None
) -> Iterator[list[Trajectory]]:
    done, total = 0, store.count()
    for members in store.groups():
        trajectories = (member.trajectory() for member in members)
        yield [each if side_calls else _without_side_calls(each, summary) for each in trajectories]
        done += len(members)
        if on_progress:
            on_progress(done, total)


def _without_side_calls(trajectory: Trajectory, summary: ExportSummary) -> Trajectory:
    kept = trajectory.select(lambda stream: stream.purpose is not Purpose.SIDE_CALL)
    summary.side_calls_left_out += len(trajectory.streams) - len(kept.streams)
    return kept


def _rows(group: Group, summary: ExportSummary) -> Iterator[Row]:
    summary.groups += bool(group.members)
    summary.sessions += len(group.members)
    summary.left_out.update(why for _, why in group.left_out)
    summary.abort_reasons.update(session.reason for session, why in group.left_out if why is Exclusion.ABORTED)
    for member in group.members:
        session = member.trajectory
        for stream in session.streams:
            summary.rows += 1
            summary.trained_tokens += int(stream.loss_mask.sum())
            yield {
                "session_id": session.id,
                "group": session.group,
                "outcome": session.outcome,
                "reason": session.reason,
                "reward": session.reward,
                "advantage": member.advantage,
                "sampling": session.sampling,
                "metadata": session.metadata,
                **stream_fields(stream),
            }


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise TokentapeError(f"Can't write {path}: {error.strerror or error}.") from error
