"""The default format, with a row for each stream, and that with a row for each session, which is only for reading."""

from collections.abc import Iterator
from typing import Any

from recorder.encoding import stream_fields
from recorder.groups import Exclusion
from recorder.trajectory import PlacedTurn, Stream, Trajectory, record_of
from trainer_bridge.offline.exports.formats.source import RowSource


def rows(source: RowSource) -> Iterator[dict[str, Any]]:
    """Yield each stream with its ids, mask, logprobs and versions, its turns' ranges, and the files of its images."""
    session = source.session
    turns = {turn.id: turn for turn in session.turns}
    for index, stream in enumerate(session.streams):
        row = session_fields(session, source.member.advantage) | stream_fields(stream)
        if source.member.turn_advantages:
            row["advantages"] = source.member.advantages(stream)
        row["image_files"] = [session.image_bytes[image.digest] for image in stream.images]
        row["turns"] = [_turn_fields(source, stream, turns[turn_id]) for turn_id in stream.turn_ids]
        if source.decode:
            row["text"] = source.decode(stream.token_ids)
        if source.teacher_logprobs:
            row["teacher_logprobs"] = source.teacher_logprobs[index]
        yield row


def session_fields(session: Trajectory, advantage: float | None) -> dict[str, Any]:
    """Give the fields that all rows of one session share."""
    return {
        "session_id": session.id,
        "group": session.group,
        "outcome": session.outcome,
        "reason": session.reason,
        "reward": session.reward,
        "advantage": advantage,
        "sampling": session.sampling,
        "metadata": session.metadata,
        "task": session.task,
        "split": session.split,
        "environment": session.environment,
        "policy": session.policy,
        "rewards": session.rewards,
        "turn_rewards": session.turn_rewards,
        "untrained": session.untrained,
    }


def _turn_fields(source: RowSource, stream: Stream, turn: PlacedTurn) -> dict[str, Any]:
    fields = {
        "id": turn.id,
        "start": turn.start,
        "end": turn.end,
        "trained": bool(stream.loss_mask[turn.start]),
        "finish_reason": turn.finish_reason,
        "reward": source.session.turn_rewards.get(turn.id),
    }
    if source.decode:
        fields["text"] = source.decode(stream.token_ids[turn.start : turn.end])
    return fields


def session_row(session: Trajectory, advantage: float | None, left_out: Exclusion | None) -> dict[str, Any]:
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
