"""The overview: the run by version, why sessions abort and fork, and the health of the latest groups."""

import math
from collections import Counter
from itertools import islice
from typing import Any

from recorder.store import queries
from recorder.store.reader import Store
from recorder.terms import Outcome
from tokentape.viewer.charts import Chart
from trainer_bridge.reports.health import alarms, figures_of

_LATEST_GROUPS = 200
_MOST_POINTS = 60
_FINISHED = (Outcome.COMPLETED, Outcome.TRUNCATED, Outcome.ABORTED)


def facts(store: Store) -> dict[str, Any]:
    latest = [
        members for _, members in islice(queries.newest_groups(store, queries.Search(), math.inf), _LATEST_GROUPS)
    ]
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
    """Neighbouring versions share a point when there are many."""
    versions = sorted(by_version, key=lambda version: int(version) if version and version.isdecimal() else math.inf)
    width = math.ceil(len(versions) / _MOST_POINTS) or 1
    runs = [versions[at : at + width] for at in range(0, len(versions), width)]
    labels, points = [run[0] or "none" for run in runs], [Counter[str]() for _ in runs]
    for point, run in zip(points, runs, strict=True):
        for version in run:
            point.update(by_version[version])

    def ratio(part: str, *whole: str) -> list[float | None]:
        return [point[part] / total if (total := sum(point[name] for name in whole)) else None for point in points]

    trained = Outcome.COMPLETED, Outcome.TRUNCATED
    lengths = {"longest stream": ratio("length", *trained), "trained": ratio("trained_tokens", *trained)}
    return [
        Chart("Mean reward", labels, {"reward": ratio("reward", "rewarded")}),
        Chart(
            "Outcomes", labels, {outcome: [point[outcome] for point in points] for outcome in _FINISHED}, stacked=True
        ),
        Chart("Tokens a session", labels, lengths),
        Chart("Truncated share", labels, {"truncated": ratio(Outcome.TRUNCATED, *trained)}, unit="share"),
    ]
