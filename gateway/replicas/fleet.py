"""The front's view of its replicas: how to call them, and the state of the policy that each has to be in.

Each change of that state, and each look at whether a replica has fallen out of it, holds one lock.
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
    status: int
    body: bytes
    content_type: str

    def json(self) -> Any:
        if self.status >= 400 and self.content_type != "application/json":
            raise ReplicaUnavailable(f"A replica answered {self.status}. Its log has the cause.")
        if self.status >= 400:
            kind = InvalidRequest if self.status < 500 else ReplicaUnavailable
            raise kind(msgspec.json.decode(self.body)["error"]["message"])
        return msgspec.json.decode(self.body or b"null")


class Fleet:
    def __init__(self, supervisor: Supervisor, settings: GatewaySettings) -> None:
        self.numbers = range(settings.workers)
        self.addresses: dict[int, str] = {}
        self.gate = Gate()
        self._supervisor = supervisor
        self._engines: dict[str, Json] = {engine_url(url): {"url": url} for url in settings.engines}
        self._checks_weights = False
        self._lock = asyncio.Lock()
        headers = {"Authorization": f"Bearer {settings.admin_key}"} if settings.admin_key else {}
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_connect=10)
        self._http = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers)

    def home_of(self, session_id: str) -> int:
        return zlib.crc32(session_id.encode()) % len(self.numbers)

    async def call(self, number: int, method: str, path: str, body: Json | None = None, **options: Any) -> Answer:
        data = None if body is None else msgspec.json.encode(body)
        try:
            async with self._http.request(method, self.addresses[number] + path, data=data, **options) as response:
                return Answer(response.status, await response.read(), response.content_type)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ReplicaUnavailable(f"Replica {number} doesn't answer: {error!r}. It may be restarting.") from None

    async def ask_all(self, method: str, path: str, body: Json | None = None, **options: Any) -> list[Any]:
        answers = await _all_to_the_end(self.call(number, method, path, body, **options) for number in self.numbers)
        return [answer.json() for answer in answers]

    async def start(self) -> None:
        self.addresses = {number: await self._supervisor.address(number) for number in self.numbers}
        await _all_to_the_end(map(self._bring_up_to_date, self.numbers))

    async def watch(self, number: int) -> NoReturn:
        """A replica that was restarted is paused and has no engines, until this notices."""
        last_problem = None
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            try:
                self.addresses[number] = await self._supervisor.address(number)
                state = (await self.call(number, "GET", "/policy")).json()
                if self._is_behind(state) or _engines_of(state) != set(self._engines):
                    async with self._lock:
                        await self._bring_up_to_date(number)
                last_problem = None
            except Exception as error:  # Whatever it is, the watch has to go on.
                if str(error) != last_problem:
                    log.warning("%s", last_problem := str(error))

    async def pause(self, asked: Json) -> None:
        """The lock is held until all are paused, but not while they drain, since a resume ends that wait."""
        async with self._lock:
            await self.gate.pause(0)
            pausing = asyncio.ensure_future(self.ask_all("POST", "/policy/pause", asked))
            while not (pausing.done() or all(state["paused"] for state in await self.ask_all("GET", "/policy"))):
                await asyncio.wait([pausing], timeout=0.01)
        await pausing

    async def resume(self, version: str | None, check: bool) -> None:
        async with self._lock:
            self.gate.version, self._checks_weights = version or self.gate.version, check
            self.gate.open()
            await _all_to_the_end(self._bring_up_to_date(number, is_resume=True) for number in self.numbers)

    async def add_engine(self, new: Json) -> None:
        """If some replicas take it and others don't, the watch takes it from the first again."""
        async with self._lock:
            if (name := engine_url(new["url"])) in self._engines:
                raise Conflict(f"The engine {name} is already in the pool.")
            await self.ask_all("POST", "/engines", new)
            self._engines[name] = new

    async def remove_engine(self, name: str) -> None:
        async with self._lock:
            if not self._engines.pop(name, None):
                raise NotFound(f"There is no engine {name!r} in the pool.")
            await self.ask_all("DELETE", "/engines", params={"url": name})

    async def close(self) -> None:
        await self._http.close()

    def _is_behind(self, state: Json) -> bool:
        return not state["paused"] if self.gate.paused else state["paused"] or state["version"] != self.gate.version

    async def _bring_up_to_date(self, number: int, is_resume: bool = False) -> None:
        """An engine that can't be added doesn't keep the replica from using the others."""
        state, problems = (await self.call(number, "GET", "/policy")).json(), []
        for name in _engines_of(state) - self._engines.keys():
            await self.call(number, "DELETE", "/engines", params={"url": name})
        for new in (new for name, new in self._engines.items() if name not in _engines_of(state)):
            try:
                (await self.call(number, "POST", "/engines", new)).json()
            except GatewayError as error:
                problems.append(error)
        if self.gate.paused and not state["paused"]:
            (await self.call(number, "POST", "/policy/pause")).json()
        elif not self.gate.paused and (is_resume or self._is_behind(state)):
            resume = {"version": self.gate.version, "check": self._checks_weights}
            (await self.call(number, "POST", "/policy/resume", resume)).json()
        if problems and not is_resume:
            raise problems[0]


async def _all_to_the_end(calls: Iterable[Awaitable[T]]) -> list[T]:
    """A failure is raised only once the others have ended, so that none lands after the next change of state."""
    tasks = list(map(asyncio.ensure_future, calls))
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


def _engines_of(state: Json) -> set[str]:
    return {engine["url"] for engine in state["engines"]}
