"""HTTP to an engine, with every way of failing sorted into passing or lasting."""

import asyncio
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import aiohttp
import msgspec

from gateway.errors import BadEvidence, CallFailed, EngineError, EngineRefused, EngineUnavailable
from gateway.process import Pacer, let_others_catch_up
from gateway.settings import ENGINE_TIMEOUT, engine_url
from recorder.encoding import encode_json

T = TypeVar("T")

_QUERY_TIMEOUT = aiohttp.ClientTimeout(total=15)
_OUTAGE_STATUSES = (408, 429, 502, 503, 504)
_NO_ROUTE_STATUSES = (403, 404, 405, 501)
_ROUTER_CANNOT_CONNECT = "error sending request for url"  # All three routers say this, under status 500.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_STICKY_HEADERS = ("X-SMG-Routing-Key", "X-SGL-Routing-Key", "X-Session-ID")  # Routers keep a key on one engine.


class NoSuchRoute(EngineRefused):
    """The server lacks the route that was called, or has it switched off."""


@dataclass(frozen=True, slots=True)
class LongJson:
    """A field's JSON of `size` bytes, which is made piece by piece while it is sent. A body may have one such field.

    One block of tens of megabytes would be fresh memory in each call, which costs several times the encoding.
    """

    size: int
    pieces: Iterable[bytes]


class EngineHttp:
    """The connections to one engine. `timeout` is its longest silence, and it is silent while it samples a reply."""

    def __init__(self, url: str, timeout: float = ENGINE_TIMEOUT, key: str | None = None) -> None:
        self.url = engine_url(url)
        self._timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=timeout)
        # uvicorn, which both engines run on, closes a connection that idles for 5 seconds.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4, socket_factory=_kept_alive_socket)
        headers = {"Content-Type": "application/json"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        self._pacer = Pacer()
        self._client = aiohttp.ClientSession(connector=connector, headers=headers)

    async def get(self, path: str) -> dict[str, Any]:
        """The answer of a route that describes the engine; empty if this engine doesn't have the route."""
        try:
            async with self._call("GET", path, None, _QUERY_TIMEOUT) as response:
                return _decode(await response.read(), dict[str, Any])
        except (EngineRefused, BadEvidence):
            return {}

    async def text(self, path: str) -> str:
        """The text that a route gives; empty if this engine doesn't have the route."""
        try:
            async with self._call("GET", path, None, _QUERY_TIMEOUT) as response:
                return await response.text(errors="replace")
        except EngineRefused:
            return ""

    async def ping(self, path: str) -> None:
        """Call a health route. If the server has no such route, any route that it does have shows that it is alive."""
        for route in (path, "/v1/models"):
            try:
                async with self._call("GET", route, None, _QUERY_TIMEOUT):
                    return
            except EngineUnavailable:
                raise
            except EngineError:
                continue

    async def has_route(self, path: str) -> bool:
        """Whether a POST route is switched on. It is sent an empty body, which it should find invalid."""
        try:
            async with self._client.post(self.url + path, json={}, timeout=_QUERY_TIMEOUT) as response:
                return response.status not in _NO_ROUTE_STATUSES
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from error

    async def post(
        self, path: str, body: dict[str, Any], shape: type[T], routing_key: str = "", rank: int | None = None
    ) -> AsyncGenerator[T, None]:
        """The events of a call that streams, or the one answer of a call that doesn't, each decoded as `shape`.

        A router sends the calls that have one `routing_key` to one engine. `rank` is vLLM's data-parallel one.
        """
        headers = dict.fromkeys(_STICKY_HEADERS, routing_key) if routing_key else {}
        if rank is not None:
            headers["X-data-parallel-rank"] = str(rank)
        await let_others_catch_up()
        payload = _payload(body, headers)
        await let_others_catch_up()
        async with self._call("POST", path, payload, self._timeout, headers) as response:
            if not body.get("stream"):
                answer = await response.read()
                await self._pacer.make_way()
                yield _decode(answer, shape)
                return
            async for data in _events(response.content):
                yield _decode(data, shape)

    async def close(self) -> None:
        """Close the connections."""
        await self._client.close()

    @asynccontextmanager
    async def _call(
        self,
        method: str,
        path: str,
        body: bytes | AsyncIterator[bytes] | None,
        limits: aiohttp.ClientTimeout,
        headers: dict[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._client.request(
                method, self.url + path, data=body, headers=headers, timeout=limits, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise failure(response.status, _complaint(await response.read()))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: Exception) -> EngineUnavailable:
        kind = CallFailed if isinstance(error, aiohttp.SocketTimeoutError) else EngineUnavailable
        return kind(f"The engine at {self.url} doesn't answer: {str(error) or 'timed out'}")


def _payload(body: dict[str, Any], headers: dict[str, str]) -> bytes | AsyncIterator[bytes]:
    """A body's JSON. If that comes in pieces, its length is added to `headers`."""
    name = next((name for name, value in body.items() if isinstance(value, LongJson)), None)
    if name is None:
        return encode_json(body)
    others = {key: value for key, value in body.items() if key != name}
    start = encode_json(others | {name: None}).removesuffix(b"null}")
    headers["Content-Length"] = str(len(start) + body[name].size + len(b"}"))

    async def pieces() -> AsyncIterator[bytes]:
        for piece in chain([start], body[name].pieces, [b"}"]):
            yield piece
            await asyncio.sleep(0)

    return pieces()


def _kept_alive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A call is silent for minutes. Keep-alive stops a NAT from dropping it, and notices a host that has vanished."""
    family, kind, protocol, _, _ = address
    connection = socket.socket(family, kind, protocol)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):  # Systems differ in which of these they have.
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def failure(status: int, message: str) -> EngineError:
    """The error for an HTTP status, whose class says whether the call is worth repeating."""
    if status == 401:
        return EngineError("The engine answered 401. Give its API key with --engine-key.")
    text = f"The engine answered {status}: {message.strip()[:1000]}"
    if status in _NO_ROUTE_STATUSES:
        return NoSuchRoute(text)
    if status in _OUTAGE_STATUSES or (status == 500 and _ROUTER_CANNOT_CONNECT in message):
        return EngineUnavailable(text)
    if status >= 500:
        return CallFailed(text)
    return EngineRefused(text)


def stream_failure(error: dict[str, Any] | str, usual_status: int = 500) -> EngineError:
    """The error for an event. Once a stream has begun, engines send their errors that way, under status 200.

    `usual_status` is what this engine means by an error that has no code.
    """
    details = error if isinstance(error, dict) else {"message": error}
    code = details.get("code")
    return failure(code if isinstance(code, int) else usual_status, str(details.get("message")))


def _complaint(body: bytes) -> str:
    try:
        error = msgspec.json.decode(body)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, TypeError):
        return body.decode(errors="replace")


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except ValueError as error:  # A NaN lands here too, since it isn't JSON.
        raise BadEvidence(f"The engine's answer can't be read: {error}.") from error


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """The data of each event. aiohttp's own line reader has a length limit, which SGLang's cumulative events pass."""
    pending: list[bytes] = []
    is_done = False
    async for chunk in content.iter_any():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            line = b"".join([*pending, end])
            pending.clear()
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                is_done = True
            elif line.startswith(b"data:"):
                yield data
        pending.append(rest)
    unframed = b"".join(pending)
    if unframed.startswith(b"{"):  # Early releases of vLLM's token route can't stream, and send their whole answer.
        yield unframed
    elif not is_done:
        raise EngineUnavailable("The engine's answer ended before its generation did.")
