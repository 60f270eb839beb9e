"""Pictures for the trainers' datasets, an agent that looks at them, and the logprobs of a forward pass."""

import numpy as np
import PIL.Image
import torch

from recorder.messages import data_url
from tests.support.agents import ask
from tests.support.vision import encoded


def noise(seed, width=96, height=64, channels=3):
    """With four channels, it is partly transparent."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8))


SCREENSHOT = encoded(noise(100, 70, 130, channels=4))


async def looking_agent(session, task):
    """Sends the task, and then a screenshot. Its label is the words that go with that, or `-` for a lost sandbox."""
    if task["label"] == "-":
        raise ConnectionError("no sandbox")
    reply = await ask(session, *task["prompt"])
    parts = [{"type": "text", "text": task["label"]}, {"type": "image_url", "image_url": {"url": data_url(SCREENSHOT)}}]
    await ask(session, *task["prompt"], reply, {"role": "user", "content": parts})
    return float(int(session.id, 16) % 2)


def logprobs_of(logits, input_ids, temperature):
    """The logprob of each token, in its own position."""
    following = (logits[:, :-1] / temperature).log_softmax(-1).gather(-1, input_ids[:, 1:, None])[..., 0]
    return torch.nn.functional.pad(following, (1, 0))
