"""Notices a reply that has fallen into repeating itself."""

from collections.abc import Sequence

from gateway.options import LoopGuard

TOKENS_BETWEEN_CHECKS = 256

_SHORTEST_REPETITIVE = 32
_TAIL = 512


def is_looping(token_ids: Sequence[int], guard: LoopGuard) -> bool:
    """Whether the ids end with one short n-gram, many times over."""
    for period in range(1, guard.longest_ngram + 1):
        length = max(period * guard.repeats, guard.min_tokens)
        if length > len(token_ids):
            return False
        tail = token_ids[-length:]
        if tail[:-period] == tail[period:]:
            return True
    return False


def is_repetitive(token_ids: Sequence[int]) -> bool:
    """A looser test, for counting only: under 30% of the last 4-grams are distinct."""
    tail = token_ids[-_TAIL:]
    if len(tail) < _SHORTEST_REPETITIVE:
        return False
    if len(set(tail[:-3])) >= 0.3 * len(tail):  # 4-grams that begin differently are distinct, so this is enough.
        return False
    four_grams = set(zip(tail, tail[1:], tail[2:], tail[3:], strict=False))
    return len(four_grams) < 0.3 * len(tail)
