"""Talks to SGLang through `/generate`, which takes token ids and returns ids with their logprobs.

Release 1.0 gives each token's version, and 0.5 its label before the call and at the reply's end. A prompt has to leave
6 or 7 tokens of the context free. Sampling masks need 0.5.16, the cache's salt 0.5.11, and grammars a server without
`--skip-tokenizer-init`. 0.5.9 has no `repetition_penalty`, which goes unnoticed behind `sglang-router`. Without
`--incremental-streaming-output`, a live reply is taken in calls of 1,024 tokens, and a pause can fall between two.
"""

import math
import secrets
from collections.abc import Iterator
from contextlib import aclosing
from itertools import pairwise
from typing import Any, Literal

import msgspec
import numpy as np
import pybase64
from numpy.typing import NDArray

from gateway.backends.base import (
    EngineInfo,
    Generation,
    HttpServer,
    Job,
    OnTokens,
    Router,
    blaming_too_many_images,
    count_in,
    is_older,
    sampling_fields,
)
from gateway.backends.evidence import check_echo
from gateway.backends.http import EngineHttp, LongJson, NoSuchRoute, failure, stream_failure
from gateway.errors import BadEvidence, EngineUnavailable
from gateway.templates.images.runs import PromptImages
from recorder.messages import media_type
from recorder.turn import TokenIds, VersionSpan

_RESERVED_TOKENS = 6  # SGLang refuses a prompt that comes closer than this to its context length.
_MOST_STOP_STRINGS = 32
_NO_TOKENIZER = "SGLang follows no grammar without its tokenizer. Start it without --skip-tokenizer-init."
_NO_PENALTY = "This SGLang accepts repetition_penalty, and doesn't apply it. Use SGLang 0.5.10 or later."

# Unless a server flag says otherwise, each event of a stream repeats all the tokens before it. So a live reply is taken
# in several calls, each with a bounded number of events.
_LONGEST_LIVE_CALL = 1024
_EVENTS_IN_A_CALL = 128
_MOST_TOKENS_IN_AN_EVENT = 64

_Scored = tuple[float | None, int, Any]
"""How SGLang reports one token: its logprob, its id and its text."""


class _Finish(msgspec.Struct):
    type: Literal["stop", "length", "abort"]
    message: str | None = None
    status_code: int | None = None


class _Meta(msgspec.Struct):
    completion_tokens: int
    finish_reason: _Finish | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_token_logprobs: list[_Scored] | None = None
    weight_versions: list[VersionSpan] | None = None
    weight_version: str | int | None = None
    input_token_logprobs: list[_Scored] | None = None
    output_top_logprobs: list[list[_Scored] | None] | None = None
    output_token_sampling_mask: list[list[int]] | None = None
    routed_experts: bytes | None = None  # msgspec undoes the base64.
    top_p_token_ids: bytes = b""
    top_p_token_offsets: bytes = b""


class _Event(msgspec.Struct):
    output_ids: list[int] = []
    text: msgspec.Raw = msgspec.Raw()
    meta_info: _Meta | None = None
    error: dict[str, Any] | str | None = None
    prompt_token_ids: msgspec.Raw = msgspec.Raw(b"null")  # A stream repeats them in each event, and one is decoded.

    def echo(self) -> list[int] | None:
        try:
            echo: list[int] | None = msgspec.json.decode(self.prompt_token_ids, type=list[int] | None)
        except ValueError as error:
            raise BadEvidence(f"The engine's echo of the prompt can't be read: {error}.") from error
        return echo


class SGLang(HttpServer):
    """The backend for one SGLang server, or for a router in front of several."""

    def __init__(self, http: EngineHttp, router: Router | None = None) -> None:
        super().__init__(http, router)
        self.doubtful_fields = router.sglang_drops if router else frozenset()
        self._info_prefix = "/get_" if router and not router.passes_every_route else "/"

    async def start(self) -> EngineInfo:
        """Ask the server what it serves, and how long a prompt it takes."""
        models = (await self._http.get("/v1/models")).get("data")
        model = models[0] if models else {}
        server = await self._server_info()
        dtype = server.get("dtype")
        release = server.get("version")
        refuses_its_stated_limit = is_older(release, (1, 0))
        self.model = model.get("id", "unknown")
        self._note_abilities(server)
        ranks = (server.get("dp_size") or 1) * (server.get("attn_dp_size") or 1)
        return EngineInfo(
            kind="sglang",
            version=release,
            model=self.model,
            dtype=None if dtype == "auto" else dtype,
            context_length=_context_length(model, server),
            quantization=server.get("quantization"),
            reserved_tokens=_RESERVED_TOKENS + refuses_its_stated_limit,
            data_parallel_ranks=1 if self.router else ranks,
            cache_tokens=None if server.get("disable_radix_cache") else count_in(server.get("max_total_num_tokens")),
            pooled_caches=ranks if self.router else 1,
            longest_live_call=_longest_live_call(server),
        )

    def _note_abilities(self, server: dict[str, Any]) -> None:
        """A stop string kills an older SGLang that has no tokenizer. Behind a router, only a reply's text shows one."""
        may_lack_tokenizer = server.get("skip_tokenizer_init", bool(self.router))
        self._most_stop_strings = 0 if may_lack_tokenizer else _MOST_STOP_STRINGS
        self.unsupported = {}
        if server.get("skip_tokenizer_init"):
            self.unsupported["grammars"] = _NO_TOKENIZER
        if is_older(server.get("version"), (0, 5, 10)):
            self.unsupported["repetition_penalty"] = _NO_PENALTY
        if self.router:
            self.doubted = {
                "grammars": self.router.dropping("structural_tag", "a forced tool or a JSON schema"),
                "logit_bias": self.router.dropping("logit_bias", "a bias"),
            }

    async def _generate(self, job: Job, on_tokens: OnTokens | None) -> Generation:
        body = _body(job, stream=on_tokens is not None)
        if self.repeats_itself:  # Under --enable-deterministic-inference, all calls would share the seed 42.
            body["sampling_params"]["sampling_seed"] = secrets.randbits(31)
        if not job.images:
            return await self._call(job, body, on_tokens)
        with blaming_too_many_images():
            return await self._call(job, body | await _image_fields(job.images, job.prompt), on_tokens)

    async def _call(self, job: Job, body: dict[str, Any], on_tokens: OnTokens | None) -> Generation:
        ids: list[int] = []
        scored: list[_Scored] = []
        top: list[list[_Scored] | None] = []
        kept: list[list[int]] = []
        async with aclosing(self._http.post("/generate", body, _Event, job.routing_key)) as events:
            async for event in events:
                meta = _checked_meta(event)
                known, total = len(ids), meta.completion_tokens
                _merge(ids, event.output_ids, total)
                _merge(scored, meta.output_token_logprobs, total)
                _merge(top, meta.output_top_logprobs, total)
                _merge(kept, meta.output_token_sampling_mask, total)
                if on_tokens:
                    on_tokens(ids[known:])
                if meta.finish_reason:
                    break
            else:
                raise EngineUnavailable("The engine's answer ended before its generation did.")
        if len(ids) != total or ids != [token_id for _, token_id, _ in scored]:
            raise BadEvidence(
                f"The engine counted {total} tokens and sent {len(ids)} ids "
                f"with {len(scored)} logprobs, which don't pair up."
            )
        generation = Generation(
            token_ids=ids,
            logprobs=[logprob for logprob, _, _ in scored],
            ending=meta.finish_reason.type,
            versions=meta.weight_versions or (),
            final_version=None if meta.weight_version is None else str(meta.weight_version),
            prompt_tokens=meta.prompt_tokens,
            cached_tokens=meta.cached_tokens,
            experts=_integers(meta.routed_experts) if meta.routed_experts else None,
            kept=kept or _top_p_sets(meta),
            top=[[(token_id, logprob) for logprob, token_id, _ in row or () if logprob is not None] for row in top],
            prompt_ids=event.echo() if job.images else None,
        )
        if self.doubtful_fields and generation.ending != "abort":  # An abort may come without them.
            self._check_extras_arrived(job, generation)
        if len(event.text) > len('""'):
            self._most_stop_strings = _MOST_STOP_STRINGS
        return generation

    async def tokenize(self, text: str) -> list[int]:
        """Two of the routers don't pass /tokenize on. Behind those, the ids are read from a text's logprobs."""
        try:
            return await super().tokenize(text)
        except NoSuchRoute:
            if not self.router:
                raise
        # In a stream a refusal comes under status 200, which no router counts as a failure of the engine.
        body = {"text": text, "stream": True, **_scoring_from(0)}
        metas = [_checked_meta(event) async for event in self._http.post("/generate", body, _Event)]
        scored = next((meta.input_token_logprobs for meta in metas if meta.input_token_logprobs), None)
        if not scored:
            raise NoSuchRoute("The engine gives no logprobs of a prompt.")
        return [token_id for _, token_id, _ in scored]

    async def version(self) -> str | None:
        """Ask for the label of the weights that are loaded now. None means that the server doesn't say."""
        return (await self._http.get(f"{self._info_prefix}model_info")).get("weight_version")

    async def score(
        self, token_ids: TokenIds, start: int, adapter: str | None, images: PromptImages | None = None
    ) -> list[float]:
        """Get the raw logprob of each id from position `start` on, under the LoRA `adapter` if one is named."""
        # SGLang gives no logprob for the first position that is asked for.
        body = {"input_ids": token_ids, "lora_path": adapter, **_scoring_from(start - 1), **_salted(self._scoring_salt)}
        expected = token_ids.copy()
        if images:
            body |= await _image_fields(images, token_ids)
            expected[expected == images.placeholder] = 0  # That is how SGLang names an image's tokens here.
        (answer,) = [event async for event in self._http.post("/generate", body, _Event)]
        scored = (_checked_meta(answer).input_token_logprobs or [])[1:]
        if (echo := answer.echo()) is not None:
            check_echo(echo, token_ids)
        is_whole = [token_id for _, token_id, _ in scored] == expected[start:].tolist()
        self._check_arrived("logprob_start_len", "a prompt's logprobs", is_whole)
        if not is_whole:
            raise BadEvidence("The engine's prompt logprobs are not those of the ids that were sent.")
        return [-math.inf if logprob is None else logprob for logprob, _, _ in scored]

    async def ping(self) -> None:
        """Ask a health route that the engine itself has to answer."""
        await self._http.ping(self.router.sglang_health_route if self.router else "/health_generate")

    async def _server_info(self) -> dict[str, Any]:
        """A router asks only its first engine, which may be down while the others serve."""
        try:
            return await self._http.get(f"{self._info_prefix}server_info")
        except EngineUnavailable:
            if await self.count_engines() > 1:
                return {}
            raise

    def _check_extras_arrived(self, job: Job, generation: Generation) -> None:
        if job.extras.experts_from is not None:
            has_experts = generation.experts is not None and generation.experts.size > 0
            self._check_arrived("return_routed_experts", "routed_experts", has_experts)
        if job.extras.kept_tokens:
            self._check_arrived("return_sampling_mask", "kept_tokens", bool(generation.kept))
        if job.extras.top_logprobs:
            self._check_arrived("top_logprobs_num", "top_logprobs", bool(generation.top))

    def _check_arrived(self, field: str, purpose: str, had_effect: bool) -> None:
        """Blame the router for a field that had no effect, unless it has been seen to pass that field on."""
        if had_effect:
            self.doubtful_fields -= {field}
        elif self.router and field in self.doubtful_fields:
            raise BadEvidence(self.router.dropping(field, purpose))


def _context_length(model: dict[str, Any], server: dict[str, Any]) -> int | None:
    """The model's context length, or less if the server's KV cache is too small to hold a prompt that long."""
    lengths = []
    if model.get("max_model_len"):
        lengths.append(model["max_model_len"])
    if "max_req_input_len" in server:
        lengths.append(server["max_req_input_len"] + _RESERVED_TOKENS)
    return min(lengths, default=None)


def _longest_live_call(server: dict[str, Any]) -> int | None:
    """Without a prefix cache, each further call would make the engine read the whole prompt again."""
    if server.get("incremental_streaming_output") or server.get("disable_radix_cache"):
        return None
    return _LONGEST_LIVE_CALL


def _top_p_sets(meta: _Meta) -> list[list[int]]:
    """The kept sets as slime's build sends them: all their ids end to end, and the offset at which each set begins."""
    if not meta.top_p_token_offsets:
        return []
    ids = _integers(meta.top_p_token_ids)
    return [ids[start:end].tolist() for start, end in pairwise(_integers(meta.top_p_token_offsets))]


def _integers(packed: bytes) -> NDArray[np.int32]:
    return np.frombuffer(packed, "<i4", count=len(packed) // 4)


def _scoring_from(position: int) -> dict[str, Any]:
    return {"return_logprob": True, "logprob_start_len": position, "sampling_params": {"max_new_tokens": 1}}


def _salted(salt: str | None) -> dict[str, Any]:
    """Before 1.0 the salt is called `extra_key`, which is also the only name that sglang-router passes on."""
    return {"cache_salt": salt, "extra_key": salt}


def _body(job: Job, stream: bool) -> dict[str, Any]:
    params = sampling_fields(job) | {"max_new_tokens": job.max_tokens, "min_new_tokens": 0}
    if job.extras.top_p_sets:
        params["custom_params"] = {"return_top_p_token_ids": True}
    if job.grammar:
        params["structural_tag"] = msgspec.json.encode(job.grammar).decode()
    if stream:
        params["stream_interval"] = min(math.ceil(job.max_tokens / _EVENTS_IN_A_CALL), _MOST_TOKENS_IN_AN_EVENT)
    # SGLang aborts by id prefix and remembers aborted ids, so each call has a new one of the same length.
    body = {"rid": secrets.token_hex(16), "input_ids": job.prompt, "sampling_params": params, "stream": stream}
    if job.rank is not None:  # Releases differ in which name they know, and pass over the other.
        body |= {"routed_dp_rank": job.rank, "data_parallel_rank": job.rank}
    extras = job.extras
    optional = {
        "return_logprob": True,
        "lora_path": job.adapter,
        "top_logprobs_num": extras.top_logprobs,
        "return_sampling_mask": extras.kept_tokens,
        "return_routed_experts": extras.experts_from is not None,
        "routed_experts_start_len": extras.experts_from,
        **_salted(job.cache_salt),
    }
    return body | {name: value for name, value in optional.items() if value}


def _data_urls(files: list[bytes]) -> LongJson:
    """The JSON of a list with a `data:` URL for each image of a prompt."""
    starts = [f'{"," if index else "["}"data:{media_type(file)};base64,'.encode() for index, file in enumerate(files)]

    def pieces() -> Iterator[bytes]:
        for start, file in zip(starts, files, strict=True):
            yield b'%s%s"' % (start, pybase64.b64encode(file))
        yield b"]"

    sizes = [len(start) + 4 * math.ceil(len(file) / 3) + len('"') for start, file in zip(starts, files, strict=True)]
    return LongJson(sum(sizes) + len("]"), pieces())


async def _image_fields(images: PromptImages, prompt: TokenIds) -> dict[str, Any]:
    """SGLang expands each image's placeholder itself, and needs the bytes of every image in every call."""
    return {
        "input_ids": images.fold(prompt),
        "image_data": _data_urls(await images.files()),
        "return_prompt_token_ids": True,
    }


def _checked_meta(event: _Event) -> _Meta:
    """Get an event's `meta_info`, or raise the error that the event reports."""
    if event.error:
        raise stream_failure(event.error, usual_status=400)  # Up to 0.5.12, a refusal has no code.
    if not event.meta_info:
        raise BadEvidence("The engine's answer has no meta_info.")
    finish = event.meta_info.finish_reason
    if finish and finish.status_code:  # SGLang reports some errors as an abort, with a token that wasn't sampled.
        raise failure(finish.status_code, finish.message or "")
    return event.meta_info


def _merge(so_far: list[Any], sent: list[Any] | None, total: int) -> None:
    """Add to `so_far` the part of `sent` that is new, given the `total` of tokens that the engine has counted.

    A server flag decides whether an event repeats the earlier ones, and an abort may repeat them regardless.
    But an event always ends at the running total, which tells where it starts.
    """
    if not sent:
        return
    start = total - len(sent)
    if not 0 <= start <= len(so_far) <= total:
        raise BadEvidence(f"The engine counted {total} tokens when it sent {len(sent)} after {len(so_far)}.")
    so_far += sent[len(so_far) - start :]
