"""The control routes of several replicas, as those of one gateway."""

import asyncio
import secrets
from urllib.parse import quote, urlsplit

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gateway.errors import InvalidRequest
from gateway.options import Finish, NewSession
from gateway.replicas.fleet import Answer, Fleet, Json
from gateway.server.bodies import body_of, json_object, takes
from gateway.server.delivery import json_response
from gateway.server.policy_routes import EngineState, NewEngine, Pause, PolicyState, Resume
from gateway.server.session_routes import Created, Page, PageQuery
from gateway.settings import GatewaySettings, engine_url


def session_routes(fleet: Fleet, settings: GatewaySettings) -> APIRouter:
    router = APIRouter()

    async def pass_on(session_id: str, http: Request, tail: str = "", body: Json | None = None) -> Response:
        """A session that isn't at its home was created when there were fewer replicas."""
        path, accept = f"/sessions/{quote(session_id)}{tail}", {"Accept": http.headers.get("accept", "*/*")}
        for number in sorted(fleet.numbers, key=lambda number: number != fleet.home_of(session_id)):
            if (answer := await fleet.call(number, http.method, path, body, headers=accept)).status != 404:
                break
        return _response(answer)

    @router.post("/sessions", status_code=201, openapi_extra=takes(NewSession), response_model=Created)
    async def create_session(http: Request) -> Response:
        new = await json_object(http)
        new["id"] = secrets.token_hex(12) if new.get("id") is None else new["id"]
        answer = await fleet.call(number := fleet.home_of(str(new["id"])), "POST", "/sessions", new)
        if answer.status != 201:
            return _response(answer)
        root = _address_for_agents(fleet.addresses[number], number, http, settings)
        return json_response(answer.json() | {"base_url": f"{root}/sessions/{new['id']}/v1"}, 201)

    @router.post("/sessions/{session_id}/finish", openapi_extra=takes(Finish))
    async def finish_session(session_id: str, http: Request) -> Response:
        return await pass_on(session_id, http, "/finish", await json_object(http))

    @router.get("/sessions/{session_id}")
    async def get_trajectory(session_id: str, http: Request) -> Response:
        return await pass_on(session_id, http)

    @router.delete("/sessions/{session_id}", status_code=204)
    async def delete_session(session_id: str, http: Request) -> Response:
        return await pass_on(session_id, http)

    @router.get("/sessions")
    async def list_sessions(asked: PageQuery) -> Page:
        pages = await fleet.ask_all("GET", "/sessions", params=asked.model_dump(mode="json", exclude_none=True))
        merged = sorted((session for page in pages for session in page["sessions"]), key=lambda session: session["id"])
        has_more = len(merged) > asked.limit or any(page["next"] for page in pages)
        return Page(sessions=merged[: asked.limit], next=merged[: asked.limit][-1]["id"] if has_more else None)

    return router


def policy_routes(fleet: Fleet) -> APIRouter:
    router, gate = APIRouter(), fleet.gate

    @router.get("/policy")
    async def state() -> PolicyState:
        states = await fleet.ask_all("GET", "/policy")
        by_url: dict[str, list[Json]] = {}
        for engine in (engine for each in states for engine in each["engines"]):
            by_url.setdefault(engine["url"], []).append(engine)
        return PolicyState(
            paused=gate.paused,
            paused_seconds=gate.paused_seconds,
            running=sum(each["running"] for each in states),
            version=gate.version,
            failed={url: problem for each in states for url, problem in each["failed"].items()},
            engines=list(map(_one_engine, by_url.values())),
        )

    @router.post("/policy/pause", openapi_extra=takes(Pause))
    async def pause(http: Request) -> PolicyState:
        await fleet.pause((await body_of(http, Pause)).model_dump())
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
        return next(engine for engine in (await state()).engines if engine.url == engine_url(new.url))

    @router.delete("/engines", status_code=204)
    async def remove_engine(url: str) -> None:
        await fleet.remove_engine(engine_url(url))

    @router.get("/metrics")
    async def metrics() -> Response:
        """A replica that is slow to answer is left out, so that it doesn't hide the others."""
        calls = (asyncio.wait_for(fleet.call(number, "GET", "/metrics"), 2) for number in fleet.numbers)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        texts = {number: answer.body.decode() for number, answer in enumerate(answers) if isinstance(answer, Answer)}
        return Response(await asyncio.to_thread(_one_exposition, texts), media_type=CONTENT_TYPE_LATEST)

    return router


def _response(answer: Answer) -> Response:
    return Response(
        answer.body, answer.status, {"Retry-After": "1"} if answer.status == 503 else {}, answer.content_type
    )


def _address_for_agents(replica: str, number: int, http: Request, settings: GatewaySettings) -> str:
    """A local replica is reached at the host that is advertised, or else at the one that the trainer called."""
    if settings.advertise and "://" in settings.advertise:
        return settings.advertise.replace("{replica}", str(number)).rstrip("/")
    if settings.ray:
        return replica
    called = http.url.hostname or ""
    return f"http://{settings.advertise or (f'[{called}]' if ':' in called else called)}:{urlsplit(replica).port}"


def _one_engine(views: list[Json]) -> EngineState:
    totals = {name: sum(view[name] for view in views) for name in ("sessions", "running")}
    return EngineState.model_validate(max(views, key=lambda view: (view["barred"], bool(view["problem"]))) | totals)


class _Merged:
    def __init__(self) -> None:
        self.families: dict[str, Metric] = {}

    def collect(self) -> list[Metric]:
        return list(self.families.values())


def _one_exposition(texts: dict[int, str]) -> bytes:
    merged, registry = _Merged(), CollectorRegistry()
    for number, text in texts.items():
        for family in text_string_to_metric_families(text):
            whole = merged.families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                whole.add_sample(sample.name, sample.labels | {"replica": str(number)}, sample.value)
    registry.register(merged)
    return generate_latest(registry)
