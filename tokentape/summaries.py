"""What the commands found, as they and the demo print it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Column, Table

from gateway.logs import printable
from recorder.figures.drawn import Drawn
from recorder.figures.summary import Figures, Summary
from recorder.terms import Split
from recorder.timeline import duration
from tokentape.figures import HEADLINES, shown
from tokentape.terminal import console, counted

if TYPE_CHECKING:  # No command needs all of these, and some bring the gateway's libraries.
    from gateway.check import Fact
    from gateway.templates.checks import Finding
    from recorder.takes import TakeRecord
    from trainer_bridge import Comparison, ExportSummary, Pruned, Slice, TagShare, TaskScore
    from trainer_bridge.audit import Audit

_STYLES = {"ok": "", "skipped": "dim", "failed": "bold red"}
_COLUMNS_A_TABLE = 4
_MOST_PARTS_IN_FULL = 100
_STATES = {"ended": "", "running": " (running)", "rolled back": " (rolled back)"}
_MOST_SKIPPED = 10
_MOST_FITTED_ROWS = 200
_WIDEST_PADDED = 80

_WHY = {
    "aborted": "aborted",
    "no_reward": "finished without a reward",
    "no_stream": "with nothing but side calls",
    "open": "still open",
    "held_back": "held back, because another member of the group is open, hasn't begun or awaits its reward",
    "incomplete": "in groups that were given up",
    "too_small": "in groups below --min-group-size",
    "rolled_back": "in groups that were sampled by weights which the trainer has discarded",
    "future_version": "in groups with a version above the current one",
    "unknown_version": "in groups whose lag can't be measured",
    "stale": "in groups with a stale member",
    "no_spread": "in groups whose rewards are all equal",
    "filtered": "that the filters didn't pick",
    "other_split": "of the other --split",
}
_REMEDIES = {
    "held_back": "Held back {groups} with members or rewards to come. Export again when they have. If they never will, "
    "--incomplete writes the groups in which none is open.",
    "incomplete": "Left out {groups} whose producer was interrupted, died or stopped adding to it. Sample those tasks "
    "again. --incomplete writes the survivors, which tend to be the quick episodes.",
    "unknown_version": "Left out {groups} with a version that isn't an integer. Announce step numbers as versions, "
    "or export without --max-lag.",
}


def show_check(findings: Sequence[Finding], facts: Sequence[Fact]) -> None:
    """Print each check, and then the facts of a deployment. Those fail none, since a run may not need what it lacks."""
    table = Table(Column("Check", no_wrap=True), "Result", Column("Detail", overflow="fold"))
    for finding in findings:
        table.add_row(finding.check, finding.status, finding.detail, style=_STYLES[finding.status])
    console.print(table)
    table = Table(Column("Deployment", no_wrap=True), Column("Found, and what to do", overflow="fold"), box=None)
    for fact in facts:
        table.add_row(fact.topic, fact.found)
        if fact.remedy:
            table.add_row("", fact.remedy, style="yellow")
    if facts:
        console.print()
        console.print(table)


def show_audit(result: Audit) -> None:
    """Print what an audit has proved, what it couldn't, and whether it passed."""
    ids = result.ids
    console.print(f"Checked the ids of {counted(ids.turns, 'turn')}, of which {ids.wrong:,} failed:")
    console.print(f"  {ids.rendered:,} against the chat template's rendering of their messages")
    console.print(f"  {ids.digested:,} against the digest of what the engine read and sampled")
    if ids.digested < ids.turns:
        console.print("  The others have no digest. Only their logprobs speak for their sampled ids.")
    if wrong := ids.first_wrong:
        console.print(f"  first at session {wrong.session_id}, turn {wrong.turn_id}: {printable(wrong.problem)}")
    largest_limit, mean_limit = result.limits
    basis = f"for {result.dtype}" if result.tolerance is None else "as given"
    worst = result.worst
    if worst:
        console.print(f"Scored {counted(result.tokens, 'trained token')} again. Difference from the recorded logprobs:")
        console.print(f"  mean     {result.mean:.1e}  (limit {mean_limit:g}, {basis})")
        console.print(f"  largest  {result.largest:.1e}  (limit {largest_limit:g}, {basis})")
        console.print(
            f"  worst at session {worst.session_id}, stream {worst.stream}, position {worst.position}: "
            f"id {worst.token_id}, recorded {worst.recorded:.6f}, now {worst.rescored:.6f}"
        )
    if result.loosened_by:
        console.print(f"These limits are wide, and show only quite other weights: {result.loosened_by}.")
    for why, count in result.skipped.items():
        console.print(f"Skipped the logprobs of {counted(count, 'token')}: {why}.")
    if result.passed:
        console.print("The audit passed.", style="bold green")
        return
    if result.ids.wrong:
        console.print("The audit failed: the ids are wrong.", style="bold red")
        return
    console.print("The audit failed: the logprobs are not those of these weights.", style="bold red")
    if len(result.versions) > 1:
        console.print(f"The store has {len(result.versions)} versions. Pick that of these weights with --version.")
    if worst and worst.follows_image:
        console.print(
            "The worst token follows an image. Pillow scales images otherwise than torchvision does, so install "
            "torchvision here if and only if the engine has it."
        )


def show_export(summary: ExportSummary, output: Path | str) -> None:
    """Print what an export wrote to `output`, and what it left out and why."""
    console.print(
        f"Wrote {counted(summary.rows, 'row')} to {output}: {counted(summary.trained_tokens, 'trained token')} "
        f"from {counted(summary.sessions, 'session')} in {counted(summary.groups, 'group')}."
    )
    ending = ":" if summary.left_out else "."
    console.print(f"Left out {counted(summary.left_out.total(), 'session')}{ending}")
    for why, count in summary.left_out.most_common():
        console.print(f"  {count:,} {_WHY[why]}")
        if why == "aborted":
            for reason, times in summary.abort_reasons.most_common(10):
                console.print(f"    {times:,} {printable(reason or 'with no reason given')}")
    for why, count in summary.groups_left_out.most_common():
        if why in _REMEDIES:
            console.print(_REMEDIES[why].format(groups=counted(count, "group")))
    if summary.side_calls_left_out:
        console.print(f"Left out {counted(summary.side_calls_left_out, 'side call')}.")
    if summary.rewards_replaced:
        console.print(f"The rewards file replaced {counted(summary.rewards_replaced, 'recorded reward')}.")
    if summary.damage:
        console.print(f"Passed over damaged sessions or shards, {summary.damage.total():,} in all:")
        for message, times in summary.damage.most_common(10):
            without_advice = message.partition(" `tokentape")[0]  # The advice is to do what has just been done.
            console.print(f"  {times:,} {without_advice}")


def show_prune(pruned: Pruned, dry_run: bool, uncommitted: bool) -> None:
    """Print what a prune with these flags removed, and what it kept and why."""
    sessions = counted(pruned.sessions, "session")
    if dry_run:
        console.print(f"Would remove {sessions}.")
    else:
        console.print(f"Removed {sessions}, and freed {pruned.bytes_freed / 1e6:,.1f} MB.")
    if pruned.bytes_over:
        console.print(
            f"That leaves {pruned.bytes_over / 1e6:,.1f} MB too much: groups that are open or kept, the tokenizer, the "
            "curves, and a store's reserve for a full disk."
        )
    if pruned.kept_unshipped:
        console.print(
            f"Kept {counted(pruned.kept_unshipped, 'session')} of groups that aren't in the archive yet. "
            "A gateway with --archive ships them, and --unshipped removes them anyway."
        )
    for feed, count in sorted(pruned.uncommitted.items()):
        groups = f"{counted(count, 'group')} that the feed {feed} hasn't committed"
        if uncommitted:
            console.print(f"That includes {groups}.")
        else:
            console.print(f"Kept {groups}. Delete the feed if it is done with, or use --older-than with --uncommitted.")


def task_row(score: TaskScore, pass_at: Sequence[int]) -> dict[str, Any]:
    """One task's line, by the names of its columns."""
    row = {"task": score.task, "scored": score.scored, "passed": score.passed, "reward_mean": score.reward_mean}
    for k in pass_at:
        row[f"pass_at_{k}"] = score.pass_at(k)
    return row | {"aborted": score.aborted, "left_out": score.left_out}


def show_summary(summary: Summary, by: str | None) -> None:
    """Print a run's figures: all of them for the whole and for the parts `by` something, and a few for other parts."""
    columns = {"Training" if summary.split is Split.TRAIN else "Evaluation": summary.whole}
    _show_columns("Figure", columns | ({"Newest versions": summary.recent} if summary.recent else {}))
    for kind, parts in summary.parts.items():
        if kind != by or len(parts) > _MOST_PARTS_IN_FULL:
            _show_rows(kind.capitalize(), list(parts.items()), HEADLINES)
            continue
        pairs = list(parts.items())
        for start in range(0, len(pairs), _COLUMNS_A_TABLE):
            _show_columns(f"By {by}", dict(pairs[start : start + _COLUMNS_A_TABLE]))
    if by and len(summary.parts[by]) > _MOST_PARTS_IN_FULL:
        console.print("With so many parts, only --json has every figure of each.")
    if summary.evaluations:
        rows = [
            (f"{each.name} at {each.version_text}{_STATES[each.state]}", each.figures) for each in summary.evaluations
        ]
        pass_at = dict.fromkeys(name for _, figures in rows for name in figures if name.startswith("pass_at_"))
        _show_rows("Evaluation", rows, ["reward_mean", *pass_at, "tasks", "sessions_aborted"])
    for feed in summary.drawn:
        _show_drawn(feed)
    if summary.bottleneck:
        console.print(printable(summary.bottleneck.sentence))


def _show_drawn(feed: Drawn) -> None:
    causes = Counter(group.skipped for group in feed.skipped).most_common()
    skipped = ", ".join(f"{count:,} {cause}" for cause, count in causes) or "none"
    console.print(printable(f"The feed {feed.feed} gave {counted(feed.trained, 'group')}. Skipped: {skipped}."))
    if rows := [(f"{by}: {part}", figures) for by, parts in feed.parts.items() for part, figures in parts.items()]:
        _show_rows("Drawn and trained", rows, ["groups_drawn", "groups_trained", "drawn_share", "trained_share"])
    for group in feed.skipped[:_MOST_SKIPPED]:
        reward = shown("reward", group.mean_reward)
        console.print(printable(f"  {group.title}: {group.skipped}, took {duration(group.seconds)}, reward {reward}"))
    if len(feed.skipped) > _MOST_SKIPPED:
        console.print("  These are the newest. --json names them all.")


def _show_columns(heading: str, columns: Mapping[str, Figures]) -> None:
    names = dict.fromkeys(name for figures in columns.values() for name in figures)
    rows = [[name.replace("_", " "), *(shown(name, each.get(name)) for each in columns.values())] for name in names]
    _show_table([printable(heading), *map(printable, columns)], rows)


def _show_rows(heading: str, parts: Sequence[tuple[str, Figures]], names: Sequence[str]) -> None:
    rows = [[part, *(shown(name, figures.get(name)) for name in names)] for part, figures in parts]
    _show_table([heading, *map(_heading, names)], rows)


def show_tasks(scores: Sequence[TaskScore], pass_at: Sequence[int]) -> None:
    """Print a line for each task, which ends in its solved counts under its first and its latest versions."""
    if not scores:
        console.print("No task fits.")
        return
    rows = []
    for score in scores:
        row = task_row(score, pass_at)
        task = "/".join(filter(None, [score.environment, row.pop("task")]))
        counts = [f"{version}:{passed}/{scored}" for version, (passed, scored) in score.by_version.items()]
        history = " ".join(counts if len(counts) <= _COLUMNS_A_TABLE else [counts[0], "…", *counts[-3:]])
        rows.append([task, *(shown(name, value) for name, value in row.items()), history])
    _show_table([*map(_heading, task_row(scores[0], pass_at)), "By version"], rows)


def show_verdict(figures: Figures, slices: Sequence[Slice], alarms: Sequence[str]) -> None:
    """Print how far each slice is off policy, and the alarms."""
    headings = ("Count", "Ratio p1, p50, p99", "Clipped", "Difference: mean, signed, p99", "KL (k3)")
    table = Table(Column("Tokens", overflow="fold"), *headings, box=box.SIMPLE_HEAD, pad_edge=False)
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
    if slices:
        console.print(table)
    for alarm in alarms:
        console.print(printable(alarm), style="bold red")
    if not alarms:
        has_ended_sessions = "truncated_share" in figures
        console.print("No figure is alarming." if has_ended_sessions else "No session has ended yet.")


def show_step(step: TakeRecord, most: int | None) -> None:
    """Print a take, with at `most` so many of the groups that it waited for, missed and skipped."""
    console.print(printable(step.summary), style="bold")
    for group in step.waited_for[:most]:
        console.print(printable(f"  Waited for {group.title}. {step.why(group)}"))
    for name in step.waited_in_vain[:most]:
        console.print(printable(f"  Kept a place for {name}, and didn't get it."))
    for group in step.skipped[:most]:
        console.print(printable(f"  Skipped {group.title}: {group.skipped}."))
    console.print()


def show_tag(name: str, shares: Sequence[TagShare]) -> None:
    """Print a line for each version."""
    columns = [Column(heading, justify="right") for heading in ("Version", "Sessions", "Tagged", "Share", "Advantage")]
    table = Table(*columns, title=name, box=box.SIMPLE_HEAD)
    for each in shares:
        advantage = "–" if each.advantage is None else f"{each.advantage:+.3f}"
        counts = (f"{each.sessions:,}", f"{each.tagged:,}", f"{each.share:.1%}")
        table.add_row(printable(each.version or "none"), *counts, advantage)
    console.print(table)


def show_comparisons(comparisons: Sequence[Comparison]) -> None:
    """Print each figure of the two runs, with the interval of their difference."""
    rows = []
    for each in comparisons:
        sides = shown(each.figure, each.value), shown(each.figure, each.baseline)
        interval = "{:+.3g} to {:+.3g}".format(*each.interval) if each.interval else "–"
        rows.append([each.figure.replace("_", " "), f"{each.tasks:,}", *sides, f"{each.difference:+.3g}", interval])
    _show_table(["Compared", "Tasks", "This", "Baseline", "Difference", "95% interval"], rows)


def _heading(name: str) -> str:
    """A figure's name in two lines, which leaves the room to the names of the rows."""
    return name.capitalize().replace("_", "\n", 1).replace("_", " ")


def _show_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A long table isn't fitted to the terminal, which takes rich a millisecond a row. Each of its rows is a line."""
    rows = [list(map(printable, row)) for row in rows]
    if len(rows) > _MOST_FITTED_ROWS:
        rows.insert(0, [each.replace("\n", " ") for each in headings])
        first, *widths = (min(_WIDEST_PADDED, max(map(len, column))) for column in zip(*rows, strict=True))
        for name, *cells in rows:
            print(name.ljust(first), *map(str.rjust, cells, widths), sep="  ")
        return
    columns = [Column(each, overflow="fold", justify="right" if n else "left") for n, each in enumerate(headings)]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    console.print(table)
