"""Vision models for tests, pictures to show them, and the rules by which real engines take images."""

import base64
import io
import json
import shutil
from functools import cache

import numpy as np
import PIL.Image
from huggingface_hub import hf_hub_download

from recorder.messages import data_url, digest_of
from tests.support.models import built, chat_model, template_path, tiny_folder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QWENS = {
    "qwen2_5_vl": {"patch_size": 14, "size": {"shortest_edge": 56 * 56, "longest_edge": 12_845_056}},
    "qwen3_vl": {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 16_777_216}},
}
LIKE = {"qwen3_vl_moe": "qwen3_vl", "qwen3_5": "qwen3_vl"}
"""The kinds that take another's processor and template."""


def write_processor(folder, kind):
    name = "Qwen2_5_VL" if kind == "qwen2_5_vl" else "Qwen3VL"
    facts = QWENS[LIKE.get(kind, kind)] | {
        "merge_size": 2,
        "temporal_patch_size": 2,
        "processor_class": f"{name}Processor",
    }
    facts |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}  # Without these, vLLM wouldn't normalise at all.
    video = "Qwen2VLVideoProcessor" if kind == "qwen2_5_vl" else "Qwen3VLVideoProcessor"
    image = {"image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(facts | image))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(facts | {"video_processor_type": video}))


def copy_text(folder, kind):
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(tiny_folder() / name, folder / name)
    shutil.copyfile(template_path(LIKE.get(kind, kind)), folder / "chat_template.jinja")


@cache
def seeing_folder():
    """Qwen3-VL's template and processor on a small vocabulary, without weights."""

    def build(folder):
        copy_text(folder, "qwen3_vl")
        write_processor(folder, "qwen3_vl")
        config = {"model_type": "qwen3_vl", "vision_config": {}, "max_position_embeddings": 262_144}
        (folder / "config.json").write_text(json.dumps(config))

    return built("seeing", build)


def seeing_model():
    return chat_model(seeing_folder())


@cache
def random_qwen_folder(kind):
    """A Qwen of two layers. Its random weights are large, so that a wrong pixel or position shows in the logprobs."""

    def build(folder):
        import torch
        import transformers

        added = chat_model(tiny_folder()).vocabulary.added
        ids = {
            "image_token_id": added["<|image_pad|>"],
            "video_token_id": added["<|video_pad|>"],
            "vision_start_token_id": added["<|vision_start|>"],
            "vision_end_token_id": added["<|vision_end|>"],
        }
        text = {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
        text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.15}
        text |= {"bos_token_id": added["<|endoftext|>"], "eos_token_id": added["<|im_end|>"]}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
        vision = {"depth": 2, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
        if kind == "qwen2_5_vl":
            vision |= {"fullatt_block_indexes": [1], "tokens_per_second": 2}
        else:
            text["rope_parameters"]["mrope_interleaved"] = True
            vision |= {"num_position_embeddings": 256, "patch_size": 16}
        if kind.startswith("qwen3_vl"):
            vision["deepstack_visual_indexes"] = [0]
        if kind == "qwen3_vl_moe":
            text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        if kind == "qwen3_5":
            text["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]}
            text["layer_types"] = ["linear_attention", "full_attention"]
            text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
            text |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
        config = transformers.AutoConfig.for_model(
            kind, text_config=text, vision_config=vision, tie_word_embeddings=False, **ids
        )
        torch.manual_seed(0)
        network = transformers.AutoModelForImageTextToText.from_config(config)
        with torch.no_grad():
            for name, weights in network.named_parameters():
                if "visual" in name and weights.ndim > 1:
                    weights.normal_(0, 1.5 / weights[0].numel() ** 0.5)
            network.lm_head.weight[4000:] = 0  # So that control tokens are unlikely, as in a trained model.
        network.save_pretrained(folder)
        copy_text(folder, kind)
        write_processor(folder, kind)

    return built(f"random-{kind}", build)


@cache
def smolvlm_folder():
    """The real SmolVLM-256M-Instruct."""

    def build(folder):
        names = ("config", "generation_config", "preprocessor_config", "processor_config", "chat_template")
        for name in (*names, "special_tokens_map", "tokenizer", "tokenizer_config"):
            shutil.copyfile(hf_hub_download(SMOLVLM, f"{name}.json"), folder / f"{name}.json")
        shutil.copyfile(hf_hub_download(SMOLVLM, "model.safetensors"), folder / "model.safetensors")

    return built("smolvlm", build)


@cache
def coarse_smolvlm_folder():
    """The same weights, with images cut into two tiles along their length in place of four, which is far quicker."""

    def build(folder):
        for file in smolvlm_folder().iterdir():
            (folder / file.name).hardlink_to(file)
        limits = folder / "preprocessor_config.json"
        facts = json.loads(limits.read_text()) | {"size": {"longest_edge": 1024}}
        limits.unlink()
        limits.write_text(json.dumps(facts))

    return built("smolvlm-coarse", build)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def picture(seed, width=96, height=64):
    """A PNG of random pixels. At the default size it is six of Qwen3-VL's tokens."""
    return encoded(PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)))


def image_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data) if isinstance(data, bytes) else data}}


def showing(*parts):
    """A user's message in Chat Completions. Bytes are an image's file, and a string is text."""
    content = [image_part(part) if isinstance(part, bytes) else {"type": "text", "text": part} for part in parts]
    return {"role": "user", "content": content}


class Refusal(Exception):
    """An HTTP status, and the engine's message."""


class Eyes:
    """What the scripted engine does with images. It refuses and misplaces what the real ones do."""

    def __init__(self, model):
        self.vocabulary, self.vision = model.vocabulary, model.files.vision
        self.pad = model.vocabulary.added[self.vision.placeholder]
        self.cache = {}
        """vLLM's files by their uuid."""
        self.tokenizes_again = False
        """SGLang's way without --mm-preprocess-cache-size-mb."""
        self.dropped = set()
        """The fields of a call that a router loses."""
        self.is_blind = False
        """It expands the placeholders, and shows the model no pixels."""
        self.most_images = 999

    def read(self, kind, body, call):
        """Expand the call's prompt, and give the fields that the answer has for it."""
        body = {name: value for name, value in body.items() if name not in self.dropped}
        files = self._files(kind, body)
        if not files:
            return {}
        if len(files) > self.most_images:
            raise Refusal(400, f"At most {self.most_images} image(s) may be provided in one prompt.")
        pads = call.prompt.count(self.pad)
        if kind == "sglang" and self.tokenizes_again and "<image>" in self.vocabulary.decode(call.prompt):
            raise Refusal(400, f"Prompt has {pads + 1} image placeholders but {len(files)} image inputs were provided")
        if pads > len(files) if kind == "sglang" else pads < len(files):
            raise Refusal(500, "Internal Server Error")

        waiting, expanded = list(files), []
        for token_id in call.prompt:  # An image lands on the first free placeholder, wherever that came from.
            if token_id == self.pad and waiting:
                expanded += self.vocabulary.encode(
                    self.vision.run(*PIL.Image.open(io.BytesIO(waiting.pop(0))).size)
                ).tolist()
            else:
                expanded.append(token_id)
        call.prompt = expanded
        call.images = [] if self.is_blind else list(map(digest_of, files))
        wants_echo = body.get("return_prompt_token_ids" if kind == "sglang" else "return_token_ids")
        return {"prompt_token_ids": expanded} if wants_echo else {}

    def _files(self, kind, body):
        if kind == "sglang":
            return [_decoded(url) for url in body.get("image_data", ())]
        if kind == "vllm-completions":
            return []
        files = []
        for index, part in enumerate(body.get("content_parts", ())):
            if part["type"] != "image_url":
                continue
            if part.get("uuid") not in self.cache and "url" not in part:
                raise Refusal(400, f"Cache miss for image at index {index} but data is not provided.")
            files.append(self.cache.get(part.get("uuid")) or _decoded(part["url"]))
            if "uuid" in part:
                self.cache[part["uuid"]] = files[-1]
        return files


def _decoded(url):
    header, _, data = url.partition(",")
    assert header in ("data:image/png;base64", "data:image/jpeg;base64"), "a real engine would fetch or open this"
    return base64.b64decode(data, validate=True)


if __name__ == "__main__":  # Before the tests that run without a network.
    smolvlm_folder()
