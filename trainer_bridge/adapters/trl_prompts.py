"""TRL's prompts: the dataset's row that each came from, and which sessions TRL can train when they have images.

`rollout_func` can't return images. TRL takes the pixels from the dataset's column, and their positions from its own
rendering of the prompt. So a row has to begin with exactly that rendering, and hold no other image.
"""

import hashlib
import json
from typing import Any

import numpy as np
from PIL.Image import Image, fromarray
from transformers.image_transforms import convert_to_rgb

from recorder.errors import TokentapeError
from trainer_bridge.adapters.images import decoded, text_of
from trainer_bridge.adapters.rows import Row, task_of


class Tasks:
    """Makes the task of each prompt. TRL passes on the prompt alone, so the other columns of its row are looked up."""

    def __init__(self, trainer: Any) -> None:
        self._columns_by_prompt: dict[str, dict[str, Any]] = {}
        for dataset in _finite_datasets(trainer):
            for row in dataset:
                self._add(dict(row))

    def task(self, prompt: Any) -> dict[str, Any]:
        """The agent's task for one of the prompts that TRL passed to `rollout_func`."""
        columns = dict(self._columns_by_prompt.get(_key(prompt, images_of(prompt)), {}))
        label = columns.pop("label", None)
        return task_of(_without_transparency(prompt), label, columns)

    def _add(self, columns: dict[str, Any]) -> None:
        prompt = columns.pop("prompt")
        images = _take_images(columns)
        if images_of(prompt) and not images:
            raise TokentapeError("TRL trains without an image that is inside a prompt. Move it to a column `images`.")
        key = _key(prompt, images)
        if self._columns_by_prompt.setdefault(key, columns) != columns:
            raise TokentapeError(f"Two different rows have the prompt {key[:200]}. Make the prompts differ.")


def images_of(prompt: Any) -> list[Image]:
    """The images that TRL has put into a prompt, in their order."""
    images = []
    for message in prompt:
        for part in _parts(message):
            if part.get("image") is not None:
                images.append(part["image"])
    return images


def rendered_by_trl(prompt: Any, trainer: Any) -> list[int]:
    """The ids of a prompt as TRL renders it for a batch with images."""
    (ids,) = trainer.processing_class.apply_chat_template(
        [prompt], add_generation_prompt=True, tokenize=True, **trainer.chat_template_kwargs
    )
    return list(ids)


def check_images(row: Row, prompt: Any, trl_ids: list[int] | None) -> None:
    """Raise unless TRL would give `row` the pixels that it was sampled with, at their positions.

    `trl_ids` is TRL's rendering of the prompt, or None in a batch without images.
    """
    if list(map(_pixel_digest, decoded(row.images))) != list(map(_pixel_digest, images_of(prompt))):
        raise TokentapeError(
            "TRL trains on the images of the dataset's row and no others, and a session's images aren't those. "
            "Send the prompt's images unchanged, and add none. For images from tools, use verl, Miles or slime."
        )
    if trl_ids is not None and row.prompt_ids != trl_ids:
        raise TokentapeError(
            "TRL places images by its own rendering of the prompt, and a session began with other tokens. Send "
            "task['prompt'] as the first request, with no further message and no tools."
        )


def _without_transparency(prompt: Any) -> Any:
    """A prompt whose images the gateway keeps as they are, and TRL's processor would turn into the same pixels."""
    if not images_of(prompt):
        return prompt
    messages = []
    for message in prompt:
        parts = [dict(part) for part in _parts(message)]
        for part in parts:
            if part.get("image") is not None:
                part["image"] = _as_trained(part["image"])
        messages.append({**message, "content": parts or message.get("content")})
    return messages


def _as_trained(image: Image) -> Image:
    """Some releases of transformers drop an alpha channel and others flatten it onto white, so theirs is asked."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    return fromarray(np.asarray(convert_to_rgb(image)))


def _parts(message: Any) -> list[dict[str, Any]]:
    """The parts of a message. A prompt that is a text has characters in the place of messages, and they have none."""
    if isinstance(message, dict) and isinstance(message.get("content"), list):
        return list(message["content"])
    return []


def _take_images(columns: dict[str, Any]) -> list[Image]:
    """Remove a row's images from its columns, and return them."""
    images = columns.pop("images", None)
    image = columns.pop("image", None)
    if images:
        return list(images)
    return [] if image is None else [image]


def _key(prompt: Any, images: list[Image]) -> str:
    """What is the same in a dataset's row and in the prompt that TRL makes of it, which may have its text in parts."""
    if isinstance(prompt, str):
        return json.dumps(prompt)
    messages = [{**message, "content": text_of(message)} for message in prompt]
    return json.dumps([*messages, *map(_pixel_digest, images)], sort_keys=True)


def _pixel_digest(image: Image) -> str:
    if not isinstance(image, Image):
        raise TokentapeError(f"An image in the dataset is a {type(image).__name__}. Cast its column to datasets.Image.")
    return f"{image.width}x{image.height} {hashlib.sha256(_as_trained(image).tobytes()).hexdigest()}"


def _finite_datasets(trainer: Any) -> list[Any]:
    """An iterable dataset is passed over, since it may never end."""
    datasets = [trainer.train_dataset]
    if isinstance(trainer.eval_dataset, dict):
        datasets += trainer.eval_dataset.values()
    else:
        datasets.append(trainer.eval_dataset)
    return [dataset for dataset in datasets if hasattr(dataset, "__len__")]
