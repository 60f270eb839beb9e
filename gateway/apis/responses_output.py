"""Builds the response objects of OpenAI's Responses API, with every field that Open Responses requires."""

import time
from collections.abc import Mapping, Sequence

from gateway.apis.responses_calls import call_item
from gateway.apis.responses_input import ID_PREFIX, Body, Format
from gateway.apis.responses_items import SUMMARY_PREFIX
from gateway.apis.wire import Json
from gateway.request import Reply, ReplyHeader, summary_in
from recorder.messages import Tool, ToolForm
from recorder.terms import FinishReason


def empty_response(header: ReplyHeader, sent: Body, status: str) -> Json:
    """Build a response that has no output yet. It states the sampling that is used, not what was asked for."""
    return {
        "id": ID_PREFIX + header.id,
        "object": "response",
        "created_at": header.created_at,
        "completed_at": None,
        "model": header.model,
        "status": status,
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "temperature": header.sampling.temperature,
        "top_p": header.sampling.top_p,
        "frequency_penalty": header.sampling.frequency_penalty,
        "presence_penalty": header.sampling.presence_penalty,
        "instructions": sent.instructions,
        "previous_response_id": sent.previous_response_id,
        "max_output_tokens": sent.max_output_tokens,
        "tool_choice": sent.tool_choice or "auto",
        "tools": [_with_required_fields(tool) for tool in sent.tools or ()],
        "text": {"format": _format(sent.text.format if sent.text else None)},
        "metadata": sent.metadata or {},
        "prompt_cache_key": sent.prompt_cache_key,
        "safety_identifier": sent.safety_identifier,
        "store": sent.store is not False,
        "background": False,
        "max_tool_calls": None,
        "parallel_tool_calls": True,
        "reasoning": None,
        "service_tier": "default",
        "top_logprobs": 0,
        "truncation": "disabled",
    }


def whole_response(header: ReplyHeader, sent: Body, reply: Reply, forms: Mapping[str, ToolForm]) -> Json:
    """Build the response for a finished reply. `forms` are those of the request's tools."""
    choice = reply.choices[0]
    message = choice.message
    output = []
    if message.reasoning:
        output.append(text_item(header, "reasoning", message.reasoning))
    if message.text or (choice.sampled_tokens and not (message.reasoning or message.calls)):
        output.append(text_item(header, "text", message.text))
    output += [call_item(call, call.form or forms.get(call.name)) for call in message.calls]
    response = _completed(header, sent, reply, output)
    if choice.finish_reason is FinishReason.STOP or not choice.sampled_tokens:
        return response
    return response | {
        "status": "incomplete",
        "completed_at": None,
        "incomplete_details": {"reason": "max_output_tokens"},
    }


def compacted_response(header: ReplyHeader, sent: Body, reply: Reply) -> Json:
    """Build the response whose one item holds a summary. It is complete even if that was cut, or Codex would exit."""
    content = SUMMARY_PREFIX + summary_in(reply.choices[0].message)
    return _completed(
        header, sent, reply, [{"type": "compaction", "id": f"cmp_{header.id}", "encrypted_content": content}]
    )


def _completed(header: ReplyHeader, sent: Body, reply: Reply, output: list[Json]) -> Json:
    choice = reply.choices[0]
    usage = {
        "input_tokens": reply.prompt_tokens,
        "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": choice.sampled_tokens,
        "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
        "total_tokens": reply.prompt_tokens + choice.sampled_tokens,
    }
    result = {"output": output, "usage": usage, "completed_at": int(time.time())}
    return empty_response(header, sent, "completed") | result


def recorded_response(header: ReplyHeader, reply: Reply, instructions: str | None, tools: Sequence[Tool]) -> Json:
    """Build the response for a reply from its record, which keeps the tools as the model saw them and no end time."""
    functions = [
        {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in tools
    ]
    response = whole_response(header, Body(instructions=instructions, tools=functions), reply, {})
    if response["completed_at"]:
        response["completed_at"] = header.created_at
    return response


def text_item(header: ReplyHeader, kind: str, text: str | None) -> Json:
    """Build a reasoning or message item. With None for its text, it is the empty item that a stream announces."""
    item = {"id": text_item_id(header, kind), "content": [] if text is None else [text_part(kind, text)]}
    if kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant", "status": "in_progress" if text is None else "completed"}


def text_item_id(header: ReplyHeader, kind: str) -> str:
    """Get the id of a reply's reasoning or message item, by which a later request can refer to it."""
    prefix = "rs" if kind == "reasoning" else "msg"
    return f"{prefix}_{header.id}"


def text_part(kind: str, text: str) -> Json:
    """Build the one part of a reasoning or message item."""
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _with_required_fields(tool: Json) -> Json:
    if tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "description": None, "parameters": None, "strict": False} | tool


def _format(sent: Format | None) -> Json:
    if sent is None or sent.type != "json_schema":
        return {"type": sent.type if sent else "text"}
    return {
        "type": sent.type,
        "name": sent.name or "response",
        "description": sent.description,
        "schema": sent.schema or {},
        "strict": bool(sent.strict),
    }
