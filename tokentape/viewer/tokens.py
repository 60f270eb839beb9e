"""A stream's tokens, each with its text, its figures, and the classes that colour it."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers.decoders import DecodeStream

from gateway.templates.vocabulary import Vocabulary
from recorder.trajectory import Stream

_SURPRISES = (0.1, 0.7, 2.3, 4.6)  # Minus the logs of 90%, 50%, 10% and 1%.
_VERSION_COLOURS = 6
_MOST_TOKENS_A_CHARACTER = 4  # A character has at most four bytes.


class Token(NamedTuple):
    """One token as the page shows it, with its CSS classes and the figures of its tooltip."""

    position: int
    text: str
    classes: str
    figures: str


def tokens_of(stream: Stream, start: int, end: int, vocabulary: Vocabulary) -> Iterator[Token]:
    """Describe a stream's tokens from position `start` up to `end`, with each image's run folded into one.

    The classes are short, since a page has thousands: `c` for a control token, `m` for a trained one, `p0` to `p4` for
    how unlikely it was, `v0` to `v5` for its version, and `i` for an image.
    """
    position = start
    for image in stream.images:
        if image.end > start and image.start < end:
            yield from _text_tokens(stream, position, image.start, vocabulary)
            text = f"image {image.width}×{image.height} · {image.end - image.start:,} tokens"
            yield Token(image.start, text, "i", f"#{image.start} to #{image.end - 1} · SHA-256 {image.digest}")
            position = image.end
    yield from _text_tokens(stream, position, end, vocabulary)


def _text_tokens(stream: Stream, start: int, end: int, vocabulary: Vocabulary) -> Iterator[Token]:
    span_starts = [span.start for span in stream.versions]
    labels = [span.label or "unknown" for span in stream.versions]
    colours = {label: index % _VERSION_COLOURS for index, label in enumerate(dict.fromkeys(labels))}
    control_ids = set(vocabulary.added.values())
    ids = stream.token_ids[start:end].tolist()
    texts = _texts(ids, vocabulary)
    for position, (token_id, text) in enumerate(zip(ids, texts, strict=True), start):
        classes = []
        if token_id in control_ids and not text.isspace():
            classes.append("c")
        figures = "context"
        if stream.loss_mask[position]:
            logprob = float(stream.logprobs[position])
            surprise = bisect.bisect(_SURPRISES, -logprob)
            version = labels[bisect.bisect(span_starts, position) - 1]
            classes += ["m", f"p{surprise}", f"v{colours[version]}"]
            figures = f"trained · logprob {logprob:.4g} · version {version}"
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
