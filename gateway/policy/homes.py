"""Which prefix cache each session's calls go to.

A group's members begin with the same prompt, so a cache that serves them all reads it once. They are therefore placed
in parties, each of which goes as a whole to the cache with the least load. A large group makes several, and so spreads.
"""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.policy.engine import Engine

_LARGEST_PARTY = 16
_USUAL_PARTY = 8
_TOLERATED_LOAD = 1.25
"""A group's next party goes where the last one did, if that leaves the load there within this factor of the mean."""
_REMEMBERED_GROUPS = 10_000


class Cache(NamedTuple):
    """One prefix cache: an engine, or one of its data-parallel ranks."""

    engine: Engine
    rank: int | None


class Membership(NamedTuple):
    """A session's group, and the size that it declared."""

    group: str
    size: int | None


@dataclass(slots=True)
class Party:
    """Sessions that share a cache, and the `routing_key` by which a router is asked to keep them together."""

    cache: Cache
    routing_key: str
    number: int
    free_seats: int
    members: set[str] = field(default_factory=set)

    @property
    def load(self) -> int:
        """Members that are still to come count, as long as the party has any that are open."""
        return len(self.members) + self.free_seats if self.members else 0


class Homes:
    """The party of each open session that has made a call."""

    def __init__(self) -> None:
        self._parties: dict[str, Party] = {}
        self._latest: OrderedDict[str, Party] = OrderedDict()
        """Each group's newest party. It outlasts its members, since the next may begin after they have ended."""
        self._loads: Counter[Cache] = Counter()
        self._first_choice = 0.0
        """How far along the list of caches the search for the least load begins, from 0 to 1."""

    def stagger(self, shard: int) -> None:
        """Begin at a cache of this gateway's own. It sees only its own load, so all would fill the first ones.

        Reversing the number's bits gives 0, 1/2, 1/4, 3/4 and so on, which are well spread for any count of gateways.
        """
        bits = f"{shard:b}"
        self._first_choice = int(bits[::-1], 2) / (1 << len(bits))

    def of(self, session_id: str) -> Party | None:
        """Where a session's calls have gone so far."""
        return self._parties.get(session_id)

    def place(self, session_id: str, membership: Membership | None, engines: Sequence[Engine]) -> Party:
        """Give a session a new home on one of `engines`."""
        self.release(session_id)
        caches = [Cache(engine, rank) for engine in engines for rank in engine.ranks]
        first = int(self._first_choice * len(caches))
        caches = caches[first:] + caches[:first]
        if membership:
            party = self._party_in(membership, caches)
        else:
            party = Party(min(caches, key=self._load), session_id, number=0, free_seats=1)
        load_before = party.load
        party.members.add(session_id)
        party.free_seats -= 1
        self._loads[party.cache] += party.load - load_before
        party.cache.engine.adopt(session_id)
        self._parties[session_id] = party
        return party

    def release(self, session_id: str) -> None:
        """Forget a session that has finished, or that has to move."""
        party = self._parties.pop(session_id, None)
        if party is None:
            return
        load_before = party.load
        party.members.remove(session_id)
        self._loads[party.cache] += party.load - load_before
        if not self._loads[party.cache]:
            del self._loads[party.cache]
        party.cache.engine.release(session_id)

    def _party_in(self, membership: Membership, caches: list[Cache]) -> Party:
        group, size = membership
        last = self._latest.get(group)
        if last and last.free_seats and last.cache in caches:
            return last

        seats = size if size and size <= _LARGEST_PARTY else _USUAL_PARTY
        if last and last.cache in caches and self._has_room(last.cache, seats, caches):
            cache = last.cache
        else:
            cache = min(caches, key=self._load)
        number = last.number + 1 if last else 0
        digest = hashlib.blake2b(group.encode(), digest_size=12).hexdigest()  # A name may not be fit for a header.
        party = Party(cache, f"{digest}-{number}", number, seats)

        self._latest[group] = party
        self._latest.move_to_end(group)
        if len(self._latest) > _REMEMBERED_GROUPS:
            self._latest.popitem(last=False)
        return party

    def _has_room(self, cache: Cache, seats: int, caches: list[Cache]) -> bool:
        mean = (sum(map(self._load, caches)) + seats) / len(caches)
        return self._load(cache) + seats <= _TOLERATED_LOAD * mean

    def _load(self, cache: Cache) -> float:
        """Its sessions, and its share of the engine's running calls."""
        return self._loads[cache] + cache.engine.running / len(cache.engine.ranks)
