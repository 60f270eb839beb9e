"""Images between a trainer and an agent: a dataset's become message parts, and a row's become Pillow's."""

import base64
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import PIL.Image

from recorder.errors import TokentapeError

_UNRECORDED_MEDIA = ("video", "audio")


def decoded(files: Iterable[bytes]) -> list[PIL.Image.Image]:
    """Decode stored images. They are upright and RGB already, so these are the pixels that the engine was given."""
    images: list[PIL.Image.Image] = []
    for file in files:
        images.append(PIL.Image.open(io.BytesIO(file)).convert("RGB"))
    return images


def with_inline_images(message: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a dataset's message, with each `image` part as the `image_url` part that Chat Completions takes."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return dict(message)
    return {**message, "content": [_inline(part) for part in content]}


def text_of(message: Mapping[str, Any]) -> str:
    """The text of a message whose content is a string, a list of parts or nothing."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part.get("text") or "" for part in content)


def _inline(part: Mapping[str, Any]) -> dict[str, Any]:
    kind = part.get("type")
    if kind in _UNRECORDED_MEDIA:
        raise TokentapeError(f"A prompt in the dataset has a part of type {kind!r}. Only text and images are recorded.")
    if kind != "image":
        return dict(part)
    return {"type": "image_url", "image_url": {"url": _data_url(part)}}


def _data_url(part: Mapping[str, Any]) -> str:
    """The `bytes` and `path` of a part are those of an image column of `datasets`. Its `image` is the trainers' own."""
    source = part.get("bytes") or part.get("image") or part.get("path")
    if isinstance(source, str) and source.startswith("data:"):
        return source
    try:
        file = _file(source)
        media_type = PIL.Image.open(io.BytesIO(file)).get_format_mimetype()
    except OSError as error:
        raise TokentapeError(f"An image in the dataset can't be read: {str(error)[:300]}") from error
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def _file(source: Any) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, PIL.Image.Image):
        file = io.BytesIO()
        source.convert("RGBA" if source.has_transparency_data else "RGB").save(file, "PNG", compress_level=1)
        return file.getvalue()
    if isinstance(source, str | os.PathLike) and not str(source).startswith(("http://", "https://")):
        return Path(str(source).removeprefix("file://")).read_bytes()
    raise TokentapeError(
        f"An image in the dataset is {repr(source)[:100]}. Give its bytes, a Pillow image, a data URL or a file's "
        "path. Nothing is downloaded."
    )
