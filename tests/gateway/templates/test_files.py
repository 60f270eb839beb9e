import json
from datetime import datetime

import pytest

from gateway.errors import InvalidRequest, SetupError
from gateway.templates.files import load_model_files
from gateway.templates.inputs import Template
from gateway.templates.model import ChatModel


def folder_with(tmp_path, **files):
    for name, content in {"tokenizer": {}, "tokenizer_config": {"chat_template": "T"}, **files}.items():
        (tmp_path / f"{name}.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return str(tmp_path)


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({"text_config": {"max_position_embeddings": 4096}}, 4096),
        ({"max_position_embeddings": 100, "rope_scaling": {"type": "yarn", "factor": 4.0}}, 400),
        ({}, None),
    ],
)
def test_the_context_length_is_read_from_the_config(tmp_path, config, length):
    assert load_model_files(folder_with(tmp_path, config=config)).context_length == length


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer_config": {}}, "no chat template"),
        ({"config": "{oops"}, "config.json .* is not a JSON object"),
        ({"tokenizer": "oops"}, "Can't load tokenizer.json"),
    ],
)
def test_a_broken_model_folder_is_explained(tmp_path, files, cause):
    with pytest.raises(SetupError, match=cause):
        ChatModel(load_model_files(folder_with(tmp_path, **files)))


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ dict.append(messages, 1) }}"]
)
def test_a_template_is_sandboxed(source):
    with pytest.raises(InvalidRequest, match="can't render"):
        Template(source, {}).render({"messages": []}, datetime.now())
