"""What an agent loop learns from verl's configuration and worker, or tells them, besides what `run` takes and gives."""

import inspect
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from omegaconf import OmegaConf
from ray.experimental import internal_kv
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from recorder.errors import TokentapeError
from recorder.terms import Outcome
from recorder.trajectory import Trajectory
from trainer_bridge.adapters import episodes
from trainer_bridge.adapters.rows import Row, means_by_name

GRPO = "tokentape_grpo"
REWARD_TO_GO = "tokentape_reward_to_go"
CREDIT = "tokentape_credit"
"""The extra field of a row that this estimator reads."""

_UNLISTED_NAMES = (
    "verl's legacy trainer needs the same figures of every session, so named rewards reach it only if they are listed. "
    "Set `reward_names` beside `agent` in the agent loop's YAML file."
)


def check_config(config: Any, is_v1: bool, reward_names: Any) -> None:
    """Raise, with every remedy, if the run would be biased or would crash after a rollout."""
    problems = []
    if is_v1:
        needed = "grpo"
        bias = "counts each stream as a session"
    else:
        needed = GRPO
        bias = "counts an aborted session as a reward of 0"
    estimator = config.algorithm.adv_estimator
    if estimator == REWARD_TO_GO and config.algorithm.get("use_kl_in_reward"):
        problems.append(f"{estimator} would ignore algorithm.use_kl_in_reward. Set actor.use_kl_loss in its place.")
    if estimator not in (needed, REWARD_TO_GO):
        problems.append(f"Under this trainer, the estimator {estimator} {bias}. Set algorithm.adv_estimator={needed}.")
    if OmegaConf.select(config, "actor_rollout_ref.rollout.ignore_eos"):
        problems.append("A turn ends at its stop token. Set actor_rollout_ref.rollout.ignore_eos=False.")
    reward_model = OmegaConf.select(config, "reward.reward_model", default={})
    if reward_model.get("enable") and not reward_model.get("enable_resource_pool"):
        problems.append(
            "A colocated reward model would overwrite the agent's reward. Set reward.reward_model.enable=False, and "
            "call the model from the agent."
        )
    is_list = isinstance(reward_names, Sequence) and not isinstance(reward_names, str)
    if reward_names is not None and not (is_list and all(isinstance(name, str) for name in reward_names)):
        problems.append(f"reward_names has to be a list of names, such as [acc, format], and is {reward_names!r}.")
    if problems:
        raise TokentapeError(" ".join(problems))


def is_synchronous(config: Any) -> bool:
    """Whether V1 runs in its `sync` mode. After a checkpoint, the other modes play groups again under the same uid."""
    return bool(OmegaConf.select(config, "trainer.v1.trainer_mode") == "sync")


def is_fully_async(config: Any) -> bool:
    """Whether the trainer is `fully_async_policy`. It has the legacy trainer's workers, and gives each whole groups."""
    return "async_training" in config


def node_count(config: Any) -> int:
    """How many nodes the trainer and its standalone rollout servers ask for."""
    return int(OmegaConf.select(config, "trainer.nnodes") or 1) + int(
        OmegaConf.select(config, "actor_rollout_ref.rollout.nnodes") or 0
    )


def caches_for_each_worker(config: Any) -> float:
    """The KV caches of verl's servers, divided by its agent loop's workers, which get equal parts of a batch."""
    rollout = config.actor_rollout_ref.rollout
    owner = "actor_rollout_ref.rollout" if rollout.get("nnodes") else "trainer"
    gpus = int(OmegaConf.select(config, f"{owner}.nnodes") or 1) * int(
        OmegaConf.select(config, f"{owner}.n_gpus_per_node") or 1
    )
    gpus_a_cache = (rollout.get("tensor_model_parallel_size") or 1) * (rollout.get("pipeline_model_parallel_size") or 1)
    workers = int(OmegaConf.select(config, "actor_rollout_ref.rollout.agent.num_workers") or 1)
    return max(1, int(gpus // gpus_a_cache)) / workers


def plain_dict(config: Any) -> dict[str, Any]:
    """A part of verl's configuration without OmegaConf's containers, which can't be sent as JSON."""
    return dict(OmegaConf.to_object(OmegaConf.create(config or {})))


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


def stop_fully_async(error: Exception) -> None:
    """Leave `error` for `raise_if_stopped`. `fully_async_policy` takes a rollout's error for the end of its data."""
    if ray.is_initialized():
        internal_kv._internal_kv_put(_stop_key(), f"{type(error).__name__}: {error}", overwrite=False)


def raise_if_stopped() -> None:
    """Raise the first error that any process of this Ray job has left."""
    if error := internal_kv._internal_kv_get(_stop_key()):
        raise TokentapeError(f"The run was stopped by Tokentape. {error.decode()}")


def _stop_key() -> str:
    return f"tokentape-stop-{ray.get_runtime_context().get_job_id()}"


async def mark_as_padding(uid: str, session_id: int, row: int) -> None:
    """Keep one of a session's rows out of the V1 trainer's metrics. The mark has no bearing on what is trained."""
    await _tag(f"{uid}_{session_id}_{row}", "train", {"is_padding": True})


async def _tag(key: str, partition: str, tag: dict[str, object]) -> None:
    if not ray.is_initialized():  # The loop was called by hand, and no trainer is listening.
        return
    import transfer_queue  # The legacy trainer runs without it.

    await transfer_queue.async_kv_put(key=key, partition_id=partition, tag=tag)


def image_fields(row: Row, processor: Any) -> dict[str, Any]:
    """The fields of an `AgentLoopOutput` that concern images. All rows of a model get the same ones, as V1 needs."""
    if processor is None:
        return {}
    return {
        "multi_modal_data": {"images": row.images()} if row.stream.images else {},
        # The worker passes the decoded row to the processor, which would look for an image behind those words and
        # raise. It keeps only the pixels, which don't depend on the text.
        "mm_processor_kwargs": {"text": [""]} if _spells_a_placeholder(row, processor) else {},
    }


def check_images_can_be_trained(config: Any, processor: Any) -> None:
    """Raise if verl's worker would build no pixels, or other pixels than the engine's."""
    if processor is None:
        raise TokentapeError(
            "A session has images, but verl has no processor for this model and would train without their pixels. "
            "It loads those of the Qwen models, if torchvision is installed. Its log says why it failed to."
        )
    if config.data.get("mm_processor_kwargs"):
        raise TokentapeError(
            "A session has images, and data.mm_processor_kwargs would size them otherwise than the gateway counts. "
            "Leave it out, and set the limits in the model's preprocessor_config.json."
        )


def _spells_a_placeholder(row: Row, processor: Any) -> bool:
    tokenizer = processor.tokenizer
    placeholder_ids = get_vision_placeholder_token_ids(processor)
    other_ids = [token_id for token_id in row.prompt_ids + row.response_ids if token_id not in placeholder_ids]
    text = tokenizer.decode(other_ids, skip_special_tokens=True)
    return any(placeholder in text for placeholder in tokenizer.convert_ids_to_tokens(placeholder_ids))


def named_rewards(sessions: Sequence[Trajectory], names: Sequence[str] | None, is_v1: bool) -> dict[str, float | None]:
    """The mean over `sessions` of each of the listed `names`, or None if all lack it. Without a list, V1 gets all."""
    given = means_by_name(each.rewards for each in sessions)
    if "acc" in given:  # verl takes a session that counts and lacks this one for a wrong answer.
        given["acc"] = statistics.mean(each.rewards.get("acc", 0.0) for each in sessions)
    if names is None and given and not is_v1:
        episodes.warn_once(_UNLISTED_NAMES)
    if names is None:
        names = list(given) if is_v1 else []
    # verl keeps its own figure under `reward`, and would mix a second one into it.
    return {"named_reward" if name == "reward" else name: given.get(name) for name in names}


def add_filter_metric(figures: dict[str, Any], config: Any, sessions: Sequence[Trajectory], reward: float) -> None:
    """Add the named reward that groups are filtered on. A session may lack it, as one does that ran out of time."""
    group_filter = config.algorithm.get("filter_groups") or {}
    metric = group_filter.get("metric")
    if not group_filter.get("enable") or metric in (None, "reward") or figures.get(metric) is not None:
        return
    given = means_by_name(each.rewards for each in sessions)
    if metric not in given and any(each.outcome is Outcome.COMPLETED for each in sessions):
        episodes.warn_once(
            f"algorithm.filter_groups.metric is {metric!r}, and the agent gave a session no reward of that name. "
            "Such sessions are filtered by their `reward`."
        )
    figures[metric] = given.get(metric, reward)
