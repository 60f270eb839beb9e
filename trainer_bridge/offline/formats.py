"""What an export's rows can be. Most formats have one for each stream."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gateway.templates.model import Vocabularies
from recorder.encoding import stream_fields
from recorder.errors import TokentapeError
from recorder.groups import Exclusion
from recorder.messages import (
    Call,
    ChatMessage,
    Image,
    ImageBytes,
    Message,
    Tool,
    chat_message,
    data_url,
    media_type,
    tinker_chunks,
)
from recorder.sources import Source
from recorder.terms import Event
from recorder.trajectory import PlacedTurn, Stream, Trajectory, record_of
from recorder.turn import Logprobs, TokenIds, Turn
from trainer_bridge.audit.scorers import Teacher, load_teacher, require_vocabulary_of
from trainer_bridge.groups import Member


@dataclass(frozen=True, slots=True)
class RowSource:
    """A session that counts, and what the export was asked to add to its rows.

    Attributes:
        member: The session, with only the streams that get rows, and its advantages.
        decode: Turns ids into text, if text was asked for.
        keeps_reasoning: Whether messages are to have their reasoning.
        teacher_logprobs: A teacher's logprobs for each of the session's streams, if those were asked for.
    """

    member: Member
    decode: Callable[[TokenIds], str] | None
    keeps_reasoning: bool
    teacher_logprobs: Sequence[Logprobs] | None

    @property
    def session(self) -> Trajectory:
        """The member's trajectory."""
        return self.member.trajectory

    def path(self, stream: Stream) -> list[Turn]:
        """The turns of one of the session's streams, after any that it was started from."""
        return self.session.tree.path(self.session.tree[stream.turn_ids[-1]])


@dataclass(slots=True)
class Annotations:
    """Loads each of a store's vocabularies, and the teacher, when a row first needs it.

    Attributes:
        source: The store or archive, which has a copy of each tokenizer.
        stack: Closes the teacher.
        has_text: Whether rows are to have their text.
        teacher: The teacher's Hugging Face name or folder, if there is one.
        engine: The address of an engine that serves the teacher.
        engine_key: That engine's API key.
    """

    source: Source
    stack: ExitStack
    has_text: bool
    teacher: str | None
    engine: str | None
    engine_key: str | None
    _vocabularies: Vocabularies = field(init=False)
    _loaded: Teacher | None = field(init=False, default=None)
    _students: set[str] = field(init=False, default_factory=set)

    def __post_init__(self) -> None:
        self._vocabularies = Vocabularies(self.source)

    def decoder(self, model_digest: str) -> Callable[[TokenIds], str] | None:
        """What turns the ids of a session into text, if text was asked for."""
        return partial(self._decode, model_digest) if self.has_text else None

    def teacher_logprobs(self, session: Trajectory, model_digest: str) -> list[Logprobs] | None:
        """The teacher's logprobs for each of a session's streams, if there is a teacher."""
        if self.teacher is None:
            return None
        student = self.source.model_folder(model_digest)
        if self._loaded is None:
            loading = load_teacher(self.teacher, student=student, engine=self.engine, engine_key=self.engine_key)
            self._loaded = self.stack.enter_context(loading)
        elif model_digest not in self._students:
            require_vocabulary_of(student, self.teacher)
        self._students.add(model_digest)
        return self._loaded.logprobs(session)

    def _decode(self, model_digest: str, token_ids: TokenIds) -> str:
        return self._vocabularies[model_digest].decode(token_ids.tolist())


def streams_rows(source: RowSource) -> Iterator[dict[str, Any]]:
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


def tinker_rows(source: RowSource) -> Iterator[dict[str, Any]]:
    """Yield each stream as the JSON form of a datum. A teacher's logprobs come with a mask."""
    for index, stream in enumerate(source.session.streams):
        arrays = loss_inputs(stream, source.member, has_mask=bool(source.teacher_logprobs))
        if source.teacher_logprobs:
            arrays["teacher_logprobs"] = source.teacher_logprobs[index][1:].astype(np.float32)
        yield {
            "model_input": {"chunks": chunks(stream, source.session.image_bytes)},
            "loss_fn_inputs": {name: _tensor_data(array) for name, array in arrays.items()},
        }


def chunks(stream: Stream, image_bytes: ImageBytes) -> list[dict[str, Any]]:
    """Give a datum's `model_input`: all ids but the last, with each image's file in the place of its run."""
    return tinker_chunks(stream.token_ids[:-1].tolist(), stream.images, image_bytes)


def loss_inputs(stream: Stream, member: Member, has_mask: bool) -> dict[str, NDArray[Any]]:
    """Give a datum's `loss_fn_inputs`, which are shifted by one against the stream. In an image, targets are 0."""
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
    return arrays


def _tensor_data(array: NDArray[Any]) -> dict[str, Any]:
    return {"data": array, "dtype": array.dtype.name, "shape": array.shape}


def sft_rows(source: RowSource) -> Iterator[dict[str, Any]]:
    """Yield each stream as the conversation that the model read. A reply that is taught has the weight 1."""
    for stream in source.session.streams:
        messages = []
        for message, is_taught in _conversation(source, stream):
            fields = _message(source, message)
            if message.role == "assistant":
                fields["weight"] = int(is_taught)
            messages.append(fields)
        row: dict[str, Any] = {"messages": messages}
        if tools := _tools(source, stream):
            row["tools"] = tools
        yield row | {"session_id": source.session.id}


def prompt_completion_rows(source: RowSource) -> Iterator[dict[str, Any]]:
    """Yield each reply that is taught, with the messages before it, as transformers and TRL take them."""
    for stream in source.session.streams:
        shared = {
            "tools": _tools(source, stream),
            "chat_template_kwargs": source.session.options.get("template_args", {}),
            "session_id": source.session.id,
        }
        prompt: list[ChatMessage] = []
        calls: dict[str, Call] = {}
        for message, is_taught in _conversation(source, stream):
            calls |= {call.id: call for call in message.calls}
            fields = _for_a_template(source, message, calls)
            if is_taught:
                yield {"prompt": list(prompt), "completion": [fields]} | shared
            prompt.append(fields)


def tool_definition(tool: Tool) -> dict[str, Any]:
    """Wrap a tool as Chat Completions lists it."""
    return {"type": "function", "function": tool}


def arguments_of(call: Call) -> dict[str, Any]:
    """A call's arguments as an object."""
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except ValueError:  # A harness may replay a call that it made up itself.
        return {"unparsed": call.arguments}


def _conversation(source: RowSource, stream: Stream) -> Iterator[tuple[Message, bool]]:
    """Each message that the model read or wrote, and whether it is taught.

    A reply is taught if this stream trains it, unless it has a broken call or one to an unknown tool. RL may rightly
    train such a reply on its advantage, but imitation would teach it.
    """
    has_hidden_flaw = _has_hidden_flaw(source)
    for turn in source.path(stream):
        for message in turn.context.shown:
            yield message, False
        yield turn.reply, bool(stream.loss_mask[turn.start]) and not (turn.flaw or has_hidden_flaw)


def _has_hidden_flaw(source: RowSource) -> bool:
    """Version 0.1.0 counted a session's bad calls, and didn't record which replies made them."""
    is_counted = any(event in source.session.counters for event in (Event.MALFORMED_CALL, Event.UNKNOWN_TOOL))
    return is_counted and not any(turn.flaw for turn in source.session.tree)


def _tools(source: RowSource, stream: Stream) -> list[dict[str, Any]]:
    return list(map(tool_definition, source.path(stream)[0].context.tools))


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
        written["function"]["arguments"] = arguments_of(call)
    if answered := calls.get(message.call_id):
        fields["tool_call_id"] = answered.label or answered.id
        fields["name"] = answered.name
    return fields


Step = dict[str, Any]

_AGENT = {"name": "tokentape", "version": version("tokentape")}


def atif_rows(source: RowSource) -> Iterator[dict[str, Any]]:
    """Yield each stream as one ATIF trajectory."""
    session = source.session
    for number, stream in enumerate(session.streams):
        path = source.path(stream)
        steps: list[Step] = []
        for turn in path:
            for message in turn.context.shown:
                _add_message(steps, message, session.image_bytes)
            steps.append(_agents_step(turn.reply) | _evidence(turn, stream, source.member))
        tools = list(map(tool_definition, path[0].context.tools))
        yield {
            "schema_version": "ATIF-v1.8",
            "session_id": session.id,
            "trajectory_id": f"{session.id}-{number}",
            "agent": _AGENT | {"model_name": path[-1].provenance.get("model"), "tool_definitions": tools},
            "steps": [{"step_id": step_id} | step for step_id, step in enumerate(steps, 1)],
            "extra": session_fields(session, source.member.advantage)
            | {"origin": stream.origin, "purpose": stream.purpose},
        }


def _add_message(steps: list[Step], message: Message, image_bytes: ImageBytes) -> None:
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


def _agents_step(message: Message) -> Step:
    step: Step = {"source": "agent", "message": message.text, "is_copied_context": True}
    if message.reasoning:
        step["reasoning_content"] = message.reasoning
    if message.calls:
        step["tool_calls"] = [_tool_call(call) for call in message.calls]
    return step


def _tool_call(call: Call) -> dict[str, Any]:
    return {"tool_call_id": call.id, "function_name": call.name, "arguments": arguments_of(call)}


def _evidence(turn: Turn, stream: Stream, member: Member) -> Step:
    """The ids and logprobs of a reply that this stream trains. Any other reply stays copied context."""
    if not stream.loss_mask[turn.start]:
        return {}
    metrics = {
        "prompt_tokens": turn.start,
        "completion_tokens": len(turn.token_ids),
        "prompt_token_ids": stream.token_ids[: turn.start],
        "completion_token_ids": turn.token_ids,
        "logprobs": turn.logprobs,
    }
    extra: Step = {"versions": turn.versions, "finish_reason": turn.finish_reason, "provenance": turn.provenance}
    if member.turn_advantages:
        extra["advantage"] = member.turn_advantages[turn.id]
    return {"is_copied_context": False, "metrics": metrics, "extra": extra}


RowMaker = Callable[[RowSource], Iterable[dict[str, Any]]]
"""Makes the rows of a session that counts."""

FORMATS: dict[str, RowMaker] = {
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

_FORMATS_WITH = {"text": ["streams"], "reasoning": ["sft", "prompt_completion"], "teacher": ["streams", "tinker"]}


def check_options(format: str, options: Mapping[str, object]) -> None:
    """Raise for an unknown format, and for one of `options` that is set though the format has no room for it."""
    if format not in (*FORMATS, SESSIONS):
        raise TokentapeError(f"There is no format {format!r}. Choose from: {', '.join([*FORMATS, SESSIONS])}.")
    for name, formats in _FORMATS_WITH.items():
        if options[name] and format not in formats:
            raise TokentapeError(f"`{name}` is for the format {' or '.join(formats)}, and not for {format}.")
