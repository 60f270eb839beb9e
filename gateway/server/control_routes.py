"""The routes with which a trainer runs its sessions, its feeds and its policy. They are the coordinator's."""

import asyncio
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from fastapi import APIRouter, Header, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from gateway import limits
from gateway.control import calls
from gateway.control.coordinator import Coordinator
from gateway.control.links import Link
from gateway.errors import InvalidRequest
from gateway.metrics import figures_text, labelled_by_worker
from gateway.options import SESSION_ID, Finish, NewSession, explain
from gateway.server.intake import read_bytes
from gateway.settings import GatewaySettings
from recorder.encoding import SAFETENSORS, TURNS_FORM, json_pieces, safetensors_pieces, unpack_turns
from recorder.messages import media_type
from recorder.terms import DEFAULT_POLICY

_CHUNK_BYTES = 1 << 20

_Name = Annotated[str, Path(pattern=SESSION_ID)]
_Owner = Annotated[str | None, Header(alias="X-Tokentape-Owner", pattern=SESSION_ID)]
"""The name under which the caller sends heartbeats. What it leaves open is aborted once they stop."""

Body = TypeVar("Body", bound=BaseModel)


def control_routes(run: Coordinator, settings: GatewaySettings) -> list[APIRouter]:
    """Every route that needs the admin key."""
    return [_session_routes(run, settings), _feed_routes(run, settings), _policy_routes(run, settings)]


def _session_routes(run: Coordinator, settings: GatewaySettings) -> APIRouter:
    router = APIRouter()
    sessions = run.sessions

    @router.post("/sessions", status_code=201, openapi_extra=_takes(NewSession))
    async def create_session(http: Request, owner: _Owner = None) -> calls.Created:
        """Create a session. The same call again, before any turn, issues a new key and starts the idle time anew."""
        run.owners.hear_from(owner)
        link, created = await sessions.create(await _json_object(http), owner)
        address = _address_for_agents(link, run.links.serving.index(link), http, settings)
        return created.model_copy(update={"base_url": f"{address}/sessions/{created.id}/v1"})

    @router.get("/waiting")
    async def list_waiting() -> calls.Waiting:
        """List the sessions that still wait for room in a KV cache before their agents start."""
        return calls.Waiting(sessions=await sessions.waiting())

    @router.post("/tasks/lengths", openapi_extra=_takes(calls.Tasks))
    async def task_lengths(http: Request) -> calls.TaskLengths:
        """Say how long these tasks have taken, so that a runner can begin the longest first."""
        return calls.TaskLengths(seconds=await sessions.task_lengths((await _body_of(http, calls.Tasks)).tasks))

    @router.post("/sessions/{session_id}/finish", openapi_extra=_takes(Finish))
    async def finish_session(session_id: str, http: Request, owner: _Owner = None) -> calls.Finished:
        """End a session, or add to how it ended. Its running turns are stopped."""
        return await sessions.finish(session_id, await _body_of(http, Finish), owner)

    @router.get("/sessions/{session_id}")
    async def get_trajectory(session_id: str, http: Request, owner: _Owner = None) -> Response:
        """Give a session's trajectory, open or finished, as JSON or for `Accept: application/x-safetensors`.

        There the arrays are named like `streams.0.token_ids`, and each image's file `images.<digest>`. The rest is JSON
        under the metadata key `trajectory`, without the turns' `messages`.
        """
        packed = await sessions.packed(session_id, owner)
        accepted = http.headers.get("accept", "")
        if TURNS_FORM in [kind.strip() for kind in accepted.split(",")]:
            return Response(packed, media_type=TURNS_FORM)
        trajectory = await asyncio.to_thread(unpack_turns, packed)
        if "safetensors" in accepted:
            return StreamingResponse(_in_chunks(safetensors_pieces(trajectory)), media_type=SAFETENSORS)
        return StreamingResponse(_in_chunks(json_pieces(trajectory)), media_type="application/json")

    @router.get("/sessions/{session_id}/images/{digest}", response_class=Response)
    async def get_image(session_id: str, digest: str, owner: _Owner = None) -> Response:
        """Give the PNG or JPEG file of one of a session's images."""
        data = await (await sessions.link_of(session_id)).worker.image(session_id, digest, owner)
        return Response(data, media_type=media_type(data))

    @router.get("/sessions/{session_id}/clock")
    async def get_clock(session_id: str, seconds_ago: Annotated[float, Query(ge=0, le=1e9)] = 0) -> calls.Clock:
        """Give what a caller needs to keep a time limit. Its `turns` are those that had ended `seconds_ago`."""
        return await (await sessions.link_of(session_id)).worker.clock(session_id, seconds_ago)

    @router.get("/sessions")
    async def list_sessions(asked: Annotated[calls.Paging, Query()], owner: _Owner = None) -> calls.SessionPage:
        """List the sessions of all this gateway's workers, without their turns."""
        found = await sessions.page(asked.model_dump(exclude={"after", "limit"}), asked.after or "", asked.limit + 1)
        if not settings.admin_key:
            found = [replace(record, metadata={}) if record.is_closed_to(owner) else record for record in found]
        listed = [calls.Listed.model_validate(record, from_attributes=True) for record in found[: asked.limit]]
        return calls.SessionPage(sessions=listed, next=listed[-1].id if len(found) > asked.limit else None)

    @router.delete("/sessions/{session_id}", status_code=204)
    async def delete_session(session_id: str, owner: _Owner = None) -> None:
        """Delete a session. Its group is given up."""
        await sessions.delete(session_id, owner)

    @router.post("/owners/{owner}/heartbeat", status_code=204)
    async def heartbeat(owner: _Name) -> None:
        """Keep open what was created with this name in `X-Tokentape-Owner`. A Recorder sends one every 10 seconds."""
        run.owners.hear_from(owner)

    return router


def _feed_routes(run: Coordinator, settings: GatewaySettings) -> APIRouter:
    router = APIRouter()
    feeds = run.feeds
    usual = NewSession.over(settings.session_defaults, {})
    group_defaults = {"policy": usual.policy, "split": usual.split, "idle_timeout": usual.idle_timeout}
    schedule_defaults = {"policy": usual.policy, "adapter": usual.adapter}

    @router.post("/feeds/{name}/take", openapi_extra=_takes(calls.Take))
    async def take(name: _Name, http: Request) -> calls.Taken:
        """Take complete groups from a feed."""
        return await feeds.take(name, await _body_of(http, calls.Take), http.is_disconnected)

    @router.post("/feeds/{name}/commit", openapi_extra=_takes(calls.Commit))
    async def commit(name: _Name, http: Request) -> calls.FeedState:
        """Move a feed's committed position, also backward."""
        return await feeds.commit(name, (await _body_of(http, calls.Commit)).position)

    @router.put("/feeds/{name}", openapi_extra=_takes(calls.FeedSettings))
    async def configure_feed(name: _Name, http: Request) -> calls.FeedState:
        """Set a feed's back-pressure, or its policy."""
        return await feeds.configure(name, await _body_of(http, calls.FeedSettings))

    @router.get("/feeds/{name}")
    async def get_feed(name: _Name) -> calls.FeedState:
        """Give a feed's state."""
        return await feeds.state(name)

    @router.delete("/feeds/{name}")
    async def delete_feed(name: _Name) -> calls.FeedState:
        """Forget a feed. Its groups stay."""
        return await feeds.delete(name)

    @router.post("/groups", openapi_extra=_takes(calls.NewGroup))
    async def begin_group(http: Request, owner: _Owner = None) -> calls.Begun:
        """Begin a group. One that waits for no feed needs no such call."""
        given = await _body_of(http, calls.NewGroup)
        new = given.model_copy(update=group_defaults | given.model_dump(exclude_unset=True))
        begun = await feeds.begin_group(new, owner, http.is_disconnected)
        if begun.begun:  # Otherwise it may have died while it waited.
            run.owners.hear_from(owner)
        return begun

    @router.post("/feeds/{name}/draws", openapi_extra=_takes(calls.Survey))
    async def survey_draws(name: _Name, http: Request) -> calls.Surveyed:
        """Tell `supply_feed` its place in an environment's tasks."""
        return feeds.survey(name, await _body_of(http, calls.Survey))

    @router.post("/feeds/{name}/evaluations", openapi_extra=_takes(calls.Schedule))
    async def next_evaluation(name: _Name, http: Request, owner: _Owner = None) -> calls.Due:
        """Tell `supply_feed` which version to evaluate."""
        given = await _body_of(http, calls.Schedule)
        asked = given.model_copy(update=schedule_defaults | given.model_dump(exclude_unset=True))
        return await run.evaluations.next_due(name, asked, owner, http.is_disconnected)

    @router.post("/groups/close", status_code=204, openapi_extra=_takes(calls.GroupName))
    async def close_group(http: Request) -> None:
        """Say that no more members will come. A group that still has a free place is given up."""
        await run.sessions.close_group((await _body_of(http, calls.GroupName)).name)

    return router


def _policy_routes(run: Coordinator, settings: GatewaySettings) -> APIRouter:
    router = APIRouter()
    policy = run.policy

    @router.get("/policy")
    async def state(
        name: Annotated[str, Query(alias="policy", pattern=SESSION_ID)] = DEFAULT_POLICY,
    ) -> calls.PolicyAnswer:
        """Give a policy's state."""
        return await policy.state(name)

    @router.post("/policy/pause", openapi_extra=_takes(calls.Pause))
    async def pause(http: Request) -> calls.PolicyAnswer:
        """Hold a policy's engine calls. Pause, resume and finish take effect in the order in which they arrive."""
        asked = await _body_of(http, calls.Pause)
        await run.evaluations.finish_first(asked.policy, http.is_disconnected)
        await policy.pause(asked.policy, asked.timeout if asked.wait else 0)
        return await policy.state(asked.policy)

    @router.post("/policy/resume", openapi_extra=_takes(calls.Resume))
    async def resume(http: Request) -> calls.PolicyAnswer:
        """End the pause. An integer version below the last is a rollback."""
        asked = await _body_of(http, calls.Resume)
        if asked.adapter:  # This is the update itself, and needs no pause.
            await run.evaluations.finish_first(asked.policy, http.is_disconnected)
        await policy.resume(asked.policy, asked.version, asked.check, asked.adapter)
        return await policy.state(asked.policy)

    @router.post("/policy/weights", openapi_extra=_takes(calls.Weights))
    async def load_weights(http: Request) -> calls.PolicyAnswer:
        """Have the embedded engine load a folder. It drops its caches, and resumes the running replies."""
        asked = await _body_of(http, calls.Weights)
        await run.evaluations.finish_first(DEFAULT_POLICY, http.is_disconnected)
        await run.links.serving[0].worker.load_weights(asked.path, asked.version)
        await policy.note_weights(asked.version)
        return await policy.state()

    @router.post("/engines", status_code=201, openapi_extra=_takes(calls.NewEngine))
    async def add_engine(http: Request) -> calls.EngineState:
        """Add an engine. The pool outlasts a restart, unless the `--engine` flags have changed."""
        return await policy.add_engine(await _body_of(http, calls.NewEngine))

    @router.delete("/engines", status_code=204)
    async def remove_engine(url: str) -> None:
        """Remove an engine. Its running calls finish."""
        await policy.remove_engine(url)

    @router.get("/metrics")
    async def metrics() -> Response:
        """Give the metrics, for Prometheus. A worker's have the label `replica`, and a slow one's are left out."""
        serving = run.links.serving
        answers = await run.links.ask_those_up(lambda link: link.worker.metrics(), serving)
        texts = {serving.index(link): text for link, text in answers.items()}
        text = await asyncio.to_thread(labelled_by_worker, texts) if serving[0].url else texts.get(0, b"")
        figures = await asyncio.to_thread(figures_text, settings.store)
        return Response(text + run.feeds.metrics.text() + figures, media_type=CONTENT_TYPE_LATEST)

    return router


def _address_for_agents(link: Link, number: int, http: Request, settings: GatewaySettings) -> str:
    """An advertised URL; or else the worker's port, at the advertised host or at the one that the trainer called."""
    if settings.advertise and "://" in settings.advertise:
        return settings.advertise.replace("{replica}", str(number)).rstrip("/")
    if link.url and settings.ray:
        return link.url()
    if not (link.url or settings.advertise):
        return str(http.base_url).rstrip("/")
    called = http.url.hostname or ""
    host = settings.advertise or (f"[{called}]" if ":" in called else called)
    return f"http://{host}:{urlsplit(link.url()).port if link.url else http.scope['server'][1]}"


def _in_chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Each chunk is made in a thread, so small pieces are put together."""
    held = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= _CHUNK_BYTES:
            yield b"".join(held)
            held = []
            size = 0
    yield b"".join(held)


async def _body_of(http: Request, shape: type[Body]) -> Body:
    """The request's body as `shape`, or an error that names each field which doesn't fit."""
    try:
        # This parser takes NaN, which Python's json writes. Each field of the shape decides what that means.
        return shape.model_validate(from_json(await _read(http)))
    except ValidationError as error:
        raise InvalidRequest(explain(error.errors())) from None
    except ValueError as error:
        raise InvalidRequest(f"The body has to be a JSON object: {error}.") from None


async def _json_object(http: Request) -> dict[str, Any]:
    """The request's body as a JSON object. It may be missing, and needs no Content-Type."""
    try:
        return msgspec.json.decode(await _read(http), type=dict[str, Any])
    except ValueError as error:
        raise InvalidRequest(f"The body has to be a JSON object, with finite numbers only: {error}.") from None


async def _read(http: Request) -> bytes:
    body = await read_bytes(http.app.state.body_budget, http, limits.CONTROL_BODY_BYTES)
    limits.check_shape(body)
    return body or b"{}"


@cache
def _takes(body: type[BaseModel]) -> dict[str, Any]:
    """Describe for OpenAPI a body that the route reads itself. OpenAPI has no local definitions, so they go inline."""
    schema = body.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            node = definitions[node["$ref"].removeprefix("#/$defs/")]
        return {key: inline(value) for key, value in node.items()}

    return {"requestBody": {"content": {"application/json": {"schema": inline(schema)}}}}
