"""Recognises a router in front of the engines, and knows what it does to a call.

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

from dataclasses import dataclass
from typing import Any

from gateway.backends.http import EngineHttp

_SHAPING = frozenset({"structural_tag", "logit_bias"})
_EXTRAS = frozenset({"return_routed_experts", "return_sampling_mask"})
_SCORING = frozenset({"top_logprobs_num", "logprob_start_len"})
_SALT = frozenset({"cache_salt"})  # With `extra_key`, its other name, which sglang-router passes on.


@dataclass(frozen=True, slots=True)
class Router:
    """One kind of router, as its makers release it."""

    name: str
    sglang_drops: frozenset[str]
    """The fields of a call to SGLang that never arrive. A trainer's fork may pass some of them on."""
    sglang_health_route: str = "/health_generate"
    """The route that tells most about SGLang's health, of those that are passed on."""
    retries_errors: bool = True
    """Whether it repeats a call that the engine answered with a 500."""
    passes_every_route: bool = False
    """If not, SGLang is described only under its older `/get_` routes, and vLLM can't be sent token ids."""

    def dropping(self, field: str, purpose: str) -> str:
        """The error message for a call that can't do without `field`."""
        return (
            f"The router in front of the engine, {self.name}, drops the field {field}, so {purpose} can't be had "
            "through it. Give --engine the address of each engine instead: the router lists them at /workers."
        )

    def without_token_route(self) -> str:
        """The error message for an engine that this router can't carry token ids to."""
        return (
            f"The router in front of the engine, {self.name}, can send token ids only to SGLang, and this engine "
            "isn't SGLang. Put vLLM behind vllm-router, or give --engine the address of each engine: the router lists "
            "them at /workers."
        )


SGLANG_ROUTER = Router("sglang-router", _SHAPING | _EXTRAS, sglang_health_route="/get_model_info")
SMG = Router("smg", _SHAPING, retries_errors=False)
VLLM_ROUTER = Router("vllm-router", _SHAPING | _EXTRAS | _SCORING | _SALT, passes_every_route=True)
UNKNOWN_ROUTER = Router("of an unknown make", _SHAPING, sglang_health_route="/get_model_info")

_BY_OWNER = {"local": SGLANG_ROUTER, "self_hosted": SMG}  # These two answer /v1/models in the engines' place.


async def find_router(http: EngineHttp, owner: str | None) -> Router | None:
    """The router at an address whose /v1/models says that its model is `owned_by` `owner`. None if there is none."""
    if owner in _BY_OWNER:
        return _BY_OWNER[owner]
    if await list_workers(http):
        return VLLM_ROUTER if owner in ("sglang", "vllm") else UNKNOWN_ROUTER
    return None


async def list_workers(http: EngineHttp) -> list[dict[str, Any]]:
    """What a router says of each engine behind it."""
    workers = (await http.get("/workers")).get("workers")
    return workers if isinstance(workers, list) else []
