"""A row's images in the form from which verl's worker builds pixels and positions."""

from typing import Any

from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from recorder.errors import TokentapeError
from trainer_bridge.adapters.images import decoded
from trainer_bridge.adapters.rows import Row


def check_images_can_be_trained(config: Any, processor: Any) -> None:
    """Raise if verl's worker would build no pixels, or other pixels than the engine's."""
    if processor is None:
        raise TokentapeError(
            "A session has images, but verl has no processor for this model and would train without their pixels. "
            "It loads those of the Qwen models, if torchvision is installed. Its log says why it failed to."
        )
    if config.data.get("mm_processor_kwargs"):
        raise TokentapeError(
            "A session has images, and data.mm_processor_kwargs would size them otherwise than the gateway counts. "
            "Leave it out, and set the limits in the model's preprocessor_config.json."
        )


def image_fields(row: Row, processor: Any) -> dict[str, Any]:
    """The fields of an `AgentLoopOutput` that concern images. All rows of a model get the same ones, as V1 needs."""
    if processor is None:
        return {}
    fields: dict[str, Any] = {"multi_modal_data": {}, "mm_processor_kwargs": {}}
    if row.images:
        fields["multi_modal_data"] = {"images": decoded(row.images)}
    if _spells_a_placeholder(row, processor):
        # The worker passes the decoded row to the processor, which would look for an image behind those words and
        # raise. It keeps only the pixels, which don't depend on the text.
        fields["mm_processor_kwargs"] = {"text": [""]}
    return fields


def _spells_a_placeholder(row: Row, processor: Any) -> bool:
    tokenizer = processor.tokenizer
    placeholder_ids = get_vision_placeholder_token_ids(processor)
    other_ids = [token_id for token_id in row.prompt_ids + row.response_ids if token_id not in placeholder_ids]
    text = tokenizer.decode(other_ids, skip_special_tokens=True)
    return any(placeholder in text for placeholder in tokenizer.convert_ids_to_tokens(placeholder_ids))
