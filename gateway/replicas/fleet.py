"""The front's view of its replicas: how to call them, and the state of the policy that each has to be in.

That state is the pause, the version and the engines. One lock is held while it changes, and while a replica that has
fallen behind is brought up to date.
"""

import asyncio
import logging
import zlib
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import aiohttp
import msgspec

from gateway.errors import Conflict, GatewayError, InvalidRequest, NotFound, ReplicaUnavailable
from gateway.policy.pause import Gate
from gateway.replicas.supervisor import Supervisor
from gateway.settings import GatewaySettings, engine_url

log = logging.getLogger("tokentape")

T = TypeVar("T")
Json = dict[str, Any]

WATCH_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Answer:
    """A replica's HTTP response, which the front either decodes or passes on as it is."""

    status: int
    body: bytes
    content_type: str

    def json(self) -> Any:
        """Decode the body. If the replica answered with an error, raise that as the front's own."""
        if self.status < 400:
            return msgspec.json.decode(self.body or b"null")
        if self.content_type != "application/json":
            raise ReplicaUnavailable(f"A replica answered {self.status}. Its log has the cause.")
        message = msgspec.json.decode(self.body)["error"]["message"]
        if self.status < 500:
            raise InvalidRequest(message)
        raise ReplicaUnavailable(message)


class Fleet:
    """The replicas behind one front, numbered from 0. It calls them, and keeps their policy in the same state."""

    def __init__(self, supervisor: Supervisor, settings: GatewaySettings) -> None:
        self.numbers = range(settings.workers)
        self.addresses: dict[int, str] = {}
        self.gate = Gate()
        self._supervisor = supervisor
        self._engines: dict[str, Json] = {engine_url(url): {"url": url} for url in settings.engines}
        self._checks_weights = False
        self._lock = asyncio.Lock()
        headers = {"Authorization": f"Bearer {settings.admin_key}"} if settings.admin_key else {}
        connector = aiohttp.TCPConnector(limit=0)
        timeout = aiohttp.ClientTimeout(sock_connect=10)
        self._http = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers)

    def home_of(self, session_id: str) -> int:
        """The number of the replica on which a session with this id is created."""
        return zlib.crc32(session_id.encode()) % len(self.numbers)

    async def call(self, number: int, method: str, path: str, body: Json | None = None, **options: Any) -> Answer:
        """Call one replica, and return its answer whatever the status. `options` go to aiohttp.

        Raises ReplicaUnavailable if there is no answer.
        """
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self._http.request(method, self.addresses[number] + path, data=data, **options) as response:
                return Answer(response.status, await response.read(), response.content_type)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ReplicaUnavailable(f"Replica {number} doesn't answer: {error!r}. It may be restarting.") from None

    async def ask(self, number: int, method: str, path: str, body: Json | None = None, **options: Any) -> Any:
        """Call one replica, and return the JSON of its answer or raise its error."""
        answer = await self.call(number, method, path, body, **options)
        return answer.json()

    async def ask_all(self, method: str, path: str, body: Json | None = None, **options: Any) -> list[Any]:
        """Make the same call to every replica at once, and return the JSON of each answer, or raise the first error."""
        answers = await _gather_to_the_end(self.call(number, method, path, body, **options) for number in self.numbers)
        return [answer.json() for answer in answers]

    async def start(self) -> None:
        """Learn the addresses of replicas that have just started, give them their engines and let them serve."""
        self.addresses = {number: await self._supervisor.address(number) for number in self.numbers}
        await _gather_to_the_end(map(self._bring_up_to_date, self.numbers))

    async def watch(self, number: int) -> NoReturn:
        """Keep one replica up to date, until cancelled. After a restart it is paused and has no engines till then."""
        last_problem = None
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            try:
                self.addresses[number] = await self._supervisor.address(number)
                state = await self.ask(number, "GET", "/policy")
                if self._is_behind(state) or _engines_of(state) != set(self._engines):
                    async with self._lock:
                        await self._bring_up_to_date(number)
                last_problem = None
            except Exception as error:  # Whatever it is, the watch has to go on.
                if str(error) != last_problem:
                    last_problem = str(error)
                    log.warning("%s", last_problem)

    async def pause(self, asked: Json) -> None:
        """Pause every replica, with `asked` as the body of `POST /policy/pause`.

        The lock is held until all are paused. It isn't held while they drain, since a resume has to end that wait.
        """
        async with self._lock:
            self.gate.close()
            pausing = asyncio.ensure_future(self.ask_all("POST", "/policy/pause", asked))
            while not (pausing.done() or await self._are_all_paused()):
                await asyncio.wait([pausing], timeout=0.01)
        await pausing

    async def resume(self, version: str | None, check: bool) -> None:
        """Let every replica go on, under a new `version` if there is one. `check` is as in `POST /policy/resume`."""
        async with self._lock:
            self.gate.announce(version)
            self._checks_weights = check
            self.gate.open()
            await _gather_to_the_end(self._bring_up_to_date(number, is_resume=True) for number in self.numbers)

    async def add_engine(self, new: Json) -> None:
        """Add an engine to every replica, with `new` as the body of `POST /engines`.

        If one replica refuses it, the call fails, and `watch` removes it from those that took it.
        """
        async with self._lock:
            name = engine_url(new["url"])
            if name in self._engines:
                raise Conflict(f"The engine {name} is already in the pool.")
            await self.ask_all("POST", "/engines", new)
            self._engines[name] = new

    async def remove_engine(self, name: str) -> None:
        """Remove an engine from every replica. `name` is its address as `engine_url` spells it."""
        async with self._lock:
            if not self._engines.pop(name, None):
                raise NotFound(f"There is no engine {name!r} in the pool.")
            await self.ask_all("DELETE", "/engines", params={"url": name})

    async def close(self) -> None:
        """Close the connections to the replicas. Stopping them is the supervisor's job."""
        await self._http.close()

    async def _are_all_paused(self) -> bool:
        states = await self.ask_all("GET", "/policy")
        return all(state["paused"] for state in states)

    def _is_behind(self, state: Json) -> bool:
        """Whether a replica has missed a pause, a resume or a version."""
        if self.gate.paused:
            return not state["paused"]
        return bool(state["paused"] or state["version"] != self.gate.version)

    async def _bring_up_to_date(self, number: int, is_resume: bool = False) -> None:
        """Give a replica the front's engines, pause and version.

        An engine that can't be added doesn't keep the replica from using the others. Its error is raised at the end,
        unless this is a resume.
        """
        state = await self.ask(number, "GET", "/policy")
        problems = await self._update_engines(number, _engines_of(state))
        if self.gate.paused:
            if not state["paused"]:
                await self.ask(number, "POST", "/policy/pause")
        elif is_resume or self._is_behind(state):
            resume = {"version": self.gate.version, "check": self._checks_weights}
            await self.ask(number, "POST", "/policy/resume", resume)
        if problems and not is_resume:
            raise problems[0]

    async def _update_engines(self, number: int, present: set[str]) -> list[GatewayError]:
        """Make a replica's `present` engines those of the front, and return the errors of any that it refuses."""
        for name in present - self._engines.keys():
            await self.call(number, "DELETE", "/engines", params={"url": name})
        problems = []
        for name, new in self._engines.items():
            if name in present:
                continue
            try:
                await self.ask(number, "POST", "/engines", new)
            except GatewayError as error:
                problems.append(error)
        return problems


async def _gather_to_the_end(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Run calls at once, and raise a failure only when all have ended, so that none lands after the next change."""
    tasks = list(map(asyncio.ensure_future, calls))
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


def _engines_of(state: Json) -> set[str]:
    return {engine["url"] for engine in state["engines"]}
