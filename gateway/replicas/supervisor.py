"""The protocol of whatever runs the replicas, and restarts them."""

from dataclasses import replace
from typing import Protocol

from gateway.settings import GatewaySettings


class Supervisor(Protocol):
    """Keeps the replicas running, as local processes or as Ray actors."""

    async def start(self) -> None:
        """Start every replica, and raise if one can't. One that dies later is restarted on the same shard and port."""

    async def address(self, number: int) -> str:
        """The URL at which the front reaches a replica. It may change when the replica is restarted."""

    async def stop(self) -> None:
        """Stop every replica that was started, even if `start` failed."""


def replica_settings(settings: GatewaySettings, number: int) -> GatewaySettings:
    """Derive one replica's settings from the front's: it gets a port and a shard of its own.

    A replica starts paused and without engines. The front brings it up to date, after a restart too.
    """
    port = settings.port
    if port != 0:  # A front on any free port has replicas on any free ports.
        port += 1 + number
    shard = (settings.shard or 0) + number
    return replace(settings, port=port, shard=shard, workers=1, ray=False, advertise=None, is_replica=True)
