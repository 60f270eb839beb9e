"""An open session, in memory. It owns the session's record, its tree of turns and its counters.

Everything here runs on the event loop. Commits and the finish take one lock, so a turn is either in the store
before the session is judged, or never. The tree gains a turn only once the store has it.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from msgspec import structs

from gateway.errors import SessionFinished
from gateway.metrics import Metrics, bounded_reason
from gateway.options import Finish, Sampling, SessionOptions
from gateway.request import Request
from gateway.scheduler.holds import Holds
from gateway.sessions import outcome
from gateway.sessions.attempts import Attempt, Attempts, Requests
from gateway.sessions.kinds import LONGEST_NAME, ModelNames
from gateway.sessions.matching import Match, find_match
from gateway.sessions.origins import fork_warning, with_origin
from gateway.sessions.replay import same_call
from gateway.templates.images.reading import SessionImages
from gateway.templates.inputs import TemplateInputs
from recorder.requests import ClockMarks
from recorder.session import SessionRecord, reread_tokens
from recorder.store.writer import ShardWriter
from recorder.terms import Event, Origin, Outcome, Purpose, Reason
from recorder.tree import Tree
from recorder.turn import Turn


class OpenSession:
    """The gateway's side of a session.

    None of its parts refers back to it, so its memory is free as soon as the registry lets it go.

    Args:
        record: The session's state, as the store has it or is about to.
        tree: The turns that it has so far.
        store: Where its state and its turns are written.
        holds: The gateway's pauses and outages, which its clock leaves out.
        metrics: The gateway's, in which its turns and events are counted too.
        model_name: That of the gateway's model.
        on_finish: Is called once a finish is in the store.
    """

    def __init__(
        self,
        record: SessionRecord,
        tree: Tree,
        store: ShardWriter,
        holds: Holds,
        metrics: Metrics,
        model_name: str,
        on_finish: Callable[["OpenSession"], None],
    ) -> None:
        self.id = record.id
        self.record = record
        self.tree = Tree(map(_without_extras, tree), tree.delivered)
        self.sampling = Sampling.model_validate(record.sampling)
        self.options = SessionOptions.model_validate(record.options)
        self.attempts = Attempts(self.tree.sampled())
        self.images = SessionImages(store, self.tree.image_digests())
        self._counters = Counter(record.counters)
        self.requests = Requests(record, self.options, holds, self._counters)
        self.metrics = metrics
        self.log = logging.LoggerAdapter(logging.getLogger("tokentape"), {"session": record.id})
        self.model_names = ModelNames(self.options.policy_models, model_name, self.tree, self.log)
        self.waits_to_start = False
        """Whether the scheduler has yet to find room for it, before its agent is started."""
        self._store = store
        self._holds = holds
        self._on_finish = on_finish
        self._lock = asyncio.Lock()
        self._unsaved_deliveries: dict[str, bool] = {}
        self._perhaps_unseen = [turn for turn in self.tree.sampled() if turn.id not in self.tree.delivered]
        """The turns that an earlier gateway committed, and may not have lived to send."""
        self._last_match: Match | None = None
        self._rewritten_calls = {each for turn in self.tree for each in turn.provenance.get("rewritten_calls", ())}
        self._has_warned_of_forks = False
        self._is_finishing = False

    @property
    def is_open(self) -> bool:
        """False once it has been finished."""
        return self.record.outcome is Outcome.OPEN

    @property
    def is_unused(self) -> bool:
        """Whether it is open, and has neither a turn nor a request in flight."""
        return self.is_open and not (self.requests.running or self.tree.sampled())

    def wait_to_start(self, start: asyncio.Future[None]) -> None:
        """Count as waiting until `start` is done. Only then does its idle time begin."""

        def note_start(_: object) -> None:
            self.waits_to_start = False
            if self.is_open:
                self.record = structs.replace(self.record, admitted_at=time.time())
                self.save_soon()

        if not start.done():
            self.waits_to_start = True
            self.count(Event.WAITED_FOR_CACHE)
            start.add_done_callback(note_start)

    def note_wait_for_cache(self, seconds: float) -> None:
        """Count a request that the scheduler has held."""
        self.count(Event.WAITED_FOR_CACHE)
        self.metrics.held(seconds)

    def require_open(self) -> None:
        """Raise the error that a harness gets from a finished session."""
        if not self.is_open:
            raise SessionFinished(f"Session {self.id} is finished ({self.record.outcome}). Create a new one.")
        if self._is_finishing:
            raise SessionFinished(f"Session {self.id} is being finished. Create a new one.")

    def options_for(self, purpose: Purpose | None) -> SessionOptions:
        """The options that hold for a request with this purpose."""
        return self.options.for_helpers() if purpose is Purpose.HELPER else self.options

    def template_inputs(self, request: Request) -> TemplateInputs:
        """What the chat template is given besides the messages.

        The date is the session's first, since a template that prints it must not change a stream's start.
        """
        arguments = request.template_args | self.options.template_args
        return TemplateInputs(request.tools, arguments, datetime.fromtimestamp(self.record.created_at))

    def count(self, event: str, times: int = 1) -> None:
        """Add to one of the trajectory's counters. It reaches the store with the next write."""
        if times:
            self._counters[event] += times

    def count_all(self, events: Mapping[str, int]) -> None:
        """Add to several of the counters."""
        for event, times in events.items():
            self.count(event, times)

    # Requests

    def match(self, request: Request) -> Match:
        """Find the recorded turn that a request continues."""
        self.require_open()
        ignores_edits = self.options.on_edit == "ignore" and not request.is_helpers
        return find_match(self.tree, request, self._last_match, ignores_edits=ignores_edits)

    def forget_last_match(self) -> None:
        """Let go of the last conversation as it was replayed, which is kept only to find the next match sooner."""
        self._last_match = None

    def mark_replayed(self, match: Match, purpose: Purpose | None) -> None:
        """Record that the replies which a request replays have evidently reached the harness.

        One that the conversation with this `purpose` may never have got, and goes on without, evidently hasn't.
        """
        self.mark_delivered(match.path)
        if self._perhaps_unseen:
            self.mark_undelivered(turn for turn in self._perhaps_unseen if self.tree.purpose_of(turn) is purpose)
            self._perhaps_unseen = [turn for turn in self._perhaps_unseen if turn.id not in self.tree.delivered]
        if self._unsaved_deliveries:
            self.save_soon()

    def mark_delivered(self, turns: Iterable[Turn]) -> None:
        """Record that these replies reached the harness."""
        delivered = self.tree.delivered
        self._record_deliveries({turn.id: True for turn in turns if not delivered.get(turn.id)})

    def mark_undelivered(self, turns: Iterable[Turn]) -> None:
        """Record that the harness left before these replies. One that arrived once has arrived for good."""
        unseen = {turn.id: False for turn in turns if turn.id not in self.tree.delivered}
        self.count(Event.REPLY_UNDELIVERED, len(unseen))
        self._record_deliveries(unseen)

    def _record_deliveries(self, deliveries: Mapping[str, bool]) -> None:
        if deliveries and self.is_open:
            self.tree.record_deliveries(deliveries)
            self._unsaved_deliveries |= deliveries

    # Turns

    async def commit_attempt(self, attempt: Attempt, match: Match, parent: Turn | None, turns: Sequence[Turn]) -> None:
        """Commit the turns that answer a harness's request, and complete its attempt."""
        attempt.is_stoppable = False
        rewritten_calls = self._newly_rewritten_calls(match)
        for turn in turns:
            if attempt.model:
                turn.provenance["asked_for"] = attempt.model[:LONGEST_NAME]
            if rewritten_calls:
                turn.provenance["rewritten_calls"] = rewritten_calls
        attempt.turns = await self.commit(parent, turns)
        attempt.prompt_length = turns[0].start
        if match.parent and not match.is_helpers:  # A side call shouldn't make the conversation lose its place.
            self._last_match = match
        if not attempt.waiters:  # This is recorded at once, before a finish that waits for the lock can run.
            self.mark_undelivered(attempt.turns)
            self.save_soon()

    async def commit(self, parent: Turn | None, turns: Sequence[Turn], *, delivered: bool = False) -> tuple[Turn, ...]:
        """Make sibling turns durable, and give each its origin.

        `delivered` is for a turn that the gateway asked for itself, and so already has.
        """
        async with self._lock:
            self.require_open()
            first, *others = turns
            turns = [
                with_origin(self.tree, parent, first),
                *(replace(each, origin=Origin.RESAMPLED) for each in others),
            ]
            for turn in turns:
                if turn.origin not in (None, Origin.FIRST) and not turn.is_helpers:
                    self.count(f"fork_{turn.origin}")
            deliveries = {turn.id: True for turn in turns if delivered}
            await self._store.save(self._updated_record(), turns, deliveries, images=self.images.files_of(turns))
            self.images.mark_saved(turns)
            self.tree.record_deliveries(deliveries)
            committed = tuple(map(_without_extras, turns))
            for turn in committed:
                self.tree.add(turn)
                self.metrics.committed(turn, reread_tokens(self.tree, turn))
        if not self._has_warned_of_forks and (warning := fork_warning(self.tree, committed[0])):
            self._has_warned_of_forks = True
            self.log.warning("%s", warning)
        return committed

    def _newly_rewritten_calls(self, match: Match) -> list[str]:
        """Count the calls that this request is the first to replay with another name or other arguments."""
        unseen = [pair for pair in match.replayed_calls if pair[0].id not in self._rewritten_calls]
        ids = sorted(ours.id for ours, theirs in unseen if not same_call(ours, theirs))
        self._rewritten_calls.update(ids)
        self.count(Event.CALL_REWRITTEN, len(ids))
        return ids

    # The finish

    async def abort(self, reason: Reason) -> None:
        """Finish the session as aborted, for a reason of the gateway's own."""
        self.requests.interrupt(is_out_of_time=False, fault=reason)
        await self.finish(Finish(outcome="aborted", reason=reason))

    async def finish(self, finish: Finish) -> SessionRecord:
        """Judge the session, or amend the verdict of one that is finished."""
        self._is_finishing = True
        try:
            self.requests.interrupt(finish.out_of_time)
            await self.requests.wait_for_probes()
            async with self._lock:
                return await self._judge_and_save(finish)
        finally:
            self._is_finishing = False

    async def _judge_and_save(self, finish: Finish) -> SessionRecord:
        before = self.record
        if self.is_open:
            judged = outcome.judge(structs.replace(before, evidence=self.requests.evidence), finish, self.tree)
        else:
            judged = outcome.amend(before, finish, self.tree)
        if finish.dry_run:
            return judged
        self.record = judged
        try:
            # Deliveries are written again, in case the disk was full when they were first recorded.
            await self._store.save(self._updated_record(), delivered=self.tree.delivered)
        except Exception:
            self.record = before
            raise
        if before.outcome is Outcome.OPEN:
            self.metrics.finished(self.record)
            self.log.info("Finished as %s (reason: %s).", self.record.outcome, bounded_reason(self.record))
        self._on_finish(self)
        return self.record

    # The store

    async def rekey(self, key_hash: str | None, owner: str | None) -> None:
        """Replace the session's key and owner, and start its idle time anew."""
        self.record = structs.replace(self.record, key_hash=key_hash, owner=owner)
        await self._store.rekey(self._updated_record())

    def save_soon(self) -> None:
        """Write the counters, endings and deliveries that have been recorded, without waiting for the disk."""
        if self.is_open:
            saving = self._store.save(self._updated_record(), delivered=self._unsaved_deliveries, hurry=False)
            saving.add_done_callback(self._log_failure)
            self._unsaved_deliveries = {}

    def _updated_record(self) -> SessionRecord:
        """Bring the record up to date for a write. Each write also starts the idle time anew."""
        record, now = self.record, time.time()
        counters = record.counters
        if counters.items() != self._counters.items():
            counters = {str(name): count for name, count in sorted(self._counters.items())}
            self.metrics.counted(record.counters, counters)
        uncharged_seconds, _ = self.requests.clock(now)
        self.record = structs.replace(
            record,
            counters=counters,
            evidence=self.requests.evidence if self.is_open else record.evidence,  # That on which it was judged.
            clock=ClockMarks(uncharged_seconds, self._holds.seconds()),
            expires_at=now + self.options.idle_timeout,
        )
        return self.record

    def _log_failure(self, write: asyncio.Future[None]) -> None:
        if not write.cancelled() and (error := write.exception()):
            self.log.error("%s", error)


def _without_extras(turn: Turn) -> Turn:
    """Extras can be a hundred times the rest of a turn. They are read from the store, so none of their rows is kept."""
    if not turn.extras:
        return turn
    return replace(turn, extras={name: array[:0].copy() for name, array in turn.extras.items()})
