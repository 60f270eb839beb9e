"""What feeds ask of one shard's log. Each call takes one model and gives one, so that a front can make it over HTTP."""

from typing import Protocol

from pydantic import BaseModel

from gateway.feeds.calls import GroupName, NewGroup, Skip, TakenGroup


class FeedName(BaseModel):
    """Names a feed."""

    feed: str


class LogState(FeedName):
    """One log as one feed sees it. `recorder.store.group_log.FeedMarks` describes the fields."""

    log_id: str
    pruned: int
    last: int
    committed: int | None
    ahead: int | None
    unlogged: int
    passed_over: int

    @property
    def start(self) -> int:
        """The number after which the feed goes on."""
        return self.pruned if self.committed is None else self.committed

    @property
    def backlog(self) -> int:
        """How many entries the feed hasn't committed."""
        return self.last - max(self.start, self.pruned)


class FeedRow(FeedName):
    """What a shard keeps of a feed."""

    committed: int | None
    ahead: int | None


class Wanted(BaseModel):
    """Which groups a take wants. `versions` has the oldest and the newest that may have sampled them."""

    versions: tuple[int, int] | None
    needs_spread: bool


class LogQuery(FeedName):
    """Asks for the entries after a number, until `count` of them are `wanted`."""

    after: int
    count: int
    wanted: Wanted


class Offer(BaseModel):
    """One entry of a log: a group that fits, or the reason to skip it."""

    number: int
    logged_at: float
    found: TakenGroup | Skip


class LogPage(BaseModel):
    """Entries in order, and the state of the log from which they were read."""

    state: LogState
    offers: list[Offer]


class Skips(FeedName):
    """The entries that a take passed over, by number. If it `frees_room`, they hold no producer back any longer."""

    reasons: dict[int, Skip]
    frees_room: bool


class OwnedGroup(BaseModel):
    """A group to declare, and the client whose heartbeats keep it going."""

    group: NewGroup
    owner: str | None


class GroupLog(Protocol):
    """One shard's sized groups, its log of those that are complete, and its feeds' places in that."""

    async def state(self, asked: FeedName) -> LogState:
        """Read where a feed stands."""

    async def read(self, asked: LogQuery) -> LogPage:
        """Read the next entries."""

    async def wait(self, known: LogState) -> None:
        """Return once the state is no longer the `known` one, and in any case within a second."""

    async def save_feed(self, row: FeedRow) -> None:
        """Write a feed's place and limit."""

    async def delete_feed(self, asked: FeedName) -> None:
        """Forget a feed."""

    async def note_skips(self, skips: Skips) -> None:
        """Add to the metrics, and free the room if asked. An entry counts once, however many takes pass over it."""

    async def has_group(self, asked: GroupName) -> bool:
        """Tell whether a group of this name has been declared here."""

    async def begin_group(self, asked: OwnedGroup) -> None:
        """Declare a group, unless it has been."""

    async def close_group(self, asked: GroupName) -> None:
        """Give a group up if it still has a free place."""
