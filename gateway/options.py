"""What a trainer sets for a session. `docs/http.md` describes each field."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from gateway import limits
from gateway.errors import InvalidRequest
from recorder.scoring import Name, Scoring, StrictModel
from recorder.terms import DEFAULT_POLICY, Split

SESSION_ID = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
IDLE_TIMEOUT = 6 * 3600.0

Shaping = Literal["penalties", "logit_bias", "grammars"]
"""Ways of changing the distribution that a trainer doesn't reproduce."""

SHAPING_OF: dict[str, Shaping] = {
    "frequency_penalty": "penalties",
    "presence_penalty": "penalties",
    "repetition_penalty": "penalties",
    "logit_bias": "logit_bias",
}
"""The kind of shaping that each of these sampling values is."""

_ALSO_FOR_HELPERS = {"adapter", "delivery", "loop_guard", "max_resumes", "template_args"}

_StopString = Annotated[str, Field(min_length=1, max_length=limits.STOP_STRING_CHARACTERS)]
_TokenId = Annotated[int, Field(ge=0)]
PolicyName = Annotated[str, Field(pattern=SESSION_ID)]
_Bias = Annotated[float, Field(ge=-100, le=100)]


class Sampling(StrictModel):
    """How the session's replies are sampled. These values override those that the harness sends.

    The penalties and `logit_bias` have to be listed in the session's `allow`.
    """

    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(-1, ge=-1)
    max_tokens: int | None = Field(None, ge=1)
    min_p: float = Field(0.0, ge=0, le=1)
    stop: tuple[_StopString, ...] = Field((), max_length=16)
    stop_token_ids: tuple[_TokenId, ...] = Field((), max_length=256)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0, le=2)
    logit_bias: dict[_TokenId, _Bias] = {}

    @field_validator("temperature")
    @classmethod
    def _as_engines_sample_it(cls, temperature: float) -> float:
        if 0 < temperature < 0.01:
            raise ValueError("must be 0 or at least 0.01, since vLLM silently raises anything between to 0.01")
        return temperature

    @field_validator("top_k")
    @classmethod
    def _one_spelling_of_no_cut(cls, top_k: int) -> int:
        return top_k or -1

    @property
    def cuts(self) -> bool:
        """Whether the sampler leaves some tokens out, through `top_p`, `top_k` or `min_p`."""
        return self.temperature > 0 and (self.top_p < 1 or self.top_k > 0 or self.min_p > 0)

    def digest(self) -> str:
        """A short hash that is equal for values which give the same distribution, wherever their replies stop."""
        values = self.model_dump_json(exclude={"max_tokens", "stop", "stop_token_ids"}, exclude_defaults=True)
        return hashlib.blake2b(values.encode(), digest_size=6).hexdigest()

    def recorded(self) -> dict[str, Any]:
        """The values that a trajectory shows: the four that every trainer has, and the others where they are set."""
        usual = self.model_dump(include={"temperature", "top_p", "top_k", "max_tokens"})
        return usual | self.model_dump(mode="json", exclude_defaults=True)

    def shapings(self) -> set[Shaping]:
        """The kinds of shaping that these values use, each of which the session has to allow."""
        return {shaping for name, shaping in SHAPING_OF.items() if getattr(self, name) != getattr(PLAIN, name)}


PLAIN = Sampling.model_validate({})
"""Sampling from the model's own distribution, with every value at its default."""


SUMMARY_PROMPT = (
    "You are about to run out of room. Write a summary that you can carry on from: the task in full, "
    "what you have done and found, and what is left. Call no tool."
)


class Compaction(StrictModel):
    """Has the policy summarise its conversation when the context fills, and go on from the summary in a new stream.

    It happens when a prompt would leave less than `threshold` tokens of room, by default a quarter of the context. The
    summary may take `summary_tokens`, by default half the threshold. The last `keep_steps` replies, each with what
    follows it, are kept as they are.
    """

    threshold: int | None = Field(None, ge=1)
    summary_tokens: int | None = Field(None, ge=16)
    keep_steps: int = Field(2, ge=0, le=32)
    max_compactions: int = Field(8, ge=1)
    prompt: str = Field(SUMMARY_PROMPT, min_length=1)


class LoopGuard(StrictModel):
    """Stops a reply that repeats itself.

    A reply is a loop once it ends in an n-gram of up to `longest_ngram` tokens that occurs `repeats` times in a row,
    over at least `min_tokens` tokens.
    """

    longest_ngram: int = Field(32, ge=1, le=1024)
    repeats: int = Field(16, ge=2)
    min_tokens: int = Field(128, ge=2)


class StartFrom(StrictModel):
    """The turn of another session from which a new one goes on. `turn` is its id, or the id of its reply."""

    session: str = Field(pattern=SESSION_ID)
    turn: Name


class SessionOptions(StrictModel):
    """How the gateway treats a session's requests, and what it records besides ids and logprobs."""

    max_stream_tokens: int | None = Field(None, ge=2)
    max_response_tokens: int | None = Field(None, ge=1)
    overrides: Literal["count", "refuse"] = "count"
    allow: tuple[Shaping, ...] = ()
    delivery: Literal["committed", "live"] = "committed"
    idle_timeout: float = Field(IDLE_TIMEOUT, gt=0)
    clock: Literal["wall", "agent"] = "wall"
    template_args: dict[str, JsonValue] = {}
    history: Literal["stream", "template"] = "stream"
    on_drift: Literal["count", "abort"] = "count"
    on_edit: Literal["fork", "ignore"] = "fork"
    forced_tools: Literal["grammar", "auto"] = "grammar"
    compaction: Compaction | None = None
    loop_guard: LoopGuard | None = None
    on_version_change: Literal["keep", "resample"] = "keep"
    stale_cache: Literal["recompute", "keep"] = "recompute"
    max_resumes: int = Field(32, ge=0)
    adapter: str | None = Field(None, min_length=1)
    routed_experts: bool = False
    kept_tokens: bool = False
    top_p_sets: bool = False
    top_logprobs: int = Field(0, ge=0, le=256)
    policy_models: tuple[str, ...] | None = Field(None, min_length=1, max_length=64)
    start_from: StartFrom | None = None

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.compaction and self.history == "template":
            raise ValueError('history "template" renders the whole history again, which would undo compaction')
        if self.kept_tokens and self.top_p_sets:
            raise ValueError("kept_tokens and top_p_sets are two ways to record the same sets, so choose one")
        if self.delivery == "live" and self.on_version_change == "resample":
            raise ValueError("live text can't be unsent, so a reply with live delivery can't be resampled")
        return self

    def for_helpers(self) -> "SessionOptions":
        """The options for a helper's request. Those that exist for the sake of training don't apply to it."""
        kept = self.model_dump(include=_ALSO_FOR_HELPERS)
        return SessionOptions.model_validate(kept | {"allow": get_args(Shaping)})


class NewSession(SessionOptions):
    """A session to create. Every field is optional, and one that is left out comes from `--session-defaults`."""

    id: str | None = Field(None, pattern=SESSION_ID)
    group: str | None = Field(None, min_length=1, max_length=1024)
    group_size: int | None = Field(None, strict=True, ge=1, le=limits.GROUP_SIZE)
    task: str | None = Field(None, min_length=1, max_length=1024)
    environment: Name | None = None
    policy: PolicyName = DEFAULT_POLICY
    split: Split = Split.TRAIN
    sampling: Sampling = PLAIN
    metadata: dict[str, JsonValue] = {}
    wait_for_room: bool = False

    @model_validator(mode="after")
    def _sampling_suits_the_options(self) -> Self:
        if self.kept_tokens and self.sampling.top_k < 1:
            raise ValueError("kept_tokens needs a sampling.top_k, which bounds the size of the sets")
        unallowed = sorted(self.sampling.shapings() - set(self.allow))
        if unallowed:
            raise ValueError(
                f'trainers don\'t reproduce the effect of {unallowed[0]}. To have it anyway, add "{unallowed[0]}" '
                "to the session's `allow`"
            )
        return self

    @classmethod
    def over(cls, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Self:
        """Validate the options `given` for one session, on top of the gateway's `defaults`.

        A given field replaces its default whole, except that `sampling` is merged value by value.
        """
        merged = {**defaults, **given}
        if isinstance(defaults.get("sampling"), dict) and isinstance(given.get("sampling"), dict):
            merged["sampling"] = defaults["sampling"] | given["sampling"]
        try:
            return cls.model_validate(merged)
        except ValidationError as error:
            raise InvalidRequest(explain(error.errors())) from None


class Finish(Scoring):
    """How a session ended, and its reward. Every field is optional.

    Without an `outcome`, the gateway judges it. Set `hit_limit` if the policy ran into a limit of yours, such as a time
    limit, and `agent_failed` if the agent ended on an error. Set `interrupted` if you were, which aborts the session
    and gives up its group. With `retry`, a session that ends as aborted leaves its place in the group to the next one.
    `agent_ended_first` says whether the agent had ended before the gateway last went away, should it have done so.
    `out_of_time` says that the limit was reached on the session's own clock, so that no hold can be to blame.
    `timed_out` says that the agent's error was a timeout of its own, of which its SDK knew nothing.
    With `only_scores`, a session that is still open is left so, and the call is refused.
    With `dry_run`, its requests are ended and its verdict is given, but it stays open.
    """

    outcome: Literal["completed", "truncated", "aborted"] | None = None
    reason: str | None = Field(None, max_length=4096)
    hit_limit: bool = False
    agent_failed: bool = False
    interrupted: bool = False
    retry: bool = False
    agent_ended_first: bool | None = None
    out_of_time: bool = False
    timed_out: bool = False
    only_scores: bool = False
    dry_run: bool = False


def explain(problems: Iterable[Mapping[str, Any]]) -> str:
    """Put the errors of a pydantic validation into one message, with a sentence for each that names its field."""
    sentences = []
    for problem in problems:
        place = ".".join(str(part) for part in problem["loc"] if part != "body")
        reason = problem["msg"].removeprefix("Value error, ")
        sentences.append(f"{place}: {reason}." if place else f"{reason}.")
    return " ".join(sentences)
