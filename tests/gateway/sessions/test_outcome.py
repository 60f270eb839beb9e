"""An outage is never scored, and a failure of the policy's never escapes its score."""

import asyncio
import json

import pytest

from recorder.store.reader import open_store
from tests.support.rig import SCHEMA, TOOLS, call, quick_rig, results, until, user
from tests.support.stores import change
from trainer_bridge import export

HELLO = [user("Hello.")]


@pytest.fixture
async def history(agent):
    """After one good turn, the messages of the next request."""
    return [*HELLO, await agent.chat(HELLO), user("More.")]


def engine_down(rig):
    for _ in range(4):
        rig.engine.then("Overloaded", status=500)


async def test_a_reply_cut_by_its_limit_truncates(agent, history):
    await agent.chat(history, max_tokens=1)
    assert await agent.verdict() == ("truncated", "max_tokens")


async def test_a_context_overflow_truncates_the_session(agent, history):
    assert (await agent.post(messages=[*history, user("a " * 200_000)])).status_code == 400
    assert await agent.verdict() == ("truncated", "context_overflow")


async def test_an_engine_failure_aborts_whatever_is_refused_after_it(rig, agent, history):
    engine_down(rig)
    assert (await agent.post(messages=history)).status_code == 503
    assert (await agent.post(messages=history, temperature=9)).status_code == 400
    assert await agent.verdict(reason="the agent gave up") == ("aborted", "engine_failed")


async def test_a_session_that_goes_on_after_a_failure_completes(rig, agent, history):
    engine_down(rig)
    await agent.post(messages=history)
    await agent.chat(history)
    assert await agent.verdict() == ("completed", None)
    await rig.check()


async def test_an_outcome_given_at_finish_overrides_the_gateways(rig, agent, history):
    engine_down(rig)
    await agent.post(messages=history)
    assert await agent.verdict(outcome="truncated", reason="too slow") == ("truncated", "too slow")


async def test_a_session_with_no_trained_token_is_aborted_whatever_the_caller_says(agent):
    for _ in range(2):
        assert await agent.verdict(outcome="completed", reason="fine") == ("aborted", "no_trained_tokens")


async def test_a_title_call_that_draws_a_500_from_a_healthy_engine_is_passed_over_the_outcome(rig, agent):
    await agent.chat(HELLO, tools=TOOLS)
    engine_down(rig)
    assert (await agent.post(messages=[user("Write a title.")])).status_code == 503
    assert await agent.verdict() == ("completed", None)


@pytest.mark.parametrize(
    ("faults", "expected"), [(0, ("truncated", "hang_up")), (1, ("aborted", "hang_up_while_held"))]
)
@pytest.mark.parametrize("ended_by", ["hang-up", "finish"])
async def test_a_request_that_is_cut_short_stops_the_engine(rig, agent, history, ended_by, faults, expected):
    for _ in range(faults):
        rig.engine.then("Overloaded", status=500)
    rig.engine.say("Never seen.", gate=asyncio.Event())
    request = asyncio.create_task(agent.post(messages=history))
    await until(lambda: len(rig.engine.log) == 2 + faults)
    if ended_by == "hang-up":
        request.cancel()
    else:
        await agent.verdict()
        assert (await request).status_code == 410
    await until(lambda: rig.engine.log[-1].stopped)
    assert await agent.verdict() == expected
    await rig.check(untrained=[1 + faults])


@pytest.mark.parametrize("later", ["count_tokens", "side_call", "refused_by_the_engine"])
async def test_a_later_request_that_is_refused_hides_no_outage(rig, later):
    agent, gate, hello = await rig.session(allow=["grammars"]), asyncio.Event(), [user("Hello.")]
    await agent.chat(hello)
    rig.engine.say("Broken.", gate=gate, damage=lambda ids, logprobs: logprobs.clear())
    rig.engine.then("Bad schema", status=400)
    main = asyncio.create_task(agent.post(messages=hello))
    await until(lambda: len(rig.engine.log) == 2)
    asked = {
        "count_tokens": {"route": "/messages/count_tokens", "messages": [user(" a" * 900_000)]},
        "side_call": {"headers": {"X-Tokentape-Purpose": "side_call"}, "messages": hello * 30_000},
        "refused_by_the_engine": {"messages": hello, "response_format": {"type": "json_object"}},
    }
    assert (await agent.post(**asked[later])).status_code in (400, 413)
    gate.set()
    await main
    assert (await agent.finish(reward=0))["reason"] == "bad_evidence"


@pytest.mark.slow
async def test_a_hang_up_just_after_a_long_pause_is_not_the_policys(rig, agent, history):
    await rig.control("/policy/pause")
    rig.engine.say("Late.", gate=asyncio.Event())
    request = asyncio.create_task(agent.post(messages=history))
    await asyncio.sleep(1)
    await rig.control("/policy/resume")
    request.cancel()
    await until(agent.counters)
    assert (await agent.finish(reward=0))["reason"] == "hang_up_while_held"


COMPACTION = {"x-codex-turn-metadata": '{"request_kind": "compaction"}'}
STRAY = [user("I found this key.")]
SYSTEM = {"role": "system", "content": "Do one step at a time."}
FAILED = {"agent_failed": True, "reason": "KeyError: 'command'"}


@pytest.mark.parametrize("finish", [{}, FAILED, {"hit_limit": True}])
async def test_a_compaction_that_the_engine_fails_aborts_whatever_the_agent_raised(rig, agent, history, finish):
    engine_down(rig)
    await agent.post(messages=[*history, user("Summarise.")], headers=COMPACTION)
    assert await agent.verdict(**finish) == ("aborted", "engine_failed")


@pytest.mark.parametrize("goes_on_with", ["the same side call", "the conversation"])
async def test_a_failed_side_call_that_the_session_gets_over_is_forgotten(rig, agent, history, goes_on_with):
    engine_down(rig)
    await agent.post(messages=history, headers=COMPACTION)
    await agent.chat(history, headers=COMPACTION if goes_on_with == "the same side call" else None)
    assert await agent.verdict() == ("completed", None)


async def test_a_side_call_that_succeeds_hides_no_failure_before_it(rig, agent, history):
    engine_down(rig)
    await agent.post(messages=history)
    await agent.chat([user("Write a title.")], headers={"X-Tokentape-Purpose": "side_call"})
    assert await agent.verdict() == ("aborted", "engine_failed")


@pytest.mark.parametrize(
    ("reply", "asked", "reason"),
    [
        ("word " * 50, {"max_tokens": 12}, "max_tokens"),
        ("again " * 600, {}, "loop"),
        (call(arguments="{broken"), {}, "malformed_call"),
        ("<tool_call>\n<function=bash>\n</function>\n</tool_call>", {}, "malformed_call"),
        (call(name="rm"), {}, "unknown_tool"),
    ],
)
async def test_an_agent_that_fails_on_a_bad_reply_is_scored(rig, reply, asked, reason):
    agent = await rig.session(loop_guard={})
    rig.engine.say(reply)
    await agent.chat(HELLO, tools=TOOLS, **asked)
    await agent.chat([user("Write a title.")])
    assert await agent.verdict(**FAILED) == ("truncated", reason)


async def test_an_agent_that_got_over_a_bad_reply_and_fails_later_is_aborted(rig, agent):
    rig.engine.say(call(name="rm"))
    reply = await agent.chat(HELLO, tools=TOOLS)
    assert (await agent.post(messages=HELLO, temperature=9)).status_code == 400
    await agent.chat([*HELLO, reply, *results(reply)], tools=TOOLS)
    assert await agent.verdict(agent_failed=True) == ("aborted", "agent_failed")
    assert await agent.verdict(reason="no sandbox") == ("aborted", "no sandbox")


@pytest.mark.parametrize(
    ("body", "headers", "reason", "without_failing"),
    [
        ({"messages": [user([{"type": "image_url"}])]}, None, "invalid_request", "completed"),
        ({"messages": HELLO, "tool_choice": "required", "tools": TOOLS}, None, "invalid_request", "completed"),
        ({"messages": HELLO * 30_000}, None, "session_limit", "truncated"),
        ({"messages": [user("a " * 200_000)]}, COMPACTION, "context_overflow", "completed"),
    ],
)
async def test_an_agent_that_fails_on_a_400_or_413_is_scored(rig, body, headers, reason, without_failing):
    failing, going_on = await rig.session(), await rig.session()
    for agent in (failing, going_on):
        await agent.chat(HELLO)
        assert (await agent.post(headers=headers, **body)).status_code in (400, 413)
    assert await failing.verdict(**FAILED) == ("truncated", reason)
    assert (await going_on.verdict())[0] == without_failing


async def hang_up_in_a_pause(agent, messages, **more):
    await agent.rig.control("/policy/pause")
    request = asyncio.create_task(agent.post(messages=messages, **more))

    async def has_arrived():
        return "tokentape_running_turns 1" in (await agent.rig.http.get("/metrics")).text

    await until(has_arrived)
    await asyncio.sleep(0.05)
    request.cancel()
    await until(agent.counters)
    await agent.rig.control("/policy/resume")


@pytest.mark.parametrize("trick", ["a hang-up in a pause", "a 500", "an outage"])
@pytest.mark.parametrize("headers", [None, COMPACTION, {"x-openai-subagent": "1"}])
async def test_no_stray_request_earns_an_abort(start, trick, headers):
    rig = await start(engine_patience=0.1 if trick == "an outage" else 60)
    agent = await rig.session()
    await agent.chat(HELLO)
    if trick == "a hang-up in a pause":
        await hang_up_in_a_pause(agent, STRAY, headers=headers)
    else:
        engine_down(rig)
        rig.engine.failing_with = 500 if trick == "an outage" else None
        assert (await agent.post(messages=STRAY, headers=headers)).is_server_error
    assert await agent.verdict(hit_limit=True, reason="time_limit") == ("truncated", "time_limit")


@pytest.mark.parametrize("later", [STRAY, [user("Is this right? Done.")]], ids=["stray", "quoting"])
async def test_a_request_that_is_served_beside_the_conversation_hides_no_fault(rig, agent, history, later):
    engine_down(rig)
    await agent.post(messages=history)
    await agent.chat(later)
    assert await agent.verdict() == ("aborted", "engine_failed")


@pytest.mark.parametrize(
    "next_step", [[SYSTEM, user("Step 2.")], [user("So far you said: Done. Go on.")]], ids=["same opening", "quoting"]
)
async def test_a_fault_aborts_an_agent_that_writes_each_prompt_afresh(rig, agent, next_step):
    await agent.chat([SYSTEM, user("Step 1.")])
    engine_down(rig)
    await agent.post(messages=next_step)
    assert await agent.verdict() == ("aborted", "engine_failed")


@pytest.mark.parametrize(
    ("asked", "status"),
    [({"n": 0}, 400), ({"messages": [user("a " * 200_000)]}, 400), ({"messages": 7}, 400), ({"max_tokens": 1}, 200)],
)
async def test_nothing_that_a_helper_meets_is_the_policys(rig, asked, status):
    agent = await rig.session(policy_models=["policy"])
    await agent.chat(HELLO, model="policy", max_tokens=1)
    assert (await agent.post(**{"messages": [user("Judge.")], "model": "judge"} | asked)).status_code == status
    assert await agent.verdict(**FAILED) == ("aborted", FAILED["reason"])


@pytest.mark.parametrize(
    ("arguments", "schema", "outcome"),
    [
        ('{"command": "ls"}', SCHEMA, "truncated"),
        ('{"cmd": "ls", "n": [1]}', SCHEMA, "truncated"),
        ('{"cmd": "ls", "all": true}', SCHEMA, "truncated"),
        ('{"cmd": "ls", "all": true}', SCHEMA | {"additionalProperties": True}, "aborted"),
        (json.dumps({"cmd": "a" * 40 + "!"}), {"properties": {"cmd": {"pattern": "^(a+)+$"}}}, "aborted"),
        ('{"cmd": "ls"}', {"$ref": "missing.json"}, "aborted"),
        ('{"cmd": "ls"}', {"type": "dict"}, "aborted"),
    ],
)
async def test_an_agent_that_fails_on_a_call_that_its_schema_forbids_is_scored(rig, agent, arguments, schema, outcome):
    rig.engine.say(call(arguments=arguments))
    await agent.chat(HELLO, tools=[{"type": "function", "function": {"name": "bash", "parameters": schema}}])
    reason = "malformed_call" if outcome == "truncated" else FAILED["reason"]
    assert await agent.verdict(**FAILED) == (outcome, reason)


@pytest.mark.parametrize(("reply", "outcome"), [(call(), "aborted"), ("Done.", "completed")], ids=["call", "answer"])
async def test_a_new_subagents_fault_counts_only_while_a_tool_runs(rig, agent, reply, outcome):
    rig.engine.say(reply)
    await agent.chat(HELLO, tools=TOOLS)
    for _ in range(4):
        rig.engine.then("Broken", status=500)
    answer = await agent.post(messages=[user("Find it.")], headers={"X-Tokentape-Purpose": "subagent"})
    assert (answer.status_code >= 500, (await agent.verdict())[0]) == (True, outcome)


@pytest.mark.parametrize(
    ("ended_by", "verdict"),
    [
        ("its timeout", ("truncated", "hang_up")),
        ("its sandbox's death", ("aborted", FAILED["reason"])),
        ("the finish", ("aborted", FAILED["reason"])),
    ],
)
async def test_an_agent_that_fails_in_a_slow_reply_is_scored_if_it_gave_up_on_it(
    rig, agent, history, ended_by, verdict
):
    rig.engine.say("Never seen.", gate=asyncio.Event())
    timeout = 0.5 if ended_by == "its timeout" else 600
    request = asyncio.create_task(agent.openai.chat.completions.create(model="m", messages=history, timeout=timeout))
    await until(lambda: len(rig.engine.log) == 2)
    if ended_by == "its sandbox's death":
        request.cancel()
    if ended_by != "the finish":
        await until(agent.counters)
    assert await agent.verdict(**FAILED) == verdict
    await asyncio.gather(request, return_exceptions=True)


async def test_a_finish_that_overtakes_the_hang_up_of_a_request_that_has_timed_out_changes_nothing(rig, agent, history):
    rig.engine.say("Never seen.", gate=asyncio.Event())
    request = asyncio.create_task(agent.post(messages=history, headers={"x-stainless-read-timeout": "0.001"}))
    await until(lambda: len(rig.engine.log) == 2)
    assert await agent.verdict(**FAILED) == ("truncated", "hang_up")
    await request


async def test_a_stray_request_excuses_nothing_that_happens_after_the_conversation_went_on(agent, history):
    await hang_up_in_a_pause(agent, STRAY)
    await agent.chat(history, max_tokens=1)
    assert await agent.verdict(**FAILED) == ("truncated", "max_tokens")


async def test_a_stray_request_that_is_running_at_the_finish_is_passed_over(rig, agent, history):
    rig.engine.say("Never seen.", gate=asyncio.Event())
    request = asyncio.create_task(agent.post(messages=STRAY))
    await until(lambda: len(rig.engine.log) == 2)
    await rig.control("/policy/pause")
    assert await agent.verdict() == ("completed", None)
    await request


async def test_a_request_with_a_changed_history_is_not_stray(agent, history):
    await hang_up_in_a_pause(agent, [user("It is noon. Hello."), *history[1:]])
    assert await agent.verdict() == ("aborted", "hang_up_while_held")


@pytest.mark.parametrize(
    ("last_reply", "goes_on", "finish", "expected"),
    [
        (call(), False, {}, ("aborted", "gateway_stopped")),
        ("Done.", False, FAILED, ("aborted", "gateway_stopped")),
        (call(arguments="{broken"), False, FAILED, ("aborted", "gateway_stopped")),
        ("Done.", False, {"hit_limit": True}, ("aborted", "gateway_stopped")),
        ("Done.", False, {}, ("completed", None)),
        ("Done.", False, {"agent_ended_first": False}, ("aborted", "gateway_stopped")),
        (call(), False, {"agent_ended_first": True}, ("completed", None)),
        (call(), True, {}, ("completed", None)),
        (call(), True, {"hit_limit": True, "reason": "time_limit"}, ("truncated", "time_limit")),
    ],
)
async def test_a_clean_stop_aborts_a_session_that_meant_to_go_on_and_never_did(
    tmp_path, last_reply, goes_on, finish, expected
):
    async with quick_rig(tmp_path) as rig:
        agent = await rig.session()
        rig.engine.say(last_reply)
        reply = await agent.chat(HELLO, tools=TOOLS)
    async with quick_rig(tmp_path) as agent.rig:
        await agent.chat([user("Write a title.")])
        if goes_on:
            await agent.chat([*HELLO, reply, *results(reply)], tools=TOOLS)
        assert await agent.verdict(**finish) == expected


@pytest.mark.parametrize(
    ("replies", "outcome"),
    [
        ([call(), "Done."], "completed"),
        ([call(), call()], "aborted"),
        (["Done."], "aborted"),
        (["What is your name?", call(), "Anything else?"], "aborted"),
    ],
)
async def test_a_restart_spares_an_agent_function_whose_policy_had_used_its_tools_and_answered(
    tmp_path, replies, outcome
):
    async with quick_rig(tmp_path) as rig:
        agent, history = await rig.session(), HELLO
        for text in replies:
            rig.engine.say(text)
            reply = await agent.chat(history, tools=TOOLS)
            history = [*history, reply, *(results(reply) if reply.get("tool_calls") else [user("Ada.")])]
    async with quick_rig(tmp_path) as agent.rig:
        assert (await agent.verdict(agent_ended_first="unknown"))[0] == outcome


async def test_a_request_that_a_stop_cut_aborts_also_for_a_reader_of_the_store(tmp_path):
    async with quick_rig(tmp_path / "tape", drain_timeout=0.05) as rig:
        cut, idle = await rig.session(id="cut"), await rig.session(id="idle")
        rig.engine.say(call())
        await idle.chat(HELLO, tools=TOOLS)
        history = [*HELLO, await cut.chat(HELLO), user("More.")]
        rig.engine.say("Never seen.", gate=asyncio.Event())
        body = json.dumps({"messages": history}).encode()
        _, writer = await asyncio.open_connection(rig.http.base_url.host, rig.http.base_url.port)
        head = f"POST /sessions/cut/v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nx-api-key: {cut.key}\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        await until(lambda: len(rig.engine.log) == 3)
    writer.close()
    (tmp_path / "rewards.csv").write_text("session_id,reward\ncut,0\nidle,1\n")
    summary = export(tmp_path / "tape", tmp_path / "rows.jsonl", rewards=tmp_path / "rewards.csv")
    assert (summary.sessions, summary.abort_reasons) == (1, {"gateway_stopped": 1})


async def test_a_side_calls_400_that_its_retry_got_over_excuses_no_later_failure(rig, agent):
    await agent.chat(HELLO, tools=TOOLS)
    title = [user("Title?")]
    assert (
        await agent.post(
            messages=title, tools=TOOLS, tool_choice="required", headers={"X-Tokentape-Purpose": "side_call"}
        )
    ).status_code == 400
    await agent.chat(title, headers={"X-Tokentape-Purpose": "side_call"})
    assert await agent.verdict(agent_failed=True, reason="sandbox died") == ("aborted", "sandbox died")


@pytest.mark.parametrize("reason", ["malformed_call", "context_overflow"])
async def test_a_stray_request_that_is_served_hides_no_failure_of_the_policys(rig, agent, reason):
    rig.engine.say(call("./send-a-request-soon &"), call(arguments="{broken"))
    reply = await agent.chat(HELLO, tools=TOOLS)
    result = "a " * 200_000 if reason == "context_overflow" else "ok"
    await agent.post(messages=[*HELLO, reply, *results(reply, result)], tools=TOOLS)
    rig.engine.script.clear()
    await agent.chat(STRAY, tools=TOOLS)
    assert await agent.verdict(**FAILED) == ("truncated", reason)


@pytest.mark.parametrize(("is_stray", "outcome"), [(True, "completed"), (False, "aborted")])
async def test_a_request_that_the_finish_overtakes_before_its_match_is_known_for_what_it_is(
    rig, agent, history, monkeypatch, is_stray, outcome
):
    arrived = asyncio.Event()

    async def never_begin(*_):
        arrived.set()
        await asyncio.Event().wait()

    monkeypatch.setattr("gateway.server.model_routes.take_turn", never_begin)
    await rig.control("/policy/pause")
    asking = asyncio.create_task(agent.post(messages=[user("Stray.")] if is_stray else history))
    await arrived.wait()
    assert (await agent.verdict())[0] == outcome
    await asking


@pytest.mark.parametrize(
    ("earlier", "finish", "outcome", "interruption"),
    [
        (None, {"hit_limit": True}, "aborted", "gateway_stopped"),
        (None, {}, "completed", "gateway_stopped"),
        ({"hit_limit": True}, {"reward": 0}, "truncated", None),
    ],
)
async def test_only_a_first_finish_that_is_served_during_the_drain_is_told_of_the_stop(
    tmp_path, earlier, finish, outcome, interruption
):
    body = json.dumps(finish).encode()

    async def finish_once_the_port_is_shut():
        await until(is_shut)
        writer.write(body)
        return json.loads((await reader.read()).partition(b"\r\n\r\n")[2])

    async def is_shut():
        try:
            (await asyncio.open_connection(*address))[1].close()
        except ConnectionError:
            return True
        return False

    async with quick_rig(tmp_path / "tape") as rig:
        agent, address = await rig.session(id="s"), ("127.0.0.1", rig.http.base_url.port)
        reader, writer = await asyncio.open_connection(*address)
        writer.write(b"POST /sessions/s/finish HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % len(body))
        await agent.chat(HELLO)
        if earlier:
            await agent.finish(**earlier)
        finishing = asyncio.create_task(finish_once_the_port_is_shut())
    assert (await finishing)["outcome"] == outcome
    writer.close()
    with open_store(tmp_path / "tape") as store:
        assert store.sessions_named("s")[0].record.evidence.interruption == interruption


@pytest.mark.parametrize(("text", "outcome"), [("So far: Half is done.", "aborted"), ("Stray.", "completed")])
async def test_the_request_that_goes_on_from_a_compactions_summary_is_no_stray(rig, agent, history, text, outcome):
    rig.engine.say("Half is done.")
    await agent.chat([*history, user("Summarise.")], headers=COMPACTION)
    engine_down(rig)
    assert (await agent.post(messages=[user(text)])).is_server_error
    assert (await agent.verdict())[0] == outcome


async def test_a_reward_that_comes_after_a_restart_leaves_the_evidence_of_the_verdict_as_it_was(tmp_path):
    async with quick_rig(tmp_path / "tape") as rig:
        agent = await rig.session(id="s")
        await agent.chat(HELLO)
        await agent.finish(hit_limit=True)
    async with quick_rig(tmp_path / "tape") as agent.rig:
        await agent.finish(reward=0)
    with open_store(tmp_path / "tape") as store:
        assert store.sessions_named("s")[0].record.evidence.interruption is None


@pytest.mark.parametrize(("goes_on_from", "delivered"), [("another reply", False), ("it", True), ("a stray", None)])
async def test_a_reply_that_a_kill_kept_from_the_harness_is_not_trained(tmp_path, goes_on_from, delivered):
    async with quick_rig(tmp_path / "tape") as rig:
        agent = await rig.session()
        rig.engine.say("First.", "Unseen.")
        history = [*HELLO, await agent.chat(HELLO), user("More.")]
        reply = await agent.chat(history)
        unseen = (await agent.trajectory())["turns"][1]["id"]
    change(tmp_path / "tape", "DELETE FROM deliveries WHERE turn = ?", unseen)
    async with quick_rig(tmp_path / "tape") as agent.rig:
        await agent.chat(
            {"another reply": history, "it": [*history, reply, user("On.")], "a stray": STRAY}[goes_on_from]
        )
        trajectory = await agent.trajectory()
    is_trained = any(unseen in stream["turn_ids"] for stream in trajectory["streams"])
    assert (trajectory["turns"][1]["delivered"], is_trained) == (delivered, delivered is not False)


async def test_an_invalid_request_after_a_restart_shows_that_the_agent_outlived_it(tmp_path):
    async with quick_rig(tmp_path) as rig:
        agent = await rig.session()
        await agent.chat(HELLO)
    async with quick_rig(tmp_path) as agent.rig:
        assert (await agent.post(messages=HELLO, n=0)).status_code == 400
        assert await agent.verdict(**FAILED) == ("truncated", "invalid_request")


@pytest.mark.parametrize(("out_of_time", "outcome"), [(True, "truncated"), (False, "aborted")])
async def test_a_hold_excuses_no_policy_that_had_used_up_its_time(rig, agent, history, out_of_time, outcome):
    await rig.control("/policy/pause")
    request = asyncio.create_task(agent.post(messages=history))
    await asyncio.sleep(0.1)
    assert (await agent.verdict(hit_limit=True, out_of_time=out_of_time))[0] == outcome
    await request
