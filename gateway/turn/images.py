"""The images of a turn: their runs in its prompt, and what its job is told of them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gateway.errors import InvalidRequest, ModelChanged
from gateway.images.runs import ImageRuns, PromptImages
from gateway.policy.policy import Policy
from gateway.sessions.open_session import OpenSession
from gateway.templates.inputs import WITH_A_TOOL
from gateway.templates.model import ChatModel
from recorder.images import Image
from recorder.messages import Call, Message, Role
from recorder.tree import path_images
from recorder.turn import Context, Turn


def roles_with_images(model: ChatModel) -> list[Role]:
    """The roles in whose messages the model's template prints an image. Many print none in a tool's result."""
    if not isinstance(model.images, ImageRuns):
        return []
    image = (Image("", 0, 0),)
    calling = Message("assistant", calls=(Call("call00001", WITH_A_TOOL.tools[0].name, "{}"),))
    trials: dict[Role, list[Message]] = {
        "user": [Message("user", images=image)],
        "tool": [Message("user", "Look."), calling, Message("tool", call_id="call00001", images=image)],
    }
    roles = []
    for role, messages in trials.items():
        with suppress(InvalidRequest):
            if model.renderer.opening(messages, WITH_A_TOOL, Counter()).count(model.images.vision.placeholder) == 1:
                roles.append(role)
    return roles


def with_image_runs(model: ChatModel, context: Context, start: int) -> Context:
    """A context that has just been rendered, with the run of ids of each image. It begins at position `start`."""
    if any(message.images for message in context.shown):
        return _runs(model).expand(context, start)
    return context


def would_misplace_an_image(model: ChatModel, path: Sequence[Turn], new: Sequence[Message]) -> bool:
    """Whether `new` brings a stream's first image, behind a reply in which the policy sampled a placeholder.

    Placeholders are banned only once a stream has an image, so that a stream of text is sampled as on any model.
    """
    if not (path and any(message.images for message in new)) or path_images(path):
        return False
    reserved = list(_runs(model).reserved_ids)
    return any(np.isin(turn.token_ids, reserved).any() for turn in path)


def prompt_images(policy: Policy, session: OpenSession, path: Sequence[Turn], context: Context) -> PromptImages | None:
    """The images of the prompt that is `path` and then `context`, or None if it has none."""
    if not (policy.model.images or session.album.has_stored_any):  # This spares a text model the walk along the path.
        return None
    placed = path_images(path) + context.images
    if not placed:
        return None
    return _runs(policy.model).in_prompt(placed, session.album.read, lambda: policy.pool.version)


def _runs(model: ChatModel) -> ImageRuns:
    if not isinstance(model.images, ImageRuns):
        raise ModelChanged("The session has images, and the gateway's --model no longer takes any. Create a new one.")
    return model.images
