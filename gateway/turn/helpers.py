"""Turns that a `--helper` answers: a judge or a simulated user on an OpenAI-compatible server of its own.

Such a server has another vocabulary, or shows none. So its turns are recorded as text, without any ids.
"""

import asyncio
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from gateway.backends.http import EngineHttp
from gateway.errors import EngineError, EngineRefused, EngineUnavailable, HelperFailed, HelperRefused
from gateway.request import Choice, Reply, Request
from gateway.sessions.attempts import Attempt
from gateway.sessions.matching import Match
from gateway.sessions.open_session import OpenSession
from gateway.settings import GatewaySettings, helper_key_variable
from gateway.turn import generate
from gateway.turn.exchange import Exchange
from recorder.messages import Call, Image, Message, chat_message, data_url
from recorder.requests import Cause
from recorder.terms import Event, FinishReason, Purpose
from recorder.turn import Context, Turn, TurnTimes, pack_ids, pack_logprobs

_OPENAIS_HOSTS = ("api.openai.com", ".openai.azure.com")
"""Their newer models take `max_completion_tokens` only, which many other servers pass over."""


class _Function(Struct):
    name: str
    arguments: str = "{}"


class _Call(Struct):
    function: _Function


class _Message(Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Logprob(Struct):
    token: str
    logprob: float


class _Logprobs(Struct):
    content: list[_Logprob] | None = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Completion(Struct):
    choices: list[_Choice]
    model: str | None = None
    usage: _Usage | None = None


class Helpers:
    """A gateway's helpers, by the names of their models."""

    def __init__(self, settings: GatewaySettings) -> None:
        self.urls = settings.helper_urls
        self._keys = {name: settings.helper_keys.get(helper_key_variable(name)) for name in self.urls}
        self._servers = {
            name: EngineHttp(url, settings.engine_timeout, self._keys[name]) for name, url in self.urls.items()
        }

    def label(self, request: Request) -> Request:
        """The request, marked as a helper's if it names one."""
        if request.model not in self.urls:
            return request
        return replace(request, helper=request.model, purpose=Purpose.HELPER, is_compaction=False)

    async def take_turn(self, session: OpenSession, exchange: Exchange) -> Reply:
        """Have a helper answer a request. No pause holds it. The reply is in the store by the time it is returned."""
        request = exchange.request
        match = session.match(request)
        if earlier := session.attempts.retried_by(request, match):
            exchange.join_as_retry(earlier, match)
            return _reply(await earlier.result())

        with session.attempts.running(request, match, exchange.record) as attempt:
            exchange.join(attempt, match)
            session.attempts.reserve_turns(attempt, session.tree, match.parent, request.n)
            session.count(Event.FIELD_PASSED_OVER, len(request.fields_passed_over))
            session.count(Event.TOOL_PASSED_OVER, len(request.tools_passed_over))
            session.count_all(request.notes)
            assert request.helper
            body = await _body(session, request, match.conversation, self.urls[request.helper])
            with attempt.waiting(Cause.HELPER):
                completion = await self._ask(request.helper, body)
            await session.commit_attempt(attempt, match, match.parent, _turns(request, match, attempt, completion))
        reply = _reply(attempt.turns)
        attempt.prompt_length = reply.prompt_tokens
        return reply

    async def aclose(self) -> None:
        """Close the connections."""
        for server in self._servers.values():
            await server.close()

    async def _ask(self, name: str, body: dict[str, Any]) -> _Completion:
        """A fault that may pass gets a few more tries."""
        path = urlsplit(self.urls[name]).path.rstrip("/")
        route = "/chat/completions" if path and not path.endswith("/v1") else "/v1/chat/completions"
        delays = list(generate.RETRY_DELAYS)
        while True:
            try:
                (completion,) = [each async for each in self._servers[name].post(route, body, _Completion)]
                if not completion.choices:
                    raise EngineUnavailable("The engine gave no reply.")
                return completion
            except EngineError as error:
                if not (delays and isinstance(error, EngineUnavailable)):
                    raise self._failure(name, error) from None
            await asyncio.sleep(delays.pop(0))

    def _failure(self, name: str, error: EngineError) -> HelperFailed:
        """A server may quote the key, and the policy reads this error."""
        message = str(error).replace("The engine", "Its server", 1).replace("--engine-key", helper_key_variable(name))
        if key := self._keys[name]:
            message = message.replace(key, "(its key)")
        return (HelperRefused if isinstance(error, EngineRefused) else HelperFailed)(
            f"The helper {name} failed. {message}"
        )


async def _body(session: OpenSession, request: Request, messages: Sequence[Message], url: str) -> dict[str, Any]:
    """The request in the Chat Completions API. It isn't streamed, since a reply is recorded before it is sent."""
    files = await session.images.read({image.digest for message in messages for image in message.images})

    def image_part(image: Image) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": data_url(files[image.digest])}}

    body = {"model": request.helper, "messages": [chat_message(message, image_part) for message in messages]}
    body |= request.sampling
    if "max_tokens" in body and (urlsplit(url).hostname or "").endswith(_OPENAIS_HOSTS):
        body["max_completion_tokens"] = body.pop("max_tokens")
    offered = [tool for tool in (*request.tools, *request.deferred_tools) if tool.name in request.schemas]
    tools = [{"type": "function", "function": msgspec.to_builtins(tool)} for tool in offered or request.tools]
    response_format: dict[str, Any] = {"type": "json_object"}
    if request.schema != {"type": "object"}:
        response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": request.schema}}
    optional: list[tuple[object, dict[str, Any]]] = [
        (tools, {"tools": tools}),
        (tools and request.tool_choice != "auto", {"tool_choice": request.tool_choice}),
        (request.schema is not None, {"response_format": response_format}),
        (request.n > 1, {"n": request.n}),
        (request.logprobs, {"logprobs": True}),
        (request.template_args, {"chat_template_kwargs": request.template_args}),
        (request.prefilled, {"continue_final_message": True, "add_generation_prompt": False}),
    ]
    return body | {name: value for is_asked, fields in optional if is_asked for name, value in fields.items()}


def _turns(request: Request, match: Match, attempt: Attempt, completion: _Completion) -> list[Turn]:
    context = Context(secrets.token_hex(6), pack_ids([]), match.new, () if match.parent else request.tools)
    usage = msgspec.structs.asdict(completion.usage or _Usage())
    finished_at = time.time()
    turns = []
    for choice in completion.choices[: request.n]:
        provenance: dict[str, Any] = {"helper": request.helper, "model": completion.model, **usage}
        usage["completion_tokens"] = 0  # The server counts all its choices together.
        if choice.logprobs and choice.logprobs.content:
            provenance["text_logprobs"] = [(each.token, each.logprob) for each in choice.logprobs.content]
        turn = Turn(
            id=secrets.token_hex(6),
            parent=match.parent.id if match.parent else None,
            origin=None,
            request=attempt.mark,
            context=context,
            start=0,
            token_ids=pack_ids([]),
            logprobs=pack_logprobs([]),
            versions=(),
            finish_reason=FinishReason.LENGTH if choice.finish_reason == "length" else FinishReason.STOP,
            stop_string=None,
            reply=_message(request, choice.message),
            provenance=provenance,
            created_at=attempt.created_at,
            times=TurnTimes(attempt.turn_started_at, finished_at, finished_at - attempt.turn_started_at, 0.0),
            held_for=Cause.HELPER,
        )
        turns.append(turn)
    return turns


def _message(request: Request, sent: _Message) -> Message:
    functions = [call.function for call in sent.tool_calls or ()][: request.most_calls]
    calls = tuple(
        Call(
            f"call_{secrets.token_hex(12)}",
            each.name,
            _as_object(each.arguments),
            form=request.tool_forms.get(each.name),
        )
        for each in functions
    )
    return Message(
        "assistant", sent.content or sent.refusal or "", sent.reasoning_content or sent.reasoning or "", calls
    )


def _as_object(arguments: str) -> str:
    """The Messages API has no way to give arguments that aren't an object."""
    try:
        msgspec.json.decode(arguments or "{}", type=dict)
    except ValueError:
        raise HelperFailed(f"A helper made a call whose arguments aren't a JSON object: {arguments[:200]!r}.") from None
    return arguments or "{}"


def _reply(turns: Sequence[Turn]) -> Reply:
    choices = []
    for turn in turns:
        tokens, logprobs = turn.provenance["completion_tokens"], turn.provenance.get("text_logprobs")
        choices.append(Choice(turn.reply, turn.finish_reason, None, tokens, 0, logprobs, None))
    return Reply(turns[0].provenance["prompt_tokens"], 0, tuple(choices), None)
