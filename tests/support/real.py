"""A gateway on real weights, embedded or behind a real engine, and the sessions that are audited on it."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.server.app import running_gateway
from gateway.settings import GatewaySettings
from tests.support.models import smol_folder
from tests.support.rig import Rig, assistant, user

QUESTIONS = ("Name a colour, and say what has it.", "Now a café's name in 日本語.", "And one more?")
SAMPLINGS = ({}, {"temperature": 0.7}, {"temperature": 0.7, "top_k": 20}, {"temperature": 0})


@asynccontextmanager
async def real_rig(store, model=None, **settings):
    async with AsyncExitStack() as stack:
        config = GatewaySettings(model=str(model or smol_folder()), store=store, port=0, **settings)
        rig = Rig(stack, None, store)
        rig.attach(await stack.enter_async_context(running_gateway(config)))
        yield rig


async def three_turns(agent, stream):
    messages = []
    for question in QUESTIONS:
        messages.append(user(question))
        request = {"model": "policy", "messages": messages, "max_tokens": 12}
        if stream:
            chunks = await agent.openai.chat.completions.create(**request, stream=True)
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
        else:
            text = (await agent.openai.chat.completions.create(**request)).choices[0].message.content
        messages.append(assistant(text))


async def run_sessions(rig):
    """Concurrent three-turn sessions under several samplings, every other one streamed live."""
    agents = [await rig.session(sampling=sampling, delivery="live") for sampling in SAMPLINGS]
    await asyncio.gather(*(three_turns(agent, stream=n % 2 == 1) for n, agent in enumerate(agents)))
    trajectories = await rig.trajectories()
    assert [(len(t["streams"]), len(t["turns"])) for t in trajectories] == [(1, 3)] * len(SAMPLINGS)
    return trajectories
