"""Environments under the runners: their mix, their saved place, curricula and evaluation on a schedule."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from recorder import TokentapeError
from recorder.retention import prune
from recorder.run import OFFERED_DRAWS
from recorder.threads import cancel_and_wait
from tests.support import virtual_time
from tests.support.agents import ask
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, tiny_folder
from tests.support.rig import quick_rig, running_rig, user
from trainer_bridge import Environment, Recorder, TaskHistory, collect_groups, learnable, report, supply_feed
from trainer_bridge.client.recorder import control_of

TASKS = [f"task {number}" for number in range(12)]


async def agent(session, task):
    await ask(session, user("Hello."))
    return 1


def taking(seconds):
    async def slow_agent(session, task):
        await agent(session, task)
        await asyncio.sleep(seconds())
        return await agent(session, task)

    return slow_agent


def tasks_of(groups):
    return [group.members[0].trajectory.task for group in groups]


async def everything(recorder, **asked):
    return (await recorder.feed("trainer").take(1000, wait=0, **asked)).groups


class Run:
    """A gateway on a virtual clock, with producers that can be killed."""

    def __init__(self, rig, recorder, stack):
        self.rig, self.recorder, self._stack = rig, recorder, stack

    def start(self, *environments, **settings):
        own = Recorder.connect(self.rig.url)
        producer = asyncio.create_task(supply_feed(own, environments, feed="trainer", **{"group_size": 1, **settings}))
        producer.recorder = own
        self._stack.push_async_callback(own.close)
        self._stack.push_async_callback(cancel_and_wait, [producer])
        return producer

    async def kill(self, producer):
        """Without its connections it can tidy nothing up."""
        await producer.recorder.close()
        await cancel_and_wait([producer])

    async def update(self, version):
        await self.recorder.pause(wait=True)
        self.rig.engine.version = str(version)
        await self.recorder.resume(version)


def simulate(store, play):
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            rig = await stack.enter_async_context(running_rig(store, chat_model(tiny_folder())))
            run = Run(rig, await stack.enter_async_context(Recorder.connect(rig.url)), stack)
            await run.update(0)
            async with asyncio.timeout(3000):
                await play(run)

    virtual_time.run(main())


async def test_each_environment_has_its_share_and_its_own_settings(recorder):
    async def halve(sessions, task):
        return [0.5] * len(sessions)

    async def endless():
        for number in itertools.count():
            yield {"number": number}

    environments = [
        Environment("math", agent, TASKS[:2], weight=3, epochs=None, group_size=2, sampling={"max_tokens": 50}),
        Environment("code", agent, endless(), score=halve),
    ]
    supply = asyncio.create_task(supply_feed(recorder, environments, feed="trainer", group_size=1, concurrency=1))
    groups = (await recorder.feed("trainer").take(8)).groups
    await cancel_and_wait([supply])
    sessions = [(len(group.members), group.members[0].trajectory) for group in groups]
    kinds = Counter((size, each.environment, each.reward, each.sampling["max_tokens"]) for size, each in sessions)
    assert kinds == {(2, "math", 1, 50): 6, (1, "code", 0.5, None): 2}
    assert len(set(tasks_of(groups))) == 4


@pytest.mark.parametrize(
    ("settings", "least", "most"), [({"weight": 2}, 8, 12), ({"weight": 2, "epochs": 1}, 2, 2), ({}, 2, 2)], ids=str
)
async def test_a_short_list_keeps_its_weight_until_the_others_have_been_played_once(recorder, settings, least, most):
    mix = [Environment("short", agent, ["x", "y"], **settings), Environment("long", agent, range(5))]
    await supply_feed(recorder, mix, feed="trainer", group_size=1)
    played = Counter(each.environment for each in await recorder.sessions())
    assert (least <= played["short"] <= most, played["long"]) == (True, 5)
    await supply_feed(recorder, mix, feed="trainer", group_size=1)
    assert len(await recorder.sessions()) == played.total()


def test_lost_groups_and_many_producers_leave_the_shares_as_they_are(tmp_path):
    played = Counter()

    async def flaky(session, task):
        played[task] += 1
        if task % 2 and played[task] == 1:
            session.abort("its sandbox broke")
        return await agent(session, task)

    async def play(run):
        feed = run.recorder.feed("trainer")
        await feed.set_ahead(1)
        for _ in range(3):
            run.start(Environment("flaky", flaky, range(99)), Environment("sound", agent, range(99)), concurrency=1)
        trained = Counter()
        for _ in range(30):
            batch = await feed.take(1)
            trained[batch.groups[0].members[0].trajectory.environment] += 1
            await batch.commit()
        assert 12 <= trained["flaky"] <= 18

    simulate(tmp_path, play)


async def test_producers_do_not_all_begin_with_one_environment(recorder):
    async def first_drawn():
        drawn = []

        def tasks(name):
            drawn.append(name)
            yield from ()

        await supply_feed(recorder, [Environment(name, agent, tasks(name)) for name in "ab"], feed="f", group_size=1)
        return drawn[0]

    assert {await first_drawn() for _ in range(30)} == {"a", "b"}


def test_an_environment_that_has_no_task_for_long_stops_no_other(tmp_path, caplog):
    async def play(run):
        proposed = asyncio.Queue()

        async def propose(session, task):
            proposed.put_nowait(task)
            return await agent(session, task)

        async def proposals():
            while True:
                yield await proposed.get()

        run.start(
            Environment("solve", agent, proposals(), weight=9), Environment("propose", propose, ["x", "y"], epochs=1)
        )
        assert sorted(tasks_of((await run.recorder.feed("trainer").take(4, wait=200)).groups)) == list("xxyy")
        assert "solve has had no task" in caplog.text

    simulate(tmp_path, play)


async def test_collect_groups_plays_each_environments_tasks_in_order(recorder):
    @dataclass
    class Task:
        folder: Path

    tasks = [Task(Path("a")), Task(Path("b")), Task(Path("a"))]
    environments = [Environment("files", agent, tasks), Environment("words", agent, iter(["x"]), split="eval")]
    names = tasks_of(await collect_groups(recorder, environments, group_size=1, progress=False))
    assert names[0] == names[2] != names[1]
    assert names[3] == "x"


@pytest.mark.parametrize("seed", range(2))
def test_each_task_is_trained_once_in_an_epoch_through_kills_and_rollbacks(tmp_path, seed):
    chance = random.Random(seed)

    async def play(run):
        def start():
            tasks = chance.sample(TASKS, len(TASKS))
            return run.start(Environment("a", taking(lambda: chance.choice([0.2, 5])), tasks, epochs=2), concurrency=3)

        producers, checkpoints = [start(), start()], [(None, [])]
        await run.recorder.feed("trainer").set_ahead(6)
        troubles = {1: "kill", 2: "cancel", 5: "roll back", 7: "kill", 11: "roll back"}
        for step in itertools.count():
            position, trained = checkpoints[-1]
            if len(trained) == 2 * len(TASKS):
                break
            batch = await run.recorder.feed("trainer", after=position).take(2, max_lag=2)
            checkpoints.append((batch.position, trained + tasks_of(batch.groups)))
            await batch.commit()
            if troubles.get(step) == "roll back":
                del checkpoints[-3:]
            await run.update(len(checkpoints) - 1)
            if step in troubles:
                await (run.kill(producers[0]) if troubles[step] == "kill" else cancel_and_wait(producers[:1]))
                producers = [producers[1], start()]
        await asyncio.gather(*producers)
        assert Counter(trained) == dict.fromkeys(TASKS, 2)
        assert (await run.recorder.feed("trainer", after=position).take(1, wait=0)).groups == []

    simulate(tmp_path, play)


def test_a_producer_that_has_read_far_ahead_to_find_its_place_plays_a_lost_task_next(tmp_path):
    played = []

    async def flaky(session, task):
        played.append(task)
        if task == 34 and played.count(task) == 1:
            session.abort("its sandbox broke")
        return await agent(session, task)

    async def play(run):
        await run.start(Environment("a", flaky, range(32)))
        await run.start(Environment("a", flaky, range(50)), concurrency=1)
        assert sorted(played[32:39]) == [32, 33, 34, 34, 35, 36, 37]
        assert sorted(tasks_of(await everything(run.recorder)), key=int) == [str(task) for task in range(50)]

    simulate(tmp_path, play)


@pytest.mark.slow
def test_a_rollback_of_more_groups_than_a_request_can_offer_is_played_again(tmp_path):
    count = OFFERED_DRAWS + 10

    async def play(run):
        await run.update(1)
        feed = run.recorder.feed("trainer")
        await feed.set_ahead(count)
        producer = run.start(Environment("a", agent, range(count + 5)), concurrency=8)
        await feed.take(count)
        await run.update(0)
        await feed.set_ahead(None)
        await producer
        assert sorted(map(int, tasks_of(await everything(run.recorder)))) == list(range(count + 5))

    simulate(tmp_path, play)


def test_a_task_that_is_lost_thousands_of_draws_after_it_was_read_is_played_soon(tmp_path):
    played = []

    async def play(run):
        is_far_ahead = asyncio.Event()

        async def flaky(session, task):
            played.append(task)
            if task == 5001:
                is_far_ahead.set()
            if played == [0]:
                await is_far_ahead.wait()
                session.abort("its sandbox broke")
            await asyncio.sleep(1)
            return await agent(session, task)

        environment = Environment("a", flaky, range(5030), curriculum=lambda past: not 0 < int(past.task) < 5000)
        await run.start(environment, concurrency=2)
        assert played[:10].count(0) == 2
        assert sorted(map(int, tasks_of(await everything(run.recorder)))) == [0, *range(5000, 5030)]

    simulate(tmp_path, play)


def test_a_producer_that_starts_before_the_trainers_next_take_plays_what_was_rolled_back(tmp_path):
    async def play(run):
        await run.update(1)
        await run.start(Environment("a", agent, ["x"]))
        await run.update(0)
        await run.start(Environment("a", agent, ["x"]))
        assert tasks_of(await everything(run.recorder)) == ["x"]

    simulate(tmp_path, play)


def test_a_group_that_is_given_up_before_its_first_member_begins_is_not_trained_too(tmp_path):
    async def play(run):
        first = Environment("a", taking(lambda: 20), ["x"], weight=1e9, epochs=1)
        await run.start(first, Environment("b", agent, ["y"], idle_timeout=5), concurrency=1)
        assert tasks_of(await everything(run.recorder)) == ["x", "y"]

    simulate(tmp_path, play)


def test_a_group_whose_producer_dies_while_scoring_it_is_played_again(tmp_path):
    async def play(run):
        is_scoring = asyncio.Event()

        async def score(sessions, task):
            if not is_scoring.is_set():
                is_scoring.set()
                await asyncio.Event().wait()
            return [1]

        producer = run.start(Environment("a", agent, ["x"], score=score))
        await is_scoring.wait()
        await run.kill(producer)
        await run.start(Environment("a", agent, ["x"], score=score))
        assert tasks_of(await everything(run.recorder)) == ["x"]

    simulate(tmp_path, play)


async def test_a_skipped_group_stays_skipped_once_its_task_may_have_been_played_again(rig, recorder):
    rig.engine.version = "1"
    environment = Environment("a", agent, ["x"], group_size=1)
    await supply_feed(recorder, environment, feed="trainer")
    await recorder.feed("monitor").take(1, wait=0, max_lag=0, current_version=5)
    await supply_feed(recorder, environment, feed="trainer")
    (first,) = await everything(recorder)
    assert await everything(recorder, max_lag=0, current_version=5) == []
    await supply_feed(recorder, environment, feed="trainer")
    (second,) = await everything(recorder)
    assert second.name != first.name


@pytest.mark.parametrize("loss", ["nothing", "the sessions", "the coordinator's database", "both"])
async def test_the_place_outlasts_the_gateway(tmp_path, loss):
    async def supply(tasks):
        async with quick_rig(tmp_path) as rig, Recorder.connect(rig.url) as recorder:
            await supply_feed(recorder, Environment("a", agent, iter(tasks)), feed="trainer", group_size=1)
            batch = await recorder.feed("trainer").take(100, wait=0)
            await batch.commit()
            return sorted(tasks_of(batch.groups))

    assert await supply([1, 2]) == ["1", "2"]
    if loss in ("the sessions", "both"):
        assert prune(tmp_path, time.time()).sessions == 2
    for path in tmp_path.glob("run-*.db*") if loss in ("the coordinator's database", "both") else []:
        path.unlink()
    assert await supply([3, 2, 1, 1]) == ["1", "3"]


async def test_producers_with_queues_of_their_own_lose_no_task(rig, recorder):
    async def from_queue(tasks):
        for task in tasks:
            await asyncio.sleep(0)
            yield task

    halves = [Environment("a", agent, from_queue(TASKS[start:6:2]), group_size=1) for start in (0, 1)]
    await asyncio.gather(*(supply_feed(recorder, half, feed="trainer") for half in halves))
    assert sorted(tasks_of(await everything(recorder))) == TASKS[:6]


async def test_a_broken_task_is_tried_three_times_and_a_broken_environment_stops_the_run(recorder, caplog):
    played = Counter()

    async def breaks_on_x(session, task):
        played[task] += 1
        return await agent(session, task) / (task != "x")

    await supply_feed(recorder, Environment("a", breaks_on_x, ["x", "y"]), feed="trainer", group_size=1)
    assert played == {"x": 3, "y": 1}
    assert "The task x of a was lost 3 times, last as aborted" in caplog.text
    both = [Environment(task, breaks_on_x, [task], epochs=None) for task in "xy"]
    with pytest.raises(TokentapeError, match="4 sessions in a row"):
        await supply_feed(recorder, both, feed="trainer", group_size=1, concurrency=2, max_failures_in_a_row=4)


async def test_tasks_that_were_left_out_get_one_try_from_a_new_producer_and_do_not_stop_it(recorder):
    played, broken = Counter(), {"x", "y", "z"}

    async def breaks(session, task):
        played[task] += 1
        return await agent(session, task) / (task not in broken)

    async def supply(tasks, epochs=1, **limit):
        environment = Environment("a", breaks, tasks, epochs=epochs, group_size=1)
        await supply_feed(recorder, environment, feed="trainer", concurrency=1, **limit)

    await supply(["x", "y", "z"])
    broken.remove("z")
    await supply(["x", "y", "z"], max_failures_in_a_row=2)
    assert played == {"x": 4, "y": 4, "z": 4}
    assert tasks_of(await everything(recorder)) == ["z"]


@pytest.mark.parametrize(
    ("rewards", "chance"),
    [([], 1), ([[1, 1]], 1), ([[1, 1], [0.9, 1]], 0.1), ([[1, 0], [0, 0.1], [0, 0]], 0.1), ([[0, 0], [0, 1]], 1)],
)
def test_the_built_in_curriculum(rewards, chance):
    assert learnable()(TaskHistory("x", 3, rewards)) == chance


async def test_a_curriculum_thins_out_settled_tasks_and_all_producers_agree_on_which(recorder):
    rewards = {"always": itertools.repeat(1), "never": itertools.repeat(0), "sometimes": itertools.cycle([0, 1])}

    async def scripted(session, task):
        await agent(session, task)
        return next(rewards[task])

    environment = Environment("a", scripted, list(rewards), group_size=1, epochs=20, curriculum=learnable(probe=0.2))
    await supply_feed(recorder, environment, feed="trainer", concurrency=1)
    played = Counter(tasks_of(await everything(recorder)))
    assert played["sometimes"] == 20
    assert all(2 < played[task] < 10 for task in ("always", "never"))
    await supply_feed(recorder, environment, feed="trainer")
    assert Counter(tasks_of(await everything(recorder))) == played


async def test_tasks_that_a_curriculum_passes_over_cost_few_calls(recorder, monkeypatch):
    control, calls = control_of(recorder), []
    call = control.json
    monkeypatch.setattr(control, "json", lambda *given, **named: calls.append(given) or call(*given, **named))
    environment = Environment("a", agent, range(1000), group_size=1, curriculum=lambda history: history.task == "999")
    await supply_feed(recorder, environment, feed="trainer")
    assert len(calls) < 100
    assert tasks_of(await everything(recorder)) == ["999"]


async def test_a_task_that_a_curriculum_has_picked_is_played_again_whatever_it_says_by_then(rig, recorder):
    chances = iter([1])
    environment = Environment("a", agent, ["x"], group_size=1, curriculum=lambda _: next(chances, 0))
    rig.engine.version = "1"
    await recorder.resume(1)
    await supply_feed(recorder, environment, feed="trainer")
    rig.engine.version = "0"
    await recorder.resume(0)
    await supply_feed(recorder, environment, feed="trainer")
    assert tasks_of(await everything(recorder)) == ["x"]


def test_dynamic_sampling_fills_each_batch_and_unfinished_groups_are_carried_over_whole(tmp_path):
    members = Counter()

    async def uneven(session, task):
        members[task] += 1
        is_second = members[task] == 2
        await taking(lambda: 10 if is_second and task % 4 == 1 else 0.1)(session, task)
        return is_second and task % 3 > 0

    async def play(run):
        feed = run.recorder.feed("trainer")
        await feed.set_ahead(5)
        run.start(Environment("a", uneven, range(12)), group_size=2)
        steps = []
        for version in range(4):
            batch = await feed.take(2, max_lag=1, needs_spread=True)
            assert [len(group.members) for group in batch.groups] == [2, 2]
            steps.append([int(task) for task in tasks_of(batch.groups)])
            await run.update(version + 1)
            await batch.commit()
        assert sorted(itertools.chain(*steps)) == [task for task in range(12) if task % 3]
        assert 1 in steps[0] + steps[1]

    simulate(tmp_path, play)


async def test_a_reward_function_decides_what_has_spread_and_is_stored(recorder):
    await supply_feed(recorder, agent, ["flat", "spread", "later"], feed="trainer", group_size=2, task=str)
    rewards = {each.id: 0.5 if each.task == "flat" else each.created_at % 1 for each in await recorder.sessions()}
    batch = await recorder.feed("trainer").take(2, needs_spread=True, reward_function=lambda each: rewards[each.id])
    assert sorted(tasks_of(batch.groups)) == ["later", "spread"]
    assert [(each.task, each.cause) for each in batch.skipped_groups] == [("flat", "no_spread")]
    for session in await recorder.sessions(task="spread"):
        assert session.rewards == {"trained": rewards[session.id]}


async def evaluations(recorder):
    """The tasks that count, by the versions that sampled each session."""
    found = {}
    for listed in await recorder.sessions(split="eval"):
        session = await recorder.trajectory(listed.id)
        if session.group_state == "complete" and not session.rolled_back:
            versions = {span.version for stream in session.streams for span in stream.versions}
            found.setdefault(",".join(sorted(versions)), []).append(session.task)
    return {versions: sorted(tasks) for versions, tasks in found.items()}


def test_an_evaluation_has_the_weights_that_it_names_through_a_kill_and_a_rollback(tmp_path):
    held_out = Environment("held-out", taking(lambda: 3), ["x", "y", "z"], split="eval", every=2, group_size=2)
    environments = [Environment("a", agent, TASKS, epochs=None), held_out]

    async def play(run):
        feed = run.recorder.feed("trainer")
        await feed.set_ahead(2)
        producer = run.start(*environments, concurrency=2)
        for step, version in enumerate([1, 2, 3, 4, 5, 3, 4, 5]):
            await (await feed.take(1, max_lag=1)).commit()
            await run.update(version)
            if step == 1:
                await asyncio.sleep(4)
                await run.kill(producer)
                run.start(*environments, concurrency=2)
        assert await evaluations(run.recorder) == {version: list("xxyyzz") for version in "024"}
        figures = report(tmp_path)
        names = ("version", "tasks", "sessions_scored", "tasks_short_of_2")
        assert [figures[f"eval/held-out/{name}"] for name in names] == [4, 3, 6, 0]

    simulate(tmp_path, play)


def test_an_update_that_the_gateway_was_not_told_of_spoils_no_evaluation(tmp_path):
    async def play(run):
        run.start(Environment("held-out", taking(lambda: 3), ["x", "y"], split="eval", every=1), concurrency=1)
        await asyncio.sleep(4.5)
        run.rig.engine.version = "1"
        await run.recorder.resume(1)
        await asyncio.sleep(1)
        await run.recorder.pause()
        assert await evaluations(run.recorder) == {"0": ["x"], "1": ["x", "y"]}

    simulate(tmp_path, play)


def test_an_evaluation_on_engines_of_its_own_holds_no_update_of_the_trainers(tmp_path):
    held_out = Environment("held-out", taking(lambda: 30), ["x"], split="eval", every=5, policy="frozen")

    async def play(run):
        await run.recorder.resume(5, policy="frozen")
        with pytest.raises(TokentapeError, match="whichever weights"):
            await run.start(held_out)
        engine = ScriptedEngine(run.rig.engine.vocabulary)
        engine.version = "5"
        await run.rig.engine.stack.enter_async_context(engine.serving())
        await run.rig.control("/engines", url=engine.url, policy="frozen")
        run.start(held_out)
        await asyncio.sleep(1)
        await run.update(6)
        (session,) = await run.recorder.sessions(outcome="open")
        await run.recorder.pause(policy="frozen")
        assert await evaluations(run.recorder) == {"5": ["x"]}
        assert (await run.recorder.trajectory(session.id)).metadata == {"pinned_by": "engines of its own"}

    simulate(tmp_path, play)


def test_announcing_an_adapter_needs_no_pause_and_waits_for_the_evaluation(tmp_path):
    async def play(run):
        run.start(Environment("held-out", taking(lambda: 3), ["x", "y"], split="eval", every=2), concurrency=1)
        await asyncio.sleep(1)
        await run.recorder.resume(1, adapter="step-1")
        assert await evaluations(run.recorder) == {"0": ["x", "y"]}

    simulate(tmp_path, play)


def test_an_evaluation_of_its_own_policy_shares_no_adapter_or_pause_with_training(tmp_path):
    held_out = Environment("held-out", taking(lambda: 3), ["x", "y"], split="eval", every=5, policy="frozen")

    async def play(run):
        await run.recorder.resume(5, adapter="step-5", policy="frozen")
        await run.recorder.pause()
        run.start(Environment("a", agent, TASKS), held_out, concurrency=1, adapter="moving")
        await asyncio.sleep(1)
        await asyncio.wait_for(run.recorder.pause(policy="frozen"), 60)
        assert await evaluations(run.recorder) == {"5": ["x", "y"]}
        assert {call.body["lora_path"] for call in run.rig.engine.log} == {"step-5"}

    simulate(tmp_path, play)


async def test_an_evaluation_of_the_trained_policy_has_the_runners_adapter(rig, recorder):
    await recorder.resume(0, policy="solver")
    feed = recorder.feed("trainer", policy="solver")
    await feed.set_ahead(1)
    both = [
        Environment("a", agent, ["x"], policy="solver"),
        Environment("held-out", agent, ["x"], policy="solver", split="eval", every=1),
    ]
    supply = asyncio.create_task(supply_feed(recorder, both, feed="trainer", group_size=1, adapter="solver"))
    await feed.take(1)
    await recorder.pause(policy="solver")
    await cancel_and_wait([supply])
    assert [call.body["lora_path"] for call in rig.engine.log] == ["solver"] * 2


def test_an_evaluation_that_spans_policies_holds_the_updates_of_each(tmp_path):
    async def both(session, task):
        session.of_policy("critic").reward = await taking(lambda: 3)(session.of_policy("critic"), task)
        return await agent(session, task)

    async def play(run):
        await run.recorder.resume(0, policy="critic")
        run.start(Environment("held-out", both, ["x"], split="eval", every=1, other_policies=["critic"]))
        await asyncio.sleep(1)
        for policy in ("critic", "default"):
            await asyncio.wait_for(run.recorder.pause(policy=policy), 60)
        assert await evaluations(run.recorder) == {"0": ["x", "x"]}
        await run.recorder.resume(1)
        await asyncio.wait_for(run.recorder.pause(policy="critic"), 60)
        await asyncio.wait_for(run.recorder.resume(1, adapter="step-1", policy="critic"), 60)

    simulate(tmp_path, play)


async def test_an_evaluation_that_no_version_would_be_due_for_is_refused(rig, recorder):
    rig.engine.version = "step-10"
    await recorder.resume("step-10")
    held_out = Environment("held-out", agent, ["x"], split="eval", every=10, group_size=1)
    with pytest.raises(TokentapeError, match="'step-10' is no integer"):
        await asyncio.wait_for(supply_feed(recorder, held_out, feed="trainer"), 20)


@pytest.mark.parametrize(("end", "least", "most"), [("cancel", 0, 1), ("kill", 300, 400)])
def test_an_update_does_not_wait_for_ever_for_a_producer_that_is_gone(tmp_path, end, least, most):
    async def play(run):
        producer = run.start(Environment("held-out", taking(lambda: 30), ["x"], split="eval", every=1))
        await asyncio.sleep(1)
        await (run.kill(producer) if end == "kill" else cancel_and_wait([producer]))
        began = asyncio.get_running_loop().time()
        await run.update(1)
        assert least <= asyncio.get_running_loop().time() - began < most

    simulate(tmp_path, play)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": "one task"}, "iterable of tasks"),
        ({"weight": 0}, "weight above 0"),
        ({"weight": float("nan")}, "weight above 0"),
        ({"epochs": 0}, "whole numbers"),
        ({"every": 2}, 'needs split="eval"'),
        ({"split": "eval"}, "needs `every`"),
        ({"split": "eval", "every": 1, "curriculum": learnable()}, "Leave out epochs and curriculum"),
        ({"tasks": iter(TASKS), "epochs": 2}, "can't be read again"),
        ({"tasks": [object()]}, "Set `task`"),
        ({"task": len}, "name as text"),
        ({"name": "other"}, "2 environments have the name"),
    ],
)
async def test_a_mistake_in_an_environment_is_named(settings, message, recorder):
    async def supply():
        wrong = Environment(**{"name": "a", "agent": agent, "tasks": TASKS, **settings})
        await supply_feed(recorder, [wrong, Environment("other", agent, [])], feed="trainer", group_size=1)

    with pytest.raises(TokentapeError, match=message):
        await supply()
