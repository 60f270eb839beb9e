"""What a search looks at in a session, and what it finds there. A saved search is a tag."""

import json
import logging
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial

import msgspec

from recorder.errors import DamagedStore, StoreError, TokentapeError
from recorder.messages import Call, Message, Tool
from recorder.session import SessionRecord
from recorder.sources import Source
from recorder.store.reader import StoredSession

log = logging.getLogger("tokentape")

_LONGEST_QUERY = 1000
_CHARACTERS_AROUND = 80
_LONGEST_MATCH = 400
_MARK = "\U0010fffd\U0010fffe"


class Where(StrEnum):
    """The parts of a session in which a search can look."""

    WROTE = auto()
    """The model's reasoning and answers."""
    CALLED = auto()
    """Its calls: each tool's name and arguments."""
    READ = auto()
    """All that it was shown: prompts, tools and their results."""
    HELPER = auto()
    """All that a judge or a simulated user read and wrote."""
    METADATA = auto()
    """The session's metadata, id, group, task, environment and reason."""


class Passage(msgspec.Struct, array_like=True, gc=False):
    """One piece of a session's text. No match reaches from one into another."""

    turn: int | None
    where: Where
    text: str


@dataclass(frozen=True, slots=True)
class Hit:
    """The first place in a turn at which a search found its text.

    Attributes:
        session_id: The session's id.
        turn: The turn that wrote, called or first read the text, counted from 1 as in the viewer and `tokentape show`.
            It is None for metadata.
        where: `wrote`, `called`, `read`, `helper` or `metadata`.
        text: The match, with the text around it.
        start: Where the match begins in `text`.
        end: Where it ends.
    """

    session_id: str
    turn: int | None
    where: Where
    text: str
    start: int
    end: int


class Query(msgspec.Struct, frozen=True, omit_defaults=True):
    """Some text or a regular expression, to be found in any letter case, `within` some parts or else in all."""

    text: str
    regex: bool = False
    within: tuple[Where, ...] = ()

    @classmethod
    def checked(cls, text: str, regex: bool = False, within: str | Iterable[str] = ()) -> "Query":
        """Make a query of what a user gave, or raise TokentapeError."""
        names = {within} if isinstance(within, str) else set(within)
        if unknown := names.difference(Where):
            raise TokentapeError(f"A search looks in {', '.join(Where)}, and not in {min(unknown)!r}.")
        if not 0 < len(text) <= _LONGEST_QUERY:
            raise TokentapeError(f"A search takes from 1 to {_LONGEST_QUERY:,} characters, and not {len(text):,}.")
        query = cls(text.encode(errors="replace").decode(), regex, tuple(each for each in Where if each in names))
        if regex:
            _regex_spans(query.text, [""])
        return query

    @property
    def key(self) -> str:
        """Equal queries have equal keys."""
        return msgspec.json.encode(self).decode()

    def hits(self, sessions: Sequence[tuple[str, Sequence[Passage]]]) -> list[list[Hit]]:
        """For each session, given as its id and its passages: a hit for each turn with a match, and for its metadata.

        A regular expression is compiled for each call, so many sessions at once take far less time.
        """
        within = set(self.within or Where)
        searched = [(n, each) for n, (_, passages) in enumerate(sessions) for each in passages if each.where in within]
        spans = (_regex_spans if self.regex else _text_spans)(self.text, [passage.text for _, passage in searched])
        by_turn: list[dict[int | None, Hit]] = [{} for _ in sessions]
        for index, (start, end) in spans.items():
            n, passage = searched[index]
            if passage.turn not in by_turn[n]:
                end = min(end, start + _LONGEST_MATCH)
                first = max(0, start - _CHARACTERS_AROUND)
                text = passage.text[first : end + _CHARACTERS_AROUND]
                hit = Hit(sessions[n][0], passage.turn, passage.where, text, start - first, end - first)
                by_turn[n][passage.turn] = hit
        return [list(hits.values()) for hits in by_turn]


def _text_spans(wanted: str, texts: Sequence[str]) -> dict[int, tuple[int, int]]:
    """Where the first match lies in each text that has one, by the text's index."""
    wanted = wanted.casefold()
    return {index: span for index, text in enumerate(texts) if (span := _span_of(wanted, text))}


def _span_of(wanted: str, text: str) -> tuple[int, int] | None:
    folded = text.casefold()
    start = folded.find(wanted)
    if start < 0:
        return None
    if len(folded) == len(text):
        return start, start + len(wanted)
    # Some letters fold to several, as ß does.
    place = partial(bisect_left, range(len(text)), key=lambda length: len(text[:length].casefold()))
    return place(start + 1) - 1, place(start + len(wanted))


def _regex_spans(pattern: str, texts: Sequence[str]) -> dict[int, tuple[int, int]]:
    """pyarrow has RE2, whose time is linear in the text. Python's engine could stop a gateway with one pattern."""
    import pyarrow as pa
    import pyarrow.compute as pc

    pattern, column = f"(?im){pattern}", pa.array(texts, pa.large_string())
    try:
        indices = pc.indices_nonzero(pc.match_substring_regex(column, pattern))
        marked = pc.replace_substring_regex(column.take(indices), pattern, f"{_MARK}\\0{_MARK}")
    except pa.ArrowInvalid as error:
        raise TokentapeError(f"{error}. The syntax is RE2's, which has no lookaround or backreferences.") from None
    spans = {}
    for index, text in zip(indices.to_pylist(), marked.cast(pa.large_binary()).to_pylist(), strict=True):
        before, match, _ = text.decode(errors="ignore").split(_MARK, 2)  # `\C` can end a match inside a character.
        spans[index] = len(before), len(before) + len(match)
    return spans


def metadata_of(record: SessionRecord) -> list[Passage]:
    """The passages of a session that belong to no turn."""
    labels = (record.id, record.group, record.task, record.environment, record.reason)
    metadata = _with_strings(json.dumps(record.metadata, ensure_ascii=False)) if record.metadata else []
    return [Passage(None, Where.METADATA, text) for text in (*labels, *metadata) if text]


def passages_of(session: StoredSession) -> list[Passage]:
    """All of a session's text. A fork reads its history again, which isn't given a second time."""
    passages = metadata_of(session.record)
    try:
        tree = session.shard.tree(session.record)
    except DamagedStore as damage:
        log.warning("The turns of session %s can't be searched. %s", session.record.id, damage)
        return passages
    seen: set[tuple[bool, str]] = set()
    for number, turn in enumerate(tree, 1):
        is_helpers = turn.is_helpers
        read = [piece for tool in turn.context.tools for piece in _described(tool)]
        read += [piece for message in turn.context.shown for piece in _pieces(message)]
        written = list(_pieces(turn.reply))
        new = [(Where.READ, text) for key, _, text in read if not (turn.origin and (is_helpers, key) in seen)]
        new += [(Where.READ if turn.is_inherited else where, text) for _, where, text in written]
        passages += [Passage(number, Where.HELPER if is_helpers else where, text) for where, text in new]
        seen.update((is_helpers, key) for key, _, _ in read + written)
    return passages


def _pieces(message: Message) -> Iterator[tuple[str, Where, str]]:
    """Each comes with a key that stays the same when a harness replays it in a spelling of its own."""
    for text in filter(None, (message.reasoning, message.text)):
        yield text.strip(), Where.WROTE, text
    for call in message.calls:
        yield from ((call.id, Where.CALLED, text) for text in _spellings(call))


def _spellings(call: Call) -> list[str]:
    arguments, *strings = _with_strings(call.arguments)
    return [f"{call.name} {arguments}", *strings]


def _described(tool: Tool) -> Iterator[tuple[str, Where, str]]:
    text = f"{tool.name} {tool.description or ''} {json.dumps(tool.parameters, ensure_ascii=False)}"
    yield text, Where.READ, text


def _with_strings(encoded: str) -> list[str]:
    """Some JSON, and then each string in it without its escapes, as whoever gets the JSON will read it."""
    texts = [encoded]
    with suppress(msgspec.DecodeError, RecursionError):
        values = [msgspec.json.decode(encoded)]
        for value in values:
            if isinstance(value, str):
                texts.append(value)
            elif isinstance(value, dict):
                values += value.values()
            elif isinstance(value, list):
                values += value
                if value[1:] and all(isinstance(each, str) for each in value):  # Such as the words of a command.
                    values.append(" ".join(value))
    return texts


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
