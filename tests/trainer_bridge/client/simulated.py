"""Tests whose waits take no time."""

import contextlib
import inspect

from tests.support import virtual_time
from tests.support.rig import quick_rig
from trainer_bridge import Recorder


def on_virtual_time(test):
    """Run an async test on a virtual clock. Its `rig` and `recorder`, if it takes either, are on that clock too."""
    parameters = inspect.signature(test).parameters
    own = {"rig", "recorder"} & set(parameters)

    async def main(store, given):
        async with contextlib.AsyncExitStack() as stack:
            if own:
                rig = await stack.enter_async_context(quick_rig(store))
                made = {"rig": rig, "recorder": await stack.enter_async_context(Recorder.connect(rig.url))}
                given |= {name: made[name] for name in own}
            await test(**given)

    def run(tmp_path, **given):
        virtual_time.run(main(tmp_path / "tape", given))

    names = ["tmp_path", *(name for name in parameters if name not in own)]
    run.__signature__ = inspect.Signature([inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names])
    return run
