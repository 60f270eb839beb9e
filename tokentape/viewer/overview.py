"""The overview: the run by version, why sessions abort and fork, and the health of the latest groups."""

import math
from collections import Counter
from itertools import islice
from typing import Any

from recorder.store import queries
from recorder.store.reader import Store
from recorder.terms import Outcome
from recorder.turn import version_number
from tokentape.viewer.charts import Chart
from trainer_bridge.reports.health import alarms, figures_of

_LATEST_GROUPS = 200
_MOST_POINTS = 60
_FINISHED = (Outcome.COMPLETED, Outcome.TRUNCATED, Outcome.ABORTED)


def facts(store: Store) -> dict[str, Any]:
    """Gather what the overview's template shows."""
    groups = queries.newest_groups(store, queries.Search(), before=math.inf)
    latest = [members for _, members in islice(groups, _LATEST_GROUPS)]
    figures = figures_of(latest)
    return {
        "sessions": store.count(),
        "latest": len(latest),
        "figures": figures,
        "alarms": alarms(figures),
        "charts": _charts(queries.totals_by_version(store)),
        "aborts": queries.abort_reasons(store).most_common(10),
        "forks": queries.fork_origins(store).most_common(),
    }


def _charts(by_version: dict[str | None, Counter[str]]) -> list[Chart]:
    labels, points = _points(by_version)

    def ratio(part: str, *whole: str) -> list[float | None]:
        ratios = []
        for point in points:
            total = sum(point[name] for name in whole)
            ratios.append(point[part] / total if total else None)
        return ratios

    outcomes: dict[str, list[int]] = {}
    for outcome in _FINISHED:
        outcomes[outcome] = [point[outcome] for point in points]
    trained = (Outcome.COMPLETED, Outcome.TRUNCATED)
    lengths = {"longest stream": ratio("length", *trained), "trained": ratio("trained_tokens", *trained)}
    return [
        Chart("Mean reward", labels, {"reward": ratio("reward", "rewarded")}),
        Chart("Outcomes", labels, outcomes, stacked=True),
        Chart("Tokens a session", labels, lengths),
        Chart("Truncated share", labels, {"truncated": ratio(Outcome.TRUNCATED, *trained)}, unit="share"),
    ]


def _points(by_version: dict[str | None, Counter[str]]) -> tuple[list[str], list[Counter[str]]]:
    """The label and the totals of each point on the charts. Neighbouring versions share one when there are many."""
    versions = sorted(by_version, key=_version_order)
    versions_a_point = max(1, math.ceil(len(versions) / _MOST_POINTS))
    labels = []
    points = []
    for start in range(0, len(versions), versions_a_point):
        point: Counter[str] = Counter()
        for version in versions[start : start + versions_a_point]:
            point.update(by_version[version])
        labels.append(versions[start] or "none")
        points.append(point)
    return labels, points


def _version_order(version: str | None) -> float:
    """Put numbered versions in order, and any others after them."""
    number = version_number(version)
    return math.inf if number is None else number
