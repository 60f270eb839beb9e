"""The least that any gateway does for a turn: parse the request, post the ids, return a constant."""

import random
import sys
from functools import lru_cache

import aiohttp
import orjson
from aiohttp import web

port, engine = sys.argv[1:]
IDS = [int(151_000 ** random.random() ** 0.6) for _ in range(1_000_000)]  # As many digits as Qwen's on source code.


@lru_cache(maxsize=1)
def history(tokens):
    return IDS[:tokens]


async def turn(request):
    orjson.loads(await request.read())
    return await pass_on(request)


async def turn_with_images(request):
    messages = orjson.loads(await request.read())["messages"]
    urls = [message["content"][-1]["image_url"]["url"] for message in messages if message["role"] == "user"]
    return await pass_on(request, image_data=urls)


async def pass_on(request, **fields):
    body = orjson.dumps({"input_ids": history(int(request.match_info["tokens"])), **fields})
    async with request.app["http"].post(f"{engine}/generate", data=body) as response:
        await response.read()
    return web.Response(body=b"{}")


async def health(_):
    return web.Response()


async def relay():
    app = web.Application(client_max_size=1 << 26)
    app["http"] = aiohttp.ClientSession()
    app.add_routes([web.post("/{tokens}", turn), web.post("/{tokens}/with-images", turn_with_images)])
    app.add_routes([web.get("/health", health)])
    return app


web.run_app(relay(), host="127.0.0.1", port=int(port), access_log=None)
