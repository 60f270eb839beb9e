"""Runs a harness in one session, scores it, and finishes the session."""

import asyncio
import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from gateway.options import Scoring, explain
from recorder.terms import Outcome, Reason
from tokentape.processes import Child, echo, running_child
from tokentape.runs.ending import Ending
from tokentape.terminal import warn_once
from trainer_bridge.adapters.harness_settings import claude_code_variables
from trainer_bridge.client.control import Control, Json, Unacceptable
from trainer_bridge.client.time_limit import TIME_LIMIT, wait_for_time_limit

_OUT_OF_TIME = {"hit_limit": True, "reason": TIME_LIMIT}
_SHELLS_SIGNAL_BASE = 128


@dataclass(frozen=True, slots=True, kw_only=True)
class Harness:
    """A program to run in sessions, and how to score it. `tokentape run --help` describes the fields.

    Attributes:
        admin_key: What has to be kept out of its environment.
        not_copied: The run's own folders, which a copy of the workspace leaves out if they lie in it.
        row: The task's row, if it is one of a dataset.
    """

    command: list[str]
    reward_command: str | None
    time_limit: float | None
    workspace: Path | None
    abort_on_exit: Collection[int]
    admin_key: str | None
    not_copied: Collection[Path]
    row: Json | None = None


def warn_of_shared_folder(harness: Harness, jobs: int) -> None:
    """Warn if several runs of a harness would work in one folder at once."""
    if jobs > 1 and not harness.workspace:
        warn_once(
            f"Up to {jobs} sessions will run in this folder at once, where each can change what another is scored on. "
            "--workspace gives each a copy of its own."
        )


@dataclass(slots=True)
class HarnessRun:
    """One run of a harness, in the session that is member number `index` of its group.

    With a `log_folder`, all that the harness and the reward command print is kept there. Otherwise it goes to the
    terminal. With `retry`, an abort leaves the session's place in its group to another.
    """

    harness: Harness
    control: Control
    session: Json
    index: int
    log_folder: Path | None = None
    retry: bool = False
    _is_out_of_time: bool = False
    _metadata: Json = field(default_factory=dict)

    async def play_and_finish(self, slot: AbstractAsyncContextManager[object] | None = None) -> Ending:
        """Wait for the `slot`, if there is one, and play the episode. The session is finished whatever happens."""
        try:
            async with slot or contextlib.nullcontext():
                with tempfile.TemporaryDirectory(prefix="tokentape-", ignore_cleanup_errors=True) as scratch:
                    verdict = await self._play(Path(scratch))
        except OSError as error:
            verdict = _aborted(f"the harness couldn't be started: {error}")
        except BaseException:
            await self._finish(_aborted("the run was interrupted") | {"interrupted": True}, is_brief=True)
            raise
        if "metadata" in verdict:
            with contextlib.suppress(Unacceptable):
                return await self._finish(verdict)
            # It often quotes the policy, which mustn't escape its reward by writing more than can be sent.
            warn_once("A reward command's object was refused, and is sent again without its metadata.")
            del verdict["metadata"]
        try:
            return await self._finish(verdict)
        except Unacceptable as refusal:
            return await self._finish(_aborted(f"the reward command's object was refused: {refusal}"))

    async def _finish(self, verdict: Json, *, is_brief: bool = False) -> Ending:
        why_unscored = None
        if verdict.get("interrupted") and self._is_out_of_time:
            verdict = {"interrupted": True}  # Its outcome and reason stand, and its group is given up.
        elif verdict.get("outcome") == Outcome.ABORTED and self._is_out_of_time:
            # Its outcome was settled at the time limit. Without a reward, it trains no more than an abort does.
            why_unscored = verdict["reason"]
            self._metadata["why_unscored"] = why_unscored
            verdict = _OUT_OF_TIME
        verdict = verdict | {"retry": self.retry, "metadata": verdict.get("metadata", {}) | self._metadata}
        finished = await self.control.finish_session(self.session["id"], verdict, is_brief=is_brief)
        outcome = Outcome(finished["outcome"])
        return Ending(finished["id"], outcome, finished["reason"], finished["reward"], self.log_folder, why_unscored)

    async def _play(self, scratch: Path) -> Json:
        folder = await self._copy_workspace(scratch)
        environment = self._environment()
        if self.log_folder:
            self.log_folder.mkdir(parents=True, exist_ok=True)
        output, errors = self._log_files("harness", scratch)
        harness_environment = _pointed_at(self.session, environment)
        async with running_child(self.harness.command, folder, harness_environment, output, errors) as harness:
            status = await self._watch(harness, output)
            self._metadata["exit_status"] = status
            if status and _is_listed(status, self.harness.abort_on_exit):
                return _aborted(_exit_reason(status))
            verdict: Json = {}
            if status and await self._has_met_trouble():
                # With `hit_limit` the gateway aborts the session only if its own trouble explains the ending. With
                # `agent_failed` it would abort it anyway, and a policy can make its harness fail.
                verdict = {"hit_limit": True, "reason": _exit_reason(status)}
            # Scored before the harness's descendants are ended, since a server that it started may be what is scored.
            if self.harness.reward_command:
                _restore(output, folder or scratch)
                environment["TOKENTAPE_OUTPUT"] = str(output)
                environment["TOKENTAPE_EXIT_STATUS"] = "" if status is None else str(status)
                if self.harness.row:
                    environment["TOKENTAPE_TASK_FILE"] = _written(self.harness.row, scratch)
                scorers_files = self._log_files("reward", scratch)
                verdict |= await _score(self.harness.reward_command, folder, environment, *scorers_files)
            return verdict

    def _log_files(self, program: str, scratch: Path) -> tuple[Path, Path | None]:
        """Where a program's standard output goes, and its standard error unless that goes to the terminal."""
        if self.log_folder:
            return self.log_folder / f"{program}.out", self.log_folder / f"{program}.err"
        return scratch / f"{program}.out", None

    async def _has_met_trouble(self) -> bool:
        """Tell whether the session was kept waiting, or a request of its failed through no fault of the policy's."""
        clock = await self.control.clock(self.session["id"])
        if clock.uncharged_seconds > 0:
            return True
        trajectory = await self.control.trajectory(self.session["id"])
        return any(reason in trajectory.counters for reason in Reason if reason.outcome is Outcome.ABORTED)

    async def _copy_workspace(self, scratch: Path) -> Path | None:
        def own_folders(parent: str, _: list[str]) -> list[str]:
            return [folder.name for folder in self.harness.not_copied if folder.parent == Path(parent)]

        if not self.harness.workspace:
            return None
        copy = scratch / "workspace"
        await asyncio.to_thread(shutil.copytree, self.harness.workspace, copy, symlinks=True, ignore=own_folders)
        return copy

    def _environment(self) -> dict[str, str]:
        """The variables of both the harness and the reward command. None holds the admin key, under any name."""
        environment = {name: value for name, value in os.environ.items() if value != self.harness.admin_key}
        environment.pop("TOKENTAPE_ADMIN_KEY", None)
        environment["TOKENTAPE_SESSION_ID"] = self.session["id"]
        environment["TOKENTAPE_SESSION_INDEX"] = str(self.index)
        if self.harness.row:
            environment["TOKENTAPE_TASK_ID"] = self.harness.row["id"]
        return environment

    async def _watch(self, harness: Child, output: Path) -> int | None:
        if self.log_folder:
            return await self._wait_within_limit(harness)
        echoing = asyncio.create_task(echo(output))
        try:
            return await self._wait_within_limit(harness)
        finally:
            echoing.cancel()

    async def _wait_within_limit(self, harness: Child) -> int | None:
        """The harness's exit status, or None if it ran out of time and was killed."""
        time_limit = self.harness.time_limit
        if time_limit is None:
            return await harness.wait()
        exiting = asyncio.create_task(harness.wait())
        running_out = asyncio.create_task(wait_for_time_limit(self.control, self.session["id"], time_limit))
        try:
            await asyncio.wait([exiting, running_out], return_when=asyncio.FIRST_COMPLETED)
            if exiting.done():
                return exiting.result()
            running_out.result()  # Raises if the gateway couldn't be asked.
            # The gateway judges the requests as they stand at the limit. After the kill it would see only hang-ups.
            self._is_out_of_time = True
            await self._finish(_OUT_OF_TIME)
            await harness.kill()
            return None
        finally:
            exiting.cancel()
            running_out.cancel()


def _restore(output: Path, folder: Path) -> None:
    """Make anew what scoring needs. A policy that has deleted it would otherwise escape as an abort."""
    folder.mkdir(parents=True, exist_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.touch()


def _written(row: Json, scratch: Path) -> str:
    """Put the row into a new file. It may hold the answer, so this is done only once the harness has ended."""
    with tempfile.NamedTemporaryFile("w", dir=scratch, suffix=".json", delete=False) as file:
        json.dump(row, file)
    return file.name


async def _score(
    command: str, folder: Path | None, environment: dict[str, str], output: Path, errors: Path | None
) -> Json:
    """Run the reward command. Its last line is the reward, or an object with its parts. A failure is an abort."""
    async with running_child(["sh", "-c", command], folder, environment, output, errors) as scorer:
        status = await scorer.wait()
    if status:
        return _aborted(f"the reward command exited with status {status}")
    printed = await asyncio.to_thread(output.read_text, "utf-8-sig", errors="replace")
    last_line = printed.strip().rpartition("\n")[2]
    if last_line.startswith("{"):
        return _score_with_parts(last_line)
    with contextlib.suppress(ValueError):
        return Scoring.model_validate({"reward": float(last_line)}).model_dump(exclude_unset=True)
    return _aborted(f"the reward command ended on {last_line[:80]!r}, which is not a finite number")


def _score_with_parts(line: str) -> Json:
    try:
        fields = json.loads(line)
        # Whether the metadata can be kept is for the gateway to say, and costs no reward.
        metadata = fields.pop("metadata") if isinstance(fields.get("metadata"), dict) else None
        score = Scoring.as_written(fields).model_dump(exclude_unset=True)
    except ValidationError as error:
        return _aborted(f"the reward command's object can't be used: {explain(error.errors())}")
    except (ValueError, RecursionError) as error:
        return _aborted(f"the reward command's last line isn't JSON: {error}")
    if score["reward"] is None:
        warn_once("A reward command printed an object without a reward. Its session trains nothing without one.")
    if metadata:
        score["metadata"] = metadata
    return score


def _is_listed(status: int, statuses: Collection[int]) -> bool:
    """A death by a signal is listed as a shell reports it, such as 137 for SIGKILL."""
    if status < 0:
        status = _SHELLS_SIGNAL_BASE - status
    return status in statuses


def _exit_reason(status: int) -> str:
    if status < 0:
        return f"the harness was ended by signal {-status}"
    return f"the harness exited with status {status}"


def _aborted(reason: str) -> Json:
    return {"outcome": "aborted", "reason": reason[:1000]}


def _pointed_at(session: Json, environment: dict[str, str]) -> dict[str, str]:
    """The environment with the SDKs' variables set to the session, and Claude Code's unless the user has set them.

    Only the harness gets it. A judge that the reward command calls must not be recorded as the policy.
    """
    url = session["base_url"]
    key = session["api_key"]
    pointed = {
        **claude_code_variables(session.get("context_length"), os.environ),
        **environment,
        "OPENAI_BASE_URL": url,
        "OPENAI_API_BASE": url,
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": key,
    }
    pointed.pop("ANTHROPIC_AUTH_TOKEN", None)
    return pointed
