"""Whether a front can serve turns, which is whether its replicas can."""

import asyncio

import msgspec

from gateway.errors import ReplicaUnavailable
from gateway.replicas.fleet import Fleet

_ANSWER_SECONDS = 2


class FleetHealth:
    """The causes that a front's `/health` and `/ready` give."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._has_been_healthy = False

    async def why_unhealthy(self) -> str | None:
        """None from when every replica has first had an engine, even if one is restarted later."""
        if self._has_been_healthy:
            return None
        cause = await self._first_cause("/health")
        if not cause:
            self._has_been_healthy = True
        return cause

    async def why_not_ready(self) -> str | None:
        """None if every replica can serve a turn now. A session can be on any of them."""
        return await self._first_cause("/ready")

    async def _first_cause(self, path: str) -> str | None:
        causes = await asyncio.gather(*(self._cause(number, path) for number in self._fleet.numbers))
        return next(filter(None, causes), None)

    async def _cause(self, number: int, path: str) -> str | None:
        try:
            answer = await asyncio.wait_for(self._fleet.call(number, "GET", path), _ANSWER_SECONDS)
        except (ReplicaUnavailable, TimeoutError):
            return f"Replica {number} doesn't answer. It may be restarting."
        if answer.status == 200:
            return None
        return f"Replica {number}: {msgspec.json.decode(answer.body).get('cause', 'Its log has the cause.')}"
