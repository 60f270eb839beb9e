"""An instant engine with one endless reply. As in SGLang by default, each event of a stream repeats all before it."""

import random
import sys
from functools import cache

import msgspec
import uvloop
from aiohttp import web

from benchmarks.engine import app_around, checksum
from benchmarks.workload import pieces
from tests.support.models import qwen3

LONGEST_REPLY = 80_000


@cache
def reply():
    """Its ids and their logprobs."""
    chance = random.Random(0)
    ids = qwen3().vocabulary.encode(next(pieces(LONGEST_REPLY + 1000))).tolist()
    return ids, [-chance.expovariate(2) for _ in ids]


def app():
    log = []
    ids, logprobs = reply()
    scored = [(logprob, token_id, None) for token_id, logprob in zip(ids, logprobs, strict=True)]
    opening = qwen3().vocabulary.encode("<|im_start|>assistant\n").tolist()

    async def generate(request):
        call = msgspec.json.decode(await request.read())
        prompt, params = call["input_ids"], call["sampling_params"]
        log.append((checksum(prompt), len(prompt)))
        start = prompt[::-1].index(opening[0]) + 1 - len(opening) if opening[0] in prompt else 0
        wanted = params["max_new_tokens"]

        def event(count):
            meta = {"completion_tokens": count, "output_token_logprobs": scored[start : start + count]}
            if count == wanted:
                meta["finish_reason"] = {"type": "length"}
                meta["weight_versions"] = [{"version": "1", "start": 0, "end": count}]
            return msgspec.json.encode({"output_ids": ids[start : start + count], "meta_info": meta})

        if not call["stream"]:
            return web.Response(body=event(wanted))
        response = web.StreamResponse()
        await response.prepare(request)
        for count in (*range(1, wanted, params.get("stream_interval", 1)), wanted):
            await response.write(b"data: %s\n\n" % event(count))
        await response.write(b"data: [DONE]\n\n")
        return response

    return app_around(generate, log)


if __name__ == "__main__":
    web.run_app(app(), host="127.0.0.1", port=int(sys.argv[1]), loop=uvloop.new_event_loop())
