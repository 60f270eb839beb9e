"""Where the time goes, and whether what is trained is what was drawn."""

import asyncio
import json
import re
from functools import partial

import pytest

from benchmarks.scheduling import limits
from benchmarks.slow_groups import train
from recorder import read_trajectories
from tests.support import planted, virtual_time
from tests.support.groups import member, take
from tests.support.models import chat_model, tiny_folder
from tests.support.pages import viewer, words
from tests.support.processes import tokentape_in_process
from tests.support.rig import quick_rig, running_rig, user
from trainer_bridge import Selection, alarms, bottleneck, report, steps


def lacking(store):
    return [alarm for alarm in alarms(report(store)) if alarm.startswith("Training lacks")]


async def pages(store, *paths):
    async with viewer(store) as http:
        return [words((await http.get(f"/ui{path}")).raise_for_status()) for path in paths]


@pytest.mark.slow
def test_skipping_the_slow_groups_raises_an_alarm_and_names_them(tmp_path):
    run = virtual_time.run(train(tmp_path, 10, 0.5, max_lag=1, on_stale="skip"))
    by_environment, alarm, *_ = lacking(tmp_path)
    assert by_environment.startswith("Training lacks groups of the environment slow.")
    assert re.match(r"Training lacks groups of the \w+ quarter by duration", alarm)
    figures = report(tmp_path)
    assert (figures["groups_trained"], figures["groups_skipped_stale"]) == (len(run.trained), len(run.skipped))
    printed = json.loads(tokentape_in_process("report", tmp_path, "--json").stdout)
    stale = {group["name"] for group in printed["skipped"]["trainer"] if group["skipped"] == "stale"}
    assert stale == {group.name for group in run.skipped}
    overview, time = asyncio.run(pages(tmp_path, "", "/time"))
    assert alarm in overview
    assert re.search(r"longest quarter \S+% .* Skipped last .* slow · \d+ (stale|incomplete)", time)


@pytest.mark.slow
def test_waiting_for_them_raises_none_and_each_step_says_what_it_waited_for(tmp_path):
    run = virtual_time.run(train(tmp_path, 8, 0.5, max_lag=1))
    assert (lacking(tmp_path), report(tmp_path)["groups_trained"]) == ([], 64)
    takes = steps(tmp_path)
    assert [(each.version, len(each.given)) for each in takes] == [(version, 8) for version in range(8)]
    assert sum(each.waited_seconds for each in takes) == pytest.approx(run.seconds - 8 * 0.5, abs=0.2)
    longest = max(takes, key=lambda each: each.waited_seconds)
    last = longest.waited_for[0]
    assert last.environment == "slow"
    assert re.search("A place was kept for it.* time: scorer 5.0 s", longest.why(last))
    assert longest.why(last) in " ".join(
        tokentape_in_process("time", tmp_path, "--version", longest.version).stdout.split()
    )
    assert longest.why(last) in asyncio.run(pages(tmp_path, f"/time?version={longest.version}"))[0]


async def draw(rig, environment, count, **finish):
    for number in range(count):
        await member(rig, f"{environment}-{number}", 1, settings={"environment": environment}, **finish)


async def test_a_group_counts_once_and_only_when_its_fate_is_known(tmp_path):
    store, archive = tmp_path / "tape", tmp_path / "archive"
    async with quick_rig(store, archive=str(archive)) as rig:
        await draw(rig, "sound", 8)
        await draw(rig, "broken", 6, outcome="aborted")
        first = await take(rig, 4)
        await take(rig, 4, after=first["position"])
        assert (lacking(store), report(store)["groups_trained"], report(store)["groups_skipped"]) == ([], 8, 0)
        for after in (first["position"], None, None):
            await take(rig, after=after)
        raised = 'tokentape_alarm{figure="shortfall_share",part="drawn_by_environment/broken"} 1'
        assert raised in (await rig.http.get("/metrics")).text
    figures = report(store)
    assert (figures["groups_trained"], figures["groups_skipped"], figures["groups_skipped_aborted"]) == (8, 6, 6)
    assert "environment broken. These are 43% of the groups that were drawn, and 0% of" in lacking(store)[0]
    assert (report(archive), steps(archive), bottleneck(archive)) == (figures, steps(store), bottleneck(store))
    assert report(store, only=Selection(environment="sound"))["groups_skipped"] == 0


@pytest.mark.parametrize(("is_played", "cause"), [(True, "no_reward"), (False, "incomplete")])
async def test_a_failing_scorer_parts_the_two_and_a_killed_producer_does_not(rig, is_played, cause):
    await member(rig, "first", 1, settings={"environment": "sound"})
    for number in range(6):
        agent = await rig.session(group=f"lost-{number}", group_size=1, environment="lost")
        await agent.chat([user("Hello.")])
        if is_played:
            await agent.finish()
        await agent.finish(interrupted=True)
    await draw(rig, "sound", 7)
    await take(rig)
    assert (report(rig.store)[f"groups_skipped_{cause}"], bool(lacking(rig.store))) == (6, is_played)


async def test_dynamic_sampling_is_shown_and_raises_no_alarm(rig):
    await draw(rig, "easy", 8)
    for number in range(4):
        for reward in (0, 1):
            await member(rig, f"hard-{number}", 2, reward, {"environment": "hard"})
    await take(rig, needs_spread=True)
    assert (report(rig.store)["drawn_by_environment/easy/trained_share"], lacking(rig.store)) == (0, [])


@pytest.mark.slow
def test_a_timeline_has_every_second_of_a_session_once(tmp_path):
    async def play():
        async with running_rig(tmp_path, chat_model(tiny_folder())) as rig:
            agent, other = [
                await rig.session(id=name, group="g", group_size=2, policy_models=["policy"])
                for name in ("agent", "other")
            ]
            ask = partial(agent.chat, model="policy")
            await asyncio.sleep(1)
            history = [user("Hello."), await ask([user("Hello.")]), user("More.")]
            await asyncio.sleep(2)
            await agent.chat([user("Judge.")], model="judge")
            await asyncio.sleep(1)
            await rig.control("/policy/pause")
            held = asyncio.gather(ask(history), ask([user("A title.")]))
            await asyncio.sleep(4)
            await rig.control("/policy/resume")
            await held
            for seconds, session, reward in ((5, agent, None), (6, other, None), (7, agent, 1)):
                await asyncio.sleep(seconds)
                await session.finish(reward=reward)
            return words(await rig.http.get("/ui/sessions/agent"))

    assert re.search(r"Time 26 s setup 1.0 s engine \d+ ms hold 10 s tool 3.0 s scorer 12 s", virtual_time.run(play()))
    session = next(each for each in read_trajectories(tmp_path) if each.id == "agent")
    timeline = session.timeline
    assert [each.start for each in timeline] + [session.scored_at] == [session.created_at] + [e.end for e in timeline]
    long = [
        (each.activity, each.cause, round(each.end - each.start)) for each in timeline if each.end > each.start + 0.5
    ]
    assert long[:4] == [("setup", None, 1), ("tool", None, 3), ("hold", "pause", 4), ("scorer", None, 5)]
    printed = " ".join(tokentape_in_process("show", tmp_path, "agent").stdout.split())
    assert "scorer 12 s, hold (group) 6.0 s, hold (pause) 4.0 s, tool 3.0 s, setup 1.0 s" in printed


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "run"), limits.RUNS)
def test_the_sentence_names_what_limits_a_run(limit, run):
    _, said = limits.measure(run)
    assert (said.limit, said.sentence.startswith(f"The {limit} limit")) == (limit, True)


@pytest.mark.slow
@pytest.mark.parametrize("between_steps", ["take", "evaluation"])
def test_a_trainer_is_not_blamed_for_the_time_in_which_it_samples_itself(tmp_path, between_steps):
    async def play(rig, name, seconds, **settings):
        agent = await rig.session(group=name, group_size=1, **settings)
        await asyncio.sleep(seconds)
        await agent.chat([user("Hello.")])
        await agent.finish(reward=1)

    async def loop():
        async with running_rig(tmp_path, chat_model(tiny_folder())) as rig:
            position = None
            for version in range(4):
                rig.engine.version = str(version)
                await rig.control("/policy/resume", version=version)
                await play(rig, f"train-{version}", 10)
                if between_steps == "take":
                    position = (await take(rig, 1, after=position))["position"]
                else:
                    await play(rig, f"eval-{version}", 20, split="eval")
                await asyncio.sleep(1)

    virtual_time.run(loop())
    found = bottleneck(tmp_path)
    assert (found.limit, found.shares["trainer"] < 0.1) == ("tools", True), found


async def test_the_environment_whose_tools_became_slow_is_found_by_one_command(tmp_path):
    await planted.plant(tmp_path)
    sentence = f"The tools of the environment {planted.SLOW} limit the run"
    alarm = f"In the environment {planted.SLOW}: The tools have become slow: from version {planted.SLOW_FROM} on"
    printed, timed = (" ".join(tokentape_in_process(name, tmp_path).stdout.split()) for name in ("report", "time"))
    (overview,) = await pages(tmp_path, "")
    assert all(sentence in text for text in (printed, timed, overview))
    assert (alarm in printed, alarm in overview, printed.count(": The tools have become slow")) == (True, True, 1)
    assert "scorer has become slow" not in printed
    assert bottleneck(tmp_path, environment=planted.HACKED).limit == "engines"
    before, after = (steps(tmp_path, version=version)[0] for version in (planted.SLOW_FROM - 1, planted.SLOW_FROM))
    assert (before.waited_seconds < 10, after.waited_for[0].environment) == (True, planted.SLOW)
