"""The routes that a harness calls."""

import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from fastapi import FastAPI
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.apis.chat import ChatCompletions
from gateway.apis.messages import CountedMessages, Messages
from gateway.apis.responses import Compact, Responses, recorded_response
from gateway.apis.responses_input import ID_PREFIX
from gateway.apis.wire import Json, Translation
from gateway.errors import GatewayError, InvalidRequest, NotFound, NoWebSocket
from gateway.request import ReplyHeader
from gateway.scheduler.policy import Policy
from gateway.server.admission import Admission, BodyBudget
from gateway.server.connections import head_bytes, mark_admitted
from gateway.server.delivery import Delivery, arriving, error_response, json_response
from gateway.server.headers import presented_key, purpose_of, require_local_program
from gateway.server.intake import Intake
from gateway.sessions.open_session import OpenSession
from gateway.sessions.registry import SessionRegistry
from gateway.settings import GatewaySettings
from gateway.turn.compaction import render_or_fork
from gateway.turn.helpers import Helpers
from gateway.turn.steps import empty_reply, recorded_reply, take_turn
from recorder.errors import StoreError
from recorder.requests import Kind, RequestRecord
from recorder.terms import Purpose
from recorder.tree import path_messages

APIS: dict[str, type[Translation]] = {
    "/chat/completions": ChatCompletions,
    "/responses": Responses,
    "/responses/compact": Compact,
    "/messages": Messages,
}

# Anthropic's clients add /v1 to the address that they are given, which may be a base_url that ends in it.
_PREFIXES = ("/sessions/{session_id}/v1", "/v1", "/sessions/{session_id}/v1/v1")

_Serve = Callable[[type[Translation], OpenSession, Request, ExitStack], Awaitable[ASGIApp]]


class ModelRoutes:
    """Finds a request's session, admits it, reads it in its API, and has it answered."""

    def __init__(
        self, policy: Policy, sessions: SessionRegistry, settings: GatewaySettings, budget: BodyBudget
    ) -> None:
        self._policy = policy
        self._sessions = sessions
        self._settings = settings
        self.helpers = Helpers(settings)
        self._intake = Intake(policy, self.helpers, budget.largest_body)
        self._admission = Admission(budget)
        self._started_at = datetime.now(UTC).replace(microsecond=0)
        sessions.metrics.running_turns.set_function(lambda: self._admission.running)

    def in_front_of(self, app: FastAPI) -> ASGIApp:
        """An app that serves the model routes and passes the rest to `app`, so turns don't pay for its middleware."""
        endpoints = {path: partial(self._answer, api, self._turn) for path, api in APIS.items()}
        endpoints["/messages/count_tokens"] = partial(self._answer, CountedMessages, self._count_tokens)
        endpoints["/responses/input_tokens"] = partial(self._answer, Responses, self._count_tokens)
        retrieve = _Raw(partial(self._answer, Responses, self._recorded_response))
        routes = []
        for prefix in _PREFIXES:
            routes += [Route(prefix + path, _Raw(answer), methods=["POST"]) for path, answer in endpoints.items()]
            routes.append(Route(f"{prefix}/responses/{ID_PREFIX}{{reply_id}}", retrieve, methods=["GET"]))
            app.router.routes.append(Route(f"{prefix}/models", self._models))
            app.router.routes.append(Route(f"{prefix}/models/{{name:path}}", self._model))
            routes.append(Route(f"{prefix}/responses", _refuse_websocket))
        return Router(routes, redirect_slashes=False, default=app)

    async def _answer(self, api: type[Translation], serve: _Serve, http: Request, send: Send) -> None:
        mark_admitted(http.scope)
        with ExitStack() as admitted:
            try:
                response = await serve(api, await self._session_of(http), http, admitted)
            except ClientDisconnect:
                return
            except (GatewayError, StoreError) as cause:
                # No variable here may keep the error. With its traceback, that would be a circle that holds the body.
                response = _refusal(api, cause)
            await response(http.scope, http.receive, send)

    async def _read(
        self, api: type[Translation], session: OpenSession, http: Request, admitted: ExitStack, record: RequestRecord
    ) -> Translation:
        """Admit a request for as long as `admitted` lasts, and translate its body."""
        if purpose_of(http.headers) is Purpose.SIDE_CALL:
            record.kind = Kind.SIDE_CALL
        is_held = bool(self._policy_of(session).holds.cause)
        place = self._admission.place(session.id, head_bytes(http.scope["headers"]), record.waits, is_held)
        claim = admitted.enter_context(place)
        admitted.enter_context(self._intake.tidying_up(session, claim))
        return await self._intake.read(api, session, http, claim, record)

    async def _turn(self, api: type[Translation], session: OpenSession, http: Request, admitted: ExitStack) -> ASGIApp:
        policy = self._policy_of(session)
        async with arriving(policy, session) as exchange:
            translation = await self._read(api, session, http, admitted, exchange.record)
            session.require_open()
        if translation.request.is_prewarm:
            exchange.discard()
            return await self._prewarm(session, translation)
        answer = self.helpers.take_turn if translation.request.helper else partial(take_turn, policy)
        return Delivery(answer, session, exchange, translation, self._settings.keep_alive)

    async def _count_tokens(
        self, api: type[Translation], session: OpenSession, http: Request, admitted: ExitStack
    ) -> ASGIApp:
        """The length of the very prompt that this request would get. It has no bearing on the outcome."""
        translation = await self._read(api, session, http, admitted, RequestRecord(Kind.UNREAD, time.time()))
        count: dict[str, object] = {"input_tokens": await self._prompt_length(session, translation)}
        if api is Responses:
            count["object"] = "response.input_tokens"
        return json_response(count)

    async def _prewarm(self, session: OpenSession, translation: Translation) -> ASGIApp:
        """An empty reply. The engine isn't called, since it would fill its cache no sooner than the next turn does."""
        reply = empty_reply(await self._prompt_length(session, translation))
        header = ReplyHeader(secrets.token_hex(12), self._policy.model.files.name, int(time.time()), session.sampling)
        if not translation.request.stream:
            return json_response(translation.whole(header, reply))
        events = translation.opening(header, reply.prompt_tokens) + translation.closing(reply)
        return Response(events, media_type="text/event-stream")

    async def _prompt_length(self, session: OpenSession, translation: Translation) -> int:
        request, policy = replace(translation.request, helper=None), self._policy_of(session)
        await policy.require_engine()
        match = session.match(request)
        _, prompt = await render_or_fork(policy, session, match, session.template_inputs(request))
        return prompt.length

    async def _recorded_response(
        self, api: type[Translation], session: OpenSession, http: Request, admitted: ExitStack
    ) -> ASGIApp:
        """One of the session's replies, as the Responses API gives a stored response."""
        if http.query_params.get("stream") == "true":
            raise InvalidRequest("A stored response can't be streamed. Ask for it without `stream`.")
        reply_id = http.path_params["reply_id"]
        turn = next((turn for turn in reversed(session.tree) if turn.request.id == reply_id), None)
        if turn is None:
            raise NotFound("The response isn't one of this session's.")
        model = self._policy.model
        path = session.tree.path(turn)
        instructions = path_messages(path)[0].text if turn.request.had_instructions else None
        header = ReplyHeader(reply_id, model.files.name, int(turn.created_at), session.sampling)
        reply = recorded_reply(model, turn)
        return json_response(recorded_response(header, reply, instructions, path[0].context.tools))

    async def _models(self, http: Request) -> Response:
        name = self._policy.model.files.name
        model = await self._describe_model(http, name)
        return json_response({"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name})

    async def _model(self, http: Request) -> Response:
        """A request is served under any model's name, so any can be looked up."""
        return json_response(await self._describe_model(http, http.path_params["name"]))

    async def _describe_model(self, http: Request, name: str) -> Json:
        """One object that the clients of OpenAI, Anthropic and vLLM can all read."""
        policy = self._policy
        if self._settings.admin_key:
            policy = self._policy_of(await self._session_of(http))
        else:  # Looking a session up would open it.
            require_local_program(http.headers)
        since = self._started_at
        length = policy.context_length
        for_openai = {"id": name, "object": "model", "created": int(since.timestamp()), "owned_by": "tokentape"}
        for_anthropic = {"type": "model", "display_name": name, "created_at": since.isoformat(), "lifecycle": "active"}
        return for_openai | for_anthropic | {"max_input_tokens": length, "max_model_len": length}

    def _policy_of(self, session: OpenSession) -> Policy:
        return self._policy.named(session.record.policy)

    async def _session_of(self, http: Request) -> OpenSession:
        """The session that the address names, or else the session header, or else the key."""
        if not self._settings.admin_key:
            require_local_program(http.headers)
        key = presented_key(http.headers)
        session_id = http.path_params.get("session_id")
        header = self._settings.session_header
        if header and not session_id and http.headers.get(header):  # A framework with one base URL has one key too.
            return await self._sessions.for_harness(http.headers[header], key, checks_key=False)
        return await self._sessions.for_harness(session_id, key)


def _refusal(api: type[Translation], cause: GatewayError | StoreError) -> Response:
    error = cause if isinstance(cause, GatewayError) else GatewayError(str(cause))
    return error_response(api.error(error), error)


async def _refuse_websocket(_: Request) -> Response:
    error = NoWebSocket("The WebSocket transport isn't served. POST the request to this address.")
    return error_response(Responses.error(error), error)


@dataclass(frozen=True, slots=True)
class _Raw:
    """An endpoint that sends its own response, and so knows when that is over."""

    answer: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.answer(Request(scope, receive), send)
