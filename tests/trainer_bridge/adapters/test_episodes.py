"""What the trainers' modules share, tested without a trainer."""

import asyncio

import pytest

from recorder import TokentapeError
from tests.support.agents import ask
from trainer_bridge import Recorder
from trainer_bridge.adapters.episodes import play, session_options, task_of
from trainer_bridge.client.runner import failure_limit

TASK = task_of("Hello.", None, None)


@pytest.fixture
async def recorder(rig):
    async with Recorder.connect(rig.url) as recorder:
        yield recorder


async def no_sandbox(session, task):
    raise ConnectionError("no sandbox")


async def test_failures_in_a_row_stop_the_run_and_every_later_episode(rig, recorder):
    for _ in range(2):
        assert (await play(recorder, no_sandbox, {}, {}, max_failures=3)).outcome == "aborted"
    for _ in range(2):
        with pytest.raises(TokentapeError, match=r"3 sessions in a row.*ConnectionError: no sandbox"):
            await play(recorder, no_sandbox, {}, {}, max_failures=3)
    assert len(await rig.trajectories()) == 3


async def test_quick_failures_among_slow_episodes_are_not_in_a_row(recorder):
    failures_have_ended = asyncio.Event()

    async def slow(session, task):
        await failures_have_ended.wait()
        await ask(session, {"role": "user", "content": "Hello."})
        return 1.0

    agents = [no_sandbox, no_sandbox, slow] * 3
    plays = [asyncio.create_task(play(recorder, agent, {}, {}, max_failures=3)) for agent in agents]
    await asyncio.gather(*(each for each, agent in zip(plays, agents, strict=True) if agent is no_sandbox))
    failures_have_ended.set()
    assert [session.reward for session in await asyncio.gather(*plays)] == [None, None, 1] * 3


def test_the_limit_of_failures_grows_with_the_group_and_has_to_be_a_count():
    assert [failure_limit(None, 1), failure_limit(None, 16), failure_limit(5, 16)] == [32, 128, 5]
    with pytest.raises(TokentapeError, match="max_failures_in_a_row"):
        failure_limit("many", 4)


def test_a_tasks_name_is_readable_and_differs_with_any_part_of_the_row():
    rows = [("Fix\n the bug.", 1, {}), ("Fix\n the bug.", 2, {}), ("Fix\n the bug.", 1, {"repository": "other"})]
    names = [session_options(task_of(*row), {}, {}, {})["task"] for row in [*rows, rows[0]]]
    assert len(set(names)) == 3
    assert all(name.startswith("Fix the bug. #") for name in names)


def test_the_trainers_sampling_becomes_the_sessions_or_is_refused():
    given = {"temperature": 0.6, "max_new_tokens": 9, "repetition_penalty": 1.1, "stop": None, "logprobs": True}
    options = session_options(TASK, {}, {"sampling": {"temperature": 1, "top_k": 5}}, given)
    assert options["sampling"] == {"temperature": 0.6, "top_k": 5, "max_tokens": 9, "repetition_penalty": 1.1}
    assert options["allow"] == ["penalties"]
    with pytest.raises(TokentapeError, match="sampling_seed=0"):
        session_options(TASK, {}, {}, {"sampling_seed": 0})


@pytest.mark.parametrize(("from_user", "clock"), [({}, "agent"), ({"clock": "wall"}, "wall")])
def test_under_a_trainer_the_clock_is_the_agents_unless_the_user_says_otherwise(from_user, clock):
    assert session_options(TASK, {"group": "g"}, from_user, {})["clock"] == clock
