"""Memory and disk for each token."""

import json
import shutil

from benchmarks.engine import EXPERT_SHAPE
from benchmarks.stage import stage
from benchmarks.turns import TURNS, check, texts, through_gateway
from tests.support.models import qwen3_folder


async def grown(on, gateway, text, **settings):
    """The sessions, still open; their tokens; and the growth of the gateway's memory."""
    before = await gateway.settled_memory()
    run = await through_gateway(on, gateway, text, **settings)
    return run, len(run.sessions) * run.lengths[-1], await gateway.settled_memory() - before


async def finish(on, gateway, run):
    for session in run.sessions:
        await on.json(f"{gateway.url}/sessions/{session['id']}/finish", {"reward": 1})


def disk(gateway):
    return sum(path.stat().st_size for path in gateway.store.glob("shard-*"))


async def main():
    async with stage() as on:
        for sessions, turns in ((64, TURNS), (6, TURNS * 10)):
            async with on.gateway() as gateway:
                run, tokens, growth = await grown(on, gateway, texts(turns, sessions))
                print(
                    f"{sessions} open sessions, {tokens:,} tokens: {growth / tokens:.1f} bytes of memory a token, "
                    f"{disk(gateway) / tokens:.1f} of store"
                )
                await check(on, gateway, run)
        await with_routed_experts(on)


async def with_routed_experts(on):
    model = shutil.copytree(qwen3_folder(), on.folder / "moe")
    layers, picked = EXPERT_SHAPE
    (model / "config.json").write_text(json.dumps({"num_hidden_layers": layers, "num_experts_per_tok": picked}))
    async with on.gateway(model=model) as gateway:
        before = await gateway.settled_memory()
        async with on.polling(gateway) as waits:
            run, tokens, busy_growth = await grown(on, gateway, texts(40, 64), routed_experts=True)
        growth = await gateway.settled_memory() - before  # While it is polled, a gateway isn't at rest.
        async with on.polling(gateway) as later_waits:
            await finish(on, gateway, run)
        left = await gateway.settled_memory() - before
        print(
            f"64 sessions of {run.lengths[-1]:,} tokens with routes of {layers * picked * 2} bytes a token: "
            f"{growth / tokens:.0f} bytes of memory a token at rest and {busy_growth / tokens:.0f} while polled, "
            f"{disk(gateway) / tokens:.0f} of store, "
            f"and {left / tokens:.0f} of memory after the finish"
        )
        print(" ", await on.stalls(gateway, waits + later_waits))
