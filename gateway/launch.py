"""A gateway inside another program, on a thread and an event loop of its own, which that program can't stall."""

import contextlib
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from gateway.backends.base import Backend
from gateway.policy.policy import load_policy
from gateway.replicas.front import running_front
from gateway.runtime.threads import LoopThread
from gateway.server.app import running_gateway
from gateway.settings import GatewaySettings


class BackgroundGateway:
    """It serves as soon as it is made. `engines` are backends that have no address, by the name to record."""

    def __init__(self, settings: GatewaySettings, engines: Mapping[str, Backend] | None = None) -> None:
        self._thread = LoopThread("tokentape-gateway")
        self._stack = contextlib.AsyncExitStack()
        self._is_closed = False
        self.has_replicas = settings.has_replicas
        try:
            self.url = self._thread.submit(self._start(settings, engines)).result()
        except BaseException:
            self.close()
            raise
        # Left open, its shard would look like that of a crash. This hook runs while threads can still be used.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]

    def load_weights(self, source: str | Mapping[str, Any], version: str) -> Future[None]:
        return self._thread.submit(self._policy.load_weights(source, version))

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            try:
                self._thread.submit(self._stack.aclose()).result()
            finally:
                self._thread.stop()

    async def _start(self, settings: GatewaySettings, engines: Mapping[str, Backend] | None) -> str:
        if settings.has_replicas and not engines:
            return await self._stack.enter_async_context(running_front(settings))
        self._policy = await load_policy(settings, engines)
        self._stack.push_async_callback(self._policy.pool.close)
        return await self._stack.enter_async_context(running_gateway(settings, self._policy))
