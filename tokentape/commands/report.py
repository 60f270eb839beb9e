"""`tokentape report`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.table import Table
from typer import Argument, BadParameter, Option

from gateway.logs import printable
from recorder.errors import TokentapeError
from tokentape.terminal import console, progress_bar, whole_numbers

if TYPE_CHECKING:
    from trainer_bridge import Selection, Slice


def report(
    store: Annotated[str, Argument(help="The folder that the gateway recorded into, or its archive's path or URI.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON, not tables.")] = False,
    current_version: Annotated[
        int | None, Option(help="Count lag from this version. By default: from the newest in each group.")
    ] = None,
    logprobs: Annotated[
        Path | None, Option(help="Add the off-policy report, from an export with a further field, trainer_logprobs.")
    ] = None,
    model: Annotated[str | None, Option(help="Add the off-policy report, by scoring with these weights.")] = None,
    engine: Annotated[str | None, Option(help="With --model: score on this SGLang or vLLM.")] = None,
    engine_key: Annotated[str | None, Option(envvar="TOKENTAPE_ENGINE_KEY", help="The engine's API key.")] = None,
    clip: Annotated[float, Option(min=1, help="The ratio at which importance sampling is truncated.")] = 2.0,
    run: Annotated[str | None, Option(help="Only the sessions of the run with this --name.")] = None,
    split: Annotated[str | None, Option(help="train or eval. By default: train, with evaluation beside it.")] = None,
    environment: Annotated[str | None, Option(help="Only the sessions of this environment.")] = None,
    policy: Annotated[str | None, Option(help="Only the sessions of this policy.")] = None,
    task: Annotated[str | None, Option(help="Only the sessions of this task.")] = None,
    version: Annotated[str | None, Option(help="Only the groups that began under this version.")] = None,
    pass_at: Annotated[str | None, Option(metavar="K,...", help="Add the pass@k for each k, as in 1,4.")] = None,
    pass_reward: Annotated[float, Option(help="The lowest reward that is a pass.")] = 1.0,
    by: Annotated[
        str | None, Option(help="Split every figure: by environment, policy, version, task or metadata.KEY.")
    ] = None,
    by_task: Annotated[bool, Option("--by-task", help="Add each task's solved counts, over the versions.")] = False,
    solved: Annotated[
        str | None, Option(help="As --by-task, for those that are never, always or newly solved.")
    ] = None,
    against: Annotated[str | None, Option(help="With --run: compare with this run, on their common tasks.")] = None,
    against_version: Annotated[str | None, Option(help="With --version: compare with this version.")] = None,
) -> None:
    """Say how a run is going: rewards, pass@k, outcomes, what is cut off or repeats, and how far it is off policy."""
    import msgspec

    import trainer_bridge
    from recorder.figures.summary import Measure
    from recorder.terms import Outcome
    from tokentape.summaries import show_comparisons, show_summary, show_tasks, task_row
    from trainer_bridge.audit import audit
    from trainer_bridge.offline.off_policy import Differences, differences_from
    from trainer_bridge.offline.report import summary_of

    if (logprobs and model) or (engine and not model):
        raise BadParameter("give --logprobs, or else --model with or without --engine")
    only = trainer_bridge.Selection(
        run=run, split=split, environment=environment, policy=policy, task=task, version=version
    )
    is_filtered = only != trainer_bridge.Selection()
    if is_filtered and (logprobs or model):
        raise BadParameter("the off-policy report covers the whole store, and takes no filter")
    baseline = _baseline(only, against, against_version)
    ks = whole_numbers(pass_at, "--pass-at")

    summary = summary_of(store, only, Measure(current_version=current_version, pass_at=ks, pass_reward=pass_reward), by)
    figures = summary.flat()
    if is_filtered and not any(figures[f"sessions_{outcome}"] for outcome in Outcome):
        raise TokentapeError(f"No session in {store} fits the filters. {_runs_in(store)}")
    by_task = by_task or solved is not None
    scores = trainer_bridge.task_scores(store, only=only, pass_reward=pass_reward, solved=solved) if by_task else []
    comparisons = []
    if baseline:
        comparisons = trainer_bridge.compare_runs(store, only, baseline, pass_at=ks, pass_reward=pass_reward)
        if not comparisons:
            raise TokentapeError(f"The two sides have no scored task in common. {_runs_in(store)}")
    differences = differences_from(store, logprobs) if logprobs else Differences()
    if model:
        with progress_bar("Scoring sessions") as advance:
            audit(store, model, engine=engine, engine_key=engine_key, on_scores=differences.add, on_progress=advance)
    slices = differences.slices(clip) if logprobs or model else []
    alarms = trainer_bridge.alarms(figures)
    for each in slices:
        if each.stands_out:
            alarms.append(f"The {each.by} {each.value} is further off policy than the rest.")
    if as_json:
        found: dict[str, object] = {"figures": figures, "off_policy": list(map(asdict, slices)), "alarms": alarms}
        found |= {"split": summary.split, "evaluations": list(map(asdict, summary.evaluations))}
        found["bottleneck"] = summary.bottleneck and asdict(summary.bottleneck)
        found["skipped"] = {feed.feed: msgspec.to_builtins(feed.skipped) for feed in summary.drawn}
        if by:
            found["by"] = summary.parts[by]
        if by_task:
            found["tasks"] = [
                task_row(score, ks)
                | {"environment": score.environment, "solved": score.solved, "by_version": score.by_version}
                for score in scores
            ]
        if baseline:
            found["comparison"] = list(map(asdict, comparisons))
        print(json.dumps(found, indent=1))
        return
    show_summary(summary, by)
    if by_task:
        show_tasks(scores, ks)
    _show_verdict(figures, slices, alarms)
    if comparisons:
        show_comparisons(comparisons)


def _baseline(only: "Selection", run: str | None, version: str | None) -> "Selection | None":
    """What to compare with: the same filters, but for the run or the version."""
    if (run is not None and only.run is None) or (version is not None and only.version is None):
        raise BadParameter("--against needs --run, and --against-version needs --version")
    if run is None and version is None:
        return None
    return replace(only, run=run or only.run, version=version or only.version)


def _runs_in(store: str) -> str:
    from trainer_bridge.selection import groups_in, run_of

    runs = sorted({run for group in groups_in(store) if (run := run_of(group[0].group))})
    if not runs:
        return "It has no named run."
    return f"Its runs include: {printable(', '.join(runs[:20]))}."


def _show_verdict(figures: Mapping[str, float | None], slices: "list[Slice]", alarms: list[str]) -> None:
    if slices:
        _show_slices(slices)
    for alarm in alarms:
        console.print(printable(alarm), style="bold red")
    if not alarms:
        has_ended_sessions = "truncated_share" in figures
        console.print("No figure is alarming." if has_ended_sessions else "No session has ended yet.")


def _show_slices(slices: "list[Slice]") -> None:
    headings = ("Tokens", "Count", "Ratio p1, p50, p99", "Clipped", "Difference: mean, signed, p99", "KL (k3)")
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].overflow = "fold"
    for each in slices:
        table.add_row(
            f"{each.by} {each.value}",
            f"{each.tokens:,}",
            f"{each.ratio_p01:.3f} {each.ratio_p50:.3f} {each.ratio_p99:.3f}",
            f"{each.clipped_share:.1%}",
            f"{each.difference_mean:.1e} {each.difference_signed_mean:+.1e} {each.difference_p99:.1e}",
            f"{each.kl_k3:.1e}",
            style="bold red" if each.stands_out else "",
        )
    console.print(table)
