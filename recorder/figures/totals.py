"""The one place where sessions are added up. The report, the viewer and the metrics all begin from these totals.

Totals can be merged, and are kept apart by split, policy, environment and version, so any part of a run is a sum of
some cells. A new figure is a sum in `Totals` and a line in `recorder.figures.summary`.
"""

import bisect
import json
import math
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct

from recorder.errors import TokentapeError
from recorder.groups import exclusions_of, first_version, lacks_spread
from recorder.session import SessionRecord, Tally, VersionRange, last_finish, spent_by
from recorder.sources import Source
from recorder.store import outbox
from recorder.store.reader import Snapshot, Store
from recorder.terms import Event, GroupState, Outcome, Reason, Split
from recorder.turn import version_number

K = TypeVar("K", bound=Hashable)

DIMENSIONS = ("environment", "policy", "version")
"""What cells are always kept apart by. Totals by task, or by a key of the metadata, have to be asked for."""

ANYTHING = "…"
"""In the cause of an abort, and in a search for its reason, this stands for any text."""

_TALLIED = ("turns", "streams", "trained_tokens", "longest_stream", "cached_tokens", "uncached_tokens", "reread_tokens")
_FLAWS = (Event.REPETITION, Event.MALFORMED_CALL, Event.TEMPLATE_DRIFT)
_REFUSALS = (Event.REQUEST_REFUSED, Reason.SESSION_LIMIT)

_CAUSE_CHARACTERS = 120
_WORD = re.compile(r"\btmp\w{8}\b|[^\W_]+")
_RANDOM_NAME = re.compile(r"tmp\w{8}|[a-f]{8,}")  # One of Python's temporary files, or hex that has no digit.

_BLOCK = 1000


class Cell(NamedTuple):
    """What the sessions of one `Totals` have in common."""

    split: Split
    policy: str
    environment: str | None
    version: str | None
    """The one under which their groups began to sample."""
    sampled_by: tuple[str, ...] = ()
    """For evaluation: every version that had a part in their groups, oldest first."""
    is_rolled_back: bool = False
    """Those weights have been discarded, so their version may since have named others."""
    unsampled_at: float | None = None
    """For a group that has sampled nothing, and so has no version of its own: when it began."""
    label: str | None = None
    """Their task, or their value of a key of the metadata, if the totals are by that."""


class Attempts(Struct):
    """The rewards of those of a task's sessions that count, and the numbers of the others."""

    rewards: list[float] = []
    aborted: int = 0
    left_out: int = 0


class Totals(Struct):
    """Sums over some sessions. `totals[name]` is a sum, and 0 if nothing was added to it."""

    sums: dict[str, int | float] = {}
    """A sum for each of several things is named `kind:thing`."""
    peaks: dict[str, int | float] = {}
    """The largest of some values. The smallest is kept as the largest of their negatives, under `-name`."""
    tasks: dict[tuple[str | None, str], Attempts] = {}
    """By environment and task, since each environment has its own names for its tasks."""
    plays: list[tuple[str, float]] = []
    """The task and the mean reward of each group that has both."""
    wordings: dict[str, str] = {}
    """For each cause of aborts: the reason as it was given, or the cause itself if the reasons differ."""

    def __getitem__(self, name: str) -> float:
        return self.sums.get(name, 0)

    @classmethod
    def of(cls, parts: "Iterable[Totals]") -> "Totals":
        """The sum of several."""
        whole = cls()
        for part in parts:
            whole.merge(part)
        return whole

    @property
    def began(self) -> float:
        """When the first of the sessions was created."""
        return -self.peaks["-created_at"]

    def each(self, kind: str) -> dict[str, float]:
        """The sums of one kind, by their thing, in the order of the things."""
        prefix = f"{kind}:"
        return {name[len(prefix) :]: self.sums[name] for name in sorted(self.sums) if name.startswith(prefix)}

    def mean_rewards(self) -> dict[str, float]:
        """The figures `reward_mean` and `reward_<name>_mean`, over the sessions that count and have such a reward."""
        named = {f"reward_{name}_mean": self[f"reward:{name}"] / n for name, n in self.each("rewarded").items()}
        return {"reward_mean": self["reward.x"] / self["reward.n"], **named} if self["reward.n"] else {}

    def add(self, name: str, amount: float = 1) -> None:
        """Add to one sum."""
        if amount:
            self.sums[sys.intern(str(name))] = self.sums.get(name, 0) + amount  # Thousands of cells share the names.

    def note(self, name: str, value: float) -> None:
        """Keep `value` if it is the largest so far."""
        self.peaks[name] = max(value, self.peaks.get(name, value))

    def merge(self, other: "Totals") -> None:
        """Add other totals to these."""
        sums, peaks = self.sums, self.peaks
        for name, amount in other.sums.items():
            sums[name] = sums.get(name, 0) + amount
        for name, value in other.peaks.items():
            if value > peaks.get(name, -math.inf):
                peaks[name] = value
        for task, theirs in other.tasks.items():
            ours = self.tasks.setdefault(task, Attempts())
            ours.rewards += theirs.rewards
            ours.aborted += theirs.aborted
            ours.left_out += theirs.left_out
        self.plays += other.plays
        for cause, wording in other.wordings.items():
            self._word(cause, wording)

    def add_group(self, sessions: Sequence[SessionRecord], counting: Sequence[SessionRecord]) -> None:
        """Add a group's sessions, of which some are `counting`: they have rewards, and their group is whole."""
        for session in sessions:
            self.add(session.outcome)
            if session.outcome is Outcome.ABORTED:
                self._add_abort(session.reason or "")
        self.note("-created_at", -min(session.created_at for session in sessions))
        self.note("finished_at", max(session.finished_at or session.created_at for session in sessions))
        states = {session.group_state for session in sessions}
        # A member that is still open hasn't yet been told that its group was given up.
        self.add("groups_incomplete", GroupState.INCOMPLETE in states)
        if GroupState.INCOMPLETE not in states:
            self.add("groups_filling", GroupState.FILLING in states)
            self.add("groups_to_log", any(session.group_state and not session.logged for session in sessions))
        if logged := next(filter(None, (session.logged for session in sessions)), None):
            self.note(f"logged:{logged.log}", logged.number)

        finished = [session for session in sessions if session.outcome is not Outcome.OPEN]
        played = [session for session in finished if session.outcome is not Outcome.ABORTED]
        affected = {
            "aborted": len(finished) - len(played),
            "refused": sum(any(map(each.counters.get, _REFUSALS)) for each in finished if each.counters),
            "unrewarded": sum(session.reward is None for session in played),
        }
        self.add("refused", affected["refused"])
        self.add("unrewarded", affected["unrewarded"])
        if first_version(finished) is not None:  # What failed before anything was sampled isn't the policy's doing.
            for name, count in affected.items():
                self._add_moments(name, count, len(finished))
        self._add_rewards(counting)
        self._add_played(played)
        self._add_times(played, last_finish(sessions))

    def add_attempt(self, session: SessionRecord, counts: bool) -> None:
        """Add a session to its task. Without a `task`, its group stands for that."""
        task = session.environment, session.task or session.group or session.id
        attempts = self.tasks.setdefault(task, Attempts())
        self.add("without_task", not session.task)
        self.add("scheduled", session.draw is not None)
        if counts:
            attempts.rewards.append(session.reward or 0.0)
        elif session.outcome is Outcome.ABORTED:
            attempts.aborted += 1
        else:
            attempts.left_out += 1

    def _add_moments(self, name: str, amount: float, sessions: int) -> None:
        """These give the standard error of a mean, although a group's members go together."""
        self.add(f"{name}.groups")
        self.add(f"{name}.n", sessions)
        self.add(f"{name}.nn", sessions * sessions)
        if amount:
            self.add(f"{name}.x", amount)
            self.add(f"{name}.xx", amount * amount)
            self.add(f"{name}.xn", amount * sessions)

    def _add_rewards(self, counting: Sequence[SessionRecord]) -> None:
        if not counting:
            return
        rewards = [session.reward or 0.0 for session in counting]
        self._add_moments("reward", sum(rewards), len(rewards))
        self.add("groups_without_spread", lacks_spread(rewards))
        if task := counting[0].task:
            self.plays.append((task, sum(rewards) / len(rewards)))
        for session in counting:
            for name, reward in session.rewards.items():
                self.add(f"reward:{name}", reward)
                self.add(f"rewarded:{name}")

    def _add_played(self, played: Sequence[SessionRecord]) -> None:
        """Add sessions that are completed or truncated, with or without a reward."""
        tallies = [session.tally or Tally() for session in played]
        for name in _TALLIED:
            self.add(name, sum(map(attrgetter(name), tallies)))
        self.add("stream_tokens", sum(tally.forks.stream_tokens for tally in tallies))
        self.add("repeated_tokens", sum(tally.forks.repeated_tokens for tally in tallies))
        self.note("hold", max((tally.longest_hold for tally in tallies), default=0))
        for session, tally in zip(played, tallies, strict=True):
            for change, count in tally.forks.changes.items():
                self.add(f"change:{change}", count)
            for reason, count in tally.finish_reasons.items():
                self.add(f"ending:{reason}", count)
            for name, count in session.counters.items():
                if name in _FLAWS:  # A counter also counts turns that weren't delivered, which the tally doesn't.
                    self.add(name, min(tally.turns, count))
                elif name == Event.WAITED_FOR_CACHE:
                    self.add(name)
                elif name.startswith("fork_"):
                    self.add(f"fork:{name.removeprefix('fork_')}", count)
        self._add_lags([tally.versions for tally in tallies])

    def _add_times(self, played: Sequence[SessionRecord], group_finished_at: float) -> None:
        spent: defaultdict[str, float] = defaultdict(float)
        sessions = turns = 0
        for session in played:
            if session.tally and session.tally.turns_span:
                sessions, turns = sessions + 1, turns + session.tally.turns
                for name, seconds in spent_by(session, group_finished_at).items():
                    spent[name] += seconds
        if sessions:
            for name, seconds in spent.items():
                self.add(f"spent:{name}", seconds)
            self.add("spent", sum(spent.values()))
            self._add_moments("tool", spent["tool"], turns)  # By the turn, since a policy may learn to take more.
            self._add_moments("scorer", spent["scorer"], sessions)

    def _add_lags(self, versions: Sequence[tuple[str | None, ...]]) -> None:
        """How far behind the newest in its group each session began. One without an integer version is passed over."""
        numbers = {each: [n for n in map(version_number, each) if n is not None] for each in set(versions)}
        oldest = [min(numbers[each]) for each in versions if numbers[each]]
        if oldest:
            newest = max(max(each) for each in numbers.values() if each)
            self.add("versioned", len(oldest))
            self.add("oldest", sum(oldest))
            self.add("lag", newest * len(oldest) - sum(oldest))
            self.note("-oldest", -min(oldest))
            self.note("lag", newest - min(oldest))

    def _add_abort(self, reason: str) -> None:
        """Reasons are one cause if they differ only in numbers and ids. Each cause works as a search for them."""
        line = _telling_line(reason)
        cause = _WORD.sub(_blank_if_an_id, line)[:_CAUSE_CHARACTERS]
        self.add(f"cause:{cause}")
        self._word(cause, line[:_CAUSE_CHARACTERS])

    def _word(self, cause: str, wording: str) -> None:
        if self.wordings.setdefault(cause, wording) != wording:
            self.wordings[cause] = cause


def _telling_line(reason: str) -> str:
    """A reason's first line or, if that begins a traceback, the line with the exception."""
    first, *others = reason.strip().split("\n")
    if not first.rstrip().endswith("(most recent call last):"):
        return first
    return next((line for line in others if line[:1].strip()), first)


def _blank_if_an_id(word: re.Match[str]) -> str:
    return word[0] if word[0].isalpha() and not _RANDOM_NAME.fullmatch(word[0]) else ANYTHING


@lru_cache(1 << 14)
def version_order(version: str | None) -> float:
    """A key that puts numbered versions in order, and any others after them. No version at all comes first."""
    if version is None:
        return -math.inf
    number = version_number(version)
    return math.inf if number is None else number


def _sampled_by(tallies: Sequence[Tally]) -> tuple[str, ...]:
    versions = [version for tally in tallies for version in tally.versions if version is not None]
    if known := VersionRange.spanning(tally.version_range for tally in tallies):
        versions = [str(known.oldest), str(known.newest)]  # This also knows of a token that lies between two.
    return tuple(sorted(dict.fromkeys(versions), key=version_order))


def _labeller(by: str | None) -> Callable[[SessionRecord], str | None] | None:
    if by is None or by in DIMENSIONS:
        return None
    if by == "task":
        return attrgetter("task")
    source, _, key = by.partition(".")
    if source != "metadata" or not key:
        raise TokentapeError(f"Figures go by {', '.join(DIMENSIONS)}, task or metadata.KEY, and not by {by!r}.")

    def label(session: SessionRecord) -> str | None:
        value: Any = session.metadata
        for step in [key] if key in value else key.split("."):
            value = value.get(step) if isinstance(value, dict) else None
        if value is None or session.outcome is Outcome.OPEN:  # Its policy may be the reader, and this the answer.
            return None
        return value if isinstance(value, str) else json.dumps(value, sort_keys=True)

    return label


class Curves(dict[Cell, Totals]):
    """The totals of a run, cell by cell."""

    @classmethod
    def of(cls, groups: Iterable[Sequence[SessionRecord]], by: str | None = None, tasks: bool = False) -> "Curves":
        """Add up groups. The arguments are those of `add_group`."""
        curves = cls()
        for group in groups:
            curves.add_group(group, by, tasks)
        return curves

    def __missing__(self, cell: Cell) -> Totals:
        return self.setdefault(cell, Totals())

    def add_group(self, group: Sequence[SessionRecord], by: str | None = None, tasks: bool = False) -> None:
        """Add all of a group's sessions. As in an export, those of one split are no members for the other.

        Args:
            group: The sessions.
            by: `task` or `metadata.KEY`, to keep cells apart by that too.
            tasks: Whether to keep each task's rewards in training. Those in evaluation always are.
        """
        label_of = _labeller(by)
        for split in {session.split for session in group}:
            members = [session for session in group if session.split is split]
            tallies = [session.tally for session in members if session.tally and session.tally.versions]
            version = first_version(members)
            sampled_by = _sampled_by(tallies) if split is Split.EVAL else ()
            is_rolled_back = any(session.rolled_back for session in members)
            if draw := split is Split.EVAL and members[0].draw:  # If other weights had a part, it was given up.
                version, sampled_by = str(draw.epoch), (str(draw.epoch),)
            is_played_again = draw and members[0].group_state is GroupState.INCOMPLETE
            unsampled_at = None if tallies or draw else min(session.created_at for session in members)
            parts = defaultdict(list)
            for session, exclusion in zip(members, exclusions_of(members), strict=True):
                parts[session.policy, session.environment, label_of and label_of(session)].append((session, exclusion))
            for (policy, environment, label), part in parts.items():
                cell = Cell(split, policy, environment, version, sampled_by, is_rolled_back, unsampled_at, label)
                totals = self[cell]
                totals.add_group([each for each, _ in part], [each for each, exclusion in part if not exclusion])
                if (tasks or split is Split.EVAL) and not is_played_again:
                    for session, exclusion in part:
                        totals.add_attempt(session, counts=not exclusion)

    def merge(self, cells: Iterable[tuple[Cell, Totals]]) -> None:
        """Add other cells to these. No totals are changed, so curves can share them."""
        for cell, totals in cells:
            self[cell] = Totals.of([self[cell], totals]) if cell in self else totals

    def where(self, **values: object) -> "Curves":
        """The cells with these values, as in `where(split="eval")`. They share their totals with these."""
        cells = list(self)
        for name, value in values.items():
            cells = [cell for cell in cells if getattr(cell, name) == value]
        return Curves({cell: self[cell] for cell in cells})

    def of_version(self, version: str) -> "Curves":
        """The cells of the groups that began to sample under a version, which leaves out those only `placed` there."""
        return self.where(version=version, unsampled_at=None)

    def grouped_by(self, key: Callable[[Cell], K]) -> "dict[K, Curves]":
        """The cells that have each value of a key."""
        found: dict[K, Curves] = defaultdict(Curves)
        for cell, totals in self.items():
            found[key(cell)][cell] = totals
        return dict(found)

    def parts(self, by: str) -> "dict[str | None, Curves]":
        """The cells by one of `DIMENSIONS`, or else by their label, in order."""
        parts: dict[str | None, Curves] = self.grouped_by(attrgetter(by if by in DIMENSIONS else "label"))
        if by == "version" and math.inf in map(version_order, parts):
            order = sorted(parts, key=lambda version: min(totals.began for totals in parts[version].values()))
        else:
            order = sorted(parts, key=lambda name: name or "")
        return {name: parts[name] for name in sorted(order, key=version_order)}

    def total(self) -> Totals:
        """The sum of all cells."""
        return Totals.of(self.values())

    def pooled(self, versions: Mapping[str | None, str | None]) -> "Curves":
        """Fewer cells with the same sums, each under the version that `versions` has in place of its own, or none."""
        pooled = Curves()
        for cell, totals in self.items():
            pooled[Cell(cell.split, cell.policy, cell.environment, versions.get(cell.version))].merge(totals)
        return pooled

    def placed(self) -> "Curves":
        """The same, with each group that has sampled nothing under the version that was the newest when it began."""
        beginnings: dict[str, dict[str | None, float]] = defaultdict(dict)
        placed = self.where(unsampled_at=None)
        if len(placed) == len(self):
            return placed
        for cell, totals in sorted(placed.where(is_rolled_back=False).items(), key=lambda item: item[1].began):
            beginnings[cell.policy].setdefault(cell.version, totals.began)
        lists = {policy: (list(began), list(began.values())) for policy, began in beginnings.items()}
        for cell, totals in self.items():
            if cell.unsampled_at is not None:
                versions, times = lists.get(cell.policy, ([None], []))
                version = versions[max(0, bisect.bisect(times, cell.unsampled_at) - 1)]
                placed[cell._replace(version=version, unsampled_at=0.0)].merge(totals)
        return placed


class RunningCurves:
    """The curves of a store or an archive that any thread asks for again and again, at the cost of what has changed.

    A shard's sessions are taken in blocks, and a group belongs to the block of its first. The outboxes tell which
    blocks have to be added up again. `by` and `tasks` are those of `Curves.add_group`.
    """

    def __init__(self, source: Source, by: str | None = None, tasks: bool = False) -> None:
        self._source = source
        self._by = by
        self._tasks = tasks
        self._needs_metadata = by != "task" and _labeller(by) is not None
        self._lock = threading.Lock()
        self._basis: object = None
        self._seen: list[int] = []
        self._blocks: dict[tuple[int, int], Curves] = {}
        self._pruned = Curves()
        self._last_pruned: list[int] = []

    def now(self) -> Curves:
        """The curves as they stand, with every group `placed`."""
        with self._lock, self._source.open() as store:
            rollbacks = [each.rollbacks for run in store.runs().values() for each in run.policies.values()]
            basis = [shard.id for shard in store.shards], list(filter(None, rollbacks))
            newest = list(map(outbox.last_change, store.shards))
            if basis != self._basis or not all(map(outbox.can_follow, store.shards, self._seen)):
                self._basis, self._seen, self._blocks = basis, [0] * len(newest), {}
                self._pruned, self._last_pruned = Curves(), []
            for block in self._changed_blocks(store):
                self._blocks[block] = Curves.of(self._groups_of(store, *block), self._by, self._tasks)
            self._pruned.merge(Curves.of(store.pruned_groups(self._last_pruned), self._by, self._tasks).items())
            self._seen, self._last_pruned = newest, [shard.last_pruned() for shard in store.shards]
            curves = Curves()
            curves.merge(self._pruned.items())
            for block in sorted(self._blocks):
                curves.merge(self._blocks[block].items())
        return curves.placed()

    def _changed_blocks(self, store: Store) -> set[tuple[int, int]]:
        blocks, names = set(), set()
        for n, shard in enumerate(store.shards):
            for number, name in shard.select('SELECT number, "group" FROM outbox WHERE change > ?', self._seen[n]):
                blocks.add((n, number // _BLOCK))
                names.add(name)
        if any(self._seen):
            for (n, shard), name in product(enumerate(store.shards), names - {None}):
                numbers = shard.select('SELECT number FROM sessions WHERE "group" = ?', name)
                blocks |= {(n, number // _BLOCK) for (number,) in numbers}
        return blocks

    def _groups_of(self, store: Store, n: int, block: int) -> Iterator[list[SessionRecord]]:
        home, bounds = store.shards[n], (block * _BLOCK, (block + 1) * _BLOCK - 1)
        beginning_here = """
            SELECT name FROM (SELECT DISTINCT "group" AS name FROM sessions WHERE number BETWEEN ?1 AND ?2)
            WHERE NOT EXISTS (SELECT * FROM sessions WHERE "group" = name AND number < ?1) AND name NOTNULL
        """
        names = {name for (name,) in home.select(beginning_here, *bounds)}
        for earlier in store.shards[:n]:
            names -= {name for (name,) in earlier.select(f'SELECT "group" FROM sessions {_among(names)}', *names)}

        def members(shard: Snapshot) -> Iterator[SessionRecord]:
            read = shard.sessions if self._needs_metadata else shard.outlines
            if shard is home:
                yield from read('WHERE +"group" IS NULL AND number BETWEEN ? AND ?', *bounds)
            yield from read(f'{_among(names)} ORDER BY "group", group_id, number', *names)

        return ([member.record for member in group] for group in store.groups(members))


_kept = lru_cache(8)(RunningCurves)


def running_curves(source: Source, by: str | None = None, tasks: bool = False) -> RunningCurves:
    """The process's own for a source, so that its pages, metrics and reports share the work."""
    return _kept(source, None if by in DIMENSIONS else by, tasks)


def _among(names: set[str]) -> str:
    return f'WHERE "group" IN ({", ".join("?" * len(names))})'
