"""Anthropic's Messages."""

from collections.abc import Iterator
from itertools import chain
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
    def __init__(self, body: bytes, reader: BodyReader) -> None:
        read = reader.read(
            body, _Body, "messages", lambda items, earlier: tuple(chain(earlier, *map(_messages, items)))
        )
        sent = read.sent
        tools = [tool for tool in sent.tools or () if tool.type in (None, "custom")]
        choice = sent.tool_choice or _ToolChoice()
        output_format = sent.output_format or (sent.output_config and sent.output_config.format)
        self.request = Request(
            messages=read.messages,
            instructions=_system(sent.system),
            tools=tuple(Tool(tool.name, tool.description, tool.input_schema) for tool in tools),
            sampling=wire.given(
                max_tokens=sent.max_tokens,
                stop=wire.stop_strings(sent.stop_sequences),
                temperature=sent.temperature,
                top_p=sent.top_p,
                top_k=-1 if sent.top_k == 0 else sent.top_k,
            ),
            tool_choice="auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            forced_tool=choice.name if choice.type == "tool" else None,
            schema=output_format.schema if output_format else None,
            prefilled=bool(sent.messages) and sent.messages[-1].role == "assistant",
            stream=bool(sent.stream),
            fields_passed_over=read.unused,
            tools_passed_over=tuple(tool.name for tool in sent.tools or () if tool.type not in (None, "custom")),
        )
        self._signature = ""
        self._blocks = 0
        self._open_block: str | None = None

    @staticmethod
    def error(error: GatewayError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}

    def whole(self, header: ReplyHeader, reply: Reply) -> Json:
        message = reply.choices[0].message
        thinking = {"type": "thinking", "thinking": message.reasoning, "signature": header.id}
        content = [thinking] if message.reasoning else []
        content += [{"type": "text", "text": message.text}] if message.text else []
        calls = [_tool_use(call, msgspec.Raw(call.arguments)) for call in message.calls]
        return _head(header) | {"content": [*content, *calls], **_ending(reply.choices[0]), "usage": _usage(reply)}

    def opening(self, header: ReplyHeader, prompt_tokens: int) -> bytes:
        self._signature = header.id
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = _head(header) | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", message=message)

    def keep_alive(self) -> bytes:
        return _event("ping")

    def delta(self, delta: Delta) -> bytes:
        kind = "text" if delta.kind == "text" else "thinking"
        blank = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
        start = b"" if self._open_block == kind else self._start_block(blank)
        return start + self._add_to_block({"type": f"{kind}_delta", kind: delta.text})

    def closing(self, reply: Reply) -> bytes:
        choice = reply.choices[0]
        events = [
            self._start_block(_tool_use(call, {}))
            + self._add_to_block({"type": "input_json_delta", "partial_json": call.arguments})
            for call in choice.message.calls
        ]
        ending = _event("message_delta", delta=_ending(choice), usage=_usage(reply))
        return b"".join([*events, self._stop_block(), ending, _event("message_stop")])

    def failure(self, error: GatewayError) -> bytes:
        return wire.event(self.error(error), named=True)

    def _start_block(self, block: Json) -> bytes:
        stop = self._stop_block()
        self._open_block = block["type"]
        return stop + _event("content_block_start", index=self._blocks, content_block=block)

    def _add_to_block(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._blocks, delta=delta)

    def _stop_block(self) -> bytes:
        if not self._open_block:
            return b""
        signature = {"type": "signature_delta", "signature": self._signature}
        events = self._add_to_block(signature) if self._open_block == "thinking" else b""
        events += _event("content_block_stop", index=self._blocks)
        self._blocks, self._open_block = self._blocks + 1, None
        return events


def _system(sent: str | list[_Block] | None) -> str:
    return _text(
        [block for block in sent if not block.text.startswith(_BILLING_LINE)] if isinstance(sent, list) else sent
    )


def _messages(sent: _Message) -> Iterator[Message]:
    blocks = [_Block("text", sent.content)] if isinstance(sent.content, str) else sent.content
    if sent.role == "assistant":
        uses = [block for block in blocks if block.type == "tool_use"]
        said = [block for block in blocks if block.type not in ("tool_use", "thinking", "redacted_thinking")]
        calls = tuple(Call(use.id, use.name, bytes(use.input).decode()) for use in uses)
        yield Message("assistant", _text(said), "".join(block.thinking for block in blocks), calls)
        return
    results = [block for block in blocks if block.type == "tool_result"]
    if not all(result.tool_use_id for result in results):
        raise InvalidRequest("A tool_result needs the tool_use_id of the call that it answers.")
    yield from (Message("tool", _text(result.content), call_id=result.tool_use_id) for result in results)
    if len(results) < len(blocks) or not blocks:
        yield Message(sent.role, _text([block for block in blocks if block.type != "tool_result"]))


def _text(content: str | list[_Block] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for block in content:
        if block.type not in ("text", "tool_reference"):
            raise wire.unsupported_content(block.type)
    return "".join(block.text if block.type == "text" else f"Found the tool {block.tool_name}.\n" for block in content)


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
