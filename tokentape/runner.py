"""Runs a harness in each session of a group, and scores it."""

import asyncio
import contextlib
import os
import secrets
import shutil
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from gateway.options import Scoring, explain
from recorder.terms import Outcome, Reason
from tokentape.processes import Child, echo, running_child
from tokentape.terminal import console
from trainer_bridge.client.control import Control, Json, Unacceptable
from trainer_bridge.client.time_limit import TIME_LIMIT, wait_for_time_limit

_CONTROL_TIMEOUT = 60
_OUT_OF_TIME = {"hit_limit": True, "reason": TIME_LIMIT}


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What `tokentape run` was asked to do. Its `--help` describes each field."""

    command: list[str]
    group: str
    group_size: int
    reward_command: str | None
    time_limit: float | None
    workspace: Path | None
    jobs: int
    session_options: Json
    url: str
    admin_key: str | None


async def run_group(plan: Plan) -> bool:
    """Create the group's sessions, run and score the harness in each, and tell whether any was not aborted.

    SIGINT and SIGTERM cancel the run, which aborts the sessions that have not ended.
    """
    _cancel_on_signals()
    group = f"{plan.group}-{secrets.token_hex(4)}"
    options = plan.session_options | {"group": group, "group_size": plan.group_size}
    slots = asyncio.Semaphore(plan.jobs)
    control = Control(plan.url, plan.admin_key, timeout=_CONTROL_TIMEOUT, waits_for_start=False)
    try:
        sessions = [await control.create_session(options) for _ in range(plan.group_size)]
        console.print(f"Group {group}")
        runs = [_HarnessRun(plan, control, session, index) for index, session in enumerate(sessions)]
        endings = await asyncio.gather(*(run.play_and_finish(slots) for run in runs), return_exceptions=True)
    finally:
        await control.close()
    for ending in endings:
        if isinstance(ending, BaseException):
            raise ending
    return any(endings)


def _cancel_on_signals() -> None:
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)


@dataclass(slots=True)
class _HarnessRun:
    """One run of the harness, in the session that is member number `index` of the group."""

    plan: Plan
    control: Control
    session: Json
    index: int
    _is_out_of_time: bool = False

    async def play_and_finish(self, slots: asyncio.Semaphore) -> bool:
        """Wait for a slot, play the episode, and tell whether it survived. The session is finished whatever happens."""
        try:
            async with slots:
                with tempfile.TemporaryDirectory(prefix="tokentape-", ignore_cleanup_errors=True) as scratch:
                    verdict = await self._play(Path(scratch))
        except OSError as error:
            verdict = _aborted(f"the harness couldn't be started: {error}")
        except BaseException:
            await self._finish(_aborted("the run was interrupted") | {"interrupted": True}, is_brief=True)
            raise
        try:
            return await self._finish(verdict)
        except Unacceptable as refusal:
            return await self._finish(_aborted(f"the reward command's object was refused: {refusal}"[:1000]))

    async def _finish(self, verdict: Json, *, is_brief: bool = False) -> bool:
        """Finish the session, print how it ended, and tell whether it survived."""
        is_spoiled = verdict.get("outcome") == Outcome.ABORTED
        if is_spoiled and self._is_out_of_time:
            # Its outcome was settled at the time limit. Without a reward, it trains no more than an abort does.
            console.print(f"Session {self.session['id']} gets no reward: {verdict['reason']}.")
            verdict = _OUT_OF_TIME
        finished = await self.control.finish_session(self.session["id"], verdict, is_brief=is_brief)
        _print_ending(finished)
        return not is_spoiled and finished["outcome"] != Outcome.ABORTED

    async def _play(self, scratch: Path) -> Json:
        folder = await self._copy_workspace(scratch)
        environment = self._environment()
        output = scratch / "output"
        if self.index >= self.plan.jobs:
            # It has waited for its slot. If the gateway is restarting by now, the harness would find the port shut.
            await self.control.clock(self.session["id"])
        async with running_child(self.plan.command, folder, _pointed_at(self.session, environment), output) as harness:
            echoing = asyncio.create_task(echo(output))
            try:
                status = await self._wait_within_limit(harness)
            finally:
                echoing.cancel()
            verdict: Json = {}
            if status and await self._has_met_trouble():
                # With `hit_limit` the gateway aborts the session only if its own trouble explains the ending. With
                # `agent_failed` it would abort it anyway, and a policy can make its harness fail.
                verdict = {"hit_limit": True, "reason": _exit_reason(status)}
            # Scored before the harness's descendants are ended, since a server that it started may be what is scored.
            if self.plan.reward_command:
                environment["TOKENTAPE_OUTPUT"] = str(output)
                environment["TOKENTAPE_EXIT_STATUS"] = "" if status is None else str(status)
                verdict |= await _score(self.plan.reward_command, folder, environment, scratch / "reward")
            return verdict

    async def _has_met_trouble(self) -> bool:
        """Tell whether the session was kept waiting, or a request of its failed through no fault of the policy's."""
        clock = await self.control.clock(self.session["id"])
        if clock.uncharged_seconds > 0:
            return True
        trajectory = await self.control.trajectory(self.session["id"])
        return any(reason in trajectory.counters for reason in Reason if reason.outcome is Outcome.ABORTED)

    async def _copy_workspace(self, scratch: Path) -> Path | None:
        if not self.plan.workspace:
            return None
        copy = scratch / "workspace"
        await asyncio.to_thread(shutil.copytree, self.plan.workspace, copy, symlinks=True)
        return copy

    def _environment(self) -> dict[str, str]:
        """The variables of both the harness and the reward command. None holds the admin key, under any name."""
        environment = {name: value for name, value in os.environ.items() if value != self.plan.admin_key}
        environment.pop("TOKENTAPE_ADMIN_KEY", None)
        environment["TOKENTAPE_SESSION_ID"] = self.session["id"]
        environment["TOKENTAPE_SESSION_INDEX"] = str(self.index)
        return environment

    async def _wait_within_limit(self, harness: Child) -> int | None:
        """The harness's exit status, or None if it ran out of time and was killed."""
        if self.plan.time_limit is None:
            return await harness.wait()
        exiting = asyncio.create_task(harness.wait())
        running_out = asyncio.create_task(wait_for_time_limit(self.control, self.session["id"], self.plan.time_limit))
        try:
            await asyncio.wait([exiting, running_out], return_when=asyncio.FIRST_COMPLETED)
            if exiting.done():
                return exiting.result()
            running_out.result()  # Raises if the gateway couldn't be asked.
            # The gateway judges the requests as they stand at the limit. After the kill it would see only hang-ups.
            self._is_out_of_time = True
            await self.control.finish_session(self.session["id"], _OUT_OF_TIME)
            await harness.kill()
            return None
        finally:
            exiting.cancel()
            running_out.cancel()


async def _score(command: str, folder: Path | None, environment: dict[str, str], output: Path) -> Json:
    """Run the reward command. Its last line is a number or a JSON object. If it fails, the session is aborted."""
    async with running_child(["sh", "-c", command], folder, environment, output) as scorer:
        status = await scorer.wait()
    if status:
        return _aborted(f"the reward command exited with status {status}")
    printed = await asyncio.to_thread(output.read_text, errors="replace")
    last_line = printed.strip().rpartition("\n")[2]
    if last_line.startswith("{"):
        return _score_with_parts(last_line)
    with contextlib.suppress(ValueError):
        return Scoring.model_validate({"reward": float(last_line)}).model_dump(exclude_unset=True)
    return _aborted(f"the reward command ended on {last_line[:80]!r}, which is not a finite number")


def _score_with_parts(line: str) -> Json:
    try:
        return Scoring.model_validate_json(line).model_dump(exclude_unset=True)
    except ValidationError as error:
        return _aborted(f"the reward command's object can't be used: {explain(error.errors())}"[:1000])


def _exit_reason(status: int) -> str:
    if status < 0:
        return f"the harness was ended by signal {-status}"
    return f"the harness exited with status {status}"


def _aborted(reason: str) -> Json:
    return {"outcome": "aborted", "reason": reason}


def _pointed_at(session: Json, environment: dict[str, str]) -> dict[str, str]:
    """The environment with the SDKs' variables set to the session.

    Only the harness gets it. A judge that the reward command calls must not be recorded as the policy.
    """
    url = session["base_url"]
    key = session["api_key"]
    pointed = environment | {
        "OPENAI_BASE_URL": url,
        "OPENAI_API_BASE": url,
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": key,
    }
    pointed.pop("ANTHROPIC_AUTH_TOKEN", None)
    return pointed


def _print_ending(finished: Json) -> None:
    reward = "no reward" if finished["reward"] is None else f"reward {finished['reward']:g}"
    reason = f" ({finished['reason']})" if finished["reason"] else ""
    console.print(f"Session {finished['id']}: {finished['outcome']}{reason}, {reward}")
