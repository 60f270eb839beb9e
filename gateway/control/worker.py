"""A worker as its coordinator sees it: one shard's sessions, and the policy that samples their turns.

From another process, each public method is a route under `/worker`, which needs the run's token. So its arguments and
its result are plain data. A turn calls nothing here, and so goes on while the coordinator is away.
"""

import asyncio
import contextlib
import hmac
import inspect
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any, cast, get_type_hints

import aiohttp
import msgspec
from msgspec import Struct
from pydantic import BaseModel

from gateway import errors
from gateway.backends.engine import Engine
from gateway.control.calls import Clock, Created, EngineState, Finished
from gateway.errors import (
    Conflict,
    Forbidden,
    GatewayError,
    InvalidRequest,
    NotFound,
    SetupError,
    Unauthorized,
    WorkerUnavailable,
)
from gateway.options import Finish, NewSession, StartFrom
from gateway.scheduler.admission import expected_seconds
from gateway.scheduler.policy import Policy
from gateway.sessions.branches import Excerpt, read_excerpt
from gateway.sessions.registry import Admitted, SessionRegistry, no_such_session
from gateway.settings import GatewaySettings, engine_url
from recorder.encoding import pack_turns
from recorder.errors import StoreError, TokentapeError
from recorder.run import EngineAddress, RunState
from recorder.session import Mark, SessionRecord
from recorder.store import outbox, queries
from recorder.store.reader import Snapshot
from recorder.takes import TakeRecord
from recorder.terms import DEFAULT_POLICY, Outcome

TOKEN_HEADER = "X-Tokentape-Run"
_FIRST_TRY_SECONDS = 10.0


class Orders(Struct, frozen=True):
    """All that a worker has to know of its run.

    Attributes:
        run: The saved state. Of two orders, those that were saved later hold.
        salt: What the cache's salt is made from.
        engine_keys: The keys of the engines that have their own.
    """

    run: RunState
    salt: str
    engine_keys: dict[str, str]


class Status(Struct):
    """How a worker's engines stand, and why it can't serve turns, if it can't."""

    running: int
    engines: list[EngineState]
    why_unhealthy: str | None
    why_not_ready: str | None


class Worker:
    """Serves a coordinator's calls. Without a `policy` it only keeps a shard that no longer gets sessions."""

    def __init__(self, sessions: SessionRegistry, policy: Policy | None, settings: GatewaySettings) -> None:
        self.sessions = sessions
        self._policy = policy
        self._store = sessions.store
        self._settings = settings
        self._orders: Orders | None = None
        self._following = asyncio.Lock()

    @property
    def policy(self) -> Policy:
        """The default policy, which gives the others."""
        assert self._policy
        return self._policy

    # Sessions. `caller` is the name under which a client sends heartbeats.

    async def create(
        self, given: dict[str, Any], admitted: Admitted, caller: str | None, excerpt: Excerpt | None
    ) -> Created:
        """Create a session from the body of `POST /sessions`, with its id. The coordinator fills in the address."""
        new = NewSession.over(self._settings.session_defaults, given)
        policy = self._checked_policy(new)
        key = await self.sessions.create(new, admitted, caller, excerpt, partial(self._require_owner, caller=caller))
        length = min(filter(None, [policy.context_length, new.max_stream_tokens]), default=None)
        is_waiting = self.sessions.is_waiting(admitted.id)
        return Created(id=admitted.id, base_url="", api_key=key, context_length=length, is_waiting=is_waiting)

    async def waiting(self) -> list[str]:
        """The sessions that wait for room before they start."""
        return self.sessions.waiting()

    async def task_lengths(self, tasks: list[str]) -> dict[str, float]:
        """Roughly how many seconds these tasks take, by their latest sessions in this shard."""
        found = await self._store.read(lambda shard: queries.task_lengths(shard, tasks))
        return {task: expected_seconds(turns, tokens) for task, turns, tokens in found}

    async def finish(self, session_id: str, finish: Finish, caller: str | None, is_offered: bool) -> Finished:
        """Judge a session. If its group `is_offered` to the feeds, what they train of it can't change."""

        def check(record: SessionRecord, amended: SessionRecord) -> None:
            self._require_owner(record, caller)
            if finish.only_scores and record.outcome is Outcome.OPEN:
                raise Conflict(f"Session {record.id} is still open. Score it once it has been finished.")
            is_changed = (record.untrained, record.turn_rewards) != (amended.untrained, amended.turn_rewards)
            if is_changed and is_offered and record.outcome is not Outcome.ABORTED:
                raise Conflict(
                    f"The group {record.group!r} has been offered to the feeds, so untrained and turn_rewards of "
                    f"session {record.id} can't change. Send them before the group's last reward, or with it."
                )

        return Finished.model_validate(await self.sessions.finish(session_id, finish, check), from_attributes=True)

    async def abandon(self, session_id: str) -> None:
        """Abort a session, if it is still open, because its owner has died."""
        await self.sessions.abort_for_lost_owner(session_id)

    async def make_way(self, session_id: str, caller: str | None) -> None:
        """Abort a session whose create is repeated, on a shard that no longer serves turns."""
        await self.sessions.make_way(session_id, caller)

    async def delete(self, session_id: str, caller: str | None) -> None:
        """Finish a session and remove it from the store."""
        await self.sessions.delete(session_id, partial(self._require_owner, caller=caller))

    async def packed(self, session_id: str, caller: str | None) -> bytes:
        """A session's rows, as `pack_turns` gives them."""
        return await self._store.read(lambda shard: pack_turns(shard, self._readable(shard, session_id, caller)))

    async def image(self, session_id: str, digest: str, caller: str | None) -> bytes:
        """The file of one of a session's images."""
        data = await self._store.read(lambda shard: shard.image(self._readable(shard, session_id, caller).id, digest))
        if data is None:
            raise NotFound(f"There is no image {digest!r} in a session {session_id!r}.")
        return data

    async def excerpt(self, start: StartFrom, caller: str | None) -> Excerpt:
        """The path that a `start_from` names."""
        return await self._store.read(
            lambda shard: read_excerpt(shard, self._readable(shard, start.session, caller), start)
        )

    async def clock(self, session_id: str, seconds_ago: float) -> Clock:
        """The clock that a session's time limit goes by."""
        return Clock.model_validate(await self.sessions.clock(session_id, seconds_ago))

    async def page(self, columns: dict[str, str | None], after: str, limit: int) -> list[SessionRecord]:
        """Up to `limit` sessions whose ids follow `after`, in that order."""
        return await self._store.read(lambda shard: queries.page(shard, columns, after, limit))

    # The run

    async def report(self, seen: dict[str, int], with_run: bool) -> outbox.Report:
        """What has changed in the shard. A worker that has had no orders yet says so by sending its copy of the run."""
        report, has_forgettable = await self._store.read(
            lambda shard: (
                outbox.report(shard, seen, with_run or not self._orders),
                outbox.has_forgettable(shard, seen),
            )
        )
        if has_forgettable:
            with contextlib.suppress(StoreError):  # A full disk mustn't keep the report back.
                await self._store.transact(lambda db: outbox.forget(db, seen))
        return report

    async def mark(self, marks: list[Mark]) -> None:
        """Keep what the coordinator has found out about finished sessions."""
        await self._store.mark(marks)

    async def keep_takes(self, records: list[TakeRecord]) -> None:
        """Keep the record of some takes."""
        await self._store.transact(partial(queries.keep_takes, takes=records))

    async def follow(self, orders: Orders) -> None:
        """Take on the pauses, versions and engines, unless later orders have come, and keep a copy of its state."""
        async with self._following:
            last = self._orders
            if last and last.run.saved_at >= orders.run.saved_at:
                return
            if self._policy:
                policies = {name: self.policy.named(name) for name in [*orders.run.policies, *self.policy.others]}
                self.policy.awaits_orders = False
                for name, policy in policies.items():
                    state, before = orders.run.policy_named(name), last.run.policy_named(name) if last else None
                    if state != before:
                        await policy.follow(state, before, f"{orders.salt} {name}", orders.engine_keys)
            self._orders = orders
            keeping = self._store.keep_run(orders.run)
        with contextlib.suppress(StoreError):  # A full disk mustn't undo a pause.
            await keeping

    async def share_caches(self, others: dict[str, float]) -> dict[str, float]:
        """Take the part of each cache that the other workers' demands leave, and give this one's own."""
        shares = [policy.own_pool.admission.share_with(others) for policy in self.policy.with_others()]
        return {cache: demand for share in shares for cache, demand in share.items()}

    async def favour(self, group_names: list[str]) -> None:
        """Serve these groups before others, since a trainer is waiting for them."""
        for policy in self.policy.with_others():
            policy.own_pool.admission.favour(group_names)

    async def wait_for_engines(self) -> None:
        """Give the engines that are up a moment to join, at the start. Raises SetupError if one can't be used."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.policy.first_tries(map(engine_url, self._settings.engines)), _FIRST_TRY_SECONDS)
        self._checked_policy(NewSession.over(self._settings.session_defaults, {}))

    async def drain(self, policy: str, seconds: float | None) -> None:
        """In a pause, wait for the running engine calls: that long, or without limit for None."""
        await self.policy.named(policy).drain(seconds)

    async def add_engine(self, policy: str, address: EngineAddress, key: str | None) -> None:
        """Let an engine join now, or raise why it can't."""
        try:
            await self.policy.named(policy).add_server(address, key)
        except SetupError as error:
            raise InvalidRequest(str(error)) from None

    async def remove_engine(self, policy: str, name: str) -> None:
        """Take an engine out that no orders name."""
        self.policy.named(policy).remove_engine(name)

    async def load_weights(self, path: str, version: str) -> None:
        """Give the embedded engine a folder of weights."""
        await self.policy.load_weights(path, version)

    async def status(self, name: str) -> Status:
        """How a policy's engines stand."""
        policy = self.policy.named(name)
        owner = name if policy.pool is policy.own_pool else DEFAULT_POLICY
        engines = [_engine_state(engine, owner) for engine in policy.pool.engines.values()]
        why_unhealthy = None if policy.pool.has_had_an_engine else policy.why_not_serving
        return Status(policy.gate.running, engines, why_unhealthy, self._store.problem or policy.why_not_serving)

    async def metrics(self) -> bytes:
        """Its metrics, in Prometheus's text format."""
        return self.sessions.metrics.text()

    def _checked_policy(self, new: NewSession) -> Policy:
        policy = self.policy.named(new.policy)
        policy.model.check_arguments(new.template_args)
        policy.check_sampling(new.sampling)
        return policy

    def _readable(self, shard: Snapshot, session_id: str, caller: str | None) -> SessionRecord:
        record = shard.session(session_id)
        if not record:
            raise no_such_session(session_id)
        self._require_owner(record, caller)
        return record

    def _require_owner(self, record: SessionRecord, caller: str | None) -> None:
        """Without an admin key, the session's own policy may be the caller."""
        if not self._settings.admin_key and record.is_closed_to(caller):
            raise Forbidden(
                f"Session {record.id} is open, and only the client that created it may read or end it. "
                "Wait for its finish, or start the gateway with --admin-key and send that key."
            )


def _engine_state(engine: Engine, policy: str) -> EngineState:
    return EngineState(
        url=engine.name,
        problem=engine.problem,
        barred=engine.is_quarantined,
        sessions=len(engine.sessions),
        running=engine.running,
        provenance=engine.provenance(),
        version=engine.version,
        policy=policy,
    )


def remote_worker(http: aiohttp.ClientSession, url: Callable[[], str], token: str, name: str) -> Worker:
    """Something that has a worker's methods, and calls the one at `url`. It raises what that raises."""

    class Remote:
        def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
            async def call(*arguments: object) -> Any:
                try:
                    address = f"{url()}/worker/{method}"
                    async with http.post(address, data=_encode(arguments), headers={TOKEN_HEADER: token}) as response:
                        answer = await response.read()
                except (aiohttp.ClientError, TimeoutError) as error:
                    raise WorkerUnavailable(f"{name} doesn't answer: {error!r}. It may be restarting.") from None
                if response.status == 422:
                    kind, message = msgspec.json.decode(answer)
                    raise getattr(errors, kind, GatewayError)(message)
                if not response.ok:
                    raise WorkerUnavailable(f"{name} answered {response.status}. Its log has the cause.")
                _, result = _decoders(method)
                return result.decode(answer) if result else answer

            return call

    return cast(Worker, Remote())


async def answer_remote_call(worker: Worker, method: str, body: bytes) -> tuple[int, bytes]:
    """Carry out a call that `remote_worker` has sent, and give the status and the body of its answer."""
    if method.startswith("_") or not inspect.iscoroutinefunction(getattr(Worker, method, None)):
        raise NotFound(f"A worker has no call {method!r}.")
    arguments, result = _decoders(method)
    try:
        value = await getattr(worker, method)(*arguments.decode(body))
    except TokentapeError as error:
        return 422, _encode([type(error).__name__, str(error)])
    return 200, _encode(value) if result else value


def require_token(given: str, token: str) -> None:
    """Refuse a caller that isn't the worker's coordinator. A policy can reach the worker's port too."""
    if not hmac.compare_digest(given.encode(), token.encode()):
        raise Unauthorized("Only the gateway's coordinator may call this route.")


@cache
def _decoders(method: str) -> tuple[msgspec.json.Decoder[Any], msgspec.json.Decoder[Any] | None]:
    """For a method's arguments and for its result, by its annotations. A result of bytes is sent as it is."""
    *arguments, result = get_type_hints(getattr(Worker, method)).values()
    of_arguments = msgspec.json.Decoder(tuple[*arguments], dec_hook=_as_model)  # type: ignore[valid-type]
    return of_arguments, None if result is bytes else msgspec.json.Decoder(result, dec_hook=_as_model)


def _as_model(kind: type[BaseModel], value: Any) -> BaseModel:
    return kind.model_validate(value)


_encode = msgspec.json.Encoder(enc_hook=lambda model: model.model_dump(mode="json", exclude_unset=True)).encode
