"""Which sessions have room in a prefix cache, which wait for it, and where each goes.

When more histories are in use than a cache holds, each is evicted during its tool call, and every turn reads it all
again. So only as many sessions go on as fit. The rules are few:

1. A session that has room never waits.
2. The others wait in one line, the oldest group first. Those that a trainer is waiting for go before all.
3. The first in line goes when a cache has room for it to grow, or when an engine has too little to do.
4. When the sessions outgrow a cache, the smallest loses its room. So does one that has been idle for unusually long.
5. A call that has waited as long as it may is let through, and gets no room.
"""

import asyncio
import hashlib
import heapq
import itertools
import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from gateway.scheduler.ledger import BLOCK, Cache, History
from recorder.turn import TokenIds

_ADMIT_BELOW = 0.93
_HOLD_ABOVE = 0.96
_UNDERUSED_BELOW = 0.33
"""With less of its room in running calls, an engine gains more from another call than reading again costs it."""
_AND_FOR_SLOW_TOOLS = 0.25
"""That share rises by this much, times the share of their time that sessions spend in tools."""
_SLOW_TOOLS = 0.6
"""Tools are slow if sessions spend more than this share of their time in them."""
_LITTLE_REUSE = 0.3
"""If harnesses rewrite their histories and keep less of them than this, room for the idle ones gains nothing."""
_GROWTH_RESERVED = 0.4
"""Sessions don't all reach their full length at once, so a start needs room for only this much of what all will add."""
_LULL_IN_CALLS = 0.15
_LONG_IDLE_IN_CALLS = 2.0
_LONG_IDLE_IN_GAPS = 3.0

_TICK_SECONDS = 0.25
_USUAL_GROUP = 8
_MEMBERS_TOGETHER = 16
_TOLERATED_LOAD = 1.25
_REMEMBERED_GROUPS = 10_000
_MOST_HISTORIES = 64
_VALUES_IN_A_MEAN = 100
_SECONDS_A_TURN = 1.0
_SECONDS_A_TOKEN = 0.02


def expected_seconds(turns: float, sampled_tokens: float) -> float:
    """Roughly how long such an episode takes. Its recorded time won't do, since that depends on the load it met."""
    return _SECONDS_A_TURN * turns + _SECONDS_A_TOKEN * sampled_tokens


class _Mean:
    """The mean of the latest values, and a `guess` until there is one."""

    def __init__(self, guess: float) -> None:
        self.value = guess
        self.count = 0

    def add(self, value: float) -> None:
        self.count += 1
        self.value += (value - self.value) / min(self.count, _VALUES_IN_A_MEAN)


@dataclass(eq=False, slots=True)
class _Group:
    """Its members begin with the same prompt, so a cache that serves them all reads that once."""

    priority: float = 0.0
    members: int = 0
    cache: Cache | None = None
    is_named: bool = False
    is_awaited: bool = False


@dataclass(eq=False, slots=True)
class LiveSession:
    """An open session, and the cache that it keeps to.

    Attributes:
        routing_key: A router is asked to send the calls with one such key to one engine.
        gave_up_after: How many seconds its harness had waited when it last hung up in a hold.
    """

    group: _Group
    routing_key: str
    cache: Cache | None = None
    histories: list[History] = field(default_factory=list)
    start: "Ticket | None" = None
    gave_up_after: float = math.inf


class _Expected(Enum):
    HIT = auto()
    MISS = auto()
    EITHER = auto()


@dataclass(eq=False, slots=True)
class Ticket:
    """A place in the line, for one reply or for a session's start. `granted` is done once it may go on.

    Attributes:
        history: What the reply continues. A start has none.
        read_before: The length of the conversation's last prompt, which an engine has read already.
    """

    session: LiveSession
    history: History | None
    granted: asyncio.Future[None]
    read_before: int = 0
    expected: _Expected = _Expected.EITHER
    timer: asyncio.TimerHandle | None = None


class Admission:
    """The line and the ledgers of one gateway. `usable` gives the caches that can serve now.

    Unless it `is_on`, it holds nobody, and only places.
    """

    def __init__(self, usable: Callable[[], Sequence[Cache]], is_on: bool = True) -> None:
        self._usable = usable
        self._is_on = is_on
        self._sessions: dict[str, LiveSession] = {}
        self._groups: OrderedDict[str, _Group] = OrderedDict()
        self._line: list[tuple[bool, float, bool, int, Ticket]] = []
        self._arrivals = itertools.count()
        self._tick: asyncio.TimerHandle | None = None
        self._first_tokens = _Mean(8192)
        self._final_tokens = _Mean(0)
        self._call_seconds = _Mean(2.5)
        self._gap_seconds = _Mean(0)
        self._reused_share = _Mean(1)

    @property
    def waiting_sessions(self) -> int:
        """How many are in the line."""
        return len({ticket.session for *_, ticket in self._line if not ticket.granted.done()})

    def session(self, session_id: str, group_name: str | None, seconds: float = 0.0) -> LiveSession:
        """Find or add a session. A new group counts as older by the `seconds` that it takes, so as not to end last."""
        if session := self._sessions.get(session_id):
            return session
        group = self._group(group_name) if group_name else _Group()
        if not group.members:
            group.priority = time.monotonic() - seconds
        routing_key = session_id
        if group_name:
            digest = hashlib.blake2b(group_name.encode(), digest_size=12).hexdigest()  # A name may not suit a header.
            routing_key = f"{digest}-{group.members // _MEMBERS_TOGETHER}"
        group.members += 1
        self._sessions[session_id] = LiveSession(group, routing_key)
        return self._sessions[session_id]

    def favour(self, group_names: Iterable[str]) -> None:
        """Put the groups that a trainer is waiting for at the head of the line, and take their room last."""
        for name in group_names:
            self._group(name).is_awaited = True
        self._line = sorted((not place[-1].session.group.is_awaited, *place[1:]) for place in self._line)
        self._serve()

    def ask_to_start(self, session: LiveSession) -> asyncio.Future[None]:
        """Queue a session whose agent hasn't been started. The future is cancelled if the session ends first."""
        if not session.start:
            session.start = Ticket(session, None, asyncio.get_running_loop().create_future())
            self._queue(session.start)
        return session.start.granted

    def ask_to_call(self, session: LiveSession, prompt: TokenIds, is_main: bool, longest_hold: float) -> Ticket:
        """Queue a reply, for so many seconds at most. Whatever then happens, its ticket has to be given to `leave`."""
        loop = asyncio.get_running_loop()
        self._end_start(session)
        has_room = any(history.is_kept for history in session.histories)
        ticket = self._ticket(session, prompt, loop.create_future())
        if is_main and (ticket.read_before or len(session.histories) > 1):
            self._reused_share.add(
                1 if ticket.read_before else session.histories[0].share_kept_in(session.histories[-1])
            )
        for other in [each for each in session.histories if not each.has_call]:
            if (
                is_main or len(session.histories) > _MOST_HISTORIES
            ):  # Its sub-agents have ended, and so has an old branch.
                session.histories.remove(other)
                other.drop()
        if has_room:
            self._grant(ticket, session.cache)
        else:
            self._queue(ticket)
        if longest_hold <= 0:
            self._let_through(ticket)
        elif not ticket.granted.done():
            ticket.timer = loop.call_later(longest_hold, self._let_through, ticket)
        return ticket

    def place(self, ticket: Ticket, caches: Sequence[Cache]) -> Cache:
        """The cache for a granted ticket's next call. It stays where it is, if that is one of `caches`."""
        history = ticket.history
        assert history
        if history.cache and history.is_running:
            if history.cache in caches:
                return history.cache
            history.cache.end_call(history, time.monotonic())
        cache = self._choose(ticket.session, caches)
        self._put(ticket, cache)
        return cache

    def note_answer(self, ticket: Ticket, tokens: int, cached: int | None, salt: str, seconds: float) -> None:
        """Take in a call, after which its history has so many `tokens`."""
        history = ticket.history
        assert history and history.cache
        if cached is not None and salt == history.salt:
            self._correct(history.cache, history, ticket, cached)
        ticket.read_before = 0
        history.salt = salt
        history.cache.resize(history, tokens)
        self._call_seconds.add(seconds)

    def leave(self, ticket: Ticket) -> None:
        """End a reply, or its wait."""
        history = ticket.history
        assert history
        ticket.granted.cancel()
        if ticket.timer:
            ticket.timer.cancel()
        history.has_call = False
        if history.cache and history.is_running:
            if not self._is_underused(history.cache):
                history.cache.was_busy_at = time.monotonic()
            history.cache.end_call(history, time.monotonic())
            self._shed(history.cache)
            self._serve(history.cache)

    def release(self, session_id: str) -> None:
        """Give the room of a session that has ended to the next."""
        session = self._sessions.pop(session_id, None)
        if not session:
            return
        self._end_start(session)
        if session.histories:
            self._final_tokens.add(max(history.own_tokens for history in session.histories))
        for history in session.histories:
            history.drop()
        if session.cache:
            _count(session, -1)
            self._serve(session.cache)

    def share_with(self, others: Mapping[str, float]) -> dict[str, float]:
        """Divide each cache by demand, given how many tokens the other workers want of it. Gives this one's demands."""
        caches = self._usable()
        waiting = [ticket.history for *_, ticket in self._line if not ticket.granted.done()]
        wanted = sum(history.tokens if history else self._first_tokens.value for history in waiting)
        demands = {}
        for cache in caches:
            demand = BLOCK + cache.kept_tokens + len(cache.starting) * self._first_tokens.value + wanted / len(caches)
            demands[cache.name] = demand
            cache.set_share(demand / (demand + others.get(cache.name, 0)))
        return demands

    # Arriving

    def _group(self, name: str) -> _Group:
        group = self._groups.setdefault(name, _Group(is_named=True))
        if len(self._groups) > _REMEMBERED_GROUPS:
            self._groups.popitem(last=False)
        return group

    def _ticket(self, session: LiveSession, prompt: TokenIds, granted: asyncio.Future[None]) -> Ticket:
        ticket = Ticket(session, None, granted)
        extended = (each for each in reversed(session.histories) if not each.has_call and each.is_extended_by(prompt))
        history = next(extended, None)
        if history and history.cache:
            ticket.read_before = history.prompt_length
            if history.is_kept:
                ticket.expected = _Expected.HIT
            self._gap_seconds.add(time.monotonic() - history.idle_since)
            history.cache.resize(history, len(prompt))
        else:
            history = History.beginning_with(prompt, session)
            session.histories.append(history)
        history.note_prompt(prompt)
        history.has_call = True
        ticket.history = history
        return ticket

    def _end_start(self, session: LiveSession) -> None:
        if session.start:
            session.start.granted.cancel()
        if session.cache:
            session.cache.starting.pop(session, None)

    # The line

    def _queue(self, ticket: Ticket) -> None:
        """With slow tools all go in turn, since the youngest would otherwise be left to run alone at the end."""
        is_start = ticket.history is None
        goes_in_turn = not is_start and self._share_in_tools > _SLOW_TOOLS
        since = time.monotonic() if goes_in_turn else ticket.session.group.priority
        heapq.heappush(self._line, (not ticket.session.group.is_awaited, since, is_start, next(self._arrivals), ticket))
        self._serve()

    def _serve(self, changed: Cache | None = None) -> None:
        """Let the first in line go while they can. If only one cache has `changed`, no other can have room for them."""
        while self._line:
            ticket = self._line[0][-1]
            if not ticket.granted.done():
                if changed and not (self._has_room(changed, ticket) or self._needs_work(changed)):
                    break
                usable = self._usable()
                caches = [cache for cache in usable if self._has_room(cache, ticket)]
                caches = caches or [cache for cache in usable if self._needs_work(cache)]
                if usable and not caches:
                    break
                self._grant(ticket, self._choose(ticket.session, caches) if caches else None)
            heapq.heappop(self._line)
        if self._line and not self._tick:
            self._tick = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._look_again)

    def _look_again(self) -> None:
        self._tick = None
        if not self._first_tokens.count:  # Agents that are slow to start mustn't be held for a guess.
            self._first_tokens.value /= 2
        self._serve()

    def _take_from_the_idle(self, cache: Cache) -> None:
        long_idle = max(_LONG_IDLE_IN_CALLS * self._call_seconds.value, _LONG_IDLE_IN_GAPS * self._gap_seconds.value)
        long_ago = time.monotonic() - long_idle
        while (history := cache.longest_idle) and history.idle_since < long_ago:
            history.drop()
        while cache.starting and next(iter(cache.starting.values())) < long_ago:
            cache.starting.popitem(last=False)

    def _let_through(self, ticket: Ticket) -> None:
        if not ticket.granted.done():
            usable = self._usable()
            self._grant(ticket, self._choose(ticket.session, usable) if usable else None, gets_room=False)

    # Room

    def _load(self, cache: Cache) -> float:
        return cache.used_tokens + len(cache.starting) * self._first_tokens.value

    def _has_room(self, cache: Cache, ticket: Ticket) -> bool:
        """Sessions that have been idle for unusually long give theirs up, if it is needed."""
        if not self._is_on or self._fits(cache, ticket):
            return True
        self._take_from_the_idle(cache)
        return self._fits(cache, ticket)

    def _fits(self, cache: Cache, ticket: Ticket) -> bool:
        if ticket.history:
            need: float = cache.tokens_to_add(ticket.history)
        else:
            at_their_ends = (len(cache.kept) + len(cache.starting) + 1) * self._final_tokens.value
            need = self._first_tokens.value + _GROWTH_RESERVED * max(0, at_their_ends - cache.kept_tokens)
        return self._load(cache) + need <= _ADMIT_BELOW * cache.room

    @property
    def _share_in_tools(self) -> float:
        return self._gap_seconds.value / (self._gap_seconds.value + self._call_seconds.value + 1e-9)

    def _is_underused(self, cache: Cache) -> bool:
        busy = cache.running_tokens + len(cache.starting) * self._first_tokens.value
        if self._reused_share.value < _LITTLE_REUSE:
            return True
        return busy < (_UNDERUSED_BELOW + _AND_FOR_SLOW_TOOLS * self._share_in_tools) * cache.plausible_room

    def _needs_work(self, cache: Cache) -> bool:
        """Calls that were sampled in one batch end together. With quick tools, the lull that follows says nothing."""
        has_quick_tools = self._share_in_tools < _LULL_IN_CALLS
        was_just_busy = time.monotonic() - cache.was_busy_at < _LULL_IN_CALLS * self._call_seconds.value
        is_in_a_lull = has_quick_tools and was_just_busy and cache.longest_idle
        return not is_in_a_lull and self._is_underused(cache)

    def _shed(self, cache: Cache) -> None:
        """Give up what the engine has had to evict, and then, if the rest is still too much, the smallest sessions."""
        while cache.used_tokens > cache.room and (history := cache.longest_idle):
            history.drop()
        while self._is_on and cache.kept_tokens > _HOLD_ABOVE * cache.room and not self._is_underused(cache):
            sizes: Counter[Any] = Counter()
            for history in cache.kept:
                sizes[history.session] += history.tokens
            smallest = min(sizes, key=lambda session: (session.group.is_awaited, sizes[session]))
            for history in [each for each in cache.kept if each.session is smallest]:
                history.drop()

    def _correct(self, cache: Cache, history: History, ticket: Ticket, cached: int) -> None:
        """A first prompt may be in the cache for another session's sake, so only the tokens after it are evidence."""
        own_tokens = ticket.read_before - len(history.blocks) * BLOCK
        if own_tokens < 2 * BLOCK:
            return
        is_hit = ticket.read_before - cached < own_tokens / 2
        if ticket.expected is _Expected.HIT and is_hit:
            cache.note_hit(history, wants_more_room=bool(self._line))
        elif ticket.expected is _Expected.HIT:
            cache.note_miss(history, time.monotonic())
        elif ticket.expected is _Expected.MISS and is_hit:
            cache.note_unexpected_hit(history)

    # Placing

    def _choose(self, session: LiveSession, caches: Sequence[Cache]) -> Cache:
        """Where the session has been; or with its group, unless that is much the busier; or where there is least."""
        if session.cache and session.cache in caches:
            return session.cache
        shared = session.group.cache
        if shared and shared in caches:
            fewest = min(cache.sessions for cache in caches)
            if shared.sessions < _TOLERATED_LOAD * fewest + _MEMBERS_TOGETHER:
                return shared
        return min(caches, key=self._coming_load)

    def _coming_load(self, cache: Cache) -> tuple[float, int]:
        """Members arrive in any order, so a group counts as whole from its first one."""
        sessions = max(cache.sessions, _USUAL_GROUP * len(cache.groups))
        return self._load(cache) + (sessions - cache.sessions) * self._first_tokens.value, sessions

    def _grant(self, ticket: Ticket, cache: Cache | None, gets_room: bool = True) -> None:
        """Without a `cache`, the call goes on to wait for an engine, and is placed when there is one."""
        ticket.granted.set_result(None)
        if cache:
            self._put(ticket, cache, gets_room)

    def _put(self, ticket: Ticket, cache: Cache, gets_room: bool = True) -> None:
        session, history = ticket.session, ticket.history
        if session.cache is not cache:
            _count(session, -1)
            session.cache = session.group.cache = cache
            _count(session, 1)
        if not history:
            cache.starting[session] = time.monotonic()
            return
        if history.cache is not cache:
            ticket.expected = _Expected.EITHER
            if not history.cache and len(session.histories) == 1:
                self._first_tokens.add(cache.tokens_to_add(history))
        elif not history.is_kept and cache.must_have_evicted(history):
            ticket.expected = _Expected.MISS
        cache.begin_call(history)
        if not gets_room:
            history.drop()
        self._shed(cache)


def _count(session: LiveSession, change: int) -> None:
    """Add a session to those of its cache, or take it away."""
    if cache := session.cache:
        cache.sessions += change
        cache.groups[session.group] += change * session.group.is_named
        if not cache.groups[session.group]:
            del cache.groups[session.group]
