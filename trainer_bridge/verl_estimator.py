"""The advantage estimator `tokentape_grpo`, for verl's legacy trainer. verl loads it through an entry point."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from verl.trainer.ppo.core_algos import register_adv_est

from trainer_bridge.groups import advantages

NAME = "tokentape_grpo"


def tokentape_grpo(
    token_level_rewards: torch.Tensor, response_mask: torch.Tensor, index: Sequence[Any], config: Any = None, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """GRPO in which a row with nothing to train is no member of its group, and a lone survivor gets 0."""
    rewards, groups = token_level_rewards.double().sum(-1).tolist(), defaultdict(list)
    for row in response_mask.any(-1).nonzero()[:, 0].tolist():
        groups[index[row]].append(row)
    scale = config is None or config.get("norm_adv_by_std_in_grpo", True)
    by_row = token_level_rewards.new_zeros(len(rewards))
    for rows in groups.values():
        by_row[rows] = by_row.new_tensor(advantages([rewards[row] for row in rows], scale))
    by_token = by_row[:, None] * response_mask
    return by_token, by_token


register_adv_est(NAME)(tokentape_grpo)
