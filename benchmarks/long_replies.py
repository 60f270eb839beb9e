"""CPU time for one long reply, sent after its commit or live."""

from itertools import product

from benchmarks.engine import checksum
from benchmarks.long_engine import LONGEST_REPLY, reply
from benchmarks.stage import stage

REPEATS = 3


async def cost_of(on, gateway, engine, delivery, tokens):
    session = await on.json(f"{gateway.url}/sessions", {"delivery": delivery})
    body = {"messages": [{"role": "user", "content": "Write it all out."}], "max_tokens": tokens, "stream": True}
    await on.engine_log(engine)
    before = gateway.cpu_ms()
    await on.call(f"{session['base_url']}/chat/completions", body, Authorization=f"Bearer {session['api_key']}")
    cost = gateway.cpu_ms() - before

    (stream,) = (await on.trajectory(gateway, session)).streams
    ids, logprobs = reply()
    assert stream.token_ids[stream.loss_mask == 1].tolist() == ids[:tokens]
    assert stream.logprobs[stream.loss_mask == 1].tolist() == logprobs[:tokens]
    log = await on.engine_log(engine)
    assert log == [[checksum(stream.token_ids[:length]), length] for _, length in log] != []
    return cost


async def main():
    async with stage() as on, on.script("long_engine", "") as engine, on.gateway(engine=engine) as gateway:
        for delivery, tokens in product(("committed", "live"), (800, 8000, 20_000, LONGEST_REPLY)):
            cost = min([await cost_of(on, gateway, engine, delivery, tokens) for _ in range(REPEATS)])
            print(f"{tokens:,} tokens, {delivery}: {cost:.0f} ms, {cost * 1000 / tokens:.1f} microseconds a token")
