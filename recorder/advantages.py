"""How the rewards of one group become advantages. Exports and feeds both go by this."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Literal

EPSILON = 1e-6
LARGEST_REWARD = 1e30
"""Its square is still finite."""

Estimator = Literal["grpo", "leave_one_out"]


def advantages(rewards: Sequence[float], scale: bool = True, estimator: Estimator = "grpo") -> list[float]:
    """Centre one group's rewards on their mean and, with `scale`, divide them by their sample deviation.

    With `leave_one_out`, each is instead compared with the mean of the others, and never scaled.
    A lone reward has nothing to be compared with, and gets 0.
    """
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)  # It sums exactly, so equal rewards equal their mean.
    if estimator == "leave_one_out":
        return [(reward - mean) * len(rewards) / (len(rewards) - 1) for reward in rewards]
    divisor = statistics.stdev(rewards) + EPSILON if scale else 1
    return [(reward - mean) / divisor for reward in rewards]


def lacks_spread(rewards: Iterable[float | None]) -> bool:
    """Tell whether a group has rewards and they are all equal, so that it gives no gradient."""
    return len(set(rewards)) == 1
