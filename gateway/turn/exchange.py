"""One HTTP request's share in an attempt, and the record of how that request ended."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from gateway.errors import GatewayError, SessionFinished
from gateway.policy.policy import Policy
from gateway.request import Reply, ReplyHeader, Request
from gateway.sessions.attempts import Attempt
from gateway.sessions.matching import Match
from gateway.sessions.open_session import OpenSession
from gateway.turn.live import OnDelta
from recorder.errors import TokentapeError
from recorder.terms import Event, FinishReason, Purpose, Reason

_LIMITS = {FinishReason.LENGTH: Reason.MAX_TOKENS, FinishReason.LOOP: Reason.LOOP}


class Exchange:
    """One HTTP request's share in an attempt. `start` it, and `close` it to record whether the reply arrived.

    `on_delta` is given the reply's text as it is sampled, if the session has live delivery.
    """

    def __init__(self, policy: Policy, session: OpenSession, request: Request, on_delta: OnDelta) -> None:
        self.request = request
        self.on_delta = on_delta
        self._policy = policy
        self._session = session
        self._purpose = request.purpose
        self._attempt: Attempt | None = None
        self._is_retry = False

    def start(self, turn: Coroutine[Any, Any, Reply]) -> asyncio.Task[Reply]:
        """Run the turn that answers the request. The task that is returned ends when `reply` can be called."""
        self._started_at = time.monotonic()
        self._paused_before = self._policy.pool.paused_seconds
        self._arrival = self._session.request_began(self)
        self._turn = asyncio.create_task(turn)
        self._turn.add_done_callback(self._log_failure)
        return self._turn

    def join(self, attempt: Attempt, match: Match) -> None:
        """Wait for `attempt` from now on."""
        self._attempt = attempt
        attempt.add_waiter()
        self._purpose = self._session.tree.purpose(self.request.purpose, match.conversation, self.request.tools)
        self._session.mark_replayed(match)

    def join_as_retry(self, attempt: Attempt, match: Match) -> None:
        """Wait for the attempt that an earlier, equal request began."""
        self._is_retry = True
        self._session.count(Event.REQUEST_RETRIED)
        self.join(attempt, match)

    @property
    def header(self) -> ReplyHeader:
        """What a stream's first event says of the reply. It is known once the request has been matched."""
        assert self._attempt
        return ReplyHeader(self._attempt.mark.id, self._policy.model.files.name, int(self._attempt.created_at))

    @property
    def prompt_length(self) -> int:
        """The prompt's tokens, or 0 until it has been rendered."""
        return self._attempt.prompt_length if self._attempt else 0

    def reply(self) -> Reply:
        """The turn's result, or its failure as an error that the harness can be shown."""
        if error := self._error():
            raise error
        return self._turn.result()

    def close(self, *, delivered: bool, fault: Reason | None = None) -> None:
        """Record how the request ended. Only the first call counts.

        Args:
            delivered: Whether the harness was still there when the last byte was sent.
            fault: The gateway's own failure, if one ended the request.
        """
        session = self._session
        if not session.is_serving(self):
            return
        self._record_ending(delivered, fault, was_held=self._was_mostly_paused())
        attempt = self._attempt
        if not attempt or self._is_retry:
            self._turn.cancel()
        if attempt:
            self._observe_times(attempt)
            attempt.remove_waiter()
            if delivered:
                session.mark_delivered(attempt.turns)
            elif attempt.is_abandoned:
                attempt.stop()
                session.mark_undelivered(attempt.turns)
        session.save_soon()

    def interrupt(self, fault: Reason | None) -> None:
        """End the request because its session is being finished, by the caller or for the gateway's `fault`."""
        attempt = self._attempt
        self._record_ending(bool(attempt and attempt.turns), fault, was_held=False)
        if attempt:
            attempt.stop()
        else:
            self._turn.cancel()

    def _record_ending(self, delivered: bool, fault: Reason | None, was_held: bool) -> None:
        error = self._error()
        if error and error.reason is None:
            self._session.request_refused(self)
            return
        if error:
            ending = error.reason
        elif fault:
            ending = fault
        elif delivered:
            ending = self._limit_reached()
        elif was_held or self._is_held():
            ending = Reason.HANG_UP_WHILE_HELD
        else:
            ending = Reason.HANG_UP
        self._session.request_ended(self, self._arrival, ending, decides=self._purpose is not Purpose.SIDE_CALL)

    def _limit_reached(self) -> Reason | None:
        """The limit that cut the reply short. Of several replies, all have to have been cut."""
        turns = self._attempt.turns if self._attempt else ()
        limits = [_LIMITS.get(turn.finish_reason) for turn in turns]
        if limits and all(limits):
            return limits[0]
        return None

    def _is_held(self) -> bool:
        return self._policy.pool.is_paused or bool(self._attempt and self._attempt.was_delayed)

    def _was_mostly_paused(self) -> bool:
        """A pause that is over still excuses a hang-up, if it took most of the harness's patience."""
        paused = self._policy.pool.paused_seconds - self._paused_before
        return paused > (time.monotonic() - self._started_at) / 2

    def _observe_times(self, attempt: Attempt) -> None:
        own_seconds = time.monotonic() - self._started_at - attempt.engine_seconds
        if attempt.turns and own_seconds > 0:
            self._session.metrics.engine_seconds.observe(attempt.engine_seconds)
            self._session.metrics.gateway_seconds.observe(own_seconds)

    def _error(self) -> GatewayError | None:
        """Why the turn failed. None if it succeeded or is still running."""
        if not self._turn.done():
            return None
        if self._turn.cancelled():
            return SessionFinished(f"Session {self._session.id} was finished while this reply was being sampled.")
        error = self._turn.exception()
        if error is None or isinstance(error, GatewayError):
            return error
        cause = str(error) if isinstance(error, TokentapeError) else "The gateway's log has the cause."
        return GatewayError(f"The turn wasn't recorded. {cause}")

    def _log_failure(self, turn: asyncio.Task[Reply]) -> None:
        error = None if turn.cancelled() else turn.exception()
        is_requests_fault = isinstance(error, GatewayError) and error.status < 500
        if error is None or is_requests_fault or self._is_retry:
            return
        is_bug = not isinstance(error, TokentapeError)
        self._session.log.error("%s", error, exc_info=error if is_bug else None)
