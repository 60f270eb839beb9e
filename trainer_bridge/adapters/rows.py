"""A session as the rows that trainers take: a prompt, and a response with its mask and logprobs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recorder.terms import Outcome
from recorder.trajectory import Stream, Trajectory
from recorder.turn import VersionSpan


@dataclass(frozen=True, slots=True)
class Row:
    """The mask and the logprobs cover the response. Versions and experts count from the start of the prompt."""

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    logprobs: list[float]
    versions: tuple[VersionSpan, ...] = ()
    routed_experts: NDArray[np.int16] | None = None
    turns: int = 0


def rows_of(session: Trajectory, *, only_one: bool = False, longest_prompt: int | None = None) -> list[Row]:
    """None for a session that doesn't count, or whose experts have a gap, which no trainer can replay.

    `only_one` takes the stream with the most sampled tokens. What a prompt has beyond `longest_prompt` goes into the
    response, with mask 0.
    """
    has_gaps = any(len(stream.replay.get("routed_experts_gaps", ())) for stream in session.streams)
    if session.outcome is Outcome.ABORTED or session.reward is None or has_gaps:
        return []
    if only_one:
        sampled = {turn.id: turn.end - turn.start for turn in session.turns}
        largest = max(session.streams, key=lambda stream: sum(sampled[turn_id] for turn_id in stream.turn_ids))
        session = session.select(lambda stream: stream is largest)
    return [_row(stream, longest_prompt) for stream in session.streams]


def placeholder(token_id: int, expert_shape: tuple[int, int] | None = None) -> Row:
    """Takes the place of a session that doesn't count, where a trainer needs a row. Nothing in it is trained."""
    experts = None if expert_shape is None else np.zeros((1, *expert_shape), np.int16)
    return Row([token_id], [token_id], [0], [0.0], routed_experts=experts)


def summary_of(session: Trajectory, rows: list[Row]) -> dict[str, Any]:
    """What travels beside the rows, for the trainer's logs."""
    provenances = [turn.provenance for turn in session.turns]
    return {
        "session_id": session.id,
        "outcome": str(session.outcome),
        "reason": session.reason,
        "streams_left_out": len(session.streams) - len(rows),
        "counters": session.counters,
        "provenance": [each for at, each in enumerate(provenances) if provenances.index(each) == at],
    }


def task_of(prompt: Any, label: Any, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """A dataset's row in one shape, so that an agent runs unchanged under each trainer."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(map(dict, prompt))
    return {"prompt": messages, "label": label, "metadata": dict(metadata or {})}


def _row(stream: Stream, longest_prompt: int | None) -> Row:
    first_trained = int(stream.loss_mask.argmax())
    cut = min(first_trained, longest_prompt or first_trained)
    return Row(
        prompt_ids=stream.token_ids[:cut].tolist(),
        response_ids=stream.token_ids[cut:].tolist(),
        response_mask=stream.loss_mask[cut:].tolist(),
        logprobs=stream.logprobs[cut:].tolist(),
        versions=stream.versions,
        routed_experts=stream.replay.get("routed_experts"),
        turns=len(stream.turn_ids),
    )
