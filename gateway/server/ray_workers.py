"""Workers as Ray actors, dealt out over the nodes. Ray restarts one on its node, or elsewhere if that node is gone."""

import asyncio
import contextlib
import os
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gateway import logs
from gateway.errors import SetupError
from gateway.process import raise_the_file_limit
from gateway.server.app import running_worker
from gateway.server.connections import bind
from gateway.settings import GatewaySettings, is_loopback
from recorder.errors import TokentapeError
from recorder.files import is_uri
from recorder.threads import ServerThread

_LOOK_SECONDS = 0.5


class _Actor:
    """A worker. Ray restarts an actor by running its constructor again, so that is where it starts to serve."""

    def __init__(self, settings: GatewaySettings, token: str, number: int) -> None:
        logs.configure(settings.log_format, number)
        raise_the_file_limit()
        self._thread = ServerThread("tokentape-gateway")
        self._url, _ = self._thread.enter(running_worker(settings, token))

    def address(self) -> str:
        return self._url.replace("//0.0.0.0:", f"//{ray.util.get_node_ip_address()}:")

    def close(self) -> None:
        self._thread.close()


def _free_port(host: str) -> int:
    with bind(host, 0) as listener:
        return int(listener.getsockname()[1])


class RayWorker:
    """Runs the worker with this `number` as an actor on one of the running cluster's `nodes`."""

    def __init__(self, settings: GatewaySettings, number: int, nodes: list[str]) -> None:
        self.token = secrets.token_hex(16)
        self._settings = replace(settings, store=settings.store.absolute())
        if settings.archive and not is_uri(settings.archive):
            self._settings = replace(self._settings, archive=str(Path(settings.archive).absolute()))
        self._number = number
        self._node = NodeAffinitySchedulingStrategy(nodes[number % len(nodes)], soft=True)
        self._actor: Any = None
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start the actor, and wait until it serves."""
        settings = self._settings
        # A trainer's job may have reserved every CPU. But Ray restarts an actor that asks for nothing on any node.
        place = {"num_cpus": 0, "memory": 256 << 20, "scheduling_strategy": self._node}
        port = settings.port or await ray.remote(_free_port).options(**place).remote(settings.host)
        actor = ray.remote(_Actor).options(max_restarts=-1, max_task_retries=-1, **place)
        self._actor = actor.remote(replace(settings, port=port), self.token, self._number)
        try:
            self._url = str(await self._actor.address.remote())
        except ray.exceptions.RayError as error:
            raise TokentapeError(f"Worker {self._number} can't start. {str(error).strip().splitlines()[-1]}") from None
        self._following = asyncio.create_task(self._follow_moves())

    def url(self) -> str:
        """Where it serves now. That changes if Ray moves the actor to another node."""
        return self._url

    async def stop(self) -> None:
        """Let it drain and close its shard, and then end its actor."""
        if self._following:
            self._following.cancel()
        if self._actor:
            with contextlib.suppress(ray.exceptions.RayError):
                await self._actor.close.options(max_task_retries=0).remote()
            ray.kill(self._actor)

    async def _follow_moves(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            with contextlib.suppress(ray.exceptions.RayError):
                self._url = str(await self._actor.address.remote())


def nodes_for(settings: GatewaySettings) -> list[str]:
    """The nodes' ids, in an order that outlasts a restart of the cluster, so that each worker finds its shard again."""
    if not ray.is_initialized():
        try:
            ray.init(address=os.environ.get("RAY_ADDRESS", "auto"))
        except ConnectionError:
            raise SetupError("There is no Ray cluster to join. Run `ray start`, or set RAY_ADDRESS.") from None
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
    if is_loopback(settings.host) and len({node["NodeManagerAddress"] for node in nodes}) > 1:
        raise SetupError("Workers on other machines can't be reached on loopback. Give --host 0.0.0.0.")
    return [node["NodeID"] for node in nodes]
