"""Which replica a session lives on: that of its group, if the group has a size, and otherwise that of its id."""

import asyncio
import re
from collections import OrderedDict

from gateway.feeds.calls import GroupName
from gateway.replicas.fleet import Answer, Fleet
from gateway.replicas.replica_log import ReplicaLog

_REMEMBERED_SESSIONS = 200_000
_RANDOM_ID = re.compile(r"[0-9a-f]{24}")


class Placement:
    """Chooses the replica for a new session, and remembers where the latest sessions are."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._homes: OrderedDict[str, int] = OrderedDict()

    async def choose(self, session_id: str, group: str | None, group_size: int | None) -> int:
        """The replica to send a create to. One that has a session of this id already is to judge the repetition."""
        existing = await self._find(session_id)
        if existing is not None:
            return existing
        if group:
            home = self._fleet.home_of(group)
            if group_size or await ReplicaLog(self._fleet, home).has_group(GroupName(name=group)):
                return home
        return self._fleet.home_of(session_id)

    def remember(self, session_id: str, number: int) -> None:
        """Note the replica on which a session was created or found."""
        self._homes[session_id] = number
        if len(self._homes) > _REMEMBERED_SESSIONS:
            self._homes.popitem(last=False)

    def candidates(self, session_id: str) -> list[int]:
        """Every replica, the likeliest to have this session first."""
        likeliest = self._homes.get(session_id, self._fleet.home_of(session_id))
        return [likeliest, *(number for number in self._fleet.numbers if number != likeliest)]

    async def _find(self, session_id: str) -> int | None:
        """A random id, as the front and the Recorder make them, is taken to be new unless it is remembered."""
        if session_id in self._homes or _RANDOM_ID.fullmatch(session_id):
            return self._homes.get(session_id)
        calls = (self._fleet.call(number, "GET", f"/sessions/{session_id}/clock") for number in self._fleet.numbers)
        for number, answer in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
            if isinstance(answer, Answer) and answer.status == 200:
                return number
        return None
