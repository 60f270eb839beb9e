"""A dataset's images reach the agent as parts that it can send on as they are."""

import base64
import io

import PIL.Image
import pytest

from recorder import TokentapeError
from recorder.messages import data_url
from tests.support.stored_images import BLUE, RED
from trainer_bridge.adapters.episodes import session_options, task_of

QUESTION = {"type": "text", "text": "What is this?"}


def task_with(**part):
    return task_of([{"role": "user", "content": [{"type": "image"} | part, QUESTION]}], None, None)


def url_in(task):
    image, question = task["prompt"][0]["content"]
    assert (image["type"], question) == ("image_url", QUESTION)
    return image["image_url"]["url"]


def test_a_file_is_passed_on_byte_for_byte_however_the_dataset_holds_it(tmp_path):
    path = tmp_path / "blue.bin"
    path.write_bytes(BLUE)
    parts = [{"image": source} for source in (path, str(path), f"file://{path}", BLUE, data_url(BLUE))]
    parts.append({"bytes": BLUE, "path": "gone.jpg", "image": PIL.Image.open(io.BytesIO(BLUE))})
    parts.append({"bytes": None, "path": str(path)})
    assert {url_in(task_with(**part)) for part in parts} == {data_url(BLUE)}


@pytest.mark.parametrize(("mode", "sent_as"), [("RGB", "RGB"), ("RGBA", "RGBA"), ("CMYK", "RGB")])
def test_a_pillow_image_loses_no_pixel(mode, sent_as):
    image = PIL.Image.frombytes(mode, (2, 2), bytes(range(16)))
    header, _, encoded = url_in(task_with(image=image)).partition(",")
    assert header == "data:image/png;base64"
    assert PIL.Image.open(io.BytesIO(base64.b64decode(encoded))).tobytes() == image.convert(sent_as).tobytes()


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"image": "https://pictures.invalid/a.png"}, "Nothing is downloaded"),
        ({}, "is None. Give its bytes"),
        ({"image": "no/such.png"}, "can't be read.*no/such.png"),
        ({"bytes": b"words"}, "can't be read"),
        ({"type": "video", "video": "a.mp4"}, "'video'. Only text and images"),
    ],
)
def test_what_cant_be_sent_is_refused_with_its_cause(part, cause):
    with pytest.raises(TokentapeError, match=cause):
        task_with(**part)


def test_one_question_about_two_images_is_two_tasks():
    red, blue = (session_options(task_with(image=file), {}, {}, {})["task"] for file in (RED, BLUE))
    assert red.startswith("What is this? #")
    assert red != blue
