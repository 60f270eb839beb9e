"""Harbor's Agent Trajectory Interchange Format. A step that another stream trains is marked as copied context."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from recorder.messages import Call, ImageBytes, Message, data_url, media_type
from recorder.trajectory import Stream
from recorder.turn import Turn
from trainer_bridge.groups import Member
from trainer_bridge.offline.exports.formats.sft import arguments_of, tool_definition
from trainer_bridge.offline.exports.formats.source import RowSource
from trainer_bridge.offline.exports.formats.streams import session_fields

Step = dict[str, Any]

_AGENT = {"name": "tokentape", "version": version("tokentape")}


def rows(source: RowSource) -> Iterator[dict[str, Any]]:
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
