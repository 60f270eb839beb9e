"""A session as the rows that trainers take: a prompt, and a response with its mask and logprobs."""

import io
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from recorder.groups import Returns, returns_of, turn_advantages
from recorder.terms import Origin, Purpose
from recorder.trajectory import Stream, Trajectory, without_idle_streams
from recorder.turn import pack_ids
from trainer_bridge.client.runner import why_left_out


@dataclass(frozen=True, slots=True)
class Row:
    """One stream, cut into a prompt and a response. The mask and the logprobs cover the response.

    A placeholder has no session.
    """

    stream: Stream
    session: Trajectory | None
    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    logprobs: list[float]

    @classmethod
    def of(cls, stream: Stream, session: Trajectory | None, cut: int) -> "Row":
        response = (array[cut:].tolist() for array in (stream.token_ids, stream.loss_mask, stream.logprobs))
        return cls(stream, session, stream.token_ids[:cut].tolist(), *response)

    def images(self) -> list[PIL.Image.Image]:
        """Its images, in the order of their runs among the ids."""
        files = self.session.image_bytes if self.session else {}
        return decoded(files[image.digest] for image in self.stream.images)

    def sampling_mask(self) -> tuple[list[int], list[int]]:
        """The ids that the sampler chose among, end to end, and the offsets of each response token's among them."""
        extras = self.stream.replay
        if "kept_ids" not in extras:
            return [], [0] * (len(self.response_ids) + 1)
        return extras["kept_ids"].tolist(), [0, *extras["kept_counts"][len(self.prompt_ids) :].cumsum().tolist()]

    def credit(self) -> dict[str, Any] | None:
        """What travels beside it, so that its trainer can compute `reward_to_go` once it has the whole group."""
        session, cut = self.session, len(self.prompt_ids)
        if not session:
            return None
        returns = returns_of(session.tree, session.reward or 0.0, session.turn_rewards)
        turns = [session.tree[turn_id] for turn_id in self.stream.turn_ids]
        spans = {turn.id: (turn.start - cut, turn.end - cut) for turn in turns if self.stream.loss_mask[turn.start]}
        return {"session": session.id, "returns": returns, "spans": spans}


def rows_of(session: Trajectory, *, only_one: bool = False, longest_prompt: int | None = None) -> list[Row]:
    """Make a row of each stream that trains something.

    There are no rows for a session that doesn't count, or whose routed experts have a gap, which no trainer can use.
    One whose every turn is untrained still counts in its group, so it keeps one row, all masked, to carry its reward.

    Args:
        session: A finished session.
        only_one: Whether to take only the stream with the most trainable tokens, for a trainer that takes one row.
        longest_prompt: The width of the trainer's prompts. What lies beyond goes into the response, with mask 0.
    """
    if why_no_rows(session):
        return []
    if only_one:
        session = _with_largest_stream_only(session)
    rows = []
    for stream in _streams_to_give(session):
        cut = int(stream.loss_mask.argmax()) or session.tree[stream.turn_ids[0]].start  # The first trained position.
        rows.append(Row.of(stream, session, min(cut, longest_prompt or cut)))
    return rows


def why_no_rows(session: Trajectory) -> str | None:
    """Say why a session gives a trainer nothing. None means that it has rows."""
    if cause := why_left_out(session):
        return cause
    streams = _streams_to_give(session)
    if not streams:
        return "only helpers were sampled"
    if any(len(stream.replay.get("routed_experts_gaps", ())) for stream in streams):
        return "a gap in the routed experts"
    return None


def placeholder(token_id: int, expert_shape: tuple[int, int] | None = None) -> Row:
    """Make a row that trains nothing, for a trainer that needs one even of a session that doesn't count.

    Args:
        token_id: Any id of the model's, to fill the prompt and the response with.
        expert_shape: The model's layers and experts for a token, if the trainer expects routed experts in every row.
    """
    extras = {}
    if expert_shape:  # A token's experts have to differ, and slime takes all zeros for a failed capture.
        layers, picked = expert_shape
        extras["routed_experts"] = np.tile(np.arange(picked, dtype=np.int16), (1, layers, 1))
    token_ids = pack_ids([token_id, token_id])
    stream = Stream(token_ids, np.zeros(2, np.uint8), np.zeros(2), (), Origin.FIRST, Purpose.MAIN, (), extras)
    return Row.of(stream, session=None, cut=1)


def summary_of(session: Trajectory, rows: list[Row]) -> dict[str, Any]:
    """Describe a session for the trainer's logs. `rows` are those that the trainer was given of it."""
    provenances = []
    for turn in session.tree.sampled():
        if turn.provenance not in provenances:
            provenances.append(turn.provenance)
    return {
        "session_id": session.id,
        "outcome": str(session.outcome),
        "reason": session.reason,
        "rewards": dict(session.rewards),
        "streams_left_out": len(_streams_to_give(session)) - len(rows),
        "counters": session.counters,
        "provenance": provenances,
    }


def credited(rows: Sequence[tuple[Hashable, Mapping[str, Any] | None, int]], scale: bool) -> list[list[float]]:
    """The advantage of each token under `reward_to_go`, given each row's group, credit and response's length.

    A row without credit is a placeholder, and is no member of its group.
    """
    groups: dict[Hashable, dict[str, Returns]] = defaultdict(dict)
    for group, credit, _ in rows:
        if credit:
            groups[group][credit["session"]] = credit["returns"]
    by_turn = {
        group: dict(zip(members, turn_advantages(list(members.values()), scale), strict=True))
        for group, members in groups.items()
    }
    by_row = []
    for group, credit, length in rows:
        advantages = np.zeros(length)
        if credit:
            for turn, (start, end) in credit["spans"].items():
                advantages[start:end] = by_turn[group][credit["session"]][turn]
        by_row.append(advantages.tolist())
    return by_row


def means_by_name(rewards: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each name, over those that have it. It is summed exactly, so equal rewards equal their mean."""
    by_name = defaultdict(list)
    for each in rewards:
        for name, value in each.items():
            by_name[name].append(value)
    return {name: statistics.mean(values) for name, values in by_name.items()}


def _streams_to_give(session: Trajectory) -> Sequence[Stream]:
    """Those that train something, or else the policy's first."""
    policy_streams = [stream for stream in session.streams if stream.purpose is not Purpose.HELPER]
    return without_idle_streams(session).streams or policy_streams[:1]


def _with_largest_stream_only(session: Trajectory) -> Trajectory:
    trainable = {turn.id: turn.end - turn.start for turn in session.tree} | dict.fromkeys(session.untrained, 0)

    def trainable_tokens(stream: Stream) -> int:
        return sum(trainable[turn_id] for turn_id in stream.turn_ids)

    largest = max(_streams_to_give(session), key=trainable_tokens)
    return session.select(lambda stream: stream.turn_ids == largest.turn_ids)


def decoded(files: Iterable[bytes]) -> list[PIL.Image.Image]:
    """Decode stored images. They are upright and RGB already, so these are the pixels that the engine was given."""
    return [PIL.Image.open(io.BytesIO(file)).convert("RGB") for file in files]
