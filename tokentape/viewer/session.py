"""A session: its streams, its tree of turns, and a stretch of one stream as a conversation and as tokens."""

import bisect
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlencode

from fastapi import Depends, Query, Response
from fastapi.responses import PlainTextResponse
from tokenizers.decoders import DecodeStream

from gateway.errors import NotFound
from gateway.templates.model import Vocabularies
from gateway.templates.vocabulary import Vocabulary
from recorder.groups import Exclusion
from recorder.messages import media_type
from recorder.session import timeline_of
from recorder.terms import Outcome
from recorder.timeline import by_activity, spent_in
from recorder.trajectory import Stream
from recorder.tree import path_ids, path_images
from recorder.turn import Turn
from tokentape.figures import telling_apart
from tokentape.forks import difference
from tokentape.reading import LAST_TURN, TRAINED, Reading, find, standings_around
from tokentape.viewer.pages import Variables, Visit
from trainer_bridge.groups import Standing

TOKENS_A_PAGE = 4000

_TOKENS_BEFORE_A_TURN = 1000
_TURNS_AROUND = 25
_MAY_CHANGE = (Exclusion.OPEN, Exclusion.NO_REWARD, Exclusion.HELD_BACK)
_SURPRISES = (0.1, 0.7, 2.3, 4.6)  # Minus the logs of 90%, 50%, 10% and 1%.
_VERSION_COLOURS = 6
_MOST_TOKENS_A_CHARACTER = 4  # A character has at most four bytes.
# An image is named by its digest, so an open page that refreshes itself needn't fetch it again.
_IMAGE_HEADERS = {"Cache-Control": "private, max-age=3600", "X-Content-Type-Options": "nosniff"}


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

    def link(self, turn: str = "", via: str = "", at: int | str = "") -> str:
        """The address of another place in the session, with the same colouring."""
        parameters = {"turn": turn, "via": via, "at": at, "colour": "" if self.colour == "mask" else self.colour}
        return "?" + urlencode({name: value for name, value in parameters.items() if value != ""})


def image(visit: Visit, session_id: str, digest: str) -> Response:
    """The file of one of a session's images."""
    file = find(visit.store, session_id).shard.image(session_id, digest)
    if file is None:
        raise NotFound(f"The session {session_id!r} has no image {digest!r}.")
    return Response(file, headers=_IMAGE_HEADERS, media_type=media_type(file))


def stamp(visit: Visit, session_id: str) -> Response:
    """A text that changes whenever the session's page would. An open page polls it, to know when to load again."""
    standing, _ = standings_around(visit.store, find(visit.store, session_id).record)
    return PlainTextResponse(_stamp(standing, visit.notice), headers={"Cache-Control": "no-store"})


def session(visit: Visit, session_id: str, view: Annotated[View, Depends()]) -> Variables:
    """A session, at the place that the `view` names."""
    vocabularies: Vocabularies = visit.http.app.state.vocabularies
    vocabularies.adopt(visit.http.app.state.model)
    reading = Reading.of(find(visit.store, session_id), visit.shows_all)
    record = reading.record
    standing, members = standings_around(visit.store, record)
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
        "stamp": _stamp(standing, visit.notice) if standing.exclusion in _MAY_CHANGE else None,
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


class _Node(NamedTuple):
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


def _tokens_of(
    path: Sequence[Turn], fates: Mapping[str, str], start: int, end: int, vocabulary: Vocabulary
) -> Iterator[Token]:
    """Describe a path's tokens from position `start` up to `end`, with each image's run folded into one.

    `fates` says by a turn's id whether it is trained, or why not. The classes are short, since a page has thousands:
    `c` for a control token, `m` for a trained one, `u` for one that was sampled and isn't trained here, `p0` to `p4`
    for how unlikely it was, `v0` to `v5` for its version, and `i` for an image.
    """
    all_ids, control_ids = path_ids(path), set(vocabulary.added.values())
    sampled = _sampled(path, fates, start, end)

    def text_tokens(start: int, end: int) -> Iterator[Token]:
        ids = all_ids[start:end].tolist()
        for position, (token_id, text) in enumerate(zip(ids, _texts(ids, vocabulary), strict=True), start):
            classes, figures = sampled.get(position, ("", "context"))
            if token_id in control_ids and not text.isspace():
                classes = f"c {classes}".strip()
            yield Token(position, text.replace("\n", "↵\n") or "·", classes, f"#{position} · id {token_id} · {figures}")

    position = start
    for image in path_images(path):
        if image.end > start and image.start < end:
            yield from text_tokens(position, image.start)
            text = f"image {image.width}×{image.height} · {image.end - image.start:,} tokens"
            yield Token(image.start, text, "i", f"#{image.start} to #{image.end - 1} · SHA-256 {image.digest}")
            position = image.end
    yield from text_tokens(position, end)


def _sampled(path: Sequence[Turn], fates: Mapping[str, str], start: int, end: int) -> dict[int, tuple[str, str]]:
    """The classes and figures of the tokens that this session sampled. An inherited turn has no version spans."""
    colours: dict[str, int] = {}
    sampled = {}
    for turn in path:
        fate = fates[turn.id]
        for span in turn.versions:
            version = span.label or "unknown"
            colour = colours.setdefault(version, len(colours) % _VERSION_COLOURS)
            for position in range(max(start, turn.start + span.start), min(end, turn.start + span.end)):
                logprob = float(turn.logprobs[position - turn.start])
                classes = f"{'m' if fate == TRAINED else 'u'} p{bisect.bisect(_SURPRISES, -logprob)} v{colour}"
                sampled[position] = classes, f"{fate} · logprob {logprob:.4g} · version {version}"
    return sampled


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
