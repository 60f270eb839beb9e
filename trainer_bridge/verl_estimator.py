"""What Tokentape adds to each of verl's processes, which load this module through an entry point.

It is the advantage estimator `tokentape_grpo`, and the hooks for what no agent loop can bring about.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from verl.trainer.ppo.core_algos import register_adv_est

from recorder.errors import TokentapeError
from recorder.groups import advantages
from trainer_bridge.adapters import verl_hooks

NAME = "tokentape_grpo"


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
        raise TokentapeError("No session of this step counts. The log of verl's agent loop workers says why.")
    by_row = token_level_rewards.new_zeros(len(rewards))
    for rows in groups.values():
        group_rewards = [rewards[row] for row in rows]
        by_row[rows] = by_row.new_tensor(advantages(group_rewards, scale))
    by_token = by_row[:, None] * response_mask
    return by_token, by_token


register_adv_est(NAME)(tokentape_grpo)
verl_hooks.install()
