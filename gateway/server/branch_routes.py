"""The routes by which a front starts a session on one replica from a turn on another. They are no public API."""

from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from gateway.options import StartFrom
from gateway.server.bodies import body_of
from gateway.server.session_routes import Owner
from gateway.sessions.branches import Excerpt
from gateway.sessions.registry import SessionRegistry, no_such_session


class _Branch(msgspec.Struct):
    given: dict[str, Any]
    excerpt: Excerpt


def branch_routes(sessions: SessionRegistry) -> APIRouter:
    """One route reads the excerpt that a `start_from` names, and the other creates a session with it."""
    router = APIRouter(include_in_schema=False)

    @router.post("/branches/excerpt")
    async def read_excerpt(http: Request, owner: Owner = None) -> Response:
        start = await body_of(http, StartFrom)
        excerpt = await sessions.excerpt(start, owner)
        if excerpt is None:
            raise no_such_session(start.session)
        return Response(msgspec.json.encode(excerpt), media_type="application/json")

    @router.post("/branches", status_code=201)
    async def create_branch(http: Request, owner: Owner = None) -> dict[str, str]:
        branch = msgspec.json.decode(await http.body(), type=_Branch)  # It is as long as a stream, with its images.
        session_id, key = await sessions.create(branch.given, owner, branch.excerpt)
        return {"id": session_id, "api_key": key}

    return router
