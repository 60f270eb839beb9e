"""Searching a store or an archive, and saving a search as a tag."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence

from recorder.search import text as searched
from recorder.search.index import Index, TagShare
from recorder.search.text import Hit, Query
from recorder.session import SessionRecord
from recorder.sources import Source, source_at
from recorder.store.queries import group_around
from recorder.store.reader import Store
from recorder.terms import Split
from trainer_bridge.selection import EVERYTHING, Selection, columns_of, picked_from

log = logging.getLogger("tokentape")

_SILENT_SECONDS = 5


def search(
    store: str | os.PathLike[str],
    text: str,
    *,
    regex: bool = False,
    within: str | Iterable[str] = (),
    only: Selection = EVERYTHING,
) -> Iterator[Hit]:
    """Find each turn in which a model wrote, called or read some text, in sessions of any outcome, newest first.

    The first search builds an index, `search.db`, and later ones add what is new. It may be deleted. It has a copy of
    the sessions' text, and keeps the words of pruned sessions until those are half of all. It lies in a store's
    folder, and for an archive or a read-only store in `~/.cache/tokentape`, or in `TOKENTAPE_CACHE`.

    Args:
        store: A store's folder, or an archive's path or URI.
        text: What to find, in any letter case and also inside a word. A call's arguments are searched both as the JSON
            that the model wrote, and as the tool got them.
        regex: Whether `text` is a regular expression, in RE2's syntax. `^` and `$` match at each line, and `(?-i)`
            makes letter case count. Without some plain text that every match contains, every session is scanned.
        within: Any of `wrote`, `called`, `read`, `helper` (a judge's or a simulated user's turns) and `metadata`.
            By default, all.
        only: Which sessions to look in.

    Yields:
        A hit for each such turn, and one for a session whose metadata has the text.
    """
    query = Query.checked(text, regex, within)
    with source_at(store) as source:
        _catch_up(Index(source))
        with source.open() as opened:
            for _, hits in picked_hits(source, opened, query, only):
                yield from hits


def _catch_up(index: Index, queries: Sequence[Query] = ()) -> None:
    if not index.catch_up(_SILENT_SECONDS, queries):
        log.warning("The search index is far behind, so this takes a while. The next search will be quick.")
        index.catch_up(tags=queries)


def picked_hits(
    source: Source, store: Store, query: Query, only: Selection, before: float = math.inf
) -> Iterator[tuple[SessionRecord, list[Hit]]]:
    """As `Index.search`, in which a session that the selection doesn't pick has no hits."""
    for record, hits in Index(source).search(store, query, columns_of(only), before):
        if hits and only != EVERYTHING and record not in picked_from(group_around(store, record), only):
            hits = []
        yield record, hits


def save_tag(
    store: str | os.PathLike[str], name: str, text: str, *, regex: bool = False, within: str | Iterable[str] = ()
) -> None:
    """Save a search under a name. The overview then draws it by version. The arguments are those of `search`."""
    query = Query.checked(text, regex, within)
    with source_at(store) as source, source.open():
        searched.save_tag(source, name, query)


def delete_tag(store: str | os.PathLike[str], name: str) -> None:
    """Forget a saved search."""
    with source_at(store) as source:
        searched.delete_tag(source, name)


def tag_shares(
    store: str | os.PathLike[str],
    *,
    split: str = Split.TRAIN,
    environment: str | None = None,
    policy: str | None = None,
) -> dict[str, list[TagShare]]:
    """For each tag, by its name: how common it is under each version, and the mean advantage of those who have it.

    A tag that spreads while its advantage is above 0 is being taught. Pruned sessions count for the tags that were
    saved before the prune.

    Args:
        store: A store's folder, or an archive's path or URI.
        split: `train` or `eval`.
        environment: Count only the sessions of this one.
        policy: Likewise.
    """
    only = Selection(split=split, environment=environment, policy=policy)
    with source_at(store) as source:
        saved, index = searched.saved_tags(source), Index(source)
        _catch_up(index, list(saved.values()))
        return {name: index.shares(query, columns_of(only)) for name, query in saved.items()}
