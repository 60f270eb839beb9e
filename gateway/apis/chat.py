"""Translates OpenAI's Chat Completions API.

Honoured: `messages`, `tools`, `functions` (one call in a reply), `tool_choice` with `allowed_tools`, `response_format`,
`max_tokens`, `max_completion_tokens`, `stream`, `stream_options`, `n`, `logprobs`, `stop`, `continue_final_message`,
the `chat_template_kwargs` that the session hasn't set, and `return_token_ids`, which gives `prompt_token_ids` and
`token_ids` as vLLM does. Passed over: any other, such as `reasoning_effort`, `parallel_tool_calls` and `top_logprobs`.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gateway.apis import wire
from gateway.apis.reader import BodyReader
from gateway.apis.vendor_tools import Grammar, custom_arguments, custom_input, custom_parameters
from gateway.apis.wire import Json
from gateway.errors import InvalidRequest
from gateway.request import Choice, Reply, ReplyHeader, Request, ToolChoice
from gateway.templates.parsers.base import Delta
from recorder.messages import Call, Message, Tool, ToolForm
from recorder.terms import FinishReason

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_REASONING_PARTS = ("thinking", "reasoning")

_ID_PREFIX = "chatcmpl-"


class _Invocation(Struct):
    name: str
    arguments: str | Json | None = None
    input: str = ""


class _ToolCall(Struct):
    id: str
    function: _Invocation | None = None
    custom: _Invocation | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[wire.Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: _Invocation | None = None


class _CustomFormat(Struct):
    grammar: Grammar | None = None


class _Function(Struct):
    name: wire.Name
    description: str | None = None
    parameters: Json | None = None
    format: _CustomFormat | None = None


class _Tool(Struct):
    type: str = "function"
    function: _Function | None = None
    custom: _Function | None = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _ToolChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class _Schema(Struct):
    schema: Json = {}


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    messages: list[_Message]
    model: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required", "any"] | _ToolChoice | None = None
    response_format: _Format | None = None
    functions: list[_Function] | None = None
    function_call: Literal["auto", "none"] | _Function | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    logprobs: bool | None = None
    return_token_ids: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: Json | None = None
    max_tokens: wire.Count | None = None
    max_completion_tokens: wire.Count | None = None
    stop: wire.StopString | wire.StopStrings | None = None
    temperature: wire.Temperature | None = None
    top_p: wire.Probability | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: wire.Probability | None = None
    seed: int | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None


class ChatCompletions(wire.Translation):
    """One request to `/chat/completions`."""

    def __init__(self, body: bytes, reader: BodyReader) -> None:
        decoded = reader.read(body, _Body, "messages", _to_messages)
        sent = decoded.sent
        functions = [_Tool(function=function) for function in sent.functions or ()]
        self._is_legacy = bool(functions and not sent.tools)
        unused = decoded.unused
        if sent.add_generation_prompt is False and not sent.continue_final_message:
            unused += ("add_generation_prompt",)
        tool_choice, chosen_tools = _tool_choice(sent)
        custom_names = [tool.custom.name for tool in sent.tools or () if tool.type == "custom" and tool.custom]
        self.request = Request(
            model=sent.model,
            id_prefix=_ID_PREFIX,
            messages=decoded.messages,
            tools=tuple(map(_tool, sent.tools or functions)),
            tool_forms=dict.fromkeys(custom_names, ToolForm("custom")),
            sampling=_sampling(sent),
            n=sent.n or 1,
            most_calls=1 if self._is_legacy else None,
            tool_choice=tool_choice,
            chosen_tools=chosen_tools,
            schema=_schema(sent.response_format),
            prefilled=bool(sent.continue_final_message),
            template_args=sent.chat_template_kwargs or {},
            stream=bool(sent.stream),
            logprobs=bool(sent.logprobs),
            token_ids=bool(sent.return_token_ids),
            fields_passed_over=unused,
        )
        self._sends_usage = bool(sent.stream_options and sent.stream_options.include_usage)
        self._head: Json = {}

    def whole(self, header: ReplyHeader, reply: Reply) -> Json:
        choices = [
            {"index": index, "message": self._message_json(choice.message), **self._ending(choice)}
            for index, choice in enumerate(reply.choices)
        ]
        return _head(header, "chat.completion") | {"choices": choices, "usage": _usage(reply)} | _prompt_ids(reply)

    def opening(self, header: ReplyHeader, prompt_tokens: int) -> bytes:
        """Begin the stream with a chunk that holds only the role."""
        self._head = _head(header, "chat.completion.chunk")
        if self.request.token_ids:  # vLLM's clients read the prompt's ids from the first chunk, so `closing` has it.
            return b""
        return self._chunk(0, {"role": "assistant"})

    def delta(self, delta: Delta) -> bytes:
        if self.request.token_ids:
            return b""
        field = "content" if delta.kind == "text" else "reasoning_content"
        return self._chunk(0, {field: delta.text})

    def closing(self, reply: Reply) -> bytes:
        """Write each choice's calls and finish reason, the usage if it was asked for, and `[DONE]`."""
        chunks = []
        if self.request.token_ids:
            role = {"index": 0, "delta": {"role": "assistant"}, "finish_reason": None}
            chunks.append(wire.event(self._head | {"choices": [role]} | _prompt_ids(reply)))
        for index, choice in enumerate(reply.choices):
            message = self._message_json(choice.message)
            calls = message.pop("tool_calls", ())
            function_call = message.pop("function_call", None)
            if index > 0:  # Only the first choice was streamed in deltas.
                chunks.append(self._chunk(index, message))
            elif self.request.token_ids:
                del message["role"]
                chunks.append(self._chunk(index, message))
            elif message["content"] == "":  # No delta carried text, and a client would report null.
                chunks.append(self._chunk(index, {"content": ""}))
            for position, call in enumerate(calls):
                chunks.append(self._chunk(index, {"tool_calls": [{"index": position, **call}]}))
            if function_call:
                chunks.append(self._chunk(index, {"function_call": function_call}))
            chunks.append(self._chunk(index, {}, self._ending(choice)))
        if self._sends_usage:
            chunks.append(wire.event(self._head | {"choices": [], "usage": _usage(reply)}))
        return b"".join([*chunks, b"data: [DONE]\n\n"])

    def _message_json(self, message: Message) -> Json:
        fields: Json = {"role": "assistant", "content": message.text}
        if message.reasoning:
            fields["reasoning_content"] = message.reasoning
        if not message.calls:
            return fields
        calls = [_call_json(call) for call in message.calls]
        called = {"function_call": calls[0]["function"]} if self._is_legacy else {"tool_calls": calls}
        return fields | {"content": message.text or None} | called

    def _ending(self, choice: Choice) -> Json:
        if choice.finish_reason is not FinishReason.STOP:
            finish_reason = "length"
        elif choice.message.calls:
            finish_reason = "function_call" if self._is_legacy else "tool_calls"
        else:
            finish_reason = "stop"
        logprobs = choice.logprobs and {"content": [_scored(*token) for token in choice.logprobs], "refusal": None}
        return {"logprobs": logprobs, "finish_reason": finish_reason} | wire.without_none(token_ids=choice.token_ids)

    def _chunk(self, index: int, delta: Json, ending: Json | None = None) -> bytes:
        choice = {"index": index, "delta": delta, **(ending or {"finish_reason": None})}
        return wire.event(self._head | {"choices": [choice]})


def _to_messages(items: list[_Message], earlier: Sequence[Message], _: _Body) -> tuple[Message, ...]:
    return (*earlier, *(_message(item, number) for number, item in enumerate(items, len(earlier))))


def _message(sent: _Message, number: int) -> Message:
    """A `function_call` has no id, so it is named by the `number` of its message, which its result follows."""
    if sent.role == "assistant":
        return _reply(sent, number)
    if sent.role == "function":
        return wire.message("tool", sent.content, f"function_{number - 1}")
    if sent.role == "tool":
        if not sent.tool_call_id:
            raise InvalidRequest("A tool message needs the tool_call_id of the call that it answers.")
        return wire.message("tool", sent.content, sent.tool_call_id)
    return wire.message("user" if sent.role == "user" else "system", sent.content)


def _reply(sent: _Message, number: int) -> Message:
    content = sent.content
    reasoning = sent.reasoning_content or sent.reasoning or ""
    if isinstance(content, list):
        thoughts = [part.thinking or part.text for part in content if part.type in _REASONING_PARTS]
        reasoning = reasoning or wire.join_parts(thoughts)
        content = [part for part in content if part.type not in _REASONING_PARTS]
    text = wire.text_of(content) or sent.refusal or ""
    calls = sent.tool_calls or ([_ToolCall(f"function_{number}", sent.function_call)] if sent.function_call else [])
    return Message("assistant", text, reasoning, tuple(map(_call, calls)))


def _call(sent: _ToolCall) -> Call:
    if sent.function:
        return Call(sent.id, sent.function.name, wire.arguments_text(sent.function.arguments))
    if sent.custom:
        return Call(sent.id, sent.custom.name, custom_arguments(sent.custom.input))
    raise InvalidRequest("A tool call needs its `function`, with the name and the arguments.")


def _tool(sent: _Tool) -> Tool:
    if sent.type == "function" and sent.function:
        return Tool(sent.function.name, sent.function.description, sent.function.parameters)
    if sent.type == "custom" and sent.custom:
        parameters = custom_parameters(sent.custom.format.grammar if sent.custom.format else None)
        return Tool(sent.custom.name, sent.custom.description, parameters)
    raise InvalidRequest(
        'A tool has to be {"type": "function", "function": {"name": ...}} in Chat Completions, or the same with custom.'
    )


def _tool_choice(sent: _Body) -> tuple[ToolChoice, tuple[str, ...] | None]:
    choice = sent.tool_choice or sent.function_call
    if isinstance(choice, _Function):
        return "required", (choice.name,)
    if choice == "any":  # Mistral's word.
        return "required", None
    if not isinstance(choice, _ToolChoice):
        return choice or "auto", None
    if choice.allowed_tools:
        return choice.allowed_tools.mode, tuple(_tool(tool).name for tool in choice.allowed_tools.tools)
    return "required", (_tool(choice).name,)


def _sampling(sent: _Body) -> Json:
    return wire.sampling(
        temperature=sent.temperature,
        top_p=sent.top_p,
        min_p=sent.min_p,
        seed=sent.seed,
        frequency_penalty=sent.frequency_penalty,
        presence_penalty=sent.presence_penalty,
        repetition_penalty=sent.repetition_penalty,
        top_k=sent.top_k,
        max_tokens=sent.max_completion_tokens or sent.max_tokens,
        stop=sent.stop,
        logit_bias=sent.logit_bias,
    )


def _schema(sent: _Format | None) -> Json | None:
    if sent is None or sent.type == "text":
        return None
    return (sent.json_schema or _Schema()).schema or wire.ANY_OBJECT


def _head(header: ReplyHeader, kind: str) -> Json:
    return {"id": _ID_PREFIX + header.id, "object": kind, "created": header.created_at, "model": header.model}


def _call_json(call: Call) -> Json:
    if call.form and call.form.kind == "custom":
        custom = {"name": call.name, "input": custom_input(call.arguments)}
        return {"id": call.id, "type": "custom", "custom": custom}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _prompt_ids(reply: Reply) -> Json:
    return wire.without_none(prompt_token_ids=reply.prompt_token_ids)


def _scored(text: str, logprob: float) -> Json:
    is_whole = "\ufffd" not in text  # A token that holds part of a character has no text of its own.
    return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if is_whole else None, "top_logprobs": []}


def _usage(reply: Reply) -> Json:
    sampled = sum(choice.sampled_tokens for choice in reply.choices)
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": sampled,
        "total_tokens": reply.prompt_tokens + sampled,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in reply.choices)},
    }
