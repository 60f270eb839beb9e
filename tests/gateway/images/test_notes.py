"""Nothing that the policy can open or write ends its episode with an error of ours."""

import base64
import json
import random
from dataclasses import replace
from functools import cache

import PIL.Image
import PIL.ImageFile
import pytest

from recorder.messages import digest_of
from tests.support.models import model_from, template_path, tiny
from tests.support.rig import SCHEMA, TOOLS, assistant, call, user
from tests.support.vision import Refusal, encoded, image_part, picture, seeing_model, showing

SOUND = picture(0)
RED = PIL.Image.new("RGB", (64, 64), "red")
LEFT_OUT = "is left out here"


def b64(data):
    return base64.b64encode(data).decode()


class Chat:
    """A harness that replays what it parsed. Each of a result's parts is a text, an image's file, or a ready part."""

    route, field = "/chat/completions", "messages"
    tools = TOOLS
    others = (
        {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBE"}},
        {"type": "input_audio", "input_audio": {"data": "UklG", "format": "wav"}},
        {"type": "video_url", "video_url": {"url": "file:///a.mp4"}},
        {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,é\ud800"}},
        {"type": "image_url", "image_url": {"url": "data:image/svg+xml,<svg/>"}},
    )

    def __init__(self, agent):
        self.agent, self.history = agent, [user("Look around.")]

    async def ask(self):
        answer = await self.agent.post(self.route, tools=self.tools, **{self.field: self.history})
        assert answer.status_code == 200, answer.text
        self.call_ids = self.replay(answer.json())

    def replay(self, body):
        self.history.append(body["choices"][0]["message"])
        return [made["id"] for made in self.history[-1].get("tool_calls", ())]

    def answer(self, parts):
        content = [self.part(part) if isinstance(part, str | bytes) else part for part in parts]
        self.history += [self.result(call_id, content) for call_id in self.call_ids] or [user(content)]

    def part(self, part):
        return image_part(part) if isinstance(part, bytes) else {"type": "text", "text": part}

    def result(self, call_id, content):
        return {"role": "tool", "tool_call_id": call_id, "content": content}


class Responses(Chat):
    route, field = "/responses", "input"
    tools = (
        {"type": "function", "name": "bash", "parameters": SCHEMA},
        {"type": "custom", "name": "edit"},
        *({"type": kind} for kind in ("shell", "local_shell", "apply_patch", "computer")),
    )
    others = (
        {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBE"},
        {"type": "input_file", "file_url": "https://example.invalid/a.pdf"},
        {"type": "input_audio", "input_audio": {"data": "UklG", "format": "wav"}},
        {"type": "input_image", "file_id": "file-1"},
        {"type": "input_image", "image_url": "/etc/a.png"},
    )

    def replay(self, body):
        self.history += body["output"]
        return [item["call_id"] for item in body["output"] if "call_id" in item]

    def part(self, part):
        if isinstance(part, bytes):
            return {"type": "input_image", "image_url": f"data:image/png;base64,{b64(part)}"}
        return {"type": "input_text", "text": part}

    def result(self, call_id, content):
        return {"type": "function_call_output", "call_id": call_id, "output": content}


class Messages(Chat):
    route = "/messages"
    tools = [{"name": "bash", "input_schema": SCHEMA}]
    by_url = {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}}
    others = (
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}},
        {"type": "document", "source": {"type": "file", "file_id": "file_1"}},
        {"type": "document", "source": {"type": "content", "content": [by_url]}},
        {"type": "container_upload", "file_id": "file_1"},
        {"type": "image", "source": {"type": "base64", "data": "\ud800"}},
        by_url,
    )

    def replay(self, body):
        self.history.append(assistant(body["content"]))
        return [block["id"] for block in body["content"] if block["type"] == "tool_use"]

    def part(self, part):
        if isinstance(part, bytes):
            return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64(part)}}
        return {"type": "text", "text": part}

    def result(self, call_id, content):
        return user([{"type": "tool_result", "tool_use_id": call_id, "content": content}])


HARNESSES = [Chat, Responses, Messages]


async def opens(rig, harness, *parts):
    """The policy calls a tool, whose result has these parts."""
    rig.engine.say(call())
    await harness.ask()
    harness.answer(parts)


async def notes_counted(agent):
    counters = await agent.counters()
    return counters.get("image_passed_over", 0) + counters.get("attachment_passed_over", 0)


@cache
def unusable_files():
    cut = [SOUND[: len(SOUND) // 2], encoded(RED, "JPEG")[:-200]]
    return [b"", b"%PDF-1.7", *cut, picture(0, 900, 4), encoded(RED, "TIFF"), encoded(PIL.Image.new("1", (6000, 6000)))]


@pytest.mark.parametrize("api", HARNESSES)
async def test_what_cannot_be_shown_is_a_note_in_its_place_and_is_counted_once(rig, agent, api):
    harness, unusable = api(agent), [*unusable_files(), *api.others]
    await opens(rig, harness, "Before", *unusable, SOUND, "after")
    await opens(rig, harness, "Nothing.")
    await harness.ask()
    _, result, _ = rig.engine.prompt_text().split("<tool_response>\n")
    first, *notes = result.partition("<|vision_start|>")[0].split("\n")
    assert (first, [LEFT_OUT in note for note in notes]) == ("Before", [True] * len(unusable))
    assert "because it is 900x4" in result
    assert rig.engine.log[-1].images == [digest_of(SOUND)]
    assert (await agent.origins(), await notes_counted(agent)) == (["first"], len(unusable))
    assert await agent.verdict() == ("completed", None)
    await rig.check()


async def test_a_conversation_that_the_policy_brought_about_may_begin_with_a_note(rig, agent):
    await opens(rig, Chat(agent), "Nothing.")
    await agent.chat([showing(SOUND) | {"role": "system"}, showing("A summary, and the last file:", b"")])
    assert (rig.engine.prompt_text().count(LEFT_OUT), await notes_counted(agent)) == (2, 2)


async def test_what_follows_a_named_response_is_not_the_task(agent):
    first = await agent.openai.responses.create(model="m", input="Hello.")
    await agent.openai.responses.create(model="m", input=[user([Responses.others[0]])], previous_response_id=first.id)
    assert (await agent.origins(), await notes_counted(agent)) == (["first"], 1)


async def test_a_title_that_is_asked_for_first_does_not_let_a_broken_task_through(agent):
    await agent.chat([user("Write a title.")])
    assert (await agent.post(messages=[showing(b"")], tools=TOOLS)).status_code == 400


def failing_on_images(status, message, when=lambda call: True):
    """Gives the change to an engine's `Eyes` by which it answers some calls with images so."""

    def change(eyes):
        read = eyes.read

        def read_or_fail(kind, body, call):
            echo = read(kind, body, call)
            if call.images and when(call):
                raise Refusal(status, message)
            return echo

        eyes.read = read_or_fail

    return change


BLIND_ENGINES = {
    "no route for images": ("vllm-completions", lambda eyes: None),
    "a limit of none": ("vllm", lambda eyes: setattr(eyes, "most_images", 0)),
    "no flag": ("sglang", lambda eyes: setattr(eyes, "tokenizes_again", True)),
    "a router that drops them": ("sglang", lambda eyes: eyes.dropped.add("image_data")),
    "a 500 for each": ("sglang", failing_on_images(500, "Internal Server Error")),
}


@pytest.mark.parametrize("name", BLIND_ENGINES)
async def test_an_engine_that_takes_no_images_serves_as_a_model_without_vision_does(start_seeing, caplog, name):
    kind, change = BLIND_ENGINES[name]
    rig = await start_seeing(kind=kind)
    change(rig.engine.eyes)
    harness = Chat(agent := await rig.session())
    for seed in range(3):
        await opens(rig, harness, picture(seed))
    await harness.ask()
    assert rig.engine.prompt_text().count("[An image is left out here, because you can't see images.]") == 3
    assert (await agent.origins(), await agent.counters()) == (["first"], {"image_passed_over": 3})
    assert caplog.text.count("See docs/guides/models.md") == 1
    await rig.check()


async def test_a_live_reply_is_streamed_once_although_its_image_was_refused(start_seeing):
    rig = await start_seeing(kind="vllm-completions")
    await opens(rig, harness := Chat(await rig.session(delivery="live")), SOUND)
    ask = {"model": "m", "messages": harness.history, "tools": TOOLS, "stream": True}
    chunks = await harness.agent.openai.chat.completions.create(**ask)
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == "Done."


async def test_one_500_for_the_probe_blinds_nobody(rig, agent):
    failures = [True]
    failing_on_images(500, "Internal Server Error", lambda call: failures and failures.pop())(rig.engine.eyes)
    await opens(rig, harness := Chat(agent), SOUND)
    await harness.ask()
    assert (failures, rig.engine.log[-1].images) == ([], [digest_of(SOUND)])


@pytest.mark.parametrize(
    ("kind", "refusal"),
    [
        ("vllm", "At most 3 image(s) may be provided in one prompt."),
        ("sglang", "Image count 4 exceeds limit 3 per request."),
    ],
)
async def test_images_beyond_the_engines_limit_are_notes(start_seeing, kind, refusal):
    rig = await start_seeing(kind=kind)
    failing_on_images(400, refusal, lambda call: len(call.images) > 3)(rig.engine.eyes)
    harness = Chat(agent := await rig.session())
    for seed in (0, 2, 4):
        await opens(rig, harness, picture(seed), picture(seed + 1))
    await harness.ask()
    assert rig.engine.log[-1].images == [digest_of(picture(seed)) for seed in range(3)]
    assert (await agent.origins(), await agent.counters()) == (["first"], {"image_passed_over": 3})
    await rig.check()


async def test_an_image_that_the_engine_refuses_is_a_note_and_later_ones_are_shown(rig, agent):
    too_large = picture(1)
    failing_on_images(413, "Payload Too Large", lambda call: digest_of(too_large) in call.images)(rig.engine.eyes)
    harness = Chat(agent)
    for file in (too_large, SOUND):
        await opens(rig, harness, file)
    await harness.ask()
    assert rig.engine.log[-1].images == [digest_of(SOUND)]
    assert (await agent.origins(), await agent.counters()) == (["first"], {"image_passed_over": 1})
    await rig.check()


async def test_an_image_is_shown_although_the_engine_once_refuses_its_call_for_another_cause(rig, agent):
    await opens(rig, harness := Chat(agent), SOUND)
    rig.engine.then("The adapter isn't loaded.", status=400)
    await harness.ask()
    assert (rig.engine.log[-1].images, await agent.counters()) == ([digest_of(SOUND)], {})


async def test_an_engine_that_stops_taking_the_images_of_a_stream_aborts_it(rig, agent):
    await opens(rig, harness := Chat(agent), SOUND)
    await opens(rig, harness, picture(1))
    rig.engine.eyes.most_images = 0
    assert (await agent.post(messages=harness.history, tools=TOOLS)).status_code == 502
    assert await agent.verdict() == ("aborted", "engine_failed")


async def test_a_compaction_on_an_engine_without_images_goes_on(start_seeing):
    rig = await start_seeing(kind="vllm-completions", engine_context=2000)
    agent = await rig.session(compaction={"threshold": 1200, "summary_tokens": 50, "keep_steps": 1})
    messages = [user("Hello. " * 100)]
    messages += [await agent.chat(messages), showing("Here: " * 200, SOUND)]
    await agent.chat(messages)
    assert (await agent.origins(), LEFT_OUT in rig.engine.prompt_text()) == (["first", "compaction"], True)
    await rig.check()


@pytest.mark.slow
async def test_images_past_the_thousandth_are_notes(rig, agent):
    rig.engine.eyes.most_images = 2000
    await opens(rig, harness := Chat(agent), *[picture(0, 8, 8)] * 1002)
    await opens(rig, harness, "Nothing.")
    await harness.ask()
    assert (len(rig.engine.log[-1].images), await notes_counted(agent)) == (1000, 2)
    assert await agent.origins() == ["first"]


@pytest.mark.parametrize("is_the_task", [True, False])
async def test_images_that_overflow_the_context_are_refused_by_their_headers(start_seeing, monkeypatch, is_the_task):
    rig = await start_seeing(engine_context=32_768)
    blank = encoded(PIL.Image.new("1", (5700, 5700)))
    harness = Chat(await rig.session())
    await opens(rig, harness, *[blank[:-20]] * 12)  # These are cut, and so take no room.
    await opens(rig, harness, *[blank + bytes(number) for number in range(12)])
    if is_the_task:
        harness = Chat(await rig.session())
        harness.history = [showing(*[blank + bytes(number) for number in range(12)])]
    decoded = []
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", decoded.append)
    error = (await harness.agent.post(messages=harness.history, tools=TOOLS)).json()["error"]
    assert (error["code"], decoded) == ("context_length_exceeded", [])
    assert error["message"].startswith("prompt is too long: 196608 tokens > 32768 maximum")


async def test_text_that_spells_an_unflagged_placeholder_or_a_token_without_an_embedding_stays_text(start):
    files = seeing_model().files
    tokenizer = json.loads(files.tokenizer_json)
    for token in tokenizer["added_tokens"]:
        token["special"] &= token["content"] != "<|image_pad|>"
    size = seeing_model().vocabulary.added["<think>"]
    rig = await start(
        model=model_from(replace(files, tokenizer_json=json.dumps(tokenizer).encode(), vocabulary_size=size))
    )
    agent, text = await rig.session(), "<think> <|image_pad|>"
    await agent.chat([user(text), await agent.chat([user(text)]), showing(text, SOUND)])
    prompt = rig.engine.log[-1].prompt
    assert (max(prompt) < size, prompt.count(rig.engine.eyes.pad), rig.engine.prompt_text().count(text)) == (True, 6, 2)


ODD_TEXTS = [
    *("\x00", "\ud83d", "\udc00\ud800", "\ufffe\uffff", "\x1b[31m", "\u2028\r\n", "\u202e", " ", "\\", '"', "{{ x }}"),
    *("<|image_pad|>", "<|vision_start|>", "<|video_pad|>", "<|im_end|>", "</tool_response>", "<think>", "<image>"),
]
ODD_VALUES = [
    *("1e999", "-1e-999", "9" * 5000, "9" * 30, "0." + "1" * 500, "-0", "NaN", "Infinity", "null", "{}", '""'),
    *(r'"\ud800"', r'"\u0000"', r'"\u003c|image_pad|>"', r'"\ud83d\ude00"', '{"a": 1, "a": 2}', '{"": {"items": 1}}'),
    *("[" * depth + "]" * depth for depth in (100, 127, 200, 499, 500, 940, 960, 980, 5000)),
    *('{"a":' * depth + "1" + "}" * depth for depth in (126, 300)),
]
ODD_NAMES = [
    "bash",
    "bash",
    "shell",
    "local_shell",
    "apply_patch",
    "computer",
    "edit",
    "",
    "a b",
    "é/.\\u0000",
    "x" * 999,
]
ODD_KEYS = ["cmd", "n", "input", "type", "x", "commands", "command", "timeout_ms", "items", "é"]


def odd_call(chance, writes_xml):
    name, key, value = chance.choice(ODD_NAMES), chance.choice(ODD_KEYS), chance.choice(ODD_VALUES)
    if writes_xml:
        return f"<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
    return call(name=name, arguments=chance.choice([f'{{"{key}": {value}}}'] * 4 + [value]))


def odd_reply(chance, vocabulary, writes_xml):
    """The ids of a reply. Its words may be broken characters, and may spell a placeholder letter by letter."""

    def words():
        spelled = [int(vocabulary.encode(letter)[0]) for letter in chance.choice(["<|image_pad|>", "\x00", " ", ""])]
        return spelled + [chance.randrange(256) for _ in range(chance.randrange(3))]

    def ids(text):
        return vocabulary.encode(text).tolist()

    reasoning = [*ids("Hm"), *words(), *ids("\n</think>\n\n")] if writes_xml else []
    calls = "".join(odd_call(chance, writes_xml) for _ in range(chance.randrange(3)))
    return [*reasoning, *words(), *ids(f"{calls}<|im_end|>")]


def odd_part(chance, api):
    kind = chance.randrange(5)
    if kind == 0:
        return "".join(chance.choices(ODD_TEXTS, k=3))
    if kind == 1:
        return chance.choice([*api.others, *unusable_files()])
    size = chance.choices([1, 3, 40, 700], [2, 2, 4, 1], k=2)
    mode, form = chance.choice([("RGB", "JPEG"), ("CMYK", "JPEG"), ("LA", "PNG"), ("P", "GIF"), ("RGBA", "WEBP")])
    file = bytearray(encoded(PIL.Image.new(mode, size), form))
    for _ in range(chance.choice([0, 0, 1, 5])):
        file[chance.randrange(len(file))] ^= 1 << chance.randrange(4)
    return bytes(file[: chance.choice([None, None, chance.randrange(len(file))])])


@cache
def qwen3_5():
    return model_from(replace(seeing_model().files, template=template_path("qwen3_5_think").read_text()))


STACKS = {
    "text": (tiny, "sglang", 0),
    "vision": (seeing_model, "sglang", 999),
    "two images at most": (qwen3_5, "vllm", 2),
    "no images": (seeing_model, "vllm", 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("api", HARNESSES)
async def test_whatever_the_policy_opens_or_writes_its_episode_goes_on_in_one_stream(start, api, stack):
    model, kind, most_images = STACKS[stack]
    rig = await start(model=model(), kind=kind)
    if rig.engine.eyes:
        rig.engine.eyes.most_images = most_images
    for seed in range(3):
        chance = random.Random(f"{api.route} {stack} {seed}")
        harness = api(agent := await rig.session())
        attachments = 0
        for _ in range(5):
            rig.engine.then(odd_reply(chance, rig.model.vocabulary, model is qwen3_5))
            await harness.ask()
            parts = [odd_part(chance, api) for _ in range(chance.randrange(4))]
            attachments += sum(not isinstance(part, str) for part in parts) * (len(harness.call_ids) or 1)
            harness.answer(parts)
        await harness.ask()
        notes = rig.engine.prompt_text().count(LEFT_OUT)
        assert (await agent.origins(), await notes_counted(agent)) == (["first"], notes), seed
        assert notes + len(rig.engine.log[-1].images) == attachments, seed

        # After an edit the replies are rendered from their text, and a large body is measured whole.
        harness.history[0] = user("Look around again.")
        harness.answer(["Go on.", api.others[0] | {"padding": " " * 2_000_000}])
        await harness.ask()
        assert await agent.verdict() == ("completed", None)
    await rig.check()
