"""HTTP written by hand, for what no client library would send: half a request, or nothing at all."""

import asyncio
import contextlib
from urllib.parse import urlsplit

from tests.support.rig import Agent


class Wire:
    """One connection to a server on loopback."""

    def __init__(self, reader, writer):
        self.reader = reader
        self.writer = writer

    def send(self, data):
        self.writer.write(data)

    def begin(self, path, length, body=b"", **headers):
        """Send a POST's head and as much of its body as is given. With no length, the body is to come in chunks."""
        framing = {"Transfer-Encoding": "chunked"} if length is None else {"Content-Length": length}
        lines = [f"{name}: {value}\r\n" for name, value in {"Host": "127.0.0.1", **framing, **headers}.items()]
        self.send(f"POST {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode())
        self.send(body)

    def begin_turn(self, agent: Agent, length, body=b"", route="chat/completions"):
        self.begin(f"/sessions/{agent.id}/v1/{route}", length, body, Authorization=f"Bearer {agent.key}")

    async def status(self):
        """Read one whole response, and give its status."""
        async with asyncio.timeout(30):
            head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
            await self.reader.readexactly(int(head.partition("content-length: ")[2].split()[0]))
        return int(head.split()[1])

    async def until_closed(self):
        async with asyncio.timeout(30):
            with contextlib.suppress(ConnectionError):
                await self.reader.read()

    def hang_up(self):
        self.writer.transport.abort()


@contextlib.contextmanager
def wires():
    """Gives a function that connects to a URL. Every connection that it made is ended with the block."""
    with contextlib.ExitStack() as stack:

        async def connect(url):
            wire = Wire(*await asyncio.open_connection("127.0.0.1", urlsplit(url).port))
            stack.callback(wire.hang_up)
            return wire

        yield connect
