"""What a connection may hold. These tests also fail if uvicorn changes under the gateway's subclasses of it."""

import asyncio
import gc
import signal
from contextlib import AsyncExitStack

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import Response

from gateway import limits
from gateway.server import connections
from gateway.server.connections import Connection, address, bind, mark_admitted, serving
from tests.support.rig import until
from tests.support.sockets import wires

GET = b"GET / HTTP/1.1\r\nHost: a\r\n"


class Site:
    """An app on the gateway's server. A path's words say what it does with the request."""

    def __init__(self):
        self.gate = asyncio.Event()
        self.running = 0
        self.served = 0

    async def __call__(self, scope, receive, send):
        path = scope["path"]
        self.running += 1
        self.served += 1
        try:
            if "admit" in path:
                mark_admitted(scope)
            if "read" in path:
                await Request(scope, receive).body()
            if "wait" in path:
                await self.gate.wait()
            body = bytes(30 << 20) if "large" in path else b"ok"
            await Response(body, 503 if "refuse" in path else 200)(scope, receive, send)
        finally:
            self.running -= 1


@pytest.fixture
async def site():
    site = Site()
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(bind("127.0.0.1", 0))
        site.url = address(listener, "127.0.0.1")
        await stack.enter_async_context(serving(site, listener, drain_seconds=1))
        connect = stack.enter_context(wires())
        site.connect = lambda: connect(site.url)
        yield site
        site.gate.set()


@pytest.fixture
def room_for_four(monkeypatch):
    monkeypatch.setattr(limits, "most_connections", lambda: 4)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.1)


async def test_a_connection_serves_one_request_after_another_and_leaves_signals_alone(site):
    wire = await site.connect()
    for _ in range(3):
        wire.begin("/read", limits.HEAD_BYTES, bytes(limits.HEAD_BYTES))
        assert await wire.status() == 200
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        pytest.param(b"A: " + b"a" * (limits.HEAD_BYTES - 100) + b"\r\n\r\n", 200, id="bytes_under"),
        pytest.param(b"A: " + b"a" * limits.HEAD_BYTES, 400, id="bytes_over"),
        pytest.param(b"A: a\r\n" * (limits.HEADERS - 1) + b"Connection: close\r\n\r\n", 400, id="count_over"),
        pytest.param(b"A: a\r\n" * (limits.HEADERS - 2) + b"Connection: close\r\n\r\n", 200, id="count_under"),
        pytest.param(b"A: a\r\n" * 2 * limits.HEADERS, 400, id="count_over_and_unfinished"),
    ],
)
async def test_a_head_is_limited_and_a_large_one_is_not_kept(site, rest, status):
    wire = await site.connect()
    wire.send(GET + rest)
    assert await wire.status() == status
    await wire.until_closed()
    assert site.served == (status == 200)


async def test_trailers_are_limited_like_a_head(site):
    wire = await site.connect()
    wire.begin("/wait", None, b"0\r\nA: " + b"a" * (2 * limits.HEAD_BYTES))
    await wire.until_closed()
    assert site.running == 1


async def test_unfinished_large_heads_give_way_oldest_first(site, monkeypatch):
    monkeypatch.setattr(limits, "LARGE_HEADS_AT_ONCE", 2)
    stalled = []
    for _ in range(4):
        stalled.append(await site.connect())
        stalled[-1].send(GET + b"A: " + b"a" * limits.LARGE_HEAD_BYTES)
        await asyncio.sleep(0.02)
    for wire in stalled[:2]:
        await wire.until_closed()
    for wire in stalled[2:]:
        wire.send(b"\r\n\r\n")
        assert await wire.status() == 200


async def test_pipelined_requests_are_served_up_to_a_limit(site):
    few = await site.connect()
    few.send((GET + b"\r\n") * limits.PIPELINED_REQUESTS)
    for _ in range(limits.PIPELINED_REQUESTS):
        assert await few.status() == 200
    flood = await site.connect()
    flood.send((GET + b"\r\n") * 1000)
    await flood.until_closed()
    assert site.served <= limits.PIPELINED_REQUESTS + 1


async def test_a_refusal_reaches_a_caller_that_is_still_sending_and_then_ends_the_connection(site):
    wire = await site.connect()
    wire.begin("/refuse", 20 << 20, bytes(20 << 20))
    await wire.writer.drain()
    assert await wire.status() == 503
    assert await wire.reader.read() == b""


async def test_a_refused_caller_that_sends_no_more_does_not_keep_its_connection(site, monkeypatch):
    monkeypatch.setattr("gateway.server.connections._LINGER_SECONDS", 0.05)
    wire = await site.connect()
    wire.begin("/refuse", 100)
    assert await wire.status() == 503
    await wire.until_closed()


@pytest.mark.slow
async def test_a_reply_that_nobody_reads_stays_in_flight_until_its_time_is_up(site, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.5)
    wire = await site.connect()
    wire.begin("/admit/large", 0)
    await until(lambda: site.served)
    await asyncio.sleep(0.1)
    assert site.running == 1
    await until(lambda: not site.running)
    with pytest.raises((asyncio.IncompleteReadError, ConnectionError)):
        await wire.status()


@pytest.mark.slow
@pytest.mark.usefixtures("room_for_four")
@pytest.mark.parametrize(
    "sent",
    [
        pytest.param(GET, id="half_a_head"),
        pytest.param(GET + b"\r\n", id="one_request"),
        pytest.param(b"POST /wait HTTP/1.1\r\nContent-Length: 9\r\n\r\n{", id="half_a_body"),
    ],
)
async def test_idle_connections_give_way_and_admitted_ones_do_not(site, sent):
    admitted = await site.connect()
    admitted.begin("/admit/read", 2, b"{")
    idle = [await site.connect() for _ in range(8)]
    for wire in idle:
        wire.send(sent)
    async with httpx.AsyncClient(trust_env=False) as http:
        assert (await http.get(site.url)).status_code == 200
    await idle[0].until_closed()
    admitted.send(b"}")
    assert await admitted.status() == 200


@pytest.mark.slow
@pytest.mark.usefixtures("room_for_four")
async def test_connections_that_are_slow_to_send_anything_take_no_room_and_are_not_closed(site):
    silent = [await site.connect() for _ in range(8)]
    await asyncio.sleep(3 * connections.IDLE_SECONDS)
    for wire in silent:
        wire.begin("/", 0)
        assert await wire.status() == 200


@pytest.mark.usefixtures("room_for_four")
async def test_callers_wait_for_a_connection_while_all_are_in_use(site, caplog, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 600)
    callers = [await site.connect() for _ in range(8)]
    for wire in callers:
        wire.begin("/admit/wait", 0)
    await until(lambda: "ulimit -Hn" in caplog.text)
    assert site.served == 4
    site.gate.set()
    assert [await wire.status() for wire in callers] == [200] * 8


@pytest.mark.slow
async def test_a_closed_connection_is_freed_without_the_garbage_collector(site):
    def connections():
        return sum(type(each) is Connection for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = connections()
        wire = await site.connect()
        wire.begin("/refuse", 0)
        await wire.until_closed()
        await until(lambda: connections() == before, seconds=5)
    finally:
        gc.enable()
