"""What the routes of feeds and groups take and give. `docs/asynchronous.md` describes each field."""

from enum import StrEnum, auto

from pydantic import BaseModel, Field

from gateway import limits
from gateway.options import IDLE_TIMEOUT, SESSION_ID, StrictModel
from recorder.terms import Split

FEED_NAME = SESSION_ID


class Skip(StrEnum):
    """Why a take passed over a group."""

    ABORTED = auto()
    INCOMPLETE = auto()
    UNKNOWN_VERSION = auto()
    FUTURE_VERSION = auto()
    STALE = auto()
    NO_SPREAD = auto()


class Take(StrictModel):
    """Asks for the next `count` groups, and waits up to `wait` seconds for that many."""

    count: int = Field(strict=True, ge=1, le=limits.TAKEN_GROUPS)
    after: str | None = None
    wait: float = Field(0, ge=0)
    max_lag: int | None = Field(None, ge=0)
    current_version: int | None = None
    needs_spread: bool = False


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


class Taken(BaseModel):
    """The groups of a take, how many it skipped on the way, and the position after them all."""

    groups: list[TakenGroup]
    skipped: dict[Skip, int]
    position: str


class Commit(StrictModel):
    """Moves a feed to a `position` that a take gave."""

    position: str


class FeedSettings(StrictModel):
    """With `ahead`, producers wait while that many groups are begun and not committed. Null lifts the limit."""

    ahead: int | None = Field(None, strict=True, ge=1, le=1 << 31)


class FeedState(BaseModel):
    """A feed's committed position. `backlog` groups are logged after it, and `begun` counts those to come as well."""

    name: str
    position: str
    backlog: int
    begun: int
    ahead: int | None


class GroupName(StrictModel):
    """Names a group, which may be any text and so is no part of a route's path."""

    name: str = Field(min_length=1, max_length=1024)


class NewGroup(GroupName):
    """Declares a group before its first session. With a `feed`, waits up to `wait` seconds for room in that."""

    size: int = Field(strict=True, ge=1, le=limits.GROUP_SIZE)
    split: Split = Split.TRAIN
    idle_timeout: float = Field(IDLE_TIMEOUT, gt=0)
    feed: str | None = Field(None, pattern=FEED_NAME)
    wait: float = Field(0, ge=0)


class Begun(BaseModel):
    """Whether the group was begun. If not, its feed had no room in time, and the call can be made again."""

    begun: bool
