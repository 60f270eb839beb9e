"""An open session, in memory.

Everything here runs on the event loop. Commits and the finish take one lock, so a turn is either in the store
before the session is judged, or never. The tree gains a turn only once the store has it.
"""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Protocol

import numpy as np
from msgspec import structs

from gateway import limits
from gateway.backends.prompts import PromptWriter
from gateway.errors import SessionFinished
from gateway.options import Finish, Sampling, SessionOptions
from gateway.policy.pause import Gate
from gateway.runtime.metrics import Metrics, bounded_reason
from gateway.sessions import outcome
from gateway.sessions.attempts import Attempts
from gateway.sessions.matching import Match
from gateway.sessions.origins import origin_of, restless_history
from gateway.templates.inputs import TemplateInputs
from recorder.messages import Tool
from recorder.session import SessionRecord
from recorder.store.writer import ShardWriter
from recorder.terms import Event, Origin, Outcome, Reason
from recorder.tree import Tree
from recorder.turn import Turn

_NOTHING = np.zeros(0)


class Running(Protocol):
    def interrupt(self, fault: Reason | None) -> None:
        """The session is being finished under this request, by its caller or for the gateway's `fault`."""


class OpenSession:
    def __init__(
        self,
        record: SessionRecord,
        tree: Tree,
        store: ShardWriter,
        gate: Gate,
        metrics: Metrics,
        on_finish: Callable[["OpenSession"], None],
    ) -> None:
        self.record = record
        self.tree = tree = Tree(map(_lightened, tree), tree.delivered)
        self.metrics = metrics
        self.log = logging.LoggerAdapter(logging.getLogger("tokentape"), {"session": record.id})
        self.sampling = Sampling.model_validate(record.sampling)
        self.options = SessionOptions.model_validate(record.options)
        self.events = Counter(record.counters)
        self.attempts = Attempts(tree)
        self.writer = PromptWriter()
        self.last_match: Match | None = None
        self.running: set[Running] = set()
        self.arrivals = itertools.count(1)
        """Numbers the requests that the outcome may be judged by, which side calls aren't."""
        self._judged_by = 0
        self.admitted = 0
        self.reading = asyncio.Semaphore(limits.SESSION_BODIES_AT_ONCE)
        """Held while a body arrives. The others wait in their sockets, not in memory."""
        self._store = store
        self._gate = gate
        self.paused_before_idling = 0.0
        self._on_finish = on_finish
        self._lock = asyncio.Lock()
        self._warned_of_roots = False

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def is_open(self) -> bool:
        return self.record.outcome is Outcome.OPEN

    @property
    def has_expired(self) -> bool:
        """Time spent paused doesn't count."""
        paused = self._gate.paused_seconds - self.paused_before_idling
        return self.is_open and not self.running and self.record.expires_at + paused <= time.time()

    def require_open(self) -> None:
        if not self.is_open:
            raise SessionFinished(f"Session {self.id} is finished ({self.record.outcome}). Create a new one.")

    def template_inputs(self, tools: Sequence[Tool]) -> TemplateInputs:
        """The date is the session's first, since a template that prints it must not change a stream's start."""
        return TemplateInputs(tools, self.options.template_args, datetime.fromtimestamp(self.record.created_at))

    def change(self, **fields: Any) -> None:
        self.record = structs.replace(self.record, **fields)

    async def commit(self, parent: Turn | None, turns: Sequence[Turn], *, delivered: bool = False) -> tuple[Turn, ...]:
        """Make the turns that answer one request durable, and give each its origin.

        `delivered` is for a turn that the gateway asked for itself, and so has already got.
        """
        async with self._lock:
            self.require_open()
            origin = origin_of(self.tree, parent, turns[0].context, turns[0].origin)
            turns = [replace(turn, origin=Origin.RESAMPLED if n else origin) for n, turn in enumerate(turns)]
            self.events.update(f"fork_{turn.origin}" for turn in turns if turn.origin not in (None, Origin.FIRST))
            arrived = {turn.id: True for turn in turns if delivered}
            await self.save(turns, arrived)
            self.tree.delivered |= arrived
            turns = list(map(_lightened, turns))
            for turn in turns:
                self.tree.add(turn)
                self.metrics.committed(turn)
        if parent is None:
            self._warn_of_roots()
        return tuple(turns)

    def note(self, delivered: Mapping[str, bool] | None = None) -> None:
        """Record deliveries and counts without waiting for the disk. A reply that arrived once has arrived."""
        if self.is_open:
            news = {turn: done for turn, done in (delivered or {}).items() if not self.tree.delivered.get(turn)}
            self.tree.delivered |= news
            self.save(delivered=news, hurry=False).add_done_callback(self._log_failure)

    def ended(self, arrival: int, ending: Reason | None) -> None:
        """The ending that stands is that of the latest request to arrive, in whatever order they end."""
        if arrival > self._judged_by and self.is_open:
            self._judged_by = arrival
            self.change(last_request=ending)

    def refuse(self, reason: Reason | None, decides: bool) -> None:
        """A request was turned away before its turn began. Without a reason, the last ending stands."""
        self.events[reason or Event.REQUEST_REFUSED] += 1
        if reason and decides:
            self.ended(next(self.arrivals), reason)
        self.note()

    def save(
        self, turns: Sequence[Turn] = (), delivered: Mapping[str, bool] | None = None, hurry: bool = True
    ) -> asyncio.Future[None]:
        counters = {str(name): count for name, count in sorted(self.events.items()) if count}
        self.metrics.counted(self.record.counters, counters)
        self.change(counters=counters, expires_at=time.time() + self.options.idle_timeout)
        self.paused_before_idling = self._gate.paused_seconds
        return self._store.save(self.record, turns, delivered, hurry=hurry)

    def interrupt(self, fault: Reason | None = None) -> None:
        """Judge and stop the running requests, as things stand now."""
        for request in list(self.running):
            request.interrupt(fault)

    async def abort(self, reason: Reason) -> None:
        await self.finish(Finish.model_validate({"outcome": "aborted", "reason": reason}), reason)

    async def finish(self, finish: Finish, fault: Reason | None = None) -> SessionRecord:
        async with self._lock:
            self.interrupt(fault)
            before = self.record
            self.record = outcome.judge(before, finish, self.tree) if self.is_open else outcome.amend(before, finish)
            try:
                await self.save(delivered=self.tree.delivered)  # Again, in case the disk was full when they were noted.
            except Exception:
                self.record = before
                raise
            if before.outcome is Outcome.OPEN:
                self.metrics.finished(self.record)
                self.log.info("Finished as %s (reason: %s).", self.record.outcome, bounded_reason(self.record))
            self._on_finish(self)
            return self.record

    def _warn_of_roots(self) -> None:
        if not self._warned_of_roots and (change := restless_history(self.tree)):
            self._warned_of_roots = True
            self.log.warning("Most turns open a new stream, because the harness keeps changing %s.", change)

    def _log_failure(self, write: asyncio.Future[None]) -> None:
        if not write.cancelled() and (error := write.exception()):
            self.log.error("%s", error)


def _lightened(turn: Turn) -> Turn:
    """What trainers replay can be a hundred times the rest. It is read from the store, so only its names are kept."""
    return replace(turn, extras=dict.fromkeys(turn.extras, _NOTHING)) if turn.extras else turn
