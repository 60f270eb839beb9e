"""Saved searches. They lie in `tags.json` beside the sessions, so that they outlast the index."""

import re
from collections.abc import Mapping

import msgspec

from recorder.errors import StoreError, TokentapeError
from recorder.search.text import Query
from recorder.sources import Source

_FILE = "tags.json"
_MOST_TAGS = 32


def saved_tags(source: Source) -> dict[str, Query]:
    """Each tag's query, by its name."""
    try:
        return msgspec.json.decode(source.read_note(_FILE) or b"{}", type=dict[str, Query])
    except msgspec.DecodeError as error:
        raise StoreError(f"{_FILE} is damaged: {error}. Mend it, or remove it and save the tags again.") from None


def save_tag(source: Source, name: str, query: Query) -> None:
    """Save a search under a name, in place of any other of that name."""
    if not re.fullmatch(r"\S(.{0,58}\S)?", name) or not name.isprintable():
        raise TokentapeError(f"A tag's name has 1 to 60 printable characters, and no space at its ends: {name[:80]!r}.")
    tags = saved_tags(source) | {name: query}
    if len(tags) > _MOST_TAGS:
        raise TokentapeError(f"There can be {_MOST_TAGS} tags. Delete one first.")
    _write(source, tags)


def delete_tag(source: Source, name: str) -> None:
    """Forget a saved search."""
    tags = saved_tags(source)
    if not tags.pop(name, None):
        raise TokentapeError(f"There is no tag {name!r}. The tags are: {', '.join(tags) or 'none'}.")
    _write(source, tags)


def _write(source: Source, tags: Mapping[str, Query]) -> None:
    source.write_note(_FILE, msgspec.json.format(msgspec.json.encode(tags)))
