"""Translates a request to OpenAI's Responses API, with the help of `responses_items` and `responses_tools`."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway import limits
from gateway.apis import wire
from gateway.apis.reader import DecodedBody
from gateway.apis.responses_items import CONFIGURATION_UPDATE, Item
from gateway.apis.responses_tools import SentTool, ToolOffer, full_name
from gateway.apis.wire import Json
from gateway.errors import InvalidRequest
from gateway.request import Request, ToolChoice

ID_PREFIX = "resp_"

_ONLY_REPEATED = ("metadata", "prompt_cache_key", "safety_identifier", "store")


class Format(Struct):
    """What the reply's text has to be."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _Text(Struct):
    format: Format | None = None


class _ChosenTool(Struct):
    type: str = "function"
    name: str = ""
    namespace: str | None = None

    @property
    def shown_name(self) -> str:
        return full_name(self.namespace, self.name or self.type)


class _ToolChoice(_ChosenTool):
    mode: Literal["auto", "required", "none"] = "auto"
    tools: list[_ChosenTool] = []


class Body(Struct):
    """The fields of a request that the gateway uses, repeats in its response, or has to refuse."""

    input: str | list[Item] | None = None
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
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    metadata: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    store: Any = None


def translate(decoded: DecodedBody[Body]) -> Request:
    """Make the neutral request."""
    sent = decoded.sent
    for name in ("background", "conversation", "prompt"):
        if getattr(sent, name):
            raise InvalidRequest(f"`{name}` isn't supported. Send the history, or a previous_response_id.")
    items = sent.input if isinstance(sent.input, list) else []
    configuring = [item for item in items if item.tools or item.type == CONFIGURATION_UPDATE]
    offer = _offer(sent, configuring)
    tool_choice, chosen_tools = _tool_choice(sent)
    passed_over = [name for name in _ONLY_REPEATED if getattr(sent, name) is not None]
    if any(item.changes_only_the_effort for item in configuring):
        passed_over.append(CONFIGURATION_UPDATE)
    return Request(
        model=sent.model,
        id_prefix=ID_PREFIX,
        messages=decoded.messages,
        instructions=sent.instructions,
        continues=sent.previous_response_id.removeprefix(ID_PREFIX) if sent.previous_response_id else None,
        tools=tuple(offer.shown.values()),
        deferred_tools=tuple(offer.deferred.values()),
        tool_forms=offer.forms,
        sampling=wire.without_none(max_tokens=sent.max_output_tokens, temperature=sent.temperature, top_p=sent.top_p),
        tool_choice=tool_choice,
        chosen_tools=chosen_tools,
        schema=_schema(sent.text),
        stream=bool(sent.stream),
        fields_passed_over=(*decoded.unused, *passed_over),
        tools_passed_over=tuple(offer.hosted),
    )


def _offer(sent: Body, items: list[Item]) -> ToolOffer:
    """The request's `tools`, and then those that `items` of its input add or have found."""
    try:
        listed = msgspec.convert(sent.tools or [], list[SentTool])
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Invalid tools: {error}.") from None
    found: list[SentTool] = []
    for item in items:
        if item.tools and item.type == "tool_search_output":
            found += item.tools
        elif item.tools:
            limits.check_shape(msgspec.json.encode(item.tools))
            listed += item.tools
    # A search that only OpenAI could run would leave the model no way to find a deferred tool.
    has_hosted_search = any(tool.type == "tool_search" and tool.is_hosted for tool in listed)
    offer = ToolOffer()
    offer.add(listed, defers=False if has_hosted_search else None)
    offer.add(found, defers=True)
    return offer


def _tool_choice(sent: Body) -> tuple[ToolChoice, tuple[str, ...] | None]:
    if not isinstance(sent.tool_choice, dict):
        return sent.tool_choice or "auto", None
    try:
        choice = msgspec.convert(sent.tool_choice, _ToolChoice)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"Invalid tool_choice: {error}.") from None
    if choice.type == "allowed_tools":
        return choice.mode, tuple(tool.shown_name for tool in choice.tools)
    return "required", (choice.shown_name,)


def _schema(text: _Text | None) -> Json | None:
    if text is None or text.format is None or text.format.type == "text":
        return None
    return text.format.schema or wire.ANY_OBJECT
