"""Translates a request to OpenAI's Responses API: its items into messages, and its tools into plain functions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway import limits
from gateway.apis import wire
from gateway.apis.reader import DecodedBody
from gateway.apis.wire import Json
from gateway.errors import InvalidRequest
from gateway.request import Request
from recorder.messages import Call, Message, Tool

ID_PREFIX = "resp_"
CUSTOM_INPUT = "input"  # A custom tool takes free text. The model sees a function with this one argument.


class _Grammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: _Grammar | None = None
    tools: "list[_Tool]" = []


class _Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[wire.Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | list[wire.Part] | None = None
    tools: tuple[_Tool, ...] = ()


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None


class _Text(Struct):
    format: _Format | None = None


class _ToolChoice(Struct):
    type: Literal["function", "custom"]
    name: wire.Name


class Body(Struct):
    """The fields of a request that the gateway uses, or has to refuse."""

    input: str | list[_Item] = []
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    text: _Text | None = None
    stream: bool | None = None
    max_output_tokens: wire.Count | None = None
    temperature: wire.Temperature | None = None
    top_p: wire.Probability | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None


@dataclass(frozen=True, slots=True)
class Offered:
    """A tool as the model sees it, and as the harness knows it."""

    tool: Tool
    """The function that the model sees. Its name includes the namespace."""
    name: str
    """The harness's name for it, within the namespace."""
    namespace: str | None
    is_custom: bool


def translate(decoded: DecodedBody[Body]) -> tuple[Request, dict[str, Offered]]:
    """Make the neutral request. Also return its tools by the names that the model sees, to translate calls back."""
    sent = decoded.sent
    for name in ("background", "conversation", "prompt"):
        if getattr(sent, name):
            raise InvalidRequest(f"`{name}` isn't supported. Send the history, or a previous_response_id.")
    hosted: list[str] = []
    offered = {each.tool.name: each for each in _offer(_listed_tools(sent), None, hosted)}
    tool_choice = sent.tool_choice or "auto"
    forced_tool = None
    if isinstance(tool_choice, _ToolChoice):
        forced_tool = tool_choice.name
        tool_choice = "required"
    request = Request(
        messages=decoded.messages,
        instructions=sent.instructions,
        continues=sent.previous_response_id.removeprefix(ID_PREFIX) if sent.previous_response_id else None,
        tools=tuple(each.tool for each in offered.values()),
        sampling=wire.without_none(max_tokens=sent.max_output_tokens, temperature=sent.temperature, top_p=sent.top_p),
        tool_choice=tool_choice,
        forced_tool=forced_tool,
        schema=_schema(sent.text),
        stream=bool(sent.stream),
        fields_passed_over=decoded.unused,
        tools_passed_over=tuple(hosted),
    )
    return request, offered


def _listed_tools(sent: Body) -> list[_Tool]:
    """The request's `tools`, and then those that items of its input add."""
    additional: list[_Tool] = []
    if isinstance(sent.input, list):
        for item in sent.input:
            additional += item.tools
    if additional:
        limits.check_shape(msgspec.json.encode(additional))
    try:
        return msgspec.convert(sent.tools or [], list[_Tool]) + additional
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Invalid tools: {error}.") from None


def _schema(text: _Text | None) -> Json | None:
    if text is None or text.format is None or text.format.type == "text":
        return None
    return text.format.schema or wire.ANY_OBJECT


def _offer(tools: Iterable[_Tool], namespace: str | None, hosted: list[str]) -> Iterator[Offered]:
    """Flatten tools into functions. The types of those that only OpenAI could run are added to `hosted` instead."""
    for tool in tools:
        if tool.type not in ("function", "custom", "namespace"):
            hosted.append(tool.type)
        elif not tool.name:
            raise InvalidRequest(f"A {tool.type} tool needs a `name` beside its `type`.")
        elif tool.type == "namespace":
            yield from _offer(tool.tools, tool.name, hosted)
        else:
            parameters = _custom_parameters(tool.format) if tool.type == "custom" else tool.parameters
            function = Tool(_full_name(namespace, tool.name), tool.description, parameters)
            yield Offered(function, tool.name, namespace, tool.type == "custom")


def _custom_parameters(grammar: _Grammar | None) -> Json:
    description = "The tool's whole input."
    if grammar and grammar.syntax:
        description += f" It must follow this {grammar.syntax} grammar:\n{grammar.definition}"
    argument = {"type": "string", "description": description}
    return {"type": "object", "properties": {CUSTOM_INPUT: argument}, "required": [CUSTOM_INPUT]}


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def to_messages(items: str | list[_Item], earlier: Sequence[Message]) -> tuple[Message, ...]:
    """Translate input items, and return them added to the `earlier` messages.

    A harness replays one reply as several items in a row: its reasoning, its text and each call. They are joined again.
    """
    if isinstance(items, str):
        items = [_Item(role="user", content=items)]
    messages = list(earlier)
    for item in items:
        if item.type == "additional_tools":
            continue
        part = _message(item)
        last = messages[-1] if messages else None
        if last and last.role == part.role == "assistant" and _can_follow(last, part):
            reasoning = part.reasoning or last.reasoning  # Of two in a row, the first is from a stream that was cut.
            messages[-1] = replace(last, reasoning=reasoning, text=last.text + part.text, calls=last.calls + part.calls)
        else:
            messages.append(part)
    return tuple(messages)


def _can_follow(reply: Message, part: Message) -> bool:
    """Whether `part` belongs to `reply`. Reasoning after text or calls begins a new reply, as does a second text."""
    if part.reasoning and (reply.text or reply.calls):
        return False
    return not (part.text and reply.text)


def _message(item: _Item) -> Message:
    match item:
        case _Item(type="message", role="user" | "assistant" as role):
            return Message(role, wire.text_of(item.content))
        case _Item(type="message", role="system" | "developer"):
            return Message("system", wire.text_of(item.content))
        case _Item(type="reasoning"):
            return Message("assistant", reasoning=wire.text_of(item.content))
        case _Item(type="function_call" | "custom_tool_call", call_id=str(call_id), name=str(name)):
            is_custom = item.type == "custom_tool_call"
            arguments = msgspec.json.encode({CUSTOM_INPUT: item.input}).decode() if is_custom else item.arguments
            return Message("assistant", calls=(Call(call_id, _full_name(item.namespace, name), arguments),))
        case _Item(type="function_call_output" | "custom_tool_call_output", call_id=str(call_id)):
            return Message("tool", wire.text_of(item.output), call_id=call_id)
    raise InvalidRequest(
        f"An input item of type {item.type!r} isn't supported, or lacks its role, name or call_id. "
        "Send whole messages, reasoning, calls and their outputs."
    )
