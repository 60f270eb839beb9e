"""Starts what a gateway's settings describe: one gateway, or replicas behind a front."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

from gateway.backends.base import Backend
from gateway.policy.loading import load_policy
from gateway.policy.policy import Policy
from gateway.replicas.front import running_front
from gateway.runtime.process import raise_the_file_limit
from gateway.runtime.threads import ServerThread
from gateway.server.app import running_gateway
from gateway.settings import GatewaySettings


@dataclass(frozen=True, slots=True)
class BackgroundGateway:
    """A gateway inside another program, on a thread and an event loop of its own, which that program can't stall."""

    url: str
    _thread: ServerThread
    _policy: Policy | None
    """None behind a front, where each replica has its own."""

    @classmethod
    def start(cls, settings: GatewaySettings, own_engines: Mapping[str, Backend] | None = None) -> Self:
        """Start serving. `own_engines` are backends that have no address, by the names to record."""
        raise_the_file_limit()
        thread = ServerThread("tokentape-gateway")
        url, policy = thread.enter(_running(settings, own_engines))
        return cls(url, thread, policy)

    @property
    def has_replicas(self) -> bool:
        """Whether turns are served by other processes."""
        return self._policy is None

    def load_weights(self, source: str | Mapping[str, Any], version: str) -> Future[None]:
        """Give the embedded engine a folder or a state dict. A gateway with replicas has no such engine."""
        assert self._policy
        return self._thread.submit(self._policy.load_weights(source, version))

    def close(self) -> None:
        """Stop serving, once the running requests are done."""
        self._thread.close()


@contextlib.asynccontextmanager
async def _running(
    settings: GatewaySettings, own_engines: Mapping[str, Backend] | None
) -> AsyncIterator[tuple[str, Policy | None]]:
    # A program that starts again is a new run, which no earlier pause should hold, unless it names its shard.
    is_new_run = settings.shard is None
    if settings.has_replicas and not own_engines:
        async with running_front(settings, is_new_run=is_new_run) as url:
            yield url, None
        return
    policy = await load_policy(settings, own_engines)
    try:
        async with running_gateway(settings, policy, is_new_run=is_new_run) as url:
            yield url, policy
    finally:
        await policy.close()
