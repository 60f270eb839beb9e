"""SGLang's `/generate`."""

import uuid
from contextlib import aclosing
from typing import Any, Literal

import msgspec

from gateway.backends.base import EngineInfo, Generation, Job, OnTokens
from gateway.backends.http import EngineHttp, failure, stream_failure
from gateway.errors import BadEvidence, EngineUnavailable
from recorder.turn import VersionSpan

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
            reserved_tokens=_RESERVED_TOKENS,
        )

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        ids: list[int] = []
        scored: list[tuple[float | None, int, Any]] = []
        async with aclosing(self._http.post("/generate", _body(job, on_tokens is not None), _Event)) as events:
            async for event in events:
                meta = _meta(event)
                known = len(ids)
                _merge(ids, event.output_ids, meta.completion_tokens)
                _merge(scored, meta.output_token_logprobs or [], meta.completion_tokens)
                if on_tokens:
                    on_tokens(ids[known:])
                if meta.finish_reason:
                    if [token_id for _, token_id, _ in scored] != ids or len(ids) != meta.completion_tokens:
                        raise BadEvidence(
                            f"The engine counted {meta.completion_tokens} tokens and sent {len(ids)} ids "
                            f"with {len(scored)} logprobs, which don't pair up."
                        )
                    logprobs = [logprob for logprob, _, _ in scored]
                    versions = meta.weight_versions or ()
                    return Generation(ids, logprobs, meta.finish_reason.type, versions, meta.prompt_tokens)
        raise EngineUnavailable("The engine's answer ended before its generation did.")

    async def close(self) -> None:
        await self._http.close()


def _body(job: Job, stream: bool) -> dict[str, Any]:
    # Every field is sent, or the server's own preferences would fill it.
    params = job.sampling.model_dump(mode="json", exclude={"max_tokens"})
    params |= {"max_new_tokens": job.max_tokens, "min_new_tokens": 0, "n": 1, "ignore_eos": False}
    params |= {"stop_token_ids": sorted(job.stop_ids), "skip_special_tokens": False}
    params["logit_bias"] = params["logit_bias"] or None
    if job.grammar:
        params["structural_tag"] = msgspec.json.encode(job.grammar).decode()
    # SGLang aborts by id prefix and remembers aborted ids, so each call has a new one of the same length.
    rid = uuid.uuid4().hex
    return {"rid": rid, "input_ids": job.prompt, "sampling_params": params, "return_logprob": True, "stream": stream}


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
