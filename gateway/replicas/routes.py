"""The control routes of several replicas, as those of one gateway."""

import asyncio
import secrets
from functools import partial
from operator import itemgetter
from urllib.parse import quote, urlsplit

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gateway.errors import InvalidRequest
from gateway.feeds.feeds import Feeds, current_version
from gateway.options import Finish, NewSession
from gateway.replicas.fleet import Answer, Fleet, Json
from gateway.replicas.placement import Placement
from gateway.replicas.replica_log import ReplicaLog
from gateway.server.bodies import body_of, json_object, takes
from gateway.server.delivery import json_response
from gateway.server.policy_routes import EngineState, NewEngine, Pause, PolicyState, Resume
from gateway.server.session_routes import (
    OWNER_HEADER,
    Created,
    Owner,
    OwnerInPath,
    PageQuery,
    SessionPage,
    owner_header,
)
from gateway.settings import GatewaySettings, engine_url

_METRICS_SECONDS = 2


def session_routes(fleet: Fleet, settings: GatewaySettings) -> APIRouter:
    """The routes under `/sessions`, which pass each call on to the replica that holds the session."""
    router = APIRouter()
    placement = Placement(fleet)

    async def pass_on(session_id: str, http: Request, tail: str = "", body: Json | None = None) -> Response:
        path = f"/sessions/{quote(session_id)}{tail}"
        call = partial(fleet.call, method=http.method, path=path, body=body, headers=_callers_name(http))
        return _response(await placement.ask_holder(session_id, call))

    @router.post("/sessions", status_code=201, openapi_extra=takes(NewSession), response_model=Created)
    async def create_session(http: Request, owner: Owner = None) -> Response:
        new = await json_object(http)
        if new.get("id") is None:
            new["id"] = secrets.token_hex(12)  # The id decides the replica, so the front has to choose it.
        asked = NewSession.over(settings.session_defaults, new)
        number = await placement.choose(new["id"], asked.group, asked.group_size)
        answer = await placement.create_on(number, new, asked.start_from, owner)
        if answer.status != 201:
            return _response(answer)
        placement.remember(new["id"], number)
        root = _address_for_agents(fleet.addresses[number], number, http, settings)
        return json_response(answer.json() | {"base_url": f"{root}/sessions/{new['id']}/v1"}, 201)

    @router.post("/sessions/{session_id}/finish", openapi_extra=takes(Finish))
    async def finish_session(session_id: str, http: Request) -> Response:
        finish = await body_of(http, Finish)
        return await pass_on(session_id, http, "/finish", finish.model_dump(exclude_unset=True))

    @router.get("/sessions/{session_id}")
    async def get_trajectory(session_id: str, http: Request) -> Response:
        headers = {"Accept": http.headers.get("accept", "*/*")} | _callers_name(http)
        download = partial(fleet.download, path=f"/sessions/{quote(session_id)}", headers=headers)
        return _response(await placement.ask_holder(session_id, download))

    @router.get("/sessions/{session_id}/images/{digest}", response_class=Response)
    async def get_image(session_id: str, digest: str, http: Request) -> Response:
        return await pass_on(session_id, http, f"/images/{quote(digest)}")

    @router.get("/sessions/{session_id}/clock")
    async def get_clock(session_id: str, http: Request) -> Response:
        return await pass_on(session_id, http, "/clock")

    @router.delete("/sessions/{session_id}", status_code=204)
    async def delete_session(session_id: str, http: Request) -> Response:
        return await pass_on(session_id, http)

    @router.get("/sessions")
    async def list_sessions(asked: PageQuery, http: Request) -> SessionPage:
        params = asked.model_dump(mode="json", exclude_none=True)
        pages = await fleet.ask_all("GET", "/sessions", params=params, headers=_callers_name(http))
        return _merge_pages(pages, asked.limit)

    @router.post("/owners/{owner}/heartbeat", status_code=204)
    async def heartbeat(owner: OwnerInPath) -> None:
        await fleet.ask_all("POST", f"/owners/{owner}/heartbeat")

    return router


def fleet_feeds(fleet: Fleet) -> Feeds:
    """The feeds that read the logs of all replicas."""
    logs = [ReplicaLog(fleet, number) for number in fleet.numbers]

    async def version() -> int | None:
        engines = []
        if fleet.gate.version is None:
            engines = _merge_states(fleet, await fleet.ask_all("GET", "/policy")).engines
        return current_version(fleet.gate.version, [engine.version for engine in engines])

    return Feeds(logs, lambda group: logs[fleet.replica_for(group)], version, lambda: fleet.is_stopping)


def policy_routes(fleet: Fleet) -> APIRouter:
    """The routes for the policy, its engines and the metrics, each of which reaches every replica."""
    router = APIRouter()

    @router.get("/policy")
    async def state() -> PolicyState:
        states = await fleet.ask_all("GET", "/policy")
        return _merge_states(fleet, states)

    @router.post("/policy/pause", openapi_extra=takes(Pause))
    async def pause(http: Request) -> PolicyState:
        asked = await body_of(http, Pause)
        await fleet.pause(asked.model_dump())
        return await state()

    @router.post("/policy/resume", openapi_extra=takes(Resume))
    async def resume(http: Request) -> PolicyState:
        asked = await body_of(http, Resume)
        await fleet.resume(asked.version, asked.check)
        return await state()

    @router.post("/policy/weights")
    async def load_weights() -> None:
        raise InvalidRequest("Only the embedded engine takes weights from the gateway. Update a server directly.")

    @router.post("/engines", status_code=201, openapi_extra=takes(NewEngine))
    async def add_engine(http: Request) -> EngineState:
        new = await body_of(http, NewEngine)
        await fleet.add_engine(new.model_dump())
        policy = await state()
        return next(engine for engine in policy.engines if engine.url == engine_url(new.url))

    @router.delete("/engines", status_code=204)
    async def remove_engine(url: str) -> None:
        await fleet.remove_engine(engine_url(url))

    @router.get("/metrics")
    async def metrics() -> Response:
        """Every replica's metrics, under the label `replica`. One that is slow to answer is left out."""
        calls = (asyncio.wait_for(fleet.call(number, "GET", "/metrics"), _METRICS_SECONDS) for number in fleet.numbers)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        texts = {number: answer.body.decode() for number, answer in enumerate(answers) if isinstance(answer, Answer)}
        return Response(await asyncio.to_thread(_merge_metrics, texts), media_type=CONTENT_TYPE_LATEST)

    return router


def _callers_name(http: Request) -> dict[str, str]:
    return owner_header(http.headers.get(OWNER_HEADER))


def _response(answer: Answer) -> Response:
    if answer.pieces:
        return StreamingResponse(answer.pieces, media_type=answer.content_type)
    headers = {"Retry-After": "1"} if answer.status == 503 else {}
    return Response(answer.body, answer.status, headers, answer.content_type)


def _address_for_agents(replica_url: str, number: int, http: Request, settings: GatewaySettings) -> str:
    """The URL at which agents reach a replica, which the front itself reaches at `replica_url`."""
    if settings.advertise and "://" in settings.advertise:
        return settings.advertise.replace("{replica}", str(number)).rstrip("/")
    if settings.ray:
        return replica_url
    host = settings.advertise or _host_called(http)
    return f"http://{host}:{urlsplit(replica_url).port}"


def _host_called(http: Request) -> str:
    """The host by which the trainer reached the front, as it is written in a URL."""
    host = http.url.hostname or ""
    is_ipv6 = ":" in host
    return f"[{host}]" if is_ipv6 else host


def _merge_pages(pages: list[Json], limit: int) -> SessionPage:
    sessions = []
    for page in pages:
        sessions += page["sessions"]
    sessions.sort(key=itemgetter("id"))
    shown = sessions[:limit]
    has_more = len(sessions) > limit or any(page["next"] for page in pages)
    return SessionPage(sessions=shown, next=shown[-1]["id"] if has_more else None)


def _merge_states(fleet: Fleet, states: list[Json]) -> PolicyState:
    """The policy's state as one gateway would give it. The pause and the version are the front's own."""
    failed = {}
    views_by_url: dict[str, list[Json]] = {}
    for state in states:
        failed.update(state["failed"])
        for engine in state["engines"]:
            views_by_url.setdefault(engine["url"], []).append(engine)
    return PolicyState(
        paused=fleet.gate.paused,
        paused_seconds=fleet.gate.paused_seconds,
        running=sum(state["running"] for state in states),
        version=fleet.gate.version,
        failed=failed,
        engines=[_merge_engine(views) for views in views_by_url.values()],
    )


def _merge_engine(views: list[Json]) -> EngineState:
    """Merge what each replica says of one engine: the worst view of its health, and the sum of its load."""
    worst = max(views, key=lambda view: (view["barred"], bool(view["problem"])))
    load = {
        "sessions": sum(view["sessions"] for view in views),
        "running": sum(view["running"] for view in views),
    }
    return EngineState.model_validate(worst | load)


class _MergedMetrics:
    """A Prometheus collector that holds the samples of several replicas."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, number: int, text: str) -> None:
        for family in text_string_to_metric_families(text):
            merged = self._families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                merged.add_sample(sample.name, sample.labels | {"replica": str(number)}, sample.value)

    def collect(self) -> list[Metric]:
        return list(self._families.values())


def _merge_metrics(texts: dict[int, str]) -> bytes:
    merged = _MergedMetrics()
    for number, text in texts.items():
        merged.add(number, text)
    registry = CollectorRegistry()
    registry.register(merged)
    return generate_latest(registry)
