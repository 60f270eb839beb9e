"""What `tokentape check` says of an engine: whether it serves this model, what is in front, and what gets through."""

from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from gateway.backends import evidence
from gateway.backends.base import Backend, Convention, Job, Server
from gateway.backends.description import measure_limits, require_vocabulary
from gateway.backends.engine import Engine
from gateway.backends.probes import (
    PROBE_TEXT,
    obeys_cache_salt,
    obeys_grammars,
    obeys_logit_bias,
    one_token_job,
    sample_probe,
    sends_kept_sets,
    sends_routed_experts,
    sends_top_logprobs,
)
from gateway.backends.versions import UNLABELLED, last_label, real_label
from gateway.errors import EngineError, GatewayError, SetupError
from gateway.options import PLAIN
from gateway.scheduler.policy import Policy
from gateway.settings import GatewaySettings
from gateway.templates.checks import Finding
from gateway.templates.images.runs import UnservedVision
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.round_trip import OPENING


@dataclass(frozen=True, slots=True)
class Fact:
    """One thing that was found out. It has a `remedy` if it may stand in the way of a run."""

    topic: str
    found: str
    remedy: str = ""


@dataclass(frozen=True, slots=True)
class _Feature:
    topic: str
    probe: Callable[[Backend, ChatModel], Awaitable[bool]]
    sglang_field: str
    needs: dict[str, str]
    """What each kind of engine needs for it."""


_FEATURES = (
    _Feature(
        "grammars",
        obeys_grammars,
        "structural_tag",
        {
            "sglang": "start SGLang with --grammar-backend xgrammar, and with its tokenizer",
            "vllm": "start vLLM with xgrammar, with its tokenizer, and before 0.32 without --reasoning-parser",
        },
    ),
    _Feature(
        "logit bias",
        obeys_logit_bias,
        "logit_bias",
        {"sglang": "see the engine's log", "vllm": "turn off speculative decoding"},
    ),
    _Feature(
        "routed experts",
        sends_routed_experts,
        "return_routed_experts",
        {
            "sglang": "serve a mixture-of-experts model with --enable-return-routed-experts",
            "vllm": "serve a mixture-of-experts model with --enable-return-routed-experts, on vLLM 0.24 or later",
        },
    ),
    _Feature(
        "sampling masks",
        sends_kept_sets,
        "return_sampling_mask",
        {"sglang": "use SGLang 0.5.16 or later", "vllm": "start a recent vLLM with --return-sampling-mask"},
    ),
    _Feature(
        "top logprobs",
        sends_top_logprobs,
        "top_logprobs_num",
        {"sglang": "see the engine's log", "vllm": "use vLLM 0.24 or later"},
    ),
)

_DISABLE_THE_BREAKER = (
    "Start it with --disable-circuit-breaker, unless you have: a short fault can shut an engine out for a minute."
)
_GO_DIRECTLY = "give --engine the address of each engine instead"
_SAMPLE_PLAINLY = "sample at temperature 1 with no cut, or have the trainer compute its own the same way"
_CONVENTIONS: dict[Convention, tuple[str, str]] = {
    "raw": (
        "of the logits, before the temperature and any cut",
        f"Start vLLM with --logprobs-mode processed_logprobs. Or {_SAMPLE_PLAINLY}.",
    ),
    "after_temperature": (
        "after the temperature, and before any cut",
        "With top-p or top-k, have the trainer leave the cut out too, or record kept_tokens.",
    ),
    "after_top_p": ("of the distribution that is sampled", ""),
    "unknown": ("the probe was inconclusive", f"Run tokentape audit on a recording, and {_SAMPLE_PLAINLY}."),
}


async def _describe_deployment(engine: Engine, policy: Policy) -> list[Fact]:
    """Try all that a run may depend on, with one-token calls. Each topic gives what it found, and perhaps a remedy."""
    model = policy.model
    meaning, remedy = _CONVENTIONS[engine.info.logprobs]
    facts = [
        Fact("in front", *await _router(engine)),
        Fact("versions", *await _unless_it_fails(_versions(engine, model))),
        Fact("cache salt", *await _unless_it_fails(_cache_salt(engine, policy))),
        Fact("KV cache", _cache_size(engine)),
        Fact("logprobs", f"{engine.info.logprobs}: {meaning}", remedy),
    ]
    facts += [Fact(feature.topic, *await _try_feature(feature, engine, model)) for feature in _FEATURES]
    if model.images:
        facts.append(Fact("images", *await _images(engine, model)))
    return facts


async def _unless_it_fails(finding: Awaitable[tuple[str, str]]) -> tuple[str, str]:
    try:
        return await finding
    except EngineError as error:
        return f"unknown. {error}", "See the engine's log."


async def _router(engine: Engine) -> tuple[str, str]:
    software = f"{engine.info.kind} {engine.info.version or 'of an unstated release'}"
    if not engine.router:
        return f"no router; the engine is {software}", ""
    found = f"the router {engine.router.name}, before {engine.count} of {software}"
    return found, _DISABLE_THE_BREAKER if engine.router.retries_errors else ""


async def _versions(engine: Engine, model: ChatModel) -> tuple[str, str]:
    answer = await sample_probe(engine.backend, one_token_job(model))
    label = last_label(answer) or await engine.ask_version()
    announce = "announce each version with POST /policy/resume, or staleness limits do nothing"
    if not label:
        return "none from the engine", f"Pause the gateway for each update and {announce}."
    if answer.versions:
        source = "the engine's spans, token by token"
    elif answer.final_version:
        source = "the engine's label before each call and at the end of its reply"
    else:
        source = "the engine's label before and after each call"
    if real_label(label):
        return f"{source}; now {label}", ""
    remedy = f"Label the weights when you update them (/update_weight_version), or {announce}."
    return f"{source}; now only {UNLABELLED!r}", remedy


async def _cache_salt(engine: Engine, policy: Policy) -> tuple[str, str]:
    flush = "Flush the engine's prefix cache with each update of the weights"
    if dropped := _dropped_by_router(engine, "cache_salt"):
        return dropped, f"{flush}, or {_GO_DIRECTLY}."
    is_obeyed = await obeys_cache_salt(engine.backend, policy.model, policy.longest_prompt)
    if is_obeyed is None:
        return "sent, but the engine reports no cached tokens by which to tell its effect", ""
    if is_obeyed:
        return "yes", ""
    return "no: the engine passes it over", f"{flush}. SGLang heeds the salt from 0.5.11 on."


def _cache_size(engine: Engine) -> str:
    info = engine.info
    if info.cache_tokens:
        return f"{engine.count * info.pooled_caches * info.data_parallel_ranks} of {info.cache_tokens:,} tokens"
    return "not stated, so the scheduler goes by the cached tokens in the replies, or by --kv-tokens"


async def _images(engine: Engine, model: ChatModel) -> tuple[str, str]:
    if isinstance(model.images, UnservedVision):
        return "no", model.images.reason
    try:
        await engine.image_probe.require()
    except GatewayError as error:
        return "no", str(error)
    return f"yes, checked by {engine.image_probe.check}", ""


async def _try_feature(feature: _Feature, engine: Engine, model: ChatModel) -> tuple[str, str]:
    cause = "The engine passes the request over."
    try:
        if await feature.probe(engine.backend, model):
            return "yes", ""
    except EngineError as error:
        cause = str(error)
    if dropped := _dropped_by_router(engine, feature.sglang_field):
        return dropped, f"If you need this, {_GO_DIRECTLY}."
    return f"no. {cause}", f"If you need this, {feature.needs.get(engine.info.kind, 'use SGLang or vLLM')}."


def _dropped_by_router(engine: Engine, field: str) -> str | None:
    if engine.router and isinstance(engine.backend, Server) and field in engine.backend.doubtful_fields:
        return f"no: {engine.router.name} drops {field}"
    return None


async def check_engine(model: ChatModel, server: Server) -> tuple[list[Finding], list[Fact]]:
    """Check an engine for its vocabulary, its context length and one real turn, and describe its deployment."""
    await server.start()
    vocabulary = await _check_vocabulary(model, server)
    if vocabulary.status == "failed":
        return [vocabulary, Finding("one real turn", "skipped", "Not with another vocabulary.")], []

    policy = Policy(model, GatewaySettings(model=model.files.name))
    try:
        engine = await policy.add_engine(server.url, server)
        context = await _check_context(policy, engine)
        turn = await _check_turn(policy, engine)
        return [vocabulary, context, turn], await _describe_deployment(engine, policy)
    finally:
        await policy.close()


async def _check_context(policy: Policy, engine: Engine) -> Finding:
    check = "context length"
    models_length = policy.model.files.context_length or "nothing"
    limits = await measure_limits(engine.backend, engine.info, policy.model.vocabulary.encode(PROBE_TEXT))
    if not limits:
        detail = f"The model says {models_length}, and the engine neither states a limit nor refuses to pass one."
        return Finding(check, "skipped", f"{detail} Give serve the engine's with --context-length.")
    length = min(policy.context_length, limits.length)
    detail = f"{length} tokens (the model says {models_length}, the engine {limits.length})"
    if limits.longest_call < limits.length:
        detail += f", of which the engine keeps {limits.length - limits.longest_call} for itself"
    return Finding(check, "ok", detail)


async def _check_vocabulary(model: ChatModel, server: Server) -> Finding:
    check = "same vocabulary"
    try:
        if await require_vocabulary(server, model.vocabulary):
            return Finding(check, "ok", "a sample text and the added tokens mean the same to the engine")
    except SetupError as error:
        return Finding(check, "failed", f"{error} Give that as --model.")
    return Finding(check, "skipped", "The engine tokenizes no text. It may have been started without its tokenizer.")


async def _check_turn(policy: Policy, engine: Engine) -> Finding:
    check = "one real turn"
    model = policy.model
    try:
        prompt = model.vocabulary.encode(model.renderer.opening(OPENING, TemplateInputs(), Counter()))
        job = Job("check", prompt, PLAIN, min(16, policy.room_after(len(prompt))), model.stop_ids)
        generation = (await engine.generate(job, None, "")).generation
        evidence.check(generation, job, model.vocabulary.size)
        spans = list(evidence.version_spans(generation))
    except GatewayError as error:
        return Finding(check, "failed", f"{error} See the engine's log, and docs/guides/engines.md for its flags.")
    if not spans:
        return Finding(check, "failed", "The engine finished without sampling a token. See its log.")
    version = spans[0].version or engine.version
    facts = f"{len(generation.token_ids)} tokens, logprobs {engine.info.logprobs}, version {version}"
    return Finding(check, "ok", f"{facts}: {model.text_of(generation.token_ids)!r}")
