"""Batches with images, sampled by the embedded engine and scored again by the model itself."""

import pytest

from recorder import TokentapeError
from recorder.messages import data_url
from tests.support.agents import ask
from tests.support.vision import encoded, random_qwen_folder
from trainer_bridge import Recorder, collect_groups


@pytest.mark.slow
async def test_a_forward_pass_on_a_batch_gives_the_recorded_logprobs(tmp_path):
    import torch
    from transformers import AutoImageProcessor, AutoModelForImageTextToText

    from tests.trainers.seeing import logprobs_of, looking_agent, noise
    from trainer_bridge.torch_batches import batches

    async def agent(session, task):
        if "label" in task:
            return await looking_agent(session, task)
        await ask(session, *task["prompt"])
        return 0.0

    folder = random_qwen_folder("qwen3_vl")
    picture = {"type": "image_url", "image_url": {"url": data_url(encoded(noise(1)))}}
    tasks = [
        {"prompt": [{"role": "user", "content": "Only words."}]},
        {"prompt": [{"role": "user", "content": [picture]}], "label": "And this?"},
    ]
    async with Recorder.embedded(folder, store=tmp_path / "tape") as recorder:
        sampling = {"max_tokens": 6, "temperature": 0}
        groups = await collect_groups(recorder, agent, tasks, group_size=2, sampling=sampling, progress=False)

    with pytest.raises(TokentapeError, match="Pass image_processor to batches"):
        next(batches(groups))
    model = AutoModelForImageTextToText.from_pretrained(folder).eval()
    made = list(batches(groups, rows=3, image_processor=AutoImageProcessor.from_pretrained(folder)))
    assert [(len(batch.input_ids), len(batch.image_inputs["image_grid_thw"])) for batch in made] == [(3, 2), (1, 2)]
    for batch in made:
        with torch.no_grad():
            logits = model(batch.input_ids, batch.attention_mask, **batch.image_inputs).logits
        assert (logprobs_of(logits, batch.input_ids, 1) - batch.logprobs)[batch.loss_mask].abs().max() < 1e-3
