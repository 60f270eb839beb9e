"""One request for a turn, from its first byte to its last: what it waits for, and the record of how it ended."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from typing import Any

from gateway.errors import GatewayError, SessionFinished
from gateway.request import Reply, ReplyHeader, Request
from gateway.scheduler.holds import LONG_SILENCE_SECONDS
from gateway.scheduler.policy import Policy
from gateway.sessions.attempts import Attempt
from gateway.sessions.kinds import kind_of
from gateway.sessions.matching import Match, find_match
from gateway.sessions.open_session import OpenSession
from gateway.turn.draft import OnDelta
from recorder.errors import TokentapeError
from recorder.outcomes import REFUSALS
from recorder.requests import Cause, Kind, RequestRecord, seconds_of, was_held, within
from recorder.terms import BESIDE_THE_CONVERSATION, Event, FinishReason, Purpose, Reason
from recorder.turn import Turn

_CUT_BY = {FinishReason.LENGTH: Reason.MAX_TOKENS, FinishReason.LOOP: Reason.LOOP}


class Exchange:
    """A request in flight. `start` its turn once its body is read, and `close` it to record how it ended.

    `reading` is the block in which its body is read, which a finish ends.
    """

    request: Request
    on_delta: OnDelta

    def __init__(self, policy: Policy, session: OpenSession, reading: asyncio.Timeout) -> None:
        self.record = RequestRecord(Kind.UNREAD, time.time())
        self._policy = policy
        self._session = session
        self._reading = reading
        self._turn: asyncio.Future[Reply] | None = None
        self._attempt: Attempt | None = None
        self._is_retry = False
        self._is_policys_work = False
        self._held_ending = Reason.HANG_UP_WHILE_HELD
        session.requests.begin(self)

    def start(self, request: Request, on_delta: OnDelta, turn: Coroutine[Any, Any, Reply]) -> asyncio.Task[Reply]:
        """Run the turn that answers the request. When the task that is returned ends, there is a `result`.

        `on_delta` is given the reply's text as it is sampled, if the session has live delivery.
        """
        self.request = request
        self.on_delta = on_delta
        self._read_at = time.time()
        task = asyncio.create_task(turn)
        task.add_done_callback(self._settle_failure)
        self._turn = task
        return task

    def join(self, attempt: Attempt, match: Match) -> None:
        """Wait for `attempt` from now on, and record what the match shows about the request."""
        self._attempt = attempt
        self.record.waits = attempt.waits
        attempt.waiters += 1
        purpose = self._classify(match)
        goes_on = not (self._is_retry or self.record.kind in (Kind.STRAY, Kind.CLAIMED))
        self._session.mark_replayed(match, purpose if goes_on else None)

    def join_as_retry(self, attempt: Attempt, match: Match) -> None:
        """Wait for the attempt that an earlier, equal request began."""
        self._is_retry = True
        self._session.count(Event.REQUEST_RETRIED)
        self.join(attempt, match)

    @property
    def header(self) -> ReplyHeader:
        """What a stream's first event says of the reply. It is known once the request has been matched."""
        assert self._attempt
        name = self.request.helper or self._policy.model.files.name
        return ReplyHeader(self._attempt.mark.id, name, int(self._attempt.created_at), self._session.sampling)

    @property
    def prompt_length(self) -> int:
        """The prompt's tokens, or 0 until it has been rendered."""
        return self._attempt.prompt_length if self._attempt else 0

    def result(self) -> Reply | GatewayError:
        """The turn's reply, or its failure as an error that the harness can be shown."""
        assert self._turn
        return self._error() or self._turn.result()

    def close(self, *, delivered: bool, ending: Reason | None = None) -> None:
        """Record how the request ended. Only the first call counts.

        Args:
            delivered: Whether the harness was still there when the last byte was sent.
            ending: What ended it, if that was neither its turn nor a hang-up.
        """
        session = self._session
        if self not in session.requests.running:
            return
        attempt = self._attempt
        if attempt:
            attempt.waiters -= 1
            if delivered:
                session.mark_delivered(attempt.turns)
            elif not attempt.waiters:
                session.mark_undelivered(attempt.turns)
        self._end(delivered, ending, has_hung_up=True)
        if attempt and not (attempt.waiters or delivered):
            attempt.stop()
        if self._turn and (not attempt or self._is_retry):
            self._turn.cancel()

    def interrupt(self, is_out_of_time: bool, fault: Reason | None = None) -> None:
        """End the request because its session is being finished, by the caller or for the gateway's `fault`."""
        attempt = self._attempt
        if is_out_of_time and not any(
            wait.cause is Cause.RETRY and wait.end > wait.start for wait in self.record.waits
        ):
            self._held_ending = Reason.HANG_UP  # Its clock has given back all the time that it was held.
        self._end(bool(attempt and attempt.turns), fault, has_hung_up=False)
        if attempt:
            attempt.stop()
        elif self._turn:
            self._turn.cancel()
        else:
            self._reading.reschedule(0)

    def discard(self, is_refused: bool = False) -> None:
        """End a request that says nothing of the episode."""
        if self in self._session.requests.running:
            self._session.requests.discard(self)
            self._session.count(Event.REQUEST_REFUSED, is_refused)
            self._session.save_soon()

    def _classify(self, match: Match) -> Purpose:
        request = self.request
        purpose = self._session.tree.purpose(request.purpose, match.conversation, request.tools)
        self.record.kind = kind_of(self._session.tree, request, match, purpose)
        self._is_policys_work = request.is_compaction or purpose not in BESIDE_THE_CONVERSATION
        return purpose

    def _end(self, delivered: bool, ending: Reason | None, has_hung_up: bool) -> None:
        record = self.record
        record.ended_at = time.time()
        waits = record.waits
        if self._turn:
            waits = waits + self._policy.holds.since(record.started_at)
        record.waits = within(waits, record.started_at, record.ended_at)
        if self._turn and not self._attempt:
            with contextlib.suppress(GatewayError):  # Unless it is matched, a stray would pass for the harness's.
                self._classify(find_match(self._session.tree, self.request, None))

        error = self._error()
        is_frozen = None
        if error or ending:
            record.ending = error.reason if error else ending
        elif delivered and self._attempt:
            self._note_reply(self._attempt.turns)
        elif self._turn:
            is_frozen = self._note_hang_up(has_hung_up)
        elif was_held(record, has_hung_up=True):  # A hang-up travels behind the body, so a finish may well overtake it.
            record.ending = self._held_ending
        elif record.waits:
            record.ending = Reason.SESSION_BUSY

        if record.ending in REFUSALS:
            record.flaw = record.ending
        if record.ending or record.turns:
            self._session.requests.end(self, is_frozen, self._session.save_soon)
        else:
            self.discard(is_refused=bool(error))

    def _note_reply(self, turns: tuple[Turn, ...]) -> None:
        record = self.record
        record.turns = tuple(turn.id for turn in turns)
        limits = [_CUT_BY.get(turn.finish_reason) for turn in turns]
        if all(limits):
            record.ending = limits[0]
        if self._is_policys_work:
            record.flaw = next(filter(None, limits + [turn.flaw for turn in turns]), None)
        waited = seconds_of(within(record.waits, self._read_at, record.ended_at))
        self._session.metrics.engine_seconds.observe(waited)
        self._session.metrics.gateway_seconds.observe(record.ended_at - self._read_at - waited)

    def _note_hang_up(self, has_hung_up: bool) -> asyncio.Task[bool] | None:
        """Record whose doing it was. If that depends on the engine, give the probe that will tell."""
        record = self.record
        pool = self._policy.pool
        seconds = record.ended_at - record.started_at
        may_be_paused_unsaid = self._session.options.clock == "agent" and seconds > 2 * LONG_SILENCE_SECONDS
        if may_be_paused_unsaid:
            record.waits += within(pool.holds.silences_since(record.started_at), record.started_at, record.ended_at)
        left_before_its_timeout = seconds < (self.request.timeout or 0) / 2  # As when its sandbox is killed.
        if self.request.timeout and not left_before_its_timeout:
            has_hung_up = True  # The finish comes on another connection, and may overtake the hang-up.
        if was_held(record, has_hung_up):
            record.ending = self._held_ending
            return None

        record.ending = Reason.HANG_UP
        if self._is_policys_work and has_hung_up and not left_before_its_timeout:
            record.flaw = Reason.HANG_UP
        if self._is_policys_work and any(wait.cause is Cause.OWN_QUEUE for wait in record.waits):
            record.flaw = Reason.SESSION_BUSY
        return pool.is_frozen_under(self._session.id, must_sample=may_be_paused_unsaid and pool.holds.is_silent)

    def _error(self) -> GatewayError | None:
        """Why the turn failed. None if it succeeded or is still running."""
        if not (self._turn and self._turn.done()):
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
