"""The commands for watching a run: `report`, `time`, `search`, `tags` and `show`."""

import json
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, BadParameter, Option

from gateway.logs import printable
from recorder.errors import TokentapeError
from tokentape.commands import EngineKey, Policy, Store
from tokentape.terminal import console, counted, progress_bar, whole_numbers

_Run = Annotated[str | None, Option(help="Only the sessions of the run with this --name.")]
_Environment = Annotated[str | None, Option(help="Only the sessions of this environment.")]
_Task = Annotated[str | None, Option(help="Only the sessions of this task.")]
_Version = Annotated[str | None, Option(help="Only the groups that began under this version.")]
_AsJson = Annotated[bool, Option("--json", help="Print JSON, not tables.")]

_NEWEST_STEPS = 5


def report(
    store: Store,
    as_json: _AsJson = False,
    current_version: Annotated[
        int | None, Option(help="Count lag from this version. By default: from the newest in each group.")
    ] = None,
    logprobs: Annotated[
        Path | None, Option(help="Add the off-policy report, from an export with a further field, trainer_logprobs.")
    ] = None,
    model: Annotated[str | None, Option(help="Add the off-policy report, by scoring with these weights.")] = None,
    engine: Annotated[str | None, Option(help="With --model: score on this SGLang or vLLM.")] = None,
    engine_key: EngineKey = None,
    clip: Annotated[float, Option(min=1, help="The ratio at which importance sampling is truncated.")] = 2.0,
    run: _Run = None,
    split: Annotated[str | None, Option(help="train or eval. By default: train, with evaluation beside it.")] = None,
    environment: _Environment = None,
    policy: Policy = None,
    task: _Task = None,
    version: _Version = None,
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
    import trainer_bridge
    from recorder.figures.summary import Measure
    from recorder.terms import Outcome
    from tokentape import summaries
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
    if (against is not None and run is None) or (against_version is not None and version is None):
        raise BadParameter("--against needs --run, and --against-version needs --version")
    ks = whole_numbers(pass_at, "--pass-at")

    summary = summary_of(store, only, Measure(current_version=current_version, pass_at=ks, pass_reward=pass_reward), by)
    figures = summary.flat()
    if is_filtered and not any(figures[f"sessions_{outcome}"] for outcome in Outcome):
        raise TokentapeError(f"No session in {store} fits the filters. {_runs_in(store)}")
    by_task = by_task or solved is not None
    scores = trainer_bridge.task_scores(store, only=only, pass_reward=pass_reward, solved=solved) if by_task else []
    comparisons = []
    if against is not None or against_version is not None:
        baseline = replace(only, run=against or run, version=against_version or version)
        comparisons = trainer_bridge.compare_runs(store, only, baseline, pass_at=ks, pass_reward=pass_reward)
        if not comparisons:
            raise TokentapeError(f"The two sides have no scored task in common. {_runs_in(store)}")
    differences = differences_from(store, logprobs) if logprobs else Differences()
    if model:
        from trainer_bridge.audit import audit

        with progress_bar("Scoring sessions") as advance:
            audit(store, model, engine=engine, engine_key=engine_key, on_scores=differences.add, on_progress=advance)
    slices = differences.slices(clip) if logprobs or model else []
    alarms = trainer_bridge.alarms(figures)
    alarms += [f"The {each.by} {each.value} is further off policy than the rest." for each in slices if each.stands_out]
    if as_json:
        found: dict[str, object] = {
            "figures": figures,
            "off_policy": slices,
            "alarms": alarms,
            "split": summary.split,
            "evaluations": summary.evaluations,
            "bottleneck": summary.bottleneck,
            "skipped": {feed.feed: feed.skipped for feed in summary.drawn},
        }
        if by:
            found["by"] = summary.parts[by]
        if by_task:
            found["tasks"] = [
                summaries.task_row(score, ks)
                | {"environment": score.environment, "solved": score.solved, "by_version": score.by_version}
                for score in scores
            ]
        if comparisons:
            found["comparison"] = comparisons
        _print_json(found, indent=1)
        return
    summaries.show_summary(summary, by)
    if by_task:
        summaries.show_tasks(scores, ks)
    summaries.show_verdict(figures, slices, alarms)
    if comparisons:
        summaries.show_comparisons(comparisons)


def _runs_in(store: str) -> str:
    from trainer_bridge.offline.report import runs_in

    runs = runs_in(store)
    if not runs:
        return "It has no named run."
    return f"Its runs include: {printable(', '.join(runs[:20]))}."


def time(
    store: Store,
    version: Annotated[
        int | None, Option(help="Name all that the step under this version waited for and skipped.")
    ] = None,
    environment: Annotated[str | None, Option(help="Say what limits this environment.")] = None,
    policy: Annotated[str | None, Option(help="Only the groups and the feeds of this policy.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every step and group.")] = False,
) -> None:
    """Say what limits a run now, and which groups its newest steps waited for, and why."""
    from recorder.figures.bottleneck import bottleneck_in, steps_in
    from recorder.sources import open_source
    from tokentape.summaries import show_step

    with open_source(store) as opened:
        bottleneck, steps = bottleneck_in(opened, environment, policy), steps_in(opened, version, policy)
    if version is not None and not steps:
        raise TokentapeError(f"{store} has no step under the version {version}.")
    if as_json:
        rows = []
        for step in steps:
            waited_for = [{"name": group.name, "why": step.why(group)} for group in step.waited_for]
            rows.append(msgspec.to_builtins(step) | {"waited_seconds": step.waited_seconds, "waited_for": waited_for})
        _print_json({"bottleneck": bottleneck, "steps": rows}, indent=1)
        return
    for step in steps[-_NEWEST_STEPS:] if version is None else steps:
        show_step(step, most=1 if version is None else None)
    if bottleneck:
        console.print("Time:", ", ".join(f"{name} {share:.0%}" for name, share in bottleneck.shares.items()))
    console.print(
        printable(bottleneck.sentence) if bottleneck else "No training group fits and has ended.", style="bold"
    )


def search(
    store: Store,
    text: Annotated[str, Argument(help="What to find, in any letter case.")],
    regex: Annotated[bool, Option("--regex", help="TEXT is a regular expression, in RE2's syntax.")] = False,
    within: Annotated[
        list[str] | None,
        Option("--in", metavar="PART", help="Only in wrote, called, read, helper or metadata. May be repeated."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each hit.")] = False,
    limit: Annotated[int | None, Option(min=0, help="Stop after so many hits.")] = None,
    save: Annotated[str | None, Option(metavar="NAME", help="Save the text and its parts as a tag.")] = None,
    run: _Run = None,
    environment: _Environment = None,
    policy: Policy = None,
    task: _Task = None,
    split: Annotated[str | None, Option(help="Only the train, or only the eval, sessions.")] = None,
    outcome: Annotated[str | None, Option(help="Only completed, truncated, aborted or open sessions.")] = None,
    version: _Version = None,
) -> None:
    """Find each turn in which a model wrote, called or read some text, newest session first."""
    import trainer_bridge
    from tokentape.summaries import show_tag

    only = trainer_bridge.Selection(
        run=run, environment=environment, policy=policy, task=task, split=split, outcome=outcome, version=version
    )
    if save is not None:
        trainer_bridge.save_tag(store, save, text, regex=regex, within=within or ())
    sessions = set()
    for hit in islice(trainer_bridge.search(store, text, regex=regex, within=within or (), only=only), limit):
        sessions.add(hit.session_id)
        if as_json:
            _print_json(hit)
        else:
            place = hit.where if hit.turn is None else f"turn {hit.turn} {hit.where}"
            print(printable(f"{hit.session_id} {place}: {' '.join(hit.text.split())}"))
    if not as_json:
        console.print(f"Found in {counted(len(sessions), 'session')}.")
        if save is not None:
            shares = trainer_bridge.tag_shares(store, split=split or "train", environment=environment, policy=policy)
            show_tag(save, shares[save])


def tags(
    store: Store,
    as_json: _AsJson = False,
    environment: Annotated[str | None, Option(help="Count only the sessions of this environment.")] = None,
    policy: Annotated[str | None, Option(help="Count only the sessions of this policy.")] = None,
    split: Annotated[str, Option(help="train or eval.")] = "train",
    delete: Annotated[str | None, Option(metavar="NAME", help="Forget this tag first.")] = None,
) -> None:
    """Show each saved search by version: the share of sessions that have it, and their mean advantage."""
    import trainer_bridge
    from tokentape.summaries import show_tag

    if delete is not None:
        trainer_bridge.delete_tag(store, delete)
    by_name = trainer_bridge.tag_shares(store, split=split, environment=environment, policy=policy)
    if as_json:
        _print_json(by_name)
        return
    for name, shares in by_name.items():
        show_tag(name, shares)
    if not by_name:
        console.print("There are no tags. `tokentape search STORE TEXT --save NAME` makes one.")


def show(
    store: Store,
    session_id: Annotated[str, Argument(metavar="ID", help="The session's id.")],
    turn: Annotated[
        str | None,
        Option(help="Print the stream that holds this turn, given by its number, its id or the id of its reply."),
    ] = None,
) -> None:
    """Print a session: how it ended, its streams, and its main conversation. No model is needed."""
    from recorder.sources import open_source
    from tokentape.transcript import print_session

    with open_source(store) as opened:
        print_session(opened, session_id, turn)


def _print_json(found: object, indent: int | None = None) -> None:
    print(json.dumps(found, indent=indent, default=msgspec.to_builtins))
