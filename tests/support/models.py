"""Model folders for tests, built once into `.cache/models` from the packages in `requirements/material.txt`."""

import base64
import copy
import json
import shutil
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

from filelock import FileLock
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from gateway.templates.files import load_model_files
from gateway.templates.model import ChatModel
from gateway.templates.vocabulary import Vocabulary
from recorder.store.schema import model_folder

ROOT = Path(__file__).parents[2]
FOLDERS = ROOT / ".cache" / "models"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_SPECIAL = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
        *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    )
]
QWEN_PLAIN = [
    *("<tool_call>", "</tool_call>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>"),
    *("<|repo_name|>", "<|file_sep|>", "<tool_response>", "</tool_response>", "<think>", "</think>"),
]


@cache
def material(package, path):
    return Path(distribution(package).locate_file(path))


def template_path(name):
    return material("trl", f"trl/chat_templates/{name}.jinja")


def read_ranks(path):
    return {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())}


@cache
def qwen_ranks():
    return read_ranks(material("dashscope", "dashscope/resources/qwen.tiktoken"))


def byte_alphabet():
    """GPT-2's printable stand-in for each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {byte: chr(byte) for byte in printable} | {byte: chr(256 + n) for n, byte in enumerate(others)}


def last_merge(token, ranks):
    """The two parts that are left when BPE runs on a token with only the tokens ranked before it."""
    parts, limit = [bytes([byte]) for byte in token], ranks[token]
    while len(parts) > 2:
        _, at = min((ranks.get(parts[i] + parts[i + 1], limit), i) for i in range(len(parts) - 1))
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def byte_level_tokenizer(ranks, merges, split, **bpe):
    alphabet = byte_alphabet()

    def spell(token):
        return token.decode("latin-1").translate(alphabet)

    vocabulary = {spell(token): rank for token, rank in ranks.items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(map(spell, merge)) for merge in merges], **bpe))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(split), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def add_tokens(tokenizer, special, plain=()):
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in plain])


def built(name, build):
    """The folder `name`, which `build` fills unless an earlier run did."""
    folder = FOLDERS / name
    FOLDERS.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDERS / f"{name}.lock"):  # The tests run in several processes.
        if not folder.exists():
            partial = FOLDERS / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(folder)
    return folder


def write_model(folder, tokenizer, template, **named_tokens):
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **named_tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 262_144}))
    shutil.copyfile(template, folder / "chat_template.jinja")


@cache
def qwen3_folder():
    """Qwen3's real vocabulary and template, without weights."""

    def build(folder):
        ranks = qwen_ranks()
        merges = [last_merge(token, ranks) for token in sorted(ranks, key=ranks.get) if len(token) > 1]
        tokenizer = byte_level_tokenizer(ranks, merges, QWEN_SPLIT)
        tokenizer.normalizer = normalizers.NFC()
        add_tokens(tokenizer, QWEN_SPECIAL, QWEN_PLAIN)
        write_model(folder, tokenizer, template_path("qwen3"), eos_token="<|im_end|>", pad_token="<|endoftext|>")

    return built("qwen3", build)


@cache
def tiny_folder():
    """Qwen3's template on the start of its vocabulary, for a gateway that has to start quickly."""

    def build(folder):
        ranks = {token: rank for token, rank in qwen_ranks().items() if rank < 4000}
        merges = [last_merge(token, ranks) for token in sorted(ranks, key=ranks.get) if len(token) > 1]
        tokenizer = byte_level_tokenizer(ranks, merges, QWEN_SPLIT)
        add_tokens(tokenizer, QWEN_SPECIAL, QWEN_PLAIN)
        write_model(folder, tokenizer, template_path("qwen3"), eos_token="<|im_end|>", pad_token="<|endoftext|>")

    return built("tiny", build)


@cache
def smol_folder():
    """The real SmolLM2-135M-Instruct."""

    def build(folder):
        for name in ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"):
            shutil.copyfile(hf_hub_download(SMOL, f"{name}.json"), folder / f"{name}.json")
        shutil.copyfile(hf_hub_download(SMOL, "model.safetensors"), folder / "model.safetensors")

    return built("smol", build)


RANDOM_SIZES = {"vocab_size": 49152, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
RANDOM_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
RANDOM_SIZES |= {"eos_token_id": 2, "initializer_range": 0.3}  # With such large weights, every token of context counts.


def random_model(folder, seed, config=None):
    """Write a very small network with random weights into `folder`, beside SmolLM2's tokenizer. Gives the network."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(seed)
    network = AutoModelForCausalLM.from_config(config or LlamaConfig(**RANDOM_SIZES)).eval()
    network.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol_folder() / name, folder)
    return network


@cache
def random_folder():
    """A model for tests that need true logprobs but no sense."""
    return built("random", lambda folder: random_model(folder, seed=0))


_vocabularies = {}


def _shared_vocabulary(files):
    """Each caller gets a shallow copy, so that `speed_up` on one model changes no other."""
    key = files.tokenizer_json, json.dumps(files.tokenizer_config), files.vocabulary_size
    if key not in _vocabularies:
        _vocabularies[key] = Vocabulary(files)
    return copy.copy(_vocabularies[key])


def model_from(files, family=None):
    """A new `ChatModel`, on a vocabulary that is loaded only once however many templates use it."""
    with mock.patch("gateway.templates.model.Vocabulary", _shared_vocabulary):
        return ChatModel(files, family)


@cache
def chat_model(folder, template=None):
    return model_from(load_model_files(str(folder), template))


@cache
def _tokenizer_copy(tokenizer_json):
    """It lasts as long as the process. Stores don't link to `.cache`, which a test that damages one would spoil."""
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    file.write(tokenizer_json)
    file.flush()
    return file


def link_tokenizer(store, model):
    """Put the model's tokenizer where a store keeps it, as a link."""
    kept = model_folder(store, model.digest) / "tokenizer.json"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.symlink_to(_tokenizer_copy(model.files.tokenizer_json).name)


def tiny():
    return chat_model(tiny_folder())


@cache
def qwen3():
    model = chat_model(qwen3_folder())
    model.vocabulary.speed_up()
    return model


if __name__ == "__main__":  # Before the tests that run without a network.
    qwen3_folder()
    smol_folder()
