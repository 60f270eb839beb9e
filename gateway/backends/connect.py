"""Picks the backend for an engine."""

from collections.abc import Callable

from gateway.backends.base import Server
from gateway.backends.http import EngineHttp
from gateway.backends.routers import Router, find_router, list_workers
from gateway.backends.sglang import SGLang
from gateway.backends.tinker import Tinker
from gateway.backends.vllm import VLLM
from gateway.errors import InvalidRequest, SetupError
from gateway.settings import TINKER, check_engine_address
from recorder.errors import check_key

BACKENDS: dict[str, Callable[[EngineHttp, Router | None], Server]] = {"sglang": SGLang, "vllm": VLLM}


async def connect(url: str, kind: str | None, longest_silence: float, key: str | None = None) -> Server:
    """The backend for the server or router at `url`. Without a `kind` from `BACKENDS`, it is asked what it is."""
    check_engine_address(url)
    check_key(key, "The engine's API key")
    if url.startswith(TINKER):
        return Tinker(url, longest_silence, key)
    http = EngineHttp(url, longest_silence, key)
    try:
        models = (await http.get("/v1/models")).get("data")
        owner = str(models[0].get("owned_by")) if models else None
        router = await find_router(http, owner)
        kind = kind or await _stated_kind(http, owner, router)
        if kind not in BACKENDS:
            raise SetupError(f"Can't tell what the engine at {url} is. Give --backend {' or '.join(BACKENDS)}.")
        if router and kind != "sglang" and not router.passes_every_route:
            raise SetupError(router.without_token_route())
    except BaseException:
        await http.close()
        raise
    return BACKENDS[kind](http, router)


def require_changeable_weights(url: str, version: str) -> None:
    """Refuse a new version without an adapter for an engine whose own weights are fixed. It needn't be up."""
    if url.startswith(TINKER):
        raise InvalidRequest(
            f"Tinker would go on sampling its first weights, as version {version}. "
            "Give as `adapter` the path that save_weights_for_sampler returned."
        )


async def _stated_kind(http: EngineHttp, owner: str | None, router: Router | None) -> str | None:
    if owner in BACKENDS:
        return owner
    if router:
        runtimes = [worker.get("runtime_type") for worker in await list_workers(http)]  # Only smg states them.
        return "vllm" if "vllm" in runtimes else "sglang"
    if "model_path" in await http.get("/get_model_info"):
        return "sglang"
    return None
