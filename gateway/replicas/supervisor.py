"""The protocol of whatever runs the replicas, and restarts them."""

from dataclasses import replace
from typing import Protocol

from gateway.settings import GatewaySettings


class Supervisor(Protocol):
    async def start(self) -> None:
        """Raises if a replica can't start. A later death is mended by a restart on the same shard and port."""

    async def address(self, number: int) -> str: ...

    async def stop(self) -> None: ...


def replica_settings(settings: GatewaySettings, number: int) -> GatewaySettings:
    """A replica starts paused and without engines. The front brings it up to date, after a restart too."""
    port = settings.port and settings.port + 1 + number
    shard = (settings.shard or 0) + number
    return replace(settings, port=port, shard=shard, workers=1, ray=False, advertise=None, is_replica=True)
