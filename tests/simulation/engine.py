"""An engine that says what the last cue in its prompt asks for, and that can be away in each way that real ones are."""

import asyncio
import re
import time
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager

from tests.support.engine import ScriptedEngine, Step
from tests.support.models import chat_model, tiny_folder
from tests.support.processes import free_port

END = "<|im_end|>"
REPLIES = {
    "call": '<tool_call>\n{"name": "bash", "arguments": {"cmd": "ls"}}\n</tool_call>' + END,
    "malformed": "<tool_call>\nbroken\n</tool_call>" + END,
    "unknown": '<tool_call>\n{"name": "nope", "arguments": {}}\n</tool_call>' + END,
    "misnamed": '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>' + END,
    "long": " ".join(map(str, range(100))),
    "loop": " and" * 100,
}
SAMPLING_SECONDS = 0.03


class CuedEngine(ScriptedEngine):
    """`[[poison]]` draws a 500 and `[[endless]]` is never answered. Any other cue names a reply, or gets plain text.

    It knows a session by the sticky key, which is the session's id as long as that has no group.
    """

    def __init__(self):
        super().__init__(chat_model(tiny_folder()).vocabulary)
        self.log = deque(maxlen=1)
        self.failed_at = {}
        """When it first answered each session with a 500."""
        self.answered_at = {}
        """When it last sent each session a reply."""
        self._port = free_port()
        self._listening = AsyncExitStack()

    async def __aenter__(self):
        await self._listening.enter_async_context(self.serving(self._port))
        return self

    async def __aexit__(self, *_):
        await self._listening.aclose()

    @asynccontextmanager
    async def away(self, how):
        """`how` is "refused", "frozen", or the status that a router in front of it answers on every route."""
        if how == "refused":
            await self.__aexit__()
        elif how == "frozen":
            self.thawed.clear()
        else:
            self.failing_with = how
        yield
        self.failing_with = None
        self.thawed.set()
        if how == "refused":
            await self.__aenter__()

    def next_step(self, call):
        cues = re.findall(r"\[\[(\w+)\]\]", self.vocabulary.decode(call.prompt[-40:]))
        cue = cues[-1] if cues else "text"
        if cue == "poison":
            self.failed_at.setdefault(call.headers["X-Session-ID"], time.monotonic())
            return Step("This request breaks the sampler.", status=500)
        sampled = asyncio.Event()
        if cue != "endless":
            asyncio.get_running_loop().call_later(SAMPLING_SECONDS, sampled.set)
        return Step(REPLIES.get(cue, f"Reply {next(self.serial)}.{END}"), gate=sampled)

    async def _generate(self, request):
        response = await super()._generate(request)
        await self.thawed.wait()  # A freeze also holds the replies that were being sampled.
        self.answered_at[request.headers.get("X-Session-ID")] = time.monotonic()
        return response
