import json
import re
import time
from functools import cache
from random import Random

import pytest

from recorder.messages import Tool
from tests.support import replies
from tests.support.families import ONE_OF_EACH
from tests.support.replies import BY_NAME, SPELLINGS, odd_characters, written_reply
from tests.support.rig import SCHEMA, call, think

SCHEMAS = {"bash": SCHEMA}
EVERY_PARSER = [*SPELLINGS, "cohere"]


def parse(family, pieces, in_reasoning=False, schemas=SCHEMAS):
    return replies.parse(family, pieces, schemas, in_reasoning)


@cache
def sample(name):
    return ONE_OF_EACH[name].calling({"cmd": "ls", "n": 3}, reasoning="Hm.")


def spelt(family):
    if family == "cohere":
        return "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>"
    return written_reply(family)


@cache
def fragments(family):
    """The pieces that the family's replies are made of, to be thrown together in any order."""
    pieces = re.findall(r"(?:\]<\]minimax\[>\[)?<[^<>]*>|\[/?[A-Z_]+\]|[^<>[\]]+", spelt(family))
    return [spelt(family), *pieces, "<think>", "</think>", "\n", " ", '"', "\\", "{", "]", "<", "é", "<|python_tag|>"]


@pytest.mark.parametrize("family", EVERY_PARSER)
def test_any_text_parses_and_the_chunking_does_not_matter(family):
    draw = Random(family)
    for _ in range(150):
        text = "".join(draw.choices([*fragments(family), *odd_characters(draw, 6)], k=draw.randint(0, 16)))
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.randint(0, 8)))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        in_reasoning = draw.random() < 0.5
        whole = parse(family, [text], in_reasoning)
        assert whole == parse(family, chunks, in_reasoning) == parse(family, text, in_reasoning), text
        assert all(isinstance(json.loads(made.arguments), dict) for made in whole.calls), text


def three_timings(family, text):
    for _ in range(3):
        start = time.thread_time()
        parse(family, [text])
        parse(family, (text[at : at + 50] for at in range(0, len(text), 50)))
        yield time.thread_time() - start


@pytest.mark.slow
@pytest.mark.parametrize("family", EVERY_PARSER)
def test_parsing_takes_linear_time(family):
    """Sixteen times the text may cost 60 times the CPU. Quadratic work would cost 256 times."""
    whole, draw = spelt(family).rpartition("</think>")[2], Random(family)
    for _ in range(12):
        start = whole[: draw.randint(0, len(whole))]
        unit = draw.choice([start or whole, *fragments(family)])
        short, long = (three_timings(family, start + unit * (size // len(unit) + 1)) for size in (8_000, 128_000))
        limit = 60 * min(short) + 0.005
        assert any(seconds < limit for seconds in long), (start, unit)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_call_that_the_template_wrote_is_read_back_with_its_types_and_whitespace(name):
    properties = {
        "code": {"type": "string"},
        "digits": {"type": "string"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "choice": {"enum": ["1", "true"]},
        "referred": {"$ref": "#/$defs/Text"},
        "count": {"type": "integer"},
        "ratio": {"type": ["number", "null"]},
        "flag": {"type": "boolean"},
        "items": {"type": "array"},
    }
    tool = Tool("edit", "Edit.", {"type": "object", "properties": properties, "$defs": {"Text": {"type": "string"}}})
    arguments = {"code": '\n    if a < b:\n\treturn "</tool_call>é" \n', "digits": "007", "maybe": "12", "choice": "1"}
    arguments |= {
        "referred": "[1]",
        "count": 10**25,
        "ratio": None,
        "flag": False,
        "items": [1, {"a": "b"}],
        "extra": 2,
    }
    case = ONE_OF_EACH[name]
    parsed = parse(case.family, [case.calling(arguments, tool=tool)], schemas={"edit": tool.parameters})
    assert [(made.name, json.loads(made.arguments)) for made in parsed.calls] == [("edit", arguments)]
    assert parsed.malformed_calls == 0


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_call_cut_anywhere_is_no_call(name):
    family, text = ONE_OF_EACH[name].family, sample(name).rstrip("\n")
    ending = text.removesuffix(BY_NAME[family].calls.section[1])
    assert len(parse(family, [text]).calls) == 1
    assert [cut for cut in range(len(ending)) if parse(family, [text[:cut]]).calls] == []


def xml(*parameters):
    return f"<tool_call>\n<function=bash>\n{''.join(parameters)}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", call(arguments='{"cmd": "ls",}')),
        ("qwen3", call(arguments='"{}"')),
        ("qwen3", call(arguments='{"cmd": "\\ud83d"}')),
        ("qwen3", '<tool_call>\n{"name": "bash"}\n</tool_call>'),
        ("qwen3", "Before.\n\n" + xml()),
        ("qwen3.5", call()),
        ("qwen3.5", xml("<parameter=cmd>\nls\n", "<parameter=n>\n1\n</parameter>\n")),
        ("qwen3.5", xml("<parameter=cmd>\nls\n</parameter>\n" * 2)),
        ("glm", "<tool_call>bash<arg_key>cmd</arg_key></tool_call>"),
        ("llama3", '{"name": "bash", "parameters": {}}; {"name": "bash", "parameters": {}}'),
    ],
)
def test_a_malformed_call_comes_back_as_it_was_written(family, text):
    parsed = parse(family, [text])
    assert (parsed.text, parsed.calls, parsed.malformed_calls) == (text, (), 1)


def test_a_broken_call_loses_neither_a_good_call_nor_the_text():
    broken = call(arguments='{"cmd": "ls}')
    parsed = parse("qwen3", [f"{think('Hm.')}One.\n{call('a')}\n{broken}\nTwo.\n{call('b')}"])
    assert [json.loads(made.arguments)["cmd"] for made in parsed.calls] == ["a", "b"]
    assert (parsed.reasoning, parsed.text, parsed.malformed_calls) == ("Hm.", f"One.\n{broken}\nTwo.", 1)


def test_a_value_of_the_wrong_type_stays_a_string():
    (made,) = parse("qwen3.5", [xml("<parameter=n>\nthree\n</parameter>\n")]).calls
    assert json.loads(made.arguments) == {"n": "three"}


def test_cut_off_reasoning_is_not_text_and_a_json_answer_is_not_a_call():
    assert parse("glm", ["Still thinking"], in_reasoning=True).reasoning == "Still thinking"
    answer = parse("llama3", ['{"name": "Ada"}'])
    assert (answer.text, answer.malformed_calls) == ('{"name": "Ada"}', 0)


def test_gpt_oss_channels_are_told_apart():
    text = (
        "<|channel|>analysis<|message|>Hm.\n<|end|><|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.bash <|constrain|>json<|message|>{"cmd": "ls"}'
    )
    parsed = parse("gpt-oss", [text])
    assert (parsed.reasoning, parsed.text, parsed.calls[0].arguments) == ("Hm.\n", "Looking.", '{"cmd": "ls"}')
