"""What an export's rows can be. Most formats have one for each stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from recorder.encoding import encode_json, stream_fields
from recorder.groups import Exclusion
from recorder.messages import (
    Call,
    ChatMessage,
    Image,
    ImageBytes,
    Message,
    chat_message,
    data_url,
    media_type,
    tinker_chunks,
)
from recorder.terms import Event
from recorder.trajectory import Stream, Trajectory, record_of
from recorder.turn import Logprobs, Turn
from trainer_bridge.groups import Member

Row = dict[str, Any]

_ATIF_AGENT = {"name": "tokentape", "version": version("tokentape")}


@dataclass(frozen=True, slots=True)
class RowSource:
    """One stream of a session that counts, and what the export was asked to add to its rows.

    Attributes:
        member: The session, with only the streams that get rows, and its advantages.
        number: The stream's place among those.
        decode: Turns ids into text, if text was asked for.
        keeps_reasoning: Whether messages are to have their reasoning.
        teacher_logprobs: A teacher's logprobs for the stream, if those were asked for.
    """

    member: Member
    number: int
    decode: Callable[[list[int]], str] | None
    keeps_reasoning: bool
    teacher_logprobs: Logprobs | None

    @property
    def session(self) -> Trajectory:
        return self.member.trajectory

    @property
    def stream(self) -> Stream:
        return self.session.streams[self.number]

    def path(self) -> list[Turn]:
        """The stream's turns, after any that its session was started from."""
        return self.session.tree.path(self.session.tree[self.stream.turn_ids[-1]])

    def tools(self) -> list[Row]:
        """The stream's tools, as Chat Completions lists them."""
        return [{"type": "function", "function": tool} for tool in self.path()[0].context.tools]

    def trains(self, turn: Turn) -> bool:
        return bool(self.stream.loss_mask[turn.start])


def streams_rows(source: RowSource) -> Iterator[Row]:
    session, stream = source.session, source.stream
    row = _session_fields(session, source.member.advantage) | stream_fields(stream)
    if source.member.turn_advantages:
        row["advantages"] = source.member.advantages(stream)
    row["image_files"] = [session.image_bytes[image.digest] for image in stream.images]
    row["turns"] = [_turn_fields(source, session.tree[turn_id]) for turn_id in stream.turn_ids]
    if source.decode:
        row["text"] = source.decode(stream.token_ids.tolist())
    if source.teacher_logprobs is not None:
        row["teacher_logprobs"] = source.teacher_logprobs
    yield row


def _session_fields(session: Trajectory, advantage: float | None) -> Row:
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


def _turn_fields(source: RowSource, turn: Turn) -> Row:
    fields = {
        "id": turn.id,
        "start": turn.start,
        "end": turn.end,
        "trained": source.trains(turn),
        "finish_reason": turn.finish_reason,
        "reward": source.session.turn_rewards.get(turn.id),
    }
    if source.decode:
        fields["text"] = source.decode(turn.token_ids.tolist())
    return fields


def session_row(session: Trajectory, advantage: float | None, left_out: Exclusion | None) -> Row:
    """Describe a session, which has either an `advantage` or a reason to be `left_out` of training."""
    tally = record_of(session).tally
    assert tally
    return _session_fields(session, advantage) | {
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


def tinker_rows(source: RowSource) -> Iterator[Row]:
    teachers = source.teacher_logprobs
    model_input, arrays = tinker_datum(source.stream, source.member, has_mask=teachers is not None)
    if teachers is not None:
        arrays["teacher_logprobs"] = teachers[1:].astype(np.float32)
    tensors = {name: {"data": each, "dtype": each.dtype.name, "shape": each.shape} for name, each in arrays.items()}
    yield {"model_input": model_input, "loss_fn_inputs": tensors}


def tinker_datum(stream: Stream, member: Member, has_mask: bool) -> tuple[Row, dict[str, NDArray[Any]]]:
    """A datum's `model_input` and `loss_fn_inputs`. Position i holds what is needed to predict token i + 1.

    An image's file takes the place of its run of ids, and the targets there are 0.
    """
    targets = stream.token_ids.astype(np.int64)
    for image in stream.images:
        targets[image.start : image.end] = 0
    arrays: dict[str, NDArray[Any]] = {
        "target_tokens": targets[1:],
        "logprobs": stream.logprobs[1:].astype(np.float32),
        "advantages": member.advantages(stream)[1:].astype(np.float32),
    }
    if has_mask:
        arrays["mask"] = stream.loss_mask[1:].astype(np.float32)
    chunks = tinker_chunks(stream.token_ids[:-1].tolist(), stream.images, member.trajectory.image_bytes)
    return {"chunks": chunks}, arrays


def sft_rows(source: RowSource) -> Iterator[Row]:
    messages = []
    for message, is_taught in _conversation(source):
        weight = {"weight": int(is_taught)} if message.role == "assistant" else {}
        messages.append(_message(source, message) | weight)
    tools = {"tools": source.tools()} if source.tools() else {}
    yield {"messages": messages, **tools, "session_id": source.session.id}


def prompt_completion_rows(source: RowSource) -> Iterator[Row]:
    """In `sft` a call's arguments are JSON text, on which most chat templates fail. TRL also ignores its `weight`."""
    shared = {
        "tools": source.tools(),
        "chat_template_kwargs": source.session.options.get("template_args", {}),
        "session_id": source.session.id,
    }
    prompt: list[msgspec.Raw] = []  # A message is in the row of each later reply, and is encoded only once.
    calls: dict[str, Call] = {}
    for message, is_taught in _conversation(source):
        calls |= {call.id: call for call in message.calls}
        encoded = msgspec.Raw(encode_json(_for_a_template(source, message, calls)))
        if is_taught:
            yield {"prompt": list(prompt), "completion": [encoded]} | shared
        prompt.append(encoded)


def _conversation(source: RowSource) -> Iterator[tuple[Message, bool]]:
    """Each message that the model read or wrote, and whether it is taught.

    A reply is taught if this stream trains it, unless it has a broken call or one to an unknown tool. RL may rightly
    train such a reply on its advantage, but imitation would teach it.
    """
    # Version 0.1.0 counted a session's bad calls, and didn't record which replies made them.
    is_counted = any(event in source.session.counters for event in (Event.MALFORMED_CALL, Event.UNKNOWN_TOOL))
    has_hidden_flaw = is_counted and not any(turn.flaw for turn in source.session.tree)
    for turn in source.path():
        for message in turn.context.shown:
            yield message, False
        yield turn.reply, source.trains(turn) and not (turn.flaw or has_hidden_flaw)


def _message(source: RowSource, message: Message) -> ChatMessage:
    def image_part(image: Image) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": data_url(source.session.image_bytes[image.digest])}}

    fields = chat_message(message, image_part)
    if not source.keeps_reasoning:
        fields.pop("reasoning_content", None)
    return fields


def _for_a_template(source: RowSource, message: Message, calls: dict[str, Call]) -> ChatMessage:
    """`calls` has those of the conversation so far, by id. Some templates print the model's own label for a call."""
    fields = _message(source, message)
    if "reasoning_content" in fields:
        fields["thinking"] = message.reasoning  # Templates differ in which of the two they read.
    for call, written in zip(message.calls, fields.get("tool_calls", ()), strict=True):
        written["id"] = call.label or call.id
        written["function"]["arguments"] = _arguments_of(call)
    if answered := calls.get(message.call_id):
        fields["tool_call_id"] = answered.label or answered.id
        fields["name"] = answered.name
    return fields


def _arguments_of(call: Call) -> dict[str, Any]:
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except ValueError:  # A harness may replay a call that it made up itself.
        return {"unparsed": call.arguments}


def atif_rows(source: RowSource) -> Iterator[Row]:
    session, stream, path = source.session, source.stream, source.path()
    steps: list[Row] = []
    for turn in path:
        for message in turn.context.shown:
            _add_message(steps, message, session.image_bytes)
        steps.append(_agents_step(turn.reply) | _evidence(source, turn))
    about_stream = {"origin": stream.origin, "purpose": stream.purpose}
    yield {
        "schema_version": "ATIF-v1.8",
        "session_id": session.id,
        "trajectory_id": f"{session.id}-{source.number}",
        "agent": _ATIF_AGENT | {"model_name": path[-1].provenance.get("model"), "tool_definitions": source.tools()},
        "steps": [{"step_id": step_id} | step for step_id, step in enumerate(steps, 1)],
        "extra": _session_fields(session, source.member.advantage) | about_stream,
    }


def _add_message(steps: list[Row], message: Message, image_bytes: ImageBytes) -> None:
    """A tool's result goes into the step of its call. One that answers no call becomes a step of the user's."""
    calls = steps[-1].get("tool_calls", ()) if steps else ()
    if message.role == "tool" and any(call["tool_call_id"] == message.call_id for call in calls):
        results = steps[-1].setdefault("observation", {"results": []})["results"]
        results.append({"source_call_id": message.call_id, "content": _content(message, image_bytes)})
    elif message.role == "assistant":
        steps.append(_agents_step(message))
    else:
        source = "system" if message.role == "system" else "user"
        steps.append({"source": source, "message": _content(message, image_bytes)})


def _content(message: Message, image_bytes: ImageBytes) -> str | list[dict[str, Any]]:
    """A message's text, or its parts if it has images. ATIF takes a URL for an image, so each is a data URL."""
    if not message.images:
        return message.text
    parts: list[dict[str, Any]] = []
    for part in message.parts():
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        else:
            file = image_bytes[part.digest]
            parts.append({"type": "image", "source": {"media_type": media_type(file), "path": data_url(file)}})
    return parts


def _agents_step(message: Message) -> Row:
    step: Row = {"source": "agent", "message": message.text, "is_copied_context": True}
    if message.reasoning:
        step["reasoning_content"] = message.reasoning
    if message.calls:
        step["tool_calls"] = [
            {"tool_call_id": call.id, "function_name": call.name, "arguments": _arguments_of(call)}
            for call in message.calls
        ]
    return step


def _evidence(source: RowSource, turn: Turn) -> Row:
    """The ids and logprobs of a reply that this stream trains. Any other reply stays copied context."""
    if not source.trains(turn):
        return {}
    metrics = {
        "prompt_tokens": turn.start,
        "completion_tokens": len(turn.token_ids),
        "prompt_token_ids": source.stream.token_ids[: turn.start],
        "completion_token_ids": turn.token_ids,
        "logprobs": turn.logprobs,
    }
    extra: Row = {"versions": turn.versions, "finish_reason": turn.finish_reason, "provenance": turn.provenance}
    if source.member.turn_advantages:
        extra["advantage"] = source.member.turn_advantages[turn.id]
    return {"is_copied_context": False, "metrics": metrics, "extra": extra}


FORMATS: dict[str, Callable[[RowSource], Iterator[Row]]] = {
    "streams": streams_rows,
    "tinker": tinker_rows,
    "sft": sft_rows,
    "prompt_completion": prompt_completion_rows,
    "atif": atif_rows,
}
"""Only `streams` and `sessions` can be Parquet, in which `rewards`, `turn_rewards`, `sampling` and `metadata` are JSON.

Formats:
    streams: A stream that trains something, with its session's fields, `session_id`, `advantage` and `image_files`. Its
        `turns` have `id`, `start`, `end`, `trained`, `finish_reason` and `reward`. `--text` adds `text`, and
        `--teacher` adds `teacher_logprobs`. Under `reward_to_go`, `advantages` has each token's.
    sessions: A session without its tokens, even an aborted or open one, with why it is `left_out`, and its totals:
        `turns`, `streams`, `trained_tokens`, `longest_stream`, `versions` and `counters`.
    tinker: A datum: `model_input`, and in `loss_fn_inputs` the `target_tokens`, `logprobs` and `advantages`, shifted by
        one. A teacher adds `teacher_logprobs` and `mask`; take both out before `forward_backward`.
    sft: OpenAI's fine-tuning line, with `messages` and `tools`. A reply's `weight` is 1 where the stream trains it,
        unless it has a broken call or one to an unknown tool.
    prompt_completion: One such reply, for TRL's `SFTTrainer`: `prompt`, `completion`, `tools`, `chat_template_kwargs`.
    atif: A Harbor trajectory (ATIF 1.8), with the reward and versions under `extra`. Images are data URLs, so give
        Harbor's validator `--no-validate-images`.
"""
SESSIONS = "sessions"
