"""The routes that a harness calls, and the way of an admitted request from its socket to its translation."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
from fastapi import FastAPI
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import limits
from gateway.apis.chat import ChatCompletions
from gateway.apis.messages import CountedMessages, Messages
from gateway.apis.reader import BodyReader
from gateway.apis.responses import Compact, Responses, recorded_response
from gateway.apis.responses_input import ID_PREFIX
from gateway.apis.wire import Json, Translation
from gateway.errors import GatewayError, InvalidRequest, NotFound, NoWebSocket
from gateway.process import Pacer
from gateway.request import ReplyHeader
from gateway.scheduler.policy import Policy
from gateway.server.admission import Admission
from gateway.server.budget import BodyBudget, Claim, read_within, require_caller
from gateway.server.connection import head_bytes, mark_admitted
from gateway.server.delivery import Delivery, arriving, error_response, json_response
from gateway.server.headers import presented_key, purpose_of, require_local_program, with_hints
from gateway.sessions.open_session import OpenSession
from gateway.sessions.registry import SessionRegistry
from gateway.settings import GatewaySettings
from gateway.templates.images.reading import ImageReader, has_attachments
from gateway.templates.images.sent import task_length
from gateway.turn.compaction import render_or_fork
from gateway.turn.helpers import Helpers
from gateway.turn.images import roles_with_images
from gateway.turn.overrides import PassedOver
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
_BYTES_A_VALUE = 64  # About what Python needs for an object, besides its content.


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


class Intake:
    """Reads and decodes the bodies of model routes."""

    def __init__(self, policy: Policy, helpers: Helpers, largest_body: int) -> None:
        self._helpers = helpers
        self._policy = policy
        self._largest_body = largest_body
        self._readers: WeakKeyDictionary[OpenSession, BodyReader] = WeakKeyDictionary()
        self._passed_over = PassedOver(policy.model)
        self._images = ImageReader(policy.model.images, roles_with_images(policy.model))
        self._pacer = Pacer()

    async def read(
        self, api: type[Translation], session: OpenSession, http: Request, claim: Claim, record: RequestRecord
    ) -> Translation:
        """Translate a request. Its body is let go, and from then on `claim` holds only what the translation keeps."""
        body = await read_within(claim, http, self._largest_body)
        try:
            if record.waits:
                await require_caller(http)
            translation = await self._translate(api, session, http, claim, body)
        except Exception:
            if session.model_names.is_helpers(body, self._helpers.urls):
                record.kind = Kind.HELPER
            raise
        if translation.request.is_helpers:
            record.kind = Kind.HELPER
        if has_attachments(translation.request):
            await self._read_images(translation, session, claim, len(body))
            return translation
        excess = claim.session_bytes - limits.SMALL_BODY_BYTES
        if excess <= 0 or excess <= _recorded_bytes(session):
            claim.keep(len(body), shared=0)
            return translation
        if len(body) > limits.SMALL_BODY_BYTES:
            del self._readers[session]  # It may hold on to the body, of which most may be padding.
        del body
        kept = _weight(translation)
        claim.keep(kept, shared=kept - self._ordinary_bytes(session))
        return translation

    async def _translate(
        self, api: type[Translation], session: OpenSession, http: Request, claim: Claim, body: bytes
    ) -> Translation:
        if limits.may_have_too_many_values(body):
            await asyncio.to_thread(limits.check_shape, body, limits.BODY_NESTING)
        await self._pacer.make_way()

        # Decoding can multiply a body. Nothing is awaited between this wait and `keep`, so one at most overdraws.
        await claim.wait_for_room()
        if session not in self._readers:
            self._readers[session] = BodyReader(session.tree)
        translation = api(body, self._readers[session])
        request = session.model_names.label(self._helpers.label(with_hints(translation.request, http.headers)))
        if not request.helper:
            request = self._passed_over.settle(request, session.options.template_args)
        translation.request = request
        return translation

    async def _read_images(self, translation: Translation, session: OpenSession, claim: Claim, body_bytes: int) -> None:
        """The body is held while its images are read. Afterwards only the files of the new ones are."""
        del self._readers[session]  # It would keep the body, images and all, until the session's next request.
        weight = _weight(translation)
        claim.keep(weight + body_bytes, shared=weight + body_bytes)
        request = translation.request
        in_the_task = 0 if request.continues else task_length(session.tree, request.messages)
        translation.request = await self._images.read(request, session.images, in_the_task, self._policy.context_length)
        kept = weight + sum(len(file.data) for file in translation.request.new_images)
        claim.keep(kept, shared=kept - self._ordinary_bytes(session))

    @contextmanager
    def tidying_up(self, session: OpenSession, claim: Claim) -> Iterator[None]:
        """Answer a request in this block. It is remembered, to speed up the next, only if it was an ordinary turn."""
        turns_before = len(session.tree)
        try:
            yield
        finally:
            if claim.is_oversized:
                session.forget_last_match()
            if claim.is_oversized or len(session.tree) == turns_before:
                self._readers.pop(session, None)

    def _ordinary_bytes(self, session: OpenSession) -> int:
        """The most that a prompt which fits could account for. After a compaction, a harness replays more than fits."""
        fitting = limits.BYTES_A_TOKEN * self._policy.context_length
        return max(limits.SMALL_BODY_BYTES, fitting + _recorded_bytes(session))


def _recorded_bytes(session: OpenSession) -> int:
    """The most that a replay of all of a session's turns could account for."""
    return limits.BYTES_A_TOKEN * sum(len(turn.context.token_ids) + len(turn.token_ids) for turn in session.tree)


def _weight(translation: Translation) -> int:
    """About how much memory a translation holds. Whatever it has that isn't data is small, and is left out."""
    kept = msgspec.json.encode(vars(translation), enc_hook=lambda _: None)
    return len(kept) + _BYTES_A_VALUE * limits.count_values(kept)
