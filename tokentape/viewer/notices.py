"""Why turns are being held, which every page says at its top."""

from contextlib import suppress

import anyio.from_thread
from fastapi import FastAPI

from recorder.errors import StoreError
from recorder.sources import Source, StoreFolder


def notice_for(app: FastAPI, source: Source) -> str | None:
    """Ask the gateway that serves the page, from a page's thread. Without one, only a store's saved pause is known."""
    if app.state.why_not_ready:
        cause: str | None = anyio.from_thread.run(app.state.why_not_ready)
        return cause
    if isinstance(source, StoreFolder):
        with suppress(StoreError):  # A gateway reports such damage, and it needn't keep anyone from reading.
            with source.open() as store:
                is_paused = store.run().policy.paused
            if is_paused:
                return "The gateway of this store was paused, and hasn't been resumed."
    return None
