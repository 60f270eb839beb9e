"""Calls to a gateway's control routes. Every one can be repeated without harm, so passing faults are retried."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import Any

import httpx
import msgspec

from recorder.encoding import SAFETENSORS, read_trajectory
from recorder.errors import TokentapeError
from recorder.trajectory import Trajectory

Json = dict[str, Any]

RETRY_DELAYS = (0.2, 1.0, 3.0, 6.0, 10.0, 10.0)  # Long enough for a gateway to be restarted.


class ControlError(TokentapeError):
    """The gateway refused a call, or couldn't be reached."""


class Control:
    """The client through which a Recorder and `tokentape run` speak to one gateway. It belongs to one event loop.

    Args:
        url: The gateway's address.
        admin_key: Its admin key, if it has one.
        timeout: How many seconds the gateway may take over an answer. The default allows for a pause, which is silent
            until the running engine calls have ended.
        waits_for_start: Whether to keep trying an address at which nothing has answered yet. A trainer's gateway may
            still be starting, while a person at a terminal wants to hear at once of a wrong address.
    """

    def __init__(self, url: str, admin_key: str | None, *, timeout: float = 3600, waits_for_start: bool = True) -> None:
        self.url = url.rstrip("/")
        self._expects_gateway = waits_for_start
        headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
        self._http = httpx.AsyncClient(headers=headers, timeout=httpx.Timeout(timeout, connect=10), trust_env=False)

    async def create_session(self, options: Mapping[str, Any]) -> Json:
        """Open a session with the options of `POST /sessions`, and return its `id`, `base_url` and `api_key`."""
        # The id is chosen here, so that a create whose answer was lost makes no second session.
        return await self.json("/sessions", {"id": secrets.token_hex(12), **options})

    async def finish_session(self, session_id: str, verdict: Json) -> Json:
        """End a session with the caller's `verdict`, and return the outcome that the gateway settled on."""
        return await self.json(f"/sessions/{session_id}/finish", verdict)

    async def trajectory(self, session_id: str) -> Trajectory:
        """Download everything that was recorded for a session."""
        return read_trajectory(await self._fetch(f"/sessions/{session_id}", accept=SAFETENSORS))

    async def policy(self) -> Json:
        """Ask for the policy's state: its version, its engines, and how long it has been paused."""
        return await self.json("/policy")

    async def json(self, path: str, body: Json | None = None) -> Json:
        """Call any route that answers with a JSON object: by POST if there is a `body`, and otherwise by GET."""
        answer = await self._fetch(path, body)
        try:
            return msgspec.json.decode(answer, type=Json)
        except msgspec.DecodeError:
            raise ControlError(f"What answers at {self.url} isn't a Tokentape gateway.") from None

    async def close(self) -> None:
        """Drop the connections. The gateway and its sessions go on."""
        await self._http.aclose()

    async def _fetch(self, path: str, body: Json | None = None, accept: str = "application/json") -> bytes:
        method = "GET" if body is None else "POST"
        content = _encoded(body)
        for delay in (0, *RETRY_DELAYS):
            await asyncio.sleep(delay)
            try:
                response = await self._http.request(
                    method, self.url + path, content=content, headers={"Accept": accept}
                )
            except (httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
                raise ControlError(f"{self.url!r} isn't a gateway's address: {error}") from None
            except httpx.TransportError as error:
                problem = f"No gateway answers at {self.url} ({error!r}). Start one with tokentape serve."
                if self._expects_gateway:
                    continue
                break
            self._expects_gateway = True
            if response.is_success:
                return response.content
            problem = f"The gateway answered {response.status_code}: {_error_message(response)}"
            if not response.is_server_error:
                break
        raise ControlError(problem)


def _encoded(body: Json | None) -> bytes | None:
    if body is None:
        return None
    try:
        return msgspec.json.encode(body)
    except (TypeError, UnicodeError) as error:
        raise ControlError(f"A setting can't be sent as JSON: {error}.") from None


def _error_message(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return response.text[:200]
