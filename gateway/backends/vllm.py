"""Talks to vLLM in token ids, through `/inference/v1/generate`, or `/v1/completions` where that route is off.

From 0.32 that route needs `--enable-scale-out` or `--tokens-only`, and gives each token's version. `/v1/completions`
gives that from 0.35, and drops images. Up to 0.26 the version is the announced one. Up to 0.18 a reply comes in one
piece, with no top logprobs or routed experts. Up to 0.32, speculative decoding rules out `min_p` and `logit_bias`.
`--reasoning-parser` rules out grammars before 0.32, and on `/v1/completions`.

Fresh servers all sample alike, so among several each call has a seed. The CPU build then needs
`--no-enable-chunked-prefill`.
"""

import asyncio
import io
import logging
import re
import secrets
from collections.abc import Container, Mapping
from contextlib import aclosing
from typing import Any, Literal

import msgspec
import numpy as np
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
from gateway.backends.evidence import SENTINEL, check_echo
from gateway.backends.http import EngineHttp, NoSuchRoute, stream_failure
from gateway.errors import BadEvidence, CallFailed, EngineError, EngineRefused, SetupError
from gateway.templates.images.runs import PromptImages
from recorder.messages import data_url
from recorder.turn import TokenIds, VersionSpan

log = logging.getLogger("tokentape")

_GENERATE = "/inference/v1/generate"
_MOST_LOGPROBS = 20  # The default of --max-logprobs.
_MOST_STOP_STRINGS = 4  # The default of VLLM_MAX_STOP_STRINGS.
_RANK_IN_METRICS = re.compile(r'^vllm:num_requests_running\{.*?engine="(\d+)"', re.MULTILINE)
_CACHE_IN_METRICS = re.compile(r"^vllm:cache_config_info\{.*", re.MULTILINE)
_GRAMMAR_IS_DEFERRED = (
    "This vLLM doesn't hold a reply to a grammar from its first token. Start it with its tokenizer and without "
    "--reasoning-parser, since Tokentape reads the reasoning itself. Or use vLLM 0.32 or later with --enable-scale-out."
)
_MOST_NAMES = 50_000

_Part = dict[str, Any]


class _Scored(msgspec.Struct):
    logprob: float | None
    token_id: int | None = None
    token: str | None = None  # Older releases give "token_id:N" here instead, and a server in text mode the text.
    top_logprobs: "list[_Scored] | None" = None

    @property
    def named_id(self) -> int | None:
        return _named_id(self.token or "") if self.token_id is None else self.token_id


class _Logprobs(msgspec.Struct):
    content: list[_Scored] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    weight_versions: list[VersionSpan] | None = None
    sampling_mask: list[list[int]] | None = None
    routed_experts: bytes | None = None  # msgspec undoes the base64.
    prompt_logprobs: list[dict[int, _Scored] | None] | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: dict[str, Any] | str | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, _Scored] | None] | None = None


_ENDINGS: dict[str, Literal["stop", "length", "abort"]] = {"stop": "stop", "length": "length", "abort": "abort"}


class VLLM(HttpServer):
    """The backend for one vLLM server, or for a router in front of several."""

    def __init__(self, http: EngineHttp, router: Router | None = None) -> None:
        super().__init__(http, router)
        self._route = _GENERATE
        self._is_route_settled = False
        self._streams_experts = True
        self._sent_images: dict[str, None] = {}
        """The names of the images that the server has been sent, and probably still has. The oldest come first."""

    async def start(self) -> EngineInfo:
        """Ask the server what it serves, and find out which of the two routes it has."""
        models = (await self._http.get("/v1/models")).get("data")
        if not models:
            raise SetupError(f"The engine at {self._http.url} lists no model under /v1/models.")
        self.model = models[0]["id"]
        self._is_route_settled = not self.router  # A router has the route even if its engines don't.
        if await self._http.has_route(_GENERATE):
            self._route = _GENERATE
        else:
            self._use_completions()
        version = (await self._http.get("/version")).get("version")
        server = await self._http.get("/server_info?config_format=json")  # vLLM has this route in dev mode only.
        config = server.get("vllm_config")
        if not isinstance(config, dict):  # It is prose if a router has dropped the query.
            config = {}
        model_config = config.get("model_config", {})
        self.unsupported = {}
        self._most_stop_strings = _MOST_STOP_STRINGS
        self._streams_experts = not is_older(version, (0, 32))  # Those lose them whenever two chunks are merged.
        takes_reasoning_ended = self._route == _GENERATE and not is_older(version, (0, 32))
        self.doubted = {"grammars": _GRAMMAR_IS_DEFERRED} if version and not takes_reasoning_ended else {}
        metrics = await self._http.text("/metrics")
        ranks = _count_ranks(metrics, config.get("parallel_config", {}))
        return EngineInfo(
            kind="vllm",
            version=version,
            model=self.model,
            dtype=model_config.get("dtype", "").removeprefix("torch.") or None,
            context_length=models[0].get("max_model_len"),
            quantization=model_config.get("quantization"),
            data_parallel_ranks=1 if self.router else ranks,
            cache_tokens=_cache_tokens(metrics),
            pooled_caches=ranks if self.router else 1,
        )

    async def _generate(self, job: Job, on_tokens: OnTokens | None) -> Generation:
        if job.extras.experts_from is not None and not self._streams_experts:
            on_tokens = None
        try:
            return await self._call(job, on_tokens)
        except NoSuchRoute:
            if self._is_route_settled:
                raise
        self._use_completions()
        return await self._call(job, on_tokens)

    async def version(self) -> str | None:
        """Ask for the label of the weights that are loaded now. None means that the server doesn't say."""
        return (await self._http.get("/weight_info")).get("weight_version")

    async def score(
        self, token_ids: TokenIds, start: int, adapter: str | None, images: PromptImages | None = None
    ) -> list[float]:
        """Get the raw logprob of each id from position `start` on, under the LoRA `adapter` if one is named."""
        route = "/v1/completions"
        params = {"max_tokens": 1, "prompt_logprobs": 0}
        body: dict[str, Any] = {"prompt": token_ids, **params}
        if images:
            route = self._route_for_images()
            body = {"token_ids": images.fold(token_ids), "sampling_params": params}
            body |= {"content_parts": await _content_parts(images, self._scoring_salt), "return_token_ids": True}
        body["model"] = adapter or self.model
        (answer,) = [event async for event in self._http.post(route, body, _Event)]
        if images and answer.prompt_token_ids is not None:
            check_echo(answer.prompt_token_ids, token_ids)
        rows = answer.prompt_logprobs or []
        for choice in answer.choices:
            rows += choice.prompt_logprobs or []
        logprobs = []
        for row, token_id in zip(rows[start:], token_ids[start:].tolist(), strict=False):
            scored = row.get(token_id) if row else None
            if scored and scored.logprob is not None:
                logprobs.append(scored.logprob)
        if len(logprobs) != len(token_ids) - start:
            raise BadEvidence("The engine's prompt logprobs are not those of the ids that were sent.")
        return logprobs

    async def ping(self) -> None:
        """Ask a route that the engine itself has to answer, which behind a router /health isn't."""
        await self._http.ping("/v1/models" if self.router else "/health")

    def _use_completions(self) -> None:
        self._route = "/v1/completions"
        self._is_route_settled = True
        log.warning("vLLM's token route is off, so /v1/completions is used. --enable-scale-out switches it on.")

    def _route_for_images(self) -> str:
        if self._route != _GENERATE:
            raise EngineError("vLLM's token route is off, and /v1/completions drops images. Give --enable-scale-out.")
        return self._route

    def _body(self, job: Job, stream: bool) -> dict[str, Any]:
        # The token route is asked for one more. Up to 0.15 it reads 0 as none, and it counts the sampled token in.
        logprobs = job.extras.top_logprobs
        if self._route == _GENERATE and logprobs < _MOST_LOGPROBS:
            logprobs += 1
        params = sampling_fields(job) | {
            "max_tokens": job.max_tokens,
            "min_tokens": 0,
            "logprobs": logprobs,
            "routed_experts_prompt_start": job.extras.experts_from or 0,
            "seed": job.seed,  # A server's own is 0 by default.
        }
        if "logit_bias" in self.unsupported:  # A ban only saves time: a reply that holds a placeholder is resampled.
            params["logit_bias"] = None
        prompt = job.images.fold(job.prompt) if job.images else job.prompt  # The server expands each placeholder.
        body: dict[str, Any] = {
            "model": job.adapter or self.model,
            "request_id": secrets.token_hex(16),
            "stream": stream,
            "cache_salt": job.cache_salt,
        }
        if job.grammar:  # It covers the reasoning too, so a server with a reasoning parser mustn't wait for its end.
            body["reasoning_ended"] = True
            params["structured_outputs"] = {"structural_tag": msgspec.json.encode(job.grammar).decode()}
        if stream:
            body["stream_options"] = {"include_usage": True}
        if self._route == _GENERATE:
            return body | {"token_ids": prompt, "sampling_params": params}
        asked = {"return_token_ids": True, "return_tokens_as_token_ids": True, "return_weight_versions": True}
        return body | params | asked | {"prompt": prompt}

    async def _call(self, job: Job, on_tokens: OnTokens | None) -> Generation:
        if not job.images:
            return await self._sample(job, on_tokens)
        self._route_for_images()
        parts = await _content_parts(job.images, job.cache_salt, self._sent_images)
        with blaming_too_many_images():
            try:
                return await self._sample_with_images(job, on_tokens, parts)
            except EngineRefused:  # Its cache may have lost an image, or be switched off.
                if all("url" in part for part in parts):
                    raise
            return await self._sample_with_images(job, on_tokens, await _content_parts(job.images, job.cache_salt))

    async def _sample_with_images(self, job: Job, on_tokens: OnTokens | None, parts: list[_Part]) -> Generation:
        names = dict.fromkeys(part["uuid"] for part in parts)
        try:
            generation = await self._sample(job, on_tokens, content_parts=parts, return_token_ids=True)
        except EngineError:
            for name in names:
                self._sent_images.pop(name, None)
            raise
        self._sent_images |= names
        if len(self._sent_images) > _MOST_NAMES:
            self._sent_images = dict.fromkeys(list(self._sent_images)[-_MOST_NAMES // 2 :])
        return generation

    async def _sample(self, job: Job, on_tokens: OnTokens | None, **more: object) -> Generation:
        ids: list[int] = []
        logprobs: list[float | None] = []
        kept: list[list[int]] = []
        top: list[list[tuple[int, float]]] = []
        choice, usage, echo = _Choice(), None, None
        body = self._body(job, on_tokens is not None) | more
        async with aclosing(self._http.post(self._route, body, _Event, job.routing_key, job.rank)) as events:
            async for event in events:
                if event.error:
                    raise stream_failure(event.error)
                known = len(ids)
                usage = event.usage or usage
                echo = event.prompt_token_ids or echo
                for choice in event.choices:
                    ids += choice.token_ids or []
                    logprobs += _logprobs(choice)
                    kept += choice.sampling_mask or []
                    if job.extras.top_logprobs:
                        top += _top(choice, job.extras.top_logprobs)
                if on_tokens and event.choices:
                    on_tokens(ids[known:])
        self._is_route_settled = True

        reason = choice.finish_reason
        if on_tokens and not reason:  # On 0.24, a stream that is aborted closes properly, but with no last chunk.
            reason = "abort"
        if reason not in _ENDINGS:
            raise CallFailed(f"The engine's generation ended with the reason {reason!r}.")
        if usage and usage.completion_tokens != len(ids):
            raise BadEvidence(f"The engine counted {usage.completion_tokens} tokens and sent {len(ids)} ids.")
        details = usage and usage.prompt_tokens_details
        return Generation(
            token_ids=ids,
            logprobs=logprobs,
            ending=_ENDINGS[reason],
            versions=choice.weight_versions or (),
            prompt_tokens=usage.prompt_tokens if usage and ids else None,
            experts=_routes(choice),
            kept=kept,
            top=top,
            prompt_ids=echo if job.images else None,
            cached_tokens=details.cached_tokens if details else None,
        )


def _count_ranks(metrics: str, parallel: dict[str, Any]) -> int:
    """The data-parallel ranks that an address serves. Each has metrics of its own, unless those are off."""
    if ranks := set(_RANK_IN_METRICS.findall(metrics)):
        return len(ranks)
    is_local = parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb")
    return parallel.get("data_parallel_size_local" if is_local else "data_parallel_size") or 1


def _cache_tokens(metrics: str) -> int | None:
    """Older releases state only the blocks, which is too much for a hybrid model. The replies correct that."""
    line = _CACHE_IN_METRICS.search(metrics)
    labels = dict(re.findall(r'(\w+)="([^"]*)"', line[0] if line else ""))
    if labels.get("enable_prefix_caching") == "False":
        return None
    in_blocks = (count_in(labels.get("num_gpu_blocks")) or 0) * (count_in(labels.get("block_size")) or 0)
    return count_in(labels.get("kv_cache_size_tokens")) or in_blocks or None


def _logprobs(choice: _Choice) -> list[float | None]:
    """The sampled tokens' logprobs, which the token route puts in `content` and the other in `token_logprobs`."""
    if not choice.logprobs:
        return []
    if choice.logprobs.content is None:
        return choice.logprobs.token_logprobs or []
    pairs = zip(choice.logprobs.content, choice.token_ids or [], strict=False)
    if any(scored.named_id not in (None, token_id) for scored, token_id in pairs):
        raise BadEvidence("The engine's logprobs are not those of the ids that it sent.")
    return [scored.logprob for scored in choice.logprobs.content]


def _top(choice: _Choice, count: int) -> list[list[tuple[int, float]]]:
    """The `count` likeliest tokens at each position, from either route's format."""
    if not choice.logprobs:
        return []
    rows = []
    for scored in choice.logprobs.content or ():
        others = scored.top_logprobs or []
        rows.append({other.named_id: other.logprob for other in others})
        if len(rows[-1]) < len(others):
            raise BadEvidence("This vLLM names every likely token as the sampled one. top_logprobs needs vLLM 0.24.")
    for by_name in choice.logprobs.top_logprobs or ():
        rows.append({_named_id(name): logprob for name, logprob in (by_name or {}).items()})
    return [_likeliest(row, count) for row in rows]


def _likeliest(candidates: dict[int | None, float | None], count: int) -> list[tuple[int, float]]:
    """vLLM adds the sampled token to the likeliest ones, so there may be one more than was asked for."""
    usable = []
    for token_id, logprob in candidates.items():
        if token_id is not None and logprob is not None and logprob > SENTINEL:
            usable.append((token_id, logprob))
    return sorted(usable, key=lambda pair: pair[1], reverse=True)[:count]


def _named_id(name: str) -> int | None:
    """The id of a token that is named "token_id:N"."""
    number = name.removeprefix("token_id:")
    return int(number) if number != name and number.isdecimal() else None


def _routes(choice: _Choice) -> NDArray[Any] | None:
    """vLLM sends the routed experts as the bytes of a .npy file."""
    if not choice.routed_experts:
        return None
    try:
        routes: NDArray[Any] = np.lib.format.read_array(io.BytesIO(choice.routed_experts), allow_pickle=False)
    except Exception as error:  # A header that lies brings out many kinds, up to MemoryError.
        raise BadEvidence(f"The engine's routed experts can't be read: {error}") from error
    return routes


async def _content_parts(images: PromptImages, salt: str | None, sent: Container[str] = ()) -> list[_Part]:
    """Every image is listed, and those that have been `sent` come without bytes. vLLM trusts a name over any bytes."""
    # vLLM keeps an image's embedding under its name through a weight update. So the name has the cache's salt.
    parts: dict[str, _Part] = {
        image.digest: {"type": "image_url", "uuid": f"{image.digest}@{salt}"} for image in images.placed
    }

    def add_urls(files: Mapping[str, bytes]) -> None:
        for digest, data in files.items():
            parts[digest]["url"] = msgspec.Raw(f'"{data_url(data)}"')

    if unsent := [digest for digest, part in parts.items() if part["uuid"] not in sent]:
        await asyncio.to_thread(add_urls, await images.read(unsent))
    return [parts[image.digest] for image in images.placed]
