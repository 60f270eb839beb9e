"""Picks the backend for an engine."""

from collections.abc import Callable

from gateway.backends.base import Server
from gateway.backends.http import EngineHttp
from gateway.backends.sglang import SGLang
from gateway.backends.vllm import VLLM
from gateway.errors import SetupError

BACKENDS: dict[str, Callable[[EngineHttp], Server]] = {"sglang": SGLang, "vllm": VLLM}


async def connect(url: str, kind: str | None, longest_silence: float, key: str | None = None) -> Server:
    """The backend for the server at `url`. Without a `kind` from `BACKENDS`, the server is asked what it is."""
    if not url.startswith(("http://", "https://")):
        raise SetupError(f"The engine's address must start with http:// or https://, and {url!r} doesn't.")
    if "@" in url:
        raise SetupError("An engine's address is recorded, so it can't hold a password. Give --engine-key.")
    http = EngineHttp(url, longest_silence, key)
    try:
        kind = kind or await _stated_kind(http)
        if kind not in BACKENDS:
            raise SetupError(f"Can't tell what the engine at {url} is. Give --backend {' or '.join(BACKENDS)}.")
    except BaseException:
        await http.close()
        raise
    return BACKENDS[kind](http)


async def _stated_kind(http: EngineHttp) -> str | None:
    models = (await http.get("/v1/models")).get("data")
    return str(models[0].get("owned_by")) if models else None
