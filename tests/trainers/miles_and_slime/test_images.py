"""A dataset's images and a screenshot, through each trainer's own dataset, driver and conversion."""

import json

import torch
from transformers import AutoModelForImageTextToText

from tests.support.vision import random_qwen_folder
from tests.trainers.miles_and_slime.rollout_managers import PACKED
from tests.trainers.seeing import logprobs_of, noise
from trainer_bridge import Recorder


def test_a_forward_pass_on_the_samples_pixels_gives_the_recorded_logprobs(trainer, tmp_path, monkeypatch):
    folder = random_qwen_folder("qwen3_vl")
    noise(1, channels=4).save(tmp_path / "1.png")
    noise(2, 200, 150).save(tmp_path / "2.jpg")
    flags = f'{PACKED} --multimodal-keys {{"image":"images"}} --rollout-max-response-len 6'
    trainer.parse([], flags, agent="tests.trainers.seeing:looking_agent").hf_checkpoint = str(folder)
    rows = [
        {"prompt": "Is <image> like <image>?", "images": [f"{tmp_path}/1.png", f"{tmp_path}/2.jpg"], "label": "Or?"},
        {"prompt": "<image>Lost.", "images": [f"{tmp_path}/1.png"], "label": "-"},
    ]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # The stand-in behind the router has no weights, so the embedded engine samples.
    monkeypatch.setattr("trainer_bridge.miles._start_gateway", lambda _, flags: Recorder.embedded(folder, **flags))
    step = trainer.start().step()

    seeing = [row for row in step.rows if any(row.loss_masks)]
    assert [len(row.multimodal_train_inputs["image_grid_thw"]) for row in seeing] == [3] * 4
    assert [row.multimodal_train_inputs for row in step.rows if not any(row.loss_masks)] == [None] * 4
    model = AutoModelForImageTextToText.from_pretrained(folder).eval()
    for row in seeing:
        ids = torch.as_tensor(row.tokens).long()[None]
        with torch.no_grad():
            logits = model(
                ids, mm_token_type_ids=(ids == model.config.image_token_id).long(), **row.multimodal_train_inputs
            ).logits
        own = logprobs_of(logits, ids, 0.7)[0, -row.response_lengths :]
        assert (own - torch.as_tensor(row.rollout_log_probs))[torch.as_tensor(row.loss_masks).bool()].abs().max() < 1e-3
