"""`tokentape prune`."""

import re
import time
from collections.abc import Mapping
from typing import Annotated

from typer import Argument, BadParameter, Option

from tokentape.terminal import console, counted

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"B": 1, "kB": 1000} | {
    f"{prefix}{ending}": base**power
    for power, prefix in enumerate("KMGT", 1)
    for ending, base in (("", 1000), ("B", 1000), ("iB", 1024))
}


def prune(
    store: Annotated[str, Argument(help="The folder that the gateway recorded into, or an archive's path or URI.")],
    older_than: Annotated[str | None, Option(metavar="AGE", help="Since the finish, such as 90m, 12h or 7d.")] = None,
    max_size: Annotated[
        str | None, Option(metavar="SIZE", help="Remove the oldest groups until it all fits, such as 500MB or 2TiB.")
    ] = None,
    keep_evaluations: Annotated[bool, Option("--keep-evaluations", help="Keep every group of evaluation.")] = False,
    keep_per_version: Annotated[
        int, Option(min=0, metavar="N", help="Keep a sample of so many groups of each version and environment.")
    ] = 0,
    committed: Annotated[bool, Option("--committed", help="Only the groups that every feed has committed.")] = False,
    uncommitted: Annotated[bool, Option("--uncommitted", help="Remove also what a feed hasn't committed.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count.")] = False,
    take_over: Annotated[
        bool, Option("--take-over", help="Prune also what another host left open. Be sure that it has ended there.")
    ] = False,
    unshipped: Annotated[bool, Option("--unshipped", help="Remove also what the archive hasn't got yet.")] = False,
) -> None:
    """Remove old groups and free their space. The run's curves stay, and gateways may be running."""
    from recorder.retention import prune

    if older_than is None and max_size is None and not committed:
        raise BadParameter("say what to remove, with this, --max-size or --committed", param_hint="--older-than")
    if committed and uncommitted:
        raise BadParameter("it contradicts --committed", param_hint="--uncommitted")
    pruned = prune(
        store,
        None if older_than is None else time.time() - _amount(older_than, _SECONDS, "--older-than", "7d"),
        max_size=None if max_size is None else int(_amount(max_size, _BYTES, "--max-size", "50GB")),
        keep_evaluations=keep_evaluations,
        keep_per_version=keep_per_version,
        committed=committed,
        uncommitted=uncommitted,
        unshipped=unshipped,
        take_over=take_over,
        dry_run=dry_run,
    )
    sessions = counted(pruned.sessions, "session")
    if dry_run:
        console.print(f"Would remove {sessions}.")
    else:
        console.print(f"Removed {sessions}, and freed {pruned.bytes_freed / 1e6:,.1f} MB.")
    if pruned.bytes_over:
        console.print(
            f"That leaves {pruned.bytes_over / 1e6:,.1f} MB too much: groups that are open or kept, the tokenizer, the "
            "curves, and a store's reserve for a full disk."
        )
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


def _amount(text: str, units: Mapping[str, int], option: str, example: str) -> float:
    parts = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([a-zA-Z]*)", text)
    if not parts or parts[2] not in units:
        raise BadParameter(f"give a number and a unit, such as {example}", param_hint=option)
    return float(parts[1]) * units[parts[2]]
