"""A stream's tokens, each with its text, its figures, and the classes that colour it."""

import bisect
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tokenizers.decoders import DecodeStream

from gateway.templates.files import load_model_files
from gateway.templates.model import ChatModel
from gateway.templates.vocabulary import Vocabulary
from recorder.store.schema import model_folder
from recorder.trajectory import Stream

_SURPRISES = (0.1, 0.7, 2.3, 4.6)  # Minus the logs of 90%, 50%, 10% and 1%.
_VERSION_COLOURS = 6
_LONGEST_CHARACTER = 4


class Token(NamedTuple):
    position: int
    text: str
    classes: str
    figures: str


class Vocabularies(dict[str, Vocabulary]):
    """By digest, from the store's own copies."""

    def __init__(self, store: Path) -> None:
        self._store = store

    def adopt(self, served: ChatModel | None) -> None:
        """Loading a vocabulary holds up every thread for a moment, which a gateway can be spared."""
        if served:
            self[served.digest] = served.vocabulary

    def __missing__(self, digest: str) -> Vocabulary:
        return self.setdefault(digest, Vocabulary(load_model_files(str(model_folder(self._store, digest)))))


def tokens_of(stream: Stream, start: int, end: int, vocabulary: Vocabulary) -> Iterator[Token]:
    labels = [" to ".join(span.between) if span.between else span.version or "unknown" for span in stream.versions]
    colours = {label: at % _VERSION_COLOURS for at, label in enumerate(dict.fromkeys(labels))}
    starts, controls = [span.start for span in stream.versions], set(vocabulary.added.values())
    ids = stream.token_ids[start:end].tolist()
    for position, (token_id, text) in enumerate(zip(ids, _texts(ids, vocabulary), strict=True), start):
        classes, figures = "c" * (token_id in controls and not text.isspace()), "context"
        if stream.loss_mask[position]:
            logprob, version = float(stream.logprobs[position]), labels[bisect.bisect(starts, position) - 1]
            classes += f" m p{bisect.bisect(_SURPRISES, -logprob)} v{colours[version]}"
            figures = f"trained · logprob {logprob:.4g} · version {version}"
        yield Token(
            position, text.replace("\n", "↵\n") or "·", classes.strip(), f"#{position} · id {token_id} · {figures}"
        )


def _texts(ids: list[int], vocabulary: Vocabulary) -> Iterator[str]:
    """A character that takes several tokens is shown at the last of them."""
    decoder, held = DecodeStream(skip_special_tokens=False), 0
    for token_id in ids:
        text = decoder.step(vocabulary.tokenizer, token_id)
        if (held := 0 if text else held + 1) == _LONGEST_CHARACTER:
            decoder, held, text = DecodeStream(skip_special_tokens=False), 0, "\N{REPLACEMENT CHARACTER}"
        yield text or ""
