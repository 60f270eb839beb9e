"""The part of `tokentape check` that tries an engine: does it serve this model, and how is it deployed?"""

from collections import Counter

import msgspec

from gateway.backends import evidence
from gateway.backends.base import EngineInfo, Job, Server
from gateway.backends.context import measure_limits
from gateway.backends.http import EngineHttp
from gateway.errors import EngineError, GatewayError
from gateway.options import PLAIN
from gateway.policy.convention import PROBE_TEXT
from gateway.policy.deployment import Fact, describe_deployment
from gateway.policy.engine import Engine
from gateway.policy.policy import Policy
from gateway.templates.checks import Finding
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.round_trip import OPENING

_SAMPLE_TEXT = "The quick brown fox, 1234567890 times:\n    def café(日本語): return '🦜'\n"


class _Tokens(msgspec.Struct):
    tokens: list[int]


async def check_engine(
    model: ChatModel, backend: Server, url: str, key: str | None
) -> tuple[list[Finding], list[Fact]]:
    """Check the engine at `url` for its vocabulary, context length and one real turn, and describe its deployment."""
    vocabulary = await _check_vocabulary(model, await backend.start(), url, key)
    if vocabulary.status == "failed":  # An id that SGLang doesn't know would take it down.
        return [vocabulary, Finding("one real turn", "skipped", "Not with another vocabulary.")], []

    policy = Policy(model)
    try:
        engine = await policy.add_engine(url, backend)
        context = await _check_context(policy, engine)
        turn = await _check_turn(policy)
        return [vocabulary, context, turn], await describe_deployment(engine, model)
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


async def _check_vocabulary(model: ChatModel, engine: EngineInfo, url: str, key: str | None) -> Finding:
    check = "same vocabulary"
    vocabulary = model.vocabulary
    text = _SAMPLE_TEXT + " a ".join(vocabulary.added)
    body = {"model": engine.model, "prompt": text, "add_special_tokens": False}
    http = EngineHttp(url, 60, key)
    try:
        (theirs,) = [answer.tokens async for answer in http.post("/tokenize", body, _Tokens)]
    except EngineError as error:
        advice = "Behind a router, run this once more with an engine's own address."
        return Finding(check, "skipped", f"Its /tokenize route can't be used. {advice} {error}")
    finally:
        await http.close()
    if theirs != vocabulary.encode(text).tolist():
        return Finding(check, "failed", f"The engine encodes text otherwise. Give the --model of {engine.model}.")
    return Finding(check, "ok", f"a sample text and all {len(vocabulary.added)} added tokens encode alike")


async def _check_turn(policy: Policy) -> Finding:
    check = "one real turn"
    model = policy.model
    try:
        prompt = model.vocabulary.encode(model.renderer.opening(OPENING, TemplateInputs(), Counter()))
        job = Job("check", prompt, PLAIN, min(16, policy.room_after(len(prompt))), model.stop_ids)
        engine, generation = await policy.pool.generate(job, None, [])
        evidence.check(generation, job, model.vocabulary.size)
        spans = list(evidence.version_spans(generation))
    except GatewayError as error:
        return Finding(check, "failed", f"{error} See the engine's log, and docs/engines.md for its flags.")
    if not spans:
        return Finding(check, "failed", "The engine finished without sampling a token. See its log.")
    facts = f"{len(generation.token_ids)} tokens, logprobs {engine.info.logprobs}, version {spans[0].version}"
    return Finding(check, "ok", f"{facts}: {model.text_of(generation.token_ids)!r}")
