"""Qwen's real vocabulary and templates, and SmolLM2's, against transformers."""

import logging

import pytest
import tiktoken

from gateway.templates.files import load_model_files
from gateway.templates.model import ChatModel
from tests.support.models import QWEN_SPLIT, chat_model, qwen3, qwen3_folder, qwen_ranks, smol_folder, template_path
from tests.support.oracle import PAST, SITUATIONS, SYSTEM, oracle, our_opening, our_seam, their_ids
from tests.support.rig import TOOLS, call, results, user

pytestmark = pytest.mark.slow

TEMPLATES = {
    "qwen3": "qwen3",
    "qwen3_v2": "qwen3",
    "qwen3_thinking_2507": "qwen3",
    "qwen3_instruct_2507": "qwen2.5",
    "qwen2_5": "qwen2.5",
    "qwen2_5_v2": "qwen2.5",
    "smol": "chatml",
}


@pytest.fixture(params=TEMPLATES)
def model(request):
    name = request.param
    model = chat_model(smol_folder()) if name == "smol" else chat_model(qwen3_folder(), template_path(name))
    assert model.family.name == TEMPLATES[name]
    return model


def test_the_built_vocabulary_is_qwens():
    reference = tiktoken.Encoding("qwen", pat_str=QWEN_SPLIT, mergeable_ranks=qwen_ranks(), special_tokens={})
    text = template_path("glm5").read_text().replace("<", "< ") + "café 日本語 12345 \t\n\n"
    assert qwen3().vocabulary.encode(text).tolist() == reference.encode(text)
    assert qwen3().vocabulary.encode("<|im_end|><tool_call><think>").tolist() == [151645, 151657, 151667]


@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": False}])
@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize("messages", [[user("Hi é")], [SYSTEM, user("Hi")], PAST])
def test_first_prompts_equal_transformers(model, messages, tools, thinking):
    assert our_opening(model, messages, tools, **thinking) == their_ids(model, messages, tools, **thinking)


@pytest.mark.parametrize("situation", SITUATIONS)
def test_seams_equal_the_end_of_transformers_full_rendering(model, situation):
    history, new = SITUATIONS[situation]
    seam, full = our_seam(model, history, new), their_ids(model, history + new)
    assert full[-len(seam) :] == seam
    last_words = "</tool_call>" if history[-1].get("tool_calls") else history[-1]["content"]
    assert model.vocabulary.decode(full[: -len(seam)]).endswith(last_words)


def test_the_tool_template_leaves_plain_chat_alone_and_is_announced(caplog):
    with caplog.at_level(logging.INFO, "tokentape"):
        model = ChatModel(load_model_files(str(smol_folder())))
    assert "own tool template" in caplog.text
    own = oracle(model.files.name).apply_chat_template([user("Hi")], add_generation_prompt=True, return_dict=False)
    assert our_opening(model, [user("Hi")], tools=[]) == own


async def test_a_chatml_model_without_tools_of_its_own_is_shown_them_and_can_call_them(start):
    rig = await start(model=chat_model(smol_folder()))
    agent = await rig.session()
    rig.engine.say(call())
    reply = await agent.chat([user("Look.")], tools=TOOLS)
    await agent.chat([user("Look."), reply, *results(reply, "a.txt")], tools=TOOLS)
    assert '{"name": "bash", "description": "Run a command."' in rig.engine.prompt_text()
    assert "<|im_start|>user\n<tool_response>\na.txt\n</tool_response><|im_end|>" in rig.engine.prompt_text()
    assert await agent.origins() == ["first"]
    await rig.check()


@pytest.mark.parametrize("unit", [" ", " \n", "-=", "7", "abc🦜", "e\u0301", "<|im_end|>"])
async def test_a_long_run_has_the_ids_that_the_tokenizer_gives_it_whole(start, unit):
    rig = await start(engine_context=262_144)
    text = "Look:\n" + unit * (140_000 // len(unit)) + "\nWell?"
    await (await rig.session()).chat([user(text)])
    vocabulary = rig.model.vocabulary
    whole = f"<|im_start|>user\n{vocabulary.guard(text)}<|im_end|>\n<|im_start|>assistant\n"
    assert rig.engine.log[0].prompt == vocabulary.codec.encode(whole).tolist()
