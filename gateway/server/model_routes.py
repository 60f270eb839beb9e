"""The routes that a harness calls."""

from datetime import UTC, datetime
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.apis.chat import ChatCompletions
from gateway.apis.wire import Translation
from gateway.errors import GatewayError
from gateway.policy import Policy
from gateway.server import access
from gateway.server.delivery import Delivery, json_response
from gateway.server.hints import with_hints
from gateway.session import Session
from gateway.sessions import Sessions
from gateway.settings import GatewaySettings
from recorder.errors import StoreError
from recorder.terms import Event

APIS: dict[str, type[Translation]] = {"/chat/completions": ChatCompletions}

# Anthropic's clients add /v1 to the address that they are given, which may be a base_url that ends in it.
_PREFIXES = ("/sessions/{session_id}/v1", "/v1", "/sessions/{session_id}/v1/v1")


class ModelRoutes:
    def __init__(self, policy: Policy, sessions: Sessions, settings: GatewaySettings) -> None:
        self._policy, self._sessions, self._settings = policy, sessions, settings
        self._started_at = datetime.now(UTC).replace(microsecond=0)

    def routes(self) -> list[Route]:
        endpoints = [(path, partial(self._turn, api), "POST") for path, api in APIS.items()]
        endpoints.append(("/models", partial(self._models), "GET"))
        return [Route(prefix + path, call, methods=[verb]) for prefix in _PREFIXES for path, call, verb in endpoints]

    async def _turn(self, api: type[Translation], http: Request) -> Response:
        session = None
        try:
            session = await self._session(http, may_open=True)
            assert session
            translation = api(await access.read_bytes(http))
            request = with_hints(translation.request, http.headers)
            return Delivery(self._policy, session, request, translation, self._settings.keep_alive)
        except ClientDisconnect:
            return Response(status_code=400)
        except (GatewayError, StoreError) as cause:
            error = cause if isinstance(cause, GatewayError) else GatewayError(str(cause))
            if session:
                session.events[Event.REQUEST_REFUSED] += 1
                session.note()
            return json_response(api.error(error), error.status)

    async def _models(self, http: Request) -> Response:
        """One answer that both OpenAI's and Anthropic's clients can read."""
        await self._session(http, may_open=False)
        name, since = self._policy.model.files.name, self._started_at
        for_openai = {"id": name, "object": "model", "created": int(since.timestamp()), "owned_by": "tokentape"}
        for_anthropic = {"type": "model", "display_name": name, "created_at": since.isoformat()}
        model = for_openai | for_anthropic | {"max_model_len": self._policy.context_length}
        return json_response({"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name})

    async def _session(self, http: Request, *, may_open: bool) -> Session | None:
        if not self._settings.admin_key:
            access.require_local_program(http.headers)
        key = access.presented_key(http.headers)
        return await self._sessions.for_harness(http.path_params.get("session_id"), key, may_open=may_open)
