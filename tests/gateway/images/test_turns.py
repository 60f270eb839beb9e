import numpy as np
import pytest

from gateway.backends.connect import connect
from gateway.check import check_engine
from recorder import read_trajectories
from recorder.messages import digest_of
from tests.support.rig import Agent, assistant, quick_rig, user
from tests.support.vision import picture, seeing_model, showing

FIRST, SECOND = picture(1), picture(2, 64, 128)
PAD = "<|image_pad|>"


async def two_turns(agent, **body):
    messages = [showing(FIRST, "What is this?")]
    messages += [await agent.chat(messages, **body), showing("And this?", SECOND)]
    return [*messages, await agent.chat(messages, **body)]


async def failure(agent):
    answer = await agent.post(messages=[showing(FIRST)])
    assert answer.status_code == 502, answer.text
    assert (await agent.trajectory())["turns"] == []
    return answer.json()["error"]


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
async def test_an_engine_gets_one_placeholder_an_image_and_its_echo_is_checked(start_seeing, kind):
    rig = await start_seeing(kind=kind)
    agent = await rig.session(delivery="live")
    messages = await two_turns(agent)
    await agent.post(messages=[*messages, user("Streamed?")], stream=True)
    body = rig.engine.log[-1].body
    assert (body.get("input_ids") or body["token_ids"]).count(rig.engine.eyes.pad) == 2
    assert [turn["provenance"]["image_check"] for turn in (await agent.trajectory())["turns"]] == ["echo"] * 3
    await rig.check()


@pytest.mark.parametrize("kind", ["sglang", "vllm"])
async def test_an_echo_that_differs_or_stops_coming_is_bad_evidence(start_seeing, kind):
    rig = await start_seeing(kind=kind)
    await two_turns(await rig.session())
    eyes, read = rig.engine.eyes, rig.engine.eyes.read

    def with_another_spelling(*arguments):
        first, *rest = read(*arguments)["prompt_token_ids"]
        return {"prompt_token_ids": [first + 1, *rest]}

    eyes.read = with_another_spelling
    error = await failure(await rig.session())
    assert (error["code"], "differ from position 0" in error["message"]) == ("bad_evidence", True)
    eyes.read = lambda *arguments: read(*arguments) and {}
    assert "didn't echo" in (await failure(await rig.session()))["message"]


@pytest.mark.parametrize(
    ("kind", "fault", "named"),
    [
        ("sglang", {"tokenizes_again": True}, "--mm-preprocess-cache-size-mb"),
        ("sglang", {"dropped": {"image_data"}}, "Its images were dropped"),
        ("vllm", {"is_blind": True}, "it sees neither"),
        ("vllm-completions", {}, "/v1/completions drops images. Give --enable-scale-out"),
    ],
)
async def test_an_engine_that_fails_the_probe_gets_no_image_and_still_serves_text(start_seeing, kind, fault, named):
    rig = await start_seeing(kind=kind)
    vars(rig.engine.eyes).update(fault)
    agent = await rig.session()
    assert named in (await failure(agent))["message"]
    assert (await agent.verdict(agent_failed=True), rig.engine.log) == (("aborted", "engine_failed"), [])
    await (await rig.session()).chat([user("Hello.")])


async def test_without_an_echo_the_provenance_says_that_only_the_length_was_checked(rig, agent):
    rig.engine.eyes.dropped = {"return_prompt_token_ids"}
    await two_turns(agent)
    assert (await agent.trajectory())["turns"][0]["provenance"]["image_check"] == "length"


async def test_vllm_gets_each_file_once_and_again_after_a_miss_or_new_weights(start_seeing):
    rig = await start_seeing(kind="vllm")
    agent = await rig.session()
    messages = await two_turns(agent)
    rig.engine.eyes.cache.clear()
    await agent.chat([*messages, user("Lost.")])
    await agent.chat([*messages, user("Known.")])
    await rig.control("/policy/resume", version="2")
    await agent.chat([*messages, user("Updated.")])
    sent = [["url" in part for part in call.body["content_parts"]] for call in rig.engine.log]
    assert sent == [[True], [False, True], [True, True], [False, False], [True, True]]
    await rig.check()


async def test_an_engines_limit_on_images_is_the_requests_fault(start_seeing):
    rig = await start_seeing(kind="vllm")
    rig.engine.eyes.most_images = 1
    answer = await (await rig.session()).post(messages=[showing(FIRST, SECOND)])
    assert (answer.status_code, "At most 1 image" in answer.text) == (400, True)


async def test_a_placeholder_that_a_page_spells_stays_text(rig, agent):
    await agent.chat([showing(f"{PAD} and <image> and <|video_pad|>", FIRST)])
    assert rig.engine.log[0].prompt.count(rig.engine.eyes.pad) == 6
    await rig.check()


async def test_placeholders_are_banned_beside_images_and_one_that_is_sampled_anyway_is_not_kept(rig, agent):
    await agent.chat([user("Hello.")])
    rig.engine.then(f"A {PAD}", abort=True)
    await two_turns(agent)
    banned = [[rig.model.vocabulary.decode([int(id)]) for id in c.params["logit_bias"] or ()] for c in rig.engine.log]
    assert banned[:2] == [[], ["<|vision_start|>", PAD, "<|video_pad|>"]]
    assert (await agent.counters())["placeholder_resampled"] == 1
    assert not any("shaped_by" in turn["provenance"] for turn in (await agent.trajectory())["turns"])
    await rig.check(untrained=[1])


@pytest.mark.parametrize("options", [{}, {"compaction": {"threshold": 1940}}])
async def test_a_placeholder_sampled_before_the_first_image_opens_a_new_stream(start_seeing, options):
    rig = await start_seeing(kind="vllm", engine_context=2000)
    agent = await rig.session(**options)
    rig.engine.say(f"A {PAD} B")
    messages = [user("Hello.")]
    for new in showing(FIRST), user("And?"):
        messages += [await agent.chat(messages), new]
    await agent.chat(messages)
    assert rig.engine.log[-1].prompt.count(rig.engine.eyes.pad) == 6
    assert options or await agent.origins() == ["first", "sampled_placeholder"]
    await rig.check()


async def test_streams_that_a_sampled_placeholder_opens_are_not_blamed_on_the_harness(rig, agent, caplog):
    for number in range(5):
        rig.engine.say(f"Sample {number}: {PAD}", "Seen.")
        messages = [user("Hello.")]
        await agent.chat([*messages, await agent.chat(messages), showing(FIRST)])
    trajectory = await agent.trajectory()
    assert (await agent.origins()).count("sampled_placeholder") == 5
    assert not any("fork" in turn["provenance"] for turn in trajectory["turns"])
    assert "harness keeps changing" not in caplog.text
    await rig.check()


@pytest.mark.parametrize("on_edit", ["fork", "ignore"])
@pytest.mark.parametrize("kind", ["sglang", "vllm"])
async def test_dropping_old_screenshots_forks_unless_edits_are_ignored(start_seeing, kind, on_edit):
    rig = await start_seeing(kind=kind)
    agent = await rig.session(on_edit=on_edit)
    messages = []
    for step in range(5):
        messages.append(showing(f"Step {step}.", picture(step)))
        if step >= 2:
            messages[-5] = showing(f"Step {step - 2}.", "[An old screenshot was here.]")
        messages.append(await agent.chat(messages))
    kept = range(5) if on_edit == "ignore" else range(3, 5)
    assert rig.engine.log[-1].images == [digest_of(picture(step)) for step in kept]
    assert len(await agent.origins()) == (1 if on_edit == "ignore" else 4)
    assert (await agent.counters()).get("edit_ignored") == (3 if on_edit == "ignore" else None)
    await rig.check()


async def test_an_image_that_an_ignored_edit_brings_in_is_neither_shown_nor_stored(rig):
    agent = await rig.session(on_edit="ignore")
    reply = await agent.chat([showing(FIRST)])
    await agent.chat([showing(SECOND), reply, user("And?")])
    assert rig.engine.log[-1].images == [digest_of(FIRST)]
    assert (await rig.http.get(f"/sessions/{agent.id}/images/{digest_of(SECOND)}")).status_code == 404
    await rig.check()


async def test_messages_with_images_may_be_joined_in_a_replay_but_not_lose_one(rig, agent):
    reply = await agent.chat([showing("One", FIRST), showing("Two", SECOND)])
    await agent.chat([showing("One", FIRST, "\nTwo", SECOND), reply, user("And?")])
    assert await agent.origins() == ["first"]
    await agent.chat([showing("One", FIRST, "\nTwo"), reply, user("And?")])
    assert rig.engine.log[-1].images == [digest_of(FIRST)]
    await rig.check()


async def test_a_prefill_and_its_continuation_keep_the_images_in_place(rig, agent):
    messages = [showing(FIRST), assistant("It is")]
    rig.engine.say(" noise.")
    await agent.chat(messages, continue_final_message=True)
    messages = [showing(FIRST), assistant("It is noise."), showing(SECOND), assistant("That is")]
    await agent.chat(messages, continue_final_message=True)
    assert rig.engine.log[-1].images == [digest_of(FIRST), digest_of(SECOND)]
    assert await agent.origins() == ["first"]
    await rig.check()


async def test_a_placeholder_that_the_harness_adds_to_a_cut_reply_stays_text(rig, agent):
    rig.engine.say("One STOP")
    await agent.chat([showing(FIRST)], stop=["STOP"])
    await agent.chat([showing(FIRST), assistant(f"One STOP {PAD}"), showing(SECOND)])
    assert rig.engine.log[-1].prompt.count(rig.engine.eyes.pad) == 6 + 8
    assert await agent.origins() == ["first"]
    await rig.check()


@pytest.mark.parametrize(("fault", "found"), [({}, "yes, checked by echo"), ({"tokenizes_again": True}, "no")])
async def test_the_preflight_says_whether_an_engine_takes_images(rig, fault, found):
    vars(rig.engine.eyes).update(fault)
    _, facts = await check_engine(rig.model, await connect(rig.engine.url, None, 60))
    (fact,) = [fact for fact in facts if fact.topic == "images"]
    assert (fact.found, "--mm-preprocess-cache-size-mb" in fact.remedy) == (found, bool(fault))


async def test_resumes_choices_and_routed_experts_work_with_images(start_seeing):
    def experts(prompt, ids):
        return np.array([*prompt, *ids][:-1]).reshape(-1, 1, 1)

    rig = await start_seeing(kind="vllm")
    agent = await rig.session(routed_experts=True)
    rig.engine.then("It is", abort=True, experts=experts)
    rig.engine.say(" noise.", "More noise.", experts=experts)
    await two_turns(agent)
    (stream,) = (await agent.trajectory())["streams"]
    assert np.ravel(stream["routed_experts"]).tolist() == stream["token_ids"][:-1]
    await (await rig.session()).chat([showing(SECOND)], n=2)
    await rig.check()


@pytest.mark.slow
async def test_a_compaction_keeps_the_images_of_the_last_steps_whole(start_seeing):
    rig = await start_seeing(engine_context=600)
    agent = await rig.session(compaction={"keep_steps": 1})
    messages = []
    for seed in range(6):
        messages.append(showing(picture(seed, 320, 256)))
        messages.append(await agent.chat(messages))
    trajectory = await agent.trajectory()
    assert [stream["origin"] for stream in trajectory["streams"]] == ["first", "compaction"]
    last = trajectory["streams"][-1]["images"]
    assert last[-1]["digest"] == digest_of(picture(5, 320, 256))
    assert len(last) < 6 and {image["end"] - image["start"] for image in last} == {80}
    await rig.check()


async def test_a_session_with_images_goes_on_after_a_restart(tmp_path):
    async with quick_rig(tmp_path, seeing_model()) as rig:
        agent = await rig.session()
        messages = await two_turns(agent)
    async with quick_rig(tmp_path, seeing_model()) as rig:
        agent = Agent(rig, {"id": agent.id, "api_key": agent.key})
        await agent.chat([*messages, showing(picture(3))])
        assert rig.engine.log[0].images == [digest_of(data) for data in (FIRST, SECOND, picture(3))]
    (trajectory,) = read_trajectories(tmp_path)
    assert (len(trajectory.streams), len(trajectory.image_bytes)) == (1, 3)
