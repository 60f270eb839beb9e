"""The one owner of each policy's pause, version and engines. Each change is saved, and only then takes effect."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from msgspec.structs import replace

from gateway.backends.connect import require_changeable_weights
from gateway.control import groups
from gateway.control.calls import EngineState, NewEngine, PolicyAnswer
from gateway.control.links import Link, Links
from gateway.control.tables import Transaction
from gateway.control.worker import Status
from gateway.errors import Conflict, InvalidRequest, WorkerUnavailable
from gateway.scheduler.holds import Holds
from gateway.settings import GatewaySettings, engine_url
from recorder.requests import Cause
from recorder.run import EngineAddress, PolicyState, RunState
from recorder.terms import DEFAULT_POLICY
from recorder.turn import version_number

log = logging.getLogger("tokentape")

_ADAPTERS_KEPT = 64


class PolicyControl:
    """Changes the run's policies, and gives the workers their orders. Changes take effect in the order of arrival."""

    def __init__(self, links: Links) -> None:
        self.links = links
        self._tables = links.tables
        self._pauses: defaultdict[str, Holds] = defaultdict(Holds)
        self._in_order = asyncio.Lock()
        self._joining: set[str] = set()
        self._has_been_healthy = False

    def saved(self, name: str) -> PolicyState:
        """What a policy's trainer has said so far."""
        return self._tables.run.policy_named(name)

    @property
    def has_rolled_back(self) -> bool:
        """Whether any policy has."""
        return any(policy.rollbacks for policy in self._tables.run.policies.values())

    async def start(self, settings: GatewaySettings, is_new_run: bool) -> None:
        """Go on from the saved state, unless this `is_new_run`. An engine that can't be used stops the start."""
        run = RunState(policy=PolicyState(since=time.time())) if is_new_run else self._tables.run
        default = run.policy
        flagged = tuple(sorted(set(map(engine_url, settings.engines))))
        if default.flagged_engines != flagged:
            engines = {url: EngineAddress(url) for url in map(engine_url, settings.engines)}
            default = replace(default, engines=engines, flagged_engines=flagged)
        await self._tables.write(lambda db: db.announce(policy=default, named=run.named))
        for name, state in self._tables.run.policies.items():
            self._pauses[name].change(Cause.PAUSE if state.paused else None)
            _log_restored(name, state)
        await asyncio.gather(*map(self.links.follow, self.links.all))
        await asyncio.gather(*(link.worker.wait_for_engines() for link in self.links.serving))

    async def wait_for_earlier_changes(self, link: Link) -> None:
        """Return once a worker has followed every pause and resume that has already arrived."""
        async with self._in_order:
            pass
        await self.links.follow(link)

    async def pause(self, name: str, drain_seconds: float | None) -> None:
        """Hold a policy's new engine calls, and wait for its running ones: that long, or without limit for None.

        A worker that is frozen is waited for, since it would go on sampling. One that has died comes back paused.
        """

        async def pause_and_drain(link: Link) -> None:
            with contextlib.suppress(WorkerUnavailable):
                await self.links.follow(link)
                await link.worker.drain(name, drain_seconds)

        async with self._in_order:
            await self._change(name, paused=True)
            self._pauses[name].change(Cause.PAUSE)
        await asyncio.gather(*map(pause_and_drain, self.links.serving))

    async def resume(self, name: str, version: str | None, check: bool, adapter: str | None = None) -> None:
        """Announce a version, and let the held calls go on. With `check`, each engine's weights are tried first."""
        if check and name != DEFAULT_POLICY and not self.saved(name).has_own_engines:
            raise InvalidRequest(f"check tries a policy's own engines, and {name} has none. Resume it without check.")
        if adapter and not version:
            raise InvalidRequest("An adapter is announced together with its version. Give both.")
        saved = self.saved(name)
        if saved.version and version and version != saved.version and not adapter:
            for url in saved.engines if saved.has_own_engines else self.saved(DEFAULT_POLICY).engines:
                require_changeable_weights(url, version)

        def announce(db: Transaction) -> None:
            _note_step(db, name, version)
            last = db.run.policy_named(name)
            db.announce_policy(name, paused=False, check=check, resumed_at=time.time())
            if adapter or version not in (None, last.version):
                db.announce_policy(name, adapter=adapter)
            if adapter:
                earlier = [each for each in last.adapters.items() if each[0] != adapter]
                db.announce_policy(name, adapters=dict([*earlier, (adapter, version)][-_ADAPTERS_KEPT:]))
            if version is None or version != last.version:  # Only that says that the weights are the same.
                db.announce_policy(name, version=version or last.version, changed_at=time.time())

        async with self._in_order:
            await self._tables.write(announce)
            self._pauses[name].change(None)
        await self._tell_those_up()

    async def note_weights(self, version: str) -> None:
        """Take note that the embedded engine has been given the weights of a version, which may be a rollback too."""
        await self._tables.write(lambda db: _note_step(db, DEFAULT_POLICY, version))
        await self._tell_those_up()

    async def add_engine(self, new: NewEngine) -> EngineState:
        """Let an engine join every worker's pool. If one refuses it, none keeps it."""
        address = EngineAddress(engine_url(new.url), new.backend, new.labels)
        name = address.url
        if await self._engine_named(DEFAULT_POLICY, name) or self._owner_of(name) or name in self._joining:
            raise Conflict(f"The engine {name} is already in the pool. Only the default policy's engines are shared.")
        workers = [link.worker for link in self.links.serving if link.is_up]
        self._joining.add(name)
        try:
            await all_to_the_end(worker.add_engine(new.policy, address, new.api_key) for worker in workers)
            if new.api_key:
                self.links.engine_keys[name] = new.api_key
            async with self._in_order:
                engines = self.saved(new.policy).engines | {name: address}
                await self._change(new.policy, engines=engines, has_own_engines=True)
        except BaseException:
            if not self._owner_of(name):
                leaving = (worker.remove_engine(new.policy, name) for worker in workers)
                await asyncio.gather(*leaving, return_exceptions=True)
            raise
        finally:
            self._joining.remove(name)
        await self._tell_those_up()
        if engine := await self._engine_named(new.policy, name):
            return engine
        raise WorkerUnavailable(f"No worker answers. The engine {name} joins the pool once one does.")

    async def remove_engine(self, url: str) -> None:
        """Take an engine out of the pool, for good."""
        name = engine_url(url)
        if not (owner := self._owner_of(name)):  # It may be one of the program's that the gateway runs in.
            workers = [link.worker for link in self.links.serving if link.is_up]
            await all_to_the_end(worker.remove_engine(DEFAULT_POLICY, name) for worker in workers)
            return
        async with self._in_order:
            engines = {each: address for each, address in self.saved(owner).engines.items() if each != name}
            await self._change(owner, engines=engines)
        await self._tell_those_up()

    async def state(self, name: str = DEFAULT_POLICY) -> PolicyAnswer:
        """A policy's state. An engine has the worst view of any worker that answers, and the sum of its load."""
        statuses = (await self._statuses(name)).values()
        views_by_url: dict[str, list[EngineState]] = {}
        for status in statuses:
            for engine in status.engines:
                views_by_url.setdefault(engine.url, []).append(engine)
        engines = list(map(_merged, views_by_url.values()))
        return PolicyAnswer(
            policy=name,
            paused=self.saved(name).paused,
            paused_seconds=self._pauses[name].seconds(),
            running=sum(status.running for status in statuses),
            version=self.saved(name).version,
            failed={engine.url: engine.problem for engine in engines if engine.barred},
            engines=engines,
        )

    async def current_version(self, name: str) -> int | None:
        """The version that a lag is measured from: the announced one, or one that was loaded since.

        Without an announcement it is the newest of the policy's own engines.
        """
        if version_number(self.saved(name).version) is not None:
            return self.saved(name).step
        statuses = (await self._statuses(name)).values()
        labels = [engine.version for status in statuses for engine in status.engines if engine.policy == name]
        return max((number for number in map(version_number, labels) if number is not None), default=None)

    async def why_unhealthy(self) -> str | None:
        """None from when every worker has first had an engine, whatever happens later."""
        cause = None if self._has_been_healthy else await self._first_cause(lambda status: status.why_unhealthy)
        self._has_been_healthy = not cause
        return cause

    async def why_not_ready(self) -> str | None:
        """None if every worker can serve a turn now."""
        return await self._first_cause(lambda status: status.why_not_ready)

    async def is_holding(self, name: str) -> bool:
        """Whether no worker can serve a policy's turns now."""
        return all(status.why_not_ready for status in (await self._statuses(name)).values())

    async def _first_cause(self, cause_in: Callable[[Status], str | None]) -> str | None:
        statuses = await self._statuses(DEFAULT_POLICY)
        for number, link in enumerate(self.links.serving):
            cause = cause_in(statuses[link]) if link in statuses else "It doesn't answer, and may be restarting."
            if cause:
                return f"Worker {number}: {cause}" if link.url else cause
        return None

    async def _statuses(self, name: str) -> dict[Link, Status]:
        return await self.links.ask_those_up(lambda link: link.worker.status(name), self.links.serving)

    async def _engine_named(self, policy: str, url: str) -> EngineState | None:
        return next((engine for engine in (await self.state(policy)).engines if engine.url == url), None)

    def _owner_of(self, url: str) -> str | None:
        return next((name for name, policy in self._tables.run.policies.items() if url in policy.engines), None)

    async def _change(self, name: str, **changes: Any) -> None:
        await self._tables.write(lambda db: db.announce_policy(name, **changes))

    async def _tell_those_up(self) -> None:
        """Checks of the weights may take long, so a worker is waited for until it is found to be away."""

        async def tell(link: Link) -> None:
            following = self.links.in_the_background(self.links.follow(link))
            while link.is_up and not following.done():
                await asyncio.wait([following], timeout=0.5)

        await asyncio.gather(*map(tell, self.links.all))
        if self.has_rolled_back:
            await self.links.catch_up_with_all()  # This brings their marks to the shards.
        self.links.changes.announce()


def _note_step(db: Transaction, name: str, version: str | None) -> None:
    """A version below the last one is a rollback."""
    step, last = version_number(version), db.run.policy_named(name).step
    if step is not None:
        if last is not None and step < last:
            groups.roll_back(db, name, step)
        db.announce_policy(name, step=step)


def _merged(views: list[EngineState]) -> EngineState:
    worst = max(views, key=lambda view: (view.barred, bool(view.problem)))
    load = {"sessions": sum(view.sessions for view in views), "running": sum(view.running for view in views)}
    return worst.model_copy(update=load)


async def all_to_the_end(calls: Iterable[Awaitable[None]]) -> None:
    """Run calls at once, and raise a failure only when all have ended, so that none lands after it is undone."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if result:
            raise result


def _log_restored(name: str, state: PolicyState) -> None:
    if name != DEFAULT_POLICY:
        if state.paused:
            log.warning("The policy %s is still paused, as it was before the restart.", name)
        return
    if state.paused:
        log.warning("The gateway is still paused, as it was before its restart. POST /policy/resume ends that.")
    if state.version:
        log.info("The announced version is still %s, as it was before the restart.", state.version)
    if set(state.engines) != set(state.flagged_engines or ()):
        names = ", ".join(state.engines) or "none"
        log.warning(
            "The engines are still those of before the restart: %s. POST or DELETE /engines changes that.", names
        )
