"""Lets the environment decide which Recorder a trainer's module uses."""

import asyncio
import os
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

from gateway.errors import SetupError
from recorder.errors import TokentapeError
from trainer_bridge.client.names import resolve
from trainer_bridge.client.recorder import Recorder

StartEmbedded = Callable[[dict[str, Any]], Recorder]
"""Starts a gateway from the environment's flags, to which a trainer's module adds its model and engines."""

_BY_LOOP: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[Hashable, asyncio.Future[Recorder]]] = WeakKeyDictionary()


def recorder_from_env() -> Recorder:
    """Make the Recorder that the environment asks for. The first of these that is set decides:

    1. `TOKENTAPE_RECORDER=module:callable` names a function that returns one.
    2. `TOKENTAPE_URL` names a running gateway, whose key is `TOKENTAPE_ADMIN_KEY`.
    3. `TOKENTAPE_MODEL` starts a gateway in this process. Any flag of `tokentape serve` is set as `TOKENTAPE_<FLAG>`.
    """
    return _from_env(_start_from_flags_alone)


async def loop_recorder(start_embedded: StartEmbedded, engines: Hashable = None) -> Recorder:
    """Return the running loop's one Recorder for these `engines`, such as a router's URL, however many ask at once.

    It lasts as long as the process. It is chosen as by `recorder_from_env`, and `start_embedded` is called only if the
    environment names no other.
    """
    recorders = _BY_LOOP.setdefault(asyncio.get_running_loop(), {})
    if engines not in recorders:
        recorders[engines] = asyncio.ensure_future(asyncio.to_thread(_from_env, start_embedded))
    try:
        return await asyncio.shield(recorders[engines])
    except Exception:
        recorders.pop(engines, None)
        raise


def _from_env(start_embedded: StartEmbedded) -> Recorder:
    if name := os.environ.get("TOKENTAPE_RECORDER"):
        make_recorder = resolve(name, "TOKENTAPE_RECORDER")
        recorder = make_recorder()
        if not isinstance(recorder, Recorder):
            raise TokentapeError(f"TOKENTAPE_RECORDER={name} has to give a Recorder, and gave {recorder!r}.")
        return recorder
    if url := os.environ.get("TOKENTAPE_URL"):
        return Recorder.connect(url, os.environ.get("TOKENTAPE_ADMIN_KEY"))
    from gateway.settings import flags_from_environment

    return start_embedded(flags_from_environment())


def _start_from_flags_alone(flags: dict[str, Any]) -> Recorder:
    if "model" not in flags:
        raise SetupError("An embedded gateway needs a model. Set TOKENTAPE_MODEL, or TOKENTAPE_URL for a running one.")
    return Recorder.embedded(**flags)
