"""The overview: the run by version, its feeds, why sessions abort and fork, and the health of the latest groups."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from recorder.session import SessionRecord
from recorder.store import queries
from recorder.store.queries import SplitTotals
from recorder.store.reader import Store
from recorder.terms import Outcome, Split
from recorder.turn import version_number
from tokentape.viewer.charts import Chart
from trainer_bridge.reports.health import alarms, figures_of

_LATEST_GROUPS = 200
_MOST_POINTS = 60
_MOST_CAUSES = 10
_MOST_NAMED_REWARDS = 8
_CAUSE_CHARACTERS = 120
_FINISHED = (Outcome.COMPLETED, Outcome.TRUNCATED, Outcome.ABORTED)
_WORD = re.compile(r"\btmp\w{8}\b|[^\W_]+")
_RANDOM_NAME = re.compile(r"tmp\w{8}|[a-f]{8,}")  # One of Python's temporary files, or hex that has no digit.


class _Feed(NamedTuple):
    name: str
    backlog: int
    begun: int
    ahead: int | None


def facts(store: Store) -> dict[str, Any]:
    """Gather what the overview's template shows."""
    by_version = queries.totals_by_version(store)
    latest = _latest_groups(store)
    figures = figures_of(latest)
    causes = _causes(queries.abort_reasons(store))
    return {
        "sessions": store.count(),
        "latest": len(latest),
        "figures": figures,
        "alarms": alarms(figures),
        "evaluation": _newest_evaluation(by_version),
        "unwhole": queries.unwhole_groups(store),
        "feeds": [_Feed(*figures) for figures in queries.feeds(store)],
        "charts": _charts(by_version),
        "aborted": causes.total(),
        "aborts": causes.most_common(_MOST_CAUSES),
        "forks": queries.fork_origins(store).most_common(),
    }


def _latest_groups(store: Store) -> list[list[SessionRecord]]:
    groups = queries.newest_groups(store, queries.Search(split=Split.TRAIN), before=math.inf)
    return [group.matches for group in islice(groups, _LATEST_GROUPS)]


def _newest_evaluation(by_version: dict[str | None, SplitTotals]) -> dict[str, Any] | None:
    for version in sorted(by_version, key=_version_order)[::-1]:
        total = by_version[version][Split.EVAL]
        if total["rewarded"]:
            return {"version": version, "sessions": total["rewarded"], "mean": total["reward"] / total["rewarded"]}
    return None


def _causes(reasons: Counter[str]) -> Counter[str]:
    """Count reasons as one cause if they differ only in numbers and ids. Each cause works as a search for them."""
    alike: dict[str, Counter[str]] = defaultdict(Counter)
    for reason, count in reasons.items():
        line = _telling_line(reason)
        pattern = _WORD.sub(_blank_if_an_id, line)[:_CAUSE_CHARACTERS]
        alike[pattern][line[:_CAUSE_CHARACTERS]] += count
    causes: Counter[str] = Counter()
    for pattern, wordings in alike.items():
        causes[pattern if len(wordings) > 1 else next(iter(wordings))] += wordings.total()
    return causes


def _telling_line(reason: str) -> str:
    """A reason's first line or, if that begins a traceback, the line with the exception."""
    first, *others = reason.strip().split("\n")
    if not first.rstrip().endswith("(most recent call last):"):
        return first
    return next((line for line in others if line[:1].strip()), first)


def _blank_if_an_id(word: re.Match[str]) -> str:
    if word[0].isalpha() and not _RANDOM_NAME.fullmatch(word[0]):
        return word[0]
    return queries.ANYTHING


def _charts(by_version: dict[str | None, SplitTotals]) -> list[Chart]:
    labels, points = _points(by_version)
    training = [point[Split.TRAIN] for point in points]

    def means(total: str, count: str) -> dict[str, list[float | None]]:
        series = {str(split): _ratios([point[split] for point in points], total, count) for split in Split}
        return {split: values for split, values in series.items() if values != [None] * len(values)}

    outcomes: dict[str, list[int]] = {}
    for outcome in _FINISHED:
        outcomes[outcome] = [total[outcome] for total in training]
    trained = (Outcome.COMPLETED, Outcome.TRUNCATED)
    lengths = {
        "longest stream": _ratios(training, "length", *trained),
        "trained": _ratios(training, "trained_tokens", *trained),
    }
    charts = [
        Chart("Mean reward", labels, means("reward", "rewarded")),
        Chart("Outcomes", labels, outcomes, stacked=True),
        Chart("Tokens a session", labels, lengths),
        Chart("Truncated share", labels, {"truncated": _ratios(training, Outcome.TRUNCATED, *trained)}, unit="share"),
    ]
    for name in _commonest_named_rewards(points):
        charts.append(Chart(f"Reward: {name}", labels, means(f"reward:{name}", f"rewarded:{name}")))
    return charts


def _commonest_named_rewards(points: list[SplitTotals]) -> list[str]:
    names: Counter[str] = Counter()
    for point in points:
        for key, count in (point[Split.TRAIN] + point[Split.EVAL]).items():
            if key.startswith("rewarded:"):
                names[key.removeprefix("rewarded:")] += count
    return sorted(name for name, _ in names.most_common(_MOST_NAMED_REWARDS))


def _ratios(totals: Sequence[Counter[str]], part: str, *whole: str) -> list[float | None]:
    ratios = []
    for total in totals:
        divisor = sum(total[name] for name in whole)
        ratios.append(total[part] / divisor if divisor else None)
    return ratios


def _points(by_version: dict[str | None, SplitTotals]) -> tuple[list[str], list[SplitTotals]]:
    """The label and the totals of each point on the charts. Neighbouring versions share one when there are many."""
    numbered = sorted((version for version in by_version if version is not None), key=_version_order)
    versions_a_point = max(1, math.ceil(len(numbered) / _MOST_POINTS))
    spans: list[Sequence[str | None]] = [[None]] if None in by_version else []
    spans += [numbered[start : start + versions_a_point] for start in range(0, len(numbered), versions_a_point)]
    labels = []
    points = []
    for span in spans:
        point = queries.no_totals()
        for version in span:
            for split in Split:
                point[split].update(by_version[version][split])
        labels.append(f"{span[0]}–{span[-1]}" if len(span) > 1 else span[0] or "none")
        points.append(point)
    return labels, points


def _version_order(version: str | None) -> float:
    """Put numbered versions in order, and any others after them. No version at all comes first."""
    if version is None:
        return -math.inf
    number = version_number(version)
    return math.inf if number is None else number
