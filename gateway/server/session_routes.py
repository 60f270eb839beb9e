"""The routes with which a trainer creates, finishes and reads sessions."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from msgspec.structs import replace
from pydantic import BaseModel, Field

from gateway.errors import NotFound
from gateway.options import SESSION_ID, Finish, NewSession
from gateway.policy.policy import Policy
from gateway.server.bodies import body_of, json_object, takes
from gateway.server.trajectories import trajectory_response
from gateway.sessions.registry import SessionRegistry
from recorder.images import media_type
from recorder.terms import GroupState, Outcome, Split


class Created(BaseModel):
    """A new session. Give the agent its `base_url` and `api_key`."""

    id: str
    base_url: str
    api_key: str
    context_length: int | None = None
    """For a harness that has to be told: the model's, or a lower `max_stream_tokens`. None if neither is known."""


class Finished(BaseModel):
    """A session's verdict."""

    id: str
    outcome: Outcome
    reason: str | None
    reward: float | None


class Clock(BaseModel):
    """The time since a session's creation that its time limit isn't charged for, and whether that is growing now."""

    uncharged_seconds: float
    is_stopped: bool
    is_interrupted: bool
    """The gateway has gone away since the session's last request, or is stopping."""
    last_fault: str | None


class Listed(Finished):
    """A session without its turns."""

    group: str | None
    created_at: float
    metadata: dict[str, Any]
    counters: dict[str, int]
    task: str | None
    split: Split
    group_size: int | None
    group_state: GroupState | None
    rewards: dict[str, float]


class SessionPage(BaseModel):
    """Sessions in the order of their ids. Pass `next` as `after` to get the following page."""

    sessions: list[Listed]
    next: str | None


class _Paging(BaseModel):
    group: str | None = None
    outcome: Outcome | None = None
    task: str | None = None
    split: Split | None = None
    after: str | None = None
    limit: int = Field(100, ge=1, le=1000)


PageQuery = Annotated[_Paging, Query()]

OWNER_HEADER = "X-Tokentape-Owner"
Owner = Annotated[str | None, Header(alias=OWNER_HEADER, pattern=SESSION_ID)]
"""The name under which the caller sends heartbeats. What it leaves open is aborted once they stop."""
OwnerInPath = Annotated[str, Path(pattern=SESSION_ID)]


def owner_header(owner: str | None) -> dict[str, str]:
    """The header with which a front passes its caller's name on."""
    return {OWNER_HEADER: owner} if owner else {}


def session_routes(sessions: SessionRegistry, policy: Policy, advertise: str | None) -> APIRouter:
    """The routes under `/sessions`. `advertise` is the host or URL at which agents reach the gateway."""
    router = APIRouter()

    async def require_owner(session_id: str, owner: Owner = None) -> None:
        await sessions.require_owner(session_id, owner)

    owners_only = [Depends(require_owner)]

    @router.post("/sessions", status_code=201, openapi_extra=takes(NewSession))
    async def create_session(http: Request, owner: Owner = None) -> Created:
        session_id, key = await sessions.create(await json_object(http), owner)
        root = _address_for_agents(http, advertise)
        base_url = f"{root}/sessions/{session_id}/v1"
        options = await sessions.options(session_id)
        lengths = filter(None, [policy.context_length, options.max_stream_tokens])
        return Created(id=session_id, base_url=base_url, api_key=key, context_length=min(lengths, default=None))

    @router.post("/sessions/{session_id}/finish", dependencies=owners_only, openapi_extra=takes(Finish))
    async def finish_session(session_id: str, http: Request) -> Finished:
        finish = await body_of(http, Finish)
        return Finished.model_validate(await sessions.finish(session_id, finish), from_attributes=True)

    @router.get("/sessions/{session_id}", dependencies=owners_only)
    async def get_trajectory(session_id: str, http: Request) -> Response:
        return await sessions.store.read(partial(trajectory_response, session_id, http.headers.get("accept", "")))

    @router.get("/sessions/{session_id}/images/{digest}", dependencies=owners_only, response_class=Response)
    async def get_image(session_id: str, digest: str) -> Response:
        data = await sessions.store.read(lambda shard: shard.image(session_id, digest))
        if data is None:
            raise NotFound(f"There is no image {digest!r} in a session {session_id!r}.")
        return Response(data, media_type=media_type(data))

    @router.get("/sessions/{session_id}/clock")
    async def get_clock(session_id: str) -> Clock:
        return Clock.model_validate(await sessions.clock(session_id))

    @router.get("/sessions")
    async def list_sessions(asked: PageQuery, owner: Owner = None) -> SessionPage:
        limit = asked.limit
        found = await sessions.store.read(
            lambda shard: shard.page(asked.group, asked.outcome, asked.after, limit + 1, asked.task, asked.split)
        )
        if sessions.is_keyless:
            found = [replace(record, metadata={}) if record.is_closed_to(owner) else record for record in found]
        listed = [Listed.model_validate(record, from_attributes=True) for record in found[:limit]]
        return SessionPage(sessions=listed, next=listed[-1].id if len(found) > limit else None)

    @router.delete("/sessions/{session_id}", dependencies=owners_only, status_code=204)
    async def delete_session(session_id: str) -> None:
        await sessions.delete(session_id)

    @router.post("/owners/{owner}/heartbeat", status_code=204)
    async def heartbeat(owner: OwnerInPath) -> None:
        sessions.owners.hear_from(owner)

    return router


def _address_for_agents(http: Request, advertise: str | None) -> str:
    """An advertised URL as it is; an advertised host with our port; or the address that the trainer called."""
    if advertise and "://" not in advertise:
        return f"http://{advertise}:{http.scope['server'][1]}"
    return (advertise or str(http.base_url)).rstrip("/")
