"""What an audit found, and how much of a difference rounding can explain."""

from dataclasses import dataclass

TOLERANCES = {"float32": (1e-3, 1e-3), "float16": (0.25, 0.02), "bfloat16": (1.0, 0.1)}
"""The largest and the mean difference that rounding explains, by dtype, from the finest to the coarsest."""


@dataclass(frozen=True, slots=True)
class Worst:
    """The token whose new logprob lies furthest from the recorded one.

    Attributes:
        session_id: The session that holds it.
        stream: Its stream's index in that session's `streams`.
        position: Its index in that stream's `token_ids`.
        token_id: The token itself.
        recorded: The logprob that the engine gave when it sampled the token.
        rescored: The logprob that the audit got.
        follows_image: Whether the stream has an image before it.
    """

    session_id: str
    stream: int
    position: int
    token_id: int
    recorded: float
    rescored: float
    follows_image: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Audit:
    """How closely a store's recorded logprobs agree with those that the model gives the same tokens again.

    Attributes:
        tokens: How many trained tokens were compared.
        skipped_tokens: How many were not, since they were sampled in a way that can't be reproduced, such as under a
            grammar, or lie beyond the context of the scoring engine.
        mean: The mean absolute difference in logprob.
        largest: The largest absolute difference in logprob.
        worst: Where the largest difference is.
        limits: The most that `largest` and `mean` may be, in that order.
        dtype: The coarsest dtype in which the tokens were sampled or scored.
        tolerance: The limit that the caller gave. If it is None, the limits are those of the dtype.
        versions: The versions of the weights that sampled the tokens. None stands for an unknown one.
    """

    tokens: int
    skipped_tokens: int
    mean: float
    largest: float
    worst: Worst
    limits: tuple[float, float]
    dtype: str
    tolerance: float | None
    versions: frozenset[str | None]

    @property
    def passed(self) -> bool:
        """Whether both differences are within their limits, so that the ids are those that the engine saw."""
        largest_limit, mean_limit = self.limits
        return self.largest <= largest_limit and self.mean <= mean_limit
