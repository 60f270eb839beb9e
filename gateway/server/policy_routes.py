"""The routes with which a trainer changes weights and engines."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from gateway.backends.connect import connect
from gateway.errors import InvalidRequest, SetupError
from gateway.options import StrictModel
from gateway.policy.engine import Engine
from gateway.policy.policy import Policy
from gateway.server.bodies import body_of, takes
from gateway.settings import GatewaySettings, engine_url


class Pause(StrictModel):
    """Holds new engine calls. With `wait`, the answer comes once the running ones end, or after `timeout` seconds."""

    wait: bool = False
    timeout: float | None = Field(None, ge=0)


class _Versioned(StrictModel):
    @field_validator("version", mode="before", check_fields=False)
    @classmethod
    def _a_step_number_is_a_label(cls, version: object) -> object:
        return str(version) if type(version) is int else version


class Resume(_Versioned):
    """Lets held calls go on under a new `version`. With `check`, each engine's weights are tried first."""

    version: str | None = Field(None, min_length=1, max_length=256)
    check: bool = False
    salt: SkipJsonSchema[str | None] = None
    """A front's, so that its replicas share their prompts."""


class Weights(_Versioned):
    """A folder of weights for the embedded engine, and their label."""

    path: str
    version: str = Field(min_length=1, max_length=256)


class NewEngine(StrictModel):
    """An engine that joins the pool."""

    url: str
    backend: str | None = None
    api_key: str | None = None
    labels: dict[str, str] = {}


class EngineState(BaseModel):
    """An engine's health and load, and the `version` that it last said its weights were."""

    url: str
    problem: str | None
    barred: bool
    sessions: int
    running: int
    provenance: dict[str, Any]
    version: str | None = None


class PolicyState(BaseModel):
    """The pause, the announced version and the engines. `failed` names those that failed the checks."""

    paused: bool
    paused_seconds: float
    running: int
    version: str | None
    failed: dict[str, str | None]
    engines: list[EngineState]


def policy_routes(policy: Policy, settings: GatewaySettings) -> APIRouter:
    """The routes under `/policy` and `/engines`."""
    router = APIRouter()
    pool = policy.pool

    @router.get("/policy")
    async def state() -> PolicyState:
        return PolicyState(
            paused=pool.is_paused,
            paused_seconds=pool.paused_seconds,
            running=pool.running_calls,
            version=pool.version,
            failed={name: engine.problem for name, engine in pool.engines.items() if engine.barred},
            engines=list(map(_engine_state, pool.engines.values())),
        )

    @router.post("/policy/pause", openapi_extra=takes(Pause))
    async def pause(http: Request) -> PolicyState:
        asked = await body_of(http, Pause)
        await pool.pause(asked.timeout if asked.wait else 0)
        return await state()

    @router.post("/policy/resume", openapi_extra=takes(Resume))
    async def resume(http: Request) -> PolicyState:
        asked = await body_of(http, Resume)
        await pool.resume(asked.version, asked.check, asked.salt)
        return await state()

    @router.post("/policy/weights", openapi_extra=takes(Weights))
    async def load_weights(http: Request) -> PolicyState:
        asked = await body_of(http, Weights)
        await policy.load_weights(asked.path, asked.version)
        return await state()

    @router.post("/engines", status_code=201, openapi_extra=takes(NewEngine))
    async def add_engine(http: Request) -> EngineState:
        new = await body_of(http, NewEngine)
        try:
            key = new.api_key or settings.engine_key
            backend = await connect(new.url, new.backend or settings.backend, settings.engine_timeout, key)
            engine = await policy.add_engine(engine_url(new.url), backend, settings.labels | new.labels)
        except SetupError as error:
            raise InvalidRequest(str(error)) from None
        if settings.is_replica and not pool.version:  # This is how a replica gets the engines that it starts with.
            engine.warn_if_unversioned()
        return _engine_state(engine)

    @router.delete("/engines", status_code=204)
    async def remove_engine(url: str) -> None:
        policy.remove_engine(engine_url(url))

    return router


def _engine_state(engine: Engine) -> EngineState:
    return EngineState(
        url=engine.name,
        problem=engine.problem,
        barred=engine.barred,
        sessions=len(engine.sessions),
        running=engine.running,
        provenance=engine.provenance(),
        version=engine.version,
    )
