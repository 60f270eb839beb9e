"""The report's table by task, and its comparison of two runs."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table

from gateway.runtime.logs import printable
from tokentape.figures import shown
from tokentape.terminal import console
from trainer_bridge import Comparison, TaskScore


def task_row(score: TaskScore, pass_at: Sequence[int]) -> dict[str, Any]:
    """One task's line, by the names of its columns."""
    row = {"task": score.task, "scored": score.scored, "passed": score.passed, "reward_mean": score.reward_mean}
    for k in pass_at:
        row[f"pass_at_{k}"] = score.pass_at(k)
    return row | {"aborted": score.aborted, "left_out": score.left_out}


def show_tasks(scores: Sequence[TaskScore], pass_at: Sequence[int]) -> None:
    """Print a line for each task."""
    names = list(task_row(scores[0], pass_at))
    table = _table([name.replace("_", " ").capitalize() for name in names])
    for score in scores:
        row = task_row(score, pass_at)
        table.add_row(printable(row.pop("task")), *(shown(name, value) for name, value in row.items()))
    console.print(table)


def show_comparisons(comparisons: Sequence[Comparison]) -> None:
    """Print each figure of the two runs, with the interval of their difference."""
    table = _table(["Compared", "Tasks", "This", "Baseline", "Difference", "95% interval"])
    for each in comparisons:
        interval = "–"
        if each.interval:
            interval = "{:+.3g} to {:+.3g}".format(*each.interval)
        table.add_row(
            each.figure.replace("_", " "),
            f"{each.tasks:,}",
            shown(each.figure, each.value),
            shown(each.figure, each.baseline),
            f"{each.difference:+.3g}",
            interval,
        )
    console.print(table)


def _table(headings: list[str]) -> Table:
    table = Table(*headings, box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    for column in table.columns[1:]:
        column.justify = "right"
    return table
