import asyncio
import itertools
import time

import pytest

from gateway.control.coordinator import Coordinator
from recorder import TokentapeError
from recorder.threads import cancel_and_wait
from tests.support import agents
from tests.support.rig import quick_rig, until, user
from trainer_bridge import BlockingRecorder, Recorder, collect_groups, grpo_groups, supply_feed
from trainer_bridge.client.control import Control
from trainer_bridge.client.recorder import control_of


def agent_with(rewards):
    """An agent whose rewards for each task come round in order."""
    cycles = {task: itertools.cycle(each) for task, each in rewards.items()}

    async def agent(session, task):
        await agents.ask(session, user("Hello."))
        return next(cycles[task])

    return agent


@pytest.mark.slow
async def test_a_trainer_that_resumes_from_a_checkpoint_gets_each_later_group_once(recorder):
    made = await collect_groups(recorder, agent_with({"t": [1, 0]}), "tttt", group_size=2, concurrency=1)
    feed = recorder.feed("trainer")
    saved, lost = await feed.take(1), await feed.take(2)
    await lost.commit()
    resumed = await recorder.feed("trainer", after=saved.position).take(5, wait=0)
    assert [group.name for group in saved.groups + resumed.groups] == [group.name for group in made]
    assert [round(member.advantage, 3) for member in saved.groups[0].members] == [0.707, -0.707]
    assert saved.groups[0].members[0].trajectory.streams[0].loss_mask.any()


@pytest.mark.slow
async def test_a_trainer_that_wants_spread_is_not_deadlocked_by_tasks_without_any(recorder):
    feed = recorder.feed("trainer")
    await feed.set_ahead(2)
    agent = agent_with({"flat": [1], "mixed": [1, 0]})
    tasks = itertools.cycle(["flat"] * 3 + ["mixed"])
    supply = asyncio.create_task(supply_feed(recorder, agent, tasks, feed="trainer", group_size=2, concurrency=2))

    async def has_run_ahead():
        return (await feed.state())["backlog"] == 2

    await until(has_run_ahead)
    assert len(await recorder.sessions()) == 4
    for _ in range(2):
        batch = await asyncio.wait_for(feed.take(1, needs_spread=True), 30)
        assert batch.skipped == {"no_spread": 3}
        await batch.commit()
    supply.cancel()
    await asyncio.gather(supply, return_exceptions=True)
    assert await recorder.sessions(outcome="open") == []


@pytest.mark.slow
async def test_a_supply_of_groups_in_which_nothing_counts_stops_with_the_cause(recorder):
    async def broken(session, task):
        raise ConnectionError("no sandbox")

    with pytest.raises(TokentapeError, match=r"in a row.*no sandbox"):
        await supply_feed(recorder, broken, itertools.count(), feed="trainer", group_size=1, concurrency=1)


async def test_each_task_gets_its_label_and_metadata_and_sessions_are_found_by_them(recorder, monkeypatch):
    monkeypatch.setattr("trainer_bridge.client.control._PAGE_SIZE", 1)
    agent = agent_with({"a&b": [1], "c": [0]})
    labels = {"task": str.upper, "metadata": lambda task: {"row": task}}
    await collect_groups(recorder, agent, ["a&b", "c"], group_size=2, **labels)
    listed = await recorder.sessions(task="A&B", split="train")
    assert [(each.reward, each.metadata, each.group_state) for each in listed] == [(1, {"row": "a&b"}, "complete")] * 2
    assert (await recorder.trajectory(listed[0].id)).task == "A&B"
    assert await recorder.sessions(split="eval") == []


async def test_the_members_of_a_collected_group_can_be_grouped_again_without_its_aborted_one(recorder):
    (group,) = await collect_groups(recorder, agent_with({"t": [1, 0, float("nan")]}), "t", group_size=3, concurrency=1)
    (again,) = grpo_groups(member.trajectory for member in group.members)
    assert (len(again.members), len(group.left_out)) == (2, 1)


async def test_a_producer_that_is_cancelled_or_stops_short_leaves_incomplete_groups(recorder):
    async def produce(sessions, then):
        async with recorder.group(size=2) as group:
            for number in range(sessions):
                async with group.session() as session:
                    await agents.ask(session, user("Hello."))
                    session.reward = 1
                    if number:
                        await then()

    await produce(1, None)
    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(produce(2, lambda: asyncio.current_task().cancel() and asyncio.sleep(10)))
    assert [each.group_state for each in await recorder.sessions()] == ["incomplete"] * 3
    assert (await recorder.feed("trainer").state())["begun"] == 0


@pytest.mark.slow
async def test_the_sessions_of_a_silent_recorder_are_aborted_and_those_of_a_busy_one_are_not(rig, monkeypatch):
    monkeypatch.setattr("gateway.control.coordinator.SILENCE_SECONDS", 1.0)
    monkeypatch.setattr("gateway.control.coordinator.SWEEP_SECONDS", 0.05)
    monkeypatch.setattr("trainer_bridge.client.control.BEAT_SECONDS", 0.1)
    owner = {"X-Tokentape-Owner": "dead"}

    async def with_a_blocked_loop():
        async with Recorder.connect(rig.url) as recorder, recorder.group(size=1) as group, group.session() as session:
            await agents.ask(session, user("Hello."))
            time.sleep(2.5)  # noqa: ASYNC251
        return session.trajectory.outcome

    await rig.http.post("/sessions", json={"id": "left", "group": "g", "group_size": 2}, headers=owner)
    await rig.http.post("/groups", json={"name": "begun", "size": 2}, headers=owner)
    unowned = await rig.session()
    assert await asyncio.to_thread(asyncio.run, with_a_blocked_loop()) == "completed"
    left = (await rig.http.get("/sessions/left")).json()
    assert (left["outcome"], left["reason"], left["group_state"]) == ("aborted", "owner_lost", "incomplete")
    assert (await unowned.trajectory())["outcome"] == "open"
    assert (await rig.http.get("/feeds/trainer")).json()["begun"] == 1  # The busy one's, which awaits its reward.


@pytest.mark.slow
async def test_the_blocking_recorder_has_groups_and_feeds_too(rig):
    def produce_and_take():
        with BlockingRecorder.connect(rig.url) as recorder:
            feed = recorder.feed("trainer")
            feed.set_ahead(1)
            with recorder.group(size=2, task="t17", feed="trainer") as group:
                for reward in (1, 0):
                    with group.session() as session:
                        asyncio.run(agents.ask(session, user("Hello.")))
                        session.reward = reward
            batch = feed.take(1)
            batch.commit()
            assert [member.trajectory.task for member in batch.groups[0].members] == ["t17"] * 2
            assert (batch.groups[0].name, feed.state()["backlog"], feed.state()["ahead"]) == (group.name, 0, 1)
            assert recorder.trajectory(recorder.sessions(group=group.name)[-1].id).reward == 0

    await asyncio.to_thread(produce_and_take)


@pytest.mark.slow
async def test_producers_that_wait_for_room_leave_their_recorder_its_connections(recorder):
    feed = recorder.feed("trainer")
    await feed.set_ahead(1)

    async def produce():
        async with recorder.group(size=1, feed="trainer") as group, group.session() as session:
            await agents.ask(session, user("Hello."))
            session.reward = 1

    producers = [asyncio.create_task(produce()) for _ in range(150)]
    try:
        async with asyncio.timeout(20):
            await asyncio.wait(producers, return_when=asyncio.FIRST_COMPLETED)
            async with recorder.group(size=1, feed="trainer", split="eval"):
                assert len((await feed.take(1)).groups) == 1
    finally:
        await cancel_and_wait(producers)


@pytest.mark.slow
async def test_a_trainer_that_polls_is_not_deadlocked_by_the_groups_that_it_skips(recorder):
    feed = recorder.feed("trainer")
    await feed.set_ahead(2)
    agent = agent_with({"flat": [1], "mixed": [1, 0]})
    tasks = ["flat"] * 3 + ["mixed"]
    supply = asyncio.create_task(supply_feed(recorder, agent, tasks, feed="trainer", group_size=2, concurrency=2))

    async def gets_a_group():
        return (await feed.take(1, wait=0, needs_spread=True)).groups

    await until(gets_a_group)
    await supply


async def test_a_group_is_of_the_split_that_the_gateway_gives_its_sessions(tmp_path):
    async with quick_rig(tmp_path, session_defaults={"split": "eval"}) as rig, Recorder.connect(rig.url) as recorder:
        for given, split in [({}, "eval"), ({"split": "train"}, "train")]:
            (group,) = await collect_groups(recorder, agent_with({"t": [1]}), "t", group_size=1, **given)
            assert [member.trajectory.split for member in group.members] == [split]


def losing(recorder, tasks):
    """An agent whose session is gone by the end of each of `tasks`, as if with its node."""

    async def agent(session, task):
        await agents.ask(session, user("Hello."))
        if task in tasks:
            await control_of(recorder)._fetch(f"/sessions/{session.id}", method="DELETE")
        if task == "lost in a turn":
            raise ConnectionError
        if task == "opened anew":  # As a gateway without an admin key does for any request.
            await agents.ask(session, user("Hello."))
        return 1

    return agent


@pytest.mark.slow
async def test_a_supply_goes_on_when_sessions_are_lost_but_not_when_all_are(recorder):
    lost = ["lost in a turn", "lost at the finish", "opened anew"]
    settings = {"feed": "trainer", "concurrency": 1, "task": str}
    await supply_feed(recorder, losing(recorder, lost), [*lost, "kept"], group_size=2, **settings)
    (group,) = (await recorder.feed("trainer").take(4, wait=0)).groups
    assert [member.trajectory.task for member in group.members] == ["kept"] * 2
    with pytest.raises(TokentapeError, match=r"in a row.*no longer has"):
        await supply_feed(
            recorder, losing(recorder, lost), itertools.cycle(lost), group_size=1, max_failures_in_a_row=6, **settings
        )
    for task in lost:
        with pytest.raises(TokentapeError, match="no longer has"):
            await collect_groups(recorder, losing(recorder, lost), [task], group_size=2)


async def test_a_take_passes_over_a_group_that_is_lost_before_its_download(rig, recorder, monkeypatch):
    first, second = await collect_groups(recorder, agent_with({"t": [1]}), "tt", group_size=1, concurrency=1)
    download = Control.trajectory

    async def too_late(control, session_id):
        await rig.http.delete(f"/sessions/{first.members[0].trajectory.id}")
        return await download(control, session_id)

    monkeypatch.setattr(Control, "trajectory", too_late)
    batch = await recorder.feed("trainer").take(1)
    assert ([group.name for group in batch.groups], batch.skipped) == ([second.name], {"incomplete": 1})

    monkeypatch.setattr(Control, "trajectory", lambda control, _: download(control, "never-there"))
    with pytest.raises(TokentapeError, match="no session"):
        await recorder.feed("trainer").take(1)


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr("gateway.control.coordinator.SILENCE_SECONDS", 0.2)
    monkeypatch.setattr("gateway.control.coordinator.SWEEP_SECONDS", 0.05)


@pytest.mark.slow
@pytest.mark.usefixtures("_impatient")
async def test_the_sessions_of_a_recorder_that_dies_in_a_pause_are_aborted(rig):
    await rig.control("/policy/pause")
    await rig.http.post("/sessions", json={"id": "left"}, headers={"X-Tokentape-Owner": "dead"})

    async def is_aborted():
        return (await rig.http.get("/sessions/left")).json().get("reason") == "owner_lost"

    await until(is_aborted)


@pytest.mark.usefixtures("_impatient")
async def test_a_recorder_that_wakes_just_as_it_is_given_up_keeps_its_new_session(rig, monkeypatch):
    owner, has_swept, end_owned = {"X-Tokentape-Owner": "idle"}, asyncio.Event(), Coordinator._end_owned

    async def after_a_create(*arguments):
        await rig.http.post("/sessions", json={"id": "new"}, headers=owner)
        await end_owned(*arguments)
        monkeypatch.setattr("gateway.control.coordinator.SILENCE_SECONDS", 60.0)
        has_swept.set()

    monkeypatch.setattr(Coordinator, "_end_owned", after_a_create)
    await rig.http.post("/owners/idle/heartbeat")
    await has_swept.wait()
    assert (await rig.http.get("/sessions/new", headers=owner)).json()["outcome"] == "open"


@pytest.mark.parametrize(("route", "state"), [("/sessions", "incomplete"), ("/finish", "complete")])
async def test_a_producer_that_is_cancelled_in_a_call_leaves_no_session_open(recorder, monkeypatch, route, state):
    call = Control.json

    async def cancelled_on_the_way(control, path, *body, **options):
        if path == route == "/sessions":  # The gateway has made the session, and its answer is still to come.
            answer = await call(control, path, *body, **options)
            producer.cancel()
            return await asyncio.sleep(0.01, answer)
        if path.endswith(route):
            producer.cancel()
        return await call(control, path, *body, **options)

    monkeypatch.setattr(Control, "json", cancelled_on_the_way)
    producer = asyncio.create_task(collect_groups(recorder, agent_with({"t": [1]}), "t", group_size=1))
    with pytest.raises(asyncio.CancelledError):
        await producer
    assert [each.group_state for each in await recorder.sessions()] == [state]
