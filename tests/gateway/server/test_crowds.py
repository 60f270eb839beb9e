"""Each limit just under and far over, from many sessions at once, on a gateway process with little to spare."""

import asyncio
import gzip
import json
import resource
import subprocess
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp
import pytest

from gateway import limits
from gateway.process import raise_the_file_limit
from tests.gateway.server.test_limits import GZIP, body, padded, tool_nested, tools, values
from tests.support.engine import ScriptedEngine, Step
from tests.support.models import qwen3, tiny
from tests.support.processes import gateway_process
from tests.support.rig import Rig, assistant, until, user
from tests.support.sockets import wires

pytestmark = pytest.mark.slow

HELLO = [user("Hello.")]
CONTEXT = 32_000
MIB = 1 << 20
MEMORY_CAP = 600 * MIB  # Above what the process had when it started.
PEAK = 400 * MIB  # The bound that docs/operations.md states.


class Crowd:
    """Sends requests to a gateway process, and reads that process's memory."""

    def __init__(self, rig, pid, http):
        self.rig = rig
        self.pid = pid
        self.http = http

    def memory(self, kind):
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(kind))

    async def post(self, path, content, headers=None):
        """Gives the status. A body is sent in pieces, so that this process needn't copy it for each caller."""

        async def pieces():
            for start in range(0, len(content), MIB):
                yield memoryview(content)[start : start + MIB]

        headers = headers or {"Content-Length": str(len(content))}
        async with self.http.post(self.rig.url + path, data=pieces(), headers=headers) as response:
            await response.read()
            return response.status

    def turn(self, session_id, content, headers=None):
        return asyncio.create_task(self.post(f"/sessions/{session_id}/v1/chat/completions", content, headers))

    async def at_once(self, name, sessions, content, headers=None):
        """The statuses of one request from each of many sessions, while a bystander is served."""
        turns = [self.turn(f"{name}-{number}", content, headers) for number in range(sessions)]
        assert await self.turn(f"{name}-bystander", padded(0)) == 200
        return Counter(await asyncio.gather(*turns))

    async def outcome(self, session_id):
        return (await self.rig.control(f"/sessions/{session_id}/finish", reward=0))["outcome"]

    def hold_the_engine(self):
        gate = asyncio.Event()
        self.rig.engine.improvise = lambda _: Step(gate=gate)
        return gate


@asynccontextmanager
async def crowded_gateway(folder, *flags, model=qwen3, open_files=None):
    raise_the_file_limit()
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(ScriptedEngine(model().vocabulary, context_length=CONTEXT).serving())
        rig = Rig(stack, engine, folder)
        limit_files = open_files and partial(resource.setrlimit, resource.RLIMIT_NOFILE, (open_files, open_files))
        flags = ("--model", model().files.name, "--engine", engine.url, *flags)
        url, process = await stack.enter_async_context(
            gateway_process(folder, *flags, preexec_fn=limit_files, start=subprocess.Popen)
        )
        rig.attach(url)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        crowd = Crowd(rig, process.pid, http)
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (crowd.memory("VmData") + MEMORY_CAP,) * 2)
        yield crowd
        assert "Traceback" not in (folder / "gateway.log").read_text()


CHUNKED = {"Content-Type": "application/json"}

# How many sessions send it, what they send, and the status that each gets.
LARGE_BODIES = {
    "30_mb": (16, lambda: padded(30_000_000), None, 200),
    "30_mb_chunked": (6, lambda: padded(30_000_000), CHUNKED, 200),
    "30_mb_compressed": (6, lambda: gzip.compress(padded(30_000_000), 1), GZIP, 200),
    "body_under": (3, lambda: padded(limits.BODY_BYTES), None, 200),
    "body_over": (8, lambda: padded(2 * limits.BODY_BYTES), None, 413),
    "body_over_chunked": (4, lambda: padded(2 * limits.BODY_BYTES), CHUNKED, 413),
    "body_over_compressed": (4, lambda: gzip.compress(bytes(2 * limits.BODY_BYTES), 1), GZIP, 413),
}
OTHER_LIMITS = {
    "head_under": (16, lambda: padded(0), {"X-Padding": "a" * (limits.HEAD_BYTES - 1000)}, 200),
    "values_under": (8, lambda: values(limits.JSON_VALUES - 10), None, 200),
    "values_over": (8, lambda: values(10 * limits.JSON_VALUES), None, 413),
    "messages_over": (8, lambda: body(messages=[user("")] * 5 * limits.MESSAGES), None, 413),
    "messages_under": (4, lambda: body(messages=[user("")] * limits.MESSAGES), None, 400),  # They overflow the context.
    "tools_under": (4, lambda: tools(limits.TOOLS), None, 400),
    "tools_over": (8, lambda: tools(10 * limits.TOOLS), None, 413),
    "nesting_under": (16, lambda: tool_nested(limits.NESTING), None, 200),
    "nesting_over": (16, lambda: tool_nested(100_000), None, 400),
    "stop_under": (16, lambda: body(messages=HELLO, stop=["a" * limits.STOP_STRING_CHARACTERS] * 16), None, 200),
    "stop_over": (8, lambda: body(messages=HELLO, stop="a" * 5_000_000), None, 400),
    "prompt_under": (16, lambda: body(messages=[user(" a" * (CONTEXT - 100))]), None, 200),
    "prompt_over": (8, lambda: body(messages=[user(" a" * 5_000_000)]), None, 400),
}


@pytest.mark.timeout(360)
@pytest.mark.parametrize("requests", [LARGE_BODIES, OTHER_LIMITS], ids=["large_bodies", "other_limits"])
async def test_many_sessions_at_each_limit_on_a_request_stay_within_the_bound_on_memory(tmp_path, requests):
    async with crowded_gateway(tmp_path) as crowd:
        at_rest = crowd.memory("VmRSS")
        Path(f"/proc/{crowd.pid}/clear_refs").write_text("5")  # noqa: ASYNC240  This starts the peak anew.
        for name, (sessions, make, headers, status) in requests.items():
            assert (name, await crowd.at_once(name, sessions, make(), headers)) == (name, {status: sessions})
        assert crowd.memory("VmHWM") - at_rest < PEAK


async def test_millions_of_spaces_that_fit_the_context_take_little_more_memory_than_their_body(tmp_path):
    async with crowded_gateway(tmp_path) as crowd:
        at_rest = crowd.memory("VmRSS")
        Path(f"/proc/{crowd.pid}/clear_refs").write_text("5")  # noqa: ASYNC240
        assert await crowd.turn("spaces", body(messages=[user("a" + " " * 4_000_000 + "b")])) == 200
        assert crowd.memory("VmHWM") - at_rest < 80 * MIB


async def test_refusals_leave_no_memory_behind_and_a_flood_meets_its_own_limit(tmp_path):
    async with crowded_gateway(tmp_path) as crowd:
        at_rest = crowd.memory("VmRSS")
        for number in range(30):
            assert await crowd.turn("refused", body(messages=[user(f"{number}" + " a" * 5_000_000)])) == 400
        too_large = b" " * 10 * limits.CONTROL_BODY_BYTES
        assert await asyncio.gather(*(crowd.post("/sessions", too_large, CHUNKED) for _ in range(16))) == [413] * 16
        with wires() as connect:
            endless_heads = [await connect(crowd.rig.url) for _ in range(64)]
            for wire in endless_heads:
                wire.send(b"GET /health HTTP/1.1\r\nX-Padding: " + b"a" * 2 * limits.HEAD_BYTES)
            for wire in endless_heads:
                await wire.until_closed()
        await until(lambda: crowd.memory("VmRSS") < at_rest + 60 * MIB)

        just_under = json.dumps({"metadata": {"a": "a" * (limits.CONTROL_BODY_BYTES - 100)}}).encode()
        assert await asyncio.gather(*(crowd.post("/sessions", just_under) for _ in range(16))) == [201] * 16
        gate = crowd.hold_the_engine()
        floods = [crowd.turn(name, padded(0)) for name in "ab" for _ in range(limits.SESSION_REQUESTS + 50)]
        await until(lambda: sum(turn.done() for turn in floods) == 100)
        gate.set()
        assert Counter(await asyncio.gather(*floods)) == {200: 2 * limits.SESSION_REQUESTS, 503: 100}


async def test_floods_under_a_limit_of_1024_open_files_cost_only_their_own_sessions(tmp_path):
    async with crowded_gateway(tmp_path, "--max-running-turns", 200, model=tiny, open_files=1024) as crowd:
        engine = crowd.rig.engine
        gate = crowd.hold_the_engine()
        flood = [crowd.turn("flood", padded(0)) for _ in range(210)]
        choices = [crowd.turn("choices", body(messages=HELLO, n=128)) for _ in range(9)]
        await until(lambda: len(engine.log) == 200 and sum(turn.done() for turn in choices) == 7)
        bystander = crowd.turn("bystander", padded(0))
        await asyncio.sleep(0.2)
        gate.set()
        assert await bystander == 200
        assert set(await asyncio.gather(*flood)) == {200, 503}
        assert Counter(await asyncio.gather(*choices)) == {200: 2, 503: 7}
        assert [await crowd.outcome(name) for name in ("flood", "choices", "bystander")] == ["completed"] * 3

        # Twelve floods want more sockets than there are, during a pause that only a new connection can end.
        await crowd.rig.control("/policy/pause")
        floods = [crowd.turn(f"flood-{number % 12}", padded(0)) for number in range(1200)]
        await until(lambda: sum(turn.done() for turn in floods) > 1200 - 555, seconds=60)
        bystander = crowd.turn("second-bystander", padded(0))
        with wires() as connect:
            trainer = await connect(crowd.rig.url)
            trainer.begin("/policy/resume", 0)
            assert await trainer.status() == 200
        assert await bystander == 200
        assert set(await asyncio.gather(*floods)) == {200, 503}

        with wires() as connect:
            for first_bytes in (b"", b"GET /") * 1000:
                (await connect(crowd.rig.url)).send(first_bytes)
            newcomer = await connect(crowd.rig.url)
            newcomer.begin("/sessions/newcomer/v1/chat/completions", len(padded(0)), padded(0))
            assert await newcomer.status() == 200


async def test_more_sessions_than_sockets_wait_and_are_all_served(tmp_path):
    async with crowded_gateway(tmp_path, "--max-open-sessions", 300, model=tiny, open_files=256) as crowd:
        assert await crowd.at_once("crowd", 299, padded(0)) == {200: 299}
        assert set(await asyncio.gather(*(crowd.post("/sessions", b"{}") for _ in range(300)))) == {503}

        async def finish_all(reward):
            content = json.dumps({"reward": reward}).encode()
            return set(await asyncio.gather(*(crowd.post(f"/sessions/crowd-{n}/finish", content) for n in range(16))))

        assert await finish_all(1e300) == {400}
        assert await finish_all(1e30) == {200}


async def test_a_pause_that_holds_more_requests_than_there_are_files_can_be_ended_and_scores_none_of_them(tmp_path):
    async with crowded_gateway(tmp_path, model=tiny, open_files=1024) as crowd:
        assert await crowd.at_once("held", 600, padded(0)) == {200: 600}
        await crowd.rig.control("/policy/pause")
        more = body(messages=[*HELLO, assistant("Done."), user("More.")])
        turns = [crowd.turn(f"held-{number}", more) for number in range(600)]
        await until(lambda: sum(turn.done() for turn in turns) >= 600 - 523, seconds=60)
        with wires() as connect:
            trainer = await connect(crowd.rig.url)
            trainer.begin("/policy/resume", 0)
            assert await trainer.status() == 200
        statuses = await asyncio.gather(*turns)
        assert Counter(statuses) == {200: 523, 503: 77}
        assert await crowd.outcome(f"held-{statuses.index(503)}") == "aborted"


async def test_sessions_meet_their_limit_on_forks_side_by_side(tmp_path):
    async def fork_to_the_limit(crowd, name):
        for n in (*[128] * 7, limits.SESSION_FORKS + 1 - 7 * 128):
            assert await crowd.turn(name, body(messages=HELLO, n=n)) == 200
        assert await crowd.turn(name, body(messages=[*HELLO, assistant("Done."), user("More.")])) == 200
        assert await asyncio.gather(*(crowd.turn(name, body(messages=HELLO, n=128)) for _ in range(2))) == [400] * 2
        return await crowd.outcome(name)

    async with crowded_gateway(tmp_path, model=tiny, open_files=1024) as crowd:
        assert await asyncio.gather(*(fork_to_the_limit(crowd, name) for name in "abc")) == ["truncated"] * 3
