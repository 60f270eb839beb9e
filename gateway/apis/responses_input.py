"""Translates a request to OpenAI's Responses API, and its input items into messages."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway import limits
from gateway.apis import wire
from gateway.apis.reader import DecodedBody
from gateway.apis.responses_tools import SentTool, ShellResult, ToolName, ToolOffer, ToolUpdate, call_id_of, full_name
from gateway.apis.vendor_tools import custom_arguments
from gateway.apis.wire import Json
from gateway.errors import InvalidRequest
from gateway.request import Request, ToolChoice, handover
from recorder.messages import Call, Message
from recorder.tree import Tree

ID_PREFIX = "resp_"

_WITHOUT_EFFECT = ("metadata", "prompt_cache_key", "prompt_cache_options", "safety_identifier", "store")

_CONFIGURATION_UPDATE = "configuration_update"
COMPACTION_TRIGGER = "compaction_trigger"
SUMMARY_PREFIX = "summary:"
"""What the `encrypted_content` of the gateway's own compaction items begins with. The summary follows as it is."""

_NOT_FOR_THE_MODEL = ("additional_tools", "reasoning_deadline", COMPACTION_TRIGGER)
_PLAIN_OUTPUTS = [f"{kind}_call_output" for kind in ("function", "custom_tool", "local_shell", "shell", "computer")]
_HOSTED = (
    "web_search",
    "file_search",
    "tool_search",
    "code_interpreter",
    "image_",
    "mcp_",
    "clock",
    "program",
    "video",
)
_UNREADABLE_SUMMARY = "[The earlier conversation was compacted by another provider, and can't be shown.]"
_NO_OBJECT = msgspec.Raw(b"{}")


class _Item(Struct, omit_defaults=True):
    """An item of any type, as the harness sent it."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[wire.Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    status: str | None = None
    arguments: Any = ""
    input: str = ""
    action: msgspec.Raw = _NO_OBJECT
    actions: list[msgspec.Raw] | None = None
    operation: msgspec.Raw = _NO_OBJECT
    output: "str | list[_OutputPart] | _OutputPart | None" = None
    tools: tuple[SentTool, ...] | ToolUpdate = ()
    current_time: str = ""
    text: Any = None
    encrypted_content: str | None = None
    # The other fields that hold words, in the items of hosted tools.
    queries: Any = None
    results: Any = None
    code: Any = None
    outputs: Any = None
    result: Any = None
    revised_prompt: Any = None
    approve: Any = None
    reason: Any = None
    error: Any = None


class _OutputPart(wire.Part):
    """A part of a tool's output. Those of a `shell` call have no type, and hold one command's result each."""

    stdout: str = ""
    stderr: str = ""
    outcome: Json | None = None


class Format(Struct):
    """What the reply's text has to be."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(Struct):
    format: Format | None = None


class _ToolChoice(ToolName):
    mode: Literal["auto", "required", "none"] = "auto"
    tools: list[ToolName] = []


class _CacheOptions(Struct):
    prewarm: bool | None = None


class Body(Struct):
    """The fields of a request that the gateway uses, repeats in its response, or has to refuse."""

    input: str | list[_Item] | None = None
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    text: _Text | None = None
    stream: bool | None = None
    max_output_tokens: wire.Count | None = None
    temperature: wire.Temperature | None = None
    top_p: wire.Probability | None = None
    prompt_cache_options: _CacheOptions | None = None
    conversation: Any = None
    prompt: Any = None
    metadata: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    store: Any = None


def _offer_of(tools: list[Json] | None, items: Sequence[_Item] = ()) -> ToolOffer:
    """A request's `tools`, and then those that `items` of its input add, find or withdraw."""
    listed = wire.converted(tools or [], list[SentTool], "tools")
    for item in items:
        if item.type == "additional_tools" and isinstance(item.tools, tuple):
            limits.check_shape(msgspec.json.encode(item.tools))
            listed += item.tools
    # A search that only OpenAI could run would leave the model no way to find a deferred tool.
    has_hosted_search = any(tool.type == "tool_search" and tool.is_hosted for tool in listed)
    offer = ToolOffer()
    offer.add(listed, defers=False if has_hosted_search else None)
    for item in items:
        if isinstance(item.tools, ToolUpdate):
            offer.update(item.tools)
        elif item.type == "tool_search_output":
            offer.add(item.tools, defers=True)
    return offer


def to_messages(
    items: str | list[_Item] | None, earlier: Sequence[Message], sent: Body, tree: Tree
) -> tuple[Message, ...]:
    """Translate input items, and return them added to the `earlier` messages.

    A harness replays one reply as several items in a row: its reasoning, its text and each call. They are joined again.
    An item may also be a reference to one that a turn in `tree` gave.
    """
    if isinstance(items, str):
        items = [_Item(role="user", content=items)]
    messages = list(earlier)
    references = _References(tree)
    updates = _Updates(sent.tools)
    referred_to = set()
    further_calls: dict[int, list[Call]] = {}  # By message. Adding each to its tuple would take quadratic time.
    for item in items or ():
        if item.type in _NOT_FOR_THE_MODEL or (item.type == _CONFIGURATION_UPDATE and not item.tools):
            continue
        if isinstance(item.tools, ToolUpdate):
            part = updates.message(item.tools)
        elif item.id and not item.role and item.type in ("item_reference", None):
            if item.id in referred_to:  # A few bytes could otherwise stand for a long reply any number of times.
                continue
            referred_to.add(item.id)
            part = references.part(item.id)
        else:
            part = _message(item)
        last = messages[-1] if messages else None
        if last and last.role == part.role == "assistant" and _can_follow(last, part):
            reasoning = part.reasoning or last.reasoning  # Of two in a row, the first is from a stream that was cut.
            messages[-1] = replace(
                last, reasoning=reasoning, text=last.text + part.text, calls=last.calls or part.calls
            )
            if last.calls:
                further_calls.setdefault(len(messages) - 1, []).extend(part.calls)
        else:
            messages.append(part)
    for index, calls in further_calls.items():
        messages[index] = replace(messages[index], calls=(*messages[index].calls, *calls))
    return tuple(messages)


class _References:
    """Resolves one request's `item_reference`s. It reads turns from the newest, and only as far back as it must."""

    def __init__(self, tree: Tree) -> None:
        self._unread = reversed(tree)
        self._replies: dict[str, Message] = {}
        self._calls: dict[str, Call] = {}

    def part(self, item_id: str) -> Message:
        """Get the reasoning, the text or the call that an item held, as a message of its own."""
        part = self._known_part(item_id)
        while part is None:
            turn = next(self._unread, None)
            if turn is None:
                raise InvalidRequest(f"The item {item_id[:100]!r} isn't one of this session's. Send it whole.")
            self._replies[turn.request.id] = turn.reply
            self._calls |= {call.id: call for call in turn.reply.calls}
            part = self._known_part(item_id)
        return part

    def _known_part(self, item_id: str) -> Message | None:
        if call := self._calls.get(call_id_of(item_id)):
            return Message("assistant", calls=(call,))
        prefix, _, reply_id = item_id.partition("_")
        reply = self._replies.get(reply_id)
        if reply and prefix == "rs":
            return Message("assistant", reasoning=reply.reasoning)
        if reply and prefix == "msg":
            return Message("assistant", reply.text)
        return None


class _Updates:
    """Tells the model of changes to its tools, with the definition of each that it may not have seen."""

    def __init__(self, tools: list[Json] | None) -> None:
        self._tools = tools
        self._characters = 0

    @cached_property
    def _offer(self) -> ToolOffer:
        return _offer_of(self._tools)

    def message(self, update: ToolUpdate) -> Message:
        limits.check_shape(msgspec.json.encode(update))
        texts = [wire.removed_tool(name.shown_name) for name in update.remove]
        if update.replace is not None:
            texts.append("The earlier tools can no longer be called, except for any that follow.")
        # Each update starts from the request's own tools, so that its text is the same wherever decoding resumes.
        offer = ToolOffer(self._offer.shown, dict(self._offer.deferred), dict(self._offer.forms))
        texts += map(wire.found_tool, offer.update(update))
        texts += (f"Found the tool {name}." for name in update.unknown_to(offer))
        self._characters += sum(map(len, texts))
        limits.check_count(self._characters, limits.BODY_BYTES, "characters of tools that are referred to")
        return Message("system", wire.join_parts(texts))


def _can_follow(reply: Message, part: Message) -> bool:
    """Whether `part` belongs to `reply`. Reasoning after text or calls begins a new reply, as does a second text."""
    if part.reasoning and (reply.text or reply.calls):
        return False
    return not (part.text and reply.text)


def _message(item: _Item) -> Message:
    match item:
        case _Item(type="message" | None, role="user"):
            return wire.message("user", item.content)
        case _Item(type="message" | None, role="assistant"):
            return Message("assistant", wire.text_of(item.content))
        case _Item(type="message" | None, role="system" | "developer"):
            return wire.message("system", item.content)
        case _Item(type="reasoning"):
            return Message("assistant", reasoning=wire.text_of(item.content))
        case _Item(type="current_time_reminder"):
            return Message("system", f"The time is {item.current_time}.")
        case _Item(type="compaction", encrypted_content=str(content)):
            is_ours = content.startswith(SUMMARY_PREFIX)
            return handover(content.removeprefix(SUMMARY_PREFIX)) if is_ours else Message("user", _UNREADABLE_SUMMARY)
    if call := _call(item):
        return Message("assistant", calls=(call,))
    call_id = item.call_id or call_id_of(item.id or "") or item.name or "a call"
    output = _output(item)
    if output is not None:
        return wire.message("tool", output, call_id)
    if item.type and item.type.startswith(_HOSTED):
        picture = item.type == "image_generation_call"
        return Message("tool", wire.json_text(replace(item, result=None) if picture else item), call_id=call_id)
    raise InvalidRequest(
        f"An input item of type {item.type or 'message'!r} isn't supported, or lacks its role, name or call_id. "
        "Send messages, reasoning, and the calls and outputs of tools that the harness runs."
    )


def _call(item: _Item) -> Call | None:
    match item:
        case _Item(type="function_call", call_id=str(call_id), name=str(name)):
            return Call(call_id, full_name(item.namespace, name), wire.arguments_text(item.arguments))
        case _Item(type="custom_tool_call", call_id=str(call_id), name=str(name)):
            return Call(call_id, full_name(item.namespace, name), custom_arguments(item.input))
        case _Item(type="shell_call" | "local_shell_call" as kind, call_id=str(call_id)):
            return Call(call_id, kind.removesuffix("_call"), wire.json_text(item.action))
        case _Item(type="apply_patch_call", call_id=str(call_id)):
            return Call(call_id, "apply_patch", wire.json_text(item.operation))
        case _Item(type="computer_call", call_id=str(call_id)):
            actions = item.actions or [item.action]  # Our own calls have one. Another model's may have several.
            return Call(call_id, "computer", wire.json_text(actions[0] if len(actions) == 1 else {"actions": actions}))
        case _Item(type="tool_search_call", call_id=str(call_id)):
            return Call(call_id, "tool_search", wire.arguments_text(item.arguments))
    return None


def _output(item: _Item) -> str | list[_OutputPart] | None:
    """The content of a tool's result, or None if the item is no result."""
    output = [item.output] if isinstance(item.output, _OutputPart) else item.output
    match item.type:
        case "shell_call_output" if isinstance(output, list):
            results = wire.converted(output, list[ShellResult], item.type)
            return wire.join_parts(result.as_text() for result in results)
        case kind if kind in _PLAIN_OUTPUTS:
            return output or ""
        case "apply_patch_call_output":
            verdict = "The patch failed." if item.status == "failed" else "The patch was applied."
            if isinstance(output, list):
                return [_OutputPart(text=verdict), *output]
            return wire.join_parts([verdict, output or ""])
        case "tool_search_output" if isinstance(item.tools, tuple):
            limits.check_shape(msgspec.json.encode(item.tools))
            found = ToolOffer()
            found.add(item.tools, defers=True)
            return wire.join_parts(map(wire.found_tool, found.deferred.values())) or "No tool was found."
    return None


def translate(decoded: DecodedBody[Body]) -> Request:
    """Make the neutral request."""
    sent = decoded.sent
    for name in ("conversation", "prompt"):
        if getattr(sent, name):
            raise InvalidRequest(f"`{name}` names what OpenAI stores. Send the history, or a previous_response_id.")
    items = sent.input if isinstance(sent.input, list) else []
    configuring = [item for item in items if item.tools or item.type == _CONFIGURATION_UPDATE]
    offer = _offer_of(sent.tools, configuring)
    tool_choice, chosen_tools = _tool_choice(sent)
    passed_over = [name for name in _WITHOUT_EFFECT if getattr(sent, name) is not None]
    if any(item.type == _CONFIGURATION_UPDATE and not (item.tools or item.text) for item in configuring):
        passed_over.append(_CONFIGURATION_UPDATE)
    request = Request(
        model=sent.model,
        id_prefix=ID_PREFIX,
        messages=decoded.messages,
        instructions=sent.instructions,
        continues=sent.previous_response_id.removeprefix(ID_PREFIX) if sent.previous_response_id else None,
        tools=tuple(offer.shown.values()),
        deferred_tools=tuple(offer.deferred.values()),
        tool_forms=offer.forms,
        sampling=wire.sampling(max_tokens=sent.max_output_tokens, temperature=sent.temperature, top_p=sent.top_p),
        tool_choice=tool_choice,
        chosen_tools=chosen_tools,
        schema=_schema(sent, configuring),
        stream=bool(sent.stream),
        is_prewarm=bool(sent.prompt_cache_options and sent.prompt_cache_options.prewarm),
        fields_passed_over=(*decoded.unused, *passed_over),
        tools_passed_over=tuple(offer.hosted),
    )
    return request.without_tools(offer.removed)


def _tool_choice(sent: Body) -> tuple[ToolChoice, tuple[str, ...] | None]:
    if not isinstance(sent.tool_choice, dict):
        return sent.tool_choice or "auto", None
    choice = wire.converted(sent.tool_choice, _ToolChoice, "tool_choice")
    if choice.type == "allowed_tools":
        return choice.mode, tuple(tool.shown_name for tool in choice.tools)
    return "required", (choice.shown_name,)


def _schema(sent: Body, items: list[_Item]) -> Json | None:
    """The schema that the last update among `items` asks for, or else the request."""
    text = sent.text
    if updates := [item.text for item in items if item.text]:
        text = wire.converted(updates[-1], _Text, "text in a configuration_update")
    if text is None or text.format is None or text.format.type == "text":
        return None
    return text.format.schema or wire.ANY_OBJECT
