"""Which Recorder a trainer's module uses is decided by the environment."""

import asyncio
import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from recorder.errors import TokentapeError
from trainer_bridge.client.names import resolve
from trainer_bridge.client.recorder import Recorder

Embedded = Callable[[dict[str, Any]], Recorder]
"""Starts a gateway from the environment's flags, to which a trainer's module adds its model and engines."""

_BY_LOOP: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Future[Recorder]] = WeakKeyDictionary()


def recorder_from_env() -> Recorder:
    """`TOKENTAPE_RECORDER=module:callable` if that is set; else the gateway at `TOKENTAPE_URL`, with
    `TOKENTAPE_ADMIN_KEY`; else one embedded here, from the `TOKENTAPE_<FLAG>` settings of `tokentape serve`.
    """
    return _from_env(Recorder._embedded)


def _from_env(embedded: Embedded) -> Recorder:
    if name := os.environ.get("TOKENTAPE_RECORDER"):
        if not isinstance(recorder := resolve(name, "TOKENTAPE_RECORDER")(), Recorder):
            raise TokentapeError(f"TOKENTAPE_RECORDER={name} has to give a Recorder, and gave {recorder!r}.")
        return recorder
    if url := os.environ.get("TOKENTAPE_URL"):
        return Recorder.connect(url, os.environ.get("TOKENTAPE_ADMIN_KEY"))
    from gateway.settings import flags_from_environment

    return embedded(flags_from_environment())


async def loop_recorder(embedded: Embedded) -> Recorder:
    """The running loop's one Recorder, however many agent loops ask at once. It lasts as long as the process."""
    loop = asyncio.get_running_loop()
    if loop not in _BY_LOOP:
        _BY_LOOP[loop] = asyncio.ensure_future(asyncio.to_thread(_from_env, embedded))
    try:
        return await asyncio.shield(_BY_LOOP[loop])
    except Exception:
        _BY_LOOP.pop(loop, None)
        raise
