"""Sends a turn's reply, whole or as events, and finds out whether the harness was still there to get it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.apis.wire import Json, Translation
from gateway.errors import GatewayError, SessionFinished
from gateway.request import Reply
from gateway.scheduler.policy import Policy
from gateway.sessions.open_session import OpenSession
from gateway.templates.parsers.base import Delta
from gateway.turn.exchange import Exchange
from recorder.terms import Reason

TakeTurn = Callable[[OpenSession, Exchange], Coroutine[Any, Any, Reply]]

_EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(body: Json, status: int = 200) -> Response:
    """A JSON answer, written by msgspec."""
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def error_response(body: Json, error: GatewayError) -> Response:
    """The answer for `error`, whose `body` is in the calling API's own shape."""
    response = json_response(body, error.status)
    if error.status == 503:
        response.headers["Retry-After"] = "1"
    return response


@asynccontextmanager
async def arriving(policy: Policy, session: OpenSession) -> AsyncIterator[Exchange]:
    """Begin a request for a turn, whose body the block reads. If it gets no further, its record says why."""
    try:
        async with asyncio.timeout(None) as reading:
            exchange = Exchange(policy, session, reading)
            yield exchange
    except TimeoutError:
        exchange.discard()
        raise SessionFinished(f"Session {session.id} was finished while this request was arriving.") from None
    except ClientDisconnect:
        exchange.close(delivered=False)
        raise
    except asyncio.CancelledError:
        exchange.close(delivered=False, ending=Reason.GATEWAY_STOPPED)
        raise
    except Exception as error:
        if ending := error.reason if isinstance(error, GatewayError) else Reason.GATEWAY_FAILED:
            exchange.close(delivered=False, ending=ending)
        exchange.discard(is_refused=True)
        raise


class Delivery:
    """The ASGI response to a request for a turn. Calling it takes the turn and sends the reply.

    A stream's status line waits for its first event, or for `keep_alive` seconds, so early errors keep their codes.
    """

    def __init__(
        self, take_turn: TakeTurn, session: OpenSession, exchange: Exchange, api: Translation, keep_alive: float
    ) -> None:
        self._take_turn = take_turn
        self._session = session
        self._api = api
        self._keep_alive = keep_alive if api.request.stream else None
        self._exchange = exchange
        self._news = asyncio.Event()
        self._deltas: list[Delta] = []
        self._characters_sent = {"reasoning": 0, "text": 0}
        self._is_streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        del self._exchange  # It is about to refer back to this, and a circle would keep the request in memory.
        turn = exchange.start(self._api.request, self._on_delta, self._take_turn(self._session, exchange))
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            await self._stream_until_done(exchange, turn, hang_up, send)
            is_still_there = not hang_up.done()
            if is_still_there:
                await self._send_the_end(exchange, scope, receive, send)
            exchange.close(delivered=is_still_there)
        except asyncio.CancelledError:  # The server is stopping, and its time to drain has run out.
            exchange.close(delivered=False, ending=Reason.GATEWAY_STOPPED)
            raise
        finally:
            hang_up.cancel()
            exchange.close(delivered=False, ending=Reason.GATEWAY_FAILED)  # This does nothing after a close above.

    async def _stream_until_done(
        self, exchange: Exchange, turn: asyncio.Task[Reply], hang_up: asyncio.Task[None], send: Send
    ) -> None:
        """Wait for the turn or a hang-up. Meanwhile a stream gets its live text and its keep-alives."""
        for task in (turn, hang_up):
            task.add_done_callback(lambda _: self._news.set())
        is_done = False
        while not is_done:
            await self._wait_for_news()
            is_done = turn.done() or hang_up.done()
            if self._deltas or not is_done:
                events = await self._open_stream(exchange, send)
                events += self._take_deltas() or self._api.keep_alive()
                await send({"type": "http.response.body", "body": events, "more_body": True})

    async def _wait_for_news(self) -> None:
        """A stream waits only until its next keep-alive is due."""
        if self._keep_alive is None:
            await self._news.wait()
        else:
            keep_alive = asyncio.get_running_loop().call_later(self._keep_alive, self._news.set)
            await self._news.wait()
            keep_alive.cancel()
        self._news.clear()

    async def _send_the_end(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> None:
        """The reply's end goes out in one write, so a harness never holds a finished part of half a reply."""
        reply = exchange.result()
        if isinstance(reply, GatewayError):
            if self._is_streaming:
                await send({"type": "http.response.body", "body": self._api.failure(reply)})
            else:
                await error_response(self._api.error(reply), reply)(scope, receive, send)
            return

        if not self._api.request.stream:
            await json_response(self._api.whole(exchange.header, reply))(scope, receive, send)
            return
        message = reply.choices[0].message
        self._deltas = [
            Delta("reasoning", message.reasoning[self._characters_sent["reasoning"] :]),
            Delta("text", message.text[self._characters_sent["text"] :]),
        ]
        events = await self._open_stream(exchange, send)
        events += self._take_deltas() + self._api.closing(reply)
        await send({"type": "http.response.body", "body": events})

    async def _open_stream(self, exchange: Exchange, send: Send) -> bytes:
        """Send the status line and give the opening events, unless that has been done."""
        if self._is_streaming:
            return b""
        self._is_streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        return self._api.opening(exchange.header, exchange.prompt_length)

    def _on_delta(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._news.set()

    def _take_deltas(self) -> bytes:
        events = []
        for delta in self._deltas:
            is_too_late = delta.kind == "reasoning" and self._characters_sent["text"]
            if delta.text and not is_too_late:
                self._characters_sent[delta.kind] += len(delta.text)
                events.append(self._api.delta(delta))
        self._deltas.clear()
        return b"".join(events)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
