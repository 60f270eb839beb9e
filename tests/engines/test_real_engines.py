import asyncio
import json

import httpx
import numpy as np
import pytest

from tests.support.models import qwen3_folder, smol_folder
from tests.support.processes import tokentape
from tests.support.real import real_rig, run_sessions
from tests.support.rig import TOOLS, user
from tests.support.stores import change
from trainer_bridge.audit import audit

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

CONVENTIONS = {"sglang": "after_temperature", "vllm": "raw", "vllm-completions": "after_top_p"}
STORY = [user("Write a very long story about a dragon.")]


@pytest.fixture
async def rig(server, tmp_path):
    async with real_rig(tmp_path / "tape", engines=(server[1],)) as rig:
        yield rig


def assert_audit_passes(name, store):
    result = audit(store, str(smol_folder()), dtype="float32")
    print(f"\n{name}: {result.tokens} tokens, mean {result.mean:.1e}, largest {result.largest:.1e}")
    assert result.largest < 1e-3


async def test_three_turn_sessions_pass_the_audit(server, rig):
    trajectories = await run_sessions(rig)
    turn, span = trajectories[0]["turns"][0], trajectories[0]["streams"][0]["versions"][0]
    assert turn["provenance"]["logprobs"] == CONVENTIONS[server[0]]
    assert turn["provenance"]["dtype"] == (None if server[0] == "vllm-completions" else "float32")
    assert span["version"] == (None if server[0] == "vllm-completions" else "default")
    assert_audit_passes(server[0], rig.store)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_second_turn_finds_the_first_in_the_prefix_cache(rig, stream):
    agent = await rig.session(delivery="live", sampling={"max_tokens": 4})
    messages = [user(f"{stream}: {'one two ' * 150}")]  # vLLM caches whole blocks, of 128 tokens on a CPU.
    await agent.post(messages=[*messages, await agent.chat(messages), user("Go on.")], stream=stream)
    first, second = (await agent.trajectory())["turns"]
    assert (first["cached_tokens"] or 0) < 128 <= second["cached_tokens"] <= first["end"]


async def test_a_stop_string_ends_the_reply_and_the_stream_goes_on(server, rig):
    agent = await rig.session(sampling={"temperature": 0})
    messages = [user("What is the capital of France?")]
    reply = await agent.chat(messages, stop=["of Fra"])
    assert reply["content"] == "The capital "
    await agent.chat([*messages, reply, user("Go on.")], max_tokens=4)
    assert await agent.origins() == ["first"]
    assert_audit_passes(server[0], rig.store)


async def test_output_is_capped_at_the_context_and_then_the_prompt_overflows(rig):
    agent = await rig.session()
    near = await agent.post(messages=[user("a " * 2008)], max_tokens=500)
    assert near.status_code == 200, near.text
    assert near.json()["usage"]["total_tokens"] <= 2048
    for words in range(2009, 2020):
        response = await agent.post(messages=[user("a " * words)], max_tokens=500)
        assert response.status_code == 200 or response.json()["error"]["code"] == "context_length_exceeded"
    assert response.status_code == 400


async def test_an_aborted_generation_is_resumed(server, rig):
    name, url = server
    if name == "vllm-completions":
        pytest.skip("This server runs without the development routes that abort requests.")
    agent = await rig.session(sampling={"temperature": 0})
    reply = asyncio.create_task(agent.chat(STORY, max_tokens=60))
    route, body = ("/abort_request", {"abort_all": True}) if name == "sglang" else ("/abort_requests", {})
    async with httpx.AsyncClient(headers={"Authorization": "Bearer test-admin"}, trust_env=False) as engine:
        for _ in range(2):
            await asyncio.sleep(1)
            (await engine.post(url + route, json=body)).raise_for_status()
    await reply
    trajectory = await agent.trajectory()
    assert trajectory["counters"]["generation_resumed"] >= 1
    assert sum(trajectory["streams"][0]["loss_mask"]) == 60
    assert_audit_passes(name, rig.store)


async def test_grammars_give_a_forced_call_and_a_schemas_json(rig):
    agent = await rig.session(allow=["grammars"], sampling={"temperature": 0, "max_tokens": 80})
    choice = {"type": "object", "properties": {"cmd": {"enum": ["ls", "pwd"]}}, "required": ["cmd"]}
    choice["additionalProperties"] = False
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"parameters": choice}}]
    forced = await agent.chat([user("List the files.")], tools=tools, tool_choice="required")
    assert json.loads(forced["tool_calls"][0]["function"]["arguments"])["cmd"] in ("ls", "pwd")
    wanted = {"type": "json_schema", "json_schema": {"name": "choice", "schema": choice}}
    assert json.loads((await agent.chat([user("Pick one.")], response_format=wanted))["content"]).keys() == {"cmd"}


def test_check_accepts_the_engines_own_model_and_no_other(server):
    own, other = (tokentape("check", "--model", f, "--engine", server[1]) for f in (smol_folder(), qwen3_folder()))
    assert (own.returncode, "skipped" in own.stdout) == (0, False), own.stdout
    print(own.stdout)
    assert (other.returncode, "another vocabulary" in other.stdout) == (1, True), other.stdout


async def test_the_audit_can_score_on_the_engine_itself(server, rig):
    await run_sessions(rig)
    flags = ("audit", rig.store, "--model", smol_folder(), "--engine", server[1], "--dtype", "float32")
    done = await asyncio.to_thread(tokentape, *flags)
    assert (done.returncode, "Skipped" in done.stdout) == (0, server[0] != "vllm"), done.stdout + done.stderr
    ids = np.frombuffer(change(rig.store, "SELECT token_ids FROM contexts")[0], "<i4")
    wrong = (ids ^ (np.arange(len(ids)) == 25)).astype("<i4")
    change(rig.store, "UPDATE contexts SET token_ids = ? WHERE token_ids = ?", wrong.tobytes(), ids.tobytes())
    assert "The audit failed" in (await asyncio.to_thread(tokentape, *flags)).stdout


@pytest.mark.parametrize("stream", [False, True])
async def test_top_logprobs_and_kept_sets_come_or_are_an_error(server, rig, stream):
    async def ask(**options):
        agent = await rig.session(sampling={"top_k": 5, "max_tokens": 6}, delivery="live", **options)
        return (await agent.post(messages=STORY, stream=stream)).text, (await agent.trajectory())["streams"]

    _, (recorded,) = await ask(top_logprobs=5)
    for position in np.flatnonzero(recorded["loss_mask"]):
        place = recorded["top_ids"][position].index(recorded["token_ids"][position])
        assert recorded["top_logprobs"][position][place] == pytest.approx(recorded["logprobs"][position])

    answer, streams = await ask(kept_tokens=True)
    if server[0] == "sglang":
        assert [count > 0 for count in streams[0]["kept_counts"]] == list(map(bool, streams[0]["loss_mask"]))
    else:
        assert (streams, "--return-sampling-mask" in answer) == ([], True)
    for options, cause in (({"routed_experts": True}, "routed"), ({"adapter": "nope"}, "nope")):
        answer, streams = await ask(**options)
        assert (streams, cause in answer) == ([], True), answer
