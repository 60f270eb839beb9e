"""verl's own servers as an engine. They have no address, and are called through verl's server manager."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from gateway.backends.base import Backend, Convention, EngineInfo, Generation, Job, OnTokens, with_bans
from gateway.errors import EngineRefused, EngineUnavailable
from recorder.turn import VersionSpan
from trainer_bridge.adapters.rows import decoded

_VLLM_MODES: dict[str, Convention] = {"processed_logprobs": "after_top_p", "raw_logprobs": "raw"}
_RESERVED_TOKENS = {"sglang": 6}

_RUNNING: dict[asyncio.Task[Any], str] = {}
"""The calls that verl's servers have yet to answer, each with its session. Only the worker's loop touches this."""


async def calls_ended(session_id: str) -> None:
    """Wait until verl's servers have answered every call of a finished session.

    verl can't abort a single call, so one that a time limit has cut runs on. Once verl has a step's rows it puts its
    servers to sleep, and SGLang asserts that it is idle then.
    """
    calls = [call for call, session in _RUNNING.items() if session == session_id]
    await asyncio.gather(*calls, return_exceptions=True)


async def _to_its_end(call: Coroutine[Any, Any, Any], session_id: str) -> Any:
    """Await a call of verl's client. If this is cancelled, the call goes on, and `calls_ended` waits for it."""
    running = asyncio.create_task(call)
    _RUNNING[running] = session_id
    running.add_done_callback(_RUNNING.pop)
    return await asyncio.shield(running)


@dataclass(eq=False)
class VerlServers(Backend):
    """The backend through which a gateway inside a verl worker samples.

    Args:
        server_manager: verl's client for its rollout servers.
        loop: The worker's event loop, to which the manager belongs.
        rollout: The `actor_rollout_ref.rollout` part of verl's configuration.
        model_name: The model's name, for the provenance.
        caches: This gateway's part of the servers' KV caches, by which `kv_tokens` is multiplied.
    """

    takes_images = True

    server_manager: Any
    loop: asyncio.AbstractEventLoop
    rollout: Any
    model_name: str
    caches: float = 1

    async def start(self) -> EngineInfo:
        """Describe the servers from verl's configuration, since they can't be asked."""
        rollout = self.rollout
        mode = rollout.get("logprobs_mode") or "processed_logprobs"
        return EngineInfo(
            kind=f"verl-{rollout.name}",
            version=None,
            model=self.model_name,
            dtype=rollout.get("dtype"),
            context_length=rollout.get("max_model_len") or rollout.prompt_length + rollout.response_length,
            reserved_tokens=_RESERVED_TOKENS.get(rollout.name, 1),
            logprobs=_VLLM_MODES.get(mode, "unknown") if rollout.name == "vllm" else "unknown",
            quantization=rollout.get("quantization"),
            pooled_caches=self.caches,
        )

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        """Sample once, on the worker's loop. verl doesn't stream, so `on_tokens` is never called."""
        params = _sampling_params(job, self.rollout.name)
        request_id = job.routing_key or job.session_id
        if self.rollout.get("full_determinism"):  # verl then hands it to the engine, where calls can't share one.
            request_id = job.session_id
        call = self.server_manager.generate(request_id, sampling_params=params, **await _prompt(job))
        answer = asyncio.run_coroutine_threadsafe(_to_its_end(call, job.session_id), self.loop)
        try:
            output = await asyncio.wrap_future(answer)
        except (TypeError, ValueError) as error:  # Ray raises these under their own class.
            raise EngineRefused(f"verl's server refused the call: {error}") from error
        except Exception as error:
            raise EngineUnavailable(f"verl's server failed: {error!r}") from error
        return _generation(output, job)

    async def version(self) -> str | None:
        """Give no version, since verl tells it only with a reply."""
        return None

    async def close(self) -> None:
        """Leave the servers running, since they are verl's."""


async def _prompt(job: Job) -> dict[str, Any]:
    """Each image gets one placeholder. verl folds a longer run for vLLM, but SGLang would expand every id of it."""
    if not job.images:
        return {"prompt_ids": job.prompt.tolist()}
    images = await asyncio.to_thread(decoded, await job.images.files())
    return {"prompt_ids": job.images.fold(job.prompt).tolist(), "image_data": images}


def _sampling_params(job: Job, engine: str) -> dict[str, Any]:
    """verl may run a server without a tokenizer, so stop strings are left for the gateway to find."""
    extras = job.extras
    if job.grammar or job.adapter or extras.kept_tokens or extras.top_logprobs:
        raise EngineRefused("verl's servers take no grammar or adapter, and give no kept_tokens or top_logprobs.")
    params = job.sampling.model_dump(exclude={"max_tokens", "stop"})
    params["logit_bias"] = _logit_bias(job, engine)
    return params | {
        "max_tokens": job.max_tokens,
        "stop_token_ids": sorted(job.stop_ids),
        "ignore_eos": False,
        "logprobs": True,
    }


def _logit_bias(job: Job, engine: str) -> dict[Any, float] | None:
    """verl hands the bias to its engine as it is. vLLM takes integer keys, and verl has it ban placeholders already."""
    bias = job.sampling.logit_bias
    if engine == "vllm":
        return {int(token_id): value for token_id, value in bias.items()} or None
    return with_bans({str(token_id): value for token_id, value in bias.items()}, job.images)


def _generation(output: Any, job: Job) -> Generation:
    token_ids = list(output.token_ids)
    oldest = output.extra_fields.get("min_global_steps")
    newest = output.extra_fields.get("max_global_steps")
    return Generation(
        token_ids=token_ids,
        logprobs=output.log_probs or (),
        ending=_ending(output.stop_reason, token_ids, job),
        versions=[_version_span(oldest, newest, len(token_ids))],
        straddles=oldest != newest,  # verl's asynchronous client resumes aborts itself, and doesn't say where.
        cached_tokens=output.extra_fields.get("num_cached_tokens"),
        experts=None if output.routed_experts is None else np.asarray(output.routed_experts),
    )


def _ending(stop_reason: str | None, token_ids: list[int], job: Job) -> Literal["stop", "length", "abort"]:
    """verl's `stop_reason` can't tell a stop token from the limit, but the ids can."""
    if stop_reason in ("aborted", "abort"):
        return "abort"
    if token_ids and token_ids[-1] in job.stop_ids:
        return "stop"
    return "length"


def _version_span(oldest: int | None, newest: int | None, length: int) -> VersionSpan:
    if oldest is None or newest is None:
        return VersionSpan(None, 0, length)
    if oldest == newest:
        return VersionSpan(str(oldest), 0, length)
    return VersionSpan(None, 0, length, between=(str(oldest), str(newest)))
