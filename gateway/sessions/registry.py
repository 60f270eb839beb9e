"""A gateway's sessions: creating, finding by id or key, finishing and expiring them.

Only open sessions that have been used since the start are in memory. The others are read from the store when
they are asked for. Whatever may load, add or remove a session holds the lock of its id.
"""

import asyncio
import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from gateway.errors import Conflict, Forbidden, InvalidRequest, ModelChanged, NotFound, Overloaded, Unauthorized
from gateway.options import SESSION_ID, Finish, NewSession, SessionOptions, StartFrom
from gateway.policy.policy import Policy
from gateway.runtime.changes import Changes
from gateway.runtime.metrics import Metrics
from gateway.sessions.branches import Excerpt, inherited_tree, read_excerpt
from gateway.sessions.open_session import OpenSession
from gateway.sessions.outcome import unattended
from gateway.sessions.owners import Owners
from gateway.sessions.signals import with_signals
from gateway.settings import GatewaySettings
from recorder.errors import GroupConflict, StoreError
from recorder.images import ImageBytes
from recorder.outcomes import last_fault
from recorder.requests import ClockMarks
from recorder.session import SessionRecord
from recorder.store.reader import Snapshot
from recorder.store.writer import ShardWriter
from recorder.terms import GroupState, Outcome, Reason
from recorder.tree import Tree

_CHOSEN_BY_THE_CALLER = ("group", "task", "split", "sampling", "metadata")
_WRONG_KEY = "This key doesn't open this session. Use the api_key that creating the session gave."


class SessionRegistry:
    """Every session of one shard."""

    def __init__(self, store: ShardWriter, policy: Policy, settings: GatewaySettings) -> None:
        policy.model.check_arguments(settings.session_defaults.get("template_args", {}))
        policy.check_sampling(NewSession.over(settings.session_defaults, {}).sampling)
        self.store = store
        self.metrics = Metrics()
        self.owners = Owners(self._is_reachable)
        self.group_changes = Changes()
        """Announced after each write that may have completed a group, or given one up."""
        self._policy = policy
        self._model = policy.model
        self._pool = policy.pool
        self._defaults = settings.session_defaults
        self._is_replica = settings.is_replica
        self.is_keyless = not settings.admin_key
        """Any local program may call, and a request with an unknown id or key opens a session."""
        self._most_open = settings.max_open_sessions
        self._open: dict[str, OpenSession] = {}
        self._ids_by_key: dict[str | None, str] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.metrics.open_sessions.set_function(lambda: len(self._open))
        self.metrics.paused.set_function(lambda: self._pool.is_paused)

    async def create(
        self, given: Mapping[str, Any], owner: str | None = None, excerpt: Excerpt | None = None
    ) -> tuple[str, str]:
        """Create a session, and give its id and key.

        Args:
            given: The body of `POST /sessions`.
            owner: The client's name, if it sends heartbeats.
            excerpt: What `start_from` names, if another replica has that session.
        """
        new = NewSession.over(self._defaults, given)
        if given.get("group_size") and not new.group:
            raise InvalidRequest("group_size needs a group: the name that the group's sessions share.")
        self.owners.hear_from(owner)
        self._model.check_arguments(new.template_args)
        self._policy.check_sampling(new.sampling)
        key = f"tt-{secrets.token_urlsafe(24)}"
        record = self._record(new.id or secrets.token_hex(12), new, _hash(key), owner)
        async with self._lock(record.id):
            existing = await self._find(record.id) if new.id else None
            if existing:
                await self.require_owner(record.id, owner)
                await self._reissue_key(existing, record)
            elif new.start_from:
                excerpt = excerpt or await self.excerpt(new.start_from, owner)
                if not excerpt:
                    name = new.start_from.session
                    raise InvalidRequest(f"start_from names the session {name!r}, which this gateway doesn't have.")
                await self._add(record, inherited_tree(excerpt, new, self._model.digest), excerpt.image_bytes)
            else:
                await self._add(record)
        return record.id, key

    async def for_harness(self, session_id: str | None, key: str, *, checks_key: bool = True) -> OpenSession:
        """The open session that a model route is called for. Without an id, the key picks it."""
        key_hash = _hash(key)
        session_id = session_id or await self._id_for(key, key_hash)
        session = self._open.get(session_id)
        if not session:
            async with self._lock(session_id):
                session = await self._find(session_id)
                if not session and self.is_keyless:
                    return await self._open_unasked(session_id)
        if not session or (checks_key and not self._accepts_key(session, key_hash)):
            raise Unauthorized(_WRONG_KEY)
        session.require_open()
        if session.record.model != self._model.digest:
            session.requests.add_failure(Reason.MODEL_CHANGED)
            session.save_soon()
            raise ModelChanged(f"Session {session.id} began under another tokenizer or template. Create a new one.")
        return session

    async def finish(self, session_id: str, finish: Finish) -> SessionRecord:
        """Stop a session's requests and judge it. Gives its record, with the verdict."""
        await self._pool.wait_for_earlier_changes()
        if running := self._open.get(session_id):
            with_signals(running.record, finish, running.tree)  # A finish that is refused must stop no request.
            running.requests.interrupt(finish.out_of_time)
        async with self._lock(session_id):
            session = await self._get(session_id, needs_turns=finish.names_turns)
            session.requests.interruption = self._interruption_of(session)
            try:
                return await session.finish(finish)
            except GroupConflict as conflict:
                raise Conflict(str(conflict)) from None

    async def clock(self, session_id: str) -> dict[str, Any]:
        """The clock that a session's time limit goes by, and whether the gateway has gone away under the session.

        A caller may conclude from this that its agent ended first, so whatever the agent met is in the store by then.
        """
        async with self._lock(session_id):
            session = await self._get(session_id)
        await self.store.flush()
        return session.requests.clock()._asdict() | {
            "is_interrupted": bool(self._interruption_of(session)),
            "last_fault": last_fault(session.requests.evidence),
        }

    async def options(self, session_id: str) -> SessionOptions:
        """What a session was created with, and the gateway's defaults for the rest."""
        async with self._lock(session_id):
            return (await self._get(session_id)).options

    async def delete(self, session_id: str) -> None:
        """Finish a session and remove it from the store."""
        async with self._lock(session_id):
            session = await self._get(session_id)
            await session.finish(Finish.model_validate({"interrupted": True}))
            await self.store.delete(session_id)
            self.group_changes.announce()

    async def expire(self, session_id: str) -> None:
        """Finish a session if it has idled past its timeout."""
        async with self._lock(session_id):
            session = await self._find(session_id)
            if not session or not session.has_expired:
                return
            session.count(Reason.EXPIRED)
            if session.record.implicit:  # Nobody finishes a session that nobody created, so this is its ordinary end.
                await session.finish(unattended(session.requests.evidence))
            else:
                await session.abandon(Reason.EXPIRED)

    async def abort_for_lost_owner(self, session_id: str) -> None:
        """Abort a session, if it is still open, because the client that created it has died."""
        async with self._lock(session_id):
            session = await self._find(session_id)
            if session and session.is_open:
                session.count(Reason.OWNER_LOST)
                await session.abandon(Reason.OWNER_LOST)

    async def excerpt(self, start: StartFrom, caller: str | None) -> Excerpt | None:
        """The path that a `start_from` names, if this shard has its session."""
        await self.require_owner(start.session, caller)
        return await self.store.read(lambda shard: read_excerpt(shard, start))

    async def require_owner(self, session_id: str, caller: str | None) -> None:
        """Refuse a control call about an open session from anyone but its owner, unless the admin key guards it."""
        if not self.is_keyless:
            return
        session = self._open.get(session_id)
        record = session.record if session else await self.store.read(lambda shard: shard.session(session_id))
        if record and record.is_closed_to(caller):
            raise Forbidden(
                f"Session {session_id} is open, and only the client that created it may read or end it. "
                "Wait for its finish, or start the gateway with --admin-key and send that key."
            )

    def _interruption_of(self, session: OpenSession) -> Reason | None:
        """The store would show a stop only after the restart, although no further request can arrive."""
        return session.requests.interruption or (Reason.GATEWAY_STOPPED if self._pool.holds.is_stopping else None)

    def _is_reachable(self) -> bool:
        """Whether heartbeats can arrive. A replica's come through its front, which first gives it its engines."""
        awaits_front = self._is_replica and not self._pool.has_had_an_engine
        return not (awaits_front or self._pool.holds.is_stopping)

    def _accepts_key(self, session: OpenSession, key_hash: str) -> bool:
        if session.record.implicit and self.is_keyless:
            return True
        return hmac.compare_digest(session.record.key_hash or "", key_hash)

    def _forget(self, session: OpenSession) -> None:
        self._pool.release(session.id)
        self._open.pop(session.id, None)
        self._ids_by_key.pop(session.record.key_hash, None)
        if session.record.group:
            self.group_changes.announce()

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
        return await self._add(self._record(session_id, NewSession.over(self._defaults, {}), key_hash=None))

    async def _add(
        self, record: SessionRecord, inherited: Tree | None = None, images: ImageBytes | None = None
    ) -> OpenSession:
        if len(self._open) >= self._most_open:
            raise Overloaded(f"The gateway already has {self._most_open:,} open sessions (--max-open-sessions).")
        session = self._keep(record, inherited or Tree())
        try:
            await session.create(images)
        except StoreError:
            self._forget(session)
            raise
        except GroupConflict as conflict:
            self._forget(session)
            refusal = InvalidRequest if record.implicit else Conflict  # A harness would retry a conflict.
            raise refusal(str(conflict)) from None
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
        session = OpenSession(record, tree, self.store, self._pool.holds, self.metrics, self._forget)
        if session.is_open:
            self._open[session.id] = session
            self._ids_by_key[session.record.key_hash] = session.id
        return session

    def _lock(self, session_id: str) -> asyncio.Lock:
        return self._locks.setdefault(session_id, asyncio.Lock())

    def _record(
        self, session_id: str, new: NewSession, key_hash: str | None, owner: str | None = None
    ) -> SessionRecord:
        now = time.time()
        return SessionRecord(
            id=session_id,
            group=new.group,
            group_size=new.group_size if new.group else None,
            group_state=GroupState.FILLING if new.group and new.group_size else None,
            task=new.task,
            split=new.split,
            model=self._model.digest,
            created_at=now,
            implicit=key_hash is None,
            sampling=new.sampling.recorded(),
            options=new.model_dump(mode="json", include=set(SessionOptions.model_fields)),
            metadata=new.metadata,
            key_hash=key_hash,
            owner=owner,
            expires_at=now + new.idle_timeout,
            clock=ClockMarks(held_at_last_use=self._pool.holds.seconds()),
        )


def no_such_session(session_id: str) -> NotFound:
    """The error for an id that the store doesn't have."""
    return NotFound(f"There is no session {session_id!r}.")


def _hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
