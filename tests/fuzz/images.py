"""Fuzzes the intake of images: the files themselves, and the bodies that carry them."""

import base64
import io
import json
import random
import struct
import zlib

import msgspec
import PIL.Image

from gateway.backends.base import Generation
from gateway.templates.images.reading import decode_image
from gateway.templates.images.runs import Cells, Tiles
from gateway.templates.images.sent import ImageJson, UnusableImage
from recorder.messages import data_url
from tests.fuzz.targets import Api, InstantEngine
from tests.support.vision import encoded, image_part, picture, seeing_model

FILE = picture(0, 4, 4)
TEXT = "<|image_pad|> and <image>"
INPUT_IMAGE = {"type": "input_image", "image_url": data_url(FILE), "detail": "high"}
BLOCK = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(FILE).decode()}}
BODIES = {
    "chat": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": TEXT}, image_part(FILE)]},
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": [image_part(picture(1, 3, 5))]},
        ]
    },
    "responses": {
        "tools": [{"type": "computer_use_preview", "display_width": 4, "display_height": 4}],
        "input": [
            {"role": "user", "content": [INPUT_IMAGE, {"type": "input_text", "text": TEXT}]},
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": [INPUT_IMAGE]},
            {"type": "computer_call", "call_id": "d", "action": {"type": "wait"}},
            {"type": "computer_call_output", "call_id": "d", "output": INPUT_IMAGE | {"type": "computer_screenshot"}},
        ],
    },
    "messages": {
        "system": [{"type": "text", "text": TEXT}],
        "messages": [
            {"role": "user", "content": [BLOCK, {"type": "text", "text": TEXT}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [BLOCK]}]},
        ],
    },
}


class SeeingEngine(InstantEngine):
    takes_images = True

    async def generate(self, job, on_tokens=None):
        ids, logprob = self.ids[: job.max_tokens], -1.0
        if job.images:
            job.images.fold(job.prompt)  # It raises if a placeholder has no image.
            logprob -= zlib.crc32(b"".join(await job.images.files())) / 2**32
        return Generation(ids, [logprob] * len(ids), "length")


class ImageBodies:
    """The first byte picks the API. The rest is a body with images, which goes through the app on a vision model."""

    def __init__(self):
        self.apis = [Api(name, body, seeing_model(), SeeingEngine) for name, body in BODIES.items()]
        self.seeds = [bytes([at]) + seed for at, api in enumerate(self.apis) for seed in api.seeds]

    def run(self, data):
        self.apis[sum(data[:1]) % len(self.apis)].run(data[1:])

    def mutate(self, data, seed):
        body = self.apis[sum(data[:1]) % len(self.apis)].mutate(data[1:], seed)
        return body and (data[:1] + body)[:8192]


class ImageFiles:
    """A file is refused with a reason. Or it becomes an RGB file of the stated size, which is then kept as it is."""

    def __init__(self):
        colours, turned = PIL.Image.open(io.BytesIO(picture(0, 9, 6))), PIL.Image.Exif()
        turned[0x0112] = 6
        frames = {"save_all": True, "append_images": [colours.rotate(90)]}
        self.seeds = [encoded(colours.convert(mode)) for mode in ("RGB", "RGBA", "P", "1", "LA", "I;16")]
        self.seeds += [encoded(colours.convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")]
        self.seeds += [encoded(colours, kind, exif=turned) for kind in ("PNG", "JPEG", "WEBP")]
        self.seeds += [encoded(colours, kind, **frames) for kind in ("PNG", "GIF", "WEBP", "MPO")]
        self.seeds += [encoded(colours, "BMP"), encoded(colours.convert("P"), transparency=0)]

    def run(self, data):
        try:
            file = decoded(with_right_checksums(data))
            for vision in (Tiles.of({}), Cells.of({})):
                assert vision.placeholder in vision.run(file.width, file.height)
        except UnusableImage:
            return
        with PIL.Image.open(io.BytesIO(file.data)) as stored:
            stored.load()
            assert (stored.mode, stored.size) == ("RGB", (file.width, file.height))
        assert decoded(file.data) == file

    def mutate(self, data, seed):
        """Now and then a piece of another file is put in, such as its metadata."""
        chance = random.Random(seed)
        other, at = chance.choice(self.seeds), chance.randint(0, len(data))
        start = chance.randrange(len(other))
        return chance.random() < 0.1 and (data[:at] + other[start : start + chance.randint(1, 64)] + data[at:])[:2048]


def decoded(data):
    return decode_image(ImageJson(msgspec.Raw(json.dumps(data_url(data)))))


def with_right_checksums(data):
    """A PNG whose chunks were changed would otherwise be refused before any of them is read."""
    if not data.startswith(b"\x89PNG"):
        return data
    mended, at = bytearray(data), 8
    while at + 12 <= len(data):
        end = at + 8 + struct.unpack_from(">I", data, at)[0]
        if end + 4 > len(data):
            break
        struct.pack_into(">I", mended, end, zlib.crc32(data[at + 4 : end]))
        at = end + 4
    return bytes(mended)
