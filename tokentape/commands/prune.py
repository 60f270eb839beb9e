"""`tokentape prune`."""

import re
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from tokentape.terminal import console, counted

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def prune(
    store: Annotated[Path, Argument(help="The folder that the gateway recorded into.")],
    older_than: Annotated[str | None, Option(metavar="AGE", help="Since the finish, such as 90m, 12h or 7d.")] = None,
    committed: Annotated[bool, Option("--committed", help="Only the groups that every feed has committed.")] = False,
    uncommitted: Annotated[bool, Option("--uncommitted", help="Remove also what a feed hasn't committed.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    take_over: Annotated[
        bool, Option("--take-over", help="Prune also what another host left open. Be sure that it has ended there.")
    ] = False,
    unshipped: Annotated[bool, Option("--unshipped", help="Remove also what the archive hasn't got yet.")] = False,
) -> None:
    """Remove the groups whose sessions were all finished long ago, and free their space. Gateways may be running."""
    from recorder.store.prune import prune

    if older_than is None and not committed:
        raise BadParameter("say what to remove, with this or with --committed", param_hint="--older-than")
    if committed and uncommitted:
        raise BadParameter("it contradicts --committed", param_hint="--uncommitted")
    finished_before = time.time() - (0 if older_than is None else _seconds(older_than))
    pruned = prune(store, finished_before, dry_run, take_over, unshipped, committed=committed, uncommitted=uncommitted)
    sessions = counted(pruned.sessions, "session")
    if dry_run:
        console.print(f"Would remove {sessions}.")
    else:
        console.print(f"Removed {sessions}, and freed {pruned.bytes_freed / 1e6:,.1f} MB.")
    if pruned.kept_unshipped:
        console.print(
            f"Kept {counted(pruned.kept_unshipped, 'session')} of groups that aren't in the archive yet. "
            "A gateway with --archive ships them, and --unshipped removes them anyway."
        )
    for feed, count in sorted(pruned.uncommitted.items()):
        groups = f"{counted(count, 'group')} that the feed {feed} hasn't committed"
        if uncommitted:
            console.print(f"That includes {groups}.")
        else:
            console.print(f"Kept {groups}. Delete the feed if it is done with, or use --older-than with --uncommitted.")


def _seconds(age: str) -> float:
    parts = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd])", age)
    if not parts:
        raise BadParameter("give a number and one of s, m, h and d, such as 7d", param_hint="--older-than")
    number, unit = parts.groups()
    return float(number) * _SECONDS[unit]
