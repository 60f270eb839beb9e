"""A replica's log of groups, as the front reaches it."""

from typing import Any

from pydantic import BaseModel

from gateway.feeds.calls import GroupName
from gateway.feeds.log import FeedName, FeedRow, LogPage, LogQuery, LogState, OwnedGroup, Skips
from gateway.replicas.fleet import Fleet


class ReplicaLog:
    """A `GroupLog` that passes each call on to the replica with this `number`. That class describes the methods."""

    def __init__(self, fleet: Fleet, number: int) -> None:
        self._fleet = fleet
        self._number = number

    async def state(self, asked: FeedName) -> LogState:
        return LogState.model_validate(await self._call("state", asked))

    async def read(self, asked: LogQuery) -> LogPage:
        return LogPage.model_validate(await self._call("read", asked))

    async def wait(self, known: LogState) -> None:
        await self._call("wait", known)

    async def save_feed(self, row: FeedRow) -> None:
        await self._call("save_feed", row)

    async def delete_feed(self, asked: FeedName) -> None:
        await self._call("delete_feed", asked)

    async def note_skips(self, skips: Skips) -> None:
        await self._call("note_skips", skips)

    async def has_group(self, asked: GroupName) -> bool:
        return bool(await self._call("has_group", asked))

    async def begin_group(self, asked: OwnedGroup) -> None:
        await self._call("begin_group", asked)

    async def close_group(self, asked: GroupName) -> None:
        await self._call("close_group", asked)

    async def _call(self, method: str, argument: BaseModel) -> Any:
        body = argument.model_dump(mode="json")
        headers = {"Content-Type": "application/json"}
        return await self._fleet.ask(self._number, "POST", f"/log/{method}", body, headers=headers)
