"""What a trainer sets for a session."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, JsonValue, ValidationError, field_validator, model_validator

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

    Attributes:
        temperature: 0, or at least 0.01.
        max_tokens: For each reply. By default it is the room that is left in the context.
        stop: Strings that end a reply. The stream keeps the whole token in which one ends. One inside the reasoning
            doesn't count, unless it holds the marker that ends the reasoning.
        stop_token_ids: Ids that end a reply, besides the model's own. Such a token is trained, and its text stays.
    """

    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=-1, ge=-1)
    max_tokens: int | None = Field(default=None, ge=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    stop: tuple[_StopString, ...] = Field(default=(), max_length=16)
    stop_token_ids: tuple[_TokenId, ...] = Field(default=(), max_length=256)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, gt=0, le=2)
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


PLAIN = Sampling()
"""Sampling from the model's own distribution, with every value at its default."""


SUMMARY_PROMPT = (
    "You are about to run out of room. Write a summary that you can carry on from: the task in full, "
    "what you have done and found, and what is left. Call no tool."
)


class Compaction(StrictModel):
    """Has the policy summarise its conversation when the context fills, and go on from the summary in a new stream.

    The summary is trained. The harness sees an ordinary reply, and keeps replaying its whole history. When nothing
    fits, or no compaction is left, it gets the ordinary overflow error.

    Attributes:
        threshold: The room, in tokens, below which it compacts. By default a quarter of the context.
        summary_tokens: The summary's limit, reasoning included. By default half the threshold.
        keep_steps: How many of the last replies are kept, each with what follows it. Fewer if they would not fit.
        max_compactions: In one session.
        prompt: Asks for the summary. The first user message isn't kept, so this has to ask for the task too.
    """

    threshold: int | None = Field(default=None, ge=1)
    summary_tokens: int | None = Field(default=None, ge=16)
    keep_steps: int = Field(default=2, ge=0, le=32)
    max_compactions: int = Field(default=8, ge=1)
    prompt: str = Field(default=SUMMARY_PROMPT, min_length=1)


class LoopGuard(StrictModel):
    """Stops a reply that ends in one short n-gram many times over, with the finish reason `loop`. It is trained.

    The reply is taken from the engine 256 tokens at a time, so keep its prefix cache on. Under a grammar or penalties a
    reply can't be taken in parts, and is only labelled once it reaches its limit.

    Attributes:
        longest_ngram: In tokens.
        repeats: How often the n-gram has to occur in a row.
        min_tokens: How long the repetition has to be, so that a row of dashes isn't a loop.
    """

    longest_ngram: int = Field(default=32, ge=1, le=1024)
    repeats: int = Field(default=16, ge=2)
    min_tokens: int = Field(default=128, ge=2)


class StartFrom(StrictModel):
    """The turn of another session from which a new one goes on. `turn` is its id, or the id of its reply.

    The first request has to replay the conversation through that reply, with the same tools. Helpers and labelled side
    calls may come before it. The source may be open or finished, and needs the same tokenizer, template and
    `template_args`. The branch has its own copy of the context, with mask 0, so the source can be pruned.
    """

    session: str = Field(pattern=SESSION_ID)
    turn: Name


class SessionOptions(StrictModel):
    """How the gateway treats a session's requests, and what it records besides ids and logprobs.

    Attributes:
        max_stream_tokens: The most tokens in a stream. It acts like the context length, but sets off no compaction.
        max_response_tokens: The same, for what follows a stream's first prompt.
        overrides: A harness's own sampling values are overridden and counted, or refused with a 400.
        allow: Shaping whose effect on logprobs trainers don't reproduce. The harness may use what is allowed.
        delivery: A streamed reply is sent once it is committed, since harnesses keep parts of a cut stream. `live`
            streams reasoning and text as they are sampled, so an engine's fault after the first byte isn't retried.
        idle_timeout: Seconds without a request before the session expires, not counting pauses, outages and restarts.
        clock: No time limit is charged for pauses, outages, restarts or waits behind other sessions. With `agent`, nor
            is it for any wait of the main conversation or a compaction, so a reward can't depend on the load.
        template_args: Variables for the chat template, such as `enable_thinking`. One that it doesn't read is refused.
        history: Earlier reasoning stays in the stream. With `template`, a new one begins where the template drops it.
        on_drift: What follows when the template would render a turn otherwise, given the whole history.
        on_edit: With `ignore`, a request that replays all of a stream's replies continues it whatever else has changed,
            and the model goes on seeing what it first saw. It still forks for another purpose or set of tools, and once
            the stream has no room for `max_tokens`, or for an eighth of the context if that is less.
        forced_tools: A forced `tool_choice` is held to one call by a grammar, which needs `allow`. `auto` uses none.
        compaction: Summarise and go on when the context fills. `{}` switches it on.
        loop_guard: Stop a reply that repeats itself. `{}` switches it on.
        on_version_change: `resample` samples a reply again, up to 8 times, if it may have two versions. That is
            strictly on policy, and favours short replies when updates are frequent.
        stale_cache: `keep` goes on from the KV cache of older weights, which saves a prefill at each update.
        max_resumes: How often a reply that the engine aborts is resumed. 0 makes an abort fail the turn.
        adapter: The name of a LoRA adapter that the engine has loaded.
        routed_experts: Record the experts of each position, for routing replay.
        kept_tokens: Record each token's sampling mask: the set that top-k and top-p left. It needs a `top_k`.
        top_p_sets: The same with no `top_k`, from slime's build of SGLang. Other engines leave every set empty.
        top_logprobs: Record so many of the likeliest tokens at each sampled position.
        policy_models: The `model` names that mean the policy. A request for another is a helper's, and isn't trained.
            By default that holds beside the name `policy`, for a request without tools.
        start_from: Branch from a turn of another session.
    """

    max_stream_tokens: int | None = Field(default=None, ge=2)
    max_response_tokens: int | None = Field(default=None, ge=1)
    overrides: Literal["count", "refuse"] = "count"
    allow: tuple[Shaping, ...] = ()
    delivery: Literal["committed", "live"] = "committed"
    idle_timeout: float = Field(default=IDLE_TIMEOUT, gt=0)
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
    max_resumes: int = Field(default=32, ge=0)
    adapter: str | None = Field(default=None, min_length=1)
    routed_experts: bool = False
    kept_tokens: bool = False
    top_p_sets: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=256)
    policy_models: tuple[str, ...] | None = Field(default=None, min_length=1, max_length=64)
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
    """A session to create. Every field is optional, and one that is left out comes from `--session-defaults`.

    Attributes:
        id: By default it is random.
        group: The name shared by the sessions whose rewards are compared.
        group_size: How many members the group will have. It is offered only once all have ended. A session that gives
            another size or split than its group has, or finds it full, gets a 409.
        task: What the groups of one task share, over epochs and checkpoints.
        environment: The source of its task, by which figures can be split.
        policy: The name of the policy that samples it.
        split: An `eval` session is reported and viewed, but enters no feed, and no export that doesn't ask for it.
        sampling: How its replies are sampled.
        metadata: Any JSON object. It is kept and exported.
        wait_for_room: Queue it for room in a KV cache. If it `is_waiting`, start its agent once `/waiting` lacks it.
    """

    id: str | None = Field(default=None, pattern=SESSION_ID)
    group: str | None = Field(default=None, min_length=1, max_length=1024)
    group_size: int | None = Field(default=None, strict=True, ge=1, le=limits.GROUP_SIZE)
    task: str | None = Field(default=None, min_length=1, max_length=1024)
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

    A finish can be repeated, and can add a missing reward, signal or reason. A contradiction is a 409, and so is a
    change to `untrained` or `turn_rewards` once the group has been offered to the feeds.

    Attributes:
        outcome: Without it, the gateway judges.
        reason: Any text. The gateway's own reason for an abort takes its place.
        hit_limit: The policy ran into a limit of yours. The session is truncated, unless a fault aborts it.
        agent_failed: The agent ended on an error. The session is aborted, unless the policy brought that about.
        interrupted: You were interrupted. The session is aborted and its group given up. One that was finished before
            keeps its outcome, and gives up its group only if it still awaits its reward.
        retry: If the session ends as aborted, its place in its group is kept for the next one.
        agent_ended_first: Whether the agent had ended before the gateway last went away, if it has. Send true if the
            session's clock says `is_interrupted: false` as the agent ends. Left out, a crash aborts the session, and so
            does a clean stop after a reply that made a call, or with `agent_failed` or `hit_limit`. With `unknown`
            either aborts it, unless the policy had called tools in each turn and then given its answer.
        agents_turns: The `turns` on the session's clock when the agent ended. Later ones are a judge's, with mask 0.
        out_of_time: With `hit_limit`: it was reached on the session's own clock, so no hold can be to blame.
        timed_out: With `agent_failed`: the error was the agent's own timeout, so a hang-up counts as a slow reply.
        only_scores: A session that is still open is left so, and the call is a 409.
        dry_run: Its requests are ended and its verdict is given, but it stays open.
    """

    outcome: Literal["completed", "truncated", "aborted"] | None = None
    reason: str | None = Field(default=None, max_length=4096)
    hit_limit: bool = False
    agent_failed: bool = False
    interrupted: bool = False
    retry: bool = False
    agent_ended_first: bool | Literal["unknown"] | None = None
    agents_turns: int | None = Field(default=None, ge=0)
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
