"""Calls to a gateway's control routes. Every one can be repeated without harm, so passing faults are retried."""

import asyncio
from typing import Any

import httpx
import msgspec

from recorder.errors import TokentapeError

RETRY_DELAYS = (0.2, 1.0, 3.0, 6.0, 10.0, 10.0)  # Long enough for a gateway to be restarted.


class ControlError(TokentapeError):
    """The gateway refused a call, or couldn't be reached."""


class Control:
    def __init__(self, url: str, admin_key: str | None) -> None:
        self.url = url.rstrip("/")
        headers = {"Authorization": f"Bearer {admin_key}"} if admin_key else {}
        # A pause that waits for a drain is silent for as long as that takes.
        timeout = httpx.Timeout(3600, connect=10)
        self._http = httpx.AsyncClient(headers=headers, timeout=timeout, trust_env=False)

    async def json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """GET, or POST if there is a body."""
        try:
            return msgspec.json.decode(await self.fetch(path, body), type=dict[str, Any])
        except msgspec.DecodeError:
            raise ControlError(f"What answers at {self.url} isn't a Tokentape gateway.") from None

    async def fetch(self, path: str, body: dict[str, Any] | None = None, accept: str = "application/json") -> bytes:
        try:
            content = None if body is None else msgspec.json.encode(body)
        except (TypeError, UnicodeError) as error:
            raise ControlError(f"A setting can't be sent as JSON: {error}.") from None
        for delay in (0, *RETRY_DELAYS):
            await asyncio.sleep(delay)
            try:
                response = await self._http.request(
                    "GET" if body is None else "POST", self.url + path, content=content, headers={"Accept": accept}
                )
            except (httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
                raise ControlError(f"{self.url!r} isn't a gateway's address: {error}") from None
            except httpx.TransportError as error:
                problem = f"No gateway answers at {self.url} ({error!r}). Start one with tokentape serve."
                continue
            if response.is_success:
                return response.content
            problem = f"The gateway answered {response.status_code}: {_complaint(response)}"
            if response.status_code < 500:
                break
        raise ControlError(problem)

    async def close(self) -> None:
        await self._http.aclose()


def _complaint(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return response.text[:200]
