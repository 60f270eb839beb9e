"""Checks that an engine serves the model that the gateway renders for."""

from collections import Counter

import msgspec

from gateway.backends.base import Backend, EngineInfo, Job
from gateway.backends.http import EngineHttp
from gateway.errors import EngineError, GatewayError
from gateway.options import PLAIN, SessionOptions
from gateway.policy.policy import Policy
from gateway.templates.checks import OPENING, Finding
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.turn.generate import Generating

_SAMPLE = "The quick brown fox, 1234567890 times:\n    def café(日本語): return '🦜'\n"


class _Tokens(msgspec.Struct):
    tokens: list[int]


async def check_engine(model: ChatModel, backend: Backend, url: str, key: str | None) -> list[Finding]:
    vocabulary = await _check_vocabulary(model, await backend.start(), url, key)
    if vocabulary.status == "failed":  # An id that SGLang doesn't know would take it down.
        return [vocabulary, Finding("one real turn", "skipped", "Not with another vocabulary.")]
    policy = Policy(model)
    engine = (await policy.add_engine(url, backend)).info
    own, engines = model.files.context_length, engine.context_length
    lengths = f"{policy.context_length} tokens (the model says {own or 'nothing'}, the engine {engines or 'nothing'})"
    return [vocabulary, Finding("context length", "ok", lengths), await _check_turn(policy, engine)]


async def _check_vocabulary(model: ChatModel, engine: EngineInfo, url: str, key: str | None) -> Finding:
    vocabulary, check = model.vocabulary, "same vocabulary"
    text = _SAMPLE + " a ".join(vocabulary.added)
    body = {"model": engine.model, "prompt": text, "add_special_tokens": False}
    http = EngineHttp(url, 60, key)
    try:
        (theirs,) = [answer.tokens async for answer in http.post("/tokenize", body, _Tokens)]
    except EngineError as error:
        return Finding(check, "skipped", f"Its /tokenize route can't be used. {error}")
    finally:
        await http.close()
    if theirs != vocabulary.encode(text).tolist():
        return Finding(check, "failed", f"The engine encodes text otherwise. Give the --model of {engine.model}.")
    return Finding(check, "ok", f"a sample text and all {len(vocabulary.added)} added tokens encode alike")


async def _check_turn(policy: Policy, engine: EngineInfo) -> Finding:
    model, check = policy.model, "one real turn"
    try:
        prompt = model.vocabulary.encode(model.renderer.opening(OPENING, TemplateInputs(), Counter()))
        job = Job("check", prompt, PLAIN, min(16, policy.room_after(len(prompt))), model.stop_ids)
        sample = await Generating(policy, job, SessionOptions.model_validate({})).run()
    except GatewayError as error:
        return Finding(check, "failed", f"{error} See the engine's log, and docs/engines.md for its flags.")
    facts = f"logprobs {engine.logprobs}, version {sample.versions[0].version}"
    return Finding(check, "ok", f"{len(sample.token_ids)} tokens, {facts}: {sample.words!r}")
