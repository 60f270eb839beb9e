"""What the control routes take and give."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from gateway import limits
from gateway.options import IDLE_TIMEOUT, SESSION_ID, PolicyName
from recorder.groups import Exclusion
from recorder.run import OFFERED_DRAWS
from recorder.scoring import StrictModel
from recorder.terms import DEFAULT_POLICY, GroupState, Outcome, Split

_Environment = Annotated[str, Field(min_length=1, max_length=256)]
_Draw = tuple[Annotated[str, Field(min_length=1, max_length=1024)], Annotated[int, Field(gt=-(1 << 63), lt=1 << 63)]]
"""A task's name, and an epoch."""
_step_as_label = BeforeValidator(lambda version: str(version) if type(version) is int else version)
_Version = Annotated[str, Field(min_length=1, max_length=256), _step_as_label]


class Take(StrictModel):
    """Asks for the next `count` groups, and waits up to `wait` seconds for that many. It moves no position.

    Attributes:
        after: The position to go on from, by default the committed one. It is opaque: one that is malformed or from
            another store is a 400, and one whose following groups were pruned is a 410.
        max_lag: How many versions a group's oldest token may be behind. Without it, groups come as they end.
        current_version: By default the one last announced, or else an engine's newest. If none is an integer, a take
            with `max_lag` is a 400.
        needs_spread: Skip the groups whose rewards are all equal.
        without_spread: The names of more groups to skip as such, for a trainer that computes rewards of its own.
        on_stale: `wait` keeps a place for a running group that would go stale, and paces the producers. Outside a
            `recorder.group` block, a missing member or reward is awaited for five minutes.
    """

    count: int = Field(strict=True, ge=1, le=limits.TAKEN_GROUPS)
    after: str | None = None
    wait: float = Field(0, ge=0)
    max_lag: int | None = Field(None, ge=0)
    current_version: int | None = None
    needs_spread: bool = False
    without_spread: frozenset[str] = frozenset()
    on_stale: Literal["wait", "skip"] = "wait"


class TakenMember(BaseModel):
    """A session that counts in its group."""

    session_id: str
    reward: float
    advantage: float


class TakenGroup(BaseModel):
    """A complete group. `aborted` has the ids of the members that don't count."""

    name: str
    members: list[TakenMember]
    aborted: list[str]


class SkippedGroup(BaseModel):
    """A group that a take passed over. One that has lost its sessions has no name."""

    name: str | None
    task: str | None
    cause: Exclusion
    mean_reward: float | None


class Taken(BaseModel):
    """The groups of a take, those that it skipped on the way, and the position after them all."""

    groups: list[TakenGroup]
    skipped: dict[Exclusion, int]
    skipped_groups: list[SkippedGroup]
    position: str


class Commit(StrictModel):
    """Moves a feed to a `position` that a take gave."""

    position: str


class FeedSettings(StrictModel):
    """With `ahead`, producers wait while that many groups are begun and not committed. Null lifts the limit.

    Evaluation groups and incomplete ones don't count, nor do those that a take has skipped or stopped waiting for.
    """

    ahead: int | None = Field(None, strict=True, ge=1, le=1 << 31)
    policy: PolicyName = DEFAULT_POLICY


class FeedState(BaseModel):
    """A feed's committed position. `backlog` groups are logged after it, and `begun` counts those to come as well."""

    name: str
    position: str
    backlog: int
    begun: int
    ahead: int | None
    policy: str


class GroupName(StrictModel):
    """Names a group, which may be any text and so is no part of a route's path."""

    name: str = Field(min_length=1, max_length=1024)


class NewGroup(GroupName):
    """Declares a group before its first session. With a `feed`, waits up to `wait` seconds for room in that.

    With `draws` of an `environment`, the group plays the first of them that is free, and isn't begun if none is.
    `other_feeds` are those in which its episodes begin groups of other policies next. Once a take has been starved for
    a minute because another of these feeds is full, that one's limits no longer hold it up.
    """

    size: int = Field(strict=True, ge=1, le=limits.GROUP_SIZE)
    policy: PolicyName = DEFAULT_POLICY
    split: Split = Split.TRAIN
    idle_timeout: float = Field(IDLE_TIMEOUT, gt=0)
    feed: str | None = Field(None, pattern=SESSION_ID)
    other_feeds: list[Annotated[str, Field(pattern=SESSION_ID)]] = Field([], max_length=64)
    wait: float = Field(0, ge=0)
    environment: _Environment | None = None
    draws: list[_Draw] = Field([], max_length=OFFERED_DRAWS)

    @model_validator(mode="after")
    def _draws_have_their_source(self) -> Self:
        if self.draws and not (self.feed and self.environment):
            raise ValueError("draws need a feed and an environment")
        return self


class Begun(BaseModel):
    """Whether the group was begun, and for which draw. If its feed had no room in time, the call can be made again."""

    begun: bool
    had_room: bool = True
    draw: _Draw | None = None
    version: int | None = None
    """The one that is being served, if there were draws. No draw of an evaluation of another is dealt."""


class Survey(StrictModel):
    """Asks which of an environment's `draws` are free, and which draws of the feed's were lost `after_loss`."""

    environment: _Environment | None = None
    draws: list[_Draw] = Field([], max_length=OFFERED_DRAWS)
    with_history: bool = False
    after_loss: int | None = Field(None, ge=0, lt=1 << 63)


class FreeDraw(BaseModel):
    """A draw that no group holds. `history` has the rewards of its task's latest groups, oldest first."""

    task: str
    epoch: int
    losses: list[Exclusion]
    """Why each of its earlier groups was lost."""
    history: list[list[float]]


class Loss(BaseModel):
    """A draw whose group its feed will never give."""

    environment: str | None
    task: str | None
    epoch: int
    lost_to: Exclusion


class Surveyed(BaseModel):
    """Pass `last_loss` as the next `after_loss`. Given no draws, it names the environments that have groups open."""

    free: list[FreeDraw]
    losses: list[Loss]
    last_loss: int
    being_played: list[str]


class Schedule(StrictModel):
    """Has updates wait for an evaluation of each version that `every` divides. Null ends that.

    It says which version the producer has `finished`, and waits up to `wait` seconds for the next.
    """

    environment: _Environment
    every: int | None = Field(strict=True, ge=1, le=1 << 31)
    policy: PolicyName = DEFAULT_POLICY
    other_policies: list[PolicyName] = []
    """Those that play in its episodes too. Their updates wait as well."""
    adapter: str | None = None
    finished: int | None = None
    wait: float = Field(0, ge=0)


class Due(BaseModel):
    """The version to evaluate now, if there is one, and what keeps its weights in place meanwhile."""

    version: int | None = None
    pinned_by: Literal["holding the update", "an adapter", "engines of its own"] | None = None


class Created(BaseModel):
    """A new session. Give the agent its `base_url` and `api_key`."""

    id: str
    base_url: str
    api_key: str
    context_length: int | None = None
    """For a harness that has to be told: the model's, or a lower `max_stream_tokens`. None if neither is known."""
    is_waiting: bool = False
    """It was created with `wait_for_room`, and there is none yet. Start its agent once `/waiting` no longer has it."""


class Waiting(BaseModel):
    """The ids of the sessions whose agents are not to be started yet."""

    sessions: list[str]


class Tasks(StrictModel):
    """The names of some tasks."""

    tasks: list[str]


class TaskLengths(BaseModel):
    """For each of them that the store has finished sessions of: roughly how many seconds an episode takes."""

    seconds: dict[str, float]


class Finished(BaseModel):
    """A session's verdict."""

    id: str
    outcome: Outcome
    reason: str | None
    reward: float | None


class Clock(BaseModel):
    """The time since a session's creation that its time limit isn't charged for, and whether that is growing now."""

    uncharged_seconds: float
    is_stopped: bool
    is_interrupted: bool
    """The gateway has gone away since the session's last request, or is stopping."""
    last_fault: str | None
    turns: int
    """How many the session has so far."""


class Listed(Finished):
    """A session without its turns."""

    group: str | None
    created_at: float
    metadata: dict[str, Any]
    counters: dict[str, int]
    task: str | None
    environment: str | None
    policy: str
    split: Split
    group_size: int | None
    group_state: GroupState | None
    rewards: dict[str, float]


class SessionPage(BaseModel):
    """Sessions in the order of their ids. Pass `next` as `after` to get the following page."""

    sessions: list[Listed]
    next: str | None


class Paging(BaseModel):
    """Which sessions to list."""

    group: str | None = None
    outcome: Outcome | None = None
    task: str | None = None
    split: Split | None = None
    after: str | None = None
    limit: int = Field(100, ge=1, le=1000)


class Pause(StrictModel):
    """Holds new engine calls. With `wait`, the answer comes once the running ones end, or after `timeout` seconds."""

    policy: PolicyName = DEFAULT_POLICY
    wait: bool = False
    timeout: float | None = Field(None, ge=0)


class Resume(StrictModel):
    """Lets held calls go on under a new `version`. With `check`, each engine's weights are tried first.

    Each is asked one fixed question, greedily. It has to report the announced version, unless no engine has ever had a
    label, and give finite logprobs, and not nothing, a loop or noise (a mean logprob below -5). One that fails gets no
    traffic, even if it is the last, and is tried again every 2 seconds. Until a resume without `check`, engines that
    join or come back have to pass too.
    """

    version: _Version | None = None
    adapter: str | None = Field(None, min_length=1, max_length=1024)
    check: bool = False
    policy: PolicyName = DEFAULT_POLICY


class Weights(StrictModel):
    """A folder of weights for the embedded engine, and their label."""

    path: str
    version: _Version


class NewEngine(StrictModel):
    """An engine that joins a policy's pool. Its `api_key` isn't stored: after a restart, `--engine-key` is used."""

    url: str
    backend: str | None = None
    api_key: str | None = None
    labels: dict[str, str] = {}
    policy: PolicyName = DEFAULT_POLICY


class EngineState(BaseModel):
    """An engine's health and load, and the `version` that it last said its weights were."""

    url: str
    problem: str | None
    barred: bool
    sessions: int
    running: int
    provenance: dict[str, Any]
    policy: str
    version: str | None = None


class PolicyAnswer(BaseModel):
    """A policy's pause, its announced version and the engines that sample it. `failed` failed the checks."""

    policy: str
    paused: bool
    paused_seconds: float
    running: int
    version: str | None
    failed: dict[str, str | None]
    engines: list[EngineState]
