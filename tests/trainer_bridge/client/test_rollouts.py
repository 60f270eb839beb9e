import asyncio

import pytest

from gateway import limits
from tests.support import agents
from tests.support.rig import call, user
from trainer_bridge import Recorder, collect_groups
from trainer_bridge.adapters.episodes import task_of
from trainer_bridge.adapters.rows import rows_of, summary_of
from trainer_bridge.client.episode import episode_of


@pytest.fixture
async def collect(rig, request):
    async with Recorder.connect(rig.url) as recorder:

        def collect(*labels, agent=agents.agent, **options):
            tasks = [task_of(request.node.name, label, None) for label in labels]
            return collect_groups(recorder, agent, tasks, **{"group_size": 4, "concurrency": 1} | options)

        yield collect


@pytest.mark.slow
async def test_groups_come_in_the_order_given_with_the_aborted_left_out(rig, collect):
    cases = agents.EQUAL, agents.MIXED, agents.LONE
    groups = await collect(*(label for label, _ in cases))
    assert [[round(member.advantage, 3) for member in group.members] for group in groups] == [a for _, a in cases]
    assert [len(group.left_out) for group in groups] == [1, 1, 3]
    await rig.check()


@pytest.mark.slow
async def test_an_aborted_member_is_sampled_again_and_epochs_never_pool(collect):
    (first,), (second,) = await collect("x 1", retries=1), await collect("x", retries=2)
    assert (len(first.members), len(first.left_out), len(second.members), len(second.left_out)) == (4, 4, 0, 12)
    assert first.name != second.name


@pytest.mark.slow
async def test_no_more_agents_run_than_allowed(collect):
    running, counts = set(), []

    async def agent(session, task):
        running.add(session.id)
        await asyncio.sleep(0.2 if task["label"] == "3" else 0.05)
        await agents.ask(session, user("Hello."))
        counts.append(len(running))
        running.remove(session.id)
        return float(task["label"])

    groups = await collect("3", "2", "1", agent=agent, concurrency=5)
    assert max(counts) == 5
    assert [group.members[0].trajectory.reward for group in groups] == [3, 2, 1]


async def test_a_trainer_that_takes_one_row_gets_the_largest_stream_with_its_shared_turn(rig, collect):
    rig.engine.say("First.", "Short.", "This is by far the longest one.", "Short.")
    ((member,),) = [group.members for group in await collect("1*3", group_size=1)]
    (row,) = rows = rows_of(member.trajectory, only_one=True, longest_prompt=4)
    assert row.prompt_ids + row.response_ids == rig.engine.log[2].prompt + rig.engine.log[2].ids
    assert [value for value in row.logprobs if value] == rig.engine.log[0].logprobs + rig.engine.log[2].logprobs
    assert (len(row.prompt_ids), summary_of(member.trajectory, rows)["streams_left_out"]) == (4, 2)


async def test_a_trainer_that_takes_one_row_gets_it_although_another_stream_trains_nothing(rig, agent):
    await agent.chat([user("Hello.")])
    await agent.chat([user("An aside.")])
    async with Recorder.connect(rig.url) as recorder:
        _, aside = (await recorder.trajectory(agent.id)).turns
        await agent.finish(reward=1, untrained=[aside.id])
        (row,) = rows_of(await recorder.trajectory(agent.id), only_one=True)
    assert row.prompt_ids + row.response_ids == rig.engine.log[0].prompt + rig.engine.log[0].ids


@pytest.mark.slow
async def test_half_batches_sum_to_the_gradient_of_the_whole(rig, collect):
    import torch

    from trainer_bridge.torch_batches import batches

    rig.engine.say(*("word " * length for length in range(1, 10)))
    groups = await collect(agents.MIXED[0])

    def gradient(rows):
        scores = torch.zeros(rig.model.vocabulary.size, requires_grad=True)
        for batch in batches(groups, rows):
            (batch.weights * batch.advantages * (scores[batch.input_ids] - batch.logprobs).exp()).sum().backward()
        return scores.grad

    (whole,) = batches(groups)
    assert len(whole.input_ids) == 5
    assert whole.weights.sum() == pytest.approx(1)
    assert gradient(None).any()
    torch.testing.assert_close(gradient(3), gradient(None))


async def test_the_example_agent_uses_its_tool_in_one_stream(rig):
    from examples.calculator.agent import agent

    rig.engine.say(call(name="calculate", arguments='{"expression": "6 * (3 + 4)"}'), "It is 42.")
    rig.engine.say(call(name="calculate", arguments='{"expression": "open(\'x\')"}'), "It is 41.")
    async with Recorder.connect(rig.url) as recorder:
        (group,) = await collect_groups(
            recorder, agent, [task_of("6 times 7?", "42", None)], group_size=2, concurrency=1
        )
    assert [(member.trajectory.reward, len(member.trajectory.streams)) for member in group.members] == [(1, 1), (0, 1)]
    assert "<tool_response>\n42\n" in rig.engine.prompt_text(1)
    assert "<tool_response>\nError" in rig.engine.prompt_text(3)
    await rig.check()


@pytest.mark.parametrize(
    ("ending", "reply", "verdict"),
    [("abort", "Cut", ("aborted", "why", None)), ("truncate", "Whole.<|im_end|>", ("truncated", "why", 1))],
)
async def test_an_agent_can_abort_after_a_cut_reply_or_truncate_with_its_reward(rig, ending, reply, verdict):
    async def agent(session, _):
        body = {"messages": [{"role": "user", "content": "Hello."}]}
        await rig.http.post(f"{session.base_url}/chat/completions", json=body, headers={"x-api-key": session.api_key})
        getattr(session, ending)("why")
        return 1

    rig.engine.then(reply)
    async with Recorder.connect(rig.url) as recorder:
        await collect_groups(recorder, agent, [None], group_size=1, progress=False)
        (session,) = await recorder.sessions()
    assert (session.outcome, session.reason, session.reward) == verdict


@pytest.mark.parametrize(("requests", "verdict"), [(1, ("aborted", "why")), (2, ("truncated", "session_limit"))])
async def test_a_failure_left_to_the_gateway_is_scored_if_the_policy_explains_it(rig, monkeypatch, requests, verdict):
    monkeypatch.setattr(limits, "SESSION_TURNS", 1)

    async def agent(session, _):
        for number in range(requests):
            body = {"messages": [user(f"Question {number}.")]}
            headers = {"x-api-key": session.api_key}
            await rig.http.post(f"{session.base_url}/chat/completions", json=body, headers=headers)
        episode_of(session).leave_to_gateway("why")
        return 1

    async with Recorder.connect(rig.url) as recorder:
        await collect_groups(recorder, agent, [None], group_size=1, progress=False)
        (session,) = await recorder.sessions()
    assert (session.outcome, session.reason, session.reward) == (*verdict, 1)
