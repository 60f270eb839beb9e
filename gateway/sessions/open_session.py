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
from typing import Any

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
from recorder.messages import ImageBytes
from recorder.session import SessionRecord, reread_tokens
from recorder.store.writer import ShardWriter
from recorder.terms import Event, Origin, Outcome, Purpose, Reason
from recorder.tree import Tree
from recorder.turn import Turn

_FRESH_SHARE = 0.9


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
        self.record = record
        self.tree = Tree(map(_without_extras, tree), tree.delivered)
        self.sampling = Sampling.model_validate(record.sampling)
        self.options = SessionOptions.model_validate(record.options)
        self.attempts = Attempts(self.tree.sampled())
        self.images = SessionImages(store, self.tree.image_digests())
        self._holds = holds
        self._counters = Counter(record.counters)
        self.requests = Requests(record, self.options, holds, self._counters)
        self.metrics = metrics
        self.log = logging.LoggerAdapter(logging.getLogger("tokentape"), {"session": record.id})
        self.model_names = ModelNames(self.options.policy_models, model_name, self.tree, self.log)
        self.start: asyncio.Future[None] | None = None
        """If it was created to wait for room: what is done when its agent may be started."""
        self._store = store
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
    def id(self) -> str:
        """What routes and the store know the session by."""
        return self.record.id

    @property
    def is_open(self) -> bool:
        """False once it has been finished."""
        return self.record.outcome is Outcome.OPEN

    @property
    def is_unused(self) -> bool:
        """Whether it is open, and has neither a turn nor a request in flight."""
        return self.is_open and not (self.requests.running or self.tree.sampled())

    @property
    def has_expired(self) -> bool:
        """Whether it has idled past its timeout. Time in which the gateway was held or down doesn't count."""
        expires_at = self.record.expires_at + self._holds.seconds() - self.record.clock.held_at_last_use
        return self.is_open and not (self.requests.running or self.waits_to_start) and expires_at <= time.time()

    @property
    def waits_to_start(self) -> bool:
        """Whether the scheduler has yet to find room for it."""
        return bool(self.start and not self.start.done())

    def wait_to_start(self, start: asyncio.Future[None]) -> None:
        """Count as waiting until `start` is done. Only then does its idle time begin."""
        self.start = start
        if self.waits_to_start:
            self.count(Event.WAITED_FOR_CACHE)
            start.add_done_callback(self._note_start)

    def _note_start(self, _: object) -> None:
        if self.is_open:
            self._change(admitted_at=time.time())
            self.save_soon()

    def renew_if_waiting(self) -> None:
        """Keep the store's copy far from its expiry, since the next gateway won't know that it was waiting."""
        if self.waits_to_start and self.record.expires_at - time.time() < _FRESH_SHARE * self.options.idle_timeout:
            self.save_soon()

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
        self._counters[event] += times

    def count_all(self, events: Mapping[str, int]) -> None:
        """Add to several of the counters."""
        self._counters.update(events)

    async def create(self, images: ImageBytes | None) -> None:
        """Write the session to the store for the first time, with the turns that it starts from and their `images`."""
        await self._store.create(self.record, list(self.tree), images)

    async def rekey(self, key_hash: str | None, owner: str | None) -> None:
        """Replace the session's key and owner, and start its idle time anew."""
        self._change(key_hash=key_hash, owner=owner)
        self._update_record()
        await self._store.rekey(self.record)

    # Requests

    def match(self, request: Request) -> Match:
        """Find the recorded turn that a request continues."""
        self.require_open()
        ignores_edits = self.options_for(request.purpose).on_edit == "ignore"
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

    # Turns

    async def commit_attempt(self, attempt: Attempt, match: Match, parent: Turn | None, turns: Sequence[Turn]) -> None:
        """Commit the turns that answer a harness's request, and complete its attempt."""
        attempt.make_unstoppable()
        if attempt.model:
            for turn in turns:
                turn.provenance["asked_for"] = attempt.model[:LONGEST_NAME]
        attempt.complete(await self.commit(parent, self._with_rewritten_calls(match, turns)))
        if match.parent and not match.is_helpers:  # A side call shouldn't make the conversation lose its place.
            self._last_match = match
        if attempt.is_abandoned:  # This is recorded at once, before a finish that waits for the lock can run.
            self.mark_undelivered(attempt.turns)
            self.save_soon()

    async def commit(self, parent: Turn | None, turns: Sequence[Turn], *, delivered: bool = False) -> tuple[Turn, ...]:
        """Make sibling turns durable, and give each its origin.

        `delivered` is for a turn that the gateway asked for itself, and so already has.
        """
        async with self._lock:
            self.require_open()
            turns = self._with_origins(parent, turns)
            deliveries = {turn.id: True for turn in turns if delivered}
            await self._save(turns, deliveries)
            self.images.mark_saved(turns)
            self.tree.record_deliveries(deliveries)
            committed = tuple(map(_without_extras, turns))
            for turn in committed:
                self.tree.add(turn)
                self.metrics.committed(turn, reread_tokens(self.tree, turn))
        self._warn_of_forks(committed[0])
        return committed

    def mark_delivered(self, turns: Iterable[Turn]) -> None:
        """Record that these replies reached the harness."""
        self._record_deliveries({turn.id: True for turn in turns if not self.tree.delivered.get(turn.id)})

    def mark_undelivered(self, turns: Iterable[Turn]) -> None:
        """Record that the harness left before these replies. One that arrived once has arrived for good."""
        unseen = {turn.id: False for turn in turns if turn.id not in self.tree.delivered}
        self.count(Event.REPLY_UNDELIVERED, len(unseen))
        self._record_deliveries(unseen)

    def _record_deliveries(self, deliveries: Mapping[str, bool]) -> None:
        if deliveries and self.is_open:
            self.tree.record_deliveries(deliveries)
            self._unsaved_deliveries |= deliveries

    def _with_rewritten_calls(self, match: Match, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Count each call that is replayed with another name or other arguments, in the first turn that follows."""
        unseen = [pair for pair in match.replayed_calls if pair[0].id not in self._rewritten_calls]
        ids = sorted(ours.id for ours, theirs in unseen if not same_call(ours, theirs))
        if not ids:
            return turns
        self._rewritten_calls.update(ids)
        self.count(Event.CALL_REWRITTEN, len(ids))
        return [replace(turn, provenance=turn.provenance | {"rewritten_calls": ids}) for turn in turns]

    def _with_origins(self, parent: Turn | None, turns: Sequence[Turn]) -> list[Turn]:
        first, *others = turns
        placed = [with_origin(self.tree, parent, first)]
        placed += [replace(turn, origin=Origin.RESAMPLED) for turn in others]
        for turn in placed:
            if turn.origin not in (None, Origin.FIRST) and not turn.is_helpers:
                self.count(f"fork_{turn.origin}")
        return placed

    def _warn_of_forks(self, turn: Turn) -> None:
        if self._has_warned_of_forks or turn.is_helpers:
            return
        if warning := fork_warning(self.tree, turn):
            self._has_warned_of_forks = True
            self.log.warning("%s", warning)

    # The finish

    async def abort(self, reason: Reason) -> None:
        """Finish the session as aborted, for a reason of the gateway's own."""
        self.requests.interrupt(is_out_of_time=False, fault=reason)
        await self.finish(Finish.model_validate({"outcome": "aborted", "reason": reason}))

    async def abandon(self, reason: Reason) -> None:
        """Finish the session as aborted because its owner has left it, which gives up its group."""
        await self.finish(Finish.model_validate({"interrupted": True, "reason": reason}))

    async def finish(self, finish: Finish) -> SessionRecord:
        """Judge the session, or amend the verdict of one that is finished."""
        self._is_finishing = True
        try:
            self.requests.interrupt(finish.out_of_time)
            await self.requests.wait_for_probes()
            return await self._judge_and_save(finish)
        finally:
            self._is_finishing = False

    async def _judge_and_save(self, finish: Finish) -> SessionRecord:
        async with self._lock:
            before = self.record
            if self.is_open:
                evidence = self.requests.evidence
                self.record = outcome.judge(structs.replace(before, evidence=evidence), finish, self.tree)
            else:
                self.record = outcome.amend(before, finish, self.tree)
            if finish.dry_run:
                judged, self.record = self.record, before
                return judged
            try:
                # Deliveries are written again, in case the disk was full when they were first recorded.
                await self._save(deliveries=self.tree.delivered)
            except Exception:
                self.record = before
                raise
            if before.outcome is Outcome.OPEN:
                self.metrics.finished(self.record)
                self.log.info("Finished as %s (reason: %s).", self.record.outcome, bounded_reason(self.record))
            self._on_finish(self)
            return self.record

    # The store

    def save_soon(self) -> None:
        """Write the counters, endings and deliveries that have been recorded, without waiting for the disk."""
        if self.is_open:
            deliveries = self._unsaved_deliveries
            self._unsaved_deliveries = {}
            self._save(deliveries=deliveries, hurry=False).add_done_callback(self._log_failure)

    def _save(
        self, turns: Sequence[Turn] = (), deliveries: Mapping[str, bool] | None = None, hurry: bool = True
    ) -> asyncio.Future[None]:
        self._update_record()
        return self._store.save(self.record, turns, deliveries, images=self.images.files_of(turns), hurry=hurry)

    def _update_record(self) -> None:
        """Bring the record up to date for a write. Each write also starts the idle time anew."""
        counters = {str(name): count for name, count in sorted(self._counters.items()) if count}
        self.metrics.counted(self.record.counters, counters)
        if self.is_open:  # A finished session keeps the evidence on which it was judged.
            self._change(evidence=self.requests.evidence)
        self._change(
            counters=counters,
            clock=self.requests.marks(),
            expires_at=time.time() + self.options.idle_timeout,
        )

    def _change(self, **fields: Any) -> None:
        self.record = structs.replace(self.record, **fields)

    def _log_failure(self, write: asyncio.Future[None]) -> None:
        if not write.cancelled() and (error := write.exception()):
            self.log.error("%s", error)


def _without_extras(turn: Turn) -> Turn:
    """Extras can be a hundred times the rest of a turn. They are read from the store, so none of their rows is kept."""
    if not turn.extras:
        return turn
    return replace(turn, extras={name: array[:0].copy() for name, array in turn.extras.items()})
