"""What verl's configuration means for a session, and which of it can't be served."""

from typing import Any

from omegaconf import OmegaConf

from recorder.errors import TokentapeError
from trainer_bridge.adapters.episodes import only_those_set


def check_config(config: Any, is_v1: bool, legacy_estimator: str) -> None:
    """Raise, with every remedy, if the run would be biased or would crash after a rollout."""
    problems = []
    if is_v1:
        needed = "grpo"
        bias = "counts each stream as a session"
    else:
        needed = legacy_estimator
        bias = "counts an aborted session as a reward of 0"
    estimator = config.algorithm.adv_estimator
    if estimator != needed:
        problems.append(f"Under this trainer, the estimator {estimator} {bias}. Set algorithm.adv_estimator={needed}.")
    if _select(config, "actor_rollout_ref.rollout.ignore_eos"):
        problems.append("A turn ends at its stop token. Set actor_rollout_ref.rollout.ignore_eos=False.")
    if _select(config, "reward.reward_model.enable") and not _select(
        config, "reward.reward_model.enable_resource_pool"
    ):
        problems.append(
            "A colocated reward model would overwrite the agent's reward. Set reward.reward_model.enable=False, and "
            "call the model from the agent."
        )
    if problems:
        raise TokentapeError(" ".join(problems))


def session_options(config: Any) -> dict[str, Any]:
    """The options of a session that follow from the configuration, apart from its sampling."""
    rollout = config.actor_rollout_ref.rollout
    options = {
        "max_response_tokens": rollout.response_length,
        "max_stream_tokens": rollout.prompt_length + rollout.response_length,
        "routed_experts": rollout.get("enable_rollout_routing_replay"),
        "template_args": plain_dict(config.data.get("apply_chat_template_kwargs")),
    }
    return only_those_set(options)


def filter_metric(config: Any) -> str | None:
    """The figure by whose spread groups are kept, if they are filtered and it isn't the reward itself."""
    metric = _select(config, "algorithm.filter_groups.metric")
    if not _select(config, "algorithm.filter_groups.enable") or metric in (None, "reward"):
        return None
    return str(metric)


def is_synchronous(config: Any) -> bool:
    """Whether V1 runs in its `sync` mode. After a checkpoint, the other modes play groups again under the same uid."""
    return bool(_select(config, "trainer.v1.trainer_mode") == "sync")


def is_fully_async(config: Any) -> bool:
    """Whether the trainer is `fully_async_policy`. It has the legacy trainer's workers, and gives each whole groups."""
    return "async_training" in config


def node_count(config: Any) -> int:
    """How many nodes the trainer and its standalone rollout servers ask for."""
    return int(_select(config, "trainer.nnodes") or 1) + int(_select(config, "actor_rollout_ref.rollout.nnodes") or 0)


def plain_dict(config: Any) -> dict[str, Any]:
    """A part of verl's configuration without OmegaConf's containers, which can't be sent as JSON."""
    return dict(OmegaConf.to_object(OmegaConf.create(config or {})))


def _select(config: Any, path: str) -> Any:
    """A setting that only some of verl's releases and recipes have, or else None."""
    return OmegaConf.select(config, path, default=None)
