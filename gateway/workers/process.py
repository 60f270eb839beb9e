"""A worker's process. It reads its settings from its parent, and answers with one line."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from gateway import logs
from gateway.control.worker import Worker
from gateway.process import serve_until_signalled
from gateway.server.app import running_worker
from gateway.settings import GatewaySettings
from gateway.workers.local import READY, Card, digest_of
from recorder.errors import TokentapeError
from recorder.store.locks import has_writer
from recorder.store.reader import Snapshot

ORPHAN_SECONDS = 600.0
"""How long a worker serves its open sessions without a coordinator. A Recorder waits as long for one."""

_LOOK_SECONDS = 0.25
_LAST_SECONDS = 2.0


def main() -> None:
    """Serve on the socket that the parent passed down, and print `READY` or the reason why that failed."""
    settings, token, run, outlives, descriptor = pickle.load(sys.stdin.buffer)
    logs.configure(settings.log_format, settings.shard)
    try:
        worker = _running(settings, token, run, outlives, socket.socket(fileno=descriptor))
        serve_until_signalled(worker, lambda _: print(READY, flush=True))
    except TokentapeError as error:
        one_line = " ".join(str(error).split())
        print(one_line, flush=True)


@contextlib.asynccontextmanager
async def _running(
    settings: GatewaySettings, token: str, run: Path, outlives: bool, listener: socket.socket
) -> AsyncIterator[str]:
    async with running_worker(settings, token, listener) as (url, worker):
        card = worker.sessions.store.path.with_suffix(".worker")
        card.touch(0o600)
        card.write_bytes(msgspec.json.encode(Card(os.getpid(), url, token, digest_of(settings), run.name)))
        watching = asyncio.create_task(_stop_once_unwanted(worker, card, run, ORPHAN_SECONDS if outlives else 0))
        try:
            yield url
        finally:
            watching.cancel()
            card.unlink(missing_ok=True)


async def _stop_once_unwanted(worker: Worker, card: Path, run: Path, patience: float) -> None:
    """Stop when dismissed, or when there is no coordinator and no use in waiting for the next.

    There is no full drain: nobody may be left to end a pause, and the next gateway needs the shard. A turn that is
    running after a moment is lost to a crash, as it would be in a single gateway that was killed.
    """
    last_seen = time.monotonic()
    while card.exists():  # noqa: ASYNC240
        await asyncio.sleep(_LOOK_SECONDS)
        if has_writer(run):
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > patience or not await _has_open_sessions(worker):
            break
    last_moment = threading.Timer(_LAST_SECONDS, os._exit, [1])
    last_moment.daemon = True
    last_moment.start()
    os.kill(os.getpid(), signal.SIGTERM)


async def _has_open_sessions(worker: Worker) -> bool:
    with contextlib.suppress(TokentapeError):
        return bool(await worker.sessions.store.read(Snapshot.count_open))
    return False
