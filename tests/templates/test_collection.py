"""llama.cpp's collection of chat templates: which pass `check`, and that none of those passes wrongly."""

import json
from collections import Counter

import numpy as np
import pytest

from gateway.templates.fitting import GO_ON
from gateway.templates.inputs import TemplateInputs
from gateway.templates.round_trip import write_reply
from recorder import TokenKind
from recorder.messages import Call, Message, Tool
from recorder.turn import Context
from tests.support.any_request import assert_reads_its_own_values, assert_serves_any_request
from tests.support.conversation import assert_continues_replies, assert_serves_an_agent
from tests.support.families import COLLECTION
from tests.support.replies import SPELLINGS, written_call
from tests.support.rig import SCHEMA
from tests.support.stand_ins import stand_in_model
from tests.templates.sweep import check

pytestmark = pytest.mark.templates

NAMES = sorted(path.stem for path in COLLECTION.glob("*.jinja"))
FAILING = {
    "fails": """Apertus-8B-Instruct Bielik-11B-v3.0-Instruct Cohere2MoE CohereForAI-c4ai-command-r7b-12-2024-tool_use
        CohereForAI-c4ai-command-r-plus-tool_use GigaChat3-10B-A1.8B ibm-granite-granite-3.3-2B-Instruct
        llama-cpp-deepseek-r1 meetkai-functionary-medium-v3.2""",
    "refused": """IFM-K2-Horizon MiniMaxAI-MiniMax-Music3-tts Zyphra-ZONOS3-Mini-tts
        fireworks-ai-llama-3-firefunction-v2 google-translategemma-4b-it hexgrad-Kokoro-82M-tts llama-cpp-rwkv-world
        n4ze3m-tiny-voca-tts""",
}
VERDICTS = {name: verdict for verdict, names in FAILING.items() for name in names.split()}
SERVING = [name for name in NAMES if name not in VERDICTS]


def test_the_counts_are_those_in_the_docs():
    assert (len(NAMES), len(SERVING)) == (82, 65)


@pytest.mark.parametrize("name", NAMES)
def test_each_template_gets_its_verdict(name):
    assert check(COLLECTION / f"{name}.jinja").verdict == VERDICTS.get(name, "passes")


@pytest.mark.parametrize("name", SERVING)
async def test_a_template_that_passes_serves_an_agent(name, tmp_path):
    await assert_serves_an_agent(stand_in_model(COLLECTION / f"{name}.jinja"), tmp_path)


@pytest.mark.parametrize("name", SERVING)
async def test_a_template_that_passes_minds_stop_strings_and_prefills(name, tmp_path):
    await assert_continues_replies(stand_in_model(COLLECTION / f"{name}.jinja"), tmp_path)


@pytest.mark.parametrize("name", SERVING)
async def test_a_template_that_passes_serves_any_request(name, tmp_path):
    await assert_serves_any_request(stand_in_model(COLLECTION / f"{name}.jinja"), tmp_path, seeds=range(60))


@pytest.mark.parametrize("name", SERVING)
async def test_a_template_that_passes_has_its_values_read_back(name, tmp_path):
    await assert_reads_its_own_values(stand_in_model(COLLECTION / f"{name}.jinja"), tmp_path)


def test_the_spellings_in_the_parsers_tests_are_the_templates_own():
    """Whitespace apart, which differs between the templates of a family."""
    inputs = TemplateInputs((Tool("bash", "Run a command.", SCHEMA),))
    confirmed = set()
    for name in SERVING:
        model = stand_in_model(COLLECTION / f"{name}.jinja")
        family = model.family.name
        if family not in SPELLINGS:
            continue
        label = "functions.bash:0" if family == "kimi-k2" else "call00000"
        call = Call("call00000", "bash", json.dumps({"cmd": "ls", "n": 3}), label)
        written = write_reply(model.renderer, Message("assistant", calls=(call,)), inputs).text
        spelling = written_call(family).removeprefix("<|message_model|>")  # Inkling's prompt ends with that.
        if "".join(spelling.split()) in "".join(written.split()):
            confirmed.add(family)
    # These aren't in the collection. The test material has their templates.
    assert SPELLINGS.keys() - confirmed == {"deepseek-v4.1", "lfm2", "olmo3"}


@pytest.mark.parametrize("name", SERVING)
def test_a_template_that_passes_has_the_kind_of_each_part_found(name):
    model = stand_in_model(COLLECTION / f"{name}.jinja")
    inputs = TemplateInputs((Tool("bash", "Run a command.", SCHEMA),) if model.family.calls else ())
    calls = (Call("call00001", "bash", '{"cmd": "whoami"}'),)
    messages = [Message("system", "Be brief."), Message("user", "a"), Message("assistant", "Hello."), GO_ON]
    words = {"SYSTEM": "Be brief.", "USER": f"a{GO_ON.text}", "ANSWER": "Hello."}
    if inputs.tools:
        messages += [Message("assistant", calls=calls), Message("tool", 'It is "café".\nBye', call_id="call00001")]
        words |= {"CALL": "whoami", "TOOL_RESULT": "Bye"}
    ids = model.vocabulary.encode(model.renderer.opening(messages, inputs, Counter()))
    runs = model.kinds.runs(Context("c", ids, tuple(messages), inputs.tools), len(ids), ids[:0], Message("assistant"))
    kinds = np.repeat(*zip(*runs, strict=True))
    for kind, word in words.items():
        text = model.vocabulary.decode(ids[kinds == TokenKind[kind]].tolist())
        assert word in text if kind in ("CALL", "TOOL_RESULT") else word == text.strip(), (kind, text)
        assert kind == "TOOL_RESULT" or "Bye" not in text
