"""Puts a coordinator, a worker or both together with their routes, and serves them."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from gateway.apis.wire import openai_error
from gateway.control.coordinator import Coordinator
from gateway.control.links import Link
from gateway.control.tables import Tables, run_path
from gateway.control.worker import TOKEN_HEADER, Worker, answer_remote_call, require_token
from gateway.errors import GatewayError, InvalidRequest, NotFound
from gateway.options import explain
from gateway.scheduler.policy import Policy
from gateway.server.admission import BodyBudget
from gateway.server.connections import address, bind, mark_admitted, serving
from gateway.server.control_routes import control_routes
from gateway.server.delivery import error_response, json_response
from gateway.server.headers import require_admin
from gateway.server.loading import load_policy
from gateway.server.model_routes import ModelRoutes
from gateway.server.shard_choice import (
    open_left_over,
    open_writer,
    shards_of_run,
    wait_until_free,
    warn_of_other_shards,
)
from gateway.sessions.registry import SessionRegistry
from gateway.settings import GatewaySettings
from recorder.errors import TokentapeError
from recorder.store.writer import ShardWriter
from recorder.terms import DEFAULT_POLICY

Extension = Callable[[FastAPI], object]
"""Adds routes from a package above this one."""

Problem = Callable[[], Awaitable[str | None]]
"""Gives the cause of a bad answer, or None for a good one."""


def control_app(
    admin_key: str | None, routers: Iterable[APIRouter], extend: Extension | None, health: APIRouter | None = None
) -> FastAPI:
    """An app with `routers` behind the admin key and the `health` routes before it. Errors come in OpenAI's shape."""
    app = FastAPI(title="Tokentape", version=version("tokentape"), docs_url=None, redoc_url=None)
    app.state.model = None
    app.state.why_not_ready = None
    app.state.body_budget = BodyBudget()

    async def admins_only(http: Request) -> None:
        require_admin(http.headers, admin_key)

    for router in routers:
        app.include_router(router, dependencies=[Depends(admins_only)])
    app.include_router(health or _health_routes())

    for kind in (TokentapeError, ClientDisconnect, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    if extend:
        extend(app)
    return app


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
    is_new_run: bool = False,
    on_coordinator: Callable[[Coordinator], object] = lambda _: None,
) -> AsyncIterator[str]:
    """Serve a coordinator and its one worker on the running event loop, while the block lasts. Gives the address.

    Args:
        settings: What to serve, where, and into which store.
        policy: One that is already loaded. It stays the caller's to close.
        extend: Adds routes, such as the viewer's.
        is_new_run: It continues no earlier gateway: any free shard will do, and no saved pause or version holds.
        on_coordinator: Is given the coordinator, for a program that loads weights without HTTP.
    """
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(bind(settings.host, settings.port))
        if policy is None:
            policy = await load_policy(settings)
            stack.push_async_callback(policy.close)
        store = await open_writer(settings, is_new_run)
        worker = await stack.enter_async_context(_keeping(store, policy, settings))
        path = run_path(settings.store, store.number)
        await wait_until_free(path)
        tables = Tables(path, settings.take_over)
        stack.push_async_callback(tables.close)
        shards = shards_of_run(settings, tables, store.number, store.last_address)
        links = [Link(store.number, worker)]
        run = await stack.enter_async_context(coordinating(tables, links, shards, settings, is_new_run))
        worker.sessions.admitting = run.sessions.admitting_unasked
        on_coordinator(run)
        app = coordinators_app(run, settings, extend)
        app.state.model = policy.model
        await stack.enter_async_context(_serving_turns(worker, app, listener, settings))
        stack.callback(run.feeds.stop)
        yield address(listener, settings.host)


@contextlib.asynccontextmanager
async def running_worker(
    settings: GatewaySettings, token: str, listener: socket.socket | None = None
) -> AsyncIterator[tuple[str, Worker]]:
    """Serve a worker for a coordinator in another process, which shows `token`. It is paused until it has orders."""
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(listener or bind(settings.host, settings.port))
        policy = await load_policy(settings)
        stack.push_async_callback(policy.close)
        policy.await_orders()
        worker = await stack.enter_async_context(_keeping(await open_writer(settings, False), policy, settings))

        async def answer_coordinator(http: Request) -> Response:
            require_token(http.headers.get(TOKEN_HEADER, ""), token)
            mark_admitted(http.scope)
            status, body = await answer_remote_call(worker, http.path_params["method"], await http.body())
            return Response(body, status)

        async def why_unhealthy() -> str | None:
            return (await worker.status(DEFAULT_POLICY)).why_unhealthy

        async def why_not_ready() -> str | None:
            return (await worker.status(DEFAULT_POLICY)).why_not_ready

        app = control_app(settings.admin_key, [], None, _health_routes(why_unhealthy, why_not_ready))
        app.router.routes.insert(0, Route("/worker/{method}", answer_coordinator, methods=["POST"]))
        await stack.enter_async_context(_serving_turns(worker, app, listener, settings))
        yield address(listener, settings.host), worker


@contextlib.asynccontextmanager
async def coordinating(
    tables: Tables, links: list[Link], shards: list[int], settings: GatewaySettings, is_new_run: bool
) -> AsyncIterator[Coordinator]:
    """Run a coordinator over these workers. It keeps those of the run's `shards` that none of them has."""
    async with contextlib.AsyncExitStack() as stack:
        for number in sorted(set(shards) - {link.shard for link in links}):
            if store := await open_left_over(settings, number):
                worker = await stack.enter_async_context(_keeping(store, None, settings))
                links = [*links, Link(number, worker, serves_turns=False)]
        warn_of_other_shards(settings.store, served=[link.shard for link in links])
        run = Coordinator(tables, links, settings)
        await stack.enter_async_context(run.running(settings, is_new_run))
        yield run


def coordinators_app(run: Coordinator, settings: GatewaySettings, extend: Extension | None) -> FastAPI:
    """The control routes, the health routes, and those that `extend` adds."""
    health = _health_routes(run.policy.why_unhealthy, run.policy.why_not_ready)
    app = control_app(settings.admin_key, control_routes(run, settings), extend, health)
    app.state.why_not_ready = run.policy.why_not_ready
    return app


@contextlib.asynccontextmanager
async def _keeping(store: ShardWriter, policy: Policy | None, settings: GatewaySettings) -> AsyncIterator[Worker]:
    """Keep a shard's sessions, its clock and its archive going while the block lasts, and then close the shard."""
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(store.close)
        if policy:
            policy.pool.stagger(store.number)
            store.keep_model(policy.model.digest, policy.model.kept_files())
        sessions = SessionRegistry(store, policy, settings)
        stack.push_async_callback(sessions.beat)
        for chore in (sessions.keep_up(), sessions.metrics.watch_the_loop()):
            stack.callback(asyncio.create_task(chore).cancel)
        if settings.archive:
            from gateway.server.shipper import shipping  # It brings pyarrow, which no other gateway needs.

            await stack.enter_async_context(shipping(settings.archive, store, sessions.metrics))
        yield Worker(sessions, policy, settings)


@contextlib.asynccontextmanager
async def _serving_turns(
    worker: Worker, app: FastAPI, listener: socket.socket, settings: GatewaySettings
) -> AsyncIterator[None]:
    """Serve the model routes in front of an app's."""
    app.state.body_budget = BodyBudget(settings.max_body_mib << 20)
    routes = ModelRoutes(worker.policy, worker.sessions, settings, app.state.body_budget)
    async with contextlib.aclosing(routes.helpers), serving(routes.in_front_of(app), listener, settings.drain_timeout):
        try:
            yield
        finally:
            for policy in worker.policy.with_others():
                policy.holds.stop()
            worker.sessions.store.announce_stop()


async def _no_problem() -> None:
    """For a server that has no engine to wait for."""


def _health_routes(why_unhealthy: Problem = _no_problem, why_not_ready: Problem = _no_problem) -> APIRouter:
    """`/live`, `/health` and `/ready`."""
    router = APIRouter()

    @router.get("/live", response_model=dict[str, str])
    async def live() -> Response:
        """200 whenever the process answers, also while it holds calls. Use it for a container's probes."""
        return _status(None)

    @router.get("/health", response_model=dict[str, str])
    async def health() -> Response:
        """200 from when turns can first be served, whatever happens later."""
        return _status(await why_unhealthy())

    @router.get("/ready", response_model=dict[str, str])
    async def ready() -> Response:
        """200 if a turn can be served now, and otherwise 503 with the cause."""
        return _status(await why_not_ready())

    return router


def _status(cause: str | None) -> Response:
    if cause:
        return json_response({"status": "unavailable", "cause": cause}, 503)
    return json_response({"status": "ok"})
