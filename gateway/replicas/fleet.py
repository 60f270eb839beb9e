"""The front's view of its replicas: how to call them, and the state of the policy that each has to be in.

That state is the pause, the version and the engines. One lock is held while the pause or the version changes, and
while a replica that has missed that is brought up to date. Engines, which may be slow, are added outside it.
"""

import asyncio
import contextlib
import itertools
import logging
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import aiohttp
import msgspec

from gateway.errors import Conflict, EngineUnavailable, GatewayError, InvalidRequest, NotFound, ReplicaUnavailable
from gateway.policy.pause import Gate
from gateway.policy.saved_state import SavedState, load_state, save_state
from gateway.replicas.supervisor import Supervisor
from gateway.server.continuity import log_restored
from gateway.settings import GatewaySettings, engine_url

log = logging.getLogger("tokentape")

T = TypeVar("T")
Json = dict[str, Any]

WATCH_SECONDS = 0.5
_FIRST_TRY_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Answer:
    """A replica's HTTP response, which the front either decodes or passes on as it is."""

    status: int
    body: bytes
    content_type: str
    pieces: AsyncIterator[bytes] | None = None
    """The body of a download, in place of `body`. It is read from the replica as it is passed on."""

    def json(self) -> Any:
        """Decode the body. If the replica answered with an error, raise that as the front's own."""
        if self.status < 400:
            return msgspec.json.decode(self.body or b"null")
        if self.content_type != "application/json":
            raise ReplicaUnavailable(f"A replica answered {self.status}. Its log has the cause.")
        error = msgspec.json.decode(self.body)["error"]
        if error["code"] == Conflict.code:
            raise Conflict(error["message"])
        if self.status < 500:
            raise InvalidRequest(error["message"])
        if error["code"] == EngineUnavailable.code:
            raise EngineUnavailable(error["message"])
        raise ReplicaUnavailable(error["message"])


class Fleet:
    """The replicas behind one front, numbered from 0. It calls them, and keeps their policy in the same state."""

    def __init__(self, supervisor: Supervisor, settings: GatewaySettings) -> None:
        self.numbers = range(settings.workers)
        self.addresses: dict[int, str] = {}
        self.gate = Gate()
        self.is_stopping = False
        self._supervisor = supervisor
        self._engines: dict[str, Json] = {engine_url(url): {"url": url} for url in settings.engines}
        self._joining: set[str] = set()
        self._checks_weights = False
        self._store = settings.store
        self._first_shard = settings.shard or 0
        self._watches: list[asyncio.Task[NoReturn]] = []
        self._lock = asyncio.Lock()
        headers = {"Authorization": f"Bearer {settings.admin_key}"} if settings.admin_key else {}
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(sock_connect=10)
        self._http = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers)

    def replica_for(self, name: str) -> int:
        """The number of the replica that a session's id, or the name of a group with a size, belongs to."""
        return zlib.crc32(name.encode()) % len(self.numbers)

    async def call(self, number: int, method: str, path: str, body: Json | None = None, **options: Any) -> Answer:
        """Call one replica, and return its answer whatever the status. `options` go to aiohttp.

        Raises ReplicaUnavailable if there is no answer.
        """
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self._http.request(method, self.addresses[number] + path, data=data, **options) as response:
                return Answer(response.status, await response.read(), response.content_type)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _unavailable(number, error) from None

    async def download(self, number: int, path: str, headers: dict[str, str]) -> Answer:
        """Get something from one replica that may be too large to hold. An error's body comes whole, as from `call`."""
        try:
            response = await self._http.get(self.addresses[number] + path, headers=headers)
            if response.status != 200:
                return Answer(response.status, await response.read(), response.content_type)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _unavailable(number, error) from None
        return Answer(response.status, b"", response.content_type, _pieces_of(response))

    async def ask(self, number: int, method: str, path: str, body: Json | None = None, **options: Any) -> Any:
        """Call one replica, and return the JSON of its answer or raise its error."""
        answer = await self.call(number, method, path, body, **options)
        return answer.json()

    async def ask_all(self, method: str, path: str, body: Json | None = None, **options: Any) -> list[Any]:
        """Make the same call to every replica at once, and return the JSON of each answer, or raise the first error."""
        answers = await _gather_to_the_end(self.call(number, method, path, body, **options) for number in self.numbers)
        return [answer.json() for answer in answers]

    async def start(self, is_new_run: bool) -> None:
        """Give replicas that have just started their engines and the saved pause and version, and keep them current.

        An engine that is down joins once it is up. One that is there and can't be used stops the start.
        """
        await self._restore(is_new_run)
        self.addresses = {number: await self._supervisor.address(number) for number in self.numbers}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_TRY_SECONDS):
                problems_by_replica = await _gather_to_the_end(map(self._update_engines, self.numbers))
            for problem in itertools.chain.from_iterable(problems_by_replica):
                if not isinstance(problem, EngineUnavailable):
                    raise problem
        await _gather_to_the_end(map(self._update_pause, self.numbers))
        for number in self.numbers:
            for chore in (self._keep_pause_current, self._keep_engines_current):
                self._watches.append(asyncio.create_task(_repeat(chore, number)))

    def stop_watching(self) -> None:
        """Stop keeping the replicas up to date, since they are about to be stopped."""
        self.is_stopping = True
        for watch in self._watches:
            watch.cancel()

    async def pause(self, asked: Json) -> None:
        """Pause every replica, with `asked` as the body of `POST /policy/pause`.

        The lock is held until all are paused. It isn't held while they drain, since a resume has to end that wait.
        """
        async with self._lock:
            self.gate.close()
            pausing = asyncio.ensure_future(self.ask_all("POST", "/policy/pause", asked))
            await self._save()
            while not (pausing.done() or await self._are_all_paused()):
                await asyncio.wait([pausing], timeout=0.01)
        await pausing

    async def resume(self, version: str | None, check: bool) -> None:
        """Let every replica go on, under a new `version` if there is one. `check` is as in `POST /policy/resume`."""
        async with self._lock:
            self.gate.announce(version)
            self._checks_weights = check
            self.gate.open()
            try:
                await self._save()
            finally:
                await _gather_to_the_end(self._update_pause(number, is_resume=True) for number in self.numbers)

    async def add_engine(self, new: Json) -> None:
        """Add an engine to every replica, with `new` as the body of `POST /engines`.

        If one replica refuses it, the call fails, and the engine is soon removed from those that took it.
        """
        name = engine_url(new["url"])
        states = await self.ask_all("GET", "/policy")
        lacking = [number for number in self.numbers if name not in _engines_of(states[number])]
        if name in self._joining or (name in self._engines and not lacking):
            raise Conflict(f"The engine {name} is already in the pool.")
        self._joining.add(name)
        try:
            await _gather_to_the_end(self.ask(number, "POST", "/engines", new) for number in lacking)
            self._engines[name] = new
        finally:
            self._joining.remove(name)

    async def remove_engine(self, name: str) -> None:
        """Remove an engine from every replica that has it. `name` is its address as `engine_url` spells it."""
        if not self._engines.pop(name, None):
            raise NotFound(f"There is no engine {name!r} in the pool.")
        await _gather_to_the_end(self.call(each, "DELETE", "/engines", params={"url": name}) for each in self.numbers)

    async def close(self) -> None:
        """Close the connections to the replicas. Stopping them is the supervisor's job."""
        self.stop_watching()
        await self._http.close()

    async def _restore(self, is_new_run: bool) -> None:
        state = load_state(self._store, self._first_shard)
        if is_new_run:
            if state != SavedState():
                await self._save()
            return
        self.gate.announce(state.version)
        self._checks_weights = state.check
        if state.paused:
            self.gate.close()
        log_restored(state)

    async def _save(self) -> None:
        state = SavedState(self.gate.paused, self.gate.version, self._checks_weights)
        await asyncio.to_thread(save_state, self._store, self._first_shard, state)

    async def _are_all_paused(self) -> bool:
        states = await self.ask_all("GET", "/policy")
        return all(state["paused"] for state in states)

    def _is_behind(self, state: Json) -> bool:
        """Whether a replica has missed a pause, a resume or a version."""
        if self.gate.paused:
            return not state["paused"]
        return bool(state["paused"] or state["version"] != self.gate.version)

    async def _keep_pause_current(self, number: int) -> None:
        """A replica that has been restarted is paused until this reaches it."""
        self.addresses[number] = await self._supervisor.address(number)
        if self._is_behind(await self.ask(number, "GET", "/policy")):
            async with self._lock:
                await self._update_pause(number)

    async def _keep_engines_current(self, number: int) -> None:
        """A replica that has been restarted has no engines until this reaches it."""
        if problems := await self._update_engines(number):
            raise problems[0]

    async def _update_pause(self, number: int, is_resume: bool = False) -> None:
        """Give a replica the front's pause and version."""
        state = await self.ask(number, "GET", "/policy")
        if self.gate.paused:
            if not state["paused"]:
                await self.ask(number, "POST", "/policy/pause")
        elif is_resume or self._is_behind(state):
            resume = {"version": self.gate.version, "check": self._checks_weights, "salt": self.gate.salt}
            await self.ask(number, "POST", "/policy/resume", resume)

    async def _update_engines(self, number: int) -> list[GatewayError]:
        """Make a replica's engines those of the front, and return the errors of any that it can't add."""
        present = _engines_of(await self.ask(number, "GET", "/policy"))
        for name in present - self._engines.keys() - self._joining:
            await self.call(number, "DELETE", "/engines", params={"url": name})
        missing = [new for name, new in self._engines.items() if name not in present | self._joining]
        problems = await asyncio.gather(*(self._try_to_add(number, new) for new in missing))
        return list(filter(None, problems))

    async def _try_to_add(self, number: int, new: Json) -> GatewayError | None:
        try:
            await self.ask(number, "POST", "/engines", new)
        except GatewayError as error:
            return error
        return None


async def _repeat(chore: Callable[[int], Awaitable[None]], number: int) -> NoReturn:
    """Keep doing a chore for one replica, until cancelled, and log each new problem once."""
    last_problem = None
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        try:
            await chore(number)
            last_problem = None
        except Exception as error:  # Whatever it is, the watch has to go on.
            if str(error) != last_problem:
                last_problem = str(error)
                log.warning("%s", last_problem)


async def _gather_to_the_end(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Run calls at once, and raise a failure only when all have ended, so that none lands after the next change."""
    tasks = list(map(asyncio.ensure_future, calls))
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


def _engines_of(state: Json) -> set[str]:
    return {engine["url"] for engine in state["engines"]}


def _unavailable(number: int, error: Exception) -> ReplicaUnavailable:
    return ReplicaUnavailable(f"Replica {number} doesn't answer: {error!r}. It may be restarting.")


async def _pieces_of(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    async with response:
        async for piece in response.content.iter_any():
            yield piece
