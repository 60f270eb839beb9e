"""Sessions that start from a turn of another."""

from dataclasses import replace

import numpy as np
import pytest

from recorder import read_trajectories
from tests.support.models import model_from, qwen3
from tests.support.rig import TOOLS, call, quick_rig, results, user
from tests.support.vision import picture, seeing_model, showing
from trainer_bridge import Recorder, grpo_groups

HELLO = [user("Hello.")]


async def source_of_two_turns(rig, messages=HELLO, **options):
    """Gives the source, its first turn as a `start_from`, and the request that follows that turn."""
    source = await rig.session(**options)
    encode = rig.model.vocabulary.encode
    rig.engine.then([*encode("He").tolist(), *encode("llo<|im_end|>").tolist()])  # No tokenizer would spell it so.
    reply = (await source.post(messages=messages)).json()
    history = [*messages, reply["choices"][0]["message"], user("More.")]
    await source.chat(history)
    return source, {"session": source.id, "turn": reply["id"]}, history


async def test_a_branch_goes_on_from_the_very_ids_which_it_does_not_train(rig):
    source, start, history = await source_of_two_turns(rig)
    await source.finish(reward=0)
    branch = await rig.session(start_from=start)
    await branch.chat(history)

    assert rig.engine.log[-1].prompt == rig.engine.log[-2].prompt
    session = await branch.trajectory()
    ((turn,), (stream,)) = session["turns"], session["streams"]
    assert (stream["turn_ids"], stream["loss_mask"].index(1), turn["parent"]) == ([turn["id"]], turn["start"], None)
    assert [message["content"] for message in turn["messages"]] == ["Hello.", "Hello", "More.", "Done."]
    assert (session["options"]["start_from"], session["counters"]) == (start, {})
    await rig.check()


@pytest.mark.slow
async def test_branches_form_a_group_and_outlive_their_source_and_a_restart(tmp_path):
    async with quick_rig(tmp_path, model=seeing_model()) as rig:
        source, start, history = await source_of_two_turns(rig, [showing("See ", picture(0, 64, 64))])
        branches = [await rig.session(start_from=start, group="g", group_size=2) for _ in range(2)]
        await rig.http.delete(f"/sessions/{source.id}")
        sources_prompt = rig.engine.log[-1].prompt
    async with quick_rig(tmp_path, model=seeing_model()) as rig:
        for reward, branch in enumerate(branches):
            branch.rig = rig
            await branch.chat(history)
            await branch.finish(reward=reward)
        assert rig.engine.log[-1].prompt == sources_prompt
        await rig.check()
        assert "inherited" in (await rig.http.get(f"/ui/sessions/{branch.id}")).text
    (group,) = grpo_groups(read_trajectories(tmp_path), scale=False)
    assert [(each.advantage, len(each.trajectory.image_bytes)) for each in group.members] == [(-0.5, 1), (0.5, 1)]


async def test_the_first_request_has_to_replay_the_start_and_later_ones_are_free(rig):
    source = await rig.session()
    rig.engine.say(call())
    reply = await source.chat(HELLO, tools=TOOLS)
    (turn,) = (await source.trajectory())["turns"]
    branch = await rig.session(start_from={"session": source.id, "turn": turn["id"]})
    history = [*HELLO, reply, *results(reply)]
    for body in ({"messages": HELLO, "tools": TOOLS}, {"messages": history}):
        refused = await branch.post(headers={"x-stainless-retry-count": "1"}, **body)
        assert (refused.status_code, "start_from" in refused.text) == (400, True)
    await branch.chat(history, tools=TOOLS)
    await branch.chat(HELLO, tools=TOOLS, headers={"x-stainless-retry-count": "1"})
    assert await branch.origins() == ["first", "resampled"]
    await rig.check()


async def test_a_branch_of_a_branch_may_name_an_inherited_turn_and_go_on_by_response_id(rig):
    source = await rig.session()
    response = await source.openai.responses.create(model="m", input="Hello.")
    branch = await rig.session(start_from={"session": source.id, "turn": response.id})
    twig = await rig.session(start_from={"session": branch.id, "turn": response.id})
    await twig.openai.responses.create(model="m", input="More.", previous_response_id=response.id)
    assert rig.engine.prompt_text().count("Done.") == 1
    assert await branch.verdict() == ("aborted", "no_trained_tokens")
    await rig.check()


@pytest.mark.parametrize(
    ("change", "options", "named"),
    [
        ({"session": "nobody"}, {}, "nobody"),
        ({"turn": "never"}, {}, "never"),
        ({}, {"template_args": {"enable_thinking": False}}, "template_args"),
    ],
)
async def test_a_start_that_cannot_be_had_is_named_and_creates_nothing(rig, change, options, named):
    _, start, _ = await source_of_two_turns(rig)
    refused = await rig.http.post("/sessions", json={"id": "b", "start_from": start | change, **options})
    assert (refused.status_code, named in refused.text) == (400, True)
    assert (await rig.http.get("/sessions/b")).status_code == 404


async def test_a_branch_gets_routed_experts_for_its_inherited_context_too(start):
    rig = await start(model=model_from(replace(qwen3().files, expert_shape=(3, 2))))
    _, start_from, history = await source_of_two_turns(rig)
    branch = await rig.session(start_from=start_from, routed_experts=True)
    rig.engine.then(experts=lambda prompt, ids: np.full((len(prompt) + len(ids) - 1, 3, 2), 5))
    await branch.chat(history)
    async with Recorder.connect(rig.url) as recorder:
        (stream,) = (await recorder.trajectory(branch.id)).select(lambda _: True).streams
    assert (stream.replay["routed_experts"] == 5).all()
    assert len(stream.replay["routed_experts"]) == len(stream.token_ids) - 1
