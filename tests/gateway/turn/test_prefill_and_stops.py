"""The prompt is what the harness meant: its prefill, its stop strings, its template arguments and its forced tools."""

import logging

import pytest

from tests.support.models import qwen3
from tests.support.oracle import oracle
from tests.support.rig import TOOLS, assistant, call, think, user

ASK = [user("What is it?")]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


async def test_a_prefill_is_rendered_as_transformers_renders_it_and_is_not_trained(rig, agent):
    messages = [*ASK, assistant("It is")]
    rig.engine.say("\n42.")
    assert (await agent.chat(messages, **CONTINUE))["content"] == "\n42."
    expected = oracle(qwen3().files.name).apply_chat_template(messages, continue_final_message=True, return_dict=False)
    assert rig.engine.log[0].prompt == expected
    assert await agent.counters() == {}
    await rig.check()


@pytest.mark.parametrize("replay", [["It is 42."], ["It is", " 42."]])
async def test_prefilled_replies_in_messages_are_one_stream(rig, agent, replay):
    history = list(ASK)
    for _ in range(3):
        rig.engine.say(" 42.")
        reply = await agent.anthropic.messages.create(model="m", max_tokens=9, messages=[*history, assistant("It is")])
        assert reply.content[0].text == " 42."
        history += [*map(assistant, replay), user("Again.")]
    assert rig.engine.prompt_text().endswith("Again.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nIt is")
    assert (await agent.origins(), await agent.counters()) == (["first"], {})
    await rig.check()


async def test_a_prefill_that_opens_the_reasoning_is_continued_as_reasoning(rig, agent):
    rig.engine.say(" count.\n</think>\n\n42.")
    reply = await agent.chat([*ASK, assistant("<think>\nLet me")], **CONTINUE)
    assert rig.engine.prompt_text().endswith("<|im_start|>assistant\n<think>\nLet me")
    assert (reply["reasoning_content"], reply["content"]) == (" count.", "42.")
    await agent.chat([*ASK, assistant("42."), user("More.")])
    assert await agent.origins() == ["first"]
    await rig.check()


async def test_a_reply_that_was_cut_goes_on_in_its_own_stream(rig, agent):
    rig.engine.say("One two three", " three.")
    cut = await agent.chat(ASK, max_tokens=2)
    rest = await agent.chat([*ASK, cut], **CONTINUE)
    assert rig.engine.log[1].prompt == rig.engine.log[0].prompt + rig.engine.log[0].ids
    await agent.chat([*ASK, assistant(cut["content"] + rest["content"]), user("More.")])
    assert [len(stream["turn_ids"]) for stream in (await agent.trajectory())["streams"]] == [3]
    await rig.check()


async def test_a_result_that_is_written_into_a_stopped_reply_is_continued_there(rig, agent):
    rig.engine.say("<search>x</search>", " So y.")
    cut = await agent.chat(ASK, stop="</search>")
    await agent.chat([*ASK, assistant(cut["content"] + "</search> Found: y.")], **CONTINUE)
    assert rig.engine.prompt_text().endswith("assistant\n<search>x</search> Found: y.")
    assert await agent.origins() == ["first"]
    await rig.check()


async def test_a_finished_reply_as_a_prefill_is_context_of_a_new_stream(rig, agent):
    await agent.chat([*ASK, await agent.chat(ASK)], **CONTINUE)
    assert rig.engine.prompt_text().endswith("\n\nDone.")
    assert len(await agent.origins()) == 2
    await rig.check()


async def test_the_same_messages_with_and_without_a_prefill_are_different_prompts(rig, agent):
    messages = [*ASK, assistant("It is")]
    await agent.chat(messages, **CONTINUE)
    await agent.chat(messages)
    assert rig.engine.prompt_text().endswith("It is<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("delivery", ["committed", "live"])
async def test_a_stop_string_in_the_reasoning_does_not_end_the_reply(rig, delivery):
    agent = await rig.session(delivery=delivery)
    rig.engine.then("<think>\nI end with STOP")
    rig.engine.say(" later.\n</think>\n\nOne STOP two")
    chunks = await agent.openai.chat.completions.create(model="m", messages=ASK, stop=" STOP", stream=True)
    deltas = [chunk.choices[0].delta.model_dump() async for chunk in chunks]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "I end with STOP later."
    assert "".join(delta["content"] or "" for delta in deltas) == "One"
    await rig.check()


async def test_reasoning_that_is_full_of_stop_strings_costs_a_bounded_number_of_calls(rig, agent):
    rig.engine.then("<think>\nSTOP")
    for _ in range(7):
        rig.engine.then(" STOP")
    rig.engine.say(" STOP STOP\n</think>\n\nOne STOP two")
    assert (await agent.chat(ASK, stop="STOP"))["content"] == "One "
    assert [bool(each.params["stop"]) for each in rig.engine.log] == [True] * 8 + [False]
    await rig.check(untrained_tokens=2)


async def test_a_reply_with_penalties_is_sampled_in_one_call_and_cut_afterwards(rig):
    agent = await rig.session(allow=["penalties"], sampling={"presence_penalty": 1})
    rig.engine.say(think("I say STOP.") + "One STOP two")
    assert (await agent.chat(ASK, stop="STOP"))["content"] == "One "
    await rig.check(untrained_tokens=2)


async def test_the_end_of_the_reasoning_still_works_as_a_stop_string(rig, agent):
    rig.engine.say(think("Hm.") + "Never.")
    reply = await agent.chat(ASK, stop="</think>")
    assert (reply["reasoning_content"], reply["content"]) == ("Hm.", "")


async def test_template_arguments_are_honoured_turn_by_turn(rig, agent):
    quiet = {"chat_template_kwargs": {"enable_thinking": False}}
    history = [*ASK, await agent.chat(ASK, **quiet), user("More.")]
    await agent.chat(history)
    await agent.chat(history, **quiet)
    assert [rig.engine.prompt_text(number).endswith("</think>\n\n") for number in range(3)] == [True, False, True]
    assert await agent.origins() == ["first", "resampled"]
    await rig.check()


async def test_what_is_passed_over_is_logged_once_by_name(rig, caplog):
    arguments = {"enable_thinking": False, "unheard_of": 1, "messages": []}
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            agent = await rig.session(template_args={"enable_thinking": True})
            await agent.chat(ASK, chat_template_kwargs=arguments, verbosity="low")
    assert rig.engine.prompt_text().endswith("assistant\n")
    assert await agent.counters() == {"field_passed_over": 4}
    names = ["verbosity", *(f"chat_template_kwargs.{name}" for name in arguments)]
    assert [message.split("'")[1] for message in caplog.messages] == names


async def test_a_forced_tool_is_refused_with_the_name_of_the_option_that_serves_it(rig, agent):
    assert (
        '\\"forced_tools\\": \\"auto\\"' in (await agent.post(messages=ASK, tools=TOOLS, tool_choice="required")).text
    )

    agent = await rig.session(forced_tools="auto")
    rig.engine.say(call(), "No call.")
    for _ in range(2):
        await agent.chat(ASK, tools=TOOLS, tool_choice="required")
    assert not any("structural_tag" in str(each.body) for each in rig.engine.log)
    assert await agent.counters() == {"fork_resampled": 1, "forced_tool_not_called": 1}
    await rig.check()


async def cut_in_its_reasoning(rig, agent):
    rig.engine.say(think("One two three four") + "Never.")
    assert (await agent.chat(ASK, max_tokens=4))["reasoning_content"] == "One two"


THOUGHT_OUT = {
    "closed": (assistant("<think>\nOne two\n</think>\n\n"), "One two\n</think>\n\n"),
    "closed after a nudge": (assistant("<think>\nOne two. Time.\n</think>\n\n"), "One two. Time.\n</think>\n\n"),
    "a tag": (assistant("<answer>") | {"reasoning_content": "One two"}, "One two</think><answer>"),
    "a brace": (assistant("<think>\nOne two\n</think>\n\n{"), "One two\n</think>\n\n{"),
}


@pytest.mark.parametrize("name", THOUGHT_OUT)
async def test_a_prefill_can_end_the_reasoning_of_a_reply_that_was_cut(rig, agent, name):
    prefill, ending = THOUGHT_OUT[name]
    await cut_in_its_reasoning(rig, agent)
    await agent.chat([*ASK, assistant("<think>\nOne two")], **CONTINUE)  # The same words, with the reasoning open.
    rig.engine.say("42")
    assert (await agent.chat([*ASK, prefill], **CONTINUE))["content"] == "42"
    assert rig.engine.prompt_text().endswith(f"assistant\n<think>\n{ending}")

    await agent.chat([*ASK, prefill | {"content": prefill["content"] + "42"}, user("More.")])
    assert [len(stream["turn_ids"]) for stream in (await agent.trajectory())["streams"]] == [2, 3]
    await rig.check()


@pytest.mark.parametrize(
    ("words", "ending"), [("<think>\nOne", "<think>\nOne"), ("{", "</think>\n\n{"), ("It is", "\n\n</think>\n\nIt is")]
)
async def test_a_prefill_that_holds_less_than_a_cut_reply_is_not_continued_from_that_reply(rig, agent, words, ending):
    await cut_in_its_reasoning(rig, agent)
    await agent.chat([*ASK, assistant(words)], **CONTINUE)
    assert rig.engine.prompt_text().endswith(ending)
    await rig.check()


@pytest.mark.parametrize("added", ["", " Wait,"])
async def test_reasoning_that_the_model_ended_can_be_taken_up_again(rig, agent, added):
    rig.engine.say(think("Hm.") + "Never.", " no.\n</think>\n\n42")
    await agent.chat(ASK, stop="</think>")
    reply = await agent.chat([*ASK, assistant(f"<think>\nHm.{added}")], **CONTINUE)
    assert rig.engine.prompt_text().endswith(f"assistant\n<think>\nHm.{added}")
    assert (reply["reasoning_content"], reply["content"]) == (" no.", "42")
    await agent.chat([*ASK, assistant(f"<think>\nHm.{added} no.\n</think>\n\n42"), user("More.")])
    assert [len(stream["turn_ids"]) for stream in (await agent.trajectory())["streams"]] == [1, 2]
    await rig.check()


@pytest.mark.parametrize(
    ("sampled", "prefill"), [("Step 1", "Step 1\n\n"), ("Step 1\n", "Step 1\n"), ("<think>\nSo ", "<think>\nSo 2")]
)
async def test_a_prefill_that_adds_to_a_cut_reply_keeps_its_whitespace_once(rig, agent, sampled, prefill):
    rig.engine.then(sampled + "9")
    await agent.chat(ASK, max_tokens=len(rig.engine.vocabulary.encode(sampled)))
    await agent.chat([*ASK, assistant(prefill)], **CONTINUE)
    assert rig.engine.prompt_text().endswith(f"assistant\n{prefill}")
    assert await agent.origins() == ["first"]


async def test_a_history_that_is_rendered_again_has_each_reply_whole(rig):
    agent = await rig.session(history="template")
    rig.engine.say(think("Hm.") + "<code>1</code>", " 42.")
    cut = await agent.chat(ASK, stop="</code>")
    history = [*ASK, assistant(cut["content"] + "</code> Noted."), user("On.")]
    await agent.chat([*history, assistant("It is")], **CONTINUE)
    assert "assistant\n<code>1</code> Noted.<|im_end|>" in rig.engine.prompt_text()
    await rig.check()


async def test_compaction_keeps_a_prefill_and_has_each_reply_whole(start):
    rig = await start(engine_context=1000)
    agent = await rig.session(compaction={"keep_steps": 0})
    rig.engine.say("<code>1</code>", "A summary.")
    cut = await agent.chat(ASK, stop="</code>")
    history = [*ASK, assistant(cut["content"] + "</code> Noted."), user("word " * 750), assistant("It is")]
    await agent.chat(history, **CONTINUE)
    assert "assistant\n<code>1</code> Noted.<|im_end|>" in rig.engine.prompt_text(1)
    assert "A summary." in rig.engine.prompt_text()
    assert rig.engine.prompt_text().endswith("It is")
    await rig.check()


async def test_reasoning_that_starts_after_a_space_is_no_place_for_a_stop_string(rig, agent):
    rig.engine.then(" <think>\nI say STOP")
    rig.engine.say(".\n</think>\n\nOne STOP two")
    assert (await agent.chat(ASK, stop="STOP"))["content"] == "One "


@pytest.mark.parametrize("reasoning", ["", "One two three"])
async def test_an_answer_that_resembles_filler_is_kept_when_a_later_turn_gave_it(rig, agent, reasoning):
    await cut_in_its_reasoning(rig, agent)
    rig.engine.say(" three\n</think>\n\n(B)")
    await agent.chat([*ASK, assistant("<think>\nOne two")], **CONTINUE)
    await agent.chat([*ASK, assistant("(B)") | {"reasoning_content": reasoning}, user("Why?")])
    assert "One two three\n</think>\n\n(B)<|im_end|>" in rig.engine.prompt_text()
    assert await agent.origins() == ["first"]


@pytest.mark.parametrize("step", [1, 2, 3])
async def test_a_reply_that_is_fetched_a_few_tokens_at_a_time_has_no_token_added(rig, agent, step):
    vocabulary = rig.engine.vocabulary
    token_ids = vocabulary.encode("<think>\nSo (a)\n\n  b.\n</think>(B) is\n\n  [it].<|im_end|>").tolist()
    reply = {"content": "", "reasoning_content": ""}
    for start in range(0, len(token_ids), step):
        rig.engine.then(vocabulary.decode(token_ids[start:]))
        prefill = [assistant("") | reply] if start else []
        if reply["reasoning_content"] and vocabulary.decode(token_ids[:start]).endswith("</think>"):
            prefill = [assistant(f"<think>{reply['reasoning_content']}</think>")]
        more = await agent.chat([*ASK, *prefill], max_tokens=step, **(CONTINUE if start else {}))
        reply = {field: text + more.get(field, "") for field, text in reply.items()}
    await agent.chat([*ASK, assistant("") | reply, user("More.")])
    first, last = rig.engine.log[0], rig.engine.log[-1]
    assert last.prompt[: len(first.prompt) + len(token_ids)] == first.prompt + token_ids
    assert await agent.origins() == ["first"]
    await rig.check()
