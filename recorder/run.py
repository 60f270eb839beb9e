"""What belongs to a run and not to any session: its feeds, their logs of complete groups, and its policies.

The coordinator owns this state. Each shard keeps a copy, from which a prune knows what the feeds still need, and from
which a new coordinator goes on if the last one's disk is lost.
"""

from collections.abc import Iterable

from msgspec import Struct, structs

from recorder.terms import DEFAULT_POLICY

OFFERED_DRAWS = 200
"""The most draws of tasks that a producer offers the coordinator in one call."""

Position = dict[str, int]
"""For each log, by its id, the number of the last entry that has been dealt with.

A run writes one log for each policy. One that began under 0.2.0, or under a lost coordinator, has earlier ones too.
"""

LogEntry = tuple[str, int]
"""A log's id, and a number in it."""


class LogPlace(Struct, frozen=True, array_like=True):
    """Where and when a complete group was logged."""

    log: str
    number: int
    at: float


class Log(Struct, frozen=True):
    """How far a log reaches. Its entries are numbered from 1, without gaps."""

    pruned: int = 0
    last: int = 0
    policy: str = DEFAULT_POLICY

    def with_all_of(self, other: "Log") -> "Log":
        """What two accounts of one log amount to. Both marks only grow."""
        return Log(max(self.pruned, other.pruned), max(self.last, other.last), self.policy)


class Feed(Struct, frozen=True):
    """A feed's committed position, and how many groups may be begun and not committed."""

    position: Position = {}
    ahead: int | None = None
    beyond: frozenset[LogEntry] = frozenset()
    """The entries after the position that have been dealt with too, out of the log's order."""
    policy: str = DEFAULT_POLICY

    def has_seen(self, log: str, number: int) -> bool:
        """Whether an entry has been dealt with."""
        return number <= self.position.get(log, 0) or (log, number) in self.beyond

    def after(self, entries: Iterable[LogEntry]) -> "Feed":
        """The feed once it has dealt with more entries. Its position has to name their logs."""
        position, beyond = dict(self.position), {*self.beyond, *entries}
        for log in position:
            while (log, position[log] + 1) in beyond:
                position[log] += 1
                beyond.remove((log, position[log]))
        return structs.replace(self, position=position, beyond=frozenset(beyond))


class Rollback(Struct, frozen=True):
    """A trainer went back `to` a version. The later ones that had sampled by then are discarded."""

    at: float
    to: int


class EngineAddress(Struct, frozen=True, omit_defaults=True):
    """How to reach an engine of the pool. Its key is never stored."""

    url: str
    backend: str | None = None
    labels: dict[str, str] = {}


class PolicyState(Struct, frozen=True, kw_only=True):
    """What a policy's trainer has told the gateway."""

    paused: bool = False
    version: str | None = None
    adapter: str | None = None
    """The LoRA adapter that holds that version's weights, if the engines' own don't."""
    adapters: dict[str, str] = {}
    """The version of each of the latest adapters that were announced, oldest first."""
    check: bool = False
    """The last resume asked for the engines' weights to be checked."""
    resumed_at: float = 0.0
    changed_at: float = 0.0
    """When the weights may last have changed."""
    engines: dict[str, EngineAddress] = {}
    flagged_engines: tuple[str, ...] | None = None
    """Those that the gateway was started with. Started with others, it takes them in place of `engines`."""
    has_own_engines: bool = False
    """A named policy that has been given an engine never goes back to those of the default one."""
    step: int | None = None
    """The last version that was an integer, whether it was announced or loaded."""
    since: float = 0.0
    """When the run began. A rollback discards nothing of an earlier run in the same store."""
    rollbacks: tuple[Rollback, ...] = ()


class RunState(Struct, frozen=True, kw_only=True):
    """The state of one run, as it was at `saved_at`."""

    saved_at: float = 0.0
    logs: dict[str, Log] = {}
    feeds: dict[str, Feed] = {}
    policy: PolicyState = PolicyState()
    """The default one."""
    named: dict[str, PolicyState] = {}
    """The others, as far as anything has been said of them."""

    @property
    def policies(self) -> dict[str, PolicyState]:
        """The default policy and the others, by name."""
        return {DEFAULT_POLICY: self.policy} | self.named

    def policy_named(self, name: str) -> PolicyState:
        """A policy needs no declaration, so any name has a state."""
        if name == DEFAULT_POLICY:
            return self.policy
        return self.named.get(name) or PolicyState(since=self.policy.since)

    def logs_of(self, policy: str) -> dict[str, Log]:
        """The logs that the feeds of one policy read."""
        return {name: log for name, log in self.logs.items() if log.policy == policy}

    def backlog(self, feed: Feed) -> int:
        """How many logged groups a feed hasn't committed."""
        logs = self.logs_of(feed.policy)
        logged = sum(max(0, log.last - max(feed.position.get(name, 0), log.pruned)) for name, log in logs.items())
        kept = [log for log, number in feed.beyond if log in logs and number > logs[log].pruned]
        return logged - len(kept)

    def owed_to(self, policy: str, place: LogPlace | None) -> list[str]:
        """A policy's feeds that haven't committed the group at a place, or one that has yet to be logged."""
        positions = {name: feed.position for name, feed in self.feeds.items() if feed.policy == policy}
        return [name for name, seen in positions.items() if not place or seen.get(place.log, 0) < place.number]

    def with_log(self, name: str, at_least: Log) -> "RunState":
        """The state in which a log reaches at least so far."""
        return structs.replace(self, logs=self.logs | {name: self.logs.get(name, at_least).with_all_of(at_least)})

    def merged(self, other: "RunState") -> "RunState":
        """The newer of two states, with all that only the older can know: where its feeds stand in logs of its own."""
        older, newer = sorted((other, self), key=lambda state: state.saved_at)
        logs = newer.logs | {name: log.with_all_of(newer.logs.get(name, log)) for name, log in older.logs.items()}
        feeds = dict(newer.feeds)
        if older.logs.keys() - newer.logs.keys():
            for name, feed in older.feeds.items():
                known_feed = feeds.get(name, feed)
                beyond = known_feed.beyond | {entry for entry in feed.beyond if entry[0] not in known_feed.position}
                feeds[name] = structs.replace(known_feed, position=feed.position | known_feed.position, beyond=beyond)
        return structs.replace(newer, logs=logs, feeds=feeds)
