"""Starts what a gateway's settings describe: a coordinator with one worker in its process, or several in theirs."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from typing import Any, Self

from gateway.backends.base import Backend
from gateway.control.coordinator import Coordinator
from gateway.process import raise_the_file_limit
from gateway.server.app import Extension, running_gateway
from gateway.server.loading import load_policy
from gateway.server.workers import dismiss_orphans, running_coordinator
from gateway.settings import GatewaySettings
from recorder.terms import DEFAULT_POLICY
from recorder.threads import ServerThread


@contextlib.asynccontextmanager
async def running_server(settings: GatewaySettings, extend: Extension) -> AsyncIterator[str]:
    """Serve as `tokentape serve` does, going on with the store's run. `extend` adds routes. Gives the address."""
    if not settings.has_workers:
        await dismiss_orphans(settings.store)
    async with (running_coordinator if settings.has_workers else running_gateway)(settings, extend=extend) as url:
        yield url


class BackgroundGateway:
    """A gateway inside another program, on a thread and an event loop of its own, which that program can't stall."""

    url: str

    def __init__(self) -> None:
        self._thread = ServerThread("tokentape-gateway")
        self._run: Coordinator | None = None

    @classmethod
    def start(cls, settings: GatewaySettings, own_engines: Mapping[str, Backend] | None = None) -> Self:
        """Start serving. `own_engines` are backends that have no address, by the names to record."""
        raise_the_file_limit()
        gateway = cls()
        gateway.url = gateway._thread.enter(gateway._running(settings, own_engines))
        return gateway

    @property
    def has_workers(self) -> bool:
        """Whether turns are served by other processes."""
        return self._run is None

    def load_weights(self, source: str | Mapping[str, Any], version: str) -> Future[None]:
        """Give the embedded engine a folder or a state dict. A gateway with workers has no such engine."""

        async def load() -> None:
            assert self._run
            await self._run.evaluations.finish_first(DEFAULT_POLICY, _never)
            await self._run.links.serving[0].worker.policy.load_weights(source, version)
            await self._run.policy.note_weights(version)

        return self._thread.submit(load())

    def close(self) -> None:
        """Stop serving, once the running requests are done."""
        self._thread.close()

    @contextlib.asynccontextmanager
    async def _running(
        self, settings: GatewaySettings, own_engines: Mapping[str, Backend] | None
    ) -> AsyncIterator[str]:
        def keep(run: Coordinator) -> None:
            self._run = run

        # A program that starts again is a new run, which no earlier pause should hold, unless it names its shard.
        is_new_run = settings.shard is None
        if settings.has_workers and not own_engines:
            async with running_coordinator(settings, is_new_run=is_new_run, workers_outlive_it=False) as url:
                yield url
            return
        policy = await load_policy(settings, own_engines)
        try:
            async with running_gateway(settings, policy, is_new_run=is_new_run, on_coordinator=keep) as url:
                yield url
        finally:
            await policy.close()


async def _never() -> bool:
    return False
