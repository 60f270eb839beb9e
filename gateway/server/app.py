"""Puts a policy, a store and the routes together, and serves them."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from importlib.metadata import version

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from gateway.apis.wire import openai_error
from gateway.errors import GatewayError, InvalidRequest, NotFound, SetupError
from gateway.options import explain
from gateway.policy import Policy, load_policy
from gateway.server import access
from gateway.server.delivery import json_response
from gateway.server.model_routes import ModelRoutes
from gateway.server.policy_routes import policy_routes
from gateway.server.session_routes import session_routes
from gateway.sessions import Sessions
from gateway.settings import GatewaySettings
from recorder.errors import TokentapeError
from recorder.store.writer import ShardWriter

_DRAIN_SECONDS = 30
_IDLE_CONNECTION_SECONDS = 120  # Longer than clients keep theirs, so none is closed under a request.


def create_app(policy: Policy, sessions: Sessions, settings: GatewaySettings) -> FastAPI:
    app = FastAPI(title="Tokentape", version=version("tokentape"), docs_url=None, redoc_url=None)
    app.router.routes += ModelRoutes(policy, sessions, settings).routes()

    async def require_admin(http: Request) -> None:
        access.require_admin(http.headers, settings.admin_key)

    for router in (session_routes(sessions, settings.advertise), policy_routes(policy, settings)):
        app.include_router(router, dependencies=[Depends(require_admin)])

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    for kind in (TokentapeError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(http: Request, cause: Exception) -> Response:
    if isinstance(cause, HTTPException):
        error: GatewayError = NotFound(f"There is no route {http.method} {http.url.path}.")
        return json_response(openai_error(error), cause.status_code)
    if isinstance(cause, RequestValidationError):
        cause = InvalidRequest(explain(cause.errors()))
    error = cause if isinstance(cause, GatewayError) else GatewayError(str(cause))
    return json_response(openai_error(error), error.status)


@contextlib.asynccontextmanager
async def running_gateway(settings: GatewaySettings, policy: Policy | None = None) -> AsyncIterator[str]:
    """Serve on the running event loop. Gives the gateway's address. A `policy` that is given stays the caller's."""
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(settings.host, settings.port))
        if policy is None:
            policy = await load_policy(settings)
            stack.push_async_callback(policy.pool.close)
        store = ShardWriter(settings.store)
        stack.push_async_callback(store.close)
        store.keep_model(policy.model.digest, policy.model.kept_files())
        sessions = Sessions(store, policy, settings.session_defaults, not settings.admin_key)
        stack.callback(asyncio.create_task(sessions.expire_idle_forever()).cancel)
        await stack.enter_async_context(_serving(create_app(policy, sessions, settings), listener))
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        yield f"http://{host}:{listener.getsockname()[1]}"


def _bind(host: str, port: int) -> socket.socket:
    """Bound before the model loads, so that a taken port is reported at once. It listens only afterwards."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise SetupError(f"Can't listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from None
    return listener


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals are the business of whoever owns the process.


@contextlib.asynccontextmanager
async def _serving(app: FastAPI, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    listener.listen(config.backlog)
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving
        await asyncio.gather(*server.server_state.tasks, return_exceptions=True)
