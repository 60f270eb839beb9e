"""The commands that take data out of a store: `export` and `prune`."""

import re
import sys
import time
from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Option

from tokentape.commands import Policy, Store
from tokentape.terminal import progress_bar

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"B": 1, "kB": 1000} | {
    f"{prefix}{ending}": base**power
    for power, prefix in enumerate("KMGT", 1)
    for ending, base in (("", 1000), ("B", 1000), ("iB", 1024))
}


def export(
    store: Store,
    output: Annotated[str, Option("--output", "-o", help="A .parquet or .jsonl file, or a URI such as s3://...")],
    format: Annotated[
        str, Option(help="streams or sessions; or, as JSON Lines only, tinker, sft, prompt_completion or atif.")
    ] = "streams",
    rewards: Annotated[
        Path | None,
        Option(help="CSV, JSON Lines or JSON with session_id, reward and, for sessions without one, group."),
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
    policy: Policy = None,
    min_group_size: Annotated[
        int, Option(min=0, help="Leave out groups that declared no size, and in which fewer sessions count.")
    ] = 0,
    incomplete: Annotated[
        bool, Option("--incomplete", help="Also write groups that were given up, or are short of their size.")
    ] = False,
    rolled_back: Annotated[
        bool, Option("--rolled-back", help="Also the groups of weights that the trainer has discarded.")
    ] = False,
    reward_function: Annotated[
        str | None, Option(help="module:function, from a trajectory to the reward that it is trained on.")
    ] = None,
    estimator: Annotated[
        Literal["grpo", "leave_one_out", "reward_to_go"], Option(help="How rewards become advantages.")
    ] = "grpo",
    final_only: Annotated[bool, Option("--final-only", help="Only the conversation that reached the end.")] = False,
    text: Annotated[bool, Option("--text", help="Give streams and their turns as text too.")] = False,
    reasoning: Annotated[bool, Option("--reasoning", help="Keep reasoning in sft and prompt_completion.")] = False,
    teacher: Annotated[
        str | None, Option(help="Add the logprobs of this model: a Hugging Face name or folder.")
    ] = None,
    teacher_engine: Annotated[
        str | None, Option(help="An SGLang or vLLM that serves the teacher. Without it, the teacher is loaded here.")
    ] = None,
    engine_key: Annotated[str | None, Option(envvar="TOKENTAPE_ENGINE_KEY", help="That engine's API key.")] = None,
) -> None:
    """Write a training row for each stream, with its advantage in its group."""
    import trainer_bridge
    from recorder.files import shown
    from recorder.lazy import resolve
    from tokentape.summaries import show_export

    if reward_function:
        sys.path.append(str(Path.cwd()))  # An installed command doesn't look for modules where it was started.
    only = trainer_bridge.Filter(
        groups=group or (),
        outcome=outcome,
        min_reward=min_reward,
        max_reward=max_reward,
        needs_spread=needs_spread,
        split=split,
        policy=policy,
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
            min_group_size=min_group_size,
            incomplete=incomplete,
            rolled_back=rolled_back,
            reward_function=resolve(reward_function, "--reward-function") if reward_function else None,
            estimator=estimator,
            final_only=final_only,
            text=text,
            reasoning=reasoning,
            teacher=teacher,
            teacher_engine=teacher_engine,
            engine_key=engine_key,
            skip_damaged=skip_damaged,
            on_progress=advance,
        )
    show_export(summary, shown(output))


def prune(
    store: Store,
    older_than: Annotated[str | None, Option(metavar="AGE", help="Since the finish, such as 90m, 12h or 7d.")] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Remove the oldest groups until it all fits, such as 500MB or 2TiB.")
    ] = None,
    keep_evaluations: Annotated[bool, Option("--keep-evaluations", help="Keep every group of evaluation.")] = False,
    keep_per_version: Annotated[
        int, Option(min=0, metavar="N", help="Keep a sample of so many groups of each version and environment.")
    ] = 0,
    committed: Annotated[bool, Option("--committed", help="Only the groups that every feed has committed.")] = False,
    uncommitted: Annotated[bool, Option("--uncommitted", help="Remove also what a feed hasn't committed.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    take_over: Annotated[
        bool, Option("--take-over", help="Prune also what another host left open. Be sure that it has ended there.")
    ] = False,
    unshipped: Annotated[bool, Option("--unshipped", help="Remove also what the archive hasn't got yet.")] = False,
) -> None:
    """Remove old groups and free their space. The run's curves stay, and gateways may be running."""
    from recorder.retention import prune
    from tokentape.summaries import show_prune

    if older_than is None and max_size is None and not committed:
        raise BadParameter("say what to remove, with this, --max-size or --committed", param_hint="--older-than")
    if committed and uncommitted:
        raise BadParameter("it contradicts --committed", param_hint="--uncommitted")
    pruned = prune(
        store,
        None if older_than is None else time.time() - _amount(older_than, _SECONDS, "--older-than", "7d"),
        max_size=None if max_size is None else int(_amount(max_size, _BYTES, "--max-size", "50GB")),
        keep_evaluations=keep_evaluations,
        keep_per_version=keep_per_version,
        committed=committed,
        uncommitted=uncommitted,
        unshipped=unshipped,
        take_over=take_over,
        dry_run=dry_run,
    )
    show_prune(pruned, dry_run, uncommitted)


def _amount(text: str, units: Mapping[str, int], option: str, example: str) -> float:
    parts = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([a-zA-Z]*)", text)
    if not parts or parts[2] not in units:
        raise BadParameter(f"give a number and a unit, such as {example}", param_hint=option)
    return float(parts[1]) * units[parts[2]]
