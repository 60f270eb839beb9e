"""What a gateway takes over from the last one on its shard, and leaves for the next: the pause and the held time."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from gateway.policy.pool import Pool
from gateway.policy.saved_state import SavedState, load_state, save_state
from gateway.settings import GatewaySettings
from recorder.errors import StoreError
from recorder.store.writer import ShardWriter

log = logging.getLogger("tokentape")

BEAT_SECONDS = 2.0


@contextlib.asynccontextmanager
async def carried_over(
    pool: Pool, store: ShardWriter, settings: GatewaySettings, restores_pause: bool
) -> AsyncIterator[None]:
    """Restore the pool's state from the store, and keep the store's copy current while the block lasts."""
    pool.holds.carry_over(store.held_seconds_at_start)
    if not settings.is_replica:  # A replica is told its state by the front, which keeps it.
        await _restore_pause(pool, store, restores_pause)
    beating = asyncio.create_task(_beat_forever(pool, store))
    try:
        yield
    finally:
        beating.cancel()
        await _beat(pool, store)


async def _restore_pause(pool: Pool, store: ShardWriter, restores_pause: bool) -> None:
    async def save(state: SavedState) -> None:
        await asyncio.to_thread(save_state, store.store, store.number, state)

    state = load_state(store.store, store.number)
    if state != SavedState() and not restores_pause:
        state = SavedState()
        await save(state)
    log_restored(state)
    await pool.restore(state, save)


def log_restored(state: SavedState) -> None:
    """Say which pause and version a gateway has taken over from the last one."""
    if state.paused:
        log.warning("The gateway is still paused, as it was before its restart. POST /policy/resume ends that.")
    if state.version:
        log.info("The announced version is still %s, as it was before the restart.", state.version)


async def _beat_forever(pool: Pool, store: ShardWriter) -> None:
    while True:
        await asyncio.sleep(BEAT_SECONDS)
        await _beat(pool, store)


async def _beat(pool: Pool, store: ShardWriter) -> None:
    with contextlib.suppress(StoreError):  # The store keeps the cause, and `/ready` shows it.
        await store.beat(pool.holds.seconds())
