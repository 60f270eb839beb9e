"""Translates a request to OpenAI's Responses API, with the help of `responses_items` and `responses_tools`."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway.apis import wire
from gateway.apis.reader import DecodedBody
from gateway.apis.responses_items import CONFIGURATION_UPDATE, Item, offer_of
from gateway.apis.responses_tools import ToolName
from gateway.apis.wire import Json
from gateway.errors import InvalidRequest
from gateway.request import Request, ToolChoice

ID_PREFIX = "resp_"

_WITHOUT_EFFECT = ("metadata", "prompt_cache_key", "prompt_cache_options", "safety_identifier", "store")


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
    prompt_cache_options: wire.CacheOptions | None = None
    conversation: Any = None
    prompt: Any = None
    metadata: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    store: Any = None


def translate(decoded: DecodedBody[Body]) -> Request:
    """Make the neutral request."""
    sent = decoded.sent
    for name in ("conversation", "prompt"):
        if getattr(sent, name):
            raise InvalidRequest(f"`{name}` names what OpenAI stores. Send the history, or a previous_response_id.")
    items = sent.input if isinstance(sent.input, list) else []
    configuring = [item for item in items if item.tools or item.type == CONFIGURATION_UPDATE]
    offer = offer_of(sent.tools, configuring)
    tool_choice, chosen_tools = _tool_choice(sent)
    is_prewarm = bool(sent.prompt_cache_options and sent.prompt_cache_options.prewarm)
    passed_over = [name for name in _WITHOUT_EFFECT if getattr(sent, name) is not None]
    if any(item.type == CONFIGURATION_UPDATE and not (item.tools or item.text) for item in configuring):
        passed_over.append(CONFIGURATION_UPDATE)
    request = Request(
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
        schema=_schema(sent, configuring),
        stream=bool(sent.stream),
        is_prewarm=is_prewarm,
        fields_passed_over=(*decoded.unused, *passed_over),
        tools_passed_over=tuple(offer.hosted),
    )
    return request.without_tools(offer.removed)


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


def _schema(sent: Body, items: list[Item]) -> Json | None:
    """The schema that the last update among `items` asks for, or else the request."""
    text = sent.text
    if updates := [item.text for item in items if item.text]:
        try:
            text = msgspec.convert(updates[-1], _Text)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Invalid text in a configuration_update: {error}.") from None
    if text is None or text.format is None or text.format.type == "text":
        return None
    return text.format.schema or wire.ANY_OBJECT
