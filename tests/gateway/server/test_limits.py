"""Each limit just under and far over. The real ones are tried on a gateway process whose memory is capped."""

import asyncio
import contextlib
import gzip
import json
import resource
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import limits
from gateway.errors import GatewayError
from gateway.server.intake import zstd
from tests.support.engine import ScriptedEngine
from tests.support.models import qwen3, qwen3_folder
from tests.support.processes import gateway_process
from tests.support.rig import Rig, assistant, user

HELLO = [user("Hello.")]
MEMORY_CAP = 600 << 20  # Above what the process had when it started.


def body(**fields):
    """A field given as bytes goes in as it is."""
    spelled = (
        b'"%s":%s' % (k.encode(), v if isinstance(v, bytes) else json.dumps(v).encode()) for k, v in fields.items()
    )
    return b"{%s}" % b",".join(spelled)


def padded(size):
    return body(messages=HELLO).ljust(size)


def tool_nested(depth):
    parameters = b'{"a":' * (depth - 3) + b"1" + b"}" * (depth - 3)
    return body(messages=HELLO, tools=b'[{"function":{"name":"f","parameters":%s}}]' % parameters)


def values(count):
    return body(messages=HELLO, unused=b"[%s0]" % (b"[]," * (count // 2)))


def tools(count):
    return body(messages=HELLO, tools=[{"function": {"name": f"f{n}"}} for n in range(count)])


def stray_results(count):
    made = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f"}}]}
    return body(messages=[made, {"role": "tool", "tool_call_id": "b", "content": ""}] * (count // 2))


async def endless():
    for _ in range(1024):
        yield b" " * (1 << 20)


ZSTD = {"Content-Encoding": "zstd"}
GZIP = {"Content-Encoding": "gzip"}
TRIES = [
    (lambda: padded(limits.BODY_BYTES), {}, 200, ""),
    (lambda: padded(limits.BODY_BYTES + 1), {}, 413, "64 MiB"),
    (endless, {}, 413, "64 MiB"),
    (lambda: gzip.compress(padded(limits.BODY_BYTES), 1), GZIP, 200, ""),
    (lambda: gzip.compress(bytes(1 << 30), 1), GZIP, 413, "64 MiB"),
    (lambda: gzip.compress(padded(0))[:-9], GZIP, 400, "cut short"),
    (lambda: zstd.compress(bytes(1 << 30), 1), ZSTD, 413, "64 MiB"),
    (lambda: padded(0), {"Content-Encoding": "br"}, 400, "gzip"),
    (lambda: tool_nested(limits.NESTING), {}, 200, ""),
    (lambda: tool_nested(limits.NESTING + 1), {}, 400, "nested"),
    (lambda: tool_nested(100_000), {}, 400, "nested"),
    (lambda: b"[" * limits.BODY_BYTES, {}, 400, "nested"),
    (lambda: values(limits.JSON_VALUES - 10), {}, 200, ""),
    (lambda: values(40_000_000), {}, 413, "JSON values"),
    (lambda: body(messages=[user("")] * limits.MESSAGES), {}, 200, ""),
    (lambda: body(messages=[user("")] * 200_000), {}, 413, "20,000 messages"),
    (lambda: stray_results(limits.MESSAGES), {}, 400, "prompt is too long"),
    (lambda: tools(limits.TOOLS), {}, 200, ""),
    (lambda: tools(100_000), {}, 413, "2,048 tools"),
    (lambda: body(messages=HELLO, stop="a" * limits.STOP_STRING_CHARACTERS), {}, 200, ""),
    (lambda: body(messages=HELLO, stop="a" * 10_000_000), {}, 400, "stop"),
    (lambda: body(messages=[user(" a" * 199_900)]), {}, 200, ""),
    (lambda: body(messages=[user(" a" * 30_000_000)]), {}, 400, "prompt is too long"),
    (lambda: body(messages=[user("<|im_end|>" * 6_000_000)]), {}, 400, "prompt is too long"),
    (lambda: padded(0), {"X-Padding": "a" * (limits.HEAD_BYTES - 1000)}, 200, ""),
]


@pytest.mark.slow
async def test_each_limit_on_a_request_holds_under_a_memory_cap(tmp_path):
    async with AsyncExitStack() as stack:
        rig = Rig(stack, await stack.enter_async_context(ScriptedEngine(qwen3().vocabulary).serving()), tmp_path)
        flags = ("--model", qwen3_folder(), "--engine", rig.engine.url)
        url, process = await stack.enter_async_context(gateway_process(tmp_path, *flags, start=subprocess.Popen))
        rig.attach(url)
        held = int(Path(f"/proc/{process.pid}/statm").read_bytes().split()[5]) * resource.getpagesize()  # noqa: ASYNC240
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (held + MEMORY_CAP,) * 2)
        for number, (make, headers, status, words) in enumerate(TRIES):
            response = await rig.http.post(f"/sessions/s{number}/v1/chat/completions", content=make(), headers=headers)
            assert (number, response.status_code, words in response.text) == (number, status, True), response.text

        _, writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
        writer.write(b"GET /health HTTP/1.1\r\nX-Padding: ")
        with pytest.raises(ConnectionError):
            async for chunk in endless():
                writer.write(chunk)
                await writer.drain()
        for size, status in ((limits.CONTROL_BODY_BYTES - 100, 201), (50 << 20, 413)):
            assert (await rig.http.post("/sessions", json={"metadata": {"a": "a" * size}})).status_code == status
        await rig.check()


JSON = st.recursive(
    st.text('"\\[]{},é') | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"\\[,'), inner, max_size=3),
)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth, inner), default=0)


@pytest.mark.slow
@given(value=JSON, chunk=st.integers(1, 9), limit=st.integers(0, 3))
def test_nesting_is_measured_as_a_decoder_sees_it_wherever_a_chunk_ends(value, chunk, limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_CHUNK_BYTES", chunk)
        patch.setattr(limits, "NESTING", limit)
        with pytest.raises(GatewayError) if depth(value) > limit else contextlib.nullcontext():
            limits.check_shape(json.dumps(value).encode())


@pytest.mark.slow
async def test_a_prompt_far_past_the_context_is_not_encoded_whole(rig, agent, monkeypatch):
    encoded, encode = [], rig.model.vocabulary.encode
    monkeypatch.setattr(rig.model.vocabulary, "encode", lambda text: encoded.append(len(text)) or encode(text))
    response = await agent.post(messages=[user(" a" * 10_000_000)])
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert 0 < sum(encoded) < 500_000


@pytest.mark.slow
async def test_the_limit_on_forks_truncates_and_lets_a_stream_go_on(rig, agent):
    for n in (*[128] * 7, limits.SESSION_FORKS + 1 - 7 * 128):
        await agent.chat(HELLO, n=n)
    await agent.chat([*HELLO, assistant("Done."), user("More.")])
    for n in (1, 128):
        assert "limit of 1,000 forks" in (await agent.post(messages=HELLO, n=n)).json()["error"]["message"]
    assert (await agent.finish(reward=0))["outcome"] == "truncated"
    await rig.check()


async def test_the_limit_on_turns_truncates(rig, agent, monkeypatch):
    monkeypatch.setattr(limits, "SESSION_TURNS", 3)
    history = list(HELLO)
    for _ in range(3):
        history += [await agent.chat(history), user("More.")]
    assert (await agent.post(messages=history)).json()["error"]["code"] == "session_limit_exceeded"
    assert (await agent.finish(reward=0))["reason"] == "session_limit"
    await rig.check()


@pytest.mark.slow
async def test_open_sessions_are_limited_however_they_come(start):
    rig = await start(max_open_sessions=20)
    answers = await asyncio.gather(*(rig.http.post("/sessions") for _ in range(100)))
    answers.append(await rig.http.post("/sessions/new/v1/chat/completions", json={"messages": HELLO}))
    assert (
        sorted((each.status_code, each.headers.get("retry-after")) for each in answers)
        == [(201, None)] * 20 + [(503, "1")] * 81
    )
    await rig.control(f"/sessions/{next(each for each in answers if each.is_success).json()['id']}/finish")
    await rig.session()


@pytest.mark.parametrize("group", ["'; DROP TABLE sessions; --", "../../a/b?c=d#e%2F", "\x00\r\n🦜"])
async def test_a_group_name_stays_text(rig, group):
    agent = await rig.session(group=group)
    listed = (await rig.http.get("/sessions", params={"group": group})).json()["sessions"]
    assert [(each["id"], each["group"]) for each in listed] == [(agent.id, group)]
