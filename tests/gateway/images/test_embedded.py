import pytest

from tests.support.looking import assert_audit_sees_the_pixels, look_at_pictures, two_turns
from tests.support.real import real_rig
from tests.support.vision import picture, random_qwen_folder

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
async def test_the_embedded_engine_samples_with_the_pixels_and_the_models_own_positions(tmp_path, kind):
    folder = random_qwen_folder(kind)
    async with real_rig(tmp_path / "tape", folder) as rig:
        await look_at_pictures(rig, 150, 90)
        await two_turns(await rig.session(), picture(5, 150, 90), picture(6))  # The cache has these ids by now.
    assert_audit_sees_the_pixels(tmp_path / "tape", folder, 150, 90)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_a_prompt_that_is_read_in_pieces_gives_the_logits_of_one_plain_forward_pass(kind):
    """The engine and the audit share that code, so their agreement wouldn't show a fault in it."""
    import io

    import PIL.Image
    import torch
    from transformers import AutoImageProcessor, DynamicCache

    from gateway.backends.embedded.weights import ImageProcessor, ModelPrompt, forward, load_network
    from recorder.messages import Image
    from tests.support.models import chat_model

    folder = str(random_qwen_folder(kind))
    model, network = chat_model(folder), load_network(folder)
    files = [picture(1, 150, 90), picture(2, 70, 200)]
    opened = [PIL.Image.open(io.BytesIO(file)) for file in files]
    text = "One <|vision_start|><|image_pad|><|vision_end|> and another <|vision_start|><|image_pad|><|vision_end|> end"
    ids, placed = model.images.place(model.vocabulary.encode(text), [Image("0", *image.size) for image in opened])

    cache = DynamicCache(config=network.config)
    prompt = ModelPrompt(network, ImageProcessor(folder), ids, placed, files)
    ours = torch.cat([forward(network, cache, **inputs) for _, _, inputs in prompt.pieces(0, len(ids), 3)], dim=1)
    input_ids = torch.tensor(ids[None], dtype=torch.long)
    pixels = AutoImageProcessor.from_pretrained(folder)(images=opened, return_tensors="pt")
    theirs = network(input_ids=input_ids, mm_token_type_ids=(input_ids == model.images.placeholder).int(), **pixels)
    assert (ours - theirs.logits).abs().max() < 1e-3


async def test_the_embedded_engine_never_samples_a_placeholder_beside_an_image(tmp_path):
    from tests.support.models import chat_model
    from tests.support.vision import showing

    folder = random_qwen_folder("qwen3_vl")
    pad = chat_model(str(folder)).images.placeholder
    async with real_rig(tmp_path / "tape", folder) as rig:
        agent = await rig.session(allow=["logit_bias"], sampling={"logit_bias": {pad: 30}, "max_tokens": 4})
        await agent.chat([showing(picture(1))])
        trajectory = await agent.trajectory()
    assert (trajectory["streams"][0]["token_ids"].count(pad), trajectory["counters"]) == (6, {"max_tokens": 1})


async def test_routed_experts_cover_the_tokens_of_images(tmp_path):
    import io

    import PIL.Image
    import torch
    from transformers import AutoImageProcessor

    from gateway.backends.embedded.weights import load_network

    folder = str(random_qwen_folder("qwen3_vl_moe"))
    files = [picture(1), picture(2, 70, 200)]
    async with real_rig(tmp_path / "tape", folder) as rig:
        agent = await rig.session(routed_experts=True)
        await two_turns(agent, *files)
        (stream,) = (await agent.trajectory())["streams"]

    network, chosen = load_network(folder), []
    for layer in network.model.language_model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[-1]))
    input_ids = torch.tensor([stream["token_ids"][:-1]])
    opened = [PIL.Image.open(io.BytesIO(file)) for file in files]
    pixels = AutoImageProcessor.from_pretrained(folder)(images=opened, return_tensors="pt")
    network(input_ids=input_ids, mm_token_type_ids=(input_ids == network.config.image_token_id).int(), **pixels)
    assert stream["routed_experts"] == torch.stack(chosen, dim=1).tolist()
