"""The Recorder: a trainer's handle on a gateway, whether that runs elsewhere or in this process."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self

from recorder.errors import TokentapeError
from trainer_bridge.client.control import Control
from trainer_bridge.client.episode import Episode, PolicyErrors, Session

if TYPE_CHECKING:
    from gateway.backends.base import Backend
    from gateway.launch import BackgroundGateway


class Recorder:
    """Ready to use when it is made, on one event loop. `async with` closes it.

    async with Recorder.connect(url) as recorder:
        async with recorder.session(group="task-17") as session:
            session.reward = await agent(session, task)
        groups = grpo_groups([session.trajectory])
    """

    def __init__(self, control: Control, gateway: "BackgroundGateway | None" = None) -> None:
        self._control = control
        self._gateway = gateway

    @classmethod
    def connect(cls, url: str, admin_key: str | None = None) -> Self:
        return cls(Control(url, admin_key))

    @classmethod
    def embedded(cls, model: str | os.PathLike[str], **settings: Any) -> Self:
        """Start a gateway in this process, on a free port and shard, with an admin key of its own.

        The settings are the flags of `tokentape serve`, such as `engine`, `store` and `advertise`.
        """
        return cls._embedded({"model": os.fspath(model), **settings})

    @classmethod
    def _embedded(cls, flags: Mapping[str, Any], engines: "Mapping[str, Backend] | None" = None) -> Self:
        from gateway.launch import BackgroundGateway
        from gateway.settings import GatewaySettings

        settings = GatewaySettings.from_flags({"port": 0, "admin_key": secrets.token_urlsafe(24), **flags})
        gateway = BackgroundGateway(settings, engines)
        return cls(Control(gateway.url.replace("//0.0.0.0:", "//127.0.0.1:"), settings.admin_key), gateway)

    @property
    def url(self) -> str:
        return self._control.url

    @asynccontextmanager
    async def session(
        self,
        group: str | None = None,
        *,
        time_limit: float | None = None,
        limit_reward: float | None = 0.0,
        policy_errors: PolicyErrors = (),
        **settings: Any,
    ) -> AsyncIterator[Session]:
        """A session that is finished when the block ends. `settings` are those of `POST /sessions`.

        The time limit, a context overflow or one of `policy_errors` ends it as truncated, with `limit_reward` if no
        reward was set, unless the gateway saw a fault that isn't the policy's. Any other exception aborts it and is
        raised on.
        """
        episode = Episode(self._control, {"group": group, **settings}, time_limit, limit_reward, policy_errors)
        deadline = asyncio.timeout(None)
        session = await episode.open(on_time_limit=lambda: deadline.reschedule(0))
        try:
            async with deadline:
                yield session
        except BaseException as error:
            if not await episode.close(error):
                raise
        else:
            await episode.close(None)

    async def pause(self, *, wait: bool = False) -> dict[str, Any]:
        """Hold new engine calls, and with `wait` let the running ones end. Gives the policy's state."""
        return await self._control.json("/policy/pause", {"wait": wait})

    async def resume(self, version: str | int | None = None, *, check: bool = False) -> dict[str, Any]:
        """Gives the policy's state, whose `failed` names the engines that didn't pass the check."""
        return await self._control.json("/policy/resume", {"version": version, "check": check})

    async def load_weights(self, source: str | os.PathLike[str] | Mapping[str, Any], version: str | int) -> None:
        """Give the embedded engine a folder on the gateway's machine or, in this process, a state dict."""
        if not isinstance(source, Mapping):
            await self._control.json("/policy/weights", {"path": os.fspath(source), "version": version})
        elif self._gateway and not self._gateway.has_replicas:
            await asyncio.wrap_future(self._gateway.load_weights(source, str(version)))
        else:
            raise TokentapeError(
                "A state dict can only go to an embedded gateway's own engine. Save it, and give the folder."
            )

    async def close(self) -> None:
        await self._control.close()
        if self._gateway:
            await asyncio.to_thread(self._gateway.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
