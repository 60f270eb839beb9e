"""What a gateway is started with. `tokentape serve --help` describes each setting."""

import ipaddress
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gateway.errors import InvalidRequest, SetupError
from gateway.options import NewSession, explain
from gateway.runtime.logs import LogFormat

ENGINE_TIMEOUT = 3600.0


@dataclass(frozen=True, slots=True, kw_only=True)
class GatewaySettings:
    model: str
    family: str | None = None
    chat_template: Path | None = None
    context_length: int | None = None

    engines: tuple[str, ...] = ()
    backend: str | None = None
    engine_key: str | None = field(default=None, repr=False)
    labels: dict[str, str] = field(default_factory=dict)
    engine_timeout: float = ENGINE_TIMEOUT
    device: str | None = None
    dtype: str | None = None
    seed: int | None = None

    store: Path = Path("tape")
    shard: int | None = None
    fsync: bool = False
    host: str = "127.0.0.1"
    port: int = 8400
    advertise: str | None = None
    admin_key: str | None = field(default=None, repr=False)
    session_defaults: dict[str, Any] = field(default_factory=dict)
    keep_alive: float = 10.0
    drain_timeout: float = 30.0
    max_open_sessions: int = 100_000
    max_running_turns: int = 10_000
    log_format: LogFormat = "text"

    workers: int = 1
    ray: bool = False
    is_replica: bool = False

    @property
    def has_replicas(self) -> bool:
        return self.workers > 1 or self.ray

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "GatewaySettings":
        """From Python values or their text, under the names of the flags."""
        values = {name: value for name, value in flags.items() if name != "engine"}
        if unknown := values.keys() - _FLAGS:
            raise SetupError(f"There is no setting {unknown.pop()!r}. There are: {', '.join(sorted(_FLAGS))}.")
        if "model" not in values:
            raise SetupError(
                "An embedded gateway needs a model. Set TOKENTAPE_MODEL, or TOKENTAPE_URL for a running one."
            )
        engines = flags.get("engine") or ()
        try:
            values |= {name: json.loads(values[name]) for name in _JSON_FLAGS if isinstance(values.get(name), str)}
            values["engines"] = engines.split() if isinstance(engines, str) else engines
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            raise SetupError(explain(error.errors())) from None
        except ValueError as error:
            raise SetupError(f"{' and '.join(_JSON_FLAGS)} have to be JSON: {error}.") from None

    def __post_init__(self) -> None:
        require_key_beyond_loopback(self.host, self.admin_key)
        if len(set(map(engine_url, self.engines))) < len(self.engines):
            raise SetupError("The same --engine is given twice.")
        if not all(isinstance(value, str) for value in self.labels.values()):
            raise SetupError("The values of --labels have to be strings.")
        if self.backend and not self.engines:
            raise SetupError("--backend says what kind of server --engine is. Give both, or neither.")
        if self.engines and (self.device or self.dtype or self.seed is not None):
            raise SetupError("--device, --dtype and --seed are for the embedded engine, which --engine replaces.")
        if self.workers < 1 or (self.has_replicas and not self.engines):
            raise SetupError("--workers is 1 or more, and more than one, or --ray, needs an --engine.")
        if (
            self.has_replicas
            and self.advertise
            and "{replica}" not in self.advertise
            and (self.ray or "://" in self.advertise)
        ):
            raise SetupError("Each replica has an address of its own, so --advertise needs a URL with {replica} in it.")
        if "id" in self.session_defaults:
            raise SetupError("--session-defaults can't hold an id, since each session has its own.")
        try:
            NewSession.over(self.session_defaults, {})
        except InvalidRequest as error:
            raise SetupError(f"--session-defaults: {error}") from None


_FLAGS = {each.name for each in fields(GatewaySettings)} - {"engines", "is_replica"} | {"engine"}
_JSON_FLAGS = ("labels", "session_defaults")


def engine_url(url: str) -> str:
    """The one spelling of an engine's address, by which the pool knows it."""
    return url.rstrip("/").removesuffix("/v1")


def flags_from_environment() -> dict[str, Any]:
    return {name: value for name in _FLAGS if (value := os.environ.get(f"TOKENTAPE_{name.upper()}"))}


def require_key_beyond_loopback(host: str, admin_key: str | None) -> None:
    if not admin_key and not is_loopback(host):
        raise SetupError(f"Listening on {host} would let anyone read and score sessions. Set --admin-key.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
