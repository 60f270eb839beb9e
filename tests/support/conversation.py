"""Takes any model through an agent's conversation, with replies that its own template wrote."""

import json
from collections import Counter

import pytest

from gateway.templates.checks import prints_whole
from gateway.templates.fitting import Unfinished
from gateway.templates.inputs import TemplateInputs
from gateway.templates.round_trip import write_reply
from gateway.templates.vocabulary import unguarded
from recorder.messages import Call, Message, Tool
from tests.support.rig import assistant, quick_rig, results, user
from tests.support.stores import check_ids

PROPERTIES = {
    "cmd": {"type": "string", "description": "What to run."},
    "digits": {"type": "string", "description": "A number, as text."},
    "n": {"type": "integer", "description": "How often."},
    "quiet": {"type": "boolean", "description": "Whether to print nothing."},
    "paths": {"type": "array", "items": {"type": "string"}, "description": "Where."},
}
TOOL = Tool("bash", "Run a command.", {"type": "object", "properties": PROPERTIES, "required": ["cmd"]})
TOOLS = [
    {"type": "function", "function": {"name": "bash", "description": TOOL.description, "parameters": TOOL.parameters}}
]
INPUTS = TemplateInputs((TOOL,))
RICH = {"cmd": '  if a < b:\n    print("é")\n', "digits": "007", "n": 3, "quiet": True, "paths": ["a b", "1"]}
THOUGHT = "Zero hurry."


def sampled(model, reply):
    """The text of `reply` as the model would sample it after its prompt, and the token with which it would stop."""
    written = write_reply(model.renderer, reply, INPUTS)
    text = written.text
    if model.family.reasoning:
        opening, closing = model.family.reasoning
        if written.prompt.rstrip().endswith(opening):
            text = text if closing in text else THOUGHT + closing + text
        elif THOUGHT in text and written.before.rstrip().endswith(opening):
            text = opening + text
    following = [Message("tool", "", call_id=call.id) for call in reply.calls] or [Message("user", "Hi.")]
    seam = model.renderer.seam([reply], following, INPUTS, Counter())
    stop_id = model.vocabulary.encode(seam)[0]
    stop = model.vocabulary.decode([stop_id]) if stop_id in model.stop_ids else model.family.stop_tokens[0]
    return text + stop


def calling(number, *arguments):
    calls = [Call(f"call{number}000{n}", "bash", json.dumps(each)) for n, each in enumerate(arguments)]
    return Message("assistant", reasoning=THOUGHT, calls=tuple(calls))


def their_text(model, messages):
    """transformers' rendering of the whole conversation."""
    theirs = pytest.importorskip("transformers.utils.chat_template_utils")
    variables = model.caller.variables(model.renderer.fitted(messages, INPUTS), INPUTS)
    conversations = [variables.pop("messages")]
    (text,), _ = theirs.render_jinja_template(
        conversations, chat_template=model.template.source, **variables, **model.files.special_tokens
    )
    return unguarded(text)


async def assert_serves_an_agent(model, store):
    """Calls come back as they were made, reasoning stays out of answers, and each seam ends transformers' rendering."""
    both = calling(2, {"cmd": "ls"}, {"cmd": "pwd"})
    second = both if prints_whole(model, both) else calling(2, {"cmd": "ls"})
    answer = Message("assistant", "Two files.", THOUGHT)
    script = [calling(1, RICH), second, answer, calling(3, {"cmd": "ls"}), answer]
    messages = [{"role": "system", "content": "Be brief."}, user("What is here?")]
    history = [Message("system", "Be brief."), Message("user", "What is here?")]
    async with quick_rig(store, model) as rig:
        agent = await rig.session()
        for meant in script:
            text = sampled(model, meant)
            rig.engine.then(text)
            reply = await agent.chat(messages, tools=TOOLS)
            made = [json.loads(call["function"]["arguments"]) for call in reply.get("tool_calls", ())]
            assert made == [json.loads(call.arguments) for call in meant.calls]
            assert (reply.get("content") or "").strip() == meant.text
            assert (reply.get("reasoning_content") or "").strip() == (THOUGHT if THOUGHT in text else "")
            assert their_text(model, history).endswith(last_seam(model, rig.engine.log))

            parser = model.parser(model.vocabulary.encode(their_text(model, history)), {"bash": TOOL.parameters})
            parser.feed(model.text_of(rig.engine.log[-1].ids))
            pairs = zip(reply.get("tool_calls", ()), parser.finish().calls, strict=True)
            calls = tuple(Call(sent["id"], read.name, read.arguments, read.label) for sent, read in pairs)
            history.append(Message("assistant", meant.text, "", calls))
            history += [Message("tool", "ok", call_id=call.id) for call in calls] or [Message("user", "And now?")]
            messages += [reply, *(results(reply) if calls else [user("And now?")])]
        trajectory = await agent.trajectory()
        await rig.check()
    assert (len(trajectory["streams"]), check_ids(store, model).first_wrong) == (1, None)
    # In a stand-in's bytes, long tags count as repetition.
    assert trajectory["counters"].keys() <= {"system_message_wrapped", "unexpected_stop_token", "repetition"}


async def assert_continues_replies(model, store):
    """A stop string cuts only the answer, and added text and a prefill stand where the template writes an answer."""
    whole = sampled(model, Message("assistant", "Two files. STOP Three.", THOUGHT))
    messages = [user("What is here?")]
    async with quick_rig(store, model) as rig:
        # With a penalty the engine samples to the end in one call, and the gateway finds the stop string.
        agent = await rig.session(allow=["penalties"], sampling={"presence_penalty": 1})
        rig.engine.then(whole.replace(THOUGHT, "Zero STOP hurry."))
        reply = await agent.chat(messages, tools=TOOLS, stop="STOP")
        assert reply["content"].strip() == "Two files."
        assert reply.get("reasoning_content", "").strip() == ("Zero STOP hurry." if THOUGHT in whole else "")

        messages += [assistant(reply["content"] + "STOP Noted."), user("And now?")]
        rig.engine.then(" 42." + whole.partition("Three.")[2])
        reply = await agent.chat([*messages, assistant("It is")], tools=TOOLS, continue_final_message=True)
        assert (reply["content"].rstrip(), reply.get("reasoning_content")) == (" 42.", None)
        assert rig.engine.prompt_text().endswith("It is")
        assert not model.opens_reasoning(model.vocabulary.encode(rig.engine.prompt_text().removesuffix("It is")))
        history = [Message("user", "What is here?"), Message("assistant", "Two files. STOP Noted.")]
        history += [Message("user", "And now?"), Unfinished("assistant", "It is 42.")]
        after_the_cut = rig.engine.prompt_text().partition("Two files. ")[2]
        if model.family.name == "nemotron-nano-2":  # Its template opens reasoning before a last reply.
            after_the_cut = after_the_cut.replace("<think></think>", "<think>\n")
        assert after_the_cut + " 42." in their_text(model, history)

        messages += [assistant("It is" + reply["content"]), user("Why?")]
        rig.engine.then(whole)
        messages += [await agent.chat(messages, tools=TOOLS, stop="Three"), user("On.")]
        rig.engine.then(whole)
        await agent.chat(messages, tools=TOOLS)
        history[-1] = Message("assistant", "It is 42.")
        history += [Message("user", "Why?"), Message("assistant", "Two files. STOP Three"), Message("user", "On.")]
        assert their_text(model, history).endswith("Three" + rig.engine.prompt_text().rpartition("Three")[2])
        trajectory = await agent.trajectory()
    assert (len(trajectory["streams"]), check_ids(store, model).first_wrong) == (1, None)
    assert trajectory["counters"].keys() <= {"system_message_wrapped", "unexpected_stop_token"}


def last_seam(model, log):
    """What the last prompt added to the turn before it. For a first prompt, that is all of it."""
    known = len(log[-2].prompt) + len(log[-2].ids) if len(log) > 1 else 0
    return model.vocabulary.decode(log[-1].prompt[known:])
