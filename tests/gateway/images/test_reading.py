import base64
import gc
import io
import json
import sys
import zlib
from dataclasses import replace

import PIL.Image
import pytest

from gateway import limits
from gateway.apis.chat import ChatCompletions
from gateway.apis.messages import Messages
from gateway.apis.responses import Responses
from gateway.templates.images import reading
from gateway.templates.images.runs import find_vision
from recorder.messages import ImageFile, data_url, digest_of
from tests.support.engine import Step
from tests.support.models import chat_model, model_from, template_path, tiny_folder
from tests.support.rig import SCHEMA, TOOLS, assistant, call, user
from tests.support.vision import encoded, image_part, picture, seeing_model, showing

FIRST, SECOND = picture(1), picture(2, 64, 128)
BLOCK = "<|vision_start|>{}<|vision_end|>"
SIX, EIGHT = BLOCK.format("<|image_pad|>" * 6), BLOCK.format("<|image_pad|>" * 8)
LOOK = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}


async def through_chat(agent):
    messages = [showing("Look", "here:", FIRST, "well?")]
    reply = await agent.chat(messages, tools=TOOLS)
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": [image_part(SECOND)]}
    await agent.chat([*messages, reply, result], tools=TOOLS)


async def through_responses(agent):
    first, second = ({"type": "input_image", "image_url": data_url(data), "detail": "high"} for data in (FIRST, SECOND))
    look, here, well = ({"type": "input_text", "text": text} for text in ("Look", "here:", "well?"))
    ask = {"model": "m", "tools": [{"type": "function", "name": "bash", "parameters": SCHEMA, "strict": False}]}
    reply = await agent.openai.responses.create(input=[user([look, here, first, well])], **ask)
    result = {"type": "function_call_output", "call_id": reply.output[0].call_id, "output": [second]}
    await agent.openai.responses.create(input=[result], previous_response_id=reply.id, **ask)


async def through_messages(agent):
    first, second = (
        {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
        }
        for data in (FIRST, SECOND)
    )
    look, here, well = ({"type": "text", "text": text} for text in ("Look", "here:", "well?"))
    messages = [user([look, here, first, well])]
    ask = {"model": "m", "max_tokens": 99, "tools": [{"name": "bash", "input_schema": SCHEMA}]}
    reply = await agent.anthropic.messages.create(messages=messages, **ask)
    result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": [second]}
    await agent.anthropic.messages.create(messages=[*messages, assistant(reply.content), user([result])], **ask)


@pytest.mark.parametrize("converse", [through_chat, through_responses, through_messages])
async def test_each_api_shows_images_where_they_stand_in_messages_and_results(rig, agent, converse):
    rig.engine.say(call(), "Two pictures.")
    await converse(agent)
    prompt = rig.engine.prompt_text()
    assert f"Look\nhere:{SIX}well?" in prompt
    assert f"<tool_response>\n{EIGHT}\n</tool_response>" in prompt
    (stream,) = (await agent.trajectory())["streams"]
    sizes = [(image["digest"], image["width"], image["height"]) for image in stream["images"]]
    assert sizes == [(digest_of(FIRST), 96, 64), (digest_of(SECOND), 64, 128)]
    runs = [rig.model.vocabulary.decode(stream["token_ids"][i["start"] - 1 : i["end"] + 1]) for i in stream["images"]]
    assert runs == [SIX, EIGHT]
    assert (await rig.http.get(f"/sessions/{agent.id}/images/{digest_of(SECOND)}")).content == SECOND
    await rig.check()


@pytest.mark.parametrize("kind", ["computer", "computer_use_preview"])
async def test_a_computer_call_is_answered_with_a_screenshot(rig, agent, kind):
    rig.engine.say(call(name="computer", arguments='{"type": "click", "x": 3, "y": 4}'), "Clicked.")
    tool = {"type": kind}
    if kind == "computer_use_preview":
        tool |= {"display_width": 96, "display_height": 64, "environment": "browser"}
    items = [user("Click.")]
    (made,) = (await agent.openai.responses.create(model="m", input=items, tools=[tool])).output
    action = made.action or made.actions[0]
    assert (made.type, action.type, action.x, action.button) == ("computer_call", "click", 3, "left")
    screenshot = {"type": "computer_screenshot", "image_url": data_url(FIRST)}
    items += [made, {"type": "computer_call_output", "call_id": made.call_id, "output": screenshot}]
    await agent.openai.responses.create(model="m", input=items, tools=[tool])
    assert f"<tool_response>\n{SIX}\n" in rig.engine.prompt_text()
    assert await agent.origins() == ["first"]
    await rig.check()


async def test_what_readers_would_disagree_on_is_made_upright_and_opaque_once(rig, agent):
    half_clear = PIL.Image.new("RGBA", (64, 64), (255, 0, 0, 255))
    half_clear.putpixel((0, 0), (0, 0, 255, 0))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    red = PIL.Image.new("RGB", (96, 64), "red")
    sent = {
        "plain JPEG": encoded(red, "JPEG"),
        "alpha": encoded(half_clear),
        "a transparent colour": encoded(red, transparency=(255, 0, 0)),
        "turned": encoded(red, "JPEG", exif=exif),
        "WebP": encoded(red, "WEBP", lossless=True),
        "16 bits": encoded(PIL.Image.new("I;16", (64, 64), 257 * 100)),
    }
    await agent.chat([showing(*sent.values())])
    (stream,) = (await agent.trajectory())["streams"]
    files = [(await rig.http.get(f"/sessions/{agent.id}/images/{i['digest']}")).content for i in stream["images"]]
    assert files[0] == sent["plain JPEG"]
    kept = dict(zip(sent, (PIL.Image.open(io.BytesIO(file)) for file in files), strict=True))
    assert {(image.mode, image.has_transparency_data, len(image.getexif())) for image in kept.values()} == {
        ("RGB", False, 0)
    }
    assert [kept["alpha"].getpixel((x, 0)) for x in (0, 1)] == [(255, 255, 255), (255, 0, 0)]
    assert kept["a transparent colour"].getpixel((0, 0)) == (255, 255, 255)
    assert (kept["turned"].size, kept["WebP"].format) == ((64, 96), "PNG")
    assert kept["16 bits"].getpixel((0, 0)) == (100, 100, 100)
    await rig.check()


async def test_an_unusable_image_is_a_400_that_names_its_message_and_reaches_no_engine(rig, agent, tmp_path):
    (tmp_path / "a.png").write_bytes(FIRST)
    faults = [
        (f"{rig.engine.url}/a.png", "isn't inline"),
        (str(tmp_path / "a.png"), "isn't inline"),
        ((tmp_path / "a.png").as_uri(), "isn't inline"),
        (None, "isn't inline"),
        ("data:image/png;base64,abcde", "isn't valid base64"),
        (b"no image", "is corrupt, or in none of the formats"),
        (FIRST[: len(FIRST) // 2], "is corrupt"),
        (encoded(PIL.Image.new("1", (6000, 6000))), "has more than 33,554,432 pixels"),
        (picture(0, 402, 2), "is 402x2"),
    ]
    calls_before = rig.engine.requests
    for sent, fault in faults:
        answer = await agent.post(messages=[user("Hello."), user([image_part(FIRST), image_part(sent)])])
        assert (answer.status_code, f"Image 2 of message 2 (user) {fault}" in answer.text) == (400, True), answer.text
    by_url = {"type": "image", "source": {"type": "url", "url": f"{rig.engine.url}/a.png"}}
    assert "isn't inline" in (await agent.post("/messages", messages=[user([by_url])])).text
    in_system = await agent.post(messages=[showing(FIRST) | {"role": "system"}, user("Hello.")])
    assert (in_system.status_code, "in user messages and tool results" in in_system.text) == (400, True)
    assert rig.engine.requests == calls_before


def png_of(packed, after=()):
    """A file of 8 by 8 pixels in RGB, whose chunks have the right checksums whatever they hold."""
    chunks = [b"IDAT" + packed[:9], b"IDAT" + packed[9:], *after, b"IEND"]
    framed = ((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    return picture(0, 8, 8)[:33] + b"".join(framed)


async def test_a_png_whose_checksums_are_right_is_still_read_to_its_end(rig, agent):
    row = b"\x04" + bytes(range(24))
    sound = zlib.compress(row * 8)
    broken = {
        "an unknown filter in the last row": zlib.compress(row * 7 + b"\x05" + row[1:]),
        "half a row too few": zlib.compress(row * 7 + row[:12]),
        "a stream that is cut": sound[:-12],
        "an unknown kind of block": sound[:2] + b"\x07" + sound[3:],
    }
    for fault, packed in broken.items():
        answer = await agent.post(messages=[showing(png_of(packed))])
        assert (answer.status_code, "is corrupt" in answer.text) == (400, True), fault

    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    plain, turned_by_its_end = png_of(sound), png_of(sound, [b"eXIf" + exif.tobytes()[6:]])
    await agent.chat([showing(plain, turned_by_its_end)])
    kept, changed = rig.engine.log[-1].images
    assert (kept, changed == digest_of(turned_by_its_end)) == (digest_of(plain), False)


@pytest.mark.parametrize("limit", ["IMAGES", "NEW_IMAGES_PIXELS", "NEW_IMAGES_BYTES"])
async def test_a_request_with_too_much_of_images_is_too_large(agent, monkeypatch, limit):
    monkeypatch.setattr(
        limits, limit, {"IMAGES": 1, "NEW_IMAGES_PIXELS": 96 * 64, "NEW_IMAGES_BYTES": len(FIRST)}[limit]
    )
    assert (await agent.post(messages=[showing(FIRST, SECOND)])).status_code == 413
    await agent.chat([showing(FIRST)])


async def test_the_body_limit_is_a_flag(start_seeing):
    agent = await (await start_seeing(max_body_mib=1)).session()
    answer = await agent.post(messages=[showing(picture(0, 512, 512))])
    assert (answer.status_code, "a body of 1 MiB" in answer.text) == (413, True)


@pytest.mark.slow
async def test_a_replayed_image_is_not_decoded_again_and_no_file_stays_in_memory(rig, agent, monkeypatch):
    decoded, decode = [], reading.decode_image
    monkeypatch.setattr(reading, "decode_image", lambda source: decoded.append(1) or decode(source))
    messages = []
    for seed in range(3):
        messages.append(showing(picture(seed), picture(seed)))
        messages.append(await agent.chat(messages))
    assert (len(decoded), await agent.origins()) == (3, ["first"])
    await agent.chat([user("Something else.")])
    digests = {digest_of(picture(seed)) for seed in range(3)}
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is ImageFile and each.digest in digests]
    await rig.check()


@pytest.mark.slow
@pytest.mark.parametrize("api", [ChatCompletions, Responses, Messages])
async def test_a_body_with_images_is_let_go_before_the_engine_is_called(rig, agent, monkeypatch, api):
    bodies, translate = [], api.__init__
    monkeypatch.setattr(
        api, "__init__", lambda self, body, reader: bodies.append(body) or translate(self, body, reader)
    )
    holders = []

    def improvise(prompt):
        if sys.getrefcount(bodies[-1]) > 2:
            gc.collect()
        holders.append(sys.getrefcount(bodies[-1]) - 2)  # One is the list's, and one the argument.
        return Step(f"{call()}<|im_end|>")

    rig.engine.improvise = improvise
    await {ChatCompletions: through_chat, Responses: through_responses, Messages: through_messages}[api](agent)
    assert holders == [0, 0]


async def test_another_image_of_the_same_size_in_the_history_is_an_edit(rig, agent):
    reply = await agent.chat([showing(FIRST)])
    await agent.chat([showing(picture(9)), reply, user("And?")])
    await agent.chat([showing(FIRST), reply, user("And?")])
    assert sorted(await agent.origins()) == ["changed_message", "first"]
    await rig.check()


async def test_tokens_are_counted_with_the_images_runs(rig, agent):
    image = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(FIRST).decode()}}
    counted = (await agent.post("/messages/count_tokens", messages=[user([image])])).json()
    await agent.post("/messages", messages=[user([image])])
    assert counted["input_tokens"] == len(rig.engine.log[0].prompt)
    await rig.check()


async def test_a_model_without_vision_gets_a_note_for_a_later_image_and_refuses_one_in_the_task(start):
    rig = await start(model=chat_model(tiny_folder()))
    agent = await rig.session()
    assert "can't see images, and message 1" in (await agent.post(messages=[showing(FIRST)])).text
    messages = [user("Hello.")]
    for new in showing("Here:", FIRST), user("And?"):
        messages += [await agent.chat(messages), new]
    await agent.chat(messages)
    assert "Here:\n[An image is left out here, because you can't see images.]<|im_end|>" in rig.engine.prompt_text()
    assert (await agent.origins(), (await agent.counters())["image_passed_over"]) == (["first"], 1)


async def test_another_vision_family_is_refused_by_name_in_the_task_and_gets_a_note_later(start):
    vision = find_vision({"config.json": {"model_type": "gemma3", "vision_config": {}}}.get)
    agent = await (await start(model=model_from(replace(chat_model(tiny_folder()).files, vision=vision)))).session()
    answer = await agent.post(messages=[showing(FIRST)])
    assert (answer.status_code, "models of type 'gemma3'" in json.loads(answer.text)["error"]["message"]) == (400, True)
    await agent.chat([user("Hello."), await agent.chat([user("Hello.")]), showing(FIRST)])
    assert (await agent.counters())["image_passed_over"] == 1


async def test_an_image_that_the_template_drops_is_refused_in_the_task_and_a_note_later(rig, start):
    text_only = rig.model.files.template.replace("<|vision_start|><|image_pad|><|vision_end|>", "")
    agent = await (await start(model=model_from(replace(rig.model.files, template=text_only)))).session()
    assert "a --chat-template that prints them" in (await agent.post(messages=[showing(FIRST)])).text
    await agent.chat([user("Hello."), await agent.chat([user("Hello.")]), showing(FIRST)])
    assert (await agent.counters())["image_passed_over"] == 1


async def test_a_template_that_reads_only_lists_of_parts_is_given_its_texts_as_parts(rig, start):
    template = (
        "{% for message in messages %}<|im_start|>{{ message.role }}:{% for part in message.content %}"
        "{{ '<|image_pad|>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}<|im_start|>"
    )
    rig = await start(model=model_from(replace(rig.model.files, template=template)))
    agent = await rig.session()
    messages = [user("Hello.")]
    for new in showing("Here:", FIRST), user("And?"):
        messages += [await agent.chat(messages), new]
    await agent.chat(messages)
    turns = ("user:Hello.", "Done.", f"user:Here:{'<|image_pad|>' * 6}", "Done.", "user:And?")
    assert rig.engine.prompt_text() == "".join(f"<|im_start|>{turn}<|im_end|>" for turn in turns) + "<|im_start|>"


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5_think", "qwen3_6", "qwen3_8"])
async def test_each_qwens_template_prints_the_images_of_messages_and_results(start, name):
    files = replace(seeing_model().files, template=template_path(name).read_text())
    rig = await start(model=model_from(files))
    agent = await rig.session()
    messages = [showing("Look:", FIRST), assistant("") | {"tool_calls": [LOOK]}]
    messages.append({"role": "tool", "tool_call_id": "c", "content": [image_part(SECOND)]})
    await agent.chat([*messages, await agent.chat(messages), showing(FIRST)])
    assert rig.engine.log[-1].images == [digest_of(data) for data in (FIRST, SECOND, FIRST)]
    assert f"<tool_response>\n{EIGHT}\n</tool_response>" in rig.engine.prompt_text()
    assert (rig.engine.prompt_text().count(SIX), await agent.origins()) == (2, ["first"])
    await rig.check()
