"""A gateway's sessions: creating, finding by id or key, finishing and expiring them.

Only open sessions that have been used since the start are in memory. The others are read from the store when
they are asked for. Whatever may load, add or remove a session holds the lock of its id.
"""

import asyncio
import hashlib
import hmac
import logging
import re
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from gateway.errors import Conflict, InvalidRequest, ModelChanged, NotFound, Overloaded, Unauthorized
from gateway.metrics import Metrics
from gateway.options import SESSION_ID, Finish, NewSession, SessionOptions
from gateway.scheduler.holds import Holds
from gateway.scheduler.policy import Policy
from gateway.scheduler.pool import Pool
from gateway.sessions.branches import Excerpt, inherited_tree
from gateway.sessions.open_session import OpenSession
from gateway.sessions.outcome import unattended, with_signals
from gateway.settings import GatewaySettings
from recorder.errors import StoreError
from recorder.messages import ImageBytes
from recorder.outcomes import last_fault
from recorder.requests import Cause, ClockMarks
from recorder.session import Draw, SessionRecord
from recorder.store.reader import Snapshot
from recorder.store.writer import ShardWriter
from recorder.terms import GroupState, Outcome, Reason
from recorder.tree import Tree

log = logging.getLogger("tokentape")

SWEEP_SECONDS = 1.0
BEAT_SECONDS = 2.0

_FRESH_SHARE = 0.9
_CHOSEN_BY_THE_CALLER = ("group", "task", "environment", "policy", "split", "sampling", "metadata")
_WRONG_KEY = "This key doesn't open this session. Use the api_key that creating the session gave."

Check = Callable[[SessionRecord], None]
"""Raises if the caller may not do this to a session."""


class Admitted(NamedTuple):
    """What the coordinator has settled for a new session."""

    id: str
    group_id: str = ""
    group_size: int | None = None
    expected_seconds: float = 0.0
    draw: Draw | None = None


class SessionRegistry:
    """Every session of one shard. Without a `policy` they can be read and ended, and get no turns."""

    def __init__(self, store: ShardWriter, policy: Policy | None, settings: GatewaySettings) -> None:
        self.store = store
        self.metrics = Metrics()
        self.holds = policy.holds if policy else Holds()
        """The default policy's."""
        self.holds.carry_over(store.held_seconds_at_start)
        self.admitting: Callable[[str, NewSession], AbstractAsyncContextManager[Admitted]] = _admitting_any
        """Is entered around the opening of a session that nobody has created."""
        self._policy = policy
        self._model = policy.model.digest if policy else ""
        self._defaults = settings.session_defaults
        self._opens_on_demand = not settings.admin_key
        """A request with an unknown id or key opens a session."""
        self._most_open = settings.max_open_sessions
        self._open: dict[str, OpenSession] = {}
        self._ids_by_key: dict[str | None, str] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.metrics.open_sessions.set_function(lambda: len(self._open))
        self.metrics.paused.set_function(lambda: self.holds.cause is Cause.PAUSE)
        if policy:
            for name, seconds in store.held_longer_at_start.items():
                policy.named(name).holds.carry_over(store.held_seconds_at_start + seconds)

            def total(of_pool: Callable[[Pool], float]) -> Callable[[], float]:
                return lambda: sum(of_pool(each.own_pool) for each in policy.with_others())

            self.metrics.cache_room.set_function(total(lambda pool: sum(each.room for each in pool.usable_caches())))
            self.metrics.cache_kept.set_function(
                total(lambda pool: sum(each.kept_tokens for each in pool.usable_caches()))
            )
            self.metrics.waiting_sessions.set_function(total(lambda pool: pool.admission.waiting_sessions))

    async def create(
        self, new: NewSession, admitted: Admitted, owner: str | None, excerpt: Excerpt | None, check: Check
    ) -> str:
        """Create a session, and give its key. `excerpt` is what `start_from` names. `check` guards one that exists."""
        key = f"tt-{secrets.token_urlsafe(24)}"
        async with self._lock(admitted.id):
            existing = await self._find(admitted.id)
            record = self._record(new, admitted, _hash(key), owner)  # After the wait, so rows are in order of age.
            if existing:
                check(existing.record)
                await self._reissue_key(existing, record)
            elif excerpt:
                await self._add(record, inherited_tree(excerpt, new, self._model), excerpt.image_bytes)
            else:
                await self._add(record, Tree())
            if new.wait_for_room and self._policy and (session := self._open.get(record.id)):
                admission = self._policy.named(record.policy).pool.admission
                live = admission.session(record.id, record.group, admitted.expected_seconds)
                session.wait_to_start(admission.ask_to_start(live))
        return key

    def is_waiting(self, session_id: str) -> bool:
        """Whether a session's agent is not to be started yet."""
        return session_id in self._open and self._open[session_id].waits_to_start

    def waiting(self) -> list[str]:
        """The ids of all such sessions."""
        return [session.id for session in self._open.values() if session.waits_to_start]

    async def for_harness(self, session_id: str | None, key: str, *, checks_key: bool = True) -> OpenSession:
        """The open session that a model route is called for. Without an id, the key picks it."""
        key_hash = _hash(key)
        session_id = session_id or await self._id_for(key, key_hash)
        session = self._open.get(session_id)
        if not session:
            async with self._lock(session_id):
                session = await self._find(session_id)
                if not session and self._opens_on_demand:
                    return await self._open_unasked(session_id)
        if not session:
            raise Unauthorized(_WRONG_KEY)
        needs_key = checks_key and not (session.record.implicit and self._opens_on_demand)
        if needs_key and not hmac.compare_digest(session.record.key_hash or "", key_hash):
            raise Unauthorized(_WRONG_KEY)
        session.require_open()
        if session.record.model != self._model:
            session.requests.add_failure(Reason.MODEL_CHANGED)
            session.save_soon()
            raise ModelChanged(f"Session {session.id} began under another tokenizer or template. Create a new one.")
        return session

    async def finish(
        self, session_id: str, finish: Finish, check: Callable[[SessionRecord, SessionRecord], None]
    ) -> SessionRecord:
        """Stop a session's requests and judge it. `check` is first shown its record without and with the signals."""
        if running := self._open.get(session_id):  # A finish that is refused must stop no request.
            check(running.record, with_signals(running.record, finish, running.tree))
            running.requests.interrupt(finish.out_of_time)
        async with self._lock(session_id):
            session = await self._get(session_id, needs_turns=finish.names_turns)
            if session is not running:
                check(session.record, with_signals(session.record, finish, session.tree))
            session.requests.interruption = self._interruption_of(session)
            return await session.finish(finish)

    async def clock(self, session_id: str, seconds_ago: float) -> dict[str, Any]:
        """The clock that a session's time limit goes by, and whether the gateway has gone away under the session.

        A caller may conclude from this that its agent ended first, so whatever the agent met is in the store by then.
        """
        moment = time.time() - seconds_ago
        async with self._lock(session_id):
            session = await self._get(session_id)
        later = takewhile(lambda turn: seconds_ago and (turn.times.finished_at or 0) > moment, reversed(session.tree))
        turns = len(session.tree) - len(list(later))
        await self.store.flush()
        uncharged_seconds, is_stopped = session.requests.clock(time.time())
        return {
            "uncharged_seconds": uncharged_seconds,
            "is_stopped": is_stopped,
            "is_interrupted": bool(self._interruption_of(session)),
            "turns": turns,
            "last_fault": last_fault(session.requests.evidence),
        }

    async def delete(self, session_id: str, check: Check) -> None:
        """Finish a session and remove it from the store."""
        async with self._lock(session_id):
            session = await self._get(session_id)
            check(session.record)
            await session.finish(Finish(interrupted=True))
            await self.store.delete(session_id)

    async def keep_up(self) -> NoReturn:
        """Keep ending the sessions that idle, and saving the held time, until cancelled."""
        last_beat = time.monotonic()
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            if time.monotonic() - last_beat >= BEAT_SECONDS:
                last_beat = time.monotonic()
                await self.beat()
            self._renew_the_waiting()
            try:
                for record in await self.store.read(lambda shard: shard.expired(time.time())):
                    if self._is_past_its_timeout(record):
                        await self._expire(record.id)
            except StoreError as error:
                log.error("An idle session can't be ended. %s", error)

    def _renew_the_waiting(self) -> None:
        """Keep the store's copies far from their expiry, since the next gateway won't know that they were waiting."""
        for session in self._open.values():
            fresh_until = session.record.expires_at - _FRESH_SHARE * session.options.idle_timeout
            if session.waits_to_start and fresh_until < time.time():
                session.save_soon()

    async def beat(self) -> None:
        """Save the held time, from which the next gateway on this shard goes on."""
        seconds = self.holds.seconds()
        others = self._policy.others if self._policy else {}
        await self.store.beat(seconds, [(name, other.holds.seconds() - seconds) for name, other in others.items()])

    def _holds_of(self, policy: str) -> Holds:
        return self._policy.named(policy).holds if self._policy else self.holds

    def _is_past_its_timeout(self, record: SessionRecord) -> bool:
        """Time in which the gateway was held or down doesn't count."""
        held_seconds = self._holds_of(record.policy).seconds() - record.clock.held_at_last_use
        return record.expires_at + held_seconds <= time.time()

    async def _expire(self, session_id: str) -> None:
        async with self._lock(session_id):
            session = await self._find(session_id)
            if not (session and session.is_open and self._is_past_its_timeout(session.record)):
                return
            if session.requests.running or session.waits_to_start:
                return
            session.count(Reason.EXPIRED)
            if session.record.implicit:  # Nobody finishes a session that nobody created, so this is its ordinary end.
                await session.finish(unattended(session.requests.evidence))
            else:
                await session.finish(Finish(interrupted=True, reason=Reason.EXPIRED))

    async def abort_for_lost_owner(self, session_id: str) -> None:
        """Abort a session, if it is still open, because the client that created it has died."""
        async with self._lock(session_id):
            session = await self._find(session_id)
            if session and session.is_open:
                session.count(Reason.OWNER_LOST)
                await session.finish(Finish(interrupted=True, reason=Reason.OWNER_LOST))

    async def make_way(self, session_id: str, owner: str | None) -> None:
        """Abort a session that its owner never got to use, and that can get no turns here. Its place is kept."""
        async with self._lock(session_id):
            session = await self._find(session_id)
            if session and session.is_unused and owner and session.record.owner == owner:
                await session.finish(Finish(outcome="aborted", reason=Reason.GATEWAY_STOPPED, retry=True))

    def _interruption_of(self, session: OpenSession) -> Reason | None:
        """The store would show a stop only after the restart, although no further request can arrive."""
        earlier = None if session.requests.is_going_on else session.requests.interruption
        return earlier or (Reason.GATEWAY_STOPPED if self.holds.is_stopping else None)

    def _forget(self, session: OpenSession) -> None:
        if self._policy:
            self._policy.named(session.record.policy).release(session.id)
        self._open.pop(session.id, None)
        self._ids_by_key.pop(session.record.key_hash, None)

    async def _reissue_key(self, session: OpenSession, new: SessionRecord) -> None:
        """A create whose answer was lost can be sent again."""
        old = session.record
        if not session.is_unused:
            raise Conflict(f"Session {old.id} exists and has been used. Choose another id.")
        has_other_size = old.group_size and new.group_size and old.group_size != new.group_size
        has_other_options = session.options != SessionOptions.model_validate(new.options)  # Old records lack some.
        differs = any(getattr(old, name) != getattr(new, name) for name in _CHOSEN_BY_THE_CALLER)
        if has_other_size or has_other_options or differs:
            raise Conflict(f"Session {old.id} exists with other settings. Choose another id.")
        self._ids_by_key.pop(old.key_hash, None)
        self._ids_by_key[new.key_hash] = session.id
        await session.rekey(new.key_hash, new.owner)

    async def _id_for(self, key: str, key_hash: str) -> str:
        if not key:
            raise Unauthorized("Under /v1 the API key picks the session, and the request has none.")
        named_by_key = f"key-{key_hash[:24]}"
        if key_hash in self._ids_by_key or named_by_key in self._open:
            return self._ids_by_key.get(key_hash, named_by_key)
        record = await self.store.read(lambda shard: shard.session_with_key(key_hash))
        return record.id if record else named_by_key

    async def _open_unasked(self, session_id: str) -> OpenSession:
        if not re.fullmatch(SESSION_ID, session_id):
            raise InvalidRequest("A session id is a letter or digit, then up to 127 of those or of '.', '_' and '-'.")
        new = NewSession.over(self._defaults, {})
        async with self.admitting(session_id, new) as admitted:
            return await self._add(self._record(new, admitted, key_hash=None), Tree())

    async def _add(self, record: SessionRecord, inherited: Tree, images: ImageBytes | None = None) -> OpenSession:
        if len(self._open) >= self._most_open:
            raise Overloaded(f"The gateway already has {self._most_open:,} open sessions (--max-open-sessions).")
        session = self._keep(record, inherited)
        try:
            await self.store.create(record, list(inherited), images)
        except StoreError:
            self._forget(session)
            raise
        return session

    async def _get(self, session_id: str, needs_turns: bool = False) -> OpenSession:
        if session := await self._find(session_id, needs_turns):
            return session
        raise no_such_session(session_id)

    async def _find(self, session_id: str, needs_turns: bool = False) -> OpenSession | None:
        """A finished session comes without its turns, unless the caller `needs_turns`."""

        def load(shard: Snapshot) -> tuple[SessionRecord | None, Tree]:
            record = shard.session(session_id)
            if record and (needs_turns or record.outcome is Outcome.OPEN):
                return record, shard.tree(record)
            return record, Tree()

        if session := self._open.get(session_id):
            return session
        record, tree = await self.store.read(load)
        return self._keep(record, tree) if record else None

    def _keep(self, record: SessionRecord, tree: Tree) -> OpenSession:
        name = self._policy.model.files.name if self._policy else ""
        session = OpenSession(record, tree, self.store, self._holds_of(record.policy), self.metrics, name, self._forget)
        if session.is_open:
            self._open[session.id] = session
            self._ids_by_key[session.record.key_hash] = session.id
        return session

    def _lock(self, session_id: str) -> asyncio.Lock:
        return self._locks.setdefault(session_id, asyncio.Lock())

    def _record(
        self, new: NewSession, admitted: Admitted, key_hash: str | None, owner: str | None = None
    ) -> SessionRecord:
        now = time.time()
        size = admitted.group_size or (new.group_size if new.group else None)
        return SessionRecord(
            id=admitted.id,
            group=new.group,
            group_id=admitted.group_id,
            group_size=size,
            group_state=GroupState.FILLING if size else None,
            task=new.task,
            environment=new.environment,
            policy=new.policy,
            draw=admitted.draw,
            split=new.split,
            model=self._model,
            created_at=now,
            implicit=key_hash is None,
            sampling=new.sampling.recorded(),
            options=new.model_dump(mode="json", include=set(SessionOptions.model_fields)),
            metadata=new.metadata,
            key_hash=key_hash,
            owner=owner,
            expires_at=now + new.idle_timeout,
            clock=ClockMarks(held_at_last_use=self._holds_of(new.policy).seconds()),
        )


def _admitting_any(session_id: str, _: NewSession) -> AbstractAsyncContextManager[Admitted]:
    return nullcontext(Admitted(session_id))


def no_such_session(session_id: str) -> NotFound:
    """The error for an id that the store doesn't have."""
    return NotFound(f"There is no session {session_id!r}.")


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
