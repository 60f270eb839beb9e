"""Ends what has been left: sessions that idle, groups that have stopped growing, and all that a lost owner had open."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from gateway.policy.holds import Holds
from gateway.sessions.registry import SessionRegistry
from recorder.errors import StoreError
from recorder.session import SessionRecord
from recorder.store import groups
from recorder.store.reader import Snapshot

log = logging.getLogger("tokentape")

SWEEP_SECONDS = 1.0

_OWNER = "json_extract(additions, '$.owner')"


async def sweep_forever(sessions: SessionRegistry, holds: Holds) -> NoReturn:
    """Keep sweeping until cancelled. The owners of what an earlier gateway left open get their full time anew."""
    with _logging_store_errors():
        for owner in await sessions.store.read(_owners):
            sessions.owners.hear_from(owner)
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        with _logging_store_errors():
            await _end_overdue(sessions, holds.seconds())
        for owner in sessions.owners.lost():
            with _logging_store_errors():
                await _end_owned(sessions, owner)


async def _end_overdue(sessions: SessionRegistry, held_seconds: float) -> None:
    """The time for which the gateway has been held counts toward no timeout."""
    now = time.time()

    def find(shard: Snapshot) -> tuple[list[SessionRecord], list[str]]:
        return shard.expired(now), groups.overdue(shard, now - held_seconds)

    records, names = await sessions.store.read(find)
    for record in records:
        if record.expires_at + held_seconds - record.clock.held_at_last_use <= now:
            with _logging_store_errors():
                await sessions.expire(record.id)
    for name in names:
        await sessions.store.transact(partial(groups.stall, name=name, now=now - held_seconds))
        sessions.group_changes.announce()


async def _end_owned(sessions: SessionRegistry, owner: str) -> None:
    def find(shard: Snapshot) -> tuple[list[SessionRecord], list[str]]:
        records = shard.sessions(f"WHERE outcome = 'open' AND {_OWNER} = ?", owner)
        return list(records), groups.owned_by(shard, owner)

    records, names = await sessions.store.read(find)
    if not sessions.owners.is_lost(owner):  # It was only idle, and what has been found may be new.
        return
    if records:
        log.warning("A client has stopped sending heartbeats. Its open sessions are aborted: %d.", len(records))
    for record in records:
        await sessions.abort_for_lost_owner(record.id)
    for name in names:
        await sessions.store.transact(partial(groups.close, name=name))
        sessions.group_changes.announce()
    sessions.owners.forget(owner)


def _owners(shard: Snapshot) -> list[str | None]:
    query = f"""
        SELECT {_OWNER} FROM sessions WHERE outcome = 'open' UNION SELECT owner FROM groups WHERE stalls_at IS NOT NULL
    """
    return [owner for (owner,) in shard.select(query)]


@contextmanager
def _logging_store_errors() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        log.error("An idle session or group can't be ended. %s", error)
