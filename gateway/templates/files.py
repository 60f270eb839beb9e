"""Reads a model's tokenizer, template and configuration, from a folder or the hub. It loads no weights or code."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gateway.errors import SetupError
from gateway.images.families import UnservedVision, Vision, find_vision
from gateway.templates.hub import read_json
from gateway.templates.template_files import load_chat_template
from gateway.templates.tokenizer_files import load_tokenizer_files, named_tokens


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """What a model's files say about its text."""

    name: str
    """The model's folder, or its name on the Hugging Face hub."""
    tokenizer_json: bytes
    tokenizer_config: dict[str, Any]
    template: str
    """The chat template's source."""
    eos_ids: frozenset[int]
    context_length: int | None
    vocabulary_size: int | None
    """The rows of the embedding, which may be more than the tokenizer's tokens."""
    expert_shape: tuple[int, int] | None
    """In a mixture of experts: the number of layers, and how many experts each picks for a token."""
    vision: Vision | UnservedVision | None = None
    """How the model takes images. None means that it is for text only."""

    @property
    def special_tokens(self) -> dict[str, str]:
        """`bos_token` and the like, which templates use as variables."""
        return named_tokens(self.tokenizer_config)


def load_model_files(name: str, template: Path | None = None, tokenizer: str | None = None) -> ModelFiles:
    """Read the files of the model `name`, a folder or a hub name.

    `template` replaces its own chat template. `tokenizer` is a folder whose tokenizer and template replace its own.
    """
    tokenizer = tokenizer or name
    tokenizer_json, tokenizer_config = load_tokenizer_files(tokenizer)
    config = _text_config(name)
    eos = (config | read_json(name, "generation_config.json")).get("eos_token_id")
    if isinstance(eos, int):
        eos = [eos]
    return ModelFiles(
        name=name,
        tokenizer_json=tokenizer_json,
        tokenizer_config=tokenizer_config,
        template=_given_template(template) if template else load_chat_template(tokenizer, tokenizer_config),
        eos_ids=frozenset(eos or ()),
        context_length=_context_length(config),
        vocabulary_size=config.get("vocab_size"),
        expert_shape=load_expert_shape(name),
        vision=find_vision(partial(read_json, name)),
    )


def load_expert_shape(name: str) -> tuple[int, int] | None:
    """Read a model's number of layers, and how many experts each picks for a token. A dense model gives None."""
    config = _text_config(name)
    layers = config.get("num_hidden_layers")
    picked = config.get("num_experts_per_tok")
    return (layers, picked) if layers and picked else None


def load_weight_facts(name: str) -> tuple[str | None, int | None]:
    """Read a model's dtype and vocabulary size. This works on a checkpoint that was saved without its tokenizer."""
    config = _text_config(name)
    return config.get("dtype") or config.get("torch_dtype"), config.get("vocab_size")


def _text_config(name: str) -> dict[str, Any]:
    """config.json, with the language model's fields at the top even where a multimodal model nests them."""
    config = read_json(name, "config.json")
    return config | (config.get("text_config") or {})


def _context_length(config: dict[str, Any]) -> int | None:
    length: int | None = config.get("max_position_embeddings") or config.get("n_positions")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if length and rope.get("rope_type", rope.get("type")) == "yarn":
        # Switching YaRN on stretches the context, and model cards leave the old length in place.
        original = rope.get("original_max_position_embeddings", length)
        return max(length, int(rope.get("factor", 1) * original))
    return length


def _given_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Can't read the chat template {path}: {error}.") from error
