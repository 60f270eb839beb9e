"""The stream is what the engine saw and said, whatever the tokenizer or the client would have made of it."""

import math

import pytest

from tests.support.engine import KINDS
from tests.support.rig import TOOLS, assistant, call, results, think, user

HELLO = [user("Hello.")]


@pytest.mark.parametrize("kind", KINDS)
async def test_an_episode_is_one_stream_on_each_engine(start, kind):
    rig = await start(kind=kind)
    agent = await rig.session()
    rig.engine.say(think("Look first.") + call(), think("Seen.") + "Two files.", "Bye.")
    messages = [user("What is here?")]
    first = await agent.chat(messages, tools=TOOLS)
    messages += [first, *results(first)]
    messages += [await agent.chat(messages, tools=TOOLS), user("Thanks.")]
    await agent.chat(messages, tools=TOOLS)

    trajectory = await agent.trajectory()
    (stream,) = trajectory["streams"]
    assert stream["token_ids"] == rig.engine.log[-1].prompt + rig.engine.log[-1].ids
    assert {span["version"] for span in stream["versions"]} == {None if kind == "vllm-completions" else "1"}
    assert [(t["start"], t["end"]) for t in trajectory["turns"]] == [(v["start"], v["end"]) for v in stream["versions"]]
    assert [turn["delivered"] for turn in trajectory["turns"]] == [True] * 3
    assert trajectory["counters"] == {}
    await rig.check()


async def test_a_word_sampled_in_two_tokens_stays_two(rig, agent):
    encode = rig.engine.vocabulary.encode
    halves = [*encode("hel").tolist(), *encode("lo").tolist()]
    assert len(encode("hello")) == 1
    rig.engine.then([*halves, *encode("<|im_end|>").tolist()])
    assert (await agent.chat(HELLO))["content"] == "hello"
    await agent.chat([*HELLO, assistant("hello"), user("Again.")])

    first, second = rig.engine.log
    assert second.prompt[len(first.prompt) :][:2] == halves
    assert await agent.origins() == ["first"]
    await rig.check()


@pytest.mark.parametrize("follow_up", ["tool", "user"])
@pytest.mark.parametrize(("stop", "closer"), [("<|im_end|>", ""), ("<|endoftext|>", "<|im_end|>")])
async def test_the_stop_token_is_trained_and_the_seam_is_not(rig, agent, stop, closer, follow_up):
    rig.engine.then(call() + stop)
    reply = await agent.chat(HELLO, tools=TOOLS)
    await agent.chat([*HELLO, reply, *(results(reply) if follow_up == "tool" else [user("ok")])], tools=TOOLS)

    trajectory = await agent.trajectory()
    (stream,), (first, second) = trajectory["streams"], trajectory["turns"]
    content = "<tool_response>\nok\n</tool_response>" if follow_up == "tool" else "ok"
    decode = rig.engine.vocabulary.decode
    assert decode(stream["token_ids"][first["end"] - 1 : first["end"]]) == stop
    seam = decode(stream["token_ids"][first["end"] : second["start"]])
    assert seam == f"{closer}\n<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"
    assert trajectory["counters"] == ({"unexpected_stop_token": 1} if closer else {})
    await rig.check()


@pytest.mark.parametrize(
    ("sampled", "limits", "content", "in_stream"),
    [
        ("one two three four", {"max_tokens": 2}, "one two", "one two<|im_end|>"),
        ("one two three four", {"stop": "o th"}, "one tw", "one two three<|im_end|>"),
        (think("one two three"), {"max_tokens": 3}, "", "<think>\none</think><|im_end|>"),
    ],
)
async def test_a_cut_turn_is_closed_by_context_and_continued(rig, agent, sampled, limits, content, in_stream):
    rig.engine.say(sampled)
    reply = await agent.chat(HELLO, **limits)
    assert reply["content"] == content
    await agent.chat([*HELLO, reply, user("Go on.")])
    assert f"assistant\n{in_stream}\n<|im_start|>user\nGo on." in rig.engine.prompt_text()
    assert await agent.origins() == ["first"]
    await rig.check()


async def test_a_changed_word_forks_and_the_original_stays_trained(rig, agent):
    story = "Once upon a time there was a fox. " * 40
    rig.engine.say(story)
    await agent.chat(HELLO)
    await agent.chat([*HELLO, assistant(story.replace("fox", "dog", 1)), user("And then?")])

    trajectory = await agent.trajectory()
    original, edited = trajectory["streams"]
    assert (original["origin"], edited["origin"]) == ("first", "edited_reply")
    assert sum(original["loss_mask"]) == len(rig.engine.log[0].ids)
    assert sum(edited["loss_mask"]) == len(rig.engine.log[1].ids)
    assert "a dog" in rig.engine.prompt_text()
    assert trajectory["counters"] == {"fork_edited_reply": 1, "repetition": 1}
    await rig.check()


def set_first(values, value):
    values[0] = value


DAMAGE = {
    "no logprobs": lambda ids, logprobs: logprobs.clear(),
    "one too few": lambda ids, logprobs: logprobs.pop(),
    "NaN": lambda ids, logprobs: set_first(logprobs, math.nan),
    "null": lambda ids, logprobs: set_first(logprobs, None),
    "sentinel": lambda ids, logprobs: set_first(logprobs, -9999.0),
    "above zero": lambda ids, logprobs: set_first(logprobs, 0.5),
    "id outside the vocabulary": lambda ids, logprobs: set_first(ids, 10**6),
    "negative id": lambda ids, logprobs: set_first(ids, -1),
    "sampled past the stop token": lambda ids, logprobs: ids.reverse(),
    "nothing at all": lambda ids, logprobs: (ids.clear(), logprobs.clear()),
}


@pytest.mark.parametrize("kind", KINDS)
async def test_bad_evidence_fails_the_turn_and_leaves_the_session_usable(start, kind):
    rig = await start(kind=kind)
    agent = await rig.session()
    for name, damage in DAMAGE.items():
        rig.engine.say("Some words.", damage=damage)
        response = await agent.post(messages=HELLO)
        assert (name, response.status_code, response.json()["error"]["code"]) == (name, 502, "bad_evidence")
    trajectory = await agent.trajectory()
    assert (trajectory["turns"], trajectory["counters"]) == ([], {"bad_evidence": len(DAMAGE)})

    await agent.chat(HELLO)
    assert (await agent.finish(reward=1))["outcome"] == "completed"
    await rig.check(untrained=range(len(DAMAGE)))


async def test_versions_are_the_engines_own_and_a_gap_has_none(rig, agent):
    spans = [{"version": "7", "start": 0, "end": 1}, {"version": "8", "start": 2, "end": 4}]
    rig.engine.say("one two three", versions=spans)
    await agent.chat(HELLO)
    start = len(rig.engine.log[0].prompt)
    recorded = (await agent.trajectory())["streams"][0]["versions"]
    assert [(s["version"], s["start"] - start, s["end"] - start) for s in recorded] == [
        ("7", 0, 1), (None, 1, 2), ("8", 2, 4),
    ]  # fmt: skip

    rig.engine.say("one", versions=[{"version": "7", "start": 0, "end": 9}])
    assert (await agent.post(messages=[user("Other.")])).json()["error"]["code"] == "bad_evidence"
    await rig.check(untrained=[1])
