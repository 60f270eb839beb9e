"""The part of `tokentape check` that tries an engine: does it serve this model, and how is it deployed?"""

from collections import Counter

from gateway.backends import evidence
from gateway.backends.base import Job, Server
from gateway.backends.context import measure_limits
from gateway.errors import GatewayError, SetupError
from gateway.options import PLAIN
from gateway.policy.deployment import Fact, describe_deployment
from gateway.policy.description import require_vocabulary
from gateway.policy.engine import Engine
from gateway.policy.features import PROBE_TEXT
from gateway.policy.policy import Policy
from gateway.templates.checks import Finding
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.round_trip import OPENING


async def check_engine(model: ChatModel, server: Server) -> tuple[list[Finding], list[Fact]]:
    """Check an engine for its vocabulary, its context length and one real turn, and describe its deployment."""
    await server.start()
    vocabulary = await _check_vocabulary(model, server)
    if vocabulary.status == "failed":
        return [vocabulary, Finding("one real turn", "skipped", "Not with another vocabulary.")], []

    policy = Policy(model)
    try:
        engine = await policy.add_engine(server.url, server)
        context = await _check_context(policy, engine)
        turn = await _check_turn(policy)
        return [vocabulary, context, turn], await describe_deployment(engine, policy)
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


async def _check_turn(policy: Policy) -> Finding:
    check = "one real turn"
    model = policy.model
    try:
        prompt = model.vocabulary.encode(model.renderer.opening(OPENING, TemplateInputs(), Counter()))
        job = Job("check", prompt, PLAIN, min(16, policy.room_after(len(prompt))), model.stop_ids)
        engine, generation, *_ = await policy.pool.generate(job, None, [])
        evidence.check(generation, job, model.vocabulary.size)
        spans = list(evidence.version_spans(generation))
    except GatewayError as error:
        return Finding(check, "failed", f"{error} See the engine's log, and docs/engines.md for its flags.")
    if not spans:
        return Finding(check, "failed", "The engine finished without sampling a token. See its log.")
    facts = f"{len(generation.token_ids)} tokens, logprobs {engine.info.logprobs}, version {spans[0].version}"
    return Finding(check, "ok", f"{facts}: {model.text_of(generation.token_ids)!r}")
