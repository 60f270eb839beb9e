"""SGLang's `/generate`."""

import math
import uuid
from contextlib import aclosing
from typing import Any, Literal

import msgspec
import numpy as np

from gateway.backends.base import EngineInfo, Generation, Job, OnTokens
from gateway.backends.http import EngineHttp, failure, stream_failure
from gateway.errors import BadEvidence, EngineUnavailable
from recorder.turn import TokenIds, VersionSpan

_RESERVED_TOKENS = 6  # SGLang refuses a prompt that comes closer than this to its context length.


class _Finish(msgspec.Struct):
    type: Literal["stop", "length", "abort"]
    message: str | None = None
    status_code: int | None = None


class _Meta(msgspec.Struct):
    completion_tokens: int
    finish_reason: _Finish | None = None
    prompt_tokens: int | None = None
    output_token_logprobs: list[tuple[float | None, int, Any]] | None = None
    weight_versions: list[VersionSpan] | None = None
    input_token_logprobs: list[tuple[float | None, int, Any]] | None = None
    output_top_logprobs: list[list[tuple[float | None, int, Any]] | None] | None = None
    output_token_sampling_mask: list[list[int]] | None = None
    routed_experts: bytes | None = None  # msgspec undoes the base64.


class _Event(msgspec.Struct):
    output_ids: list[int] = []
    meta_info: _Meta | None = None
    error: dict[str, Any] | str | None = None


class SGLang:
    def __init__(self, http: EngineHttp) -> None:
        self._http = http

    async def start(self) -> EngineInfo:
        model = ((await self._http.get("/v1/models")).get("data") or [{}])[0]
        server = await self._http.get("/server_info")
        # A small KV pool makes the longest prompt shorter than the context length says.
        pool = server["max_req_input_len"] + _RESERVED_TOKENS if "max_req_input_len" in server else None
        return EngineInfo(
            kind="sglang",
            version=server.get("version"),
            model=model.get("id", "unknown"),
            dtype=None if server.get("dtype") == "auto" else server.get("dtype"),
            context_length=min(filter(None, (model.get("max_model_len"), pool)), default=None),
            quantization=server.get("quantization"),
            reserved_tokens=_RESERVED_TOKENS,
        )

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        reading = _Reading()
        events = self._http.post("/generate", _body(job, on_tokens is not None), _Event, job.session_id)
        async with aclosing(events):
            async for event in events:
                known, meta = len(reading.ids), _meta(event)
                reading.add(event.output_ids, meta)
                if on_tokens:
                    on_tokens(reading.ids[known:])
                if meta.finish_reason:
                    return reading.generation(meta, meta.finish_reason)
        raise EngineUnavailable("The engine's answer ended before its generation did.")

    async def version(self) -> str | None:
        return (await self._http.get("/model_info")).get("weight_version")

    async def score(self, token_ids: TokenIds, start: int, adapter: str | None) -> list[float]:
        # The first position that is asked for gets no logprob, so one more is.
        body = {"input_ids": token_ids, "return_logprob": True, "logprob_start_len": start - 1, "lora_path": adapter}
        events = self._http.post("/generate", body | {"sampling_params": {"max_new_tokens": 1}}, _Event)
        (meta,) = [_meta(event) async for event in events]
        scored = (meta.input_token_logprobs or [])[1:]
        if [token_id for _, token_id, _ in scored] != token_ids[start:].tolist():
            raise BadEvidence("The engine's prompt logprobs are not those of the ids that were sent.")
        return [-math.inf if logprob is None else logprob for logprob, _, _ in scored]

    async def close(self) -> None:
        await self._http.close()


class _Reading:
    """A generation, as far as its events have come."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self._scored: list[tuple[float | None, int, Any]] = []
        self._top: list[list[tuple[float | None, int, Any]] | None] = []
        self._kept: list[list[int]] = []

    def add(self, ids: list[int], meta: _Meta) -> None:
        _merge(self.ids, ids, meta.completion_tokens)
        _merge(self._scored, meta.output_token_logprobs or [], meta.completion_tokens)
        _merge(self._top, meta.output_top_logprobs or [], meta.completion_tokens)
        _merge(self._kept, meta.output_token_sampling_mask or [], meta.completion_tokens)

    def generation(self, meta: _Meta, finish: _Finish) -> Generation:
        if [token_id for _, token_id, _ in self._scored] != self.ids or len(self.ids) != meta.completion_tokens:
            raise BadEvidence(
                f"The engine counted {meta.completion_tokens} tokens and sent {len(self.ids)} ids "
                f"with {len(self._scored)} logprobs, which don't pair up."
            )
        routes = meta.routed_experts or b""
        return Generation(
            token_ids=self.ids,
            logprobs=[logprob for logprob, _, _ in self._scored],
            ending=finish.type,
            versions=meta.weight_versions or (),
            prompt_tokens=meta.prompt_tokens,
            experts=np.frombuffer(routes, "<i4", count=len(routes) // 4),
            kept=self._kept,
            top=[[(token_id, value) for value, token_id, _ in row or () if value is not None] for row in self._top],
        )


def _body(job: Job, stream: bool) -> dict[str, Any]:
    # Every field is sent, or the server's own preferences would fill it.
    params = job.sampling.model_dump(mode="json", exclude={"max_tokens"})
    params |= {"max_new_tokens": job.max_tokens, "min_new_tokens": 0, "n": 1, "ignore_eos": False}
    params |= {"stop_token_ids": sorted(job.stop_ids), "skip_special_tokens": False}
    params["logit_bias"] = params["logit_bias"] or None
    if job.grammar:
        params["structural_tag"] = msgspec.json.encode(job.grammar).decode()
    # SGLang aborts by id prefix and remembers aborted ids, so each call has a new one of the same length.
    body = {
        "rid": uuid.uuid4().hex,
        "input_ids": job.writer.json(job.prompt),
        "sampling_params": params,
        "stream": stream,
    }
    extras = job.extras
    wishes = {
        "return_logprob": True,
        "lora_path": extras.adapter,
        "top_logprobs_num": extras.top_logprobs,
        "return_sampling_mask": extras.kept_tokens,
        "return_routed_experts": extras.experts_from is not None,
        "routed_experts_start_len": extras.experts_from,
    }
    return body | {name: value for name, value in wishes.items() if value}


def _meta(event: _Event) -> _Meta:
    if event.error:
        raise stream_failure(event.error)
    if not event.meta_info:
        raise BadEvidence("The engine's answer has no meta_info.")
    finish = event.meta_info.finish_reason
    if finish and finish.status_code:  # This is an error posing as an abort, and its token is junk.
        raise failure(finish.status_code, finish.message or "")
    return event.meta_info


def _merge(so_far: list[Any], sent: list[Any], total: int) -> None:
    """Events are cumulative or incremental by a server flag, and an abort may repeat what was sent.

    In each case an event ends at the running total, which tells where it starts.
    """
    start = total - len(sent)
    if 0 <= start <= len(so_far) <= total:
        so_far += sent[len(so_far) - start :]
    elif sent:
        raise BadEvidence(f"The engine counted {total} tokens when it sent {len(sent)} after {len(so_far)}.")
