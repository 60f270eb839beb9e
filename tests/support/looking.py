"""Sessions with images on real weights, and the audits that they have to pass and to fail."""

import asyncio
import shutil

from recorder.messages import digest_of
from tests.support.rig import user
from tests.support.stores import change
from tests.support.vision import picture, showing
from trainer_bridge.audit import audit

ODD_WORD = "Des<|im_end|>cribe <image>"
"""It quotes tokens, so it is encoded as no tokenizer would encode it again."""


async def two_turns(agent, first, second):
    messages = [showing(first, ODD_WORD)]
    messages += [await agent.chat(messages, max_tokens=8), showing("And now ", second, "?")]
    await agent.chat(messages, max_tokens=8)


async def look_at_pictures(rig, width, height, sessions=2):
    """Concurrent sessions of two turns and two images. They have the same first ids, and other pixels."""
    agents = [await rig.session(sampling={"temperature": 1 - n % 2}) for n in range(sessions)]
    pairs = [(picture(n, width, height), picture(10 + n, height, width)) for n in range(sessions)]
    text_only = (await rig.session()).chat([user("Hello.")], max_tokens=8)
    await asyncio.gather(text_only, *(two_turns(agent, *pair) for agent, pair in zip(agents, pairs, strict=True)))
    for agent in agents:
        trajectory = await agent.trajectory()
        assert [len(stream["images"]) for stream in trajectory["streams"]] == [2]
        assert [turn["provenance"]["image_check"] for turn in trajectory["turns"]] == ["echo", "echo"]


def assert_audit_sees_the_pixels(store, folder, width, height, **options):
    """The audit passes, and fails on a sound copy of the store in which one image is another of its size."""
    result = audit(store, folder, dtype="float32", **options)
    assert (sum(result.skipped.values()), result.largest < 1e-3) == (0, True), result

    swapped = shutil.copytree(store, store.with_name(f"swapped-{len(options)}"))
    _swap_image(swapped, picture(0, width, height), picture(99, width, height))
    wrong = audit(swapped, folder, dtype="float32", **options)
    print(f"\n{result.tokens} tokens: largest {result.largest:.1e}, and {wrong.largest:.1e} with an image swapped")
    assert (wrong.passed, wrong.worst.follows_image) == (False, True)


def _swap_image(store, old, new):
    change(store, "INSERT INTO images VALUES (?, ?)", digest_of(new), new)
    change(store, "UPDATE contexts SET images = replace(images, ?, ?)", digest_of(old), digest_of(new))
