"""Reads a model's tokenizer, template and configuration, from a folder or the hub. It loads no weights or code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from gateway.errors import SetupError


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

    @property
    def special_tokens(self) -> dict[str, str]:
        """`bos_token` and the like, which templates use as variables."""
        tokens = {}
        for key, value in self.tokenizer_config.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
        return tokens


def load_model_files(name: str, template: Path | None = None) -> ModelFiles:
    """Read the files of the model `name`, a folder or a hub name. `template` replaces its own chat template."""
    tokenizer_json = _read(name, "tokenizer.json")
    if tokenizer_json is None:
        raise SetupError(
            f"Found no tokenizer.json for the model {name!r}. Give a folder that has one, "
            "or the name of a Hugging Face model that you have access to."
        )
    tokenizer_config = _read_json(name, "tokenizer_config.json")
    config = _text_config(name)
    eos = (config | _read_json(name, "generation_config.json")).get("eos_token_id")
    if isinstance(eos, int):
        eos = [eos]
    return ModelFiles(
        name=name,
        tokenizer_json=tokenizer_json,
        tokenizer_config=tokenizer_config,
        template=_given_template(template) if template else _own_template(name, tokenizer_config),
        eos_ids=frozenset(eos or ()),
        context_length=_context_length(config),
        vocabulary_size=config.get("vocab_size"),
        expert_shape=load_expert_shape(name),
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
    config = _read_json(name, "config.json")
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
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"Can't read the chat template {path}: {error}.") from error


def _own_template(name: str, tokenizer_config: dict[str, Any]) -> str:
    if source := _read(name, "chat_template.jinja"):
        return source.decode()
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        by_name = {entry["name"]: entry["template"] for entry in template}
        template = by_name.get("default")
    if not isinstance(template, str):
        raise SetupError(f"The model {name!r} has no chat template. Give one with --chat-template.")
    return template


def _read_json(name: str, filename: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_read(name, filename) or "{}"))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{filename} of the model {name!r} is not a JSON object: {error}.") from error


def _read(name: str, filename: str) -> bytes | None:
    """Read one of a model's files, or return None if it has no such file."""
    try:
        path = Path(name, filename) if Path(name).is_dir() else Path(hf_hub_download(name, filename))
        return path.read_bytes()
    except (FileNotFoundError, HFValidationError):
        return None
    except (HfHubHTTPError, OSError) as error:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            return None
        raise SetupError(f"Can't read {filename} of the model {name!r}: {str(error).splitlines()[0]}") from error
