"""vLLM's `/inference/v1/generate`, or `/v1/completions` with ids where that route is off."""

import logging
import uuid
from contextlib import aclosing
from typing import Any, Literal

import msgspec

from gateway.backends.base import EngineInfo, Generation, Job, OnTokens
from gateway.backends.http import EngineHttp, stream_failure
from gateway.errors import BadEvidence, EngineRefused, EngineUnavailable, SetupError
from recorder.turn import VersionSpan

log = logging.getLogger("tokentape")

_GENERATE = "/inference/v1/generate"


class _Scored(msgspec.Struct):
    logprob: float | None
    token_id: int | None = None  # A server in text mode names the token by its text.


class _Logprobs(msgspec.Struct):
    content: list[_Scored] | None = None
    token_logprobs: list[float | None] | None = None


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    weight_versions: list[VersionSpan] | None = None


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
        config = (await self._http.get("/server_info?config_format=json")).get("vllm_config", {})  # In dev mode only.
        dtype = config.get("model_config", {}).get("dtype", "").removeprefix("torch.") or None
        return EngineInfo("vllm", version, self._model, dtype, models[0].get("max_model_len"))

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        body = self._body(job, on_tokens is not None)
        try:
            return await self._call(body, on_tokens)
        except EngineRefused as error:
            if "--tokens-only" not in str(error):
                raise
        # Such a server has no text to look for stop strings in. The gateway finds them afterwards.
        self._takes_stop_strings = False
        return await self._call(self._body(job, on_tokens is not None), on_tokens)

    async def close(self) -> None:
        await self._http.close()

    def _body(self, job: Job, stream: bool) -> dict[str, Any]:
        # Every field is sent, or the model's generation_config would fill it.
        params = job.sampling.model_dump(mode="json", exclude={"max_tokens"})
        params |= {"max_tokens": job.max_tokens, "min_tokens": 0, "n": 1, "ignore_eos": False, "logprobs": 0}
        params |= {"stop_token_ids": sorted(job.stop_ids), "skip_special_tokens": False}
        params["logit_bias"] = params["logit_bias"] or None
        params["stop"] = params["stop"] if self._takes_stop_strings else []
        if job.grammar:
            params["structured_outputs"] = {"structural_tag": msgspec.json.encode(job.grammar).decode()}
        body: dict[str, Any] = {"model": self._model, "request_id": uuid.uuid4().hex, "stream": stream}
        if stream:
            body["stream_options"] = {"include_usage": True}
        if self._route == _GENERATE:
            return body | {"token_ids": job.prompt, "sampling_params": params}
        return body | params | {"prompt": job.prompt, "return_token_ids": True, "return_weight_versions": True}

    async def _call(self, body: dict[str, Any], on_tokens: OnTokens | None) -> Generation:
        ids: list[int] = []
        logprobs: list[float | None] = []
        last, usage = _Choice(), None
        async with aclosing(self._http.post(self._route, body, _Event)) as events:
            async for event in events:
                if event.error:
                    raise stream_failure(event.error)
                usage = event.usage or usage
                for last in event.choices:
                    ids += last.token_ids or []
                    logprobs += _logprobs(last)
                    if on_tokens:
                        on_tokens(last.token_ids or [])
        if last.finish_reason not in _ENDINGS:
            raise EngineUnavailable(f"The engine's generation ended with the reason {last.finish_reason!r}.")
        if usage and usage.completion_tokens != len(ids):
            raise BadEvidence(f"The engine counted {usage.completion_tokens} tokens and sent {len(ids)} ids.")
        prompt_tokens = usage.prompt_tokens if usage and ids else None
        return Generation(ids, logprobs, _ENDINGS[last.finish_reason], last.weight_versions or (), prompt_tokens)


def _logprobs(choice: _Choice) -> list[float | None]:
    if not choice.logprobs:
        return []
    if choice.logprobs.content is None:
        return choice.logprobs.token_logprobs or []
    pairs = zip(choice.logprobs.content, choice.token_ids or [], strict=False)
    if any(scored.token_id not in (None, token_id) for scored, token_id in pairs):
        raise BadEvidence("The engine's logprobs are not those of the ids that it sent.")
    return [scored.logprob for scored in choice.logprobs.content]
