import numpy as np
import pytest

from recorder import read_trajectories
from recorder.images import digest_of
from tests.support.rig import Agent, quick_rig, user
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
