"""Whether costs grow faster than their job: histories that are edited, sub-agents, and images."""

from statistics import fmean

import msgspec
import PIL.Image

from benchmarks.images import screenshots, seeing_folder
from benchmarks.stage import stage
from benchmarks.workload import Chat, pieces
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model
from tests.support.vision import Eyes, encoded, showing

KEPT_RESULTS = 5


def elided(history, turn):
    old = [message for message in history if message["role"] == "tool"][:-KEPT_RESULTS]
    if old:
        old[-1]["content"] = "[The output is omitted.]"


def elided_with_new_ids(history, turn):
    elided(history, turn)
    for number, (reply, result) in enumerate(zip(history[2::2], history[3::2], strict=True)):
        reply["tool_calls"][0]["id"] = result["tool_call_id"] = f"call_{turn}_{number}"


def with_a_clock(history, turn):
    history[0]["content"] = f"It is minute {turn}."


async def post(on, gateway, session, body, **headers):
    """The answer, the gateway's milliseconds for it, and the size of the body."""
    body, before = msgspec.json.encode(body), gateway.cpu_ms()
    url = f"{session['base_url']}/chat/completions"
    answer = await on.call(url, body, Authorization=f"Bearer {session['api_key']}", **headers)
    return answer, gateway.cpu_ms() - before, len(body)


def print_growth(name, costs, sizes, ends):
    figures = []
    for end in ends:
        cost, size = fmean(costs[end - 5 : end]), fmean(sizes[end - 5 : end])
        figures.append(f"{cost:.1f} ms for {size / 1e6:.2f} MB at turn {end} ({sum(costs[:end]) / 1000:.1f} s so far)")
    print(f"{name}: {', '.join(figures)}")


async def edits(on):
    for edit in (elided, elided_with_new_ids, with_a_clock):
        async with on.gateway() as gateway:
            session, results = await on.json(f"{gateway.url}/sessions", {}), pieces(200)
            conversation, costs, sizes = Chat("Be brief.", "Mend the bug.", False), [], []
            for turn in range(400):
                edit(conversation.history, turn)
                answer, cost, size = await post(on, gateway, session, conversation.body)
                conversation.add(answer, next(results))
                costs.append(cost)
                sizes.append(size)
        print_growth(edit.__name__, costs, sizes, (50, 200, 400))


async def finishes(on):
    async with on.gateway() as gateway:
        for turns in (150, 1500):
            session = await on.json(f"{gateway.url}/sessions", {})
            await post(on, gateway, session, Chat("Be brief.", "Delegate.", False).body)
            conversation = Chat("Be brief.", "Mend the bug.", False)
            for _ in range(turns):
                answer, *_ = await post(on, gateway, session, conversation.body, **{"x-openai-subagent": "worker"})
                conversation.add(answer, "Done.")
            before = gateway.cpu_ms()
            await on.json(f"{gateway.url}/sessions/{session['id']}/finish", {"reward": 1})
            print(f"A finish after {turns} turns of a sub-agent: {gateway.cpu_ms() - before:.1f} ms")


async def images(on):
    folder = seeing_folder(on.folder)
    model, files = chat_model(folder), screenshots(200)
    for kind in ("sglang", "vllm"):
        engine = ScriptedEngine(model.vocabulary, kind, 300_000)
        engine.eyes = Eyes(model)
        async with engine.serving(), on.gateway(model=folder, engine=engine) as gateway:
            session = await on.json(f"{gateway.url}/sessions", {})
            history, costs, sizes = [], [], []
            for file in files:
                history.append(showing("This is the screen now.", file))
                answer, cost, size = await post(on, gateway, session, {"messages": history})
                history.append(msgspec.json.decode(answer)["choices"][0]["message"])
                engine.log.clear()
                costs.append(cost)
                sizes.append(size)
        print_growth(f"Screenshots, {kind}", costs, sizes, (20, 200))


async def blank_images(on):
    folder = seeing_folder(on.folder / "blank")
    engine = ScriptedEngine(chat_model(folder).vocabulary, "sglang", 32_768)
    files = [encoded(PIL.Image.new("1", (5700, 5700 - number))) for number in range(12)]
    async with engine.serving(), on.gateway(model=folder, engine=engine) as gateway:
        session = await on.json(f"{gateway.url}/sessions", {})
        headers, before = {"Authorization": f"Bearer {session['api_key']}"}, gateway.cpu_ms()
        with gateway.peak_growth() as growth:
            url = f"{session['base_url']}/chat/completions"
            async with on.http.post(url, json={"messages": [showing(*files)]}, headers=headers) as answer:
                assert (await answer.json())["error"]["code"] == "context_length_exceeded"
        print(f"Twelve blank images that overflow: {gateway.cpu_ms() - before:.0f} ms and {growth[0] / 1e6:.0f} MB")


async def main():
    async with stage() as on:
        for part in (edits, finishes, images, blank_images):
            await part(on)
