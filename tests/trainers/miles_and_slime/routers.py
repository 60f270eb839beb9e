"""A real router before a stand-in for the SGLang that Miles pins. They run beside the trainer's own event loops."""

import itertools
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import urlsplit

from aiohttp import web

from recorder.threads import ServerThread
from tests.support.engine import Step
from tests.support.models import chat_model, smol_folder
from tests.support.releases import Release, SGLangRelease
from tests.support.stacks import running_router


def teachers_scores(ids):
    """Each depends on the token and on its position."""
    return [-float(token_id + 7 * position) for position, token_id in enumerate(ids)]


class Worker(SGLangRelease):
    """With the routes that a trainer calls on each of its engines when it has enough groups."""

    def _routes(self):
        async def idle(_):
            return web.json_response({"loads": []})

        return [*super()._routes(), web.get("/v1/loads", idle), web.post("/abort_request", idle)]

    async def _generate(self, request):
        body = await request.json()
        if "text" not in body:
            return await super()._generate(request)
        if not self.tokenize:
            return self._refuse("The engine has no tokenizer.", stream=False)
        scored = [[None, token_id, None] for token_id in self.tokenize(body["text"]).tolist()]
        return web.json_response({"meta_info": {"input_token_logprobs": scored}})

    def _scores(self, call):
        """The trainers ask a teacher for no new token."""
        if call.params.get("max_new_tokens") != 0:
            return super()._scores(call)
        scores = [None, *teachers_scores(call.prompt)[1:]]
        scored = [[score, token_id, None] for score, token_id in zip(scores, call.prompt, strict=True)]
        return {"meta_info": {"input_token_logprobs": scored}}

    def reset(self):
        self.log.clear()
        self.tokenize = self.vocabulary.encode
        self.serial = itertools.count(1)
        self.improvise = lambda prompt: Step()
        self.version = "1"
        self.is_slimes_build = False
        self.returns_experts = False


@asynccontextmanager
async def serving(folder, router):
    engine = Worker(chat_model(smol_folder()).vocabulary, Release("sglang", "0.5.16"))
    engine.reset()
    async with engine.serving(), running_router(router, [engine.url], folder) as url:
        engine.router_port = urlsplit(url).port
        yield engine


@contextmanager
def routed_engine(folder, router="sglang-router"):
    """Gives the engine, whose `router_port` is that of the router in front of it."""
    thread = ServerThread("engine")
    try:
        yield thread.enter(serving(folder, router))
    finally:
        thread.close()
