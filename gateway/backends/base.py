"""The protocol that every engine is reached through."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec
from numpy.typing import NDArray

from gateway.backends.http import EngineHttp
from gateway.errors import EngineError, EngineRefused
from gateway.options import Sampling
from gateway.templates.images.runs import PromptImages
from recorder.turn import TokenIds, VersionSpan

_SENT_AS_THEY_ARE = Sampling.model_fields.keys() - {"max_tokens", "stop_token_ids", "logit_bias"}

Convention = Literal["raw", "after_temperature", "after_top_p", "unknown"]
"""Which distribution an engine takes its logprobs from."""

OnTokens = Callable[[Sequence[int]], None]
"""Is given newly sampled ids, while the rest of the reply is still being sampled."""

_BAN = -100.0  # The strongest bias that both engines take.
_TOO_MANY = re.compile(r"(?:At most|Image count \d+ exceeds limit) (\d+)(?: image| per request)")


@dataclass(frozen=True, slots=True)
class Extras:
    """What a call asks for besides ids and logprobs."""

    experts_from: int | None = None
    """The first position whose routed experts are wanted."""
    kept_tokens: bool = False
    """Whether the set that the sampler chose each token from is wanted."""
    top_logprobs: int = 0
    """How many of the likeliest tokens are wanted at each position."""
    top_p_sets: bool = False
    """Whether kept sets are wanted in the way of slime's build of SGLang. Any other engine passes this over."""


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    """One call to an engine."""

    session_id: str
    """Calls of one session usually extend one another, so they are best sent to one prefix cache."""
    prompt: TokenIds
    """Every id that the model reads, as an array of int32."""
    sampling: Sampling
    """The temperature, the cuts and any penalties. A backend applies all of them, or refuses the call."""
    max_tokens: int
    """The room for this call, which takes the place of the sampling's own limit."""
    stop_ids: frozenset[int]
    """Sampling ends with the first of these."""
    grammar: dict[str, Any] | None = None
    """An XGrammar structural tag."""
    adapter: str | None = None
    """The name of a LoRA adapter to sample with. A backend that can't apply it, or the grammar, refuses the call."""
    extras: Extras = Extras()
    """What to record besides ids and logprobs."""
    images: PromptImages | None = None
    """The images whose runs `prompt` holds, if any. Only a backend that `takes_images` is given such a job."""
    routing_key: str = ""
    """Calls with one key are best sent to one prefix cache. A group's members share it, or it is the session's id."""
    rank: int | None = None
    """The data-parallel rank to sample on, if `EngineInfo.data_parallel_ranks` offers several."""
    cache_salt: str | None = None
    """It changes with the weights. Keys and values that were cached under another salt must not be read."""
    seed: int | None = None
    """A new one for each call, if there are several engines. Those that began alike would otherwise sample alike."""


@dataclass(frozen=True, slots=True)
class Generation:
    """What an engine says that it sampled. The gateway checks it before anything is recorded."""

    token_ids: Sequence[int]
    """The sampled ids alone, without the prompt."""
    logprobs: Sequence[float | None]
    """One for each id."""
    ending: Literal["stop", "length", "abort"]
    """After an abort, the gateway asks for the rest in another call."""
    versions: Sequence[VersionSpan] = ()
    """Which weights sampled which of these tokens. Without spans, `Backend.version` is asked."""
    prompt_tokens: int | None = None
    """The length of the prompt that the engine saw, if it says."""
    straddles: bool = False
    """The version changed during the call, and the engine didn't say where."""
    experts: NDArray[Any] | None = None
    """The routed experts, shaped (positions, layers, experts for a token), or flat."""
    kept: Sequence[list[int]] = ()
    """For each token, the ids that the sampler chose it from."""
    top: Sequence[list[tuple[int, float]]] = ()
    """For each token, the likeliest ids with their logprobs."""
    final_version: str | None = None
    """The label of the weights when the call ended, from an engine that gives only that. Earlier tokens may differ."""
    prompt_ids: Sequence[int] | None = None
    """For a job with images: the engine's echo of the prompt, after it has expanded their placeholders."""
    cached_tokens: int | None = None
    """How much of the prompt came from the engine's prefix cache, if it says."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineInfo:
    """What an engine says of itself. Most of it goes into each turn's provenance."""

    kind: str
    """What sort of engine it is, such as `sglang`."""
    model: str
    """Its own name for the model."""
    version: str | None = None
    """The release of the engine's software, not the label of its weights."""
    dtype: str | None = None
    """What it samples in, such as `bfloat16`. The audit takes its tolerance from this."""
    context_length: int | None = None
    """The most tokens in a prompt and its reply together. With None, the model's own holds."""
    reserved_tokens: int = 1
    """How much of the context a prompt has to leave free."""
    logprobs: Convention = "unknown"
    """If this is left unknown, the gateway finds it out with two one-token calls."""
    quantization: str | None = None
    """How its weights are quantized, if they are."""
    data_parallel_ranks: int = 1
    """Among how many prefix caches a job's `rank` can choose."""
    cache_tokens: int | None = None
    """How many tokens each of its prefix caches holds. With None, the scheduler goes by `Generation.cached_tokens`."""
    pooled_caches: float = 1
    """How many of them an engine has among which a job can't choose, or this gateway's part of those."""
    longest_live_call: int | None = None
    """If a stream's cost grows faster than its length: how many tokens to ask for at once under live delivery."""


class Backend(ABC):
    """How the gateway calls one engine. Every method runs on the gateway's event loop, and must not block it."""

    takes_images: bool = False
    """Whether `generate` shows the model `Job.images`. The gateway tests that, before it sends the first."""

    @abstractmethod
    async def start(self) -> EngineInfo:
        """Get ready to sample, and describe the engine."""

    @abstractmethod
    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        """Sample once. Cancelling the call has to stop the engine.

        A stop token, and the whole token in which a stop string ends, are among the ids. A backend may ignore stop
        strings, since the gateway finds them afterwards.

        Args:
            job: The prompt, and how to sample after it.
            on_tokens: If given, it may be passed the new ids as they come, for live delivery.

        Raises:
            EngineUnavailable: The call may succeed if it is repeated, which it is for up to `engine_patience` seconds.
            EngineRefused: The engine found fault with the call itself.
        """

    async def version(self) -> str | None:
        """The label of the weights that are loaded now. With None, tokens get the version that was announced."""
        return None

    async def ping(self) -> None:
        """Return promptly if the engine is alive, however busy it is. Raise `EngineUnavailable`, or hang, if it isn't.

        This is how a frozen engine is told from one that samples a long reply.
        """
        return

    def release(self, session_id: str) -> None:
        """Drop whatever is kept for a session, which has finished or moved to another engine."""
        return

    async def close(self) -> None:
        """Free what the backend holds. It isn't called again."""
        return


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


async def list_workers(http: EngineHttp) -> list[dict[str, Any]]:
    """What a router says of each engine behind it."""
    workers = (await http.get("/workers")).get("workers")
    return workers if isinstance(workers, list) else []


class _Tokens(msgspec.Struct):
    tokens: list[int]


class Server(Backend):
    """An engine that runs elsewhere, perhaps as one of several behind a `router`. It can also score a prompt.

    Attributes:
        model: Its own name for the model.
        unsupported: The settings that it would refuse or pass over, each with a message that gives the remedy.
        doubted: Those that join them unless a probe shows their effect, each with the message for that case.
        doubtful_fields: The fields of a call that the router's own release drops, until an answer shows their effect.
        repeats_itself: Whether it samples the same tokens again for a call that has no seed of its own.
    """

    takes_images = True

    def __init__(self, url: str, router: Router | None = None) -> None:
        self.url = url
        self.router = router
        self.model = ""
        self.unsupported: dict[str, str] = {}
        self.doubted: dict[str, str] = {}
        self.doubtful_fields: frozenset[str] = frozenset()
        self.repeats_itself = False

    async def count_engines(self) -> int:
        """How many engines serve at this address now."""
        return 1

    @abstractmethod
    async def tokenize(self, text: str) -> list[int]:
        """The ids that the server's own tokenizer gives a text. Raises `EngineRefused` if it has no way to say."""

    @abstractmethod
    async def reach(self) -> None:
        """Ask something that needs no weights. Raise `EngineUnavailable`, or hang, if the server isn't there."""

    @abstractmethod
    async def score(
        self, token_ids: TokenIds, start: int, adapter: str | None, images: PromptImages | None = None
    ) -> list[float]:
        """The raw logprob of each id from position `start` on, given those before it and the `images` among them."""


class HttpServer(Server):
    """A server that the gateway calls over HTTP itself."""

    def __init__(self, http: EngineHttp, router: Router | None = None) -> None:
        super().__init__(http.url, router)
        self._http = http
        self._most_stop_strings = 0
        self._scoring_salt = secrets.token_hex(8)
        """Scoring mustn't read what older weights have left in a cache either."""

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        """Sample once. Stop strings past the server's limit are withheld, and the gateway finds them afterwards."""
        stop = job.sampling.stop[: self._most_stop_strings]
        try:
            return await self._generate(_stopping_at(job, stop), on_tokens)
        except EngineRefused as refusal:
            if not (stop and "stop" in str(refusal)):
                raise
        generation = await self._generate(_stopping_at(job, ()), on_tokens)
        self._most_stop_strings = len(stop) - 1
        return generation

    @abstractmethod
    async def _generate(self, job: Job, on_tokens: OnTokens | None) -> Generation:
        """Sample one reply. The call is streamed only if there is an `on_tokens` to pass new ids to."""

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        (answer,) = [event async for event in self._http.post("/tokenize", body, _Tokens)]
        return answer.tokens

    async def count_engines(self) -> int:
        return len(await list_workers(self._http)) if self.router else 1

    async def close(self) -> None:
        """Close the connections to the server, which goes on running."""
        await self._http.close()

    async def reach(self) -> None:
        if await self.count_engines() > 1:  # The router would ask only one of them, which says nothing of the rest.
            return
        is_passed_on = not self.router or self.router.passes_every_route
        await self._http.get("/v1/models" if is_passed_on else "/get_model_info")


def sampling_fields(job: Job) -> dict[str, Any]:
    """Those that SGLang and vLLM name alike. Each is sent, or a server would fill it with a preference of its own."""
    sampling = job.sampling
    return {name: getattr(sampling, name) for name in _SENT_AS_THEY_ARE} | {
        "n": 1,
        "ignore_eos": False,
        "skip_special_tokens": False,
        "stop_token_ids": sorted(job.stop_ids),
        "logit_bias": with_bans({str(token_id): bias for token_id, bias in sampling.logit_bias.items()}, job.images),
    }


def _stopping_at(job: Job, stop: tuple[str, ...]) -> Job:
    if stop == job.sampling.stop:
        return job
    return replace(job, sampling=job.sampling.model_copy(update={"stop": stop}))


def count_in(stated: object) -> int | None:
    """The number that a server states, as JSON or as a metric's label. None if that is no number above 0."""
    return int(str(stated)) or None if str(stated).isdecimal() else None


def is_older(release: object, than: tuple[int, ...]) -> bool:
    """Whether the release that a server states, such as `0.5.15.post1`, is known to be older than another."""
    numbers = re.match(r"(\d+)\.(\d+)\.(\d+)", str(release))
    return numbers is not None and tuple(map(int, numbers.groups())) < than


# What servers share in sending images


class ImagesRefused(EngineError):
    """The engine takes no more than `most` images in a prompt, which may be none."""

    def __init__(self, message: str, most: int) -> None:
        super().__init__(message)
        self.most = most


def with_bans(logit_bias: dict[str, float], images: PromptImages | None) -> dict[str, float] | None:
    """A call's logit bias as the engines take it. With images, it also bans the ids that would pass for another."""
    if images:
        return logit_bias | {str(token_id): _BAN for token_id in sorted(images.banned_ids)}
    return logit_bias or None


@contextmanager
def blaming_too_many_images() -> Iterator[None]:
    """Raise `ImagesRefused` for a refusal that states the engine's limit on images."""
    try:
        yield
    except EngineRefused as refusal:
        if stated := _TOO_MANY.search(str(refusal)):
            message = f"The prompt has more images than the engine takes. {refusal}"
            raise ImagesRefused(message, int(stated[1])) from None
        raise
