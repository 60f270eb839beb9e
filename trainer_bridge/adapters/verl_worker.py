"""What an agent loop has to learn from verl, or tell it, beyond the arguments and the result of `run`."""

import inspect
from dataclasses import dataclass
from typing import Any

import ray


@dataclass(frozen=True, slots=True)
class Caller:
    """The worker that is building a loop, and for what. A loop that is built by hand has none."""

    worker: Any = None
    is_validation: bool = False
    step: int = -1
    """The trainer's step, or -1 where it names none."""

    async def ask_teacher(self, output: Any, sample: dict[str, Any]) -> None:
        """Have the worker add its teacher's logprobs to a row, if it distils. It does so itself for the last row."""
        if self.worker and getattr(self.worker, "distillation_enabled", False):
            await self.worker._compute_teacher_logprobs(
                output, output.prompt_ids, output.response_ids, self.is_validation, sample_kwargs=sample
            )


def find_caller() -> Caller:
    """Find who is building this loop. verl tells no loop, so that is read from its worker's frame."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "_run_agent_loop":
            trajectory = frame.f_locals.get("trajectory", {})
            return Caller(frame.f_locals.get("self"), bool(trajectory.get("validate")), int(trajectory.get("step", -1)))
        frame = frame.f_back
    return Caller()


async def stop_v1_trainer(error: Exception) -> None:
    """Have the V1 trainer raise `error`'s text, within one poll of its replay buffer.

    Its workers swallow every exception, and the buffer may refill failed groups without end. But the buffer raises on
    a prompt whose status it doesn't know, and quotes that status.
    """
    status = f"stopped by Tokentape. {type(error).__name__}: {error}"
    await _tag("stop", "tokentape", {"is_prompt": True, "global_steps": 0, "status": status})


async def mark_as_padding(uid: str, session_id: int, row: int) -> None:
    """Keep one of a session's rows out of the V1 trainer's metrics. The mark has no bearing on what is trained."""
    await _tag(f"{uid}_{session_id}_{row}", "train", {"is_padding": True})


async def _tag(key: str, partition: str, tag: dict[str, object]) -> None:
    if not ray.is_initialized():  # The loop was called by hand, and no trainer is listening.
        return
    import transfer_queue  # The legacy trainer runs without it.

    await transfer_queue.async_kv_put(key=key, partition_id=partition, tag=tag)
