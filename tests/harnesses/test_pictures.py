"""Unmodified coding agents open a picture with their own tools, and go on in the same stream."""

import io
import json
from dataclasses import replace

import PIL.Image
import pytest

from tests.harnesses.recipes import RECIPES
from tests.harnesses.test_real_harnesses import ending, odd_call, run, script
from tests.support.rig import call, think
from tests.support.vision import picture, seeing_model

pytestmark = pytest.mark.harnesses

TOOL_AND_ARGUMENT = {
    "codex": ("view_image", "path"),
    "claude-code": ("Read", "file_path"),
    "opencode": ("read", "filePath"),
    "pi-chat": ("read", "path"),
    "pi-responses": ("read", "path"),
}


def pixels(file):
    return PIL.Image.open(io.BytesIO(file)).tobytes()


@pytest.mark.parametrize("name", TOOL_AND_ARGUMENT)
async def test_a_real_harness_looks_at_pictures_in_one_exact_stream(start, tmp_path, name):
    rig = await start(model=seeing_model())
    files = {"wide.png": picture(1, 320, 192), "tall.png": picture(2, 192, 320)}
    for file_name, data in files.items():
        (tmp_path / file_name).write_bytes(data)
    recipe = replace(RECIPES[name], command=f"cp ../*.png . && {RECIPES[name].command}")
    tool, argument = TOOL_AND_ARGUMENT[name]
    looks = [call(name=tool, arguments=json.dumps({argument: str(tmp_path / "work" / each)})) for each in files]
    replies = [
        think("Look first.") + looks[0],
        think("Noise.") + odd_call(recipe, "echo between"),
        think("And the other.") + looks[1],
        ending(recipe),
    ]
    script(rig, replies)
    trajectory = await run(rig, recipe, tmp_path, "--in-place")

    (main,) = [stream for stream in trajectory["streams"] if stream["purpose"] == "main"]
    assert len(main["turn_ids"]) == 4
    assert [image["end"] - image["start"] for image in main["images"]] == [60, 60]
    stored = [await rig.http.get(f"/sessions/{trajectory['id']}/images/{image['digest']}") for image in main["images"]]
    assert [pixels(answer.content) for answer in stored] == [pixels(data) for data in files.values()]
