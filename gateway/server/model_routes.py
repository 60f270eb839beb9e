"""The routes that a harness calls."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from weakref import WeakKeyDictionary

from fastapi import FastAPI
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.apis.chat import ChatCompletions
from gateway.apis.messages import Messages
from gateway.apis.reader import BodyReader
from gateway.apis.responses import Responses
from gateway.apis.wire import Translation
from gateway.errors import GatewayError
from gateway.policy.policy import Policy
from gateway.runtime.pacing import Pacer
from gateway.server import access
from gateway.server.admission import Admission, read_turn_body
from gateway.server.delivery import Delivery, error_response, json_response
from gateway.server.hints import purpose_of, with_hints
from gateway.sessions.matching import match
from gateway.sessions.open_session import OpenSession
from gateway.sessions.registry import SessionRegistry
from gateway.settings import GatewaySettings
from gateway.turn.prompt import prompt_for
from recorder.errors import StoreError
from recorder.terms import Purpose

APIS: dict[str, type[Translation]] = {
    "/chat/completions": ChatCompletions,
    "/responses": Responses,
    "/messages": Messages,
}

# Anthropic's clients add /v1 to the address that they are given, which may be a base_url that ends in it.
_PREFIXES = ("/sessions/{session_id}/v1", "/v1", "/sessions/{session_id}/v1/v1")


class ModelRoutes:
    def __init__(self, policy: Policy, sessions: SessionRegistry, settings: GatewaySettings) -> None:
        self._policy, self._sessions, self._settings = policy, sessions, settings
        self._readers: WeakKeyDictionary[OpenSession, BodyReader] = WeakKeyDictionary()
        self._pacer = Pacer()
        self._admission = Admission(settings.max_running_turns)
        sessions.metrics.running_turns.set_function(lambda: self._admission.running)
        self._started_at = datetime.now(UTC).replace(microsecond=0)

    def in_front_of(self, app: FastAPI) -> ASGIApp:
        """Turns need nothing of FastAPI's, so they don't pay for its middleware."""
        posts = {path: partial(self._answer, api, self._turn) for path, api in APIS.items()}
        posts["/messages/count_tokens"] = partial(self._answer, Messages, self._count_tokens)
        routes = [Route(at + path, _Raw(post), methods=["POST"]) for at in _PREFIXES for path, post in posts.items()]
        app.router.routes += [Route(f"{prefix}/models", self._models) for prefix in _PREFIXES]
        return Router(routes, redirect_slashes=False, default=app)

    async def _answer(
        self,
        api: type[Translation],
        serve: Callable[[OpenSession, Translation], Awaitable[ASGIApp]],
        http: Request,
        send: Send,
    ) -> None:
        session, decides = None, False
        with ExitStack() as admitted:
            try:
                session = await self._sessions.for_harness(*self._credentials(http))
                decides = serve == self._turn and purpose_of(http.headers) is not Purpose.SIDE_CALL
                admitted.enter_context(self._admission.place(session))
                body = await read_turn_body(session, http)
                await self._pacer.make_way()
                translation = api(body, self._readers.setdefault(session, BodyReader()))
                del body
                translation.request = with_hints(translation.request, http.headers)
                response = await serve(session, translation)
            except ClientDisconnect:
                return
            except (GatewayError, StoreError) as cause:
                error = cause if isinstance(cause, GatewayError) else GatewayError(str(cause))
                if session:
                    session.refuse(error.reason, decides)
                response = error_response(api.error(error), error)
            await response(http.scope, http.receive, send)

    async def _turn(self, session: OpenSession, api: Translation) -> ASGIApp:
        return Delivery(self._policy, session, api, self._settings.keep_alive)

    async def _count_tokens(self, session: OpenSession, api: Translation) -> ASGIApp:
        """The length of the very prompt that this request would get."""
        found, inputs = match(session.tree, api.request), session.template_inputs(api.request.tools)
        return json_response({"input_tokens": (await prompt_for(self._policy, session, found, inputs)).length})

    async def _models(self, http: Request) -> Response:
        """One answer that both OpenAI's and Anthropic's clients can read."""
        credentials = self._credentials(http)
        if self._settings.admin_key:  # Without one, looking a session up would open it.
            await self._sessions.for_harness(*credentials)
        name, since = self._policy.model.files.name, self._started_at
        for_openai = {"id": name, "object": "model", "created": int(since.timestamp()), "owned_by": "tokentape"}
        for_anthropic = {"type": "model", "display_name": name, "created_at": since.isoformat(), "lifecycle": "active"}
        model = for_openai | for_anthropic | {"max_model_len": self._policy.context_length}
        return json_response({"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name})

    def _credentials(self, http: Request) -> tuple[str | None, str]:
        if not self._settings.admin_key:
            access.require_local_program(http.headers)
        return http.path_params.get("session_id"), access.presented_key(http.headers)


@dataclass(frozen=True, slots=True)
class _Raw:
    """An endpoint that sends its own response, and so knows when that is over."""

    answer: Callable[[Request, Send], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.answer(Request(scope, receive), send)
