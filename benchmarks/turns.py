"""CPU time for a turn, beside a bare relay and a peer. Sessions go in step, so each round has its own cost."""

import asyncio
from bisect import bisect
from dataclasses import dataclass, field
from itertools import islice, product
from statistics import fmean

import msgspec
from matplotlib import pyplot

from benchmarks.engine import assert_exact
from benchmarks.stage import stage
from benchmarks.workload import Chat, Messages, MovingMarker, Responses, pieces
from gateway.limits import SMALL_BODY_BYTES
from tests.support.models import ROOT

SESSIONS, TURNS, LONG_TURNS = 16, 50, 500


@dataclass
class Run:
    """For each round: milliseconds a turn, the same for the relay, the mean prompt's length, and the largest body."""

    sessions: list
    costs: list = field(default_factory=list)
    relays: list = field(default_factory=list)
    lengths: list = field(default_factory=list)
    body_bytes: list = field(default_factory=list)
    log: set = field(default_factory=set)

    def summary(self, rounds=slice(None)):
        cost, relay = fmean(self.costs[rounds]), fmean(self.relays[rounds])
        return f"{cost:.2f} ms a turn, {cost / relay:.2f} relays of {relay:.2f} ms"


def texts(turns, sessions=SESSIONS):
    source = pieces(1000)
    return next(source) + next(source), [list(islice(source, sessions)) for _ in range(turns)]


async def converse(on, server, sessions, text, api=Chat, stream=False, relay=None):
    """After each round the relay gets the same requests, so that both are measured under the same load."""
    (system, rounds), run = text, Run(sessions)
    conversations = [api(system, f"Mend bug {number}.", stream) for number in range(len(sessions))]

    async def timed(server, calls, costs):
        before, answers = server.cpu_ms(), await asyncio.gather(*calls)
        costs.append((server.cpu_ms() - before) / len(answers))
        return answers

    for results in rounds:
        bodies = [msgspec.json.encode(conversation.body) for conversation in conversations]
        run.body_bytes.append(max(map(len, bodies)))
        calls = (
            on.call(f"{session['base_url']}/{api.route}", body, Authorization=f"Bearer {session['api_key']}")
            for session, body in zip(sessions, bodies, strict=True)
        )
        for conversation, *news in zip(conversations, await timed(server, calls, run.costs), results, strict=True):
            conversation.add(*news)
        prompts = (await on.engine_log())[-len(sessions) :]
        run.log |= {checksum for checksum, _ in prompts}
        run.lengths.append(round(fmean(length for _, length in prompts)))
        if relay:
            await timed(relay, (on.call(f"{relay.url}/{run.lengths[-1]}", body) for body in bodies), run.relays)
    return run


async def through_gateway(on, gateway, text, *how, side_call=False, **settings):
    sessions = [await on.json(f"{gateway.url}/sessions", settings) for _ in text[1][0]]
    for session in sessions if side_call else ():
        body = {"messages": [{"role": "user", "content": "Give this work a title."}]}
        await on.call(f"{session['base_url']}/{Chat.route}", body, Authorization=f"Bearer {session['api_key']}")
    side_calls = await on.engine_log()
    run = await converse(on, gateway, sessions, text, *how)
    run.log |= {checksum for checksum, _ in side_calls}
    return run


async def check(on, gateway, run):
    for session in run.sessions:
        assert_exact(trajectory := await on.trajectory(gateway, session), run.log)
        (main,) = [stream for stream in trajectory.streams if stream.purpose == "main"]
        assert len(main.turn_ids) == len(run.costs)
        assert not trajectory.counters.get("template_drift")


async def measured(on, relay, text, api=Chat, stream=False, flags=(), side_call=False):
    """Each run has a new gateway, to whose tokenizer all the text is new."""
    async with on.gateway(*flags) as gateway:
        run = await through_gateway(on, gateway, text, api, stream, relay, side_call=side_call)
        await check(on, gateway, run)
    return run


async def main():
    text = texts(TURNS)
    async with stage() as on, on.script("relay", on.engine.url) as relay:
        for api, stream in product((Chat, Responses, Messages), (False, True)):
            print(f"{api.__name__}{', streamed' * stream}:", (await measured(on, relay, text, api, stream)).summary())
        print("Chat, --no-fsync:", (await measured(on, relay, text, flags=["--no-fsync"])).summary())
        print("Chat, after a side call:", (await measured(on, relay, text, side_call=True)).summary())
        print("Messages, with a moving cache marker:", (await measured(on, relay, text, MovingMarker)).summary())
        long_text = texts(LONG_TURNS, 2)
        for api, side_call in ((MovingMarker, False), (Chat, True), (Chat, False)):
            long = await measured(on, relay, long_text, api, side_call=side_call)
            name = f"{api.__name__}, after a side call," if side_call else api.__name__
            last_small = bisect(long.body_bytes, SMALL_BODY_BYTES)
            for end in sorted({last_small, LONG_TURNS}):
                rounds = slice(end - 20, end)
                size = f"{fmean(long.lengths[rounds]):,.0f} tokens and {fmean(long.body_bytes[rounds]) / 1e6:.1f} MB"
                print(f"{name} at {size}:", long.summary(rounds))
        async with on.script("peer", on.engine.url) as server:
            sessions = [{"base_url": f"{server.url}/v1", "api_key": f"s{number}"} for number in range(SESSIONS)]
            peer = await converse(on, server, sessions, text, relay=relay)
        print("agentcore-rl-toolkit:", peer.summary())
    draw(
        {"agentcore-rl-toolkit": peer.costs, "Tokentape": long.costs, "bare relay": long.relays},
        long,
        ROOT / "docs/images/cost.svg",
    )


def draw(runs, long, path):
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panel = pyplot.subplots(figsize=(7, 3), layout="constrained")
    for name, costs in runs.items():
        starts = range(0, len(costs), 10)
        lengths = [fmean(long.lengths[at : at + 10]) / 1000 for at in starts]
        panel.plot(lengths, [fmean(costs[at : at + 10]) for at in starts], ".-", label=name)
    panel.set(xlabel="history, thousands of tokens", ylabel="CPU ms a turn", yscale="log")
    panel.yaxis.set_major_formatter("{x:g}")
    panel.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
