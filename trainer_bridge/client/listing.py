"""Lists a gateway's sessions, without their tokens."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlencode

import msgspec

from recorder.terms import GroupState, Outcome, Split
from trainer_bridge.client.control import Control

_PAGE_SIZE = 1000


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


async def list_sessions(control: Control, filters: Mapping[str, str | None]) -> list[ListedSession]:
    """Every session that fits the `filters` of `GET /sessions`, oldest first. A filter that is None matches all."""
    sessions = [session async for session in each_session(control, filters, _PAGE_SIZE)]
    return sorted(sessions, key=lambda session: session.created_at)


async def each_session(
    control: Control, filters: Mapping[str, str | None], page_size: int
) -> AsyncIterator[ListedSession]:
    """The same sessions in the order of their ids, with one page of them in memory at a time."""
    query = {name: value for name, value in filters.items() if value is not None}
    while True:
        page = await control.json(f"/sessions?{urlencode({**query, 'limit': page_size})}")
        for session in msgspec.convert(page["sessions"], list[ListedSession]):
            yield session
        if page["next"] is None:
            return
        query["after"] = page["next"]
