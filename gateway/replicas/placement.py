"""Which replica a session lives on: that of its group, if the group has a size, and otherwise that of its id."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from gateway.errors import ReplicaUnavailable
from gateway.feeds.calls import GroupName
from gateway.options import StartFrom
from gateway.replicas.fleet import Answer, Fleet, Json
from gateway.replicas.replica_log import ReplicaLog
from gateway.server.session_routes import owner_header

_REMEMBERED_SESSIONS = 200_000
_RANDOM_ID = re.compile(r"[0-9a-f]{24}")


class Placement:
    """Chooses the replica for a new session, and finds that of an existing one. It remembers the latest."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._holders: OrderedDict[str, int] = OrderedDict()

    async def choose(self, session_id: str, group: str | None, group_size: int | None) -> int:
        """The replica to send a create to. One that has a session of this id already is to judge the repetition."""
        existing = await self._find(session_id)
        if existing is not None:
            return existing
        if group:
            of_the_group = self._fleet.replica_for(group)
            if group_size or await ReplicaLog(self._fleet, of_the_group).has_group(GroupName(name=group)):
                return of_the_group
        return self._fleet.replica_for(session_id)

    def remember(self, session_id: str, number: int) -> None:
        """Note the replica on which a session was created or found."""
        self._holders[session_id] = number
        if len(self._holders) > _REMEMBERED_SESSIONS:
            self._holders.popitem(last=False)

    async def create_on(self, number: int, new: Json, start: StartFrom | None, owner: str | None) -> Answer:
        """Send a create, whose body is `new`, to a replica.

        A branch is sent with the path that it starts from. If no replica has that, the one that is asked says so.
        """
        headers = owner_header(owner)
        if start:
            body = start.model_dump()
            read = partial(self._fleet.call, method="POST", path="/branches/excerpt", body=body, headers=headers)
            excerpt = await self.ask_holder(start.session, read)
            if excerpt.status == 200:
                branch = {"given": new, "excerpt": msgspec.Raw(excerpt.body)}
                return await self._fleet.call(number, "POST", "/branches", branch, headers=headers)
            if excerpt.status != 404:
                return excerpt
        return await self._fleet.call(number, "POST", "/sessions", new, headers=headers)

    async def ask_holder(self, session_id: str, call: Callable[[int], Awaitable[Answer]]) -> Answer:
        """Call the replica that has the session. One that is down fails the call only if no other has it."""
        failure = None
        for number in self._candidates(session_id):
            try:
                answer = await call(number)
            except ReplicaUnavailable as error:
                failure = error
                continue
            if answer.status != 404:
                self.remember(session_id, number)
                return answer
        if failure:
            raise failure
        return answer

    def _candidates(self, session_id: str) -> list[int]:
        """Every replica, the likeliest to have this session first."""
        likeliest = self._holders.get(session_id, self._fleet.replica_for(session_id))
        return [likeliest, *(number for number in self._fleet.numbers if number != likeliest)]

    async def _find(self, session_id: str) -> int | None:
        """A random id, as the front and the Recorder make them, is taken to be new unless it is remembered."""
        if session_id in self._holders or _RANDOM_ID.fullmatch(session_id):
            return self._holders.get(session_id)
        calls = (self._fleet.call(number, "GET", f"/sessions/{session_id}/clock") for number in self._fleet.numbers)
        for number, answer in enumerate(await asyncio.gather(*calls, return_exceptions=True)):
            if isinstance(answer, Answer) and answer.status == 200:
                return number
        return None
