"""vLLM's `/inference/v1/generate`, or `/v1/completions` with ids where that route is off."""

import io
import logging
import uuid
from contextlib import aclosing
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from gateway.backends.base import EngineInfo, Generation, Job, OnTokens
from gateway.backends.evidence import SENTINEL
from gateway.backends.http import EngineHttp, stream_failure
from gateway.errors import BadEvidence, EngineRefused, EngineUnavailable, SetupError
from recorder.turn import TokenIds, VersionSpan

log = logging.getLogger("tokentape")

_GENERATE = "/inference/v1/generate"


class _Scored(msgspec.Struct):
    logprob: float | None
    token_id: int | None = None  # A server in text mode names the token by its text.
    top_logprobs: "list[_Scored] | None" = None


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


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: dict[str, Any] | str | None = None


_ENDINGS: dict[str, Literal["stop", "length", "abort"]] = {"stop": "stop", "length": "length", "abort": "abort"}


class VLLM:
    def __init__(self, http: EngineHttp) -> None:
        self._http = http
        self._model = ""
        self._route = _GENERATE
        self._takes_stop_strings = True

    async def start(self) -> EngineInfo:
        models = (await self._http.get("/v1/models")).get("data")
        if not models:
            raise SetupError(f"The engine at {self._http.url} lists no model under /v1/models.")
        self._model = models[0]["id"]
        if not await self._http.has_route(_GENERATE):
            self._route = "/v1/completions"
            log.warning("vLLM's token route is off, so /v1/completions is used. --enable-scale-out switches it on.")
        version = (await self._http.get("/version")).get("version")
        server = await self._http.get("/server_info?config_format=json")  # In dev mode only.
        config = server.get("vllm_config", {}).get("model_config", {})
        dtype, length = config.get("dtype", "").removeprefix("torch.") or None, models[0].get("max_model_len")
        return EngineInfo("vllm", version, self._model, dtype, length, quantization=config.get("quantization"))

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        try:
            return await self._call(job, on_tokens)
        except EngineRefused as error:
            if "--tokens-only" not in str(error):
                raise
        # Such a server has no text to look for stop strings in. The gateway finds them afterwards.
        self._takes_stop_strings = False
        return await self._call(job, on_tokens)

    async def version(self) -> str | None:
        return (await self._http.get("/weight_info")).get("weight_version")

    async def score(self, token_ids: TokenIds, start: int, adapter: str | None) -> list[float]:
        body = {"model": adapter or self._model, "prompt": token_ids, "max_tokens": 1, "prompt_logprobs": 0}
        (answer,) = [event async for event in self._http.post("/v1/completions", body, _Event)]
        rows = [row for choice in answer.choices for row in choice.prompt_logprobs or []][start:]
        scores = [(row or {}).get(token_id) for row, token_id in zip(rows, token_ids[start:].tolist(), strict=False)]
        logprobs = [scored.logprob for scored in scores if scored and scored.logprob is not None]
        if len(logprobs) != len(token_ids) - start:
            raise BadEvidence("The engine's prompt logprobs are not those of the ids that were sent.")
        return logprobs

    async def close(self) -> None:
        await self._http.close()

    def _body(self, job: Job, stream: bool) -> dict[str, Any]:
        extras = job.extras
        # Every field is sent, or the model's generation_config would fill it.
        params = job.sampling.model_dump(mode="json", exclude={"max_tokens"})
        params |= {"max_tokens": job.max_tokens, "min_tokens": 0, "n": 1, "ignore_eos": False}
        params |= {"logprobs": extras.top_logprobs, "routed_experts_prompt_start": extras.experts_from or 0}
        params |= {"stop_token_ids": sorted(job.stop_ids), "skip_special_tokens": False}
        params["logit_bias"] = params["logit_bias"] or None
        params["stop"] = params["stop"] if self._takes_stop_strings else []
        if job.grammar:
            params["structured_outputs"] = {"structural_tag": msgspec.json.encode(job.grammar).decode()}
        body: dict[str, Any] = {
            "model": extras.adapter or self._model,
            "request_id": uuid.uuid4().hex,
            "stream": stream,
        }
        if stream:
            body["stream_options"] = {"include_usage": True}
        if self._route == _GENERATE:
            return body | {"token_ids": job.writer.json(job.prompt), "sampling_params": params}
        wishes = dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_weight_versions"), True)
        return body | params | wishes | {"prompt": job.writer.json(job.prompt)}

    async def _call(self, job: Job, on_tokens: OnTokens | None) -> Generation:
        ids: list[int] = []
        logprobs: list[float | None] = []
        kept: list[list[int]] = []
        top: list[list[tuple[int, float]]] = []
        last, usage = _Choice(), None
        events = self._http.post(self._route, self._body(job, on_tokens is not None), _Event, job.session_id)
        async with aclosing(events):
            async for event in events:
                if event.error:
                    raise stream_failure(event.error)
                usage = event.usage or usage
                for last in event.choices:
                    ids += last.token_ids or []
                    logprobs += _logprobs(last)
                    kept += last.sampling_mask or []
                    top += _top(last, job.extras.top_logprobs) if job.extras.top_logprobs else []
                    if on_tokens:
                        on_tokens(last.token_ids or [])
        if last.finish_reason not in _ENDINGS:
            raise EngineUnavailable(f"The engine's generation ended with the reason {last.finish_reason!r}.")
        if usage and usage.completion_tokens != len(ids):
            raise BadEvidence(f"The engine counted {usage.completion_tokens} tokens and sent {len(ids)} ids.")
        prompt_tokens = usage.prompt_tokens if usage and ids else None
        ending, versions = _ENDINGS[last.finish_reason], last.weight_versions or ()
        return Generation(ids, logprobs, ending, versions, prompt_tokens, experts=_routes(last), kept=kept, top=top)


def _logprobs(choice: _Choice) -> list[float | None]:
    if not choice.logprobs:
        return []
    if choice.logprobs.content is None:
        return choice.logprobs.token_logprobs or []
    pairs = zip(choice.logprobs.content, choice.token_ids or [], strict=False)
    if any(scored.token_id not in (None, token_id) for scored, token_id in pairs):
        raise BadEvidence("The engine's logprobs are not those of the ids that it sent.")
    return [scored.logprob for scored in choice.logprobs.content]


def _top(choice: _Choice, count: int) -> list[list[tuple[int, float]]]:
    """vLLM adds the sampled token to the likeliest, and names tokens "token_id:N" on the completions route."""
    logprobs = choice.logprobs or _Logprobs()
    rows = [{each.token_id: each.logprob for each in scored.top_logprobs or ()} for scored in logprobs.content or ()]
    rows += [{_named_id(name): value for name, value in (row or {}).items()} for row in logprobs.top_logprobs or ()]
    real = ([(i, v) for i, v in row.items() if i is not None and v is not None and v > SENTINEL] for row in rows)
    return [sorted(row, key=lambda pair: -pair[1])[:count] for row in real]


def _named_id(name: str) -> int | None:
    number = name.removeprefix("token_id:")
    return int(number) if number != name and number.isdecimal() else None


def _routes(choice: _Choice) -> NDArray[Any] | None:
    try:
        return np.load(io.BytesIO(choice.routed_experts), allow_pickle=False) if choice.routed_experts else None
    except (ValueError, EOFError) as error:
        raise BadEvidence(f"The engine's routed experts can't be read: {error}") from error
