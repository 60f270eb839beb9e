"""The images of a turn: which of them the model is shown, their runs in its prompt, and what its job is told.

What an engine takes is learnt from its refusals, by each session anew. A turn records the images that the harness sent
beside the notes that the model read for some, so replays match whatever engine serves them.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gateway.backends.base import ImagesRefused
from gateway.backends.http import NoSuchRoute
from gateway.errors import EngineError, EngineRefused, InvalidRequest, ModelChanged
from gateway.scheduler.policy import Policy
from gateway.sessions.open_session import OpenSession
from gateway.templates.images.reading import SessionImages
from gateway.templates.images.runs import ImageRuns, PromptImages
from gateway.templates.images.sent import NO_VISION, start_of_news, task_length, with_parts
from gateway.templates.inputs import WITH_A_TOOL
from gateway.templates.model import ChatModel
from recorder.messages import Call, Image, Message, Role
from recorder.terms import Event
from recorder.tree import path_images
from recorder.turn import Context, Turn

_NOT_TAKEN = "[An image is left out here, because the server that runs you doesn't take it.]"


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


def within_the_engines_means(
    images: SessionImages, path: Sequence[Turn], messages: Sequence[Message], events: Counter[str]
) -> tuple[Message, ...]:
    """The messages that follow `path`, with a note for each image that the engine wouldn't take."""
    if not any(message.images for message in messages):
        return tuple(messages)
    room = images.most_shown - len(path_images(path))
    news = start_of_news(messages)
    shown = []
    for index, message in enumerate(messages):
        parts: list[Image | str] = []
        for image in message.images:
            if room > 0 and image.digest not in images.refused:
                room -= 1
                parts.append(image)
            else:
                events[Event.IMAGE_PASSED_OVER] += index >= news
                parts.append(_NOT_TAKEN if images.most_shown else NO_VISION)
        shown.append(message if tuple(parts) == message.images else with_parts(message, parts))
    return tuple(shown)


def shows_too_much(session: OpenSession, turn: Turn) -> bool:
    """Whether a recorded turn's context has an image that the engine has since refused."""
    images = session.images
    if not turn.context.images:
        return False
    is_refused = any(image.digest in images.refused for image in turn.context.images)
    return is_refused or len(path_images(session.tree.path(turn))) > images.most_shown


def leave_images_out(session: OpenSession, path: Sequence[Turn], context: Context, failure: EngineError) -> None:
    """Have a prompt that an engine refused tried again, in the end with fewer images. Raises if that can't help.

    The images of earlier turns have been read, and those of the task are never left out.
    """
    images = session.images
    task = 0 if path else task_length(session.tree, context.shown)
    in_the_task = sum(len(message.images) for message in context.shown[:task])
    in_the_path = len(path_images(path))
    news = context.shown[max(task, start_of_news(context.shown)) :]
    suspects = {image.digest for message in news for image in message.images}

    if isinstance(failure, ImagesRefused):
        if 0 < failure.most < in_the_task:
            raise InvalidRequest(str(failure))
        if not in_the_path + in_the_task <= failure.most < in_the_path + len(context.images):
            raise failure
        images.most_shown = failure.most
    elif suspects and isinstance(failure, EngineRefused) and not isinstance(failure, NoSuchRoute):
        if not suspects <= images.suspected:
            images.suspected |= suspects
            return
        images.refused |= suspects  # If they aren't the cause, the next try is refused too.
    else:
        raise failure
    session.log.warning("The model reads a note in place of an image. %s", failure)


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
    if not (policy.model.images or session.images.has_stored_any):  # This spares a text model the walk along the path.
        return None
    placed = path_images(path) + context.images
    if not placed:
        return None
    return _runs(policy.model).in_prompt(placed, session.images.read)


def _runs(model: ChatModel) -> ImageRuns:
    if not isinstance(model.images, ImageRuns):
        raise ModelChanged("The session has images, and the gateway's --model no longer takes any. Create a new one.")
    return model.images
