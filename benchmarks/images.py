"""Sessions of 50 turns with a screenshot each: CPU time beside a relay's, and what store and memory follow."""

import asyncio
import json
import shutil
from itertools import islice
from statistics import fmean

import msgspec
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from benchmarks.footprint import disk
from benchmarks.stage import stage
from benchmarks.turns import Run
from benchmarks.workload import pieces
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, qwen3_folder, template_path
from tests.support.promises import assert_exact_and_once
from tests.support.vision import Eyes, encoded, showing, write_processor

SESSIONS, TURNS = 4, 50
MB = 1e6


def screenshots(count):
    """PNG files of 1280x800, each of which shows other source code in two columns."""
    font, files = PIL.ImageFont.load_default(14), []
    for text in islice(pieces(1500), count):
        screen, lines = PIL.Image.new("RGB", (1280, 800), "white"), [line[:80] for line in text.splitlines() if line]
        for column, colour in enumerate(("black", "navy")):
            PIL.ImageDraw.Draw(screen).text((640 * column, 0), "\n".join(lines[45 * column :][:45]), colour, font)
        files.append(encoded(screen))
    return files


def seeing_folder(parent):
    """Qwen3-VL's vocabulary, template and processor."""
    folder = shutil.copytree(qwen3_folder(), parent / "seeing")
    shutil.copyfile(template_path("qwen3_vl"), folder / "chat_template.jinja")
    write_processor(folder, "qwen3_vl")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_vl", "vision_config": {}}))
    return folder


async def converse(on, gateway, relay, engine, screens):
    """Each session replays all its screenshots. After each round the relay gets the same requests."""
    run = Run([await on.json(f"{gateway.url}/sessions", {}) for _ in screens])
    histories, sent = [[] for _ in screens], 0

    async def timed(server, calls, costs):
        before, answers = server.cpu_ms(), await asyncio.gather(*calls)
        costs.append((server.cpu_ms() - before) / len(answers))
        return answers

    for files in zip(*screens, strict=True):
        for history, file in zip(histories, files, strict=True):
            history.append(showing("The click is done.\nThis is the screen now.", file))
        bodies = [msgspec.json.encode({"model": "policy", "messages": history}) for history in histories]
        sent += sum(map(len, bodies))
        calls = (
            on.call(f"{session['base_url']}/chat/completions", body, Authorization=f"Bearer {session['api_key']}")
            for session, body in zip(run.sessions, bodies, strict=True)
        )
        for history, answer in zip(histories, await timed(gateway, calls, run.costs), strict=True):
            history.append(msgspec.json.decode(answer)["choices"][0]["message"])
        last = engine.log[-1].body
        folded = len(last.get("input_ids") or last["token_ids"])
        await timed(relay, (on.call(f"{relay.url}/{folded}/with-images", body) for body in bodies), run.relays)
        for call in engine.log:
            call.body = {}  # With every image of every call, the log would take gigabytes.
    return run, sent


async def measure(on, relay, folder, kind, batches):
    """The batches run one after another on one gateway, and their sessions stay open."""
    model = chat_model(folder)
    engine = ScriptedEngine(model.vocabulary, kind, 300_000)
    engine.eyes = Eyes(model)
    async with engine.serving(), on.gateway(model=folder, engine=engine) as gateway:
        memory, store = await gateway.settled_memory(), disk(gateway)
        for screens in batches:
            run, sent = await converse(on, gateway, relay, engine, screens)
            await check(on, gateway, engine, run)
            more_memory = await gateway.settled_memory() - memory
            more_store = disk(gateway) - store
            memory += more_memory
            store += more_store
            distinct = {file for files in screens for file in files}
            print(f"{kind}, {len(distinct)} distinct screenshots: {run.summary()}")
            print(f"  The first ten turns: {run.summary(slice(10))}. The last ten: {run.summary(slice(-10, None))}")
            print(
                f"  {sent / MB:,.0f} MB of requests and {sum(map(len, distinct)) / MB:.1f} MB of distinct files. "
                f"The store grew by {more_store / MB:.1f} MB, and the memory by {more_memory / MB:.1f} MB"
            )


async def check(on, gateway, engine, run):
    trajectories = [await on.json(f"{gateway.url}/sessions/{session['id']}") for session in run.sessions]
    assert [len(trajectory["streams"]) for trajectory in trajectories] == [1] * SESSIONS
    assert_exact_and_once(engine.log, trajectories)
    engine.log.clear()


async def main():
    files = screenshots((SESSIONS + 1) * TURNS)
    shared, *own = (files[start : start + TURNS] for start in range(0, len(files), TURNS))
    print(f"A screenshot has {fmean(map(len, files)) / 1000:.0f} KB.")
    async with stage() as on, on.script("relay", on.engine.url) as relay:
        folder = seeing_folder(on.folder)
        await measure(on, relay, folder, "vllm", [[shared] * SESSIONS, own])
        await measure(on, relay, folder, "sglang", [own])
