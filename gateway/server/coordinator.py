"""A coordinator with workers in other processes. It has the control routes, and no turn passes through it."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import aiohttp

from gateway.control.links import Link
from gateway.control.policy import all_to_the_end
from gateway.control.tables import Tables, run_path
from gateway.control.worker import remote_worker
from gateway.errors import NotFound, SetupError
from gateway.server.app import Extension, coordinating, coordinators_app
from gateway.server.connections import address, bind, serving
from gateway.server.local_workers import LocalWorker, dismiss_orphans
from gateway.server.shard_choice import shards_of_run, wait_until_free
from gateway.settings import GatewaySettings
from recorder.store import schema, shard_files

if TYPE_CHECKING:
    from gateway.server.ray_workers import RayWorker


@contextlib.asynccontextmanager
async def running_coordinator(
    settings: GatewaySettings,
    extend: Extension | None = None,
    *,
    is_new_run: bool = False,
    workers_outlive_it: bool = True,
) -> AsyncIterator[str]:
    """Start the workers, serve their coordinator on the running event loop, and give its address.

    `extend` may add routes to its app, as the viewer does. If it `is_new_run`, no saved pause or version holds.
    """
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(bind(settings.host, settings.port))
        first = settings.shard or 0
        path = run_path(settings.store, first)
        await wait_until_free(path)
        tables = Tables(path, settings.take_over)
        stack.push_async_callback(tables.close)
        timeout = aiohttp.ClientTimeout(sock_connect=10)
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
        stack.push_async_callback(http.close)

        workers = await _supervised(settings, tables, http, workers_outlive_it)
        await dismiss_orphans(settings.store, path, but=() if settings.ray else workers)
        shards = shards_of_run(
            settings, tables, first, shard_files.last_address(schema.shard_path(settings.store, first))
        )
        # The workers begin to stop together with their coordinator, so that a gateway which starts next waits for them.
        stopping = functools.cache(lambda: asyncio.gather(*(worker.stop() for worker in workers.values())))
        stack.push_async_callback(stopping)
        await all_to_the_end(worker.start() for worker in workers.values())
        links = [
            Link(shard, remote_worker(http, each.url, each.token, f"Worker {number}"), url=each.url)
            for number, (shard, each) in enumerate(workers.items())
        ]
        for link in links:
            link.path = None if settings.ray else schema.shard_path(settings.store, link.shard)
        run = await stack.enter_async_context(coordinating(tables, links, shards, settings, is_new_run))
        app = coordinators_app(run, settings, extend)
        for route in ("/v1/{rest:path}", "/sessions/{session_id}/v1/{rest:path}"):
            app.add_api_route(route, _no_turns_here, methods=["GET", "POST"], include_in_schema=False)
        await stack.enter_async_context(serving(app, listener, settings.drain_timeout))
        stack.callback(stopping)
        stack.callback(run.feeds.stop)
        stack.callback(tables.announce_stop)
        yield address(listener, settings.host)


async def _supervised(
    settings: GatewaySettings, tables: Tables, http: aiohttp.ClientSession, outlives_us: bool
) -> "dict[int, LocalWorker | RayWorker]":
    """The workers, by their shards. On Ray, a shard on another node keeps its worker although it gets no sessions."""
    first = settings.shard or 0
    shards = list(range(first, first + settings.workers))
    if not settings.ray:
        return {each: LocalWorker(_settings_for(settings, each), tables.path, http, outlives_us) for each in shards}
    if not find_spec("ray"):
        raise SetupError("--ray needs Ray: pip install 'tokentape[ray]'")
    from gateway.server.ray_workers import RayWorker, nodes_for

    known = [number for (number,) in tables.read("SELECT DISTINCT number FROM shards WHERE number > ?", shards[-1])]
    shards += [number for number in sorted(known) if not schema.shard_path(settings.store, number).exists()]
    nodes = await asyncio.to_thread(nodes_for, settings)
    return {each: RayWorker(_settings_for(settings, each), each - first, nodes) for each in shards}


def _settings_for(settings: GatewaySettings, shard: int) -> GatewaySettings:
    """A worker has a port of its own. With a coordinator on any free port, that is any free one too."""
    port = settings.port and settings.port + 1 + shard - (settings.shard or 0)
    return replace(settings, port=port, shard=shard, workers=1, ray=False, advertise=None)


async def _no_turns_here() -> None:
    raise NotFound("This gateway has several workers. Create a session with POST /sessions, and call its base_url.")
