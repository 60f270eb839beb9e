"""Lists a gateway's sessions, without their tokens."""

from collections.abc import Mapping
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
    query = {name: value for name, value in filters.items() if value is not None}
    sessions = []
    while True:
        page = await control.json(f"/sessions?{urlencode({**query, 'limit': _PAGE_SIZE})}")
        sessions += msgspec.convert(page["sessions"], list[ListedSession])
        if page["next"] is None:
            return sorted(sessions, key=lambda session: session.created_at)
        query["after"] = page["next"]
