"""A stream's tokens, each with its text, its figures, and the classes that colour it."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tokenizers.decoders import DecodeStream

from gateway.templates.vocabulary import Vocabulary
from recorder.tree import path_ids, path_images
from recorder.turn import TokenIds, Turn
from tokentape.viewer.reading import TRAINED

_SURPRISES = (0.1, 0.7, 2.3, 4.6)  # Minus the logs of 90%, 50%, 10% and 1%.
_VERSION_COLOURS = 6
_MOST_TOKENS_A_CHARACTER = 4  # A character has at most four bytes.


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


def tokens_of(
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
