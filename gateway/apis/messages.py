"""Translates Anthropic's Messages API."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.apis import wire
from gateway.apis.reader import BodyReader
from gateway.apis.wire import Json
from gateway.errors import GatewayError, InvalidRequest
from gateway.request import Choice, Reply, ReplyHeader, Request
from gateway.templates.parsers.base import Delta
from recorder.messages import Call, Message, Tool
from recorder.terms import FinishReason

_BILLING_LINE = "x-anthropic-billing-header:"  # Claude Code sends it as a system block. It isn't meant for a model.
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_FUNCTION_TYPES = (None, "custom")  # A tool of any other type is one of Anthropic's own, and has no schema to show.
_TOOL_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: msgspec.Raw = msgspec.Raw(b"{}")
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[_Block] | None" = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _Tool(Struct):
    name: wire.Name
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None


class _Format(Struct):
    schema: Json


class _OutputConfig(Struct):
    format: _Format | None = None


class _Body(Struct):
    messages: list[_Message]
    model: str | None = None
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    stream: bool | None = None
    max_tokens: wire.Count | None = None
    stop_sequences: wire.StopStrings | None = None
    temperature: wire.Probability | None = None
    top_p: wire.Probability | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None


class Messages:
    """The `Translation` of one request to `/messages`."""

    def __init__(self, body: bytes, reader: BodyReader) -> None:
        decoded = reader.read(body, _Body, "messages", _to_messages)
        sent = decoded.sent
        tools = [tool for tool in sent.tools or () if tool.type in _FUNCTION_TYPES]
        choice = sent.tool_choice or _ToolChoice()
        output_format = sent.output_format or (sent.output_config and sent.output_config.format)
        self.request = Request(
            messages=decoded.messages,
            instructions=_system(sent.system),
            tools=tuple(Tool(tool.name, tool.description, tool.input_schema) for tool in tools),
            sampling=wire.without_none(
                max_tokens=sent.max_tokens,
                stop=wire.stop_strings(sent.stop_sequences),
                temperature=sent.temperature,
                top_p=sent.top_p,
                top_k=-1 if sent.top_k == 0 else sent.top_k,
            ),
            tool_choice=_TOOL_CHOICES[choice.type],
            forced_tool=choice.name if choice.type == "tool" else None,
            schema=output_format.schema if output_format else None,
            prefilled=bool(sent.messages) and sent.messages[-1].role == "assistant",
            stream=bool(sent.stream),
            fields_passed_over=decoded.unused,
            tools_passed_over=tuple(tool.name for tool in sent.tools or () if tool.type not in _FUNCTION_TYPES),
        )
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
        ending = _event("message_delta", delta=_ending(choice), usage=_usage(reply))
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


def _system(sent: str | list[_Block] | None) -> str:
    if isinstance(sent, list):
        sent = [block for block in sent if not block.text.startswith(_BILLING_LINE)]
    return _text(sent)


def _to_messages(items: list[_Message], earlier: Sequence[Message]) -> tuple[Message, ...]:
    messages = list(earlier)
    for item in items:
        blocks = [_Block("text", item.content)] if isinstance(item.content, str) else item.content
        if item.role == "assistant":
            messages.append(_reply(blocks))
        else:
            messages += _results_and_text(item.role, blocks)
    return tuple(messages)


def _reply(blocks: list[_Block]) -> Message:
    uses = [block for block in blocks if block.type == "tool_use"]
    calls = tuple(Call(use.id, use.name, bytes(use.input).decode()) for use in uses)
    text = _text([block for block in blocks if block.type not in ("tool_use", "thinking", "redacted_thinking")])
    reasoning = "".join(block.thinking for block in blocks)
    return Message("assistant", text, reasoning, calls)


def _results_and_text(role: Literal["system", "user"], blocks: list[_Block]) -> Iterator[Message]:
    """Each tool result becomes a message of its own. Whatever else the message holds follows them."""
    results = [block for block in blocks if block.type == "tool_result"]
    others = [block for block in blocks if block.type != "tool_result"]
    if not all(result.tool_use_id for result in results):
        raise InvalidRequest("A tool_result needs the tool_use_id of the call that it answers.")
    for result in results:
        yield Message("tool", _text(result.content), call_id=result.tool_use_id)
    if others or not results:
        yield Message(role, _text(others))


def _text(content: str | list[_Block] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "".join(map(_block_text, content))


def _block_text(block: _Block) -> str:
    if block.type == "text":
        return block.text
    if block.type == "tool_reference":
        return f"Found the tool {block.tool_name}.\n"
    raise wire.unsupported_content(block.type)


def _head(header: ReplyHeader) -> Json:
    return {"id": f"msg_{header.id}", "type": "message", "role": "assistant", "model": header.model}


def _tool_use(call: Call, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(choice: Choice) -> Json:
    if choice.finish_reason is not FinishReason.STOP:
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if choice.message.calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if choice.stop_string else "end_turn", "stop_sequence": choice.stop_string}


def _usage(reply: Reply) -> Json:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.choices[0].sampled_tokens}


def _event(kind: str, **fields: object) -> bytes:
    return wire.event({"type": kind, **fields}, named=True)
