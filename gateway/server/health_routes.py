"""The routes that say, without a key, whether a gateway is alive and whether it can serve turns."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Response

from gateway.server.delivery import json_response

Problem = Callable[[], Awaitable[str | None]]
"""Gives the cause of a bad answer, or None for a good one."""


async def no_problem() -> None:
    """For a server that has no engine to wait for."""


def health_routes(why_unhealthy: Problem = no_problem, why_not_ready: Problem = no_problem) -> APIRouter:
    """`/live`, `/health` and `/ready`."""
    router = APIRouter()

    @router.get("/live", response_model=dict[str, str])
    async def live() -> Response:
        """200 whenever the process answers, also while it holds calls. Use it for a container's probes."""
        return _status(None)

    @router.get("/health", response_model=dict[str, str])
    async def health() -> Response:
        """200 from when turns can first be served, whatever happens later."""
        return _status(await why_unhealthy())

    @router.get("/ready", response_model=dict[str, str])
    async def ready() -> Response:
        """200 if a turn can be served now, and otherwise 503 with the cause."""
        return _status(await why_not_ready())

    return router


def _status(cause: str | None) -> Response:
    if cause:
        return json_response({"status": "unavailable", "cause": cause}, 503)
    return json_response({"status": "ok"})
