"""`tokentape time`."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gateway.logs import printable
from tokentape.terminal import console

if TYPE_CHECKING:
    from recorder.takes import TakeRecord

_NEWEST_STEPS = 5


def time(
    store: Annotated[str, Argument(help="The folder that the gateway recorded into, or its archive's path or URI.")],
    version: Annotated[
        int | None, Option(help="Name all that the step under this version waited for and skipped.")
    ] = None,
    environment: Annotated[str | None, Option(help="Say what limits this environment.")] = None,
    policy: Annotated[str | None, Option(help="Only the groups and the feeds of this policy.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every step and group.")] = False,
) -> None:
    """Say what limits a run now, and which groups its newest steps waited for, and why."""
    import msgspec

    from recorder.errors import TokentapeError
    from recorder.figures.bottleneck import bottleneck_in, steps_in
    from recorder.sources import open_source

    with open_source(store) as opened:
        bottleneck, steps = bottleneck_in(opened, environment, policy), steps_in(opened, version, policy)
    if version is not None and not steps:
        raise TokentapeError(f"{store} has no step under the version {version}.")
    if as_json:
        rows = [msgspec.to_builtins(step) | _waits(step) for step in steps]
        print(json.dumps({"bottleneck": msgspec.to_builtins(bottleneck), "steps": rows}, indent=1))
        return
    for step in steps[-_NEWEST_STEPS:] if version is None else steps:
        _show(step, most=1 if version is None else None)
    if bottleneck:
        console.print("Time:", ", ".join(f"{name} {share:.0%}" for name, share in bottleneck.shares.items()))
    console.print(
        printable(bottleneck.sentence) if bottleneck else "No training group fits and has ended.", style="bold"
    )


def _waits(step: "TakeRecord") -> dict[str, object]:
    waited_for = [{"name": group.name, "why": step.why(group)} for group in step.waited_for]
    return {"waited_seconds": step.waited_seconds, "waited_for": waited_for}


def _show(step: "TakeRecord", most: int | None) -> None:
    console.print(printable(step.summary), style="bold")
    for group in step.waited_for[:most]:
        console.print(printable(f"  Waited for {group.title}. {step.why(group)}"))
    for name in step.waited_in_vain[:most]:
        console.print(printable(f"  Kept a place for {name}, and didn't get it."))
    for group in step.skipped[:most]:
        console.print(printable(f"  Skipped {group.title}: {group.skipped}."))
    console.print()
