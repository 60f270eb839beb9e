"""`tokentape export`."""

from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gateway.runtime.logs import printable
from tokentape.terminal import console, counted, progress_bar

if TYPE_CHECKING:
    from trainer_bridge import ExportSummary

_WHY = {
    "aborted": "aborted",
    "no_reward": "finished without a reward",
    "no_stream": "with nothing but side calls",
    "open": "still open",
    "held_back": "held back, because another member of the group is still open",
    "stale": "in groups with a stale member",
    "no_spread": "in groups whose rewards are all equal",
    "filtered": "that the filters didn't pick",
    "other_split": "of the other --split",
}


def export(
    store: Annotated[Path, Argument(help="The folder that the gateway recorded into.")],
    output: Annotated[str, Option("--output", "-o", help="A .parquet or .jsonl file, or a URI such as s3://...")],
    format: Annotated[str, Option(help="streams, tinker, sft or atif. The last three are JSON Lines.")] = "streams",
    rewards: Annotated[
        Path | None, Option(help="CSV or JSON Lines with session_id, reward and, for sessions without one, group.")
    ] = None,
    scale: Annotated[bool, Option(help="Whether advantages are divided by the group's deviation.")] = True,
    group: Annotated[list[str] | None, Option(help="Only this group; * and ? are wildcards. Repeatable.")] = None,
    outcome: Annotated[str | None, Option(help="Only completed, or only truncated, sessions.")] = None,
    min_reward: Annotated[float, Option(help="Only sessions with at least this reward.", show_default=False)] = -inf,
    max_reward: Annotated[float, Option(help="Only sessions with at most this reward.", show_default=False)] = inf,
    needs_spread: Annotated[bool, Option("--needs-spread", help="Leave out groups whose rewards are equal.")] = False,
    side_calls: Annotated[bool, Option(help="Whether titles, summaries and the like get rows.")] = True,
    current_version: Annotated[int | None, Option(help="The trainer's version now, for --max-lag.")] = None,
    max_lag: Annotated[int | None, Option(min=0, help="Leave out groups with a token more versions behind.")] = None,
    skip_damaged: Annotated[bool, Option("--skip-damaged", help="Export what is intact of a damaged store.")] = False,
    split: Annotated[str, Option(help="train, or eval for the evaluation sessions instead.")] = "train",
) -> None:
    """Write a training row for each stream, with its group's GRPO advantage."""
    import trainer_bridge
    from trainer_bridge.exports.destination import shown

    only = trainer_bridge.Filter(
        groups=group or (),
        outcome=outcome,
        min_reward=min_reward,
        max_reward=max_reward,
        needs_spread=needs_spread,
        split=split,
    )
    with progress_bar("Exporting sessions") as advance:
        summary = trainer_bridge.export(
            store,
            output,
            format=format,
            rewards=rewards,
            only=only,
            scale=scale,
            side_calls=side_calls,
            current_version=current_version,
            max_lag=max_lag,
            skip_damaged=skip_damaged,
            on_progress=advance,
        )
    show_export(summary, shown(output))


def show_export(summary: "ExportSummary", output: Path | str) -> None:
    """Print what an export wrote to `output`, and what it left out and why."""
    console.print(
        f"Wrote {counted(summary.rows, 'row')} to {output}: {counted(summary.trained_tokens, 'trained token')} "
        f"from {counted(summary.sessions, 'session')} in {counted(summary.groups, 'group')}."
    )
    _show_sessions_left_out(summary)
    if summary.side_calls_left_out:
        console.print(f"Left out {counted(summary.side_calls_left_out, 'side call')}.")
    if summary.rewards_replaced:
        console.print(f"The rewards file replaced {counted(summary.rewards_replaced, 'recorded reward')}.")
    if summary.damage:
        console.print(f"Passed over damaged sessions or shards, {summary.damage.total():,} in all:")
        for message, times in summary.damage.most_common(10):
            without_advice = message.partition(" `tokentape")[0]  # The advice is to do what has just been done.
            console.print(f"  {times:,} {without_advice}")


def _show_sessions_left_out(summary: "ExportSummary") -> None:
    ending = ":" if summary.left_out else "."
    console.print(f"Left out {counted(summary.left_out.total(), 'session')}{ending}")
    for why, count in summary.left_out.most_common():
        console.print(f"  {count:,} {_WHY[why]}")
        if why == "aborted":
            for reason, times in summary.abort_reasons.most_common(10):
                console.print(f"    {times:,} {printable(reason or 'with no reason given')}")
