"""`tokentape report`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.table import Table
from typer import Argument, BadParameter, Option

from tokentape.figures import shown
from tokentape.terminal import console, progress_bar

if TYPE_CHECKING:
    from trainer_bridge import Slice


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
) -> None:
    """Say how a run is going: rewards, outcomes, what is cut off or repeats, and how far it is off policy."""
    import trainer_bridge
    from trainer_bridge.audit import audit
    from trainer_bridge.reports.logprobs_file import differences_from
    from trainer_bridge.reports.off_policy import Differences

    if (logprobs and model) or (engine and not model):
        raise BadParameter("give --logprobs, or else --model with or without --engine")
    figures = trainer_bridge.report(store, current_version=current_version)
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
        print(json.dumps({"figures": figures, "off_policy": list(map(asdict, slices)), "alarms": alarms}, indent=1))
    else:
        _show_report(figures, slices, alarms)


def _show_report(figures: Mapping[str, float | None], slices: "list[Slice]", alarms: list[str]) -> None:
    table = Table("Figure", "Value", box=box.SIMPLE_HEAD)
    table.columns[1].justify = "right"
    for name, value in figures.items():
        table.add_row(name.replace("_", " "), shown(name, value))
    console.print(table)
    if slices:
        _show_slices(slices)
    for alarm in alarms:
        console.print(alarm, style="bold red")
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
