"""A command as an agent function: it runs the harness in a folder of its own, and then the reward command there.

The reward command runs whatever the harness's exit status, since a policy can kill its own harness. A failed harness is
aborted only if a stop, a crash, an engine's fault or a held wait explains it, or `--abort-on-exit` lists its status. If
the reward command fails after the time limit, or the policy has left nothing to score, the reward is 0.

Any other failure of the reward command is put to a control: the work of the group's best member so far, or else the
untouched workspace. If it can't score that workspace either, the session waits for another member to be scored. A
command that scores the control, and then fails on the session's work again, was broken by the policy, and the reward is
0. Otherwise the session is aborted, as it always is for a status of `--abort-on-exit`, or in a folder that is shared.
One that outlasts its time limit gives 0, unless it outlasts it on the control too.

A session's metadata has the harness's `exit_status`, and with a dataset the `log_folder` that holds the `.out` and the
`.err` of `harness`, `reward` and any `control`.
"""

import asyncio
import contextlib
import errno
import json
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from tokentape.runs.programs import Child, echo, running_child, scratch_folder, tar, unlisted_file
from tokentape.runs.scorer import Scorer
from tokentape.runs.workspace import Workspace
from tokentape.terminal import warn_once
from trainer_bridge.adapters.harness_settings import claude_code_variables
from trainer_bridge.client.control import Json
from trainer_bridge.client.episode import Session, episode_of, is_reward

_SHELLS_SIGNAL_BASE = 128
_MACHINES_FAULTS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.EIO)
_PYTHON_HOOK = Path(__file__).with_name("python_hook.py").read_text()


@dataclass(slots=True)
class _Work:
    """What an episode leaves for the reward command: its `folder`, and its harness's `output`, `home` and `status`."""

    scratch: Path
    folder: Path
    output: Path
    home: str = ""
    status: int | None = 0


class _Scored(NamedTuple):
    """The reward command's exit status, which is None if it ran out of time; its score; and how it failed."""

    status: int | None
    score: Json | None = None
    failure: str = ""


class _Kept(NamedTuple):
    reward: float
    work: _Work
    archive: IO[bytes]


class Peers:
    """The best work that a group's members have had scored, which shows whether their reward command is sound.

    It is kept in a nameless archive, where no later member can come upon it.

    Args:
        size: How many members the group has.
        slots: Those of the run's jobs. A member that waits for the others lends them its own. Without it, none waits.
    """

    def __init__(self, size: int, slots: asyncio.Semaphore | None) -> None:
        self.archives = contextlib.ExitStack()
        self._slots = slots
        self._kept: dict[int, _Kept] = {}
        self._unended = set(range(size))
        self._waiting: set[int] = set()
        self._news = asyncio.Condition()

    @property
    def best(self) -> _Kept | None:
        """Of the members whose folders are gone, so that their work can be put back in its place."""
        ended = [kept for index, kept in self._kept.items() if index not in self._unended]
        return max(ended, key=lambda kept: kept.reward, default=None)

    @contextlib.asynccontextmanager
    async def member(self, index: int) -> AsyncIterator[None]:
        """Mark a member's episode, until its folder is gone."""
        self._unended.add(index)
        try:
            yield
        finally:
            async with self._news:
                self._unended.discard(index)
                self._news.notify_all()

    async def keep(self, index: int, reward: float, work: _Work) -> None:
        """Pack a member's work, if it is the best and another member may need it as a control."""
        if self._unended - {index} and all(reward > kept.reward for kept in self._kept.values()):
            with contextlib.suppress(OSError):
                archive = self.archives.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                await tar("-c", work.scratch, archive)
                self._kept[index] = _Kept(reward, work, archive)

    async def wait_for_others(self, index: int) -> None:
        """Return once a member has been scored, or none is left that could be."""
        if not self._slots:
            return
        self._slots.release()
        async with self._news:
            self._waiting.add(index)
            self._news.notify_all()
            await self._news.wait_for(lambda: self.best or self._unended <= self._waiting)
        await self._slots.acquire()

    @contextlib.asynccontextmanager
    async def best_work(self) -> AsyncIterator[_Work]:
        """Put the best work back where it was, for one member at a time."""
        async with self._news:
            assert self.best
            _, work, archive = self.best
            async with scratch_folder(work.scratch):
                await tar("-xp", work.scratch, archive)
                yield work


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

    async def play(self, session: Session, index: int, peers: Peers) -> Json | None:
        """Play member number `index` of a group, and return its score."""
        try:
            async with peers.member(index), scratch_folder() as scratch:
                return await _Play(self, session, index, peers, scratch).run()
        except OSError as error:
            if "exit_status" in session.metadata and error.errno not in _MACHINES_FAULTS:
                session.truncate(f"the harness left nothing that can be scored: {error}")
                return {"reward": 0}
            session.abort(f"a program couldn't be started: {error}")
            return None


class _Play:
    """One run of a harness. Its `scratch` folder gets its copy of the workspace, and is removed afterwards."""

    def __init__(self, harness: Harness, session: Session, index: int, peers: Peers, scratch: Path) -> None:
        self._harness = harness
        self._session = session
        self._index = index
        self._peers = peers
        self._episode = episode_of(session)
        self._logs = harness.log_folder / session.id if harness.log_folder else scratch
        folder = harness.workspace.folder if harness.is_in_place else scratch / "workspace"
        self._work = _Work(scratch, folder, self._logs / "harness.out")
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
        harness, work = self._harness, self._work
        environment = _pointed_at(self._session, await asyncio.to_thread(self._prepare, work))
        command = [harness.workspace.repointed(word, work.folder) for word in harness.command]
        async with self._running("harness", command, work, environment, work.output) as child:
            await self._wait_for(child)
            await self._episode.note_agents_end()
            work.status = self._session.metadata["exit_status"] = child.status
            if work.status and self._is_fault(work.status):
                self._session.abort(_exit_reason(work.status))
                return None
            if work.status:
                await self._note_failed_exit(work.status)
            if not (scorer := harness.scorer):
                return None
            work.folder.mkdir(parents=True, exist_ok=True)  # The policy may have deleted it.
            marks = scorer.marks(work.folder)
            scored = await self._score(scorer, work)
            if marks != scorer.marks(work.folder):  # Something that the policy left running is at them.
                await child.kill()
                scored = await self._score(scorer, work)
            if work.status is not None and not harness.is_in_place:
                scored = await self._after_control(scorer, scored)
        reward = (scored.score or {}).get("reward")
        if reward is not None and not (scored.failure or harness.is_in_place):
            await self._peers.keep(self._index, reward, work)
        return self._score_in(scored)

    def _is_fault(self, status: int) -> bool:
        return _as_shells_report(status) in self._harness.abort_on_exit

    async def _after_control(self, scorer: Scorer, scored: _Scored) -> _Scored:
        """Find out whether a failure of the reward command is the policy's doing, which gives 0, or its own."""
        if scored.status is None and not await self._passes_control(scorer, lambda control: control.status is not None):
            return _Scored(0, failure="the reward command outlasted its time limit, on other work too")
        if self._may_be_the_policys(scored) and await self._passes_control(scorer, lambda control: bool(control.score)):
            scored = await self._score(scorer, self._work)  # A fault that has passed meanwhile doesn't come again.
            if self._may_be_the_policys(scored):
                warn_once("Some sessions get 0, because the reward command fails on their work and not on other work.")
                self._session.truncate(f"{scored.failure}, on this session's work alone")
                return scored._replace(score={"reward": 0})
        return scored

    def _may_be_the_policys(self, scored: _Scored) -> bool:
        return bool(scored.failure) and not self._is_fault(scored.status or 0)

    async def _passes_control(self, scorer: Scorer, passes: Callable[[_Scored], bool]) -> bool:
        """Run the reward command on other work. Its variables still name this session, so only the work differs."""
        with contextlib.suppress(OSError):
            if not self._peers.best:
                async with scratch_folder() as scratch:
                    untouched = _Work(scratch, scratch / "workspace", scratch / "harness.out")
                    await asyncio.to_thread(self._prepare, untouched)
                    if passes(await self._score(scorer, untouched, "control")):
                        return True
                await self._peers.wait_for_others(self._index)
            if self._peers.best:
                async with self._peers.best_work() as best:
                    return passes(await self._score(scorer, best, "control"))
        return False

    async def _note_failed_exit(self, status: int) -> None:
        """A policy can make its harness fail, so alone that earns no abort."""
        clock = await self._episode.clock()
        if clock["last_fault"]:
            self._episode.leave_to_gateway(clock["last_fault"])
        elif clock["uncharged_seconds"] > 0:
            self._session.truncate(_exit_reason(status))

    def _prepare(self, work: _Work) -> dict[str, str]:
        """Make the folder and the homes in which a harness begins, and give its variables."""
        if not self._harness.is_in_place:
            self._harness.workspace.copy_to(work.folder)
        environment = self._new_environment(work)
        work.home = environment.get("HOME", "")
        return environment

    def _new_environment(self, work: _Work, scorer: Scorer | None = None, sources_file: str = "") -> dict[str, str]:
        """The variables for one program, with homes and a `sitecustomize` that no program has had before."""
        workspace = self._harness.workspace
        self._logs.mkdir(parents=True, exist_ok=True)
        work.scratch.mkdir(exist_ok=True)
        own = Path(tempfile.mkdtemp(dir=work.scratch))
        environment = self._environment
        if not self._harness.is_in_place:
            environment = workspace.environment_in(work.folder, environment, own)
        folders = [work.folder, *((work.folder / each.place).parent for each in scorer.scripts)] if scorer else []
        modules = scorer.modules if scorer else []
        values = (str(workspace.folder), str(work.folder), list(map(os.path.realpath, folders)), modules, sources_file)
        (own / "sitecustomize.py").write_text(f"{_PYTHON_HOOK}\ncustomize{values!a}")
        python_path = os.pathsep.join(filter(None, [str(own), environment.get("PYTHONPATH")]))
        return environment | {"PYTHONPATH": python_path, "PWD": str(work.folder)}

    def _running(
        self, name: str, command: list[str], work: _Work, environment: dict[str, str], output: Path
    ) -> contextlib.AbstractAsyncContextManager[Child]:
        work.output.touch()
        errors = self._logs / f"{name}.err" if self._harness.log_folder else None
        return running_child(command, work.folder, environment, output, errors)

    async def _wait_for(self, child: Child) -> None:
        with contextlib.ExitStack() as stack:
            if not self._harness.log_folder:
                stack.callback(asyncio.create_task(echo(self._work.output)).cancel)
            if not await self._episode.ends_in_time(child.wait(), self._harness.time_limit):
                await self._episode.run_out_of_time()
                await child.kill()

    async def _score(self, scorer: Scorer, work: _Work, name: str = "reward") -> _Scored:
        """Run the reward command. `name` is that of its logs.

        Its text and the row may hold the answer, and its output is the reward. So none lies where a policy would look.
        """
        workspace = self._harness.workspace
        if workspace.tasks_file and not self._harness.is_in_place and scorer.mentions(workspace.tasks_file.name):
            workspace.link_tasks_file(work.folder)
        with contextlib.ExitStack() as files:
            command = files.enter_context(scorer.as_before(workspace, work.folder))
            sources = scorer.python_sources(work.folder)
            sources_file = files.enter_context(unlisted_file(ascii(sources))) if sources else ""
            environment = await asyncio.to_thread(self._new_environment, work, scorer, sources_file) | {
                "TOKENTAPE_OUTPUT": str(work.output),
                "TOKENTAPE_HARNESS_HOME": work.home,
                "TOKENTAPE_EXIT_STATUS": "" if work.status is None else str(work.status),
            }
            if self._harness.row:
                environment["TOKENTAPE_TASK_FILE"] = files.enter_context(unlisted_file(json.dumps(self._harness.row)))
            script = files.enter_context(unlisted_file(command))
            output = Path(files.enter_context(unlisted_file("")))
            async with self._running(name, ["sh", script], work, environment, output) as child:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(child.wait(), self._harness.reward_time_limit)
            printed = await asyncio.to_thread(output.read_bytes)
        if self._harness.log_folder:
            with contextlib.suppress(OSError):
                (self._logs / f"{name}.out").write_bytes(printed)
        return _scored(child.status, printed.decode("utf-8-sig", errors="replace"))

    def _score_in(self, scored: _Scored) -> Json | None:
        if scored.status is None:  # The policy may have left tests that never end.
            self._session.truncate("reward_time_limit")
            return {"reward": 0}
        if scored.score is None:
            self._session.abort(scored.failure)
            if self._work.status is None:  # Its outcome was settled at the time limit.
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
