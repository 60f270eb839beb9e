"""Tells a gateway that this process is alive, for as long as it has a session or a group open there."""

import contextlib
import secrets
import threading
import time
from collections.abc import Hashable, Mapping

import httpx

BEAT_SECONDS = 10.0


class Heartbeat:
    """Beats from a thread of its own, since a training step may block the event loop for minutes.

    Args:
        url: The gateway's address.
        headers: Those that its control routes need.
    """

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self.owner = secrets.token_hex(12)
        """The name under which the gateway knows this client."""
        self._route = f"{url}/owners/{self.owner}/heartbeat"
        self._headers = headers
        self._lock = threading.Lock()
        self._open: set[Hashable] = set()
        self._thread: threading.Thread | None = None

    def keep_alive(self, thing: Hashable) -> None:
        """Beat until this session or group has been let go."""
        with self._lock:
            self._open.add(thing)
            if not (self._thread and self._thread.is_alive()):  # A fork has the thread's object, but not the thread.
                self._thread = threading.Thread(target=self._beat, name="tokentape-heartbeat", daemon=True)
                self._thread.start()

    def let_go(self, thing: Hashable) -> None:
        """Stop beating for this session or group."""
        with self._lock:
            self._open.discard(thing)

    def stop(self) -> None:
        """Let everything go."""
        with self._lock:
            self._open.clear()

    def _beat(self) -> None:
        time.sleep(BEAT_SECONDS)
        while self._is_needed():
            with contextlib.suppress(httpx.HTTPError):  # A gateway that is away doesn't count the silence.
                httpx.post(self._route, headers=self._headers, timeout=10, trust_env=False)
            time.sleep(BEAT_SECONDS)

    def _is_needed(self) -> bool:
        with self._lock:
            if not self._open:
                self._thread = None
            return bool(self._open)
