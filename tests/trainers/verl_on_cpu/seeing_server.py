"""A rollout server for a vision model. Like verl's for SGLang, it expands every placeholder that it is sent."""

import torch
from transformers import AutoImageProcessor, AutoModelForImageTextToText
from verl.workers.rollout.replica import TokenOutput

from tests.trainers.verl_on_cpu.sleeping import Sleeping


class SeeingServer(Sleeping):
    def __init__(self, path):
        torch.manual_seed(0)
        self.model = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32).eval()
        self.image_processor = AutoImageProcessor.from_pretrained(path)
        self.pad = self.model.config.image_token_id
        self.step = 0

    async def generate(self, request_id, prompt_ids, sampling_params, image_data=None, **_):
        with self.running_call():
            return self._generate(prompt_ids, sampling_params, image_data)

    def _generate(self, prompt_ids, sampling_params, image_data):
        self.last_params = sampling_params
        pixels = {}
        if image_data:
            pixels = self.image_processor(images=image_data, return_tensors="pt")
            prompt_ids = self._expanded(prompt_ids, pixels["image_grid_thw"])
        ids = []
        logprobs = []
        while len(ids) < sampling_params["max_tokens"] and not set(ids) & set(sampling_params["stop_token_ids"]):
            context = torch.tensor([prompt_ids + ids])
            with torch.no_grad():
                logits = self.model(context, mm_token_type_ids=(context == self.pad).long(), **pixels).logits[0, -1]
            scores = (logits / (sampling_params["temperature"] or 1)).log_softmax(-1)
            chances = scores.exp()
            chances[[self.pad, self.model.config.video_token_id]] = 0
            ids.append(int(torch.multinomial(chances, 1) if sampling_params["temperature"] else chances.argmax()))
            logprobs.append(float(scores[ids[-1]]))
        steps = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), self.step)
        return TokenOutput(token_ids=ids, log_probs=logprobs, stop_reason="completed", extra_fields=steps)

    async def load(self, weights, step):
        self.model.load_state_dict(weights)
        self.step = step
        await self.wake_up()

    def _expanded(self, prompt_ids, grids):
        if prompt_ids.count(self.pad) != len(grids):
            raise ValueError(f"{prompt_ids.count(self.pad)} placeholders for {len(grids)} images")
        runs = iter((grids.prod(-1) // self.image_processor.merge_size**2).tolist())
        expanded = []
        for token_id in prompt_ids:
            expanded += [token_id] * (next(runs) if token_id == self.pad else 1)
        return expanded
