"""Replicas as Ray actors, dealt out over the nodes. Ray restarts one on its node, or elsewhere if that node is gone."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gateway.errors import SetupError
from gateway.replicas.supervisor import replica_settings
from gateway.runtime import logs
from gateway.runtime.process import raise_the_file_limit
from gateway.runtime.threads import ServerThread
from gateway.server.app import running_gateway
from gateway.server.listening import bind
from gateway.settings import GatewaySettings, is_loopback
from recorder.errors import TokentapeError
from recorder.uris import is_uri


class _Actor:
    """A replica. Ray restarts an actor by running its constructor again, so that is where it starts to serve."""

    def __init__(self, settings: GatewaySettings, number: int) -> None:
        logs.configure(settings.log_format, number)
        raise_the_file_limit()
        self._thread = ServerThread("tokentape-gateway")
        self._url = self._thread.enter(running_gateway(settings))

    def address(self) -> str:
        return self._url.replace("//0.0.0.0:", f"//{ray.util.get_node_ip_address()}:")

    def close(self) -> None:
        self._thread.close()


def _free_port(host: str) -> int:
    with bind(host, 0) as listener:
        return int(listener.getsockname()[1])


class RaySupervisor:
    """Runs each replica as an actor on the Ray cluster that is already running."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = replace(settings, store=settings.store.absolute())
        if settings.archive and not is_uri(settings.archive):
            self._settings = replace(self._settings, archive=str(Path(settings.archive).absolute()))
        self._actors: list[Any] = []

    async def start(self) -> None:
        """Deal the actors out over the nodes, and wait until each serves."""
        nodes = await asyncio.to_thread(_nodes)
        if is_loopback(self._settings.host) and len({node["NodeManagerAddress"] for node in nodes}) > 1:
            raise SetupError("Replicas on other machines can't be reached on loopback. Give --host 0.0.0.0.")
        for number in range(self._settings.workers):
            settings = replica_settings(self._settings, number)
            node = NodeAffinitySchedulingStrategy(nodes[number % len(nodes)]["NodeID"], soft=True)
            # A trainer's job may have reserved every CPU. But Ray restarts an actor that asks for nothing on any node.
            place = {"num_cpus": 0, "memory": 256 << 20, "scheduling_strategy": node}
            port = settings.port or await ray.remote(_free_port).options(**place).remote(settings.host)
            actor = ray.remote(_Actor).options(max_restarts=-1, max_task_retries=-1, **place)
            self._actors.append(actor.remote(replace(settings, port=port), number))
        await asyncio.gather(*map(self.address, range(len(self._actors))))

    async def address(self, number: int) -> str:
        """Where a replica serves now. It changes if Ray moves the actor to another node."""
        try:
            return str(await self._actors[number].address.remote())
        except ray.exceptions.RayError as error:
            raise TokentapeError(f"Replica {number} can't start. {str(error).strip().splitlines()[-1]}") from None

    async def stop(self) -> None:
        """Let each replica drain and close its shard, and then end its actor."""
        closing = [actor.close.options(max_task_retries=0).remote() for actor in self._actors]
        await asyncio.gather(*closing, return_exceptions=True)
        for actor in self._actors:
            ray.kill(actor)


def _nodes() -> list[dict[str, Any]]:
    """In an order that outlasts a restart of the cluster, so that each replica finds its shard again."""
    if not ray.is_initialized():
        try:
            ray.init(address=os.environ.get("RAY_ADDRESS", "auto"))
        except ConnectionError:
            raise SetupError("There is no Ray cluster to join. Run `ray start`, or set RAY_ADDRESS.") from None
    return sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
