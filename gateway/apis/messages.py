"""Translates Anthropic's Messages API.

Honoured: `messages` with text documents and search results, `system`, `thread`, `tools`, `tool_addition`,
`tool_removal`, `tool_choice`, `output_config.format`, `compaction`, `stream`, `stop_sequences`, and `max_tokens`, which
samples nothing at 0. Passed over: any other, such as `thinking`, `metadata`, `context_management`,
`output_config.effort`, `cache_control` and `is_error`. In the usage, `input_tokens` leaves out the cached ones.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gateway import limits
from gateway.apis import wire
from gateway.apis.reader import BodyReader, DecodedBody
from gateway.apis.vendor_tools import anthropic_tool
from gateway.apis.wire import Json
from gateway.errors import GatewayError, InvalidRequest
from gateway.request import Choice, Reply, ReplyHeader, Request, ToolChoice, handover, summary_in
from gateway.templates.images.sent import Attachment, ImageJson, attachment, message_of
from gateway.templates.parsers.base import Delta
from recorder.messages import Call, Message, Tool, ToolForm
from recorder.terms import FinishReason

_COMPACTED = {"stop_reason": "compaction", "stop_sequence": None}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ID_PREFIX = "msg_"
_BILLING_LINE = "x-anthropic-billing-header:"  # Claude Code sends it as a system block. It isn't meant for a model.
_FUNCTION_TYPES = (None, "custom")  # A tool of any other type is one of Anthropic's own, and comes with no schema.
_HOSTED_ENDINGS = ("_use", "_result", "_error", "_listing", "_state")  # Of the types of hosted tools' blocks.
_NOT_FOR_THE_MODEL = ("redacted_thinking", "fallback", "compaction", "tool_addition", "tool_removal")
_TOOL_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _Source(Struct):
    type: str = ""
    data: msgspec.Raw = msgspec.Raw(b'""')
    content: "str | list[_Block] | None" = None


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    defer_loading: bool | None = None
    display_width_px: int = 0
    display_height_px: int = 0


class _ToolChange(Struct):
    type: str = "tool_reference"
    name: str = ""
    definition: _Tool | None = None


class _Block(Struct, omit_defaults=True):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: msgspec.Raw = msgspec.Raw(b"{}")
    tool_use_id: str = ""
    tool_name: str = ""
    tool: _ToolChange | None = None
    content: "str | list[_Block] | _Block | None" = None
    source: str | _Source | None = None
    title: str | None = None
    context: str | None = None
    tool_changes: "list[_Block] | None" = None
    # The other fields that hold words, in the blocks of hosted tools.
    url: Any = None
    stdout: Any = None
    stderr: Any = None
    return_code: Any = None
    error_code: Any = None
    error_message: Any = None
    lines: Any = None
    tabs: Any = None
    tools: Any = None
    tool_references: Any = None


class _Message(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None


class _Format(Struct):
    schema: Json


class _OutputConfig(Struct):
    format: _Format | None = None


class _Thread(Struct):
    previous_message_id: str | None = None


class _Compaction(Struct):
    instructions: str | None = None


class _Body(Struct):
    messages: list[_Message]
    model: str | None = None
    system: str | list[_Block] | None = None
    thread: _Thread | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    stream: bool | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    compaction: _Compaction | None = None
    stop_sequences: wire.StopStrings | None = None
    temperature: wire.Probability | None = None
    top_p: wire.Probability | None = None
    top_k: Annotated[int, Meta(ge=0)] | None = None


class _Offer(Struct):
    """A request's tools, sorted by how the model gets to know them. It isn't offered the `hosted` ones."""

    shown: list[Tool] = []
    deferred: list[Tool] = []
    forms: dict[str, ToolForm] = {}
    hosted: list[str] = []


class _DeferredTools:
    """Shows the model a deferred tool where the messages refer to it."""

    def __init__(self, sent: _Body) -> None:
        self._tools = {tool.name: tool for tool in sent.tools or () if tool.defer_loading}
        self._texts: dict[str, str] = {}
        self._characters = 0

    def found(self, name: str) -> str:
        if name not in self._texts:
            tool = _function(self._tools[name]) if name in self._tools else None
            self._texts[name] = wire.found_tool(tool) if tool else f"Found the tool {name}."
        self._characters += len(self._texts[name])
        limits.check_count(self._characters, limits.BODY_BYTES, "characters of tools that are referred to")
        return self._texts[name]


def _translate(decoded: DecodedBody[_Body]) -> Request:
    sent = decoded.sent
    added, removed = _changed_tools(sent)
    offer = _offer(sent.tools or [], added)
    previous = sent.thread.previous_message_id if sent.thread else None
    choice = sent.tool_choice or _ToolChoice()
    output_format = sent.output_format or (sent.output_config and sent.output_config.format)
    request = Request(
        model=sent.model,
        id_prefix=_ID_PREFIX,
        messages=decoded.messages,
        instructions=_system(sent),
        continues=previous.removeprefix(_ID_PREFIX) if previous else None,
        tools=tuple(offer.shown),
        deferred_tools=tuple(offer.deferred),
        tool_forms=offer.forms,
        sampling=wire.sampling(
            max_tokens=sent.max_tokens or None,
            stop=sent.stop_sequences,
            temperature=sent.temperature,
            top_p=sent.top_p,
            top_k=sent.top_k,
        ),
        tool_choice=_TOOL_CHOICES[choice.type],
        chosen_tools=(choice.name,) if choice.type == "tool" and choice.name else None,
        schema=output_format.schema if output_format else None,
        prefilled=bool(decoded.messages) and decoded.messages[-1].role == "assistant" and not sent.compaction,
        stream=bool(sent.stream),
        is_prewarm=sent.max_tokens == 0,
        fields_passed_over=decoded.unused,
        tools_passed_over=tuple(offer.hosted),
    )
    return request.without_tools(removed)


def _changed_tools(sent: _Body) -> tuple[list[_Tool], set[str]]:
    """The tools that the messages define, and the names of those that they leave withdrawn."""
    added = {}
    removed = set()
    blocks = (block for item in sent.messages if isinstance(item.content, list) for block in item.content)
    changes = (change for block in blocks for change in block.tool_changes or (block,) if change.tool)
    for change in changes:
        match change:
            case _Block(type="tool_addition", tool=_ToolChange(definition=_Tool() as tool)):
                added[tool.name] = tool
                removed.discard(tool.name)
            case _Block(type="tool_addition", tool=_ToolChange(type="tool_reference", name=name)):
                removed.discard(name)
            case _Block(type="tool_removal", tool=_ToolChange(type="tool_reference", name=name)):
                removed.add(name)
    return list(added.values()), removed


def _offer(tools: list[_Tool], added: list[_Tool]) -> _Offer:
    # A search that only Anthropic could run would leave the model no way to find a deferred tool.
    has_hosted_search = any((tool.type or "").startswith("tool_search_tool") for tool in tools)
    offer = _Offer()
    for number, tool in enumerate(tools + added):
        function = _function(tool)
        is_added = number >= len(tools)
        if function is None:
            offer.hosted.append(tool.name or str(tool.type))
        elif is_added or (tool.defer_loading and not has_hosted_search):
            offer.deferred.append(function)
        else:
            offer.shown.append(function)
        if function and tool.type not in _FUNCTION_TYPES:
            offer.forms[tool.name] = ToolForm(str(tool.type))
    return offer


def _function(tool: _Tool) -> Tool | None:
    """The tool as the model sees it, or None if the model can't be offered it."""
    if tool.type not in _FUNCTION_TYPES:
        screen = (tool.display_width_px, tool.display_height_px)
        return anthropic_tool(str(tool.type), tool.name, *screen) if tool.name else None
    if not tool.name:
        raise InvalidRequest("A tool needs a `name`.")
    if tool.input_examples:
        examples = f"Examples of its arguments: {wire.json_text(tool.input_examples)}"
        return Tool(tool.name, wire.join_parts([tool.description or "", examples]), tool.input_schema)
    return Tool(tool.name, tool.description, tool.input_schema)


def _system(sent: _Body) -> str:
    if not isinstance(sent.system, list):
        return sent.system or ""
    blocks = [block for block in sent.system if not block.text.startswith(_BILLING_LINE)]
    return wire.only_text(_parts(blocks, _DeferredTools(sent)))


def _to_messages(items: list[_Message], earlier: Sequence[Message], sent: _Body) -> tuple[Message, ...]:
    tools = _DeferredTools(sent)
    messages = list(earlier)
    for item in items:
        if item.content is None:
            if item.role != "system":  # A system message may only change the effort.
                raise InvalidRequest(f"A message of the {item.role}'s needs its `content`.")
            continue
        blocks = [_Block("text", item.content)] if isinstance(item.content, str) else item.content
        if summaries := [at for at, block in enumerate(blocks) if block.type == "compaction" and block.content]:
            messages = _after_compaction(blocks[summaries[-1]], tools)
            blocks = blocks[summaries[-1] + 1 :]
            if not blocks:
                continue
        if item.role == "assistant":
            messages.append(_reply(blocks, tools))
        else:
            messages += _results_and_text(item.role, blocks, tools)
    return tuple(messages)


def _after_compaction(block: _Block, tools: _DeferredTools) -> list[Message]:
    """The messages that replace all before a compaction's block: its summary, and the changes to the tools."""
    messages = [handover(wire.only_text(_parts(block.content, tools)))]
    if block.tool_changes:
        messages.append(message_of("system", _parts(block.tool_changes, tools)))
    return messages


def _reply(blocks: list[_Block], tools: _DeferredTools) -> Message:
    uses = [block for block in blocks if block.type == "tool_use"]
    calls = tuple(Call(use.id, use.name, wire.json_text(use.input)) for use in uses)
    others = [block for block in blocks if block.type not in ("tool_use", "thinking")]
    reasoning = wire.join_parts(block.thinking for block in blocks)
    return Message("assistant", wire.only_text(_parts(others, tools)), reasoning, calls)


def _results_and_text(
    role: Literal["system", "user"], blocks: list[_Block], tools: _DeferredTools
) -> Iterator[Message]:
    """Each tool result becomes a message of its own. Whatever else the message holds follows them."""
    results = [block for block in blocks if block.type == "tool_result"]
    others = [block for block in blocks if block.type != "tool_result"]
    if not all(result.tool_use_id for result in results):
        raise InvalidRequest("A tool_result needs the tool_use_id of the call that it answers.")
    for result in results:
        yield message_of("tool", _parts(result.content, tools), result.tool_use_id)
    if others or not results:
        yield message_of(role, _parts(others, tools))


def _parts(
    content: str | list[_Block] | _Block | None, tools: _DeferredTools, depth: int = 0
) -> Iterator[str | Attachment]:
    if depth > limits.NESTING:
        raise InvalidRequest(limits.TOO_DEEP)
    if content is None or isinstance(content, str):
        yield content or ""
        return
    for block in content if isinstance(content, list) else [content]:
        yield from _block_parts(block, tools, depth + 1)


def _block_parts(block: _Block, tools: _DeferredTools, depth: int) -> Iterator[str | Attachment]:
    match block:
        case _Block(type="text"):
            yield block.text
        case _Block(type="tool_reference"):
            yield tools.found(block.tool_name)
        case _Block(type="tool_addition", tool=_ToolChange(definition=_Tool() as definition)):
            limits.check_shape(msgspec.json.encode(definition))
            if function := _function(definition):
                yield wire.found_tool(function)
        case _Block(type="tool_addition", tool=_ToolChange(type="tool_reference", name=name)):
            yield tools.found(name)
        case _Block(type="tool_removal", tool=_ToolChange(type="tool_reference", name=name)):
            yield wire.removed_tool(name)
        case _Block(type="search_result", source=str(address)):
            yield from (block.title or "", address, *_parts(block.content, tools, depth))
        case _Block(type="document", source=_Source(type="text" | "content") as source):
            yield from (block.title or "", block.context or "", _document_text(source))
            yield from _parts(source.content, tools, depth)
        case _Block(type="image", source=_Source(type="base64", data=data)):
            yield attachment(block.type, ImageJson(data, is_base64=True))
        case _Block(type="image"):
            yield attachment(block.type, ImageJson(wire.NO_JSON))
        case _Block(type=kind) if kind.endswith(_HOSTED_ENDINGS):
            yield wire.json_text(msgspec.structs.replace(block, content=None, source=None))
            for part in _parts(block.content, tools, depth):
                yield part if isinstance(part, str) else f"[{part.kind}]"
        case _Block(type=kind) if kind not in _NOT_FOR_THE_MODEL:
            yield attachment(kind)


def _document_text(source: _Source) -> str:
    try:
        return msgspec.json.decode(wire.json_text(source.data), type=str)
    except ValueError as error:
        raise InvalidRequest(f"Invalid `data` in a document: {error}.") from None


class Messages(wire.Translation):
    """One request to `/messages`."""

    _may_compact = True

    def __init__(self, body: bytes, reader: BodyReader) -> None:
        decoded = reader.read(body, _Body, "messages", _to_messages)
        self.request = _translate(decoded)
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
        general_kind = "api_error" if error.status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(error.status, general_kind)
        return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}

    def whole(self, header: ReplyHeader, reply: Reply) -> Json:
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
    return {"id": _ID_PREFIX + header.id, "type": "message", "role": "assistant", "model": header.model}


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
    return wire.event({"type": kind, **fields})
