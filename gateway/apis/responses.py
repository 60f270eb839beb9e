"""Translates OpenAI's Responses API. A response and its events have every field that Open Responses requires.

Honoured: `input`, `item_reference`, `instructions`, `previous_response_id`, `configuration_update`,
`compaction_trigger`, `tools`, `tool_choice`, `text.format`, `max_output_tokens`, `stream`, and
`prompt_cache_options.prewarm`, which samples nothing. Refused: `conversation` and `prompt`. Passed over: any other,
such as `reasoning`, `store`, `include`, `background` and `truncation`. A stream's keep-alive is `response.in_progress`.
A call whose arguments don't fit its tool's own item comes back as a `function_call`.
"""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from gateway.apis import wire
from gateway.apis.reader import BodyReader
from gateway.apis.responses_input import (
    COMPACTION_TRIGGER,
    ID_PREFIX,
    SUMMARY_PREFIX,
    Body,
    Format,
    to_messages,
    translate,
)
from gateway.apis.responses_tools import call_item
from gateway.apis.wire import Json
from gateway.errors import GatewayError
from gateway.options import PLAIN
from gateway.request import Reply, ReplyHeader, summary_in
from gateway.templates.parsers.base import Delta
from recorder.messages import Tool, ToolForm
from recorder.terms import FinishReason


class Responses(wire.Translation):
    """One request to `/responses`."""

    def __init__(self, body: bytes, reader: BodyReader) -> None:
        decoded = reader.read(body, Body, "input", partial(to_messages, tree=reader.tree))
        self.request = translate(decoded)
        self._compacts = self._asks_for_compaction(decoded.sent)
        if self._compacts:
            self.request = self.request.for_a_summary()
        self._sent = msgspec.structs.replace(decoded.sent, input=[])  # A reply repeats the rest.
        self._header = ReplyHeader("", "", 0, PLAIN)
        self._sequence = itertools.count()
        self._finished_items = 0
        self._open_kind: str | None = None
        """Whether the item that is being streamed is reasoning or text. `_pieces` holds what it has so far."""
        self._pieces: list[str] = []

    @staticmethod
    def _asks_for_compaction(sent: Body) -> bool:
        return isinstance(sent.input, list) and any(item.type == COMPACTION_TRIGGER for item in sent.input[-1:])

    def whole(self, header: ReplyHeader, reply: Reply) -> Json:
        if self._compacts:
            content = SUMMARY_PREFIX + summary_in(reply.choices[0].message)
            item = {"type": "compaction", "id": f"cmp_{header.id}", "encrypted_content": content}
            return _completed(header, self._sent, reply, [item])  # Even if it was cut, or Codex would exit.
        return _whole_response(header, self._sent, reply, self.request.tool_forms)

    def opening(self, header: ReplyHeader, prompt_tokens: int) -> bytes:
        """Begin the stream with a response that has no output yet."""
        self._header = header
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> bytes:
        """Repeat the `in_progress` event, since Codex doesn't count an SSE comment as a sign of life."""
        return self._event("in_progress", response=self._response("in_progress"))

    def delta(self, delta: Delta) -> bytes:
        """Add to the open reasoning or text item, after beginning one if the kind has changed."""
        if self._compacts:
            return b""
        events = b"" if self._open_kind == delta.kind else self._end_text() + self._begin_text(delta.kind)
        self._pieces.append(delta.text)
        return events + self._text_event(delta.kind, "delta", delta=delta.text)

    def closing(self, reply: Reply) -> bytes:
        """Write the items that no delta carried, and then the whole response."""
        response = self.whole(self._header, reply)
        events = [self._end_text()]
        for item in response["output"][self._finished_items :]:
            if item["type"] == "message":  # The reply is empty, or a delta would have begun this item.
                events.append(self.delta(Delta("text", "")))
                events.append(self._end_text())
            else:
                events.append(self._call_events(item))
        return b"".join([*events, self._event(response["status"], response=response)])

    def failure(self, error: GatewayError) -> bytes:
        details = {"code": "server_error" if error.status >= 500 else error.code, "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": details})

    def _response(self, status: str) -> Json:
        return _empty_response(self._header, self._sent, status)

    def _begin_text(self, kind: str) -> bytes:
        self._open_kind = kind
        self._pieces = []
        added = self._item_event("added", _text_item(self._header, kind, None))
        return added + self._event("content_part.added", **self._place(kind), part=_text_part(kind, ""))

    def _end_text(self) -> bytes:
        kind = self._open_kind
        if not kind:
            return b""
        self._open_kind = None
        text = "".join(self._pieces)
        return (
            self._text_event(kind, "done", text=text)
            + self._event("content_part.done", **self._place(kind), part=_text_part(kind, text))
            + self._item_event("done", _text_item(self._header, kind, text))
        )

    def _call_events(self, item: Json) -> bytes:
        if item["type"] not in ("function_call", "custom_tool_call"):
            return self._item_event("added", item | {"status": "in_progress"}) + self._item_event("done", item)
        field = "arguments" if item["type"] == "function_call" else "input"
        place = {"item_id": item["id"], "output_index": self._finished_items}
        return (
            self._item_event("added", item | {field: "", "status": "in_progress"})
            + self._event(f"{item['type']}_{field}.delta", **place, delta=item[field])
            + self._event(f"{item['type']}_{field}.done", **place, name=item["name"], **{field: item[field]})
            + self._item_event("done", item)
        )

    def _text_event(self, kind: str, stage: str, **fields: object) -> bytes:
        if kind == "reasoning":
            return self._event(f"reasoning_text.{stage}", **self._place(kind), **fields)
        return self._event(f"output_text.{stage}", **self._place(kind), **fields, logprobs=[])

    def _item_event(self, stage: str, item: Json) -> bytes:
        event = self._event(f"output_item.{stage}", output_index=self._finished_items, item=item)
        if stage == "done":
            self._finished_items += 1
        return event

    def _place(self, kind: str) -> Json:
        """The fields by which an event points at the text that is being streamed."""
        return {"item_id": _text_item_id(self._header, kind), "output_index": self._finished_items, "content_index": 0}

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return wire.event({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields})


class Compact(Responses):
    """One request to `/responses/compact`, whose output is the next request's whole input."""

    def __init__(self, body: bytes, reader: BodyReader) -> None:
        super().__init__(body, reader)
        self.request = replace(self.request, stream=False)  # This route has no events.

    @staticmethod
    def _asks_for_compaction(sent: Body) -> bool:
        return True

    def whole(self, header: ReplyHeader, reply: Reply) -> Json:
        """Build the compacted history: the system messages, and the item that holds the summary."""
        response = super().whole(header, reply)
        texts = [message.text for message in self.request.messages if message.role == "system"]
        kept = [{"type": "message", "role": "system", "content": [{"type": "input_text", "text": t}]} for t in texts]
        fields = {name: response[name] for name in ("id", "created_at", "usage")}
        return fields | {"object": "response.compaction", "output": kept + response["output"]}


def _empty_response(header: ReplyHeader, sent: Body, status: str) -> Json:
    """Build a response that has no output yet. It states the sampling that is used, not what was asked for."""
    return {
        "id": ID_PREFIX + header.id,
        "object": "response",
        "created_at": header.created_at,
        "completed_at": None,
        "model": header.model,
        "status": status,
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "temperature": header.sampling.temperature,
        "top_p": header.sampling.top_p,
        "frequency_penalty": header.sampling.frequency_penalty,
        "presence_penalty": header.sampling.presence_penalty,
        "instructions": sent.instructions,
        "previous_response_id": sent.previous_response_id,
        "max_output_tokens": sent.max_output_tokens,
        "tool_choice": sent.tool_choice or "auto",
        "tools": [_with_required_fields(tool) for tool in sent.tools or ()],
        "text": {"format": _format(sent.text.format if sent.text else None)},
        "metadata": sent.metadata or {},
        "prompt_cache_key": sent.prompt_cache_key,
        "safety_identifier": sent.safety_identifier,
        "store": sent.store is not False,
        "background": False,
        "max_tool_calls": None,
        "parallel_tool_calls": True,
        "reasoning": None,
        "service_tier": "default",
        "top_logprobs": 0,
        "truncation": "disabled",
    }


def _whole_response(header: ReplyHeader, sent: Body, reply: Reply, forms: Mapping[str, ToolForm]) -> Json:
    """Build the response for a finished reply. `forms` are those of the request's tools."""
    choice = reply.choices[0]
    message = choice.message
    output = []
    if message.reasoning:
        output.append(_text_item(header, "reasoning", message.reasoning))
    if message.text or (choice.sampled_tokens and not (message.reasoning or message.calls)):
        output.append(_text_item(header, "text", message.text))
    output += [call_item(call, call.form or forms.get(call.name)) for call in message.calls]
    response = _completed(header, sent, reply, output)
    if choice.finish_reason is FinishReason.STOP or not choice.sampled_tokens:
        return response
    details = {"reason": "max_output_tokens"}
    return response | {"status": "incomplete", "completed_at": None, "incomplete_details": details}


def _completed(header: ReplyHeader, sent: Body, reply: Reply, output: list[Json]) -> Json:
    choice = reply.choices[0]
    usage = {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": choice.sampled_tokens,
        "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
        "total_tokens": reply.prompt_tokens + choice.sampled_tokens,
    }
    result = {"output": output, "usage": usage, "completed_at": int(time.time())}
    return _empty_response(header, sent, "completed") | result


def recorded_response(header: ReplyHeader, reply: Reply, instructions: str | None, tools: Sequence[Tool]) -> Json:
    """Build the response for a reply from its record, which keeps the tools as the model saw them and no end time."""
    functions = [
        {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in tools
    ]
    response = _whole_response(header, Body(instructions=instructions, tools=functions), reply, {})
    if response["completed_at"]:
        response["completed_at"] = header.created_at
    return response


def _text_item(header: ReplyHeader, kind: str, text: str | None) -> Json:
    """Build a reasoning or message item. With None for its text, it is the empty item that a stream announces."""
    item = {"id": _text_item_id(header, kind), "content": [] if text is None else [_text_part(kind, text)]}
    if kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant", "status": "in_progress" if text is None else "completed"}


def _text_item_id(header: ReplyHeader, kind: str) -> str:
    """Get the id of a reply's reasoning or message item, by which a later request can refer to it."""
    prefix = "rs" if kind == "reasoning" else "msg"
    return f"{prefix}_{header.id}"


def _text_part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _with_required_fields(tool: Json) -> Json:
    if tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "description": None, "parameters": None, "strict": False} | tool


def _format(sent: Format | None) -> Json:
    if sent is None or sent.type != "json_schema":
        return {"type": sent.type if sent else "text"}
    return {
        "type": sent.type,
        "name": sent.name or "response",
        "description": sent.description,
        "schema": sent.schema or {},
        "strict": bool(sent.strict),
    }
