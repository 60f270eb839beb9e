"""An instant engine in SGLang's wire format. Its reply follows from the prompt's checksum, which it logs."""

import argparse
import asyncio
import base64
import zlib

import msgspec
import numpy as np
import uvloop
from aiohttp import web

from benchmarks.workload import replies

EXPERT_SHAPE = (48, 8)


class Call(msgspec.Struct):
    input_ids: list[int]
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0


def checksum(ids):
    return zlib.crc32(np.asarray(ids, "<i4"))


def assert_exact(trajectory, log):
    """The trained tokens are the engine's answers to exactly the ids before them, each in one stream."""
    trained_in = {turn_id: stream for stream in reversed(trajectory.streams) for turn_id in stream.turn_ids}
    trained = sum(stream.loss_mask.sum() for stream in trajectory.streams)
    assert trained == sum(turn.end - turn.start for turn in trajectory.turns)
    for turn in trajectory.turns:
        stream = trained_in[turn.id]
        prompt, sampled = checksum(stream.token_ids[: turn.start]), slice(turn.start, turn.end)
        assert prompt in log
        assert stream.loss_mask[sampled].all()
        assert (stream.token_ids[sampled].tolist(), stream.logprobs[sampled].tolist()) == replies()[prompt % 256]


def app(delay):
    log, decode = [], msgspec.json.Decoder(Call).decode
    scored = [msgspec.Raw(msgspec.json.encode([(p, i, None) for i, p in zip(*r, strict=True)])) for r in replies()]

    async def generate(request):
        call = decode(await request.read())
        log.append((prompt := checksum(call.input_ids), len(call.input_ids)))
        ids = replies()[prompt % 256][0]
        meta = {
            "prompt_tokens": len(call.input_ids),
            "completion_tokens": len(ids),
            "finish_reason": {"type": "stop"},
            "output_token_logprobs": scored[prompt % 256],
            "weight_versions": [{"version": "1", "start": 0, "end": len(ids)}],
        }
        if call.return_routed_experts:
            positions = len(call.input_ids) + len(ids) - 1 - call.routed_experts_start_len
            routes = np.random.default_rng(prompt).integers(128, size=(positions, *EXPERT_SHAPE), dtype="<i4")
            meta["routed_experts"] = base64.b64encode(routes).decode()
        await asyncio.sleep(delay if len(call.input_ids) > 16 else 0)  # The gateway's probes are shorter.
        return web.Response(body=msgspec.json.encode({"output_ids": ids, "meta_info": meta}))

    return app_around(generate, log)


def app_around(generate, log):
    """An engine's other routes. /log gives what has been added to `log` since it was last asked."""

    async def describe(_):
        return web.json_response({"data": [{"id": "instant", "owned_by": "sglang"}]})

    async def hand_over_log(_):
        checksums, log[:] = log[:], []
        return web.json_response(checksums)

    made = web.Application(client_max_size=1 << 28)
    made.add_routes([web.post("/generate", generate), web.get("/log", hand_over_log)])
    made.add_routes([web.get("/v1/models", describe), web.get("/health", describe)])
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    parser.add_argument("delay", type=float)
    given = parser.parse_args()
    web.run_app(app(given.delay), host="127.0.0.1", port=given.port, backlog=4096, loop=uvloop.new_event_loop())
