"""Translates a reply into the output items of OpenAI's Responses API, and the events that stream them."""

import itertools

import msgspec

from gateway.apis import wire
from gateway.apis.reader import BodyReader
from gateway.apis.responses_input import CUSTOM_INPUT, ID_PREFIX, Body, to_messages, translate
from gateway.apis.wire import Json
from gateway.errors import GatewayError
from gateway.request import Reply, ReplyHeader
from gateway.templates.parsers.base import Delta
from recorder.messages import Call
from recorder.terms import FinishReason


class Responses:
    """The `Translation` of one request to `/responses`. The request's side is in `responses_input`."""

    def __init__(self, body: bytes, reader: BodyReader) -> None:
        decoded = reader.read(body, Body, "input", to_messages)
        self.request, self._offered = translate(decoded)
        self._sent = msgspec.structs.replace(decoded.sent, input=[])  # A reply repeats the rest.
        self._header = ReplyHeader("", "", 0)
        self._sequence = itertools.count()
        self._finished_items = 0
        self._open_kind: str | None = None
        """Whether the item that is being streamed is reasoning or text. `_pieces` holds what it has so far."""
        self._pieces: list[str] = []

    @staticmethod
    def error(error: GatewayError) -> Json:
        """Build the body of an error response."""
        return wire.openai_error(error)

    def whole(self, header: ReplyHeader, reply: Reply) -> Json:
        """Build the body of a reply that isn't streamed."""
        self._header = header
        choice = reply.choices[0]
        message = choice.message
        output = []
        if message.reasoning:
            output.append(self._text_item("reasoning", message.reasoning))
        if message.text or not (message.reasoning or message.calls):
            output.append(self._text_item("text", message.text))
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": choice.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + choice.sampled_tokens,
        }
        result = {"output": [*output, *map(self._call_item, message.calls)], "usage": usage}
        if choice.finish_reason is FinishReason.STOP:
            return self._response("completed") | result
        return self._response("incomplete") | result | {"incomplete_details": {"reason": "max_output_tokens"}}

    def opening(self, header: ReplyHeader, prompt_tokens: int) -> bytes:
        """Begin the stream with a response that has no output yet."""
        self._header = header
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> bytes:
        """Repeat the `in_progress` event, since Codex doesn't count an SSE comment as a sign of life."""
        return self._event("in_progress", response=self._response("in_progress"))

    def delta(self, delta: Delta) -> bytes:
        """Add to the open reasoning or text item, after beginning one if the kind has changed."""
        events = b""
        if self._open_kind != delta.kind:
            events = self._end_text() + self._begin_text(delta.kind)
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
        """End the stream with an error event."""
        details = {"code": "server_error" if error.status >= 500 else error.code, "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": details})

    def _response(self, status: str) -> Json:
        sent = self._sent
        return {
            "id": ID_PREFIX + self._header.id,
            "object": "response",
            "created_at": self._header.created_at,
            "model": self._header.model,
            "status": status,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "instructions": sent.instructions,
            "previous_response_id": sent.previous_response_id,
            "max_output_tokens": sent.max_output_tokens,
            "parallel_tool_calls": True,
            "tool_choice": sent.tool_choice or "auto",
            "tools": sent.tools or [],
        }

    def _text_item(self, kind: str, text: str | None) -> Json:
        """A reasoning or message item. With None for its text, it is the empty item that a stream announces."""
        item = {"id": self._item_id(kind), "content": [] if text is None else [_part(kind, text)]}
        if kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant", "status": "in_progress" if text is None else "completed"}

    def _item_id(self, kind: str) -> str:
        prefix = "rs" if kind == "reasoning" else "msg"
        return f"{prefix}_{self._header.id}"

    def _call_item(self, call: Call) -> Json:
        offered = self._offered.get(call.name)
        name = wire.without_none(name=offered.name, namespace=offered.namespace) if offered else {"name": call.name}
        item = {"call_id": call.id, **name, "status": "completed"}
        serial = call.id.removeprefix("call_")
        if offered and offered.is_custom:
            text = msgspec.json.decode(call.arguments).get(CUSTOM_INPUT)
            if not isinstance(text, str):  # The model didn't use the one argument. The tool gets what it did write.
                text = call.arguments
            return item | {"type": "custom_tool_call", "id": f"ctc_{serial}", "input": text}
        return item | {"type": "function_call", "id": f"fc_{serial}", "arguments": call.arguments}

    def _begin_text(self, kind: str) -> bytes:
        self._open_kind = kind
        self._pieces = []
        added = self._item_event("added", self._text_item(kind, None))
        return added + self._event("content_part.added", **self._place(kind), part=_part(kind, ""))

    def _end_text(self) -> bytes:
        kind = self._open_kind
        if not kind:
            return b""
        self._open_kind = None
        text = "".join(self._pieces)
        return (
            self._text_event(kind, "done", text=text)
            + self._event("content_part.done", **self._place(kind), part=_part(kind, text))
            + self._item_event("done", self._text_item(kind, text))
        )

    def _call_events(self, item: Json) -> bytes:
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
        return {"item_id": self._item_id(kind), "output_index": self._finished_items, "content_index": 0}

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return wire.event({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}, named=True)


def _part(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": []}
