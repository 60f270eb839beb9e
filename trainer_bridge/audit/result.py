"""What an audit found, and how much of a difference rounding can explain.

| Sampled in | Largest difference in logprob | Mean |
|---|---|---|
| float32 | 0.001 | 0.001 |
| float16 | 0.25 | 0.02 |
| bfloat16 | 1.0 | 0.1 |
| Quantized weights; a mixture of experts in 16 bits, without `routed_experts` or with `--engine` | 8.0 | 0.5 |

Turns under penalties, a logit bias or a grammar, or from a stale cache, are skipped. An engine scores on raw logits,
and so skips those whose logprobs include a temperature or a cut, but it alone can score an adapter's. Under
`after_top_p`, rounding can move a token across the cut and fail a true recording.
"""

from collections.abc import Mapping
from dataclasses import dataclass

TOLERANCES = {"float32": (1e-3, 1e-3), "float16": (0.25, 0.02), "bfloat16": (1.0, 0.1)}
"""The largest and the mean difference that rounding explains, by dtype, from the finest to the coarsest."""
LOOSE_TOLERANCE = (8.0, 0.5)
"""The same where rounding also changes which experts a token is sent to, or the engine's weights are quantized."""


@dataclass(frozen=True, slots=True)
class WrongTurn:
    """A turn whose ids aren't what they should be.

    Attributes:
        session_id: The session that holds it.
        turn_id: Its id.
        problem: What is wrong, in a sentence.
    """

    session_id: str
    turn_id: str
    problem: str


@dataclass(frozen=True, slots=True)
class IdCheck:
    """What the audit found of the ids themselves, which takes no weights and is exact in any dtype.

    Attributes:
        turns: How many turns the store has.
        rendered: For how many of them the context was compared with what the chat template renders.
        digested: For how many the ids were compared with the digest of those that the engine read and sampled.
            Turns that Tokentape 0.2 or earlier recorded have none.
        wrong: How many failed either comparison.
        first_wrong: The first of those.
    """

    turns: int
    rendered: int
    digested: int
    wrong: int
    first_wrong: WrongTurn | None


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
    """Whether a store's ids are right, and how closely its logprobs agree with those that the model gives again.

    Attributes:
        ids: What was found of the ids.
        tokens: How many trained tokens were compared.
        skipped: How many were not, by the reason, such as that they were sampled under a grammar.
        mean: The mean absolute difference in logprob.
        largest: The largest absolute difference in logprob.
        worst: Where the largest difference is. It is None only if the ids are wrong, and nothing could be scored.
        limits: The most that `largest` and `mean` may be, in that order.
        dtype: The coarsest dtype in which the tokens were sampled or scored.
        tolerance: The limit that the caller gave. If it is None, the limits are those of the dtype.
        loosened_by: Why the limits are wider than the dtype's, if they are.
        versions: The versions of the weights that sampled the tokens. None stands for an unknown one.
    """

    ids: IdCheck
    tokens: int
    skipped: Mapping[str, int]
    mean: float
    largest: float
    worst: Worst | None
    limits: tuple[float, float]
    dtype: str
    tolerance: float | None
    loosened_by: str | None
    versions: frozenset[str | None]

    @property
    def passed(self) -> bool:
        """Whether no id is wrong, and both differences are within their limits."""
        largest_limit, mean_limit = self.limits
        return not self.ids.wrong and self.largest <= largest_limit and self.mean <= mean_limit
