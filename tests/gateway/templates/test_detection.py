"""Templates that no family recognises, and the newer families whose templates come with the test material."""

import pytest

from gateway import CALL_SYNTAXES
from gateway.templates.checks import check_template
from gateway.templates.model import ChatModel
from tests.support.models import material, template_path
from tests.support.stand_ins import stand_in_files, stand_in_model

TOOLS = "{% if tools %}<|turn|>{{ tools | tojson }}<|stop|>{% endif %}"
THINK = "{% if m.reasoning_content %}OPEN{{ m.reasoning_content }}CLOSE{% endif %}"
HERMES = '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'
ARGUMENTS = "{% for k, v in c.function.arguments.items() %}PAIR{% endfor %}"
GLM = "<tool_call>{{ c.function.name }}" + ARGUMENTS + "</tool_call>"
GLM = GLM.replace("PAIR", "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")


def model(call="", reasoning=None, tools=TOOLS, family=None):
    think = THINK.replace("OPEN", reasoning[0]).replace("CLOSE", reasoning[1]) if reasoning else ""
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    turn = "<|turn|>{{ m.role }}:" + think + "{{ m.content }}" + calls + "<|stop|>"
    source = tools + "{% for m in messages %}" + turn + "{% endfor %}<|turn|>assistant:"
    return ChatModel(stand_in_files(source), family)


def failures(model):
    return [finding.check for finding in check_template(model) if finding.status == "failed"]


@pytest.mark.parametrize(
    ("call", "syntax", "reasoning"),
    [
        (HERMES, "hermes", None),
        (GLM, "glm", ("<think>", "</think>")),
        (HERMES, "hermes", ("<seed:think>", "</seed:think>")),
        (GLM, "glm", ("<|ponder|>", "<|pondered|>")),
    ],
)
def test_an_unknown_template_gets_the_syntax_and_tags_that_read_back_what_it_writes(call, syntax, reasoning):
    found = model(call, reasoning)
    assert (found.family.name, found.family.calls) == ("detected", CALL_SYNTAXES[syntax])
    assert (found.family.reasoning, failures(found)) == (reasoning, [])


@pytest.mark.parametrize(
    "call",
    [
        "CALL {{ c.function.name }} {{ c.function.arguments | tojson }}",
        GLM.replace("{{ v }}", "{{ v | trim }}"),
        f"<calls>{HERMES}</calls>",
        "",
    ],
    ids=["a syntax of its own", "whitespace is lost", "tags are left over", "calls aren't printed"],
)
def test_check_fails_a_template_that_describes_tools_whose_calls_cannot_be_read(call):
    found = model(call)
    assert (found.family.calls, failures(found)) == (None, ["tool calls"])


def test_a_template_that_describes_no_tools_is_given_them():
    found = model(GLM, tools="")
    assert (found.family.name, found.family.calls, failures(found)) == ("detected", CALL_SYNTAXES["hermes"], [])


def test_check_fails_a_template_that_no_rewriting_makes_print_every_message():
    forgetful = (
        "{% for m in messages[-9:] if m.content != 'Well?' %}<|turn|>{{ m.content }}<|stop|>{% endfor %}<|turn|>"
    )
    assert failures(ChatModel(stand_in_files(forgetful))) == ["odd requests"]


def test_check_fails_a_template_whose_reasoning_would_be_the_answer():
    assert failures(model(HERMES, ("Thought: ", " Answer: "))) == ["family", "tool calls"]
    assert failures(model(HERMES, ("<ponder>", "</ponder>"), family="qwen2.5"))[0] == "family"


def test_nothing_is_tried_on_a_template_whose_family_is_known_or_given(monkeypatch):
    monkeypatch.delattr("gateway.templates.model.detect_family")
    assert model(HERMES, family="unknown").family.calls is None
    assert ChatModel(stand_in_files(template_path("qwen3").read_text())).family.name == "qwen3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "family"),
    [
        (template_path("inkling"), "inkling"),
        (template_path("gemma4_v10"), "gemma4"),
        (template_path("mistral_medium_3_5"), "mistral"),
        (template_path("muse_glimmer"), "muse"),
        (template_path("laguna"), "detected"),
        (material("miles-tito-tokenizers", "miles_tito_tokenizers/templates/minimax_m27_fixed.jinja"), "minimax-m2"),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
async def test_a_real_template_passes_and_serves_an_agent(path, family, tmp_path):
    from tests.support.conversation import assert_serves_an_agent  # It imports transformers.

    found = stand_in_model(path)
    assert (found.family.name, failures(found)) == (family, [])
    await assert_serves_an_agent(found, tmp_path)
