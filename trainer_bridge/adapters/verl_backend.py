"""verl's own servers as an engine. They have no address, and are called through verl's server manager."""

import asyncio
from typing import Any

import numpy as np

from gateway.backends.base import Convention, EngineInfo, Generation, Job, OnTokens
from gateway.errors import EngineRefused, EngineUnavailable
from recorder.turn import VersionSpan

_VLLM_MODES: dict[str, Convention] = {"processed_logprobs": "after_top_p", "raw_logprobs": "raw"}
_RESERVED_TOKENS = {"sglang": 6}


class VerlServers:
    def __init__(self, server_manager: Any, loop: asyncio.AbstractEventLoop, rollout: Any, model: str) -> None:
        """`loop` is the worker's, to which the manager belongs. `rollout` is that part of verl's configuration."""
        self._manager, self._loop, self._rollout, self._model = server_manager, loop, rollout, model

    async def start(self) -> EngineInfo:
        rollout = self._rollout
        mode = rollout.get("logprobs_mode") or "processed_logprobs"
        return EngineInfo(
            kind=f"verl-{rollout.name}",
            version=None,
            model=self._model,
            dtype=rollout.get("dtype"),
            context_length=rollout.get("max_model_len") or rollout.prompt_length + rollout.response_length,
            reserved_tokens=_RESERVED_TOKENS.get(rollout.name, 1),
            logprobs=_VLLM_MODES.get(mode, "unknown") if rollout.name == "vllm" else "unknown",
            quantization=rollout.get("quantization"),
        )

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        params = _params(job)
        call = self._manager.generate(job.session_id, prompt_ids=job.prompt.tolist(), sampling_params=params)
        try:
            output = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._loop))
        except (TypeError, ValueError) as error:  # Ray raises these under their own class.
            raise EngineRefused(f"verl's server refused the call: {error}") from error
        except Exception as error:
            raise EngineUnavailable(f"verl's server failed: {error!r}") from error
        return _generation(output, job)

    async def version(self) -> str | None:
        return None  # It is known only with a reply.

    async def close(self) -> None:
        pass  # The servers are verl's.


def _params(job: Job) -> dict[str, Any]:
    """verl may run a server without a tokenizer, so stop strings are left for the gateway to find."""
    extras = job.extras
    if job.grammar or extras.adapter or extras.kept_tokens or extras.top_logprobs:
        raise EngineRefused("verl's servers take no grammar or adapter, and give no kept_tokens or top_logprobs.")
    params = job.sampling.model_dump(exclude={"max_tokens", "stop"})
    params["logit_bias"] = params["logit_bias"] or None
    return params | {
        "max_tokens": job.max_tokens,
        "stop_token_ids": sorted(job.stop_ids),
        "ignore_eos": False,
        "logprobs": True,
    }


def _generation(output: Any, job: Job) -> Generation:
    """`stop_reason` can't tell a stop token from the limit, but the ids can."""
    ids = list(output.token_ids)
    oldest, newest = (output.extra_fields.get(f"{end}_global_steps") for end in ("min", "max"))
    straddles = oldest != newest  # verl's asynchronous client resumes aborts itself, and doesn't say where.
    if oldest is None or newest is None:
        span = VersionSpan(None, 0, len(ids))
    else:
        bounds = str(oldest), str(newest)
        span = VersionSpan(None, 0, len(ids), bounds) if straddles else VersionSpan(bounds[0], 0, len(ids))
    was_aborted = output.stop_reason in ("aborted", "abort")
    return Generation(
        token_ids=ids,
        logprobs=output.log_probs or (),
        ending="abort" if was_aborted else "length" if job.stop_ids.isdisjoint(ids[-1:]) else "stop",
        versions=[span],
        straddles=straddles,
        experts=None if output.routed_experts is None else np.asarray(output.routed_experts),
    )
