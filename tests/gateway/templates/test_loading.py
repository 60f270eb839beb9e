"""A model's files in each layout that transformers reads, against transformers' own reading of them."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from gateway.errors import SetupError
from gateway.templates.checks import compare_with_transformers
from gateway.templates.files import load_model_files
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.round_trip import OPENING, TOOL
from tests.support.models import template_path
from tests.support.stand_ins import stand_in_files

pytestmark = pytest.mark.slow

WITH_TOOLS = template_path("qwen2_5").read_text()
PLAIN = (
    "\n{{ bos_token }}{{ mark_token }}{% for m in messages %}"
    "<|im_start|>{{ m.role }} <new> {{ m.content }}<|im_end|> {{ tools }}{% endfor %}<|im_start|>assistant\n  \n"
)
TOKENIZER = stand_in_files(WITH_TOOLS).tokenizer_json.decode()
IDS = {token["content"]: token["id"] for token in json.loads(TOKENIZER)["added_tokens"]}
NEXT_ID = max(IDS.values()) + 1
CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
NAMED = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": WITH_TOOLS}]

LAYOUTS = {
    "a list of templates": {"tokenizer_config.json": {"chat_template": NAMED}},
    "an object of templates": {"tokenizer_config.json": {"chat_template": {"default": PLAIN, "tool_use": WITH_TOOLS}}},
    "only a template for tools": {"tokenizer_config.json": {"chat_template": NAMED[1:]}},
    "a folder of templates": {"chat_template.jinja": PLAIN, "additional_chat_templates/tool_use.jinja": WITH_TOOLS},
    "a file over the config": {"chat_template.jinja": PLAIN, "tokenizer_config.json": {"chat_template": NAMED}},
    "the processor's template": {"chat_template.json": {"chat_template": PLAIN}, "preprocessor_config.json": {}},
    "special_tokens_map.json": {
        "chat_template.jinja": PLAIN,
        "tokenizer_config.json": {"bos_token": "</s>"},
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}, "additional_special_tokens": ["<new>"]},
    },
    "special_tokens_map.json, superseded": {
        "chat_template.jinja": PLAIN,
        "tokenizer_config.json": {"bos_token": "</s>", "added_tokens_decoder": {}},
        "special_tokens_map.json": {"bos_token": "<s>"},
    },
    "added_tokens.json": {"chat_template.jinja": PLAIN, "added_tokens.json": {"<new>": NEXT_ID}},
    "tokens that are only named": {
        "chat_template.jinja": PLAIN,
        "tokenizer_config.json": {"bos_token": "<first>", "extra_special_tokens": {"mark_token": "<new>"}},
    },
    "flags in the config": {
        "chat_template.jinja": PLAIN,
        "tokenizer_config.json": {
            "added_tokens_decoder": {IDS["<|im_end|>"]: {"content": "<|im_end|>", "rstrip": True, "special": True}}
        },
    },
}


def folder_with(folder, files):
    config = CLASS | files.get("tokenizer_config.json", {})
    for name, content in {
        "tokenizer.json": TOKENIZER,
        "config.json": {},
        **files,
        "tokenizer_config.json": config,
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return str(folder)


def first_prompts(model):
    offers = (TemplateInputs(), TemplateInputs((TOOL,)))
    return [model.vocabulary.encode(model.renderer.opening(OPENING, each, Counter())).tolist() for each in offers]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_loads_as_transformers_loads_it_and_so_does_the_copy_in_a_store(layout, tmp_path):
    model = ChatModel(load_model_files(folder_with(tmp_path, LAYOUTS[layout])), "qwen2.5")
    finding = compare_with_transformers(model)
    assert finding.status == "ok", finding.detail

    kept = tmp_path / "kept"
    kept.mkdir()
    for name, content in model.kept_files().items():
        (kept / name).write_bytes(content)
    (kept / "config.json").write_text("{}")
    again = ChatModel(load_model_files(str(kept)), "qwen2.5")
    assert (first_prompts(again), again.digest) == (first_prompts(model), model.digest)
    assert compare_with_transformers(again).status == "ok"


def test_check_notices_a_template_other_than_the_one_that_transformers_picks(tmp_path):
    files = load_model_files(folder_with(tmp_path, LAYOUTS["a list of templates"]))
    finding = compare_with_transformers(ChatModel(replace(files, template=PLAIN), "qwen2.5"))
    assert (finding.status, "from token 0 on" in finding.detail) == ("failed", True)


def test_a_vocabulary_without_a_tokenizer_json_is_converted(tmp_path, monkeypatch):
    config = {"tokenizer_class": "Qwen2Tokenizer", "extra_special_tokens": ["<|im_start|>", "<|im_end|>"]}
    folder = folder_with(tmp_path, {"chat_template.jinja": WITH_TOOLS, "tokenizer_config.json": config})
    (tmp_path / "tokenizer.json").unlink()
    Tokenizer.from_str(TOKENIZER).model.save(folder)
    model = ChatModel(load_model_files(folder))
    assert compare_with_transformers(model).status == "ok"
    assert model.files.special_tokens == AutoTokenizer.from_pretrained(folder).special_tokens_map

    monkeypatch.setattr("gateway.templates.files.find_spec", lambda _: None)
    with pytest.raises(SetupError, match="Install transformers"):
        load_model_files(folder)


@pytest.mark.parametrize(
    ("templates", "cause"),
    [([{"name": "rag", "template": "T"}], r"no default among its chat templates \(rag\)"), (["T"], "needs a name")],
)
def test_templates_among_which_none_can_be_picked_are_explained(templates, cause, tmp_path):
    with pytest.raises(SetupError, match=cause):
        load_model_files(folder_with(tmp_path, {"tokenizer_config.json": {"chat_template": templates}}))
