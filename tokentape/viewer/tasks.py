"""The list of tasks, each with its training and its evaluation apart."""

import math
from collections import Counter
from typing import Any, Literal

from recorder.store.queries import totals_by_task
from recorder.store.reader import Store
from recorder.terms import Split
from tokentape.figures import telling_apart

Order = Literal["name", "train", "eval"]

_TASKS_A_PAGE = 100


def listing(store: Store, order: Order, start: int) -> dict[str, Any]:
    """Gather what the page shows: the tasks from position `start` on, by name or by the lowest reward in a split."""
    totals = totals_by_task(store)
    names = sorted(totals)
    if order != "name":
        split = Split(order)
        names.sort(key=lambda name: _mean(totals[name][split], math.inf))
    rows = []
    means = []
    for name in names[start : start + _TASKS_A_PAGE]:
        cells = [(split, totals[name][split], _mean(totals[name][split], None)) for split in Split]
        means += [mean for _, _, mean in cells]
        rows.append((name, cells))
    return {
        "tasks": rows,
        "count": len(names),
        "order": order,
        "written": telling_apart(means),
        "next_start": start + _TASKS_A_PAGE if start + _TASKS_A_PAGE < len(names) else None,
    }


def _mean(total: Counter[str], default: Any) -> Any:
    return total["reward"] / total["rewarded"] if total["rewarded"] else default
