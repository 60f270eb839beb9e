"""What a gateway is started with. `tokentape serve --help` describes each setting."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateway.backends.http import DEFAULT_TIMEOUT, engine_url
from gateway.errors import InvalidRequest, SetupError
from gateway.options import NewSession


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
    engine_timeout: float = DEFAULT_TIMEOUT
    device: str | None = None
    dtype: str | None = None
    seed: int | None = None

    store: Path = Path("tape")
    host: str = "127.0.0.1"
    port: int = 8400
    admin_key: str | None = field(default=None, repr=False)
    session_defaults: dict[str, Any] = field(default_factory=dict)
    keep_alive: float = 10.0

    def __post_init__(self) -> None:
        if not self.admin_key and not is_loopback(self.host):
            raise SetupError(f"Listening on {self.host} would let anyone read and score sessions. Set --admin-key.")
        if len(set(map(engine_url, self.engines))) < len(self.engines):
            raise SetupError("The same --engine is given twice.")
        if not all(isinstance(value, str) for value in self.labels.values()):
            raise SetupError("The values of --labels have to be strings.")
        if self.backend and not self.engines:
            raise SetupError("--backend says what kind of server --engine is. Give both, or neither.")
        if self.engines and (self.device or self.dtype or self.seed is not None):
            raise SetupError("--device, --dtype and --seed are for the embedded engine, which --engine replaces.")
        if "id" in self.session_defaults:
            raise SetupError("--session-defaults can't hold an id, since each session has its own.")
        try:
            NewSession.over(self.session_defaults, {})
        except InvalidRequest as error:
            raise SetupError(f"--session-defaults: {error}") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
