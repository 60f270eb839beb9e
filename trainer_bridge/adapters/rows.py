"""A session as the rows that trainers take: a prompt, and a response with its mask and logprobs."""

import base64
import io
import os
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from recorder.errors import TokentapeError
from recorder.groups import Returns, returns_of, turn_advantages
from recorder.terms import Purpose
from recorder.trajectory import Stream, Trajectory, without_idle_streams
from recorder.turn import VersionSpan
from trainer_bridge.client.runner import why_left_out

_EMPTY = np.zeros(0, np.int32)
_UNRECORDED_MEDIA = ("video", "audio")


@dataclass(frozen=True, slots=True)
class Row:
    """One stream, cut into a prompt and a response.

    The mask, the logprobs and the sizes of the kept sets cover the response. The positions of versions and experts
    count from the prompt's start. `images` has the file of each image, in the order of their runs among the ids.
    """

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    logprobs: list[float]
    versions: tuple[VersionSpan, ...] = ()
    routed_experts: NDArray[np.int16] | None = None
    turns: int = 0
    kept_counts: Sequence[int] = ()
    kept_ids: Sequence[int] = ()
    images: Sequence[bytes] = ()
    stream: Stream | None = None
    """What it was cut from, unless it is a placeholder."""


@dataclass(frozen=True, slots=True)
class Played:
    """A finished session, the rows that it trains, and how many seconds it took."""

    session: Trajectory
    rows: list[Row]
    seconds: float

    @property
    def reward(self) -> float | None:
        """The session's reward, or None if it doesn't count."""
        return self.session.reward if self.rows else None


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
    return [_row(stream, session, longest_prompt) for stream in _streams_to_give(session)]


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
    experts = None
    if expert_shape:  # A token's experts have to differ, and slime takes all zeros for a failed capture.
        layers, picked = expert_shape
        experts = np.tile(np.arange(picked, dtype=np.int16), (1, layers, 1))
    return Row([token_id], [token_id], response_mask=[0], logprobs=[0.0], routed_experts=experts)


def summary_of(session: Trajectory, rows: list[Row]) -> dict[str, Any]:
    """Describe a session for the trainer's logs. `rows` are those that the trainer was given of it."""
    provenances = []
    for turn in session.turns:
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


def credit_of(session: Trajectory, row: Row) -> dict[str, Any]:
    """What travels beside a row, so that its trainer can compute `reward_to_go` once it has the whole group."""
    returns = returns_of(session.tree, session.reward or 0.0, session.turn_rewards)
    assert row.stream
    cut = len(row.prompt_ids)
    turns = [session.tree[turn_id] for turn_id in row.stream.turn_ids]
    spans = {turn.id: (turn.start - cut, turn.end - cut) for turn in turns if row.stream.loss_mask[turn.start]}
    return {"session": session.id, "returns": returns, "spans": spans}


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


def task_of(prompt: Any, label: Any, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Put a dataset's row into one shape, so that an agent runs unchanged under each trainer.

    The `prompt` is a list of messages, or a text, which becomes the user's message. Its images become data URLs.
    """
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    messages = [_with_inline_images(message) for message in prompt]
    return {"prompt": messages, "label": label, "metadata": dict(metadata or {})}


def _streams_to_give(session: Trajectory) -> Sequence[Stream]:
    """Those that train something, or else the policy's first."""
    policy_streams = [stream for stream in session.streams if stream.purpose is not Purpose.HELPER]
    return without_idle_streams(session).streams or policy_streams[:1]


def _with_largest_stream_only(session: Trajectory) -> Trajectory:
    trainable = {turn.id: turn.end - turn.start for turn in session.turns} | dict.fromkeys(session.untrained, 0)

    def trainable_tokens(stream: Stream) -> int:
        return sum(trainable[turn_id] for turn_id in stream.turn_ids)

    largest = max(_streams_to_give(session), key=trainable_tokens)
    return session.select(lambda stream: stream.turn_ids == largest.turn_ids)


def _row(stream: Stream, session: Trajectory, longest_prompt: int | None) -> Row:
    cut = int(stream.loss_mask.argmax())  # The first trained position.
    if not stream.loss_mask[cut]:
        cut = next(turn.start for turn in session.turns if turn.id == stream.turn_ids[0])
    if longest_prompt:
        cut = min(cut, longest_prompt)
    return Row(
        prompt_ids=stream.token_ids[:cut].tolist(),
        response_ids=stream.token_ids[cut:].tolist(),
        response_mask=stream.loss_mask[cut:].tolist(),
        logprobs=stream.logprobs[cut:].tolist(),
        versions=stream.versions,
        routed_experts=stream.replay.get("routed_experts"),
        turns=len(stream.turn_ids),
        kept_counts=stream.replay.get("kept_counts", _EMPTY)[cut:].tolist(),
        kept_ids=stream.replay.get("kept_ids", _EMPTY).tolist(),
        images=[session.image_bytes[image.digest] for image in stream.images],
        stream=stream,
    )


def decoded(files: Iterable[bytes]) -> list[PIL.Image.Image]:
    """Decode stored images. They are upright and RGB already, so these are the pixels that the engine was given."""
    images: list[PIL.Image.Image] = []
    for file in files:
        images.append(PIL.Image.open(io.BytesIO(file)).convert("RGB"))
    return images


def _with_inline_images(message: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a dataset's message, with each `image` part as the `image_url` part that Chat Completions takes."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return dict(message)
    return {**message, "content": [_inline(part) for part in content]}


def text_of(message: Mapping[str, Any]) -> str:
    """The text of a message whose content is a string, a list of parts or nothing."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part.get("text") or "" for part in content)


def _inline(part: Mapping[str, Any]) -> dict[str, Any]:
    kind = part.get("type")
    if kind in _UNRECORDED_MEDIA:
        raise TokentapeError(f"A prompt in the dataset has a part of type {kind!r}. Only text and images are recorded.")
    if kind != "image":
        return dict(part)
    return {"type": "image_url", "image_url": {"url": _data_url(part)}}


def _data_url(part: Mapping[str, Any]) -> str:
    """The `bytes` and `path` of a part are those of an image column of `datasets`. Its `image` is the trainers' own."""
    source = part.get("bytes") or part.get("image") or part.get("path")
    if isinstance(source, str) and source.startswith("data:"):
        return source
    try:
        file = _file(source)
        media_type = PIL.Image.open(io.BytesIO(file)).get_format_mimetype()
    except OSError as error:
        raise TokentapeError(f"An image in the dataset can't be read: {str(error)[:300]}") from error
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def _file(source: Any) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, PIL.Image.Image):
        file = io.BytesIO()
        source.convert("RGBA" if source.has_transparency_data else "RGB").save(file, "PNG", compress_level=1)
        return file.getvalue()
    if isinstance(source, str | os.PathLike) and not str(source).startswith(("http://", "https://")):
        return Path(str(source).removeprefix("file://")).read_bytes()
    raise TokentapeError(
        f"An image in the dataset is {repr(source)[:100]}. Give its bytes, a Pillow image, a data URL or a file's "
        "path. Nothing is downloaded."
    )
