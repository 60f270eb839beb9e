"""Translates Anthropic's Messages API."""

import msgspec

from gateway.apis import wire
from gateway.apis.messages_input import ID_PREFIX, Body, to_messages, translate
from gateway.apis.reader import BodyReader
from gateway.apis.wire import Json
from gateway.errors import GatewayError
from gateway.request import Choice, Reply, ReplyHeader, summary_in
from gateway.templates.parsers.base import Delta
from recorder.messages import Call
from recorder.terms import FinishReason

_COMPACTED = {"stop_reason": "compaction", "stop_sequence": None}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}


class Messages:
    """The `Translation` of one request to `/messages`. The request's side is in `messages_input`."""

    _may_compact = True

    def __init__(self, body: bytes, reader: BodyReader) -> None:
        decoded = reader.read(body, Body, "messages", to_messages)
        self.request = translate(decoded)
        compaction = decoded.sent.compaction if self._may_compact else None
        self._compacts = compaction is not None
        if compaction:
            self.request = self.request.for_a_summary(compaction.instructions)
        self._signature = ""
        self._block_index = 0
        self._open_block: str | None = None
        """The type of the content block that is being streamed, if one is."""

    @staticmethod
    def error(error: GatewayError) -> Json:
        """Build the body of an error response."""
        general_kind = "api_error" if error.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(error.status, general_kind)
        return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}

    def whole(self, header: ReplyHeader, reply: Reply) -> Json:
        """Build the body of a reply that isn't streamed."""
        message = reply.choices[0].message
        if self._compacts:
            block = {"type": "compaction", "content": summary_in(message), "signature": header.id}
            return _head(header) | {"content": [block], **_COMPACTED, "usage": _usage(reply)}
        content: list[Json] = []
        if message.reasoning:
            content.append({"type": "thinking", "thinking": message.reasoning, "signature": header.id})
        if message.text:
            content.append({"type": "text", "text": message.text})
        content += [_tool_use(call, msgspec.Raw(call.arguments)) for call in message.calls]
        return _head(header) | {"content": content, **_ending(reply.choices[0]), "usage": _usage(reply)}

    def opening(self, header: ReplyHeader, prompt_tokens: int) -> bytes:
        """Begin the stream with a message that has no content yet."""
        self._signature = header.id
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = _head(header) | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", message=message)

    def keep_alive(self) -> bytes:
        """Write a `ping` event."""
        return _event("ping")

    def delta(self, delta: Delta) -> bytes:
        """Add to the open thinking or text block, after starting one if the kind has changed."""
        if self._compacts:
            return b""
        if delta.kind == "text":
            empty_block = {"type": "text", "text": ""}
            addition = {"type": "text_delta", "text": delta.text}
        else:
            empty_block = {"type": "thinking", "thinking": "", "signature": ""}
            addition = {"type": "thinking_delta", "thinking": delta.text}
        start = b"" if self._open_block == empty_block["type"] else self._start_block(empty_block)
        return start + self._add_to_block(addition)

    def closing(self, reply: Reply) -> bytes:
        """Write a block for each call, and then the stop reason and the usage."""
        choice = reply.choices[0]
        events = []
        for call in choice.message.calls:
            events.append(self._start_block(_tool_use(call, {})))
            events.append(self._add_to_block({"type": "input_json_delta", "partial_json": call.arguments}))
        if self._compacts:
            events.append(self._start_block({"type": "compaction", "content": None, "signature": self._signature}))
            events.append(self._add_to_block({"type": "compaction_delta", "content": summary_in(choice.message)}))
        ending = _event("message_delta", delta=_COMPACTED if self._compacts else _ending(choice), usage=_usage(reply))
        return b"".join([*events, self._stop_block(), ending, _event("message_stop")])

    def failure(self, error: GatewayError) -> bytes:
        """End the stream with an error event."""
        return wire.event(self.error(error), named=True)

    def _start_block(self, block: Json) -> bytes:
        stop = self._stop_block()
        self._open_block = block["type"]
        return stop + _event("content_block_start", index=self._block_index, content_block=block)

    def _add_to_block(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._block_index, delta=delta)

    def _stop_block(self) -> bytes:
        if not self._open_block:
            return b""
        events = b""
        if self._open_block == "thinking":
            events += self._add_to_block({"type": "signature_delta", "signature": self._signature})
        events += _event("content_block_stop", index=self._block_index)
        self._block_index += 1
        self._open_block = None
        return events


class CountedMessages(Messages):
    """A request to `/messages/count_tokens`, which counts the conversation as it was sent."""

    _may_compact = False


def _head(header: ReplyHeader) -> Json:
    return {"id": ID_PREFIX + header.id, "type": "message", "role": "assistant", "model": header.model}


def _tool_use(call: Call, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(choice: Choice) -> Json:
    if choice.finish_reason is not FinishReason.STOP:
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if choice.message.calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if choice.stop_string else "end_turn", "stop_sequence": choice.stop_string}


def _usage(reply: Reply) -> Json:
    """In this API `input_tokens` leaves out the cached ones, and clients add the two."""
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "output_tokens": reply.choices[0].sampled_tokens,
    }


def _event(kind: str, **fields: object) -> bytes:
    return wire.event({"type": kind, **fields}, named=True)
