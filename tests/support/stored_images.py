"""A store with images, written by hand, for the readers of stores."""

import io
from dataclasses import replace

import PIL.Image

from recorder.messages import Image, Message, PlacedImage, digest_of
from recorder.store.writer import ShardWriter
from recorder.terms import Origin, Outcome
from tests.support.records import record, turn


def picture(colour, size, format):
    file = io.BytesIO()
    PIL.Image.new("RGB", size, colour).save(file, format)
    return file.getvalue()


RED = picture("red", (40, 30), "PNG")
BLUE = picture("blue", (20, 50), "JPEG")
GREEN = picture("green", (20, 50), "PNG")
PAD = 9


def turn_with_image(id, parent, message, file, run, sampled, origin=None):
    """Its context is a 1, the image's run and a 2. The image comes after the message's third character."""
    plain = turn(id, parent, [1, *[PAD] * run, 2], sampled, origin=origin)
    width, height = PIL.Image.open(io.BytesIO(file)).size
    shown = Message(**message, images=(Image(digest_of(file), width, height, offset=3),))
    placed = PlacedImage(digest_of(file), plain.start - run - 1, plain.start - 1, width, height)
    return replace(plain, context=replace(plain.context, replayed=(shown,), images=(placed,)))


async def store_with_images(folder, model="m", run=3):
    """The session `seeing` is asked about RED, and a tool shows it BLUE or, in a fork, GREEN. `blind` has no image."""
    result = {"role": "tool", "text": "Saw", "call_id": "c"}
    root = turn_with_image("root", None, {"role": "user", "text": "Is  red?"}, RED, run, [3, 4])
    blue = turn_with_image("blue", root, result, BLUE, 2, [5, 6])
    green = turn_with_image("green", root, result, GREEN, 2, [7], Origin.CHANGED_MESSAGE)
    files = {digest_of(file): file for file in (RED, BLUE, GREEN)}
    writer = ShardWriter(folder)
    for name, reward, turns in ("seeing", 1, [root, blue, green]), ("blind", 0, [turn("only", None, [1], [3])]):
        await writer.create(record(name, model=model, group="g"))
        finished = record(name, model=model, group="g", reward=reward, outcome=Outcome.COMPLETED)
        await writer.save(finished, turns, images=files)
    await writer.close()
    return folder
