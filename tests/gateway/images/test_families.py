"""Each family's formula against transformers' own processor."""

import random

import PIL.Image
import pytest

from gateway.templates.images.runs import UnservedVision, find_vision
from tests.support.vision import QWENS

pytestmark = pytest.mark.slow

SMOLVLM = {"max_image_size": {"longest_edge": 512}, "size": {"longest_edge": 2048}}
SLIVERS = [(1, 1), (3, 3), (200, 1), (3, 500), (1500, 10)]


def vision(model_type, processor, whole=None):
    config = {"model_type": model_type, "vision_config": {}}
    files = {"config.json": config, "preprocessor_config.json": processor, "processor_config.json": whole or {}}
    return find_vision(files.get)


def sizes(count, longest):
    draw = random.Random(0)
    for _ in range(count):
        yield tuple(round(longest ** draw.uniform(0.4, 1)) for _ in range(2))


@pytest.mark.parametrize(
    ("model_type", "facts"),
    [
        *QWENS.items(),
        ("qwen2_5_vl", {"min_pixels": 3136, "max_pixels": 200_000}),
        ("qwen3_5", {"patch_size": 16, "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}}),
    ],
)
def test_qwens_runs_are_as_long_as_its_processor_makes_them(model_type, facts):
    from transformers import Qwen2VLImageProcessorPil

    ours, theirs = vision(model_type, facts), Qwen2VLImageProcessorPil(**facts)
    for width, height in sizes(2000, 6000):
        assert ours.run(width, height) == "<|image_pad|>" * (theirs.get_number_of_image_patches(height, width, {}) // 4)
    for size in [*sizes(5, 600), *SLIVERS]:
        grid = theirs(images=[PIL.Image.new("RGB", size)])["image_grid_thw"]
        assert ours.run(*size) == "<|image_pad|>" * (int(grid[0].prod()) // 4)


@pytest.mark.parametrize("facts", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 100}}])
def test_smolvlms_runs_are_those_of_its_processor_tags_and_all(facts):
    """Its tiles are made small here, since the real processor takes a second for an image."""
    from transformers import Idefics3ImageProcessorPil, Idefics3Processor, PreTrainedTokenizerFast

    from tests.support.models import tiny_folder

    facts = {"max_image_size": {"longest_edge": 32}, "size": {"longest_edge": 128}} | facts
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny_folder())
    theirs = Idefics3Processor(Idefics3ImageProcessorPil(**facts), tokenizer, image_seq_len=3)
    ours = vision("idefics3", facts, {"image_seq_len": 3})
    for size in [*sizes(25, 400), *SLIVERS]:
        (ids,) = theirs(text="<image>", images=[PIL.Image.new("RGB", size)])["input_ids"]
        assert ours.run(*size) == tokenizer.decode(ids)


def test_smolvlms_tiles_are_as_many_as_transformers_counts():
    from transformers import Idefics3ImageProcessorPil

    ours, theirs = vision("idefics3", SMOLVLM, {"image_seq_len": 64}), Idefics3ImageProcessorPil(**SMOLVLM)
    for width, height in sizes(2000, 6000):
        assert ours.run(width, height).count("<image>") == 64 * theirs.get_number_of_image_patches(height, width)[0]


def test_the_processors_facts_may_be_nested_in_processor_config_or_be_missing():
    assert vision("qwen3_vl", {}, {"image_processor": QWENS["qwen3_vl"]}) == vision("qwen3_vl", QWENS["qwen3_vl"])
    assert isinstance(vision("qwen3_vl", {}), UnservedVision)
