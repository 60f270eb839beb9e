"""A gateway in front of a release's stand-in, directly or through a real router."""

import asyncio
import contextlib
from contextlib import AsyncExitStack, asynccontextmanager

import httpx

from gateway.backends.connect import connect
from gateway.scheduler.policy import Policy
from gateway.server.app import running_gateway
from gateway.settings import GatewaySettings
from tests.support.models import ROOT, link_tokenizer, qwen3
from tests.support.processes import free_port, require_loopback_only, started
from tests.support.rig import Rig

ROUTERS = ("sglang-router", "smg", "vllm-router")
MODELS_CONTEXT = 131_072


@asynccontextmanager
async def running_router(name, engine_urls, folder, *flags):
    """Gives its address, once it has all the engines."""
    require_loopback_only()
    port, log = free_port(), folder / f"{name}.log"
    url = f"http://127.0.0.1:{port}"
    command = [ROOT / ".venvs/routers/bin/python", "-m", f"{name.replace('-', '_')}.launch_router", *flags]
    command += ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", port + 1]
    command += ["--worker-startup-check-interval", 1, "--worker-urls", *engine_urls]
    with started(command, log, env={"HOME": str(folder), "HF_HUB_OFFLINE": "1"}, cwd=folder) as process:
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            while True:
                assert process.poll() is None, log.read_text()[-4000:]
                with contextlib.suppress(httpx.TransportError):
                    if (await http.get(f"{url}/readiness")).json().get("healthy_workers") == len(engine_urls):
                        break
                await asyncio.sleep(0.05)
        yield url


class Stacks:
    """Starts the parts of a deployment, and ends them with the test."""

    def __init__(self, stack, folder):
        self._stack, self._folder = stack, folder

    async def engine(self, release, model=qwen3, **details):
        """Its `stack` stops it, and `restart` serves it again on the same port."""
        engine = release.engine(model().vocabulary, **details)
        engine.stack = await self._stack.enter_async_context(AsyncExitStack())
        await engine.stack.enter_async_context(engine.serving(free_port()))
        return engine

    async def restart(self, engine):
        await engine.stack.enter_async_context(engine.serving(int(engine.url.rpartition(":")[2])))

    async def router(self, name, *engines, flags=()):
        urls = [engine.url for engine in engines]
        return await self._stack.enter_async_context(running_router(name, urls, self._folder, *flags))

    async def gateway(self, engine, url=None, model=None):
        """A rig for a model of 128k, in front of `url` or else of the engine itself."""
        model, store, url = model or qwen3(), self._folder / "tape", url or engine.url
        link_tokenizer(store, model)
        settings = GatewaySettings(model=model.files.name, store=store, port=0, context_length=MODELS_CONTEXT)
        policy = Policy(model, settings)
        self._stack.push_async_callback(policy.close)
        await policy.add_engine(url, await connect(url, None, 60))
        rig = Rig(self._stack, engine, store, model)
        rig.attach(await self._stack.enter_async_context(running_gateway(settings, policy)))
        rig.policy = policy
        return rig
