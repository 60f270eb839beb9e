"""A command as an agent function: it runs the harness in a folder of its own, and then the reward command there.

The reward command runs whatever the harness's exit status, since a policy can kill its own harness. A failed harness is
aborted only if a stop, a crash, an engine's fault or a held wait explains it, or `--abort-on-exit` lists its status. If
the reward command fails after the time limit, or the policy has left nothing to score, the reward is 0.

Any other failure of the reward command aborts the session. That it can score other work would prove nothing, since a
judge that is down, or a mistake in the scorer, often meets only the best work.

A session's metadata has the harness's `exit_status`, and with a dataset the `log_folder` that holds `harness.out`,
`harness.err`, `reward.out` and `reward.err`.
"""

import asyncio
import contextlib
import errno
import json
import os
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tokentape.runs.programs import Child, echo, running_child, scratch_folder, unlisted_file
from tokentape.runs.scorer import Scorer
from tokentape.runs.workspace import Workspace
from tokentape.terminal import warn_once
from trainer_bridge.adapters.harness_settings import claude_code_variables
from trainer_bridge.client.control import Json
from trainer_bridge.client.episode import Session, episode_of, is_reward

_SHELLS_SIGNAL_BASE = 128
_MACHINES_FAULTS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.EIO)
_PYTHON_HOOK = Path(__file__).with_name("python_hook.py").read_text()


class _Scored(NamedTuple):
    """The reward command's exit status, which is None if it ran out of time; its score; and how it failed."""

    status: int | None
    score: Json | None = None
    failure: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Harness:
    """A program to run in sessions, and how to score it. `tokentape run --help` describes the fields.

    Attributes:
        is_in_place: Whether it runs in the workspace itself.
        keys: The gateway's keys, which are kept out of every environment, under any name.
        log_folder: Where each session gets a folder for all that is printed. Without it, that goes to the terminal.
        row: The task's row, if it is one of a dataset.
    """

    command: list[str]
    scorer: Scorer | None = None
    time_limit: float | None
    reward_time_limit: float
    workspace: Workspace
    is_in_place: bool
    abort_on_exit: Collection[int]
    keys: Collection[str]
    log_folder: Path | None = None
    row: Json | None = None

    async def play(self, session: Session, index: int) -> Json | None:
        """Play member number `index` of a group, and return its score."""
        try:
            async with scratch_folder() as scratch:
                return await _Play(self, session, index, scratch).run()
        except OSError as error:
            if "exit_status" in session.metadata and error.errno not in _MACHINES_FAULTS:
                session.truncate(f"the harness left nothing that can be scored: {error}")
                return {"reward": 0}
            session.abort(f"a program couldn't be started: {error}")
            return None


class _Play:
    """One run of a harness. Its `scratch` folder gets its copy of the workspace, and is removed afterwards."""

    def __init__(self, harness: Harness, session: Session, index: int, scratch: Path) -> None:
        self._harness = harness
        self._session = session
        self._episode = episode_of(session)
        self._logs = harness.log_folder / session.id if harness.log_folder else scratch
        self._scratch = scratch
        self._folder = harness.workspace.folder if harness.is_in_place else scratch / "workspace"
        self._output = self._logs / "harness.out"
        self._home = ""
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("TOKENTAPE_") and name != "OLDPWD" and value not in harness.keys
        }
        self._environment["TOKENTAPE_SESSION_ID"] = session.id
        self._environment["TOKENTAPE_SESSION_INDEX"] = str(index)
        if harness.row:
            self._environment["TOKENTAPE_TASK_ID"] = harness.row["id"]
        if harness.log_folder:
            session.metadata["log_folder"] = str(self._logs)

    async def run(self) -> Json | None:
        """The harness's descendants live on while it is scored, since a server that it started may be its answer."""
        harness = self._harness
        if not harness.is_in_place:
            await asyncio.to_thread(harness.workspace.copy_to, self._folder)
        environment = _pointed_at(self._session, await asyncio.to_thread(self._new_environment))
        self._home = environment.get("HOME", "")
        command = [harness.workspace.repointed(word, self._folder) for word in harness.command]
        async with self._running("harness", command, environment, self._output) as child:
            await self._wait_for(child)
            await self._episode.note_agents_end()
            status = self._session.metadata["exit_status"] = child.status
            if status and _as_shells_report(status) in harness.abort_on_exit:
                self._session.abort(_exit_reason(status))
                return None
            if status:
                await self._note_failed_exit(status)
            if not (scorer := harness.scorer):
                return None
            self._folder.mkdir(parents=True, exist_ok=True)  # The policy may have deleted it.
            marks = scorer.marks(self._folder)
            scored = await self._score(scorer, status)
            if marks != scorer.marks(self._folder):  # Something that the policy left running is at them.
                await child.kill()
                scored = await self._score(scorer, status)
        return self._score_in(scored, status)

    async def _note_failed_exit(self, status: int) -> None:
        """A policy can make its harness fail, so alone that earns no abort."""
        clock = await self._episode.clock()
        if clock["last_fault"]:
            self._episode.leave_to_gateway(clock["last_fault"])
        elif clock["uncharged_seconds"] > 0:
            self._session.truncate(_exit_reason(status))

    def _new_environment(self, scorer: Scorer | None = None, sources_file: str = "") -> dict[str, str]:
        """The variables for one program, with homes and a `sitecustomize` that no program has had before."""
        workspace = self._harness.workspace
        self._logs.mkdir(parents=True, exist_ok=True)
        self._scratch.mkdir(exist_ok=True)
        own = Path(tempfile.mkdtemp(dir=self._scratch))
        environment = self._environment
        if not self._harness.is_in_place:
            environment = workspace.environment_in(self._folder, environment, own)
        folders = [self._folder, *((self._folder / each.place).parent for each in scorer.scripts)] if scorer else []
        modules = scorer.modules if scorer else []
        values = (str(workspace.folder), str(self._folder), list(map(os.path.realpath, folders)), modules, sources_file)
        (own / "sitecustomize.py").write_text(f"{_PYTHON_HOOK}\ncustomize{values!a}")
        python_path = os.pathsep.join(filter(None, [str(own), environment.get("PYTHONPATH")]))
        return environment | {"PYTHONPATH": python_path, "PWD": str(self._folder)}

    def _running(
        self, name: str, command: list[str], environment: dict[str, str], output: Path
    ) -> contextlib.AbstractAsyncContextManager[Child]:
        self._output.touch()
        errors = self._logs / f"{name}.err" if self._harness.log_folder else None
        return running_child(command, self._folder, environment, output, errors)

    async def _wait_for(self, child: Child) -> None:
        with contextlib.ExitStack() as stack:
            if not self._harness.log_folder:
                stack.callback(asyncio.create_task(echo(self._output)).cancel)
            if not await self._episode.ends_in_time(child.wait(), self._harness.time_limit):
                await self._episode.run_out_of_time()
                await child.kill()

    async def _score(self, scorer: Scorer, harness_status: int | None) -> _Scored:
        """Run the reward command.

        Its text and the row may hold the answer, and its output is the reward. So none lies where a policy would look.
        """
        workspace = self._harness.workspace
        if workspace.tasks_file and not self._harness.is_in_place and scorer.mentions(workspace.tasks_file.name):
            workspace.link_tasks_file(self._folder)
        with contextlib.ExitStack() as files:
            command = files.enter_context(scorer.as_before(workspace, self._folder))
            sources = scorer.python_sources(self._folder)
            sources_file = files.enter_context(unlisted_file(ascii(sources))) if sources else ""
            environment = await asyncio.to_thread(self._new_environment, scorer, sources_file) | {
                "TOKENTAPE_OUTPUT": str(self._output),
                "TOKENTAPE_HARNESS_HOME": self._home,
                "TOKENTAPE_EXIT_STATUS": "" if harness_status is None else str(harness_status),
            }
            if self._harness.row:
                environment["TOKENTAPE_TASK_FILE"] = files.enter_context(unlisted_file(json.dumps(self._harness.row)))
            script = files.enter_context(unlisted_file(command))
            output = Path(files.enter_context(unlisted_file("")))
            async with self._running("reward", ["sh", script], environment, output) as child:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(child.wait(), self._harness.reward_time_limit)
            printed = await asyncio.to_thread(output.read_bytes)
        if self._harness.log_folder:
            with contextlib.suppress(OSError):
                (self._logs / "reward.out").write_bytes(printed)
        return _scored(child.status, printed.decode("utf-8-sig", errors="replace"))

    def _score_in(self, scored: _Scored, harness_status: int | None) -> Json | None:
        if scored.status is None:  # The policy may have left tests that never end.
            warn_once("Some sessions get 0, because the reward command outlasted --reward-time-limit.")
            self._session.truncate("reward_time_limit")
            return {"reward": 0}
        if scored.score is None:
            self._session.abort(scored.failure)
            if harness_status is None:  # Its outcome was settled at the time limit.
                warn_once(f"Some sessions ran out of time, and get 0 because {scored.failure}.")
            return None
        if scored.score.get("reward") is None:
            warn_once("A reward command printed an object without a reward. Its session trains nothing.")
        return scored.score


def _scored(status: int | None, printed: str) -> _Scored:
    """The reward command's last line is the reward, or an object with its parts."""
    if status is None:
        return _Scored(None)
    if status:
        return _Scored(status, failure=f"the reward command exited with status {status}")
    line = printed.strip().rpartition("\n")[2]
    with contextlib.suppress(ValueError, RecursionError):
        score = json.loads(line) if line.startswith("{") else {"reward": float(line)}
        if score.get("reward") is None or is_reward(score["reward"]):
            return _Scored(status, score)
    return _Scored(
        status, failure=f"the reward command ended on {line[:80]!r}, which is no finite number or JSON object"
    )


def _as_shells_report(status: int) -> int:
    """A death by a signal is 128 and its number, such as 137 for SIGKILL."""
    return _SHELLS_SIGNAL_BASE - status if status < 0 else status


def _exit_reason(status: int) -> str:
    if status < 0:
        return f"the harness was ended by signal {-status}"
    return f"the harness exited with status {status}"


def _pointed_at(session: Session, environment: dict[str, str]) -> dict[str, str]:
    """The environment with the SDKs' variables set to the session, and Claude Code's unless the user has set them.

    Only the harness gets it. A judge that the reward command calls must not be recorded as the policy.
    """
    pointed = {
        **claude_code_variables(session.context_length, os.environ),
        **environment,
        "OPENAI_BASE_URL": session.base_url,
        "OPENAI_API_BASE": session.base_url,
        "OPENAI_API_KEY": session.api_key,
        "ANTHROPIC_BASE_URL": session.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": session.api_key,
    }
    pointed.pop("ANTHROPIC_AUTH_TOKEN", None)
    return pointed
