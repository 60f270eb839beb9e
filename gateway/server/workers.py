"""A coordinator whose workers have processes of their own. It has the control routes, and no turn passes through it.

It holds a local worker's listening socket open, so a request that arrives during a restart only has to wait. A worker
that has outlived a killed coordinator is adopted by the next, if that would start just such a one.
"""

import asyncio
import contextlib
import functools
import hashlib
import logging
import os
import pickle
import secrets
import signal
import socket
import sys
import threading
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Collection
from dataclasses import astuple, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import aiohttp
import msgspec

from gateway import logs
from gateway.control.links import Link
from gateway.control.policy import all_to_the_end
from gateway.control.tables import Tables, run_path
from gateway.control.worker import Worker, remote_worker
from gateway.errors import NotFound, SetupError, WorkerUnavailable
from gateway.process import serve_until_signalled
from gateway.server.app import Extension, coordinating, coordinators_app, running_worker
from gateway.server.connections import address, bind, serving
from gateway.server.shard_choice import shards_of_run, wait_until_free
from gateway.settings import GatewaySettings
from recorder.errors import TokentapeError
from recorder.store import schema, shard_files
from recorder.store.locks import has_writer
from recorder.store.reader import Snapshot
from recorder.terms import DEFAULT_POLICY

if TYPE_CHECKING:
    from gateway.server.ray_workers import RayWorker

log = logging.getLogger("tokentape")

READY = "ready"
"""The line that a worker prints once it serves. Any other line says why it can't."""
ORPHAN_SECONDS = 600.0
"""How long a worker serves its open sessions without a coordinator. A Recorder waits as long for one."""

_LOOK_SECONDS = 0.25
_LAST_SECONDS = 2.0
_RESTART_SECONDS = 2.0
_POLL_SECONDS = 0.1
_DISMISSAL_SECONDS = 5.0
_WORKER = """
import gc, sys
gc.set_threshold(20_000)  # This makes the imports faster.
sys.path[:] = sys.argv[1:]
from gateway.server.workers import main
main()
"""


@contextlib.asynccontextmanager
async def running_coordinator(
    settings: GatewaySettings,
    extend: Extension | None = None,
    *,
    is_new_run: bool = False,
    workers_outlive_it: bool = True,
) -> AsyncIterator[str]:
    """Start the workers, serve their coordinator on the running event loop, and give its address.

    `extend` may add routes to its app, as the viewer does. If it `is_new_run`, no saved pause or version holds.
    """
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(bind(settings.host, settings.port))
        first = settings.shard or 0
        path = run_path(settings.store, first)
        await wait_until_free(path)
        tables = Tables(path, settings.take_over)
        stack.push_async_callback(tables.close)
        timeout = aiohttp.ClientTimeout(sock_connect=10)
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
        stack.push_async_callback(http.close)

        workers = await _supervised(settings, tables, http, workers_outlive_it)
        await dismiss_orphans(settings.store, path, but=() if settings.ray else workers)
        shards = shards_of_run(
            settings, tables, first, shard_files.last_address(schema.shard_path(settings.store, first))
        )
        # The workers begin to stop together with their coordinator, so that a gateway which starts next waits for them.
        stopping = functools.cache(lambda: asyncio.gather(*(worker.stop() for worker in workers.values())))
        stack.push_async_callback(stopping)
        await all_to_the_end(worker.start() for worker in workers.values())
        links = [
            Link(shard, remote_worker(http, each.url, each.token, f"Worker {number}"), url=each.url)
            for number, (shard, each) in enumerate(workers.items())
        ]
        for link in links:
            link.path = None if settings.ray else schema.shard_path(settings.store, link.shard)
        run = await stack.enter_async_context(coordinating(tables, links, shards, settings, is_new_run))
        app = coordinators_app(run, settings, extend)
        for route in ("/v1/{rest:path}", "/sessions/{session_id}/v1/{rest:path}"):
            app.add_api_route(route, _no_turns_here, methods=["GET", "POST"], include_in_schema=False)
        await stack.enter_async_context(serving(app, listener, settings.drain_timeout))
        stack.callback(stopping)
        stack.callback(run.feeds.stop)
        stack.callback(tables.announce_stop)
        yield address(listener, settings.host)


async def _supervised(
    settings: GatewaySettings, tables: Tables, http: aiohttp.ClientSession, outlives_us: bool
) -> "dict[int, LocalWorker | RayWorker]":
    """The workers, by their shards. On Ray, a shard on another node keeps its worker although it gets no sessions."""
    first = settings.shard or 0
    shards = list(range(first, first + settings.workers))
    if not settings.ray:
        return {each: LocalWorker(_settings_for(settings, each), tables.path, http, outlives_us) for each in shards}
    if not find_spec("ray"):
        raise SetupError("--ray needs Ray: pip install 'tokentape[ray]'")
    from gateway.server.ray_workers import RayWorker, nodes_for

    known = [number for (number,) in tables.read("SELECT DISTINCT number FROM shards WHERE number > ?", shards[-1])]
    shards += [number for number in sorted(known) if not schema.shard_path(settings.store, number).exists()]
    nodes = await asyncio.to_thread(nodes_for, settings)
    return {each: RayWorker(_settings_for(settings, each), each - first, nodes) for each in shards}


def _settings_for(settings: GatewaySettings, shard: int) -> GatewaySettings:
    """A worker has a port of its own. With a coordinator on any free port, that is any free one too."""
    port = settings.port and settings.port + 1 + shard - (settings.shard or 0)
    return replace(settings, port=port, shard=shard, workers=1, ray=False, advertise=None)


async def _no_turns_here() -> None:
    raise NotFound("This gateway has several workers. Create a session with POST /sessions, and call its base_url.")


# A worker on this machine, as its coordinator keeps it


class Card(msgspec.Struct, frozen=True):
    """What a running worker leaves beside its shard, for the next coordinator. Removing the file dismisses it."""

    pid: int
    url: str
    token: str
    settings_digest: str
    run: str
    """The name of its coordinator's database."""


def digest_of(settings: GatewaySettings) -> str:
    """Equal for two workers that would do the same."""
    template = settings.chat_template and settings.chat_template.read_bytes()
    return hashlib.sha256(repr((version("tokentape"), Path.cwd(), astuple(settings), template)).encode()).hexdigest()


async def dismiss_orphans(store: Path, run: Path | None = None, but: Collection[int] = ()) -> None:
    """End the workers whose coordinator has died, or is the caller with its `run`, `but` for those on some shards."""
    kept = [schema.shard_path(store, shard).with_suffix(".worker") for shard in but]
    dismissed = []
    for path in store.glob("shard-*.worker"):  # noqa: ASYNC240
        card = _read_card(path)
        if card and path not in kept and (store / card.run == run or not has_writer(store / card.run)):
            dismissed.append(_dismiss(path))
    await asyncio.gather(*dismissed)


class LocalWorker:
    """Runs one worker, and restarts it if it ends.

    Args:
        settings: The worker's own.
        run: The database of its coordinator, whose lock shows that there is one.
        http: For asking whether a worker that is there already answers.
        outlives_us: Whether it goes on serving its open sessions if the coordinator is killed.
    """

    def __init__(self, settings: GatewaySettings, run: Path, http: aiohttp.ClientSession, outlives_us: bool) -> None:
        self.token = secrets.token_hex(16)
        self._settings = settings
        self._run = run
        self._http = http
        self._outlives_us = outlives_us
        self._shard = schema.shard_path(settings.store, settings.shard or 0)
        self._url = ""
        self._listener: socket.socket | None = None
        self._process: Process | None = None
        self._adopted: Card | None = None
        self._keeper: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Adopt the worker that is there, or start one and wait until it serves. Raises SetupError if it can't."""
        self._adopted = await self._fitting_orphan()
        if self._adopted:
            self.token, self._url = self._adopted.token, self._adopted.url
            log.info("The worker on %s has outlived its coordinator, and goes on.", self._shard)
        elif problem := await self._launch():
            raise SetupError(problem)
        self._keeper = asyncio.create_task(self._keep_running())

    def url(self) -> str:
        """The address of its socket."""
        return self._url

    async def stop(self) -> None:
        """Send it SIGTERM, and wait while it finishes its running turns."""
        if self._keeper:
            self._keeper.cancel()
        with contextlib.suppress(ProcessLookupError):
            if self._process:
                self._process.terminate()
            elif self._adopted and has_writer(self._shard):
                os.kill(self._adopted.pid, signal.SIGTERM)
        if self._listener:
            self._listener.close()
        if self._process or self._adopted:
            await self._ended()

    async def _fitting_orphan(self) -> Card | None:
        path = self._shard.with_suffix(".worker")
        card = _read_card(path)
        if not card or (card.run != self._run.name and has_writer(self._run.with_name(card.run))):
            return None
        if self._outlives_us and (card.run, card.settings_digest) == (self._run.name, digest_of(self._settings)):
            with contextlib.suppress(WorkerUnavailable, TimeoutError):
                worker = remote_worker(self._http, lambda: card.url, card.token, "The worker")
                await asyncio.wait_for(worker.status(DEFAULT_POLICY), _DISMISSAL_SECONDS)
                return card
        await _dismiss(path)
        return None

    async def _launch(self) -> str | None:
        """Start the worker's process. Returns None once it serves, or else why it didn't start."""
        if not self._listener:
            try:
                self._listener = bind(self._settings.host, urlsplit(self._url).port or self._settings.port)
            except SetupError as error:  # An adopted one may hold its port for a moment longer than its shard.
                return str(error)
            self._url = address(self._listener, self._settings.host)
        self._adopted = None
        descriptor = self._listener.fileno()
        self._process = process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", _WORKER, *_module_path(), stdin=PIPE, stdout=PIPE, pass_fds=[descriptor]
        )
        assert process.stdin and process.stdout
        # The settings hold keys, so they don't go on the command line.
        process.stdin.write(pickle.dumps((self._settings, self.token, self._run, self._outlives_us, descriptor)))
        answer = (await process.stdout.readline()).decode().strip()
        if answer == READY:
            return None
        return answer or f"The worker on {self._shard} ended while it was starting."

    async def _ended(self) -> str:
        if self._process:
            return f"ended with status {await self._process.wait()}"
        while has_writer(self._shard):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return "ended"

    async def _keep_running(self) -> None:
        while True:
            log.error("The worker on %s %s. It is restarted.", self._shard, await self._ended())
            while problem := await self._launch():
                log.error("The worker on %s can't start. %s", self._shard, problem)
                await asyncio.sleep(_RESTART_SECONDS)


def _read_card(path: Path) -> Card | None:
    with contextlib.suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=Card)
    return None


async def _dismiss(card: Path) -> None:
    card.unlink(missing_ok=True)  # noqa: ASYNC240
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DISMISSAL_SECONDS):
            while has_writer(card):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


def _module_path() -> list[str]:
    """Where a worker looks for modules: where this process does, and last in the working folder, as for `--family`.

    A user's `recorder.py` there would otherwise hide our package, unless that folder is where our packages lie.
    """
    here = Path.cwd()
    if here == Path(__file__).parents[2]:
        return [str(here), *map(str, sys.path)]
    return [*(str(entry) for entry in sys.path if Path(entry).absolute() != here), str(here)]


# The worker's own process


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
