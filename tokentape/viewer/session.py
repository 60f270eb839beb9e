"""A session: its streams, its tree of turns, and a stretch of one stream as a conversation and as tokens."""

import bisect
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlencode

from fastapi import Query
from tokenizers.decoders import DecodeStream

from gateway.errors import NotFound
from gateway.templates.model import Vocabularies
from gateway.templates.vocabulary import Vocabulary
from recorder.groups import Exclusion
from recorder.session import timeline_of
from recorder.store.reader import Store
from recorder.terms import Outcome
from recorder.timeline import by_activity, spent_in
from recorder.trajectory import Stream
from recorder.tree import path_ids, path_images
from recorder.turn import TokenIds, Turn
from tokentape.figures import telling_apart
from tokentape.viewer.forks import difference
from tokentape.viewer.reading import LAST_TURN, TRAINED, Reading, find, standings_around
from trainer_bridge.groups import Standing

TOKENS_A_PAGE = 4000

_TOKENS_BEFORE_A_TURN = 1000
_TURNS_AROUND = 25
_MAY_CHANGE = (Exclusion.OPEN, Exclusion.NO_REWARD, Exclusion.HELD_BACK)
_SURPRISES = (0.1, 0.7, 2.3, 4.6)  # Minus the logs of 90%, 50%, 10% and 1%.
_VERSION_COLOURS = 6
_MOST_TOKENS_A_CHARACTER = 4  # A character has at most four bytes.


@dataclass(frozen=True, slots=True)
class View:
    """What the address of a session's page says.

    Attributes:
        turn: The chosen turn, or `last` to follow the newest.
        via: A turn that the stream has to hold. By default that is the chosen one.
        at: The position of the first token to show. By default the tokens are those around the chosen turn.
        colour: What the tokens are coloured by.
    """

    turn: str = ""
    via: str = ""
    at: Annotated[int | None, Query(ge=0)] = None
    colour: Literal["mask", "logprob", "version"] = "mask"

    def link(self, **place: str | int) -> str:
        """The address of another place in the session, with the same colouring."""
        fields = asdict(View(colour=self.colour)) | place
        defaults = asdict(View())
        return "?" + urlencode({name: value for name, value in fields.items() if value != defaults[name]})


def image(store: Store, session_id: str, digest: str) -> bytes:
    """The file of one of a session's images. Raises NotFound if it has no such image."""
    file = find(store, session_id).shard.image(session_id, digest)
    if file is None:
        raise NotFound(f"The session {session_id!r} has no image {digest!r}.")
    return file


def stamp(store: Store, session_id: str, notice: str | None) -> str:
    """A text that changes whenever the session's page would. An open page polls it, to know when to load again."""
    standing, _ = standings_around(store, find(store, session_id).record)
    return _stamp(standing, notice)


def facts(
    store: Store, session_id: str, view: View, notice: str | None, vocabularies: Vocabularies, shows_all: bool
) -> dict[str, Any]:
    """Gather what a session's template shows."""
    reading = Reading.of(find(store, session_id), shows_all)
    record = reading.record
    standing, members = standings_around(store, record)
    names_no_place = not view.turn and view.at is None
    is_following = view.turn == LAST_TURN or (names_no_place and record.outcome is Outcome.OPEN)
    chosen = reading.turn_named(view.turn) if view.turn and not is_following else None
    path, stream = reading.path_through(reading.turn_named(view.via) if view.via else chosen)
    if chosen and chosen not in path:
        path, stream = reading.path_through(chosen)
    about = {
        "reading": reading,
        "record": record,
        "view": view,
        "stamp": _stamp(standing, notice) if standing.exclusion in _MAY_CHANGE else None,
        "standing": standing,
        "written": telling_apart(member.reward for member in members),
        "is_following": is_following,
        "path": path,
    }
    if not path:
        return about

    start = _first_token(path, chosen, view.at, is_following)
    end = min(start + TOKENS_A_PAGE, path[-1].end)
    shown = _turns_around(path, start, end)
    fates = {turn.id: reading.fate(turn, stream) for turn in path}
    timeline = timeline_of(record, reading.tree, members)
    return about | {
        "timeline": timeline,
        "spent": by_activity(spent_in(timeline)),
        "stream": stream,
        "chosen": path[-1] if is_following else chosen,
        "nodes": list(_nodes(reading, view, path, stream)),
        "fates": fates,
        "turns": [(turn, difference(reading.tree, turn)) for turn in path[shown]],
        "earlier": path[: shown.start],
        "later": path[shown.stop :],
        "start": start,
        "end": end,
        "size": TOKENS_A_PAGE,
        "tokens": list(_tokens_of(path, fates, start, end, vocabularies[record.model])),
    }


def _stamp(standing: Standing, notice: str | None) -> str:
    state = (standing.session.outcome, standing.session.expires_at, standing.exclusion, standing.advantage, notice)
    return hashlib.blake2b(repr(state).encode(), digest_size=8).hexdigest()


def _first_token(path: list[Turn], chosen: Turn | None, at: int | None, is_following: bool) -> int:
    length = path[-1].end
    if at is not None and at < length:
        return at
    if is_following or at is not None:
        return max(0, length - TOKENS_A_PAGE)
    if chosen and chosen.end > TOKENS_A_PAGE:
        return max(0, chosen.start - _TOKENS_BEFORE_A_TURN)
    return 0


def _turns_around(path: list[Turn], start: int, end: int) -> slice:
    """The turns that a page of tokens touches, and some on either side."""
    if path[-1].helper:  # It has no tokens.
        return slice(0, len(path))
    first = next(index for index, turn in enumerate(path) if turn.end > start)
    last = next(index for index, turn in enumerate(path) if turn.end >= end)
    return slice(max(0, first - _TURNS_AROUND), last + _TURNS_AROUND)


@dataclass(frozen=True, slots=True)
class _Node:
    """One line in the page's tree of turns."""

    turn: Turn
    indent: int
    branch: tuple[int, int] | None
    """If its parent has several children: which of how many it is."""
    is_on_the_path: bool
    link: str


def _nodes(reading: Reading, view: View, path: list[Turn], stream: Stream | None) -> Iterator[_Node]:
    """List the tree depth first. It is indented only where turns have siblings, so a plain episode is a plain list."""
    on_the_path = set(path)
    waiting: list[tuple[Turn, int, tuple[int, int] | None]]
    waiting = [(root, 0, None) for root in reversed(reading.tree.children(None))]
    while waiting:
        turn, indent, branch = waiting.pop()
        would_leave_the_stream = turn in on_the_path and reading.stream_through(turn) is not stream
        link = view.link(turn=turn.id, via=path[-1].id if would_leave_the_stream else "")
        yield _Node(turn, indent, branch, turn in on_the_path, link)
        children = reading.tree.children(turn)
        for number, child in reversed(list(enumerate(children, 1))):
            waiting.append((child, indent + 1, (number, len(children))) if len(children) > 1 else (child, indent, None))


class Token(NamedTuple):
    """One token as the page shows it, with its CSS classes and the figures of its tooltip."""

    position: int
    text: str
    classes: str
    figures: str


class _Sampled(NamedTuple):
    logprob: float
    version: str
    fate: str


def _tokens_of(
    path: Sequence[Turn], fates: Mapping[str, str], start: int, end: int, vocabulary: Vocabulary
) -> Iterator[Token]:
    """Describe a path's tokens from position `start` up to `end`, with each image's run folded into one.

    `fates` says by a turn's id whether it is trained, or why not. The classes are short, since a page has thousands:
    `c` for a control token, `m` for a trained one, `u` for one that was sampled and isn't trained here, `p0` to `p4`
    for how unlikely it was, `v0` to `v5` for its version, and `i` for an image.
    """
    describe = partial(_text_tokens, path_ids(path), _sampled(path, fates, start, end), _colours(path), vocabulary)
    position = start
    for image in path_images(path):
        if image.end > start and image.start < end:
            yield from describe(position, image.start)
            text = f"image {image.width}×{image.height} · {image.end - image.start:,} tokens"
            yield Token(image.start, text, "i", f"#{image.start} to #{image.end - 1} · SHA-256 {image.digest}")
            position = image.end
    yield from describe(position, end)


def _sampled(path: Sequence[Turn], fates: Mapping[str, str], start: int, end: int) -> dict[int, _Sampled]:
    """By their position, the tokens that this session sampled. An inherited turn has no version spans."""
    sampled = {}
    for turn in path:
        for span in turn.versions:
            for position in range(max(start, turn.start + span.start), min(end, turn.start + span.end)):
                logprob = float(turn.logprobs[position - turn.start])
                sampled[position] = _Sampled(logprob, span.label or "unknown", fates[turn.id])
    return sampled


def _colours(path: Sequence[Turn]) -> dict[str, int]:
    colours: dict[str, int] = {}
    for turn in path:
        for span in turn.versions:
            colours.setdefault(span.label or "unknown", len(colours) % _VERSION_COLOURS)
    return colours


def _text_tokens(
    token_ids: TokenIds,
    sampled: Mapping[int, _Sampled],
    colours: Mapping[str, int],
    vocabulary: Vocabulary,
    start: int,
    end: int,
) -> Iterator[Token]:
    control_ids = set(vocabulary.added.values())
    ids = token_ids[start:end].tolist()
    texts = _texts(ids, vocabulary)
    for position, (token_id, text) in enumerate(zip(ids, texts, strict=True), start):
        classes = []
        if token_id in control_ids and not text.isspace():
            classes.append("c")
        figures = "context"
        if own := sampled.get(position):
            surprise = bisect.bisect(_SURPRISES, -own.logprob)
            classes += ["m" if own.fate == TRAINED else "u", f"p{surprise}", f"v{colours[own.version]}"]
            figures = f"{own.fate} · logprob {own.logprob:.4g} · version {own.version}"
        visible_text = text.replace("\n", "↵\n") or "·"
        yield Token(position, visible_text, " ".join(classes), f"#{position} · id {token_id} · {figures}")


def _texts(ids: list[int], vocabulary: Vocabulary) -> Iterator[str]:
    """Decode each id on its own. A character that takes several tokens is shown at the last of them."""
    decoder = DecodeStream(skip_special_tokens=False)
    tokens_without_text = 0
    for token_id in ids:
        text = decoder.step(vocabulary.tokenizer, token_id) or ""
        if not text:
            tokens_without_text += 1
        if tokens_without_text == _MOST_TOKENS_A_CHARACTER:
            # These bytes will never make a character, so the decoder starts afresh.
            decoder = DecodeStream(skip_special_tokens=False)
            text = "\N{REPLACEMENT CHARACTER}"
        if text:
            tokens_without_text = 0
        yield text
