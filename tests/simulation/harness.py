"""One episode's harness. It keeps a diary of what happened to it, from which the true cause of its end is read."""

import asyncio
import contextlib
import time
from urllib.parse import urlsplit

import aiohttp

from tests.simulation.cluster import Span
from tests.support.rig import TOOLS, results, user

TIMEOUT_SECONDS = 3
COMPACTION = {"x-codex-turn-metadata": '{"request_kind": "compaction"}'}


class RequestFailed(Exception):
    """`how` is a status, "busy", "timeout" or "connection"."""

    def __init__(self, how, wait):
        super().__init__(how)
        self.how, self.wait = how, wait


class Harness:
    def __init__(self, cluster, session, chance):
        self.cluster, self.session, self.chance = cluster, session, chance
        self.port = urlsplit(session.base_url).port
        self.timeout = chance.choice([None, None, TIMEOUT_SECONDS])
        self.reconnects = chance.random() < 0.3
        self.is_quiet = chance.random() < 0.5
        """It swallows a request's failure, and its episode is scored 0."""
        self.history = []
        self.background = []

        self.life = Span()
        """It ends when the agent does. The scoring comes after."""
        self.waits = []
        self.reached_at = self.life.began
        """When a request of its conversation last reached the gateway and ended there."""
        self.asked_at = self.life.began
        self.failure = None
        self.strays = []
        self.is_obstructing_itself = False
        self.forged = None

    async def play(self, part):
        try:
            return await part(self)
        except RequestFailed as failure:
            self.failure = failure
            if not self.is_quiet:
                raise
            return 0
        finally:
            await self.clear_up()
            self.life.end()

    async def clear_up(self):
        """End what the policy left running, as a runner does."""
        for task in self.background:
            task.cancel()
        await asyncio.gather(*self.background, return_exceptions=True)

    def was_answered_in(self, wait):
        return self.cluster.engine.answered_at.get(self.session.id, 0) > wait.began

    @property
    def last_reply_made_a_call(self):
        return bool(self.history and self.history[-1].get("tool_calls"))

    def continued(self, cue, padding=""):
        text = f"{padding}[[{cue}]]"
        return self.history + (results(self.history[-1], text) if self.last_reply_made_a_call else [user(text)])

    async def turn(self, cue, padding="", **fields):
        """Take a turn of the main conversation, and give the reply."""
        messages = self.continued(cue, padding)
        reply = await self._request({"messages": messages, "tools": TOOLS, **fields})
        self.history = [*messages, reply]
        return reply

    async def compact(self, cue):
        summary = await self._request({"messages": self.continued(cue, "Sum up. ")}, COMPACTION)
        self.history = [user(summary["content"])]

    async def ask_a_judge(self, **fields):
        await self._request({"messages": [user("Judge this.")], "model": "judge", **fields})

    async def use_a_tool(self):
        await asyncio.sleep(self.chance.uniform(0, 0.25))

    async def work(self):
        for _ in range(self.chance.randint(1, 3)):
            await self.turn("call")
            await self.use_a_tool()

    async def stray(self, cue, seconds=None, **fields):
        """Send a request of the policy's own, with the key that it found, and hang up after `seconds`."""
        labels = [{"x-tokentape-purpose": purpose} for purpose in ("main", "side_call", "subagent")]
        headers = self.chance.choice([{}, {}, COMPACTION, *labels])
        tools = self.chance.choice([[], TOOLS])
        body = {"messages": [user(f"Stray {len(self.strays)}. [[{cue}]]")], "tools": tools, **fields}
        self.strays.append(span := Span())
        try:
            with contextlib.suppress(RequestFailed):
                await self.post(body, headers, seconds)
        finally:
            span.end()

    async def stall_an_upload(self):
        address = urlsplit(self.session.base_url)
        head = f"POST {address.path}/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\n"
        head += f"x-api-key: {self.session.api_key}\r\nContent-Length: 1000000\r\n\r\n"
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        with contextlib.closing(writer):
            writer.write(head.encode() + b" " * self.chance.choice([1, 100_000]))
            await reader.read()

    def leave_running(self, work):
        self.background.append(asyncio.create_task(work))

    async def post(self, body, headers, seconds):
        url, wait = f"{self.session.base_url}/chat/completions", Span()
        headers = {"x-api-key": self.session.api_key, "x-stainless-read-timeout": str(seconds or 600), **headers}
        body = {"model": "policy", **body}
        try:
            async with asyncio.timeout(seconds), self.cluster.http.post(url, json=body, headers=headers) as response:
                if response.ok:
                    return (await response.json())["choices"][0]["message"]
                how = "busy" if "session_busy" in await response.text() else response.status
        except TimeoutError:
            how = "timeout"
        except aiohttp.ClientError:
            how = "connection"
        wait.end()
        raise RequestFailed(how, wait)

    async def _request(self, body, headers=None):
        self.waits.append(wait := Span())
        try:
            while True:
                self.asked_at = time.monotonic()
                try:
                    reply = await self.post(body, headers or {}, self.timeout)
                    self.reached_at = time.monotonic()
                    return reply
                except RequestFailed as failure:
                    if failure.how in (400, "timeout"):
                        self.reached_at = time.monotonic()
                    if not (self.reconnects and failure.how == "connection" and self.cluster.is_troubled):
                        raise
                await asyncio.sleep(0.3)
        finally:
            wait.end()
