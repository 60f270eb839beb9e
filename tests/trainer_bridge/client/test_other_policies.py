"""An episode that spans policies shares an id, a time limit and its aborts, and gives each feed whole groups."""

import asyncio
import re

import pytest

from examples import solver_and_critic
from recorder.errors import TokentapeError
from tests.support.engine import Step
from tests.support.rig import user
from tests.trainer_bridge.client.simulated import on_virtual_time
from trainer_bridge import BlockingRecorder, collect_groups


async def ask(rig, session, **body):
    url, key = f"{session.base_url}/chat/completions", {"x-api-key": session.api_key}
    return await rig.http.post(url, json={"messages": [user("Hello.")], **body}, headers=key)


def verdicts(session):
    trajectories = [session.trajectory, session.of_policy("critic").trajectory]
    return [(each.outcome, each.reason, each.reward) for each in trajectories]


@pytest.mark.slow
async def test_the_example_trains_each_policy_on_its_own_groups(rig, capsys):
    def reply(prompt):
        number = int(re.search(r"(\d+) times", prompt)[1])
        return Step(f"{'No' if 'yes or no' in prompt else number * 7}<|im_end|>")

    rig.engine.improvise = reply
    await solver_and_critic.main(rig.url)
    steps = sorted(capsys.readouterr().out.splitlines())
    assert steps == [
        f"{name} {step} {[[reward] * 4] * 2}"
        for name, reward in (("critic", 0.0), ("solver", 1.0))
        for step in (1, 2, 3)
    ]
    assert {
        ("yes or no" in rig.engine.prompt_text(n), call.body["lora_path"]) for n, call in enumerate(rig.engine.log)
    } == {(False, "solver"), (True, "critic")}


@pytest.mark.parametrize("failing", ["default", "critic"])
async def test_a_fault_that_either_policy_meets_aborts_both(rig, recorder, failing):
    async with recorder.session(other_policies=["critic"]) as session:
        for name in ("default", "critic"):
            await ask(rig, session.of_policy(name))
            session.of_policy(name).reward = 1
        rig.engine.then(status=400)
        await ask(rig, session.of_policy(failing))
    assert [verdict[:2] for verdict in verdicts(session)] == [("aborted", "engine_failed")] * 2
    assert session.trajectory.metadata["episode"] == session.of_policy("critic").trajectory.metadata["episode"]


@pytest.mark.parametrize("flawed", ["default", "critic"])
async def test_an_agent_that_fails_on_either_policys_cut_reply_is_scored(rig, recorder, flawed):
    async with recorder.session(other_policies={"critic": {"limit_reward": -1}}) as session:
        for name in ("default", "critic"):
            await ask(rig, session.of_policy(name), max_tokens=1 if name == flawed else 9)
        raise ValueError
    assert verdicts(session) == [("truncated", "max_tokens", 0), ("truncated", "max_tokens", -1)]


@pytest.mark.parametrize(("asked", "unasked"), [("default", "critic"), ("critic", "default")])
async def test_a_policy_does_not_escape_its_score_by_failing_before_the_other_is_asked(rig, recorder, asked, unasked):
    async with recorder.session(other_policies=["critic"], retry=True) as session:
        await ask(rig, session.of_policy(asked), max_tokens=1)
        raise ValueError
    flawed, idle = session.of_policy(asked).trajectory, session.of_policy(unasked).trajectory
    assert (flawed.outcome, flawed.reward, idle.reason, idle.retried) == ("truncated", 0, "no_trained_tokens", False)


@on_virtual_time
async def test_the_time_limit_is_shared_and_spares_either_policys_pause(rig, recorder):
    async with recorder.session(other_policies=["critic"], time_limit=1) as session:
        await ask(rig, session)
        await recorder.pause(policy="critic")
        asking = asyncio.create_task(ask(rig, session.of_policy("critic")))
        await asyncio.sleep(1.1)
        await recorder.resume(policy="critic")
        await asking
        session.of_policy("critic").reward = 1
        await asyncio.Event().wait()
    assert verdicts(session) == [("truncated", "time_limit", 0), ("truncated", "time_limit", 1)]


async def test_each_feed_gets_whole_groups_whatever_a_member_does(rig, recorder):
    plays = iter(["aborts", "raises", "skips the critic", "plays", "plays"])

    async def agent(session, _):
        play, critic = next(plays), session.of_policy("critic")
        await ask(rig, session)
        if play != "skips the critic":
            await ask(rig, critic)
            critic.reward = 0.5
        if play == "aborts":
            critic.abort("its sandbox broke")
        if play == "raises":
            raise ValueError
        return 1

    options = {"group_size": 3, "retries": 2, "concurrency": 1, "progress": False, "other_policies": ["critic"]}
    await collect_groups(recorder, agent, ["task"], **options)
    (solvers,) = (await recorder.feed("solver").take(1, wait=0)).groups
    (critics,) = (await recorder.feed("critic", policy="critic").take(1, wait=0)).groups
    assert [member.trajectory.reward for member in solvers.members + critics.members] == [1, 1, 1, 0.5, 0.5]
    assert critics.name == f"{solvers.name}/critic"
    await rig.check()


async def test_mistakes_are_named_and_leave_nothing_open(rig, recorder):
    with pytest.raises(TokentapeError, match="adaptor"):
        async with recorder.session(other_policies={"critic": {"adaptor": "x"}}):
            pass
    with pytest.raises(TokentapeError, match="other_policies"):
        async with recorder.session() as session:
            session.of_policy("critic")
    assert not await recorder.sessions(outcome="open")


async def test_blocking_code_spans_policies_too(rig):
    def play():
        with BlockingRecorder.connect(rig.url) as recorder:
            with recorder.group(1, other_policies=["critic"]) as group, group.session() as session:
                for each in (session, session.of_policy("critic")):
                    asyncio.run_coroutine_threadsafe(ask(rig, each), loop).result()
                    each.reward = 1
            return recorder.feed("critic", policy="critic").take(1, wait=0).groups

    loop = asyncio.get_running_loop()
    (group,) = await asyncio.to_thread(play)
    assert [member.trajectory.policy for member in group.members] == ["critic"]
