"""`tokentape run`: the flags of the command that runs a harness in a group of sessions, or over a dataset."""

import os
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Exit, Option

from gateway.errors import InvalidFlag
from gateway.settings import HOST, PORT, STORE, helper_keys_from_environment, json_object
from tokentape.terminal import whole_numbers

_LOGS = Path("tokentape-logs")
_LEAST_REWARD_SECONDS = 10
_USUAL_REWARD_SECONDS = 3600

_DATASETS = ("tasks", "harbor")

_NEEDS = {
    "tasks": ("name",),
    "harbor": ("name",),
    "name": _DATASETS,
    "logs": _DATASETS,
    "retries": _DATASETS,
    "harbor_agent": ("harbor",),
    "harbor_config": ("harbor",),
    "harbor_reward": ("harbor",),
    "engine": ("model",),
    "helper": ("model",),
    "store": ("model",),
}
"""For each flag, those of which one has to be given with it."""

_EXCLUDES = {
    "tasks": ("harbor", "group"),
    "harbor": ("group", "reward_command", "workspace", "in_place", "abort_on_exit", "time_limit", "reward_time_limit"),
    "model": ("url",),
}


def run(
    context: Context,
    command: Annotated[
        list[str] | None,
        Argument(metavar="-- COMMAND...", help="The harness, run without a shell. With --tasks, {field} is filled in."),
    ] = None,
    group: Annotated[str, Option(help="The group's name. A random ending is added, so that runs never pool.")] = "run",
    n: Annotated[int, Option("-n", min=1, help="How many sessions; with a dataset, for each task.")] = 1,
    reward_command: Annotated[
        str | None, Option(help="A shell command whose last line of output is the reward. If it fails: an abort.")
    ] = None,
    time_limit: Annotated[
        float | None, Option(min=0.001, help="Seconds for each harness. Running out truncates, and is still scored.")
    ] = None,
    reward_time_limit: Annotated[
        float | None,
        Option(
            min=0.001,
            help="Seconds for scoring, after which the reward is 0. Default: an hour, or --time-limit but at least 10.",
        ),
    ] = None,
    clock: Annotated[
        Literal["wall", "agent"] | None,
        Option(help="With agent, the time limit isn't charged while the harness waits for a reply. Default: wall."),
    ] = None,
    workspace: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="The folder that each session gets a copy of. Default: this one."),
    ] = None,
    in_place: Annotated[bool, Option("--in-place", help="Let all sessions work in that folder itself.")] = False,
    abort_on_exit: Annotated[
        str | None,
        Option(metavar="STATUSES", help="Exit statuses that mean an infrastructure fault, such as 125,137."),
    ] = None,
    jobs: Annotated[int, Option(min=1, help="How many sessions run at once.")] = 1,
    session: Annotated[str, Option(metavar="JSON", help="Settings for each session, as in POST /sessions.")] = "{}",
    tasks: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="JSON, JSON Lines, CSV or Parquet: a task a row.")
    ] = None,
    name: Annotated[str | None, Option(help="The name of a dataset's run. The same name again resumes it.")] = None,
    retries: Annotated[int, Option(min=0, help="With a dataset: how often an aborted session is sampled again.")] = 0,
    max_failures_in_a_row: Annotated[
        int | None, Option(min=1, help="How many aborts in a row stop the run. Default: 32 or more, by -n and --jobs.")
    ] = None,
    logs: Annotated[Path, Option(help="With a dataset: where each session's output is kept.")] = _LOGS,
    harbor: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="A folder of Harbor tasks, in place of a command.")
    ] = None,
    harbor_agent: Annotated[str | None, Option(help="Which of Harbor's agents plays. Default: terminus-2.")] = None,
    harbor_config: Annotated[
        str, Option(metavar="JSON", help="Fields of Harbor's TrialConfig, such as agent and environment.")
    ] = "{}",
    harbor_reward: Annotated[
        str | None, Option(help="Which of the verifier's rewards is trained. Default: reward, or the only one.")
    ] = None,
    url: Annotated[str, Option(envvar="TOKENTAPE_URL", help="The gateway.")] = f"http://{HOST}:{PORT}",
    admin_key: Annotated[str | None, Option(envvar="TOKENTAPE_ADMIN_KEY", help="The gateway's admin key.")] = None,
    model: Annotated[
        str | None, Option(help="Start a gateway for this model, with the TOKENTAPE_<FLAG> settings of serve.")
    ] = None,
    engine: Annotated[
        list[str] | None, Option(help="With --model: SGLang or vLLM. Repeatable. By default: the embedded engine.")
    ] = None,
    helper: Annotated[
        list[str] | None, Option(metavar="NAME=URL", help="With --model: a judge's or a user's own server. Repeatable.")
    ] = None,
    store: Annotated[Path, Option(envvar="TOKENTAPE_STORE", help="With --model: the folder to record into.")] = STORE,
) -> None:
    """Run and score a harness in a group of sessions, or in a group for each task of a dataset.

    Exits 1 if a group has nothing but aborted sessions.
    """
    from tokentape.runs.harness import Harness
    from tokentape.runs.run import Run, runs_recorder, sole_run, until_interrupted
    from tokentape.runs.tasks import command_task, file_tasks, harbor_tasks
    from tokentape.runs.workspace import Workspace
    from trainer_bridge.client.runner import failure_limit

    _check_combination(context)
    if bool(command) == bool(harbor):
        raise InvalidFlag("Give either the harness's command, after --, or --harbor.")
    options = json_object(session, "--session")
    _check_options(name, options)
    options |= {"clock": clock} if clock else {}
    log_folder = logs.absolute() / (name or "")
    own_files = [tasks, logs, log_folder, _LOGS, os.environ.get("TOKENTAPE_ARCHIVE")]
    harness = Harness(
        command=command or [],
        time_limit=time_limit,
        reward_time_limit=reward_time_limit or max(time_limit or _USUAL_REWARD_SECONDS, _LEAST_REWARD_SECONDS),
        workspace=Workspace(
            folder=(workspace or Path()).resolve(),
            left_out=frozenset(Path(each).resolve() for each in own_files if each),
            is_asked_for=bool(workspace),
            tasks_file=tasks and tasks.parent.resolve() / tasks.name,
        ),
        is_in_place=in_place or not (workspace or tasks or n > 1),
        abort_on_exit=whole_numbers(abort_on_exit, "--abort-on-exit"),
        keys=list(
            filter(None, [admin_key, os.environ.get("TOKENTAPE_ENGINE_KEY"), *helper_keys_from_environment().values()])
        ),
        log_folder=log_folder if name else None,
    )
    with ExitStack() as stack:
        if harbor:
            config = json_object(harbor_config, "--harbor-config")
            dataset = harbor_tasks(harbor, harbor_agent, config, harbor_reward, log_folder)
        elif tasks:
            dataset = stack.enter_context(file_tasks(tasks, harness, reward_command, jobs))
        else:
            task = command_task(harness, reward_command, min(jobs, n))
        if name:
            stack.enter_context(sole_run(log_folder))
        plan = Run(
            recorder=runs_recorder(url, admin_key, model=model, engine=engine, helper=helper, store=store),
            name=name or group,
            group_size=n,
            jobs=jobs,
            retries=retries,
            max_failures=failure_limit(max_failures_in_a_row, n, jobs),
            options=options,
            own_store=store if model else None,
        )
        work = partial(plan.sample_dataset, dataset, log_folder) if name else partial(plan.sample_group, task)
        if not until_interrupted(plan.recorder, work):
            raise Exit(1)


def _check_combination(context: Context) -> None:
    """Refuse a flag that would have no effect. One from the environment is let pass, since it may be for `serve`."""
    given = set()
    for name in context.params:
        source = context.get_parameter_source(name)
        if source and source.name == "COMMANDLINE":
            given.add(name)
    for name in sorted(given):
        if name in _NEEDS and given.isdisjoint(_NEEDS[name]):
            raise InvalidFlag(f"{_spelled(name)} needs {' or '.join(map(_spelled, _NEEDS[name]))}.")
        for other in _EXCLUDES.get(name, ()):
            if other in given:
                raise InvalidFlag(f"{_spelled(other)} can't be used with {_spelled(name)}.")


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_options(name: str | None, options: dict[str, Any]) -> None:
    from gateway.options import SESSION_ID, NewSession

    if name is not None and not re.fullmatch(SESSION_ID, name):
        raise InvalidFlag("--name is a letter or digit, then up to 127 of those or of '.', '_' and '-'.")
    for field in options:
        if field not in NewSession.model_fields:
            raise InvalidFlag(f"--session has {field!r}, which is no setting of a session.")
        if name and field in ("id", "group", "group_size", "task"):
            raise InvalidFlag(f"With a dataset the run sets each session's {field}, so --session can't.")
    if not isinstance(options.get("metadata", {}), dict):
        raise InvalidFlag("The metadata in --session has to be an object.")
