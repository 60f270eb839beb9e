"""`tokentape run`: the flags of the command that runs a harness in a group of sessions."""

import asyncio
import os
import shutil
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from gateway.settings import json_object
from recorder.errors import TokentapeError


def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...", help="The harness, run without a shell.")],
    group: Annotated[str, Option(help="The group's name. A random ending is added, so that runs never pool.")] = "run",
    n: Annotated[int, Option("-n", min=1, help="How many sessions.")] = 1,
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
    jobs: Annotated[int, Option(min=1, help="How many sessions run at once.")] = 1,
    session: Annotated[str, Option(metavar="JSON", help="Settings for each session, as in POST /sessions.")] = "{}",
    url: Annotated[str, Option(envvar="TOKENTAPE_URL", help="The gateway.")] = "http://127.0.0.1:8400",
    admin_key: Annotated[str | None, Option(envvar="TOKENTAPE_ADMIN_KEY", help="The gateway's admin key.")] = None,
) -> None:
    """Run a harness in a group of sessions on a running gateway, and score each. Exits 1 if all were aborted."""
    from tokentape.runner import Plan, run_group
    from trainer_bridge.client.control import with_clock

    if os.sep not in command[0] and not shutil.which(command[0]):
        raise TokentapeError(f"There is no program {command[0]!r} on the PATH.")
    plan = Plan(
        command=command,
        group=group,
        group_size=n,
        reward_command=reward_command,
        time_limit=time_limit,
        workspace=workspace,
        jobs=jobs,
        session_options=with_clock(json_object(session, "--session"), clock),
        url=url,
        admin_key=admin_key,
    )
    try:
        has_survivors = asyncio.run(run_group(plan))
    except asyncio.CancelledError:
        raise TokentapeError("Interrupted. The sessions that had not ended are aborted.") from None
    if not has_survivors:
        raise Exit(1)
