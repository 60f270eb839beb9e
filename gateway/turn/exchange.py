"""One HTTP request's share in an attempt, and the record of how that request ended."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from typing import Any

from gateway.errors import CallFailed, CallTimedOut, GatewayError, SessionFinished
from gateway.policy.policy import Policy
from gateway.request import Reply, ReplyHeader, Request
from gateway.sessions.attempts import Attempt
from gateway.sessions.endings import Arrival
from gateway.sessions.matching import Match, find_match, replays_a_reply
from gateway.sessions.open_session import OpenSession
from gateway.sessions.outcome import limit_that_cut
from gateway.turn.live import OnDelta
from recorder.errors import TokentapeError
from recorder.terms import BESIDE_THE_CONVERSATION, Event, Purpose, Reason


class Exchange:
    """One HTTP request's share in an attempt. `start` it, and `close` it to record whether the reply arrived.

    `on_delta` is given the reply's text as it is sampled, if the session has live delivery. `queued_seconds` is how
    long the request has already waited because of other sessions.
    """

    def __init__(
        self, policy: Policy, session: OpenSession, request: Request, on_delta: OnDelta, queued_seconds: float
    ) -> None:
        self.request = request
        self.on_delta = on_delta
        self._policy = policy
        self._session = session
        self._attempt: Attempt | None = None
        self._queued_seconds = queued_seconds
        self._is_retry = False
        self._is_main_conversation = False

    def start(self, turn: Coroutine[Any, Any, Reply]) -> asyncio.Task[Reply]:
        """Run the turn that answers the request. When the task that is returned ends, there is a `result`."""
        self._started_at = time.monotonic()
        self._held_before = self._policy.pool.held.seconds
        self._arrival: Arrival = self._session.requests.begin(self, self.request.purpose)
        task = asyncio.create_task(turn)
        task.add_done_callback(self._settle_failure)
        self._turn: asyncio.Future[Reply] = task
        return task

    def join(self, attempt: Attempt, match: Match) -> None:
        """Wait for `attempt` from now on, and record what the match shows about the request."""
        self._attempt = attempt
        attempt.add_waiter()
        self._classify(match)
        if self._is_main_conversation and self._session.options.clock == "agent":
            self._session.requests.stop_the_clock_for(self)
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
        name = self._policy.model.files.name
        return ReplyHeader(self._attempt.mark.id, name, int(self._attempt.created_at), self._session.sampling)

    @property
    def prompt_length(self) -> int:
        """The prompt's tokens, or 0 until it has been rendered."""
        return self._attempt.prompt_length if self._attempt else 0

    def result(self) -> Reply | GatewayError:
        """The turn's reply, or its failure as an error that the harness can be shown."""
        return self._error() or self._turn.result()

    def close(self, *, delivered: bool, fault: Reason | None = None) -> None:
        """Record how the request ended. Only the first call counts.

        Args:
            delivered: Whether the harness was still there when the last byte was sent.
            fault: The gateway's own failure or stop, if that ended the request.
        """
        session = self._session
        if not session.requests.is_running(self):
            return
        self._record_ending(delivered, fault, has_hung_up=True)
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
        self._record_ending(bool(attempt and attempt.turns), fault, has_hung_up=False)
        if attempt:
            attempt.stop()
        else:
            self._turn.cancel()

    def _classify(self, match: Match) -> None:
        tree = self._session.tree
        request = self.request
        purpose = tree.purpose(request.purpose, match.conversation, request.tools)
        goes_on = replays_a_reply(tree, match)
        is_first = all(turn.is_helpers and not request.is_helpers for turn in tree)  # A simulated user may speak first.
        is_stray = not (is_first or goes_on or request.is_compaction)
        self._arrival = Arrival(self._arrival.number, purpose in BESIDE_THE_CONVERSATION, is_stray, goes_on)
        self._is_main_conversation = request.is_compaction or (purpose is Purpose.MAIN and not is_stray)

    def _record_ending(self, delivered: bool, fault: Reason | None, has_hung_up: bool) -> None:
        requests = self._session.requests
        requests.end(self)
        error = self._error()
        if not (error or self._attempt):
            # It ends before its turn could begin. Unless it is matched, a stray request would pass for the harness's.
            with contextlib.suppress(GatewayError):
                self._classify(find_match(self._session.tree, self.request, None))
        if isinstance(error, CallFailed) and not isinstance(error, CallTimedOut):
            requests.broke_off(self._arrival, Reason.ENGINE_FAILED)
        elif error:
            requests.failed(self._arrival, error)
        elif fault:
            requests.ended(self._arrival, fault)
        elif delivered:
            requests.ended(self._arrival, self._limit_reached())
        elif self._was_held(has_hung_up):
            requests.broke_off(self._arrival, Reason.HANG_UP_WHILE_HELD)
        else:
            self._record_unexcused_hang_up()

    def _record_unexcused_hang_up(self) -> None:
        requests = self._session.requests
        if self._is_main_conversation and self._attempt and self._attempt.was_behind_own_calls:
            requests.hung_up_behind_own_calls(self._arrival)
        if is_frozen := self._policy.pool.is_frozen_under(self._session.id):
            requests.hung_up_in_silence(self._arrival, is_frozen, self._session.save_soon)
        else:
            requests.broke_off(self._arrival, Reason.HANG_UP)

    def _limit_reached(self) -> Reason | None:
        """The limit that cut the reply short. Of several replies, all have to have been cut."""
        turns = self._attempt.turns if self._attempt else ()
        limits = [limit_that_cut(turn) for turn in turns]
        if limits and all(limits):
            return limits[0]
        return None

    def _was_held(self, has_hung_up: bool) -> bool:
        """Whether the wait that the request ended in is known not to have been the policy's doing."""
        pool = self._policy.pool
        attempt = self._attempt
        if pool.held.is_held or (attempt and (attempt.is_held or attempt.was_delayed)):
            return True
        if has_hung_up:
            # A time limit is given held time back, but a harness's own patience isn't.
            held_seconds = self._queued_seconds + pool.held.seconds - self._held_before
            if attempt:
                held_seconds += attempt.held_seconds
            if held_seconds > (self._queued_seconds + time.monotonic() - self._started_at) / 2:
                return True
        if self._session.options.clock == "agent" and (has_hung_up or self._is_main_conversation):
            return pool.lulls.explain_wait(self._started_at)
        return False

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

    def _settle_failure(self, turn: asyncio.Task[Reply]) -> None:
        """Log a failure that isn't the request's own, and drop its traceback, whose frames hold the whole request."""
        try:
            error = turn.exception()
        except asyncio.CancelledError:
            return
        if error is None:
            return
        is_requests_fault = isinstance(error, GatewayError) and error.status < 500
        if not (is_requests_fault or self._is_retry):
            is_bug = not isinstance(error, TokentapeError)
            self._session.log.error("%s", error, exc_info=error if is_bug else None)
        if error.__traceback__:  # An engine's client leaves circles of frames, from which the turn's can be reached.
            error.__traceback__.tb_frame.clear()
        error.__traceback__ = None
        error.__cause__ = None
        error.__context__ = None
        # The task has a traceback of its own, which leads back here. Keeping it would make a circle.
        self._turn = turn.get_loop().create_future()
        self._turn.set_exception(error)
        self._turn.exception()  # This marks it as seen, or asyncio would log it.
