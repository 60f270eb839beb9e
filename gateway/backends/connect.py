"""Picks the backend for an address, and recognises a router in front of the engines.

A router parses each call into types of its own and writes it out again, so it silently drops any field that it doesn't
know. It also answers some of an engine's routes itself, whatever state the engines are in.

| | `sglang-router` 0.3.2 | `smg` 1.13.0 | `vllm-router` 0.1.17 |
|---|---|---|---|
| Carries token ids to vLLM | No | No | Yes, with every field |
| To SGLang: grammars and logit bias | Dropped | Dropped | Dropped |
| The health route that reaches an engine | `/get_model_info` | `/health_generate` | That, or vLLM's `/v1/models` |
| To SGLang: routed experts, sampling masks, `custom_params` | Dropped | Passed on | Dropped |
| To SGLang: top logprobs, images, the audit's scoring and the cache's salt | Passed on | Passed on | Dropped |

Each call carries a sticky key as `X-SMG-Routing-Key`, `X-SGL-Routing-Key` and `X-Session-ID`, which the default policy,
`cache_aware`, ignores. A router's breaker shuts an engine out for 60 seconds after 10 failed tries in a row, unless it
has `--disable-circuit-breaker`. So the gateway repeats failed calls one at a time.
"""

from collections.abc import Callable

from gateway.backends.base import Router, Server, list_workers
from gateway.backends.http import EngineHttp
from gateway.backends.sglang import SGLang
from gateway.backends.tinker import Tinker
from gateway.backends.vllm import VLLM
from gateway.errors import InvalidRequest, SetupError
from gateway.settings import TINKER, check_engine_address
from recorder.errors import check_key

BACKENDS: dict[str, Callable[[EngineHttp, Router | None], Server]] = {"sglang": SGLang, "vllm": VLLM}

_SHAPING = frozenset({"structural_tag", "logit_bias"})
_EXTRAS = frozenset({"return_routed_experts", "return_sampling_mask"})
_SCORING = frozenset({"top_logprobs_num", "logprob_start_len"})
_SALT = frozenset({"cache_salt"})  # With `extra_key`, its other name, which sglang-router passes on.

_BY_OWNER = {  # These two answer /v1/models in the engines' place.
    "local": Router("sglang-router", _SHAPING | _EXTRAS, sglang_health_route="/get_model_info"),
    "self_hosted": Router("smg", _SHAPING, retries_errors=False),
}
_VLLM_ROUTER = Router("vllm-router", _SHAPING | _EXTRAS | _SCORING | _SALT, passes_every_route=True)
_UNKNOWN_ROUTER = Router("of an unknown make", _SHAPING, sglang_health_route="/get_model_info")


async def connect(url: str, kind: str | None, longest_silence: float, key: str | None = None) -> Server:
    """The backend for the server or router at `url`. Without a `kind` from `BACKENDS`, it is asked what it is."""
    check_engine_address(url)
    check_key(key, "The engine's API key")
    if url.startswith(TINKER):
        return Tinker(url, longest_silence, key)
    http = EngineHttp(url, longest_silence, key)
    try:
        models = (await http.get("/v1/models")).get("data")
        owner = str(models[0].get("owned_by")) if models else ""
        router = _BY_OWNER.get(owner)
        if not router and await list_workers(http):
            router = _VLLM_ROUTER if owner in ("sglang", "vllm") else _UNKNOWN_ROUTER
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


async def _stated_kind(http: EngineHttp, owner: str, router: Router | None) -> str | None:
    if owner in BACKENDS:
        return owner
    if router:
        runtimes = [worker.get("runtime_type") for worker in await list_workers(http)]  # Only smg states them.
        return "vllm" if "vllm" in runtimes else "sglang"
    if "model_path" in await http.get("/get_model_info"):
        return "sglang"
    return None
