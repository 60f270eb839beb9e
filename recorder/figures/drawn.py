"""Whether what a feed's trainer got is a fair sample of what was drawn, by environment and by length.

A group counts as drawn once its fate is known: a take has given or skipped it, or it was given up. So one that is
merely not trained yet counts on neither side.
"""

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from recorder.groups import Exclusion
from recorder.session import SessionRecord
from recorder.store.queries import takes_in
from recorder.store.reader import Store
from recorder.takes import DrawnGroup, TakeRecord, drawn_group
from recorder.terms import Outcome, Reason

NEWEST_GROUPS = 10_000
"""How far back the comparison goes."""

_QUARTERS = ("shortest quarter", "second quarter", "third quarter", "longest quarter")
_HARMLESS = (None, Exclusion.NO_SPREAD, Exclusion.ROLLED_BACK, Exclusion.INCOMPLETE)
"""A group without spread has no gradient to lose, and the tasks of a rollback or a killed producer are drawn again."""
_STANDARD_ERRORS = 3
_GIVEN_UP = """
    WHERE group_state = 'incomplete' AND created_at BETWEEN ? AND ? AND +split = 'train' AND +policy = ?
    ORDER BY "group", group_id, number
"""


@dataclass(frozen=True, slots=True)
class Drawn:
    """The groups of one feed whose fate is known, each once. The last take to deal with a group decides.

    Attributes:
        feed: The feed's name.
        trained: How many it gave.
        skipped: The others, the newest first. Those that were given up before any take could see them are among them.
        parts: By `environment`, `duration` and `tokens`, the figures of each environment or quarter.
    """

    feed: str
    trained: int
    skipped: list[DrawnGroup]
    parts: dict[str, dict[str, dict[str, float]]]


def drawn_in(store: Store, environment: str | None = None, policy: str | None = None) -> list[Drawn]:
    """Compare what each feed has drawn with what it gave, perhaps only for one environment or policy."""
    by_feed: dict[str, list[TakeRecord]] = defaultdict(list)
    for take in takes_in(store, NEWEST_GROUPS):
        if policy in (None, take.policy):
            by_feed[take.feed].append(take)
    return [_compared(store, takes, environment) for _, takes in sorted(by_feed.items())]


def _compared(store: Store, takes: list[TakeRecord], environment: str | None) -> Drawn:
    taken = list({group.entry: group for take in takes for group in take.groups}.values())
    whole = [group for group in taken if group.name]
    every = taken + _given_up(store, takes[-1].policy, whole)
    if environment is not None:
        every, whole = ([group for group in each if group.environment == environment] for each in (every, whole))
    named = [group for group in every if group.name]
    parts = {
        "environment": _figures(named, [group.environment or "none" for group in named]),
        "duration": _by_quarter(whole, [group.seconds for group in whole]),
        "tokens": _by_quarter(whole, [group.tokens for group in whole]),
    }
    skipped = sorted((group for group in every if group.skipped), key=lambda group: -group.ready_at)
    return Drawn(takes[-1].feed, len(every) - len(skipped), skipped, {by: each for by, each in parts.items() if each})


def _given_up(store: Store, policy: str, taken: Sequence[DrawnGroup]) -> list[DrawnGroup]:
    """Those that began among the `taken` groups. A later one may have been cut off by the end of the run."""
    times = [group.began_at for group in taken] or [0.0]
    names = {group.name for group in taken}
    found = store.groups(lambda shard: shard.outlines(_GIVEN_UP, min(times), max(times), policy))
    groups = [[member.record for member in members] for members in found if members[0].record.group not in names]
    return [replace(drawn_group(members), skipped=_why_given_up(members)) for members in groups]


def _why_given_up(members: Sequence[SessionRecord]) -> Exclusion:
    if any(member.reason == Reason.EXPIRED for member in members):
        return Exclusion.ABORTED
    abandoned = {member.outcome for member in members if member.is_abandoned}
    return Exclusion.NO_REWARD if abandoned and Outcome.ABORTED not in abandoned else Exclusion.INCOMPLETE


def _by_quarter(groups: Sequence[DrawnGroup], lengths: Sequence[float]) -> dict[str, dict[str, float]]:
    """Groups of equal length go into one quarter, by their middle rank."""
    ranked = sorted(lengths)
    doubled_ranks = [bisect.bisect_left(ranked, each) + bisect.bisect_right(ranked, each) for each in lengths]
    figures = _figures(groups, [_QUARTERS[2 * rank // len(ranked)] for rank in doubled_ranks])
    return {name: figures[name] for name in _QUARTERS if name in figures}


def _figures(groups: Sequence[DrawnGroup], parts: Sequence[str]) -> dict[str, dict[str, float]]:
    """The figures of each part, given the one that each group is in. A single part has nothing to be compared with."""
    drawn = Counter(parts)
    trained = Counter(part for part, group in zip(parts, groups, strict=True) if not group.skipped)
    lost = Counter(part for part, group in zip(parts, groups, strict=True) if group.skipped not in _HARMLESS)
    totals = trained.total(), lost.total()
    return {
        part: {
            "groups_drawn": drawn[part],
            "groups_trained": trained[part],
            "drawn_share": drawn[part] / len(groups),
            "trained_share": trained[part] / max(1, totals[0]),
            "shortfall_share": _shortfall(trained[part], lost[part], *totals),
        }
        for part in (sorted(drawn) if len(drawn) > 1 else ())
    }


def _shortfall(trained: int, lost: int, all_trained: int, all_lost: int) -> float:
    """How much of its due a part lacks among the trained groups. It is 0 if losses at random could explain that."""
    total = all_trained + all_lost
    share = (trained + lost) / max(1, total)
    due = share * all_trained
    variance = due * (1 - share) * all_lost / max(1, total - 1)  # Of the hypergeometric distribution.
    return 1 - trained / due if due - trained > _STANDARD_ERRORS * math.sqrt(variance) > 0 else 0.0


def flat_figures(feeds: Sequence[Drawn]) -> Iterator[tuple[str, float]]:
    """The figures under their names in a report, such as `drawn_by_duration/longest quarter/trained_share`."""
    if feeds:
        yield "groups_trained", sum(feed.trained for feed in feeds)
        yield "groups_skipped", sum(len(feed.skipped) for feed in feeds)
        yield from Counter(f"groups_skipped_{group.skipped}" for feed in feeds for group in feed.skipped).items()
    for feed in feeds:
        of_feed = f" (feed {feed.feed})" if len(feeds) > 1 else ""
        for by, parts in feed.parts.items():
            for part, figures in parts.items():
                yield from ((f"drawn_by_{by}/{part}{of_feed}/{name}", value) for name, value in figures.items())
