"""Sends a turn's reply, whole or as events, and finds out whether the harness was still there to get it."""

import asyncio
import contextlib

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.apis.wire import Json, Translation
from gateway.errors import GatewayError
from gateway.policy.policy import Policy
from gateway.sessions.open_session import OpenSession
from gateway.templates.parsers.base import Delta
from gateway.turn.exchange import Exchange
from recorder.terms import Reason

_EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(body: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def error_response(body: Json, error: GatewayError) -> Response:
    response = json_response(body, error.status)
    if error.status == 503:
        response.headers["Retry-After"] = "1"
    return response


class Delivery:
    """A stream's status line waits for its first event or keep-alive, so that early errors keep their codes."""

    def __init__(self, policy: Policy, session: OpenSession, api: Translation, keep_alive: float) -> None:
        self._api = api
        self._keep_alive = keep_alive if api.request.stream else None
        self._news = asyncio.Event()
        self._deltas: list[Delta] = []
        self._sent = {"reasoning": 0, "text": 0}
        self._is_streaming = False
        self._exchange = Exchange(policy, session, api.request, self._on_delta)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            await self._wait(hang_up, send)
            is_there = not hang_up.done()
            if is_there:
                await self._finish(scope, receive, send)
            self._exchange.close(delivered=is_there)
        finally:
            hang_up.cancel()
            self._exchange.close(delivered=False, fault=Reason.GATEWAY_FAILED)  # Does nothing after the close above.

    async def _wait(self, hang_up: asyncio.Task[None], send: Send) -> None:
        result = self._exchange.attempt.result
        for future in (hang_up, result):
            future.add_done_callback(lambda _: self._news.set())
        while not (hang_up.done() or result.done()):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._keep_alive):
                    await self._news.wait()
            self._news.clear()
            if self._deltas or not (hang_up.done() or result.done()):
                events = await self._opening(send) + (self._take_deltas() or self._api.keep_alive())
                await send({"type": "http.response.body", "body": events, "more_body": True})

    async def _finish(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The reply's end goes out in one write, so a harness never holds a finished part of half a reply."""
        try:
            reply = self._exchange.reply()
        except GatewayError as error:
            if not self._is_streaming:
                return await error_response(self._api.error(error), error)(scope, receive, send)
            return await send({"type": "http.response.body", "body": self._api.failure(error)})
        if not self._api.request.stream:
            return await json_response(self._api.whole(self._exchange.header, reply))(scope, receive, send)
        self._exchange.attempt.prompt_tokens = reply.prompt_tokens
        message = reply.choices[0].message
        self._deltas = [
            Delta("reasoning", message.reasoning[self._sent["reasoning"] :]),
            Delta("text", message.text[self._sent["text"] :]),
        ]
        events = await self._opening(send) + self._take_deltas() + self._api.closing(reply)
        return await send({"type": "http.response.body", "body": events})

    async def _opening(self, send: Send) -> bytes:
        if self._is_streaming:
            return b""
        self._is_streaming = True
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        return self._api.opening(self._exchange.header, self._exchange.attempt.prompt_tokens)

    def _on_delta(self, delta: Delta) -> None:
        self._deltas.append(delta)
        self._news.set()

    def _take_deltas(self) -> bytes:
        events = []
        for delta in self._deltas:
            if delta.text and (delta.kind == "text" or not self._sent["text"]):
                self._sent[delta.kind] += len(delta.text)
                events.append(self._api.delta(delta))
        self._deltas.clear()
        return b"".join(events)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
