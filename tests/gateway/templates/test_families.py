"""Every family's real templates against transformers' rendering, through a running gateway."""

import json
from dataclasses import replace

import pytest

from gateway import CALL_SYNTAXES, Family, register_family
from gateway.errors import SetupError
from gateway.templates.checks import check_template
from gateway.templates.families import FAMILIES
from gateway.templates.files import load_model_files
from gateway.turn.job import grammar_for
from tests.support.families import CASES, DEEPSEEK_R1, ONE_OF_EACH, stand_in
from tests.support.models import model_from, qwen3_folder, template_path
from tests.support.oracle import PAST, SYSTEM, calling, neutral, our_opening, result, their_ids
from tests.support.rig import TOOLS, assistant, call, quick_rig, results, user

LATE = {"role": "system", "content": "Time is short."}
WRAPPED = user("<system>\nTime is short.\n</system>")


def for_template(case, messages):
    """What transformers has to be given for the conversation that a harness sent."""
    given, labels, names = json.loads(json.dumps(messages)), {}, {}
    for message in given:
        message["content"] = message.get("content") or ""
        message.pop("reasoning_content", None)
        for index, made in enumerate(message.get("tool_calls", ())):
            function, harness_id = made["function"], made["id"]
            if case.family == "kimi-k2":
                made["id"] = f"functions.{function['name']}:{index}"
            labels[harness_id], names[harness_id] = made["id"], function["name"]
            if case.family != "deepseek-v3.1":
                function["arguments"] = json.loads(function["arguments"])
        if answered := message.get("tool_call_id"):
            message |= {"tool_call_id": labels[answered], "name": names[answered]}
    return [WRAPPED if case.wraps_late_system and message == LATE else message for message in given]


def said(case, text, model):
    """A reply without calls, as sampled after a prompt that may have opened the reasoning."""
    if case.family == "gpt-oss":
        return f"<|channel|>final<|message|>{text}"
    return f"</think>{text}" if model.opens_reasoning(model.vocabulary.encode(prompt_end(model))) else text


def prompt_end(model):
    return model.vocabulary.decode(our_opening(model, [user("Hi")])[-8:])


def situations(case, model):
    """For each: what is sampled, and the messages that follow the reply."""
    one, two = (
        case.calling(*[{"cmd": "ls"}] * n, reasoning="Hm.") + case.stop_after_call for n in (1, 2 - case.one_call)
    )
    text = said(case, "Two files.", model)
    return {
        "tool result": (one, lambda reply: results(reply, "  café 日本\n")),
        "parallel results": (two, results),
        "user turn": (text + case.stop_after_text, lambda _: [user("And now?\n")]),
        "late system message": (text + case.stop_after_text, lambda _: [LATE, user("Go on.")]),
        "cut turn": (text, lambda _: [user("Go on.")]),
    }


async def play(case, store):
    """For each situation: our seam, the sampled id before it, and transformers' rendering of the whole."""
    model, messages, found = case.model, [SYSTEM, user("What is here?")], {}
    async with quick_rig(store, model) as rig:
        agent = await rig.session()
        script = situations(case, model)
        for sampled, _ in script.values():
            rig.engine.then(sampled)
        rig.engine.then(said(case, "Bye.", model) + case.stop_after_text)
        reply = await agent.chat(messages, tools=TOOLS)
        assert rig.engine.log[0].prompt == their_ids(model, messages)
        for situation, (_, follow) in script.items():
            messages += [reply, *follow(reply)]
            reply = await agent.chat(messages, tools=TOOLS)
            before, after = rig.engine.log[-2:]
            seam = after.prompt[len(before.prompt) + len(before.ids) :]
            found[situation] = seam, before.ids[-1], their_ids(model, for_template(case, messages))
        await rig.check()
        return found, await agent.trajectory()


def is_the_templates_seam(seam, last_sampled, full, model):
    """It ends the full rendering, and either follows the sampled token there or begins by closing the turn."""
    closers = model.stop_ids | {model.vocabulary.added[token] for token in model.family.closers}
    before = full[-len(seam) - 1]
    return full[-len(seam) :] == seam and (before == last_sampled or (seam[0] in closers and before not in closers))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
async def test_seams_equal_transformers_in_all_five_situations(name, tmp_path):
    case = CASES[name]
    model = case.model
    found, trajectory = await play(case, tmp_path)
    assert model.family.name == case.family
    assert [situation for situation in found if not is_the_templates_seam(*found[situation], model)] == []
    assert len(trajectory["streams"]) == 1

    # Where the template closes a turn with another token than the model ends it with, both stay.
    other_closer = {"gpt-oss": 2, "glm": 1}.get(case.family, 0)
    counts = {"max_tokens": 1, "system_message_wrapped": case.wraps_late_system, "unexpected_stop_token": other_closer}
    assert trajectory["counters"] == {counter: count for counter, count in counts.items() if count}
    assert [finding for finding in check_template(model) if finding.status == "failed"] == []

    seam, last_sampled, full = found["tool result"]
    for wrong in (seam[1:], [last_sampled, last_sampled, *seam], seam[:-1]):
        assert not is_the_templates_seam(wrong, last_sampled, full, model)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_no_message_of_a_replayed_history_is_lost(name):
    model = ONE_OF_EACH[name].model
    crowded = calling("call1", "call2") | {"content": "Text beside calls."}
    messages = [SYSTEM, LATE, *PAST[1:], crowded, result("call1"), result("call2"), assistant("Seen."), result("call0")]
    text = model.vocabulary.decode(our_opening(model, [*messages, LATE | {"content": "Last."}, user("Go on.")]))
    wanted = ["Be brief.", "Time is short.", "What is here?", "output of call0", "Text beside calls."]
    wanted += ["output of call1", "output of call2", "Seen.", "an earlier call, bash", "Last.", "Go on."]
    assert sorted(wanted, key=text.index) == wanted
    assert text.count("call2") >= 2


@pytest.mark.parametrize("name", ONE_OF_EACH)
async def test_unknown_tools_broken_calls_and_foreign_syntax_are_counted_and_never_repaired(start, name):
    case = ONE_OF_EACH[name]
    rig = await start(model=case.model)
    agent, good = await rig.session(), case.calling({"cmd": "ls -l"}, reasoning="Hm.")
    foreign = CASES["glm4_7" if case.family == "kimi-k2" else "kimi_k25_fixed"].calling({"cmd": "ls"})
    foreign = foreign.rpartition("</think>")[2]
    for sampled in (good.replace("bash", "rm"), good[: good.index("-l")], said(case, foreign, case.model)):
        rig.engine.then(sampled + case.stop_after_call)
    unknown, broken, other = [await agent.chat([user(f"Task {n}.")], tools=TOOLS) for n in range(3)]

    assert unknown["tool_calls"][0]["function"]["name"] == "rm"
    assert ("tool_calls" in broken, broken["content"].endswith("ls ")) == (False, True)
    assert ("tool_calls" in other, other["content"]) == (False, foreign)
    counters = await agent.counters()
    assert [counters.get(counter) for counter in ("unknown_tool", "malformed_call", "foreign_call")] == [1, 1, 1]
    await rig.check()


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_forced_tools_grammar_admits_the_familys_own_call_and_no_plain_text(name):
    import xgrammar  # It imports torch.
    from xgrammar.testing import _is_grammar_accept_string as accepts

    case, request = ONE_OF_EACH[name], neutral([user("Hi")])
    model, syntax = case.model, case.model.family.calls
    forced = replace(request, tool_choice="required")
    prompt = model.vocabulary.encode(prompt_end(model))
    grammar = xgrammar.Grammar.from_structural_tag(json.dumps(grammar_for(forced, model, prompt)))
    arguments = {
        "json": '{"cmd": "ls"}',
        "qwen_xml": "<parameter=cmd>\nls\n</parameter>",
        "glm_xml": "<arg_key>cmd</arg_key><arg_value>ls</arg_value>",
        "deepseek_v4_1_xml": '<｜DSML｜ parameter name="cmd" string="true">ls</｜DSML｜ parameter>\n',
    }[syntax.argument_style]
    text = (
        syntax.section[0]
        + syntax.spelling[0].replace("NAME", "bash")
        + arguments
        + syntax.spelling[1]
        + syntax.section[1]
    )
    text = f"Hm.</think>{text}" if model.opens_reasoning(prompt) else text
    assert (accepts(grammar, text), accepts(grammar, said(case, "No.", model))) == (True, False)
    parser = model.parser(prompt, forced.schemas)
    parser.feed(text)
    assert [(made.name, json.loads(made.arguments)) for made in parser.finish().calls] == [("bash", {"cmd": "ls"})]


async def r1_second_result(rig, agent):
    """The original DeepSeek-R1 template opens only a conversation's first tool result with its marker."""
    for _ in range(3):
        rig.engine.then("</think>" + CASES["deepseekv3_v5"].calling({"cmd": "ls"}) + DEEPSEEK_R1.stop_after_call)
    messages = [user("Look.")]
    for _ in range(2):
        reply = await agent.chat(messages, tools=TOOLS)
        messages += [reply, *results(reply)]
    return await agent.post(messages=messages, tools=TOOLS)


@pytest.fixture
def r1():
    return model_from(load_model_files(str(DEEPSEEK_R1.folder), DEEPSEEK_R1.path), DEEPSEEK_R1.family)


async def test_the_drift_check_catches_the_original_deepseek_r1_template(start, r1):
    rig = await start(model=r1)
    agent = await rig.session()
    assert (await r1_second_result(rig, agent)).status_code == 200
    trajectory = await agent.trajectory()
    assert [turn["provenance"].get("template_drift") for turn in trajectory["turns"]] == [None, None, True]
    assert trajectory["counters"] == {"template_drift": 1}
    assert "tool result" in [finding.check for finding in check_template(r1) if finding.status == "failed"]
    await rig.check()


async def test_a_session_can_choose_to_be_aborted_by_drift(start, r1):
    rig = await start(model=r1)
    agent = await rig.session(on_drift="abort")
    response = await r1_second_result(rig, agent)
    assert (response.status_code, "tokentape check" in response.text, len(rig.engine.log)) == (410, True, 2)
    finished = await agent.finish(reward=0)
    assert (finished["outcome"], finished["reason"], await agent.counters()) == (
        "aborted", "template_drift", {"template_drift": 1},
    )  # fmt: skip


async def test_the_unknown_family_serves_plain_chat_and_refuses_tools(start):
    model = model_from(load_model_files(str(stand_in("gemma")), template_path("gemma")), "unknown")
    rig = await start(model=model)
    agent = await rig.session()
    rig.engine.then("Hi.<end_of_turn>")
    rig.engine.then("Bye.<end_of_turn>")
    messages = [SYSTEM, user("Hello.")]
    await agent.chat([*messages, await agent.chat(messages), LATE, user("Go on.")])
    assert rig.engine.prompt_text() == (
        "<bos><start_of_turn>user\n<system>\nBe brief.\n</system>\n\nHello.<end_of_turn>\n<start_of_turn>model\n"
        f"Hi.<end_of_turn>\n<start_of_turn>user\n{WRAPPED['content']}\n\nGo on.<end_of_turn>\n<start_of_turn>model\n"
    )
    refused = await agent.post(messages=messages, tools=TOOLS)
    assert (model.family.name, refused.status_code, "plain chat only" in refused.text) == ("unknown", 400, True)
    await rig.check()


MINE = Family(name="mine", signs=("<|im_start|>",), stop_tokens=("<|im_end|>",), calls=CALL_SYNTAXES["hermes"])


async def test_a_family_can_come_from_outside(start, monkeypatch):
    files = load_model_files(str(qwen3_folder()), template_path("qwen2_5"))
    assert model_from(files, f"{__name__}:MINE").family is MINE
    with pytest.raises(SetupError, match="Can't import the family"):
        model_from(files, "no_such_module:FAMILY")

    monkeypatch.setattr("gateway.templates.families.FAMILIES", list(FAMILIES))
    register_family(MINE)
    rig = await start(model=(model := model_from(files)))
    rig.engine.say(call())
    assert (model.family, len((await (await rig.session()).chat([user("Go.")], tools=TOOLS))["tool_calls"])) == (
        MINE,
        1,
    )
