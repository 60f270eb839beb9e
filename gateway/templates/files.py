"""Reads a model's tokenizer, template and configuration, from a folder or the hub. It loads no weights or code.

It finds them as transformers does, and uses a `tool_use` template for requests with tools. Without a `tokenizer.json`
it needs transformers, to convert `vocab.json` and `merges.txt`, `tokenizer.model` or `tekken.json`. Where a tokenizer's
class would override that file's rules, the file wins and `check` says so; `save_pretrained` makes the two agree.
"""

import codecs
import json
import re
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from gateway.errors import SetupError
from gateway.templates.images.runs import UnservedVision, Vision, find_vision

# In the order in which they are read: a later file replaces an earlier one of the same name.
_TEMPLATE_FILES = (
    ("default", "chat_template.jinja"),
    ("default", "additional_chat_templates/default.jinja"),
    ("tool_use", "additional_chat_templates/tool_use.jinja"),
)
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_OTHER_VOCABULARIES = ("vocab.json", "tokenizer.model", "tekken.json", "tiktoken.model", "spiece.model")
_FLAGS = ("lstrip", "rstrip", "single_word", "special")

Config = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """What a model's files say about its text."""

    name: str
    """The model's folder, or its name on the Hugging Face hub."""
    tokenizer_json: bytes
    tokenizer_config: Config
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
        return _named_tokens(self.tokenizer_config)


def load_model_files(name: str, template: Path | None = None, tokenizer: str | None = None) -> ModelFiles:
    """Read the files of the model `name`, a folder or a hub name.

    `template` replaces its own chat template. `tokenizer` is a folder whose tokenizer and template replace its own.
    """
    tokenizer = tokenizer or name
    tokenizer_json, tokenizer_config = load_tokenizer_files(tokenizer)
    config = _text_config(name)
    eos = (config | _read_json(name, "generation_config.json")).get("eos_token_id")
    if isinstance(eos, int):
        eos = [eos]
    return ModelFiles(
        name=name,
        tokenizer_json=tokenizer_json,
        tokenizer_config=tokenizer_config,
        template=_given_template(template) if template else _load_chat_template(tokenizer, tokenizer_config),
        eos_ids=frozenset(eos or ()),
        context_length=_context_length(config),
        vocabulary_size=config.get("vocab_size"),
        expert_shape=load_expert_shape(name),
        vision=find_vision(partial(_read_json, name)),
    )


def load_expert_shape(name: str) -> tuple[int, int] | None:
    """Read a model's number of layers, and how many experts each picks for a token. A dense model gives None."""
    config = _text_config(name)
    layers = config.get("num_hidden_layers")
    picked = config.get("num_experts_per_tok")
    return (layers, picked) if layers and picked else None


def load_vocabulary_size(name: str) -> int | None:
    """Read it from config.json. This works on a checkpoint that was saved without its tokenizer."""
    return _text_config(name).get("vocab_size")


def load_dtype(name: str) -> str | None:
    """The dtype that config.json gives the weights."""
    config = _text_config(name)
    return config.get("dtype") or config.get("torch_dtype")


def _text_config(name: str) -> Config:
    """config.json, with the language model's fields at the top even where a multimodal model nests them."""
    config = _read_json(name, "config.json")
    return config | (config.get("text_config") or {})


def _context_length(config: Config) -> int | None:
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


def _load_chat_template(name: str, tokenizer_config: Config) -> str:
    """Get the source of the chat template of the model `name`.

    Files of their own come before the tokenizer's configuration, and a processor's template comes last. If the model
    has a `tool_use` template beside its default, the result is one template that picks between the two.
    """
    templates = _from_own_files(name) or _by_name(name, tokenizer_config)
    for filename in _PROCESSOR_FILES:
        templates = templates or _by_name(name, _read_json(name, filename))
    default = templates.get("default")
    tool_use = templates.get("tool_use")
    if default and tool_use:
        return _either(tool_use, default)
    if only := default or tool_use:
        return only
    if templates:
        problem = f"has no default among its chat templates ({', '.join(templates)})"
    else:
        problem = "has no chat template"
    raise SetupError(f"The model {name!r} {problem}. Give one with --chat-template.")


def _from_own_files(name: str) -> dict[str, str]:
    templates = {}
    for template_name, filename in _TEMPLATE_FILES:
        if source := _read_file(name, filename):
            try:
                templates[template_name] = source.decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise SetupError(f"Can't read {filename} of the model {name!r}: {error}.") from error
    return templates


def _by_name(name: str, config: Config) -> dict[str, str]:
    """Read a configuration's `chat_template`: one template, a list of named ones, or an object of them."""
    entry = config.get("chat_template") or {}
    if isinstance(entry, str):
        return {"default": entry}
    try:
        named = entry if isinstance(entry, dict) else {each["name"]: each["template"] for each in entry}
    except (KeyError, TypeError) as error:
        raise SetupError(f"Each chat_template of the model {name!r} needs a name and a template.") from error
    return {key: source for key, source in named.items() if isinstance(source, str)}


def _either(with_tools: str, without_tools: str) -> str:
    """Join two templates into one that writes exactly what the first does when tools are offered, or else the second.

    Jinja drops the last newline of a template and the first after a tag, and `+` keeps the spaces before a tag.
    """
    first, second = (re.sub(r"(\r\n|\r|\n)\Z", "", source) for source in (with_tools, without_tools))
    return "{% if tools is defined and tools is not none %}\n" + first + "{%+ else %}\n" + second + "{%+ endif %}"


def load_tokenizer_files(name: str) -> tuple[bytes, Config]:
    """Get the model's tokenizer.json and tokenizer_config.json, with what its other files say merged into them."""
    config = _read_json(name, "tokenizer_config.json")
    tokenizer_json = _read_file(name, "tokenizer.json")
    if "fast_tokenizer_files" in config:  # These are for particular versions of transformers, so it has to choose.
        return _converted(name, config)
    if tokenizer_json is None:
        if any(_read_file(name, filename) for filename in _OTHER_VOCABULARIES):
            return _converted(name, config)
        raise SetupError(
            f"Found no tokenizer.json for the model {name!r}. Give a folder that has one, "
            "or the name of a Hugging Face model that you have access to."
        )
    try:
        return _merged(name, tokenizer_json.removeprefix(codecs.BOM_UTF8), config)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"Can't load tokenizer.json of the model {name!r} with its configuration: {error}.") from error


def _named_tokens(config: Config) -> dict[str, str]:
    """Get `bos_token` and the like from a tokenizer's configuration."""
    entries = {key: value for key, value in config.items() if key.endswith("_token")}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(key), dict):
            entries |= config[key]
    return {key: text for key, entry in entries.items() if (text := _text(entry))}


def _text(entry: Any) -> str | None:
    """A token is given as its text, or as an object with its flags."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def _merged(name: str, tokenizer_json: bytes, config: Config) -> tuple[bytes, Config]:
    """Files that agree with each other come back unchanged, so that a model's digest stays what it was."""
    document = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    saved = msgspec.json.decode(document.get("added_tokens", b"[]"))
    declared = config.get("added_tokens_decoder")
    if declared is None:  # transformers reads the two older files only in this case.
        config = config | _from_special_tokens_file(name)
        declared = _from_added_tokens_file(name, saved, config)

    flags = {token["content"]: {flag: token[flag] for flag in _FLAGS if flag in token} for token in declared.values()}
    flagged = [token | flags.get(token["content"], {}) for token in saved]
    if flagged != saved:
        tokenizer_json = msgspec.json.encode({**document, "added_tokens": flagged})

    # A token that is only named becomes an added one. The numbers give the order: the tokenizer assigns the ids.
    known = {token["content"] for token in saved} | flags.keys()
    last = max([token["id"] for token in saved] + [int(number) for number in declared], default=0)
    for number, text in enumerate((text for text in _special_tokens(config) if text not in known), last + 1):
        declared = declared | {str(number): {"content": text, "special": True}}
    if declared:
        config = config | {"added_tokens_decoder": declared}
    return tokenizer_json, config


def _special_tokens(config: Config) -> list[str]:
    """Every token that the configuration names or lists as special, each once and in transformers' order."""
    named = _named_tokens(config)
    standard = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    texts = [named.get(key) for key in (*standard, *named)]
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    if isinstance(listed, list):
        texts += map(_text, listed)
    return [text for text in dict.fromkeys(texts) if text]


def _from_special_tokens_file(name: str) -> Config:
    """The entries of special_tokens_map.json, with each token as its text, which a configuration can hold too."""
    entries: Config = {}
    for key, entry in _read_json(name, "special_tokens_map.json").items():
        if isinstance(entry, list):
            entries[key] = [_text(token) for token in entry]
        else:
            entries[key] = _text(entry) or entry
    return entries


def _from_added_tokens_file(name: str, saved: list[Config], config: Config) -> dict[str, Config]:
    """The tokens of added_tokens.json that tokenizer.json lacks, in the form of `added_tokens_decoder`."""
    known = {token["content"] for token in saved}
    special = _special_tokens(config)
    missing = {text: number for text, number in _read_json(name, "added_tokens.json").items() if text not in known}
    return {str(number): {"content": text, "special": text in special} for text, number in missing.items()}


def _converted(name: str, config: Config) -> tuple[bytes, Config]:
    """Have transformers build the tokenizer. It takes seconds to import, so this is only for what we can't read."""
    advice = "Save its tokenizer with save_pretrained, and give that folder as --model."
    if not find_spec("transformers"):
        raise SetupError(f"The tokenizer of the model {name!r} needs converting. Install transformers. Or: {advice}")
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer_json: str = tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # It has many ways of not loading a tokenizer.
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"transformers can't convert the tokenizer of the model {name!r}: {cause} {advice}") from error
    superseded = ("added_tokens_decoder", "fast_tokenizer_files")
    kept = {key: value for key, value in config.items() if key not in superseded}
    return tokenizer_json.encode(), kept | tokenizer.special_tokens_map


def _read_json(name: str, filename: str) -> Config:
    """Read one of a model's JSON files. One that it doesn't have counts as empty."""
    try:
        return dict(json.loads(_read_file(name, filename) or "{}"))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{filename} of the model {name!r} is not a JSON object: {error}.") from error


def _downloaded(name: str, filename: str) -> Path:
    from huggingface_hub import errors, hf_hub_download  # A model in a folder starts sooner without it.

    try:
        return Path(hf_hub_download(name, filename))
    except errors.HFValidationError:
        raise FileNotFoundError(name) from None


def _read_file(name: str, filename: str) -> bytes | None:
    """Read one of a model's files, or return None if it has no such file."""
    try:
        path = Path(name, filename) if Path(name).is_dir() else _downloaded(name, filename)
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:  # The hub's errors of HTTP are among these.
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            return None
        raise SetupError(f"Can't read {filename} of the model {name!r}: {str(error).splitlines()[0]}") from error
