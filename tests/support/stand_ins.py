"""A model made from nothing but a chat template: bytes for a vocabulary, and the template's markers as added tokens.

That is enough to try the splice and the parser. It says nothing of a model's real ids, or of which markers its real
vocabulary has as single tokens.
"""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cache

from gateway.errors import InvalidRequest
from gateway.templates.families import find_family
from gateway.templates.files import ModelFiles
from gateway.templates.inputs import Template
from gateway.templates.model import ChatModel
from tests.support.models import QWEN_SPLIT, add_tokens, byte_level_tokenizer

MARKER = re.compile(r"\]<\]\w+\[>\[|<[|｜/]?[A-Za-z_][\w▁|｜:]*>|\[/?[A-Z_]{4,}\]|\[e~\[|\]~!?b[\[\]]|<\|\"\|>")
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
CHAT = [{"role": role, "content": "Hi."} for role in ("user", "assistant", "user")]


def markers(source):
    """Those that the template spells, those that it puts together as it runs, and its family's stop tokens."""
    text = source
    with suppress(InvalidRequest):
        text += Template(source, NAMED).render({"messages": CHAT, "add_generation_prompt": True}, datetime.now())
    return sorted({*MARKER.findall(text), *find_family(source).stop_tokens} - {*NAMED.values()})


def stand_in_files(source, name="stand-in"):
    tokenizer = byte_level_tokenizer({bytes([byte]): byte for byte in range(256)}, [], QWEN_SPLIT)
    add_tokens(tokenizer, NAMED.values(), markers(source))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **NAMED}
    return ModelFiles(
        name=name,
        tokenizer_json=tokenizer.to_str().encode(),
        tokenizer_config=config,
        template=source,
        eos_ids=frozenset(),
        context_length=262_144,
        vocabulary_size=None,
        expert_shape=None,
    )


def write_stand_in(folder, source):
    """Make `folder` one that `--model` and transformers accept."""
    files = stand_in_files(source)
    (folder / "tokenizer.json").write_bytes(files.tokenizer_json)
    (folder / "tokenizer_config.json").write_text(json.dumps(files.tokenizer_config))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": files.context_length}))
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    return folder


@cache
def stand_in_model(path):
    return ChatModel(stand_in_files(path.read_text(encoding="utf-8"), path.stem))
