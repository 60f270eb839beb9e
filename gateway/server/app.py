"""Puts a policy, a store and the routes together, and serves them."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from gateway.apis.wire import openai_error
from gateway.errors import GatewayError, InvalidRequest, NotFound
from gateway.feeds.feeds import Feeds, current_version
from gateway.feeds.shard_log import ShardLog
from gateway.options import explain
from gateway.policy.loading import load_policy
from gateway.policy.policy import Policy
from gateway.server import access
from gateway.server.branch_routes import branch_routes
from gateway.server.budget import BodyBudget
from gateway.server.continuity import carried_over
from gateway.server.delivery import error_response, json_response
from gateway.server.feed_routes import feed_routes, log_routes
from gateway.server.health_routes import health_routes
from gateway.server.listening import address, bind, serving
from gateway.server.model_routes import ModelRoutes
from gateway.server.policy_routes import policy_routes
from gateway.server.session_routes import session_routes
from gateway.server.shard_choice import open_writer, warn_of_other_shards
from gateway.sessions.registry import SessionRegistry
from gateway.sessions.sweeper import sweep_forever
from gateway.settings import GatewaySettings
from recorder.errors import StoreError, TokentapeError

Extension = Callable[[FastAPI], object]
"""Adds routes from a package above this one."""


def control_app(
    admin_key: str | None, routers: Iterable[APIRouter], extend: Extension | None, health: APIRouter | None = None
) -> FastAPI:
    """An app with `routers` behind the admin key and the `health` routes before it. Errors come in OpenAI's shape."""
    app = FastAPI(title="Tokentape", version=version("tokentape"), docs_url=None, redoc_url=None)
    app.state.model = None
    app.state.why_not_ready = None
    app.state.body_budget = BodyBudget()

    async def require_admin(http: Request) -> None:
        access.require_admin(http.headers, admin_key)

    for router in routers:
        app.include_router(router, dependencies=[Depends(require_admin)])
    app.include_router(health or health_routes())

    for kind in (TokentapeError, ClientDisconnect, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    if extend:
        extend(app)
    return app


def create_app(
    policy: Policy, sessions: SessionRegistry, settings: GatewaySettings, extend: Extension | None = None
) -> ASGIApp:
    """All the routes of one gateway: the harness's, the trainer's, and those that `extend` adds."""
    log = ShardLog(sessions, policy.pool.holds)
    watching = APIRouter()

    @watching.get("/metrics")
    async def metrics() -> Response:
        with contextlib.suppress(StoreError):  # The other metrics are needed most when the store is in trouble.
            await log.update_metrics()
        return Response(sessions.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def why_unhealthy() -> str | None:
        return None if policy.pool.has_had_an_engine else policy.why_not_serving

    async def why_not_ready() -> str | None:
        return sessions.store.problem or policy.why_not_serving

    routers = [session_routes(sessions, policy, settings.advertise), policy_routes(policy, settings), watching]
    if settings.is_replica:
        routers += [log_routes(log), branch_routes(sessions)]
    else:
        routers.append(feed_routes(_own_feeds(log, policy), settings.session_defaults))
    app = control_app(settings.admin_key, routers, extend, health_routes(why_unhealthy, why_not_ready))
    app.state.model = policy.model
    app.state.why_not_ready = why_not_ready
    app.state.body_budget = BodyBudget(settings.max_body_mib << 20)
    return ModelRoutes(policy, sessions, settings, app.state.body_budget).in_front_of(app)


def _own_feeds(log: ShardLog, policy: Policy) -> Feeds:
    async def version() -> int | None:
        return current_version(policy.pool.version, [engine.version for engine in policy.pool.engines.values()])

    return Feeds([log], lambda _: log, version, lambda: policy.pool.holds.is_stopping)


async def _error_response(http: Request, cause: Exception) -> Response:
    if isinstance(cause, HTTPException):
        error: GatewayError = NotFound(f"There is no route {http.method} {http.url.path}.")
        return json_response(openai_error(error), cause.status_code)
    if isinstance(cause, RequestValidationError):
        cause = InvalidRequest(explain(cause.errors()))
    error = cause if isinstance(cause, GatewayError) else GatewayError(str(cause))
    return error_response(openai_error(error), error)


@contextlib.asynccontextmanager
async def running_gateway(
    settings: GatewaySettings,
    policy: Policy | None = None,
    *,
    extend: Extension | None = None,
    listener: socket.socket | None = None,
    is_new_run: bool = False,
) -> AsyncIterator[str]:
    """Serve on the running event loop for as long as the block lasts. Gives the gateway's address.

    Args:
        settings: What to serve, where, and into which store.
        policy: One that is already loaded. It stays the caller's to close.
        extend: Adds routes, such as the viewer's.
        listener: A socket that is already bound, in place of the settings' host and port.
        is_new_run: It continues no earlier gateway: any free shard will do, and no saved pause or version holds.
    """
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listener or bind(settings.host, settings.port))
        if policy is None:
            policy = await load_policy(settings)
            stack.push_async_callback(policy.close)
        store = await open_writer(settings, is_new_run)
        stack.push_async_callback(store.close)
        if not settings.is_replica:
            warn_of_other_shards(settings.store, served=[store.number])
        policy.pool.stagger(store.number)
        store.keep_model(policy.model.digest, policy.model.kept_files())
        await stack.enter_async_context(carried_over(policy.pool, store, settings, restores_pause=not is_new_run))
        sessions = SessionRegistry(store, policy, settings)
        for chore in (sweep_forever(sessions, policy.pool.holds), sessions.metrics.watch_the_loop()):
            stack.callback(asyncio.create_task(chore).cancel)
        if settings.archive:
            from gateway.server.shipper import shipping  # It brings pyarrow, which no other gateway needs.

            await stack.enter_async_context(shipping(settings.archive, store, sessions.metrics))
        app = create_app(policy, sessions, settings, extend)
        await stack.enter_async_context(serving(app, listener, settings.drain_timeout))
        stack.callback(store.announce_stop)
        stack.callback(policy.pool.holds.stop)
        yield address(listener, settings.host)
