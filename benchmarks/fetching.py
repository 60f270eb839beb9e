"""What it costs the gateway to send a session, in each form."""

from statistics import fmean

import numpy as np
import safetensors.numpy

from benchmarks.engine import assert_exact
from benchmarks.stage import stage
from benchmarks.turns import TURNS, Chat, texts, through_gateway
from benchmarks.workload import pieces
from recorder.encoding import SAFETENSORS, TURNS_FORM, trajectory_json

FORMS = {"the Recorder's form": TURNS_FORM, "safetensors": SAFETENSORS, "JSON": "application/json"}


async def download(on, gateway, session, accept):
    """Gives the number of bytes, which aren't kept."""
    async with on.http.get(f"{gateway.url}/sessions/{session['id']}", headers={"Accept": accept}) as answer:
        answer.raise_for_status()
        return sum([len(piece) async for piece in answer.content.iter_any()])


async def check_forms(on, gateway, session, log):
    """The Recorder's form is exact, and the other two say the same."""
    url = f"{gateway.url}/sessions/{session['id']}"
    await on.json(f"{url}/finish", {"reward": 1})  # From here on nothing changes between two fetches.
    assert_exact(trajectory := await on.trajectory(gateway, session), log)
    arrays = safetensors.numpy.load(await on.call(url, Accept=SAFETENSORS))
    for index, stream in enumerate(trajectory.streams):
        for name in "token_ids", "loss_mask", "logprobs":
            assert np.array_equal(arrays[f"streams.{index}.{name}"], getattr(stream, name))
    assert await on.call(url) == trajectory_json(trajectory)


async def long_sessions(on, gateway, relay):
    usual = await through_gateway(on, gateway, texts(TURNS), Chat, False, relay)
    for run in (usual, await through_gateway(on, gateway, texts(TURNS * 10, 1))):
        for session in run.sessions:
            await check_forms(on, gateway, session, run.log)
        for name, accept in FORMS.items():
            before = gateway.cpu_ms()
            for session in run.sessions * 3:
                await download(on, gateway, session, accept)
            cost = (gateway.cpu_ms() - before) / (len(run.sessions) * 3)
            print(f"{run.lengths[-1]:,} tokens as {name}: {cost:.1f} ms, {cost / fmean(usual.relays):.1f} relay turns")


async def siblings(on, gateway, count):
    session = await on.json(f"{gateway.url}/sessions", {})
    body = Chat(next(pieces(64_000)), "Mend the bug.", stream=False).body | {"n": 20}
    for _ in range(count // 20):
        await on.call(f"{session['base_url']}/{Chat.route}", body, Authorization=f"Bearer {session['api_key']}")
    for name, accept in FORMS.items():
        await gateway.settled_memory()
        with gateway.peak_growth() as growth:
            size = await download(on, gateway, session, accept)
        print(f"{count} siblings as {name}: {size / 1e6:.1f} MB sent, with {growth[0] / 1e6:.0f} MB of memory")
    await check_forms(on, gateway, session, {checksum for checksum, _ in await on.engine_log()})


async def main():
    async with stage() as on, on.script("relay", on.engine.url) as relay, on.gateway() as gateway:
        await long_sessions(on, gateway, relay)
        for count in (40, 400):
            await siblings(on, gateway, count)
