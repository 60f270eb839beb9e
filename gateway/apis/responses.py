"""Translates OpenAI's Responses API, and writes the events that stream a response."""

import itertools
from functools import partial

import msgspec

from gateway.apis import wire
from gateway.apis.reader import BodyReader
from gateway.apis.responses_input import Body, translate
from gateway.apis.responses_items import COMPACTION_TRIGGER, to_messages
from gateway.apis.responses_output import (
    compacted_response,
    empty_response,
    text_item,
    text_item_id,
    text_part,
    whole_response,
)
from gateway.apis.wire import Json
from gateway.errors import GatewayError
from gateway.options import PLAIN
from gateway.request import Reply, ReplyHeader
from gateway.templates.parsers.base import Delta


class Responses:
    """The `Translation` of one request to `/responses`. Its sides are in `responses_input` and `responses_output`."""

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

    @staticmethod
    def error(error: GatewayError) -> Json:
        """Build the body of an error response."""
        return wire.openai_error(error)

    def whole(self, header: ReplyHeader, reply: Reply) -> Json:
        """Build the body of a reply that isn't streamed."""
        if self._compacts:
            return compacted_response(header, self._sent, reply)
        return whole_response(header, self._sent, reply, self.request.tool_forms)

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
        if self._compacts:
            return events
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
        return empty_response(self._header, self._sent, status)

    def _begin_text(self, kind: str) -> bytes:
        self._open_kind = kind
        self._pieces = []
        added = self._item_event("added", text_item(self._header, kind, None))
        return added + self._event("content_part.added", **self._place(kind), part=text_part(kind, ""))

    def _end_text(self) -> bytes:
        kind = self._open_kind
        if not kind:
            return b""
        self._open_kind = None
        text = "".join(self._pieces)
        return (
            self._text_event(kind, "done", text=text)
            + self._event("content_part.done", **self._place(kind), part=text_part(kind, text))
            + self._item_event("done", text_item(self._header, kind, text))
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
        return {"item_id": text_item_id(self._header, kind), "output_index": self._finished_items, "content_index": 0}

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return wire.event({"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}, named=True)


class Compact(Responses):
    """The `Translation` of one request to `/responses/compact`, whose output is the next request's whole input."""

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
