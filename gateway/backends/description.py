"""Finds out what an engine is, when it joins and whenever it comes back: by asking, and by a few one-token calls."""

import asyncio
import contextlib
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import PIL.Image

from gateway.backends import evidence
from gateway.backends.base import Backend, Convention, EngineInfo, Generation, ImagesRefused, Job, Server
from gateway.backends.evidence import is_label
from gateway.backends.http import NoSuchRoute
from gateway.backends.probes import (
    in_time,
    obeys_grammars,
    obeys_logit_bias,
    one_token_job,
    repeats_itself,
    sample_probe,
)
from gateway.errors import BadEvidence, CallFailed, EngineError, EngineRefused, EngineUnavailable, SetupError
from gateway.options import PLAIN
from gateway.templates.images.reading import as_png
from gateway.templates.images.runs import ImageRuns, reading_from
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.vocabulary import Vocabulary
from recorder.messages import Image, Message
from recorder.turn import TokenIds

log = logging.getLogger("tokentape")

_NOISE = 0.2  # Between two runs in bfloat16.
_SAMPLE_TEXT = "The quick brown fox, 1234567890 times:\n    def café(日本語): return '🦜'\n"
_ADDED_TOKENS_IN_A_SAMPLE = 128

ImageCheck = Literal["echo", "length", "none"]
"""What of an engine's expanded prompt can be compared with ours: every id, their number, or nothing."""

_SIZE = (512, 128)  # A wide image has few tiles.
_COLOURS = ("red", "blue")
_QUESTION = "What is this <image>?"
_SPELLED_BY_LETTER = "odd"
_ADVICE = {
    "sglang": "SGLang needs --mm-preprocess-cache-size-mb 1024, or it tokenizes a prompt with images again.",
    "vllm": "vLLM needs --enable-scale-out, and a --limit-mm-per-prompt that allows images.",
}

_MORE_THAN_ANY_CONTEXT = 1 << 24
_SGLANGS_MARGIN = 6  # Its limit on a prompt lies this far below what it can hold in all.

# Other refusals may quote a harness's schema, which mustn't be able to shrink the context for everyone.
_ABOUT_LENGTH = re.compile(
    r"(The engine answered \d+: )?"
    r"(Requested token count|The input \(|Input length \(|The decoder prompt|This model's maximum|'max_tokens' or)"
)
_PROMPT_LIMIT = re.compile(r"maximum allowed length \((\d+) tokens")
_CONTEXT_LIMIT = re.compile(r"(?:context|model) length (?:is |of |\()(\d+)")
_COUNTED_PROMPT = re.compile(r"(?:The input \(|tokens: )(\d+) tokens")


@dataclass(frozen=True, slots=True)
class ContextLimits:
    """The limits of one engine, in tokens: first as it describes itself, and then as its refusals show.

    A description may be missing, since some routers pass none on. It may also be too generous, since SGLang counts its
    draft tokens toward the context, and its releases differ by a token on what fits.
    """

    length: int
    """The context length."""
    longest_prompt: int
    longest_call: int
    """The most that a prompt and the reply that is asked for may come to."""

    @classmethod
    def stated(cls, info: EngineInfo) -> Self | None:
        """The limits that an engine's description gives, if it gives any."""
        if not info.context_length:
            return None
        return cls(info.context_length, info.context_length - info.reserved_tokens, info.context_length)


def learn_limits(known: ContextLimits | None, refusal: EngineRefused, job: Job) -> ContextLimits | None:
    """The limits in the light of an engine's refusal of `job`. They are `known` if it wasn't about length."""
    shown = _limits_shown(str(refusal), len(job.prompt), job.max_tokens)
    if not (shown and known):
        return shown or known
    length = known.length
    if shown.length < known.longest_call:  # Otherwise it is the same context, less the draft tokens.
        length = shown.length
    return ContextLimits(
        length=length,
        longest_prompt=min(known.longest_prompt, shown.longest_prompt),
        longest_call=min(known.longest_call, shown.longest_call),
    )


def _limits_shown(message: str, prompt_tokens: int, max_tokens: int) -> ContextLimits | None:
    if not _ABOUT_LENGTH.match(message):
        return None
    if stated := _PROMPT_LIMIT.search(message):
        limit = int(stated[1])
        length = limit + _SGLANGS_MARGIN
        return ContextLimits(length, min(limit, prompt_tokens - 1), length)  # SGLang 0.5 refuses the limit itself.
    if stated := _CONTEXT_LIMIT.search(message):
        length = int(stated[1])
        counted = _COUNTED_PROMPT.search(message)
        draft_tokens = int(counted[1]) - prompt_tokens if counted else 0
        longest_call = min(length - draft_tokens, prompt_tokens + max_tokens - 1)  # SGLang 0.5.9 refuses an exact fit.
        return ContextLimits(length, longest_call - 1, longest_call)
    return None


class _Accepted(Exception):
    """The engine has begun to sample, which is all that a probe needed to know."""


def _hang_up(_: Sequence[int]) -> None:
    raise _Accepted


async def measure_limits(backend: Backend, info: EngineInfo, prompt: TokenIds) -> ContextLimits | None:
    """Find an engine's limits. SGLang is asked for an impossibly long reply, since its refusal states them."""
    limits = ContextLimits.stated(info)
    if not (isinstance(backend, Server) and info.kind == "sglang"):
        return limits
    job = Job("probe", prompt, PLAIN, _MORE_THAN_ANY_CONTEXT, stop_ids=frozenset())
    with contextlib.suppress(_Accepted, EngineError):
        try:
            await backend.generate(job, _hang_up)
        except EngineRefused as refusal:
            if backend.router and isinstance(refusal, NoSuchRoute):
                raise SetupError(backend.router.without_token_route()) from None
            limits = learn_limits(limits, refusal, job)
    if not limits:
        return None
    longest_prompt = min(limits.longest_prompt, limits.length - info.reserved_tokens)
    return ContextLimits(limits.length, longest_prompt, limits.longest_call)


class ImageProbe:
    """Finds out once whether an engine of the given `kind` takes images exactly. A failure is tried anew each time.

    An engine answers 200 to a call whose images were dropped, or whose ids it has tokenized again. So the probe's
    prompt is spelled as no tokenizer would spell it, and quotes a tag that an engine might take for an image.
    """

    def __init__(self, backend: Backend, model: ChatModel, kind: str) -> None:
        self._backend = backend
        self._model = model
        self._kind = kind
        self._one_at_a_time = asyncio.Lock()
        self.check: ImageCheck | None = None
        """How the engine's prompts are checked. None until it has passed."""

    async def require(self) -> None:
        """Raise `ImagesRefused`, which says what the engine lacks, unless it passes or has passed."""
        if not self._backend.takes_images:
            raise ImagesRefused(f"The prompt has an image, and the backend of this {self._kind} engine takes none.", 0)
        async with self._one_at_a_time:
            if self.check:
                return
            try:
                self.check = await self._probe()
            except EngineUnavailable:
                raise
            except EngineError as error:
                raise ImagesRefused(self._explained(error), 0) from None

    def check_echo(self, generation: Generation) -> None:
        """Raise `BadEvidence` if an engine that echoed the probe's prompt has sampled without an echo."""
        if self.check == "echo" and generation.prompt_ids is None:
            raise BadEvidence("The engine didn't echo the prompt, so nothing shows where it put the images.")

    async def _probe(self) -> ImageCheck:
        assert isinstance(self._model.images, ImageRuns)
        answers = []
        for colour in _COLOURS:
            job = self._job(self._model.images, colour)
            answer = await self._sample(job)
            if not answer.token_ids:
                raise EngineUnavailable("The engine aborted a probe.")
            evidence.check(answer, job, self._model.vocabulary.size)
            answers.append(answer)
        first, second = answers
        if first.token_ids == second.token_ids and first.logprobs == second.logprobs:
            raise BadEvidence("It gives the same logprob after two different images, so it sees neither.")
        if first.prompt_ids is not None:
            return "echo"
        return "none" if first.prompt_tokens is None else "length"

    async def _sample(self, job: Job) -> Generation:
        """Some engines answer any image with a 500. Unlike a passing fault, that comes again after text is served."""
        with contextlib.suppress(CallFailed):
            return await sample_probe(self._backend, job)
        await sample_probe(self._backend, one_token_job(self._model))
        try:
            return await sample_probe(self._backend, job)
        except CallFailed as error:
            raise EngineError(str(error)) from None

    def _job(self, runs: ImageRuns, colour: str) -> Job:
        model = self._model
        file = as_png(PIL.Image.new("RGB", _SIZE, colour))
        image = Image(file.digest, file.width, file.height)
        text = model.renderer.opening([Message("user", _QUESTION, images=(image,))], TemplateInputs(), Counter())
        token_ids, placed = runs.place(model.vocabulary.encode(text), [image])
        job = one_token_job(model)
        letters = [model.vocabulary.encode(letter) for letter in _SPELLED_BY_LETTER]
        prompt = np.concatenate([token_ids, *letters, job.prompt])
        return replace(job, prompt=prompt, images=runs.in_prompt(placed, reading_from({file.digest: file.data})))

    def _explained(self, error: EngineError) -> str:
        sentences = [f"The engine fails a probe with an image. {str(error).rstrip('.')}."]
        if self._kind in _ADVICE:
            sentences.append(_ADVICE[self._kind])
        if isinstance(self._backend, Server) and self._backend.router:
            sentences.append(
                f"Or the router in front of it, {self._backend.router.name}, drops images. "
                "Then give --engine the address of each engine instead."
            )
        return " ".join([*sentences, "See docs/guides/models.md."])


async def describe(backend: Backend, model: ChatModel) -> EngineInfo:
    """Start a backend, check its vocabulary, and find out what its logprobs mean if it doesn't say."""
    info = await backend.start()
    spelled: dict[
        str, Any
    ] = {}  # These go into each turn's provenance, and a server can describe itself with any JSON.
    for name in ("kind", "model", "version", "dtype", "quantization"):
        value = getattr(info, name)
        if value is not None and not is_label(value):
            spelled[name] = ascii(value)[:200]
    if isinstance(backend, Server):
        await require_vocabulary(backend, model.vocabulary)
    logprobs = await probe_convention(backend, model) if info.logprobs == "unknown" else info.logprobs
    return replace(info, logprobs=logprobs, **spelled)


async def find_quirks(server: Server, model: ChatModel, kind: str) -> None:
    """Try what a server may refuse or pass over, and whether it samples alike each time. Its attributes get the result.

    A reply doesn't show whether a grammar or a bias shaped it, so each that is in doubt has to prove itself.
    """
    if kind == "sglang" and not server.repeats_itself:
        server.repeats_itself = await _passes(repeats_itself(server, model))
    for setting, probe in (("grammars", obeys_grammars), ("logit_bias", obeys_logit_bias)):
        if setting in server.doubted and not await _passes(probe(server, model)):
            server.unsupported[setting] = server.doubted[setting]
    if kind == "vllm":
        try:
            await sample_probe(server, one_token_job(model, temperature=1.0, min_p=0.01, logit_bias={0: 1.0}))
        except EngineError as error:
            if _is_outage(error):
                raise
            if "speculative" in str(error):
                message = f"{str(error).rstrip('.')}. Turn that off, or use a vLLM later than 0.32."
                server.unsupported |= dict.fromkeys(("min_p", "logit_bias"), message)


async def _passes(probe: Awaitable[bool]) -> bool:
    """A probe's answer. An engine that refuses or fails the call doesn't pass, and only an outage is raised."""
    try:
        return await probe
    except EngineError as error:
        if _is_outage(error):
            raise
        return False


def _is_outage(error: EngineError) -> bool:
    """Whether an error says that the engine is away, and so nothing of what it can do."""
    return isinstance(error, EngineUnavailable) and not isinstance(error, CallFailed)


async def require_vocabulary(server: Server, vocabulary: Vocabulary) -> bool:
    """Raise `SetupError` if ids mean other tokens to a server. Gives whether it could be asked.

    This comes before any id is sent, since one that SGLang doesn't know would take it down.
    """
    added = [token for token, token_id in vocabulary.added.items() if token_id < vocabulary.size]
    text = _SAMPLE_TEXT + " a ".join(added[:_ADDED_TOKENS_IN_A_SAMPLE])
    try:
        theirs = await in_time(server.tokenize(text), "didn't tokenize a text")
    except EngineError as error:
        if _is_outage(error):
            raise
        return False
    # It may split or space words otherwise, begin with a token of its own, or read no control token in any text.
    ours = vocabulary.encode(text).tolist()
    is_in_range = all(0 <= token_id < vocabulary.size for token_id in theirs)
    has_our_meaning = is_in_range and _letters(vocabulary.decode(ours)) in _letters(vocabulary.decode(theirs))
    our_control_ids = set(vocabulary.added.values()).intersection(ours)
    found = our_control_ids.intersection(theirs)
    if not has_our_meaning or (found and found != our_control_ids):
        raise SetupError(
            f"The engine at {server.url} has another vocabulary: it encodes text otherwise than the model that was "
            f"named. It serves {server.model!r}."
        )
    return True


def _letters(text: str) -> str:
    return "".join(text.split())


async def probe_convention(backend: Backend, model: ChatModel) -> Convention:
    """Find out which distribution an engine takes its logprobs from, which depends on its flags.

    The likeliest token is scored twice: greedily, which every engine reports raw, and then hot under a tiny top-p.
    Raw logprobs come out the same, those after temperature come out lower, and those after top-p come out 0.
    """
    try:
        jobs = [one_token_job(model), one_token_job(model, temperature=2.0, top_p=1e-6)]
        raw, hot = [next(iter((await sample_probe(backend, job)).logprobs), None) for job in jobs]
    except EngineError as error:
        if _is_outage(error) and isinstance(backend, Server):  # It is asked again when it is up.
            raise
        log.warning("The engine's logprob convention is recorded as unknown. Its probe failed: %r", error)
        return "unknown"
    if raw is not None and hot is not None and raw < -2 * _NOISE:
        if hot > -1e-4:
            return "after_top_p"
        if abs(hot - raw) < _NOISE:
            return "raw"
        if hot < raw - 2 * _NOISE:
            return "after_temperature"
    log.warning("The engine's logprob convention is recorded as unknown. Its probe gave %s, then %s.", raw, hot)
    return "unknown"
