"""Gathers a tokenizer, from whichever files it was saved in, into a tokenizer.json and a tokenizer_config.json."""

import codecs
from importlib.util import find_spec
from typing import Any

import msgspec

from gateway.errors import SetupError
from gateway.templates.hub import read_file, read_json

_OTHER_VOCABULARIES = ("vocab.json", "tokenizer.model", "tekken.json", "tiktoken.model", "spiece.model")
_FLAGS = ("lstrip", "rstrip", "single_word", "special")

Config = dict[str, Any]


def load_tokenizer_files(name: str) -> tuple[bytes, Config]:
    """Get the model's tokenizer.json and tokenizer_config.json, with what its other files say merged into them."""
    config = read_json(name, "tokenizer_config.json")
    tokenizer_json = read_file(name, "tokenizer.json")
    if "fast_tokenizer_files" in config:  # These are for particular versions of transformers, so it has to choose.
        return _converted(name, config)
    if tokenizer_json is None:
        if any(read_file(name, filename) for filename in _OTHER_VOCABULARIES):
            return _converted(name, config)
        raise SetupError(
            f"Found no tokenizer.json for the model {name!r}. Give a folder that has one, "
            "or the name of a Hugging Face model that you have access to."
        )
    try:
        return _merged(name, tokenizer_json.removeprefix(codecs.BOM_UTF8), config)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"Can't load tokenizer.json of the model {name!r} with its configuration: {error}.") from error


def named_tokens(config: Config) -> dict[str, str]:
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

    by_text = {token["content"]: token for token in declared.values()}
    flagged = [token | _flags(by_text.get(token["content"], {})) for token in saved]
    if flagged != saved:
        tokenizer_json = msgspec.json.encode({**document, "added_tokens": flagged})

    # A token that is only named becomes an added one. The numbers give the order: the tokenizer assigns the ids.
    known = {token["content"] for token in saved} | by_text.keys()
    last = max([token["id"] for token in saved] + [int(number) for number in declared], default=0)
    for number, text in enumerate((text for text in _special_tokens(config) if text not in known), last + 1):
        declared = declared | {str(number): {"content": text, "special": True}}
    if declared:
        config = config | {"added_tokens_decoder": declared}
    return tokenizer_json, config


def _flags(token: Config) -> Config:
    return {flag: token[flag] for flag in _FLAGS if flag in token}


def _special_tokens(config: Config) -> list[str]:
    """Every token that the configuration names or lists as special, each once and in transformers' order."""
    named = named_tokens(config)
    standard = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    texts = [named.get(key) for key in (*standard, *named)]
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    if isinstance(listed, list):
        texts += map(_text, listed)
    return [text for text in dict.fromkeys(texts) if text]


def _from_special_tokens_file(name: str) -> Config:
    """The entries of special_tokens_map.json, with each token as its text, which a configuration can hold too."""
    entries: Config = {}
    for key, entry in read_json(name, "special_tokens_map.json").items():
        if isinstance(entry, list):
            entries[key] = [_text(token) for token in entry]
        else:
            entries[key] = _text(entry) or entry
    return entries


def _from_added_tokens_file(name: str, saved: list[Config], config: Config) -> dict[str, Config]:
    """The tokens of added_tokens.json that tokenizer.json lacks, in the form of `added_tokens_decoder`."""
    in_tokenizer = {token["content"] for token in saved}
    special = _special_tokens(config)
    tokens = {}
    for text, token_id in read_json(name, "added_tokens.json").items():
        if text not in in_tokenizer:
            tokens[str(token_id)] = {"content": text, "special": text in special}
    return tokens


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
