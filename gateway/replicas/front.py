"""The front: one address for the control routes of many replicas. No turn passes through it."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from importlib.util import find_spec

from gateway.errors import NotFound, SetupError
from gateway.replicas.fleet import Fleet
from gateway.replicas.health import FleetHealth
from gateway.replicas.local import LocalSupervisor
from gateway.replicas.routes import fleet_feeds, policy_routes, session_routes
from gateway.replicas.supervisor import Supervisor
from gateway.server.app import Extension, control_app
from gateway.server.feed_routes import feed_routes
from gateway.server.health_routes import health_routes
from gateway.server.listening import address, bind, serving
from gateway.server.shard_choice import warn_of_other_shards
from gateway.settings import GatewaySettings


@contextlib.asynccontextmanager
async def running_front(
    settings: GatewaySettings, extend: Extension | None = None, *, is_new_run: bool = False
) -> AsyncIterator[str]:
    """Start the replicas, serve their control routes on the running event loop, and give the front's address.

    `extend` may add routes to the front's app, as the viewer does. If it `is_new_run`, no saved pause or version holds.
    """
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(bind(settings.host, settings.port))
        supervisor = _supervisor(settings)
        fleet = Fleet(supervisor, settings)
        stack.push_async_callback(fleet.close)
        health = FleetHealth(fleet)
        routers = [
            session_routes(fleet, settings),
            policy_routes(fleet),
            feed_routes(fleet_feeds(fleet), settings.session_defaults),
        ]
        app = control_app(
            settings.admin_key, routers, extend, health_routes(health.why_unhealthy, health.why_not_ready)
        )
        app.state.why_not_ready = health.why_not_ready
        for path in ("/v1/{rest:path}", "/sessions/{session_id}/v1/{rest:path}"):
            app.add_api_route(path, _no_turns_here, methods=["GET", "POST"], include_in_schema=False)

        # The replicas begin to stop together with the front, so that a gateway which starts next waits for them.
        stopping = functools.cache(lambda: asyncio.ensure_future(supervisor.stop()))
        stack.push_async_callback(stopping)
        await supervisor.start()
        await fleet.start(is_new_run)
        warn_of_other_shards(settings.store, served=[(settings.shard or 0) + number for number in fleet.numbers])
        await stack.enter_async_context(serving(app, listener, settings.drain_timeout))
        stack.callback(stopping)
        stack.callback(fleet.stop_watching)
        yield address(listener, settings.host)


def _supervisor(settings: GatewaySettings) -> Supervisor:
    if not settings.ray:
        return LocalSupervisor(settings)
    if not find_spec("ray"):
        raise SetupError("--ray needs Ray: pip install 'tokentape[ray]'")
    from gateway.replicas.on_ray import RaySupervisor

    return RaySupervisor(settings)


async def _no_turns_here() -> None:
    raise NotFound("This gateway has several replicas. Create a session with POST /sessions, and call its base_url.")
