"""A row for each session, whatever became of it, and without its tokens. It is for reading, not for training."""

from typing import Any

from recorder.groups import Exclusion
from recorder.trajectory import Trajectory, record_of
from trainer_bridge.exports.formats.streams import session_fields


def row(session: Trajectory, advantage: float | None, left_out: Exclusion | None) -> dict[str, Any]:
    """Describe a session, which has either an `advantage` or a reason to be `left_out` of training."""
    tally = record_of(session).tally
    assert tally
    return session_fields(session, advantage) | {
        "left_out": left_out,
        "group_size": session.group_size,
        "group_state": session.group_state,
        "turns": tally.turns,
        "streams": tally.streams,
        "trained_tokens": tally.trained_tokens,
        "longest_stream": tally.longest_stream,
        "versions": tally.versions,
        "counters": session.counters,
        "created_at": session.created_at,
        "finished_at": session.finished_at,
    }
