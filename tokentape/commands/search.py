"""`tokentape search` and `tokentape tags`."""

import json
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from rich import box
from rich.table import Table
from typer import Argument, Option

from gateway.logs import printable
from tokentape.terminal import console, counted

if TYPE_CHECKING:
    from trainer_bridge import TagShare

_Store = Annotated[str, Argument(help="The folder that the gateway recorded into, or its archive's path or URI.")]


def search(
    store: _Store,
    text: Annotated[str, Argument(help="What to find, in any letter case.")],
    regex: Annotated[bool, Option("--regex", help="TEXT is a regular expression, in RE2's syntax.")] = False,
    within: Annotated[
        list[str] | None,
        Option("--in", metavar="PART", help="Only in wrote, called, read, helper or metadata. May be repeated."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each hit.")] = False,
    limit: Annotated[int | None, Option(min=0, help="Stop after so many hits.")] = None,
    save: Annotated[str | None, Option(metavar="NAME", help="Save the text and its parts as a tag.")] = None,
    run: Annotated[str | None, Option(help="Only the sessions of the run with this --name.")] = None,
    environment: Annotated[str | None, Option(help="Only the sessions of this environment.")] = None,
    policy: Annotated[str | None, Option(help="Only the sessions of this policy.")] = None,
    task: Annotated[str | None, Option(help="Only the sessions of this task.")] = None,
    split: Annotated[str | None, Option(help="Only the train, or only the eval, sessions.")] = None,
    outcome: Annotated[str | None, Option(help="Only completed, truncated, aborted or open sessions.")] = None,
    version: Annotated[str | None, Option(help="Only the groups that began under this version.")] = None,
) -> None:
    """Find each turn in which a model wrote, called or read some text, newest session first."""
    import trainer_bridge

    only = trainer_bridge.Selection(
        run=run, environment=environment, policy=policy, task=task, split=split, outcome=outcome, version=version
    )
    if save is not None:
        trainer_bridge.save_tag(store, save, text, regex=regex, within=within or ())
    sessions = set()
    for hit in islice(trainer_bridge.search(store, text, regex=regex, within=within or (), only=only), limit):
        sessions.add(hit.session_id)
        if as_json:
            print(json.dumps(asdict(hit)))
        else:
            place = hit.where if hit.turn is None else f"turn {hit.turn} {hit.where}"
            print(printable(f"{hit.session_id} {place}: {' '.join(hit.text.split())}"))
    if not as_json:
        console.print(f"Found in {counted(len(sessions), 'session')}.")
        if save is not None:
            shares = trainer_bridge.tag_shares(store, split=split or "train", environment=environment, policy=policy)
            _show(save, shares[save])


def tags(
    store: _Store,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not tables.")] = False,
    environment: Annotated[str | None, Option(help="Count only the sessions of this environment.")] = None,
    policy: Annotated[str | None, Option(help="Count only the sessions of this policy.")] = None,
    split: Annotated[str, Option(help="train or eval.")] = "train",
    delete: Annotated[str | None, Option(metavar="NAME", help="Forget this tag first.")] = None,
) -> None:
    """Show each saved search by version: the share of sessions that have it, and their mean advantage."""
    import trainer_bridge

    if delete is not None:
        trainer_bridge.delete_tag(store, delete)
    by_name = trainer_bridge.tag_shares(store, split=split, environment=environment, policy=policy)
    if as_json:
        print(json.dumps({name: list(map(asdict, shares)) for name, shares in by_name.items()}))
        return
    for name, shares in by_name.items():
        _show(name, shares)
    if not by_name:
        console.print("There are no tags. `tokentape search STORE TEXT --save NAME` makes one.")


def _show(name: str, shares: "list[TagShare]") -> None:
    table = Table("Version", "Sessions", "Tagged", "Share", "Advantage", title=name, box=box.SIMPLE_HEAD)
    for column in table.columns:
        column.justify = "right"
    for each in shares:
        advantage = "–" if each.advantage is None else f"{each.advantage:+.3f}"
        counts = (f"{each.sessions:,}", f"{each.tagged:,}", f"{each.share:.1%}")
        table.add_row(printable(each.version or "none"), *counts, advantage)
    console.print(table)
