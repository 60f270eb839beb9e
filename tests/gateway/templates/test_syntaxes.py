"""What holds in every call syntax, and what is particular to one."""

import json
import re

import pytest

from gateway.templates.families import FAMILIES, has_foreign_call, has_stray_call
from tests.support import replies
from tests.support.replies import BY_NAME, M3, SPELLINGS, written_call, written_reply
from tests.support.rig import SCHEMA, TOOLS, user

SCHEMAS = {"bash": SCHEMA}
TAG = re.compile(r"\]<\]minimax\[>\[<[^<>]*>|<[^<>]*>|\[/?[A-Z_]+\]")


def parse(family, text, schemas=SCHEMAS):
    return replies.parse(family, [text], schemas)


def arguments(parsed):
    return [json.loads(call.arguments) for call in parsed.calls]


def is_counted(family, parsed):
    foreign = has_foreign_call(BY_NAME[family], parsed, SCHEMAS)
    return bool(parsed.malformed_calls) or foreign or has_stray_call(parsed, SCHEMAS)


def test_every_syntax_has_a_spelling_to_be_tested_on():
    """But for one, in which no string can hold its own tags. test_any_request.py has its values."""
    spelt = {BY_NAME[name].calls for name in (*SPELLINGS, "lfm2-unescaped")}
    assert [family.name for family in FAMILIES if family.calls and family.calls not in spelt] == []


@pytest.mark.parametrize("family", SPELLINGS)
def test_no_string_value_breaks_its_own_call(family):
    """The values are each tag of the family's replies, their endings, and a whole reply, alone and amid other text."""
    whole = written_reply(family)
    tags = TAG.findall(whole)
    closing_tags = whole.rpartition("3")[2]
    awkward = [*tags, closing_tags, written_call(family), whole, written_call(family) * 2, '"}', "\\", "[1]", "", "\n"]
    broken = []
    for text in awkward:
        for value in (text, f"echo '{text}' > a\n", f"{text} {text}"):
            parsed = parse(family, written_reply(family, value))
            if (arguments(parsed), parsed.text, is_counted(family, parsed)) != ([{"cmd": value, "n": 3}], "", False):
                broken.append(value)
    assert broken == []


@pytest.mark.parametrize("family", SPELLINGS)
def test_a_cut_call_is_no_call_and_its_reasoning_is_no_answer(family):
    reasoning, _, ending = SPELLINGS[family]
    text = written_reply(family).removesuffix(ending)
    assert (arguments(parse(family, text)), parse(family, text).reasoning) == (
        [{"cmd": "ls", "n": 3}],
        "Hm." if reasoning else "",
    )
    for cut in range(len(text)):
        parsed = parse(family, text[:cut])
        assert (parsed.calls, "Hm" in parsed.text) == ((), False), text[:cut]
        assert is_counted(family, parsed) or "cmd" not in text[:cut], text[:cut]


@pytest.mark.parametrize("family", SPELLINGS)
def test_a_call_that_loses_an_outer_tag_is_still_made_or_is_counted(family):
    """One that loses the start of a later argument is, letter for letter, a value that holds the end of one."""
    reasoning, call = SPELLINGS[family][0], written_call(family)
    for tag in TAG.finditer(call):
        if call.index("cmd") < tag.start() < call.rindex("3"):
            continue
        text = reasoning + call[: tag.start()] + call[tag.end() :]
        parsed = parse(family, text)
        assert arguments(parsed) == [{"cmd": "ls", "n": 3}] or is_counted(family, parsed), text


@pytest.mark.parametrize("family", [name for name in SPELLINGS if name != "llama3"])
def test_a_call_that_is_never_closed_swallows_no_later_one(family):
    call = written_call(family)
    ends_block = {"gpt-oss": "<|end|>", "inkling": "<|end_message|>", "inkling-2": "<|end_message|>"}.get(family, "")
    parsed = parse(family, call[: call.rindex("ls", 0, call.rindex("3"))] + "l\n" + ends_block + call)
    assert (arguments(parsed), parsed.malformed_calls) == ([{"cmd": "ls", "n": 3}], 1)


async def test_what_looks_like_a_call_comes_back_as_text_and_is_counted(start):
    rig = await start()
    xml = written_call("qwen3.5")
    json_call = '{"name": "bash", "arguments": {"cmd": "ls"}}'
    for text, counters in {
        xml.removeprefix("<tool_call>\n"): {"malformed_call": 1},
        f"```json\n{json_call}\n```": {"malformed_call": 1},
        f"<think>\n<tool_call>\n{json_call}\n</tool_call>\n</think>": {"malformed_call": 1},
        '{"arguments": {"cmd": "ls"}, "name": "bash"}': {"malformed_call": 1},
        'Let me look.\n[bash(cmd="ls")]': {"malformed_call": 1},
        '[dict(cmd="ls")]': {},
        written_call("gemma4"): {"foreign_call": 1},
        'Usage: bash [ARGS], as in <function> and {"name": "Ada", "arguments": 2}': {},
    }.items():
        agent = await rig.session()
        rig.engine.say(text)
        reply = await agent.chat([user("Go.")], tools=TOOLS)
        assert ("tool_calls" in reply, await agent.counters()) == (False, counters), text
    await rig.check()


def test_a_call_that_is_drafted_in_the_reasoning_and_then_made_is_not_counted():
    parsed = parse("qwen3", f"<think>{written_call('qwen3')}</think>{written_call('qwen3')}")
    assert (len(parsed.calls), is_counted("qwen3", parsed)) == (1, False)


@pytest.mark.parametrize(
    ("family", "text", "reasoning"),
    [
        ("minimax-m3", "</mm:think>Yes.", ""),
        ("qwen3", " \n<think>Hm.</think>Yes.", "Hm."),
        ("cohere", "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>", "Hm."),
        ("kimi-k3", "Yes.<|close|>response<|sep|><|close|>message<|sep|>", ""),
        (
            "inkling",
            "<|content_thinking|>One.<|end_message|><|message_model|><|content_text|>Yes.<|end_message|>"
            "<|message_model|><|content_thinking|>Two.<|end_message|>",
            "One.\nTwo.",
        ),
    ],
)
def test_neither_reasoning_nor_its_tags_are_in_the_answer(family, text, reasoning):
    parsed = replies.parse(family, text, SCHEMAS)
    assert (parsed.reasoning, parsed.text) == (reasoning, "Yes.")


def test_reasoning_after_a_call_is_reasoning():
    text = written_reply("inkling") + "<|message_model|><|content_thinking|>More.<|end_message|>"
    parsed = parse("inkling", text + written_call("inkling", "pwd"))
    assert (parsed.reasoning, parsed.text, [made["cmd"] for made in arguments(parsed)]) == (
        "Hm.\nMore.", "", ["ls", "pwd"],
    )  # fmt: skip


def test_nested_tags_are_typed_from_the_schema_at_every_depth():
    row = {"type": "object", "properties": {"id": {"type": "string"}, "item": {"type": "integer"}}}
    properties = {"rows": {"type": "array", "items": row}, "none": {"type": "array"}, "blank": {"type": "object"}}
    body = "<rows><item><id>7</id></item><item><item>7</item></item></rows><none></none><blank></blank>"
    text = f'<tool_call><invoke name="f">{body}</invoke></tool_call>'.replace("<", M3 + "<")
    parsed = parse("minimax-m3", text, {"f": {"properties": properties}})
    assert arguments(parsed) == [{"rows": [{"id": "7"}, {"item": 7}], "none": [], "blank": {}}]


@pytest.mark.parametrize(
    ("value", "read"),
    [
        ("[1, {'k': None}]", [1, {"k": None}]),
        ("{1, 2}", "{1, 2}"),
        ("[1e999, 'a']", "[1e999, 'a']"),
        ("[f()]", "[f()]"),
    ],
)
def test_a_list_that_the_template_prints_as_python_is_read_if_json_can_hold_it(value, read):
    parsed = parse("seed-oss", written_call("seed-oss", value), {"bash": {"properties": {"cmd": {"type": "array"}}}})
    assert arguments(parsed) == [{"cmd": read, "n": 3}]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("f(a=True, b=null, c=(1, 'x'),), g()", [{"a": True, "b": None, "c": [1, "x"]}, {}]),
        ("f(from = '''it's\n''', -n={'k': [None,]})", [{"from": "it's\n", "-n": {"k": [None]}}]),
        (r"""f(a="\d \x41 \ud83e\udd9c \\n")""", [{"a": "\\d A 🦜 \\n"}]),
        *((broken, []) for broken in ("f('ls')", "f(a=1, a=2)", "f(a=b)", "f(a=g())", "f(a=1) x", r"f(a='\ud83e')")),
    ],
)
def test_a_python_call_is_read_if_its_values_are_literals(written, read):
    parsed = parse("lfm2", f"<|tool_call_start|>[{written}]<|tool_call_end|>")
    assert (arguments(parsed), parsed.malformed_calls) == (read, 0 if read else 1)


def test_only_an_id_that_mistrals_template_would_take_labels_a_call():
    good = written_call("mistral-small-3.2")
    parsed = parse("mistral-small-3.2", good + good.replace("call00000", "7") + " Done.")
    assert ([call.label for call in parsed.calls], parsed.text) == (["call00000", ""], " Done.")
