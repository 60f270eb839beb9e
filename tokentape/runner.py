"""Runs a harness in each session of a group, and scores it."""

import asyncio
import contextlib
import math
import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from recorder.errors import TokentapeError
from tokentape.processes import Child, child, echo
from tokentape.terminal import console

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Plan:
    command: list[str]
    group: str
    n: int
    reward_command: str | None
    time_limit: float | None
    workspace: Path | None
    jobs: int
    settings: Json
    url: str
    admin_key: str | None


async def run_group(plan: Plan) -> bool:
    """Whether any session was not aborted."""
    main = asyncio.current_task()
    assert main
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, main.cancel)
    group, slots = f"{plan.group}-{secrets.token_hex(4)}", asyncio.Semaphore(plan.jobs)
    headers = {"Authorization": f"Bearer {plan.admin_key}"} if plan.admin_key else {}
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        # All are created first, so that an export made meanwhile sees open members and holds the group back.
        sessions = [await _ask(http, plan, "/sessions", plan.settings | {"group": group}) for _ in range(plan.n)]
        console.print(f"Group {group}")
        episodes = (_episode(http, plan, slots, index, session) for index, session in enumerate(sessions))
        endings = await asyncio.gather(*episodes, return_exceptions=True)
    for ending in endings:
        if isinstance(ending, BaseException):
            raise ending
    return any(ending != "aborted" for ending in endings)


async def _episode(http: httpx.AsyncClient, plan: Plan, slots: asyncio.Semaphore, index: int, session: Json) -> str:
    verdict = _aborted("the run was interrupted")
    try:
        async with slots, _scratch(plan) as (folder, scratch):
            identity = {"TOKENTAPE_SESSION_ID": session["id"], "TOKENTAPE_SESSION_INDEX": str(index)}
            verdict = await _play(http, plan, session, folder, scratch, _without_admin_key(plan) | identity)
    except OSError as error:
        verdict = _aborted(f"the harness couldn't be started: {error}")
    finally:
        done = await _ask(http, plan, f"/sessions/{session['id']}/finish", verdict)
        reward = "no reward" if done["reward"] is None else f"reward {done['reward']:g}"
        reason = f" ({done['reason']})" if done["reason"] else ""
        console.print(f"Session {done['id']}: {done['outcome']}{reason}, {reward}")
    return str(done["outcome"])


async def _play(
    http: httpx.AsyncClient, plan: Plan, session: Json, folder: Path | None, scratch: Path, environment: dict[str, str]
) -> Json:
    output = scratch / "output"
    async with child(plan.command, folder, _pointed_at(session, environment), output) as harness:
        echoing = asyncio.create_task(echo(output))
        try:
            status = await _wait_within_limit(http, plan, harness)
        finally:
            echoing.cancel()
        verdict: Json = {"hit_limit": True, "reason": "time_limit"} if status is None else {}
        if not plan.reward_command:
            return verdict
        # Scored before the harness's descendants are ended, since a server that it started may be what is scored.
        facts = {"TOKENTAPE_OUTPUT": str(output), "TOKENTAPE_EXIT_STATUS": "" if status is None else str(status)}
        return verdict | await _score(plan.reward_command, folder, environment | facts, scratch / "reward")


async def _wait_within_limit(http: httpx.AsyncClient, plan: Plan, harness: Child) -> int | None:
    """The exit status, or None if it had to be killed. Time in which the gateway was paused is given back."""
    seconds, paused = plan.time_limit, (await _ask(http, plan, "/policy"))["paused_seconds"]
    while (status := await harness.wait(seconds)) is None:
        before, paused = paused, (await _ask(http, plan, "/policy"))["paused_seconds"]
        if not (seconds := paused - before):
            await harness.kill()
            break
    return status


async def _score(command: str, folder: Path | None, environment: dict[str, str], output: Path) -> Json:
    async with child(["sh", "-c", command], folder, environment, output) as scorer:
        status = await scorer.wait()
    if status:
        return _aborted(f"the reward command exited with status {status}")
    last_line = (await asyncio.to_thread(output.read_text, errors="replace")).strip().rpartition("\n")[2]
    with contextlib.suppress(ValueError):
        if math.isfinite(reward := float(last_line)):
            return {"reward": reward}
    return _aborted(f"the reward command ended on {last_line[:80]!r}, which is not a finite number")


def _aborted(reason: str) -> Json:
    return {"outcome": "aborted", "reason": reason}


@contextlib.asynccontextmanager
async def _scratch(plan: Plan) -> AsyncIterator[tuple[Path | None, Path]]:
    """The folder to run in, and one for our own files."""
    with tempfile.TemporaryDirectory(prefix="tokentape-", ignore_cleanup_errors=True) as name:
        scratch, copy = Path(name), Path(name, "workspace")
        if plan.workspace:
            await asyncio.to_thread(shutil.copytree, plan.workspace, copy, symlinks=True)
        yield copy if plan.workspace else None, scratch


def _without_admin_key(plan: Plan) -> dict[str, str]:
    return {name: v for name, v in os.environ.items() if name != "TOKENTAPE_ADMIN_KEY" and v != plan.admin_key}


def _pointed_at(session: Json, environment: dict[str, str]) -> dict[str, str]:
    """Only the harness gets these. A judge that the reward command calls must not be recorded as the policy."""
    url, key = session["base_url"], session["api_key"]
    return {name: value for name, value in environment.items() if name != "ANTHROPIC_AUTH_TOKEN"} | {
        "OPENAI_BASE_URL": url,
        "OPENAI_API_BASE": url,
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": key,
    }


async def _ask(http: httpx.AsyncClient, plan: Plan, path: str, body: Json | None = None) -> Json:
    try:
        response = await http.request("GET" if body is None else "POST", plan.url.rstrip("/") + path, json=body)
        answer: Json = response.json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise TokentapeError(f"No gateway answers at {plan.url} ({error}). Start one with tokentape serve.") from None
    if response.is_error:
        raise TokentapeError(f"The gateway answered {response.status_code}: {answer.get('error', {}).get('message')}")
    return answer
