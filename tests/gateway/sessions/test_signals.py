"""Named rewards, turn rewards, untrained turns and metadata at a finish."""

import pytest

from recorder import read_trajectories
from tests.support.archives import assert_equal_to_its_store
from tests.support.rig import assistant, quick_rig, user
from trainer_bridge import Recorder, collect_groups

HELLO = [user("Hello.")]


async def two_turns(agent):
    first = await agent.openai.chat.completions.create(model="m", messages=HELLO)
    history = [*HELLO, first.choices[0].message.model_dump(), user("More.")]
    second = await agent.openai.chat.completions.create(model="m", messages=history)
    return first.id, second.id


async def refusal(agent, **body):
    answer = await agent.rig.http.post(f"/sessions/{agent.id}/finish", json=body)
    return answer.status_code, answer.json()["error"]["message"]


async def test_a_finish_takes_every_signal_and_an_untrained_turn_stays_context(rig):
    agent = await rig.session(metadata={"a": 1, "b": 1})
    first, second = await two_turns(agent)
    await agent.finish(reward=1, rewards={"tests": 0.5}, turn_rewards={second: 2}, untrained=[first], metadata={"b": 2})

    session = await agent.trajectory()
    one, two = session["turns"]
    assert (one["reply_id"], two["reply_id"]) == (first, second)
    assert (session["rewards"], session["turn_rewards"]) == ({"tests": 0.5}, {two["id"]: 2})
    assert (session["untrained"], session["metadata"]) == ([one["id"]], {"a": 1, "b": 2})
    assert sum(session["streams"][0]["loss_mask"]) == two["end"] - two["start"]
    await rig.check()


async def test_a_reply_is_named_by_the_id_that_each_sdk_showed(agent):
    response = await agent.openai.responses.create(model="m", input="One.")
    message = await agent.anthropic.messages.create(model="m", max_tokens=9, messages=[user("Two.")])
    await agent.finish(turn_rewards={response.id: 1, message.id: 2})
    session = await agent.trajectory()
    assert [session["turn_rewards"][turn["id"]] for turn in session["turns"]] == [1, 2]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"untrained": ["chatcmpl-nope"]}, "chatcmpl-nope"),
        ({"turn_rewards": {"nope": 1}}, "nope"),
        ({"rewards": {"style": "high"}}, "rewards.style"),
        ({"rewards": {"style": 1e31}}, "rewards.style"),
    ],
)
async def test_a_bad_signal_is_named_and_changes_nothing(agent, body, named):
    await agent.chat(HELLO)
    status, message = await refusal(agent, reward=1, metadata={"a": 1}, **body)
    assert (status, named in message) == (400, True)
    session = await agent.trajectory()
    assert (session["outcome"], session["reward"], session["metadata"]) == ("open", None, {})
    await agent.chat([user("Still here.")])


async def test_signals_are_filled_in_later_and_never_contradicted(rig, agent):
    first, _ = await two_turns(agent)
    await agent.finish(rewards={"a": 1})
    await agent.finish(reward=1, rewards={"a": 1, "b": 2}, untrained=[first], metadata={"judge": "late"})
    assert (await refusal(agent, rewards={"b": 3}))[0] == 409

    (session,) = read_trajectories(rig.store)
    assert (session.rewards, session.metadata) == ({"a": 1, "b": 2}, {"judge": "late"})
    assert session.untrained == (session.turns[0].id,)
    await rig.check()


async def test_what_is_trained_cannot_change_once_the_group_is_in_the_log(rig):
    agent = await rig.session(group="g", group_size=1)
    first, second = await two_turns(agent)
    await agent.finish(reward=1, untrained=[first])
    assert (await refusal(agent, untrained=[second]))[0] == 409
    assert (await refusal(agent, turn_rewards={second: 1}))[0] == 409
    await agent.finish(untrained=[first], rewards={"late": 1})
    session = await agent.trajectory()
    assert (len(session["untrained"]), session["rewards"]) == (1, {"late": 1})


async def test_a_cleared_mask_stays_cleared_through_select(rig, agent):
    reply = await agent.openai.chat.completions.create(model="m", messages=HELLO)
    for text in ("Left.", "Right."):
        await agent.chat([*HELLO, reply.choices[0].message.model_dump(), user(text)])
    await agent.finish(reward=1, untrained=[reply.id])
    async with Recorder.connect(rig.url) as recorder:
        fetched = await recorder.trajectory(agent.id)
    for session in (fetched, *read_trajectories(rig.store)):
        (right,) = session.select(lambda stream, last=session.streams[1]: stream is last).streams
        assert right.loss_mask.sum() == session.turns[2].end - session.turns[2].start
        assert [message["content"] for message in session.messages()] == ["Hello.", "Done.", "Right.", "Done."]


async def test_an_agent_function_may_return_the_signals(rig):
    async def agent(session, task):
        reply = await rig.http.post(
            f"{session.base_url}/chat/completions",
            json={"messages": HELLO},
            headers={"Authorization": f"Bearer {session.api_key}"},
        )
        return {"reward": task, "rewards": {"passed": True}, "turn_rewards": {reply.json()["id"]: 0.5}}

    async with Recorder.connect(rig.url) as recorder:
        (group,) = await collect_groups(recorder, agent, [3], group_size=2, progress=False)
    for member in group.members:
        session = member.trajectory
        assert (session.reward, session.rewards, list(session.turn_rewards.values())) == (3, {"passed": 1}, [0.5])


async def test_a_signal_that_is_nan_or_null_has_no_value_and_costs_no_reward(rig, agent):
    await agent.chat(HELLO)
    body = '{"reward": 1, "rewards": {"a": NaN, "b": null, "c": 2}, "untrained": null, "metadata": {"d": [Infinity]}}'
    assert (await rig.http.post(f"/sessions/{agent.id}/finish", content=body)).status_code == 200
    session = await agent.trajectory()
    assert (session["reward"], session["rewards"], session["metadata"]) == (1, {"c": 2}, {"d": [None]})


async def test_a_recorder_keeps_the_reward_and_each_signal_that_can_be_used(rig, caplog):
    async with Recorder.connect(rig.url) as recorder, recorder.session() as session:
        headers = {"Authorization": f"Bearer {session.api_key}"}
        reply = await rig.http.post(f"{session.base_url}/chat/completions", json={"messages": HELLO}, headers=headers)
        session.reward = 1
        session.rewards = {"a": float("nan"), "b": None, "c": "high", "d": 1e31, "kept": True}
        session.turn_rewards = {reply.json()["id"]: 2, "nope": 1}
        session.untrained = ["nope", None, reply.json()["id"]]
    recorded = session.trajectory
    (turn,) = recorded.turns
    assert (recorded.outcome, recorded.reward, recorded.rewards) == ("completed", 1, {"kept": 1})
    assert (recorded.turn_rewards, recorded.untrained, "nope" in caplog.text) == ({turn.id: 2}, (turn.id,), True)


@pytest.mark.parametrize("answer", ["\ud800", "x" * 2_000_000, object()], ids=["surrogate", "long", "object"])
async def test_metadata_that_is_refused_costs_no_reward_since_the_policy_may_have_written_it(rig, caplog, answer):
    async with Recorder.connect(rig.url) as recorder, recorder.session() as session:
        headers = {"Authorization": f"Bearer {session.api_key}"}
        await rig.http.post(f"{session.base_url}/chat/completions", json={"messages": HELLO}, headers=headers)
        session.reward = -1
        session.metadata = {"answer": answer}
    assert (session.trajectory.outcome, session.trajectory.reward, session.trajectory.metadata) == ("completed", -1, {})
    assert "without its metadata" in caplog.text


async def test_a_member_that_was_aborted_under_its_agent_still_takes_the_agents_signals(rig):
    agent = await rig.session(group="g", group_size=1)
    first, _ = await two_turns(agent)
    await agent.finish(outcome="aborted")
    assert (await agent.finish(reward=0, untrained=[first]))["outcome"] == "aborted"


@pytest.mark.slow
async def test_signals_helpers_and_branches_come_through_a_restart_and_an_archive(tmp_path):
    store = tmp_path / "tape"
    archive = str(tmp_path / "archive")
    async with quick_rig(store, archive=archive) as rig:
        source = await rig.session(id="source", policy_models=["m"])
        first, second = await two_turns(source)
        branch = await rig.session(start_from={"session": "source", "turn": first})
        await branch.chat([*HELLO, assistant("Done."), user("Other.")])
        await branch.finish(reward=0, rewards={"early": 1})
    async with quick_rig(store, archive=archive) as rig:
        source.rig = branch.rig = rig
        await source.chat(HELLO, model="judge")
        await source.finish(reward=1, untrained=[first], turn_rewards={second: 2})
        await branch.finish(rewards={"late": 2}, metadata={"by": "judge"})
    sessions = {session.id: session for session in read_trajectories(archive)}
    assert [int(stream.loss_mask.sum()) for stream in sessions["source"].streams] == [3, 0]
    assert list(sessions["source"].turn_rewards.values()) == [2]
    assert (sessions[branch.id].rewards, sessions[branch.id].metadata) == ({"early": 1, "late": 2}, {"by": "judge"})
    assert_equal_to_its_store(archive, store, tmp_path)
