"""One request's life: it finds or starts the attempt that answers it, and records how it ended."""

import asyncio
import hashlib
import time
from collections.abc import Callable

import msgspec

from gateway.errors import GatewayError, SessionFinished
from gateway.policy.policy import Policy
from gateway.request import Reply, ReplyHeader, Request
from gateway.sessions.attempts import Attempt, new_mark
from gateway.sessions.matching import Match, match
from gateway.sessions.open_session import OpenSession
from gateway.templates.parsers.base import Delta
from gateway.turn.overrides import check_servable, lock
from gateway.turn.parse import reply_from
from gateway.turn.steps import TurnTaker
from recorder.errors import TokentapeError
from recorder.terms import Event, FinishReason, Purpose, Reason
from recorder.turn import Turn

_LIMITS = {FinishReason.LENGTH: Reason.MAX_TOKENS, FinishReason.LOOP: Reason.LOOP}


class Exchange:
    """Whoever makes one has to `close` it."""

    def __init__(
        self, policy: Policy, session: OpenSession, request: Request, on_delta: Callable[[Delta], None]
    ) -> None:
        session.require_open()
        self._policy, self._session, self._request = policy, session, request
        self._started, self._paused_before = time.monotonic(), policy.pool.gate.paused_seconds
        found = session.last_match = match(session.tree, request, session.last_match)
        digest = _digest(request, found)
        if attempt := session.attempts.retried_by(request, digest):
            session.events[Event.REQUEST_RETRIED] += 1
        else:
            is_live = session.options.delivery == "live" and request.stream and request.n == 1
            attempt = self._start(found, digest, on_delta if is_live else None)
        self.attempt = attempt
        self.header = ReplyHeader(attempt.mark.id, policy.model.files.name, int(attempt.created_at))
        attempt.waiting += 1
        session.running.add(self)
        purpose = session.tree.purpose(request.purpose, found.conversation, request.tools)
        self._arrival = 0 if purpose is Purpose.SIDE_CALL else next(session.arrivals)
        if replayed := {turn.id: True for turn in found.path if not session.tree.delivered.get(turn.id)}:
            session.note(replayed)

    def reply(self) -> Reply:
        """The answer, once the attempt is done."""
        if error := self._error():
            raise error
        return reply_from(self.attempt.turns, self._request, self._policy.model)

    def close(self, *, delivered: bool, fault: Reason | None = None) -> None:
        """`delivered`: the harness was still there when the last byte was sent. `fault`: the gateway's own."""
        attempt, session = self.attempt, self._session
        if self not in session.running:
            return
        self._record_ending(delivered, fault, self._was_mostly_paused())
        attempt.waiting -= 1
        if attempt.turns and (rest := time.monotonic() - self._started - attempt.engine_seconds) > 0:
            session.metrics.engine_seconds.observe(attempt.engine_seconds)
            session.metrics.gateway_seconds.observe(rest)
        if delivered or attempt.waiting:
            session.note({turn.id: True for turn in attempt.turns if delivered})
        else:
            attempt.stop()
            self._mark_undelivered(attempt.turns)

    def interrupt(self, fault: Reason | None) -> None:
        self._record_ending(bool(self.attempt.turns), fault)
        self.attempt.stop()

    def _start(self, found: Match, digest: str, on_delta: Callable[[Delta], None] | None) -> Attempt:
        session, request = self._session, self._request
        sampling = lock(session.sampling, session.options, request.sampling, session.events)
        check_servable(request, sampling, session.options, self._policy.model)
        session.events[Event.FIELD_PASSED_OVER] += len(request.fields_passed_over)
        session.events[Event.TOOL_PASSED_OVER] += len(request.tools_passed_over)
        attempt = session.attempts.add(Attempt(new_mark(request, digest)))
        taker = TurnTaker(self._policy, session, request, sampling, attempt, on_delta)
        attempt.result = asyncio.create_task(self._take(taker, found))
        attempt.result.add_done_callback(self._log_failure)
        return attempt

    async def _take(self, taker: TurnTaker, found: Match) -> tuple[Turn, ...]:
        """If everyone left during the commit, that is noted at once, before a finish that waits for it can run."""
        turns = await taker.take(found)
        if not taker.attempt.waiting:
            self._mark_undelivered(turns)
        return turns

    def _was_mostly_paused(self) -> bool:
        """A pause that is over still excuses a hang-up, if it took most of the harness's patience."""
        return self._policy.pool.gate.paused_seconds - self._paused_before > (time.monotonic() - self._started) / 2

    def _error(self) -> GatewayError | None:
        if self.attempt.result.cancelled():
            return SessionFinished(f"Session {self._session.id} was finished while this reply was being sampled.")
        error = self.attempt.result.exception()
        if error is None or isinstance(error, GatewayError):
            return error
        cause = str(error) if isinstance(error, TokentapeError) else "The gateway's log has the cause."
        return GatewayError(f"The turn wasn't recorded. {cause}")

    def _record_ending(self, delivered: bool, fault: Reason | None, was_held: bool = False) -> None:
        attempt, session = self.attempt, self._session
        error = self._error() if attempt.result.done() else None
        if error or fault:
            ending = error.reason if error else fault
        elif not delivered:
            was_held |= attempt.delayed or self._policy.pool.gate.paused
            ending = Reason.HANG_UP_WHILE_HELD if was_held else Reason.HANG_UP
        else:
            limits = [_LIMITS.get(turn.finish_reason) for turn in attempt.turns]
            ending = limits[0] if limits and all(limits) else None
        refused = error is not None and ending is None  # A refusal leaves the last ending standing.
        if refused or ending:
            session.events[ending or Event.REQUEST_REFUSED] += 1
        session.running.discard(self)
        if not refused:
            session.ended(self._arrival, ending)

    def _mark_undelivered(self, turns: tuple[Turn, ...]) -> None:
        unseen = [turn.id for turn in turns if turn.id not in self._session.tree.delivered]
        self._session.events[Event.REPLY_UNDELIVERED] += len(unseen)
        self._session.note(dict.fromkeys(unseen, False))

    def _log_failure(self, result: asyncio.Future[tuple[Turn, ...]]) -> None:
        error = None if result.cancelled() else result.exception()
        if error and not (isinstance(error, GatewayError) and error.status < 500):
            is_bug = not isinstance(error, TokentapeError)
            self._session.log.error("%s", error, exc_info=error if is_bug else None)


def _digest(request: Request, found: Match) -> str:
    """The parent stands for the history, so this costs only what the request adds."""
    history = found.parent.id if found.parent else request.tools
    wishes = request.sampling, request.n, request.tool_choice, request.forced_tool, request.schema
    return hashlib.blake2b(msgspec.json.encode((history, found.new, wishes)), digest_size=12).hexdigest()
