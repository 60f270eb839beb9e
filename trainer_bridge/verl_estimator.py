"""What Tokentape adds to each of verl's processes, which load this module through an entry point.

It is the estimators `tokentape_grpo` and `tokentape_reward_to_go`, and hooks for what no agent loop can do.
"""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from hydra.utils import get_object, instantiate
from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.experimental.fully_async_policy.message_queue import MessageQueueClient
from verl.trainer.ppo import metric_utils
from verl.trainer.ppo.core_algos import register_adv_est

from recorder.errors import TokentapeError
from recorder.groups import advantages
from trainer_bridge.adapters.rows import credited
from trainer_bridge.adapters.verl_worker import (
    CREDIT,
    GRPO,
    REWARD_TO_GO,
    is_fully_async,
    raise_if_stopped,
    stop_fully_async,
)

_NO_SESSION_COUNTS = "No session of this step counts. The log of verl's agent loop workers says why."
_MODULE = "trainer_bridge.verl"
_SINGLE_TURN = "single_turn_agent"
_verls_single_turn = _agent_loop_registry[_SINGLE_TURN]
_verls_clear_queue = MessageQueueClient.clear_queue
_verls_validation_metrics = metric_utils.process_validation_metrics


def tokentape_grpo(
    token_level_rewards: torch.Tensor, response_mask: torch.Tensor, index: Sequence[Any], config: Any = None, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute GRPO advantages in which a row that trains nothing is no member of its group, and a lone survivor gets 0.

    Args:
        token_level_rewards: Shaped (rows, response length). A row's sum is its reward.
        response_mask: Of the same shape, with 1 at each trained token.
        index: Each row's group.
        config: verl's `algorithm` settings, of which `norm_adv_by_std_in_grpo` is followed.

    Returns:
        The advantage of each token, twice: verl takes the second as the returns.
    """
    rewards = token_level_rewards.double().sum(-1).tolist()
    scale = config is None or config.get("norm_adv_by_std_in_grpo", True)
    groups = defaultdict(list)
    for row, is_trained in enumerate(response_mask.any(-1).tolist()):
        if is_trained:
            groups[index[row]].append(row)
    if not groups:
        raise TokentapeError(_NO_SESSION_COUNTS)
    by_row = token_level_rewards.new_zeros(len(rewards))
    for rows in groups.values():
        by_row[rows] = by_row.new_tensor(advantages([rewards[row] for row in rows], scale))
    by_token = by_row[:, None] * response_mask
    return by_token, by_token


def tokentape_reward_to_go(
    response_mask: torch.Tensor, index: Sequence[Any], config: Any = None, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give each turn an advantage of its own, as `grpo_groups` does under `reward_to_go`. It serves both trainers.

    Args:
        response_mask: Shaped (rows, response length), with 1 at each trained token.
        index: Each row's group.
        config: verl's `algorithm` settings, of which `norm_adv_by_std_in_grpo` is followed.
    """
    rows = [(group, credit, response_mask.shape[1]) for group, credit in zip(index, _credits(), strict=True)]
    if not any(credit for _, credit, _ in rows):
        raise TokentapeError(_NO_SESSION_COUNTS)
    scale = config is None or config.get("norm_adv_by_std_in_grpo", True)
    by_token = torch.tensor(credited(rows, scale), device=response_mask.device) * response_mask
    return by_token, by_token


def _credits() -> list[Any]:
    """What the loop put beside each row. verl hands an estimator none of that, so it is read from its callers."""
    for caller in inspect.stack(context=0):
        known = caller.frame.f_locals
        if caller.function == "compute_advantage" and CREDIT in known["data"].non_tensor_batch:
            return list(known["data"].non_tensor_batch[CREDIT])
        if caller.function == "compute_advantage_for_multi_trajectories":
            import transfer_queue  # The legacy trainer runs without it.

            found = transfer_queue.kv_batch_get(known["batch_keys"], "train", ["extra_fields"])
            return [getattr(each, "data", each).get(CREDIT) for each in found["extra_fields"]]
    raise TokentapeError(f"The estimator {REWARD_TO_GO} needs the rows of Tokentape's agent loop.")


def single_turn_or_default_loop(trainer_config: Any, **arguments: Any) -> Any:
    """Build verl's single-turn loop, unless `fully_async_policy` has put that in the place of Tokentape's.

    Without `multi_turn.enable`, that trainer names it for every sample, whatever the user has chosen.
    """
    config = trainer_config.config
    rollout = config.actor_rollout_ref.rollout
    loop = _verls_single_turn
    if is_fully_async(config) and not rollout.multi_turn.enable:
        default = _agent_loop_registry[rollout.agent.default_agent_loop]
        if _is_tokentapes(default):
            loop = default
        elif any(each["_target_"] == f"{_MODULE}.AgentLoop" for each in _agent_loop_registry.values()):
            error = TokentapeError(
                "fully_async_policy ignores the dataset's agent_name, and would run verl's own loop. "
                "Set actor_rollout_ref.rollout.multi_turn.enable=True."
            )
            stop_fully_async(error)
            raise error
    return instantiate(loop, trainer_config=trainer_config, **arguments)


def validation_metrics(
    data_sources: Sequence[str], sample_uids: Sequence[str], infos_dict: Mapping[str, Any], *more: Any, **options: Any
) -> Any:
    """Compute verl's metrics of a validation, but leave out a task of which no session counts.

    The V1 trainer would give it an `acc` of 0. No row can stand in for it, since its worker knows no mean to give that.
    """
    expected = options.get("expected_acc_counts")
    if expected and "tokentape_left_out" in infos_dict:
        played = set(sample_uids)
        options["expected_acc_counts"] = {(source, uid): n for (source, uid), n in expected.items() if uid in played}
    return _verls_validation_metrics(data_sources, sample_uids, infos_dict, *more, **options)


async def clear_queue(client: Any) -> None:
    """The last step of `fully_async_policy`, after its final checkpoint. A run that Tokentape stopped fails here."""
    await _verls_clear_queue(client)
    raise_if_stopped()


def _is_tokentapes(loop: Mapping[str, Any]) -> bool:
    """Whether an entry of verl's registry names Tokentape's loop or a subclass of it."""
    ancestors = getattr(get_object(loop["_target_"]), "__mro__", ())
    return any(ancestor.__module__ == _MODULE for ancestor in ancestors)


# This has to happen while verl is imported, before its trainers are. No hook changes a run without Tokentape's loop.
register_adv_est(GRPO)(tokentape_grpo)
register_adv_est(REWARD_TO_GO)(tokentape_reward_to_go)
_agent_loop_registry[_SINGLE_TURN] = {"_target_": f"{__name__}.single_turn_or_default_loop"}
metric_utils.process_validation_metrics = validation_metrics
MessageQueueClient.clear_queue = clear_queue
