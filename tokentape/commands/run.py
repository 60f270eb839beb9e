"""`tokentape run`: the flags of the command that runs a harness in a group of sessions, or over a dataset."""

import re
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Context, Exit, Option

from gateway.errors import InvalidFlag
from gateway.settings import HOST, PORT, STORE, json_object
from tokentape.commands.number_lists import whole_numbers

if TYPE_CHECKING:
    from tokentape.runs.harness import Harness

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
    "store": ("model",),
}
"""For each flag, those of which one has to be given with it."""

_EXCLUDES = {
    "tasks": ("harbor", "group"),
    "harbor": ("group", "reward_command", "workspace", "abort_on_exit", "time_limit"),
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
    clock: Annotated[
        Literal["wall", "agent"] | None,
        Option(help="With agent, the time limit isn't charged while the harness waits for a reply. Default: wall."),
    ] = None,
    workspace: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="Run each session in a fresh copy of this folder.")
    ] = None,
    abort_on_exit: Annotated[
        str | None, Option(metavar="STATUSES", help="Exit statuses that mean an infrastructure fault, such as 125,137.")
    ] = None,
    jobs: Annotated[int, Option(min=1, help="How many sessions run at once.")] = 1,
    session: Annotated[str, Option(metavar="JSON", help="Settings for each session, as in POST /sessions.")] = "{}",
    tasks: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="JSON Lines, CSV or Parquet: a task with an id a row.")
    ] = None,
    name: Annotated[str | None, Option(help="The name of a dataset's run. The same name again resumes it.")] = None,
    retries: Annotated[int, Option(min=0, help="With a dataset: how often an aborted session is sampled again.")] = 0,
    logs: Annotated[Path, Option(help="With a dataset: where each session's output is kept.")] = Path("tokentape-logs"),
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
    store: Annotated[Path, Option(envvar="TOKENTAPE_STORE", help="With --model: the folder to record into.")] = STORE,
) -> None:
    """Run and score a harness in a group of sessions, or in a group for each task of a dataset.

    Exits 1 if a group has nothing but aborted sessions.
    """
    from tokentape.runs.command_tasks import checked_tasks
    from tokentape.runs.dataset import Dataset, DatasetRun
    from tokentape.runs.gateway import RunsGateway
    from tokentape.runs.group import run_group
    from tokentape.runs.harbor_tasks import checked_harbor_tasks
    from tokentape.runs.harness import Harness, warn_of_shared_folder
    from tokentape.runs.resume import sole_run
    from trainer_bridge.client.control import with_clock
    from trainer_bridge.client.recorder import control_of

    _check_combination(context)
    if bool(command) == bool(harbor):
        raise InvalidFlag("Give either the harness's command, after --, or --harbor.")
    options = with_clock(json_object(session, "--session"), clock)
    gateway = RunsGateway(url=url, admin_key=admin_key, model=model, engines=engine or [], store=store)
    harness = Harness(
        command=command or [],
        reward_command=reward_command,
        time_limit=time_limit,
        workspace=workspace.resolve() if workspace else None,
        abort_on_exit=whole_numbers(abort_on_exit, "--abort-on-exit"),
        admin_key=admin_key,
        not_copied=[folder.resolve() for folder in (logs, gateway.own_store) if folder],
    )

    if name is None:
        harness = _with_programs_located(harness, workspace)
        warn_of_shared_folder(harness, min(jobs, n))
        if not gateway.run(lambda recorder: run_group(control_of(recorder), harness, group, n, jobs, options)):
            raise Exit(1)
        return

    _check_dataset_flags(name, options)
    log_folder = logs.absolute() / name
    plan = DatasetRun(
        name=name,
        group_size=n,
        jobs=jobs,
        retries=retries,
        session_options=options,
        log_folder=log_folder,
        own_store=gateway.own_store,
    )
    with ExitStack() as stack:
        dataset: Dataset
        if harbor:
            config = json_object(harbor_config, "--harbor-config")
            dataset = checked_harbor_tasks(harbor, harbor_agent, config, harbor_reward, log_folder)
        else:
            assert tasks
            dataset = stack.enter_context(checked_tasks(tasks, harness, log_folder, jobs))
        stack.enter_context(sole_run(log_folder))
        if not gateway.run(partial(plan.sample, dataset=dataset)):
            raise Exit(1)


def _with_programs_located(harness: "Harness", workspace: Path | None) -> "Harness":
    from tokentape.runs import programs

    harness = replace(harness, command=programs.located(harness.command, workspace))
    if not harness.reward_command:
        return harness
    return replace(harness, reward_command=programs.located_in_shell(harness.reward_command, workspace, [Path()]))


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


def _check_dataset_flags(name: str, options: dict[str, Any]) -> None:
    from gateway.options import SESSION_ID, NewSession

    if not re.fullmatch(SESSION_ID, name):
        raise InvalidFlag("--name is a letter or digit, then up to 127 of those or of '.', '_' and '-'.")
    for field in options:
        if field not in NewSession.model_fields:
            raise InvalidFlag(f"--session has {field!r}, which is no setting of a session.")
        if field in ("id", "group", "group_size", "task"):
            raise InvalidFlag(f"With a dataset the run sets each session's {field}, so --session can't.")
    if not isinstance(options.get("metadata", {}), dict):
        raise InvalidFlag("The metadata in --session has to be an object.")
