"""The front: one address for the control routes of many replicas. No turn passes through it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from importlib.util import find_spec

from gateway.errors import NotFound, SetupError
from gateway.replicas.fleet import Fleet
from gateway.replicas.local import LocalSupervisor
from gateway.replicas.routes import policy_routes, session_routes
from gateway.replicas.supervisor import Supervisor
from gateway.server.app import Extension, control_app
from gateway.server.listening import address, bind, serving
from gateway.settings import GatewaySettings


@contextlib.asynccontextmanager
async def running_front(settings: GatewaySettings, extend: Extension | None = None) -> AsyncIterator[str]:
    """Start the replicas, serve their control routes on the running event loop, and give the front's address.

    `extend` may add routes to the front's app, as the viewer does.
    """
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(bind(settings.host, settings.port))
        supervisor = _supervisor(settings)
        fleet = Fleet(supervisor, settings)
        stack.push_async_callback(fleet.close)
        app = control_app(settings.admin_key, [session_routes(fleet, settings), policy_routes(fleet)], extend)
        for path in ("/v1/{rest:path}", "/sessions/{session_id}/v1/{rest:path}"):
            app.add_api_route(path, _no_turns_here, methods=["GET", "POST"], include_in_schema=False)
        stack.push_async_callback(supervisor.stop)
        await supervisor.start()
        await fleet.start()
        for number in fleet.numbers:
            watching = asyncio.create_task(fleet.watch(number))
            stack.callback(watching.cancel)
        await stack.enter_async_context(serving(app, listener, settings.drain_timeout))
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
