"""The gateway of a run, and the signals that end it."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from gateway.settings import flags_from_environment
from recorder.errors import TokentapeError
from trainer_bridge.client.control import Control
from trainer_bridge.client.recorder import Recorder

_CONTROL_TIMEOUT = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class RunsGateway:
    """The gateway at `url` or, if there is a `model`, one that the run starts. The fields are the run's flags."""

    url: str
    admin_key: str | None
    model: str | None
    engines: list[str]
    store: Path

    @property
    def own_store(self) -> Path | None:
        """The store, if the run starts the gateway."""
        return self.store if self.model else None

    def run(self, work: Callable[[Recorder], Awaitable[bool]]) -> bool:
        """Do the work with this gateway, and return its result. SIGINT and SIGTERM cancel it."""
        recorder = self._recorder()

        async def main() -> bool:
            task = asyncio.current_task()
            assert task
            async with recorder:
                for number in (signal.SIGINT, signal.SIGTERM):
                    asyncio.get_running_loop().add_signal_handler(number, task.cancel)
                return await work(recorder)

        try:
            return asyncio.run(main())
        except asyncio.CancelledError:
            raise TokentapeError("Interrupted. The sessions that had not ended are aborted.") from None

    def _recorder(self) -> Recorder:
        if not self.model:
            return Recorder(Control(self.url, self.admin_key, timeout=_CONTROL_TIMEOUT, waits_for_start=False))
        flags = flags_from_environment()
        flags.update(model=self.model, store=self.store)
        if self.engines:
            flags["engine"] = self.engines
        if self.admin_key:
            flags["admin_key"] = self.admin_key
        recorder = Recorder.embedded(**flags)
        logging.getLogger("tokentape").setLevel(logging.WARNING)  # It would log a line for each session.
        return recorder
