"""Which shard a starting gateway takes, and what its log says of the open sessions that it won't find there.

It takes the one that `--shard` names, or else the one last served at its host and port, one whose gateway is stopping
(waiting up to two minutes for it), or the first that is free. An embedded gateway takes a free one, and begins a new
run with no saved pause or version, unless it is given its `shard`.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Collection
from pathlib import Path

from gateway.control.tables import Tables, run_path
from gateway.settings import GatewaySettings
from recorder.errors import StoreError
from recorder.store import locks, schema, shard_files
from recorder.store.locks import ShardTaken, has_writer, is_stopping
from recorder.store.reader import check_shards, open_shard
from recorder.store.writer import ShardWriter

log = logging.getLogger("tokentape")

STOP_SECONDS = 120.0
"""How long a gateway waits for the one that is stopping on its shard."""
GRACE_SECONDS = 3.0
"""How long it waits for one that doesn't say that it is stopping, which may have been signalled just now."""

_POLL_SECONDS = 0.05


async def open_writer(settings: GatewaySettings, is_new_run: bool) -> ShardWriter:
    """Take the shard that `settings` name, or else the one on which this gateway's open sessions should be.

    A gateway that `is_new_run` has no sessions to find, so any shard will do that nothing else is using.
    """
    address = f"{settings.host}:{settings.port}" if settings.port else None
    if settings.shard is not None:
        writer = await _take_once_free(settings, settings.shard, address)
    elif is_new_run:
        writer = _take_any(settings, address)
    else:
        writer = await _take_own(settings, address)
    if writer.last_address not in (None, address) and _count_open(writer.path):
        log.warning(
            "The open sessions in %s were served at %s. They can be finished here, but their agents have to call the "
            "new address to go on.",
            writer.path,
            writer.last_address,
        )
    return writer


async def _take_own(settings: GatewaySettings, address: str | None) -> ShardWriter:
    """Take the shard that was last served at this address, or else one that is being let go, or else the first free."""
    store = settings.store
    check_shards(store)
    with schema.explained("read", store):
        number = shard_files.last_shard_at(store, address) if address else None
        if number is None:
            stopping = (
                each
                for each in shard_files.shard_numbers(store)
                if is_stopping(run_path(store, each)) or is_stopping(schema.shard_path(store, each))
            )
            number = next(stopping, None)  # So it is a run's first shard, whichever of its workers is the slowest.
    if number is not None:
        return await _take_once_free(settings, number, address)
    writer = _take(settings, None, address)
    others = [path for path in shard_files.shard_paths(store) if path != writer.path and has_writer(path)]
    if others:
        log.warning(
            "This gateway records into %s, and doesn't know the sessions in %s, which other gateways are serving. If "
            "it should, stop both, and start it with that shard's number as --shard.",
            writer.path,
            ", ".join(path.name for path in others),
        )
    return writer


def _take_any(settings: GatewaySettings, address: str | None) -> ShardWriter:
    check_shards(settings.store)
    numbers = itertools.count()
    while True:
        number = next(numbers)
        # A server may only be restarting, and then needs its sessions, its pause and its version.
        if shard_files.last_address(schema.shard_path(settings.store, number)) in (None, address):
            with contextlib.suppress(ShardTaken):
                return _take(settings, number, address)


async def wait_until_free(path: Path) -> None:
    """Give the writer of a shard or of a run's database a moment to end, or long enough to drain if it is stopping."""
    began = time.monotonic()
    patience = GRACE_SECONDS
    with schema.explained("read", path):
        while has_writer(path) and time.monotonic() - began < patience:
            if patience < STOP_SECONDS and is_stopping(path):
                log.warning("Waiting for the gateway that is stopping on %s to finish its running turns.", path)
                patience = STOP_SECONDS
            await asyncio.sleep(_POLL_SECONDS)


async def _take_once_free(settings: GatewaySettings, number: int, address: str | None) -> ShardWriter:
    await wait_until_free(schema.shard_path(settings.store, number))
    return _take(settings, number, address)


def shards_of_run(settings: GatewaySettings, tables: Tables, first: int, first_address: str | None) -> list[int]:
    """The store's shards that workers of this run have had. Its `first` was last served at `first_address`.

    Those that the `tables` have lost show by their copies of the run's state. An earlier release's have no such thing
    in common, and show by their ports: each worker had the next, and a gateway that served alone the one before.
    """
    store = settings.store
    numbers = shard_files.shard_numbers(store)
    known = {number for (number,) in tables.read("SELECT number FROM shards")}
    first_logs, first_port = _logs_in(schema.shard_path(store, first)), _port_in(first_address)
    found = [number for number in numbers if number in known]
    for number in [each for each in numbers if each > first and each not in known]:
        if run_path(store, number).exists():  # From here on they are another run's.
            break
        path = schema.shard_path(store, number)
        port = _port_in(shard_files.last_address(path))
        gaps = (1,) if first_port == settings.port else (0, 1)
        follows = port - first_port - (number - first) in gaps if first_port else not port and settings.shard is None
        is_the_runs = (follows and not known) or first_logs & _logs_in(path)
        if is_the_runs and (is_stopping(path) or not has_writer(path)):
            found.append(number)
    return found


def _logs_in(path: Path) -> set[str]:
    with contextlib.suppress(StoreError), open_shard(path, migrates=False) as shard:
        return set(shard.run().logs)
    return set()


def _port_in(address: str | None) -> int:
    port = (address or "").rpartition(":")[2]
    return int(port) if port.isdecimal() else 0


async def open_left_over(settings: GatewaySettings, number: int) -> ShardWriter | None:
    """Take a shard whose worker is no longer run. None if another gateway has it."""
    try:
        return await _take_once_free(
            settings, number, shard_files.last_address(schema.shard_path(settings.store, number))
        )
    except ShardTaken as error:
        log.warning("%s Feeds skip the groups that are in it.", error)
        return None


def _take(settings: GatewaySettings, number: int | None, address: str | None) -> ShardWriter:
    return ShardWriter(settings.store, number, settings.fsync, take_over=settings.take_over, address=address)


def warn_of_other_shards(store: Path, served: Collection[int]) -> None:
    """Log each shard, besides the `served` ones, that is lost or has open sessions and no gateway on this host."""
    numbers = shard_files.shard_numbers(store)
    for number in numbers:
        path = schema.shard_path(store, number)
        if number in served or has_writer(path):
            continue
        try:
            count = _count_open(path)
        except StoreError as error:
            log.warning("%s", error)
            continue
        if host := locks.other_host(path):
            log.warning("%s is in use on the host %s. If that has ended, --take-over frees it.", path, host)
        if count:
            log.warning(
                "%s has open sessions (%d) and no gateway here, so they can't go on or be finished. To serve them, "
                "start another gateway with --shard %d. They were served at %s.",
                path,
                count,
                number,
                shard_files.last_address(path) or "a port that was chosen freely",
            )


def _count_open(path: Path) -> int:
    with open_shard(path, migrates=False) as shard:
        return shard.count_open()
