"""How the rewards of one group become advantages. Exports and feeds both go by this."""

import statistics
from collections.abc import Iterable, Sequence

EPSILON = 1e-6


def advantages(rewards: Sequence[float], scale: bool = True) -> list[float]:
    """Centre one group's rewards on their mean and, with `scale`, divide them by their sample deviation.

    A lone reward has nothing to be compared with, and gets 0.
    """
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)  # It sums exactly, so equal rewards equal their mean.
    divisor = statistics.stdev(rewards) + EPSILON if scale else 1
    return [(reward - mean) / divisor for reward in rewards]


def lacks_spread(rewards: Iterable[float | None]) -> bool:
    """Tell whether a group has rewards and they are all equal, so that it gives no gradient."""
    return len(set(rewards)) == 1
