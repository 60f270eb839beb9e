"""Calls to a gateway's control routes. Every one can be repeated without harm, so passing faults are retried."""

import asyncio
import contextlib
import logging
import math
import secrets
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

import httpx
import msgspec

from recorder.encoding import TURNS_FORM, is_in_turns_form, unpack_turns
from recorder.errors import DamagedStore, TokentapeError, check_key
from recorder.terms import DEFAULT_POLICY, GroupState, Outcome, Split
from recorder.trajectory import Trajectory

log = logging.getLogger("tokentape")

Json = dict[str, Any]

RETRY_DELAYS = (0.2, 0.8, 1.0, 1.0, 2.0, *[5.0] * 119)
"""Ten minutes in all, which outlasts a gateway's drain and a slow start."""

LONG_POLL_SECONDS = 50.0
"""How long one call waits for a feed before it is made again. Proxies commonly end a silent call after a minute."""

_BRIEF_RETRIES = 10
"""How many of those fit in 30 seconds. No more are spent on a fault that doesn't look like a restart."""

_WAITING_POLL_SECONDS = 0.2
_TIDYING_SECONDS = 5.0
_ANSWER_SECONDS = 30.0

_AWAY_STATUSES = (502, 503, 504)
"""What a proxy or a front answers while the gateway behind it is away."""

BEAT_SECONDS = 10.0

_SHARED_WITH_SESSIONS = ("policy", "split", "idle_timeout")
_NOT_INHERITED = ("id", "adapter", "start_from", "wait_for_room", "other_policies")
_PAGE_SIZE = 200  # A session's metadata may be large, as a task's row is.


class ControlError(TokentapeError):
    """The gateway refused a call, or couldn't be reached."""


class Unacceptable(ControlError):
    """Something in a call's body is wrong, and nothing was changed."""


class NotFound(ControlError):
    """The gateway has no such session, or no such route."""


@dataclass(frozen=True, slots=True)
class ListedSession:
    """A session without its turns. `created_at` is in seconds since the epoch, and `Trajectory` describes the rest."""

    id: str
    group: str | None
    outcome: Outcome
    reason: str | None
    reward: float | None
    created_at: float
    metadata: dict[str, Any]
    counters: dict[str, int]
    task: str | None = None
    split: Split = Split.TRAIN
    group_size: int | None = None
    group_state: GroupState | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    environment: str | None = None
    policy: str = DEFAULT_POLICY


class Control:
    """The client through which a Recorder and `tokentape run` speak to one gateway. It belongs to one event loop.

    Args:
        url: The gateway's address.
        admin_key: Its admin key, if it has one.
        timeout: How many seconds the gateway may take over an answer. The default allows for a pause, which is silent
            until the running engine calls have ended.
        waits_for_start: Whether to keep trying an address at which nothing has answered yet. A trainer's gateway may
            still be starting, while a person at a terminal wants to hear at once of a wrong address.
    """

    def __init__(self, url: str, admin_key: str | None, *, timeout: float = 3600, waits_for_start: bool = True) -> None:
        check_key(admin_key, "The admin key")
        self.url = url.rstrip("/")
        self.admin_key = admin_key
        self._expects_gateway = waits_for_start
        self._has_answered = False
        self._owner = secrets.token_hex(12)
        self._open: set[Hashable] = set()
        """The sessions and groups that the gateway gives up unless it hears this owner's heartbeat."""
        self._heart: threading.Thread | None = None
        self._closed = threading.Event()
        self._entrances: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """By feed, the lock of the one call that waits for its room. Hundreds would take every connection."""
        self._waiting: dict[str, asyncio.Future[None]] = {}
        self._polling: asyncio.Task[None] | None = None
        authorization = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
        self._http = httpx.AsyncClient(
            headers=authorization | {"X-Tokentape-Owner": self._owner},
            timeout=httpx.Timeout(timeout, connect=10),
            trust_env=False,
            verify=not self.url.startswith("http://"),  # Reading the trusted certificates takes 50 ms of CPU.
        )

    async def create_session(self, options: Mapping[str, Any]) -> Json:
        """Open a session with the options of `POST /sessions`, and return its `id`, `base_url` and `api_key`."""
        creating = asyncio.create_task(self._create(options))
        try:
            created = await asyncio.shield(creating)
            self._keep_alive(created["id"])
            if created.get("is_waiting"):
                await self._wait_for_room(created["id"])
        except asyncio.CancelledError:
            async with _tidying_up():
                await self.finish_session((await creating)["id"], {"interrupted": True})
            raise
        return created

    async def _create(self, options: Mapping[str, Any]) -> Json:
        """The id is chosen here, so that a create whose answer was lost makes no second session."""
        session_id = secrets.token_hex(12)
        try:
            return await self.json("/sessions", {"id": session_id, **options})
        except ControlError as refusal:
            if session_id not in str(refusal):
                raise
        # The first one was made by a worker that is gone, and has given its place in its group up.
        return await self.json("/sessions", {"id": secrets.token_hex(12), **options})

    async def _wait_for_room(self, session_id: str) -> None:
        """One poll serves all that wait, since thousands of open calls would take every connection."""
        self._waiting[session_id] = asyncio.get_running_loop().create_future()
        if not self._polling or self._polling.done():
            self._polling = asyncio.create_task(self._poll_for_room())
        await self._waiting[session_id]

    async def _poll_for_room(self) -> None:
        while self._waiting:
            await asyncio.sleep(_WAITING_POLL_SECONDS)
            admitted = list(self._waiting)
            with contextlib.suppress(ControlError):  # If the gateway is gone, each session's next call says so.
                still_waiting = set((await self.json("/waiting"))["sessions"])
                admitted = [session_id for session_id in admitted if session_id not in still_waiting]
            for waiter in map(self._waiting.pop, admitted):
                if not waiter.done():
                    waiter.set_result(None)

    async def finish_session(self, session_id: str, verdict: Json, *, is_brief: bool = False) -> Json:
        """End a session with the caller's `verdict`, and return the outcome that the gateway settled on.

        With `is_brief` no restart is waited for, which suits a caller that is being interrupted.
        """
        finishing = asyncio.create_task(self.json(f"/sessions/{session_id}/finish", verdict, is_brief=is_brief))
        try:
            return await asyncio.shield(finishing)
        except asyncio.CancelledError:
            async with _tidying_up():
                await finishing
            raise
        finally:
            self._open.discard(session_id)

    async def score(self, session_id: str, reward: float | None, signals: Json, *, is_brief: bool = False) -> None:
        """Give a finished session its reward and signals."""
        if not math.isfinite(reward or 0):  # It would be sent as null.
            raise Unacceptable(f"The reward {reward} of session {session_id} can't be trained.")
        score = signals | {"reward": None if reward is None else float(reward), "only_scores": True}
        await self.json(f"/sessions/{quote(session_id, safe='')}/finish", score, is_brief=is_brief)

    async def begin_group(self, fields: Json, feed: str | None, options: Mapping[str, Any]) -> Json:
        """Declare a group, as soon as its feed has room. Those of one feed are begun in the order of their arrival.

        It has these `fields` of `POST /groups`, and its sessions will have the `options`. Gives that route's answer.
        """
        shared = {name: options[name] for name in _SHARED_WITH_SESSIONS if name in options}
        shared["other_feeds"] = [other["feed"] for other in other_settings(options).values() if other.get("feed")]
        new = {**fields, **shared, "feed": feed, "wait": LONG_POLL_SECONDS}
        async with self._entrances[feed] if feed and options.get("split") != Split.EVAL else contextlib.nullcontext():
            try:
                while not (answer := await self.json("/groups", new))["had_room"]:
                    pass
            except asyncio.CancelledError:  # The gateway may have begun it in the same moment.
                await self.give_up_group(new["name"])
                raise
        if answer["begun"]:
            self._keep_alive(("group", new["name"]))
        return answer

    async def close_group(self, name: str, *, is_brief: bool = False) -> None:
        """Say that no more sessions will join a group. `is_brief` is as for `finish_session`."""
        try:
            await self._fetch("/groups/close", {"name": name}, is_brief=is_brief)
        finally:
            self._open.discard(("group", name))

    async def give_up_group(self, name: str) -> None:
        """Close a group after an error, which a failure to do so mustn't hide."""
        try:
            await self.close_group(name, is_brief=True)
        except TokentapeError as failure:
            log.error("The group %r couldn't be closed. %s", name, failure)

    async def agents_end(self, session_id: str, seconds_ago: float) -> Json:
        """Ask, just once, for what the finish has to say of a session whose agent ended `seconds_ago`."""
        route = f"{self.url}/sessions/{session_id}/clock"
        with contextlib.suppress(httpx.TransportError):
            response = await self._http.get(route, params={"seconds_ago": seconds_ago}, timeout=_ANSWER_SECONDS)
            if response.is_success:
                clock = response.json()
                return {"agent_ended_first": not clock["is_interrupted"], "agents_turns": clock["turns"]}
        return {"agent_ended_first": False}

    async def trajectory(self, session_id: str) -> Trajectory:
        """Download everything that was recorded for a session."""
        answer = await self._fetch(f"/sessions/{quote(session_id, safe='')}", accept=TURNS_FORM)
        if not is_in_turns_form(answer):
            raise ControlError(f"The gateway at {self.url} is of another release. Install the same one on both sides.")
        try:
            return unpack_turns(answer)
        except DamagedStore as damage:  # Callers get the same error as when the gateway finds the damage.
            raise ControlError(str(damage)) from damage

    async def sessions(self, **filters: str | None) -> AsyncIterator[ListedSession]:
        """Each session that fits those `filters` of `GET /sessions` which aren't None, with one page in memory."""
        query = {name: value for name, value in filters.items() if value is not None}
        while True:
            page = await self.json(f"/sessions?{urlencode({**query, 'limit': _PAGE_SIZE})}")
            for session in msgspec.convert(page["sessions"], list[ListedSession]):
                yield session
            if page["next"] is None:
                return
            query["after"] = page["next"]

    async def json(
        self, path: str, body: Json | None = None, *, method: str | None = None, is_brief: bool = False
    ) -> Json:
        """Call any route that answers with a JSON object. The `method` is POST if there is a `body`, or else GET."""
        answer = await self._fetch(path, body, method=method, is_brief=is_brief)
        try:
            return msgspec.json.decode(answer, type=Json)
        except msgspec.DecodeError:
            raise ControlError(f"What answers at {self.url} isn't a Tokentape gateway.") from None

    async def close(self) -> None:
        """Drop the connections. The gateway goes on, and soon aborts the sessions that this has left open."""
        self._closed.set()
        if self._polling:
            self._polling.cancel()
        for waiter in self._waiting.values():
            if not waiter.done():
                waiter.set_exception(ControlError("The Recorder was closed while a session waited for room."))
        await self._http.aclose()

    def _keep_alive(self, thing: Hashable) -> None:
        self._open.add(thing)
        if not (self._heart and self._heart.is_alive()):  # A fork has the thread's object, but not the thread.
            self._heart = threading.Thread(target=self._beat, name="tokentape-heartbeat", daemon=True)
            self._heart.start()

    def _beat(self) -> None:
        """This has a thread of its own, since a training step may block the event loop for minutes."""
        route = f"{self.url}/owners/{self._owner}/heartbeat"
        while not self._closed.wait(BEAT_SECONDS):
            if self._open:
                with contextlib.suppress(httpx.HTTPError):  # A gateway that is away doesn't count the silence.
                    httpx.post(route, headers=self._http.headers, timeout=10, trust_env=False)

    async def _fetch(
        self,
        path: str,
        body: Json | None = None,
        accept: str = "application/json",
        *,
        method: str | None = None,
        is_brief: bool = False,
    ) -> bytes:
        method = method or ("GET" if body is None else "POST")
        try:
            content = None if body is None else msgspec.json.encode(body)
        except (TypeError, UnicodeError) as error:
            raise Unacceptable(f"A setting can't be sent as JSON: {error}.") from None
        # A restart is waited for only where a gateway has been seen. Any other address may just be wrong.
        outlasts_restart = self._has_answered and not is_brief
        for retries, delay in enumerate((0, *RETRY_DELAYS)):
            await asyncio.sleep(delay)
            if retries == _BRIEF_RETRIES + 1:
                log.warning("The gateway at %s is away. It is waited for, up to ten minutes in all.", self.url)
            try:
                response = await self._http.request(
                    method, self.url + path, content=content, headers={"Accept": accept}
                )
            except (httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
                raise ControlError(f"{self.url!r} isn't a gateway's address: {error}") from None
            except httpx.TransportError as error:
                problem = f"No gateway answers at {self.url} ({error!r}). Start one with tokentape serve."
                is_away = True
            else:
                self._expects_gateway = True
                if response.is_success:
                    self._has_answered = True
                    return response.content
                problem = f"The gateway answered {response.status_code}: {_error_message(response)}"
                if response.status_code == httpx.codes.NOT_FOUND:
                    raise NotFound(problem)
                if response.status_code in (httpx.codes.BAD_REQUEST, httpx.codes.REQUEST_ENTITY_TOO_LARGE):
                    raise Unacceptable(problem)
                if not response.is_server_error:
                    raise ControlError(problem)
                is_away = response.status_code in _AWAY_STATUSES
            is_worth_a_retry = retries < _BRIEF_RETRIES or (is_away and outlasts_restart)
            if not (self._expects_gateway and is_worth_a_retry):
                raise ControlError(problem)
        # The gateway is gone for good, so the calls that tidy up after this one don't each wait as long again.
        self._has_answered = False
        raise ControlError(problem)


def other_settings(options: Mapping[str, Any]) -> dict[str, Json]:
    """For each of an episode's `other_policies`, the arguments of its session, and perhaps the `feed` of its group."""
    given = options.get("other_policies") or {}
    if not isinstance(given, Mapping):
        given = {name: {} for name in ([given] if isinstance(given, str) else given)}
    if (own := options.get("policy", DEFAULT_POLICY)) in given:
        raise TokentapeError(f"other_policies has {own}, which is the session's own policy.")
    shared = {name: value for name, value in options.items() if name not in _NOT_INHERITED}
    group = options.get("group")
    return {
        name: {**shared, **own, "policy": name, "group": group and f"{group}/{name}"} for name, own in given.items()
    }


@contextlib.asynccontextmanager
async def _tidying_up() -> AsyncIterator[None]:
    """Give a cancelled caller a moment to end its session, which would hold its group back until it had expired."""
    with contextlib.suppress(ControlError, TimeoutError):
        async with asyncio.timeout(_TIDYING_SECONDS):
            yield


def _error_message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return response.text[:200]
