"""Which weights are which: their labels where an engine gives no spans, and the salts that part their caches."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from typing import cast

from msgspec import structs

from gateway.backends.base import Backend, Generation
from gateway.backends.evidence import is_label
from recorder.turn import VersionSpan

UNLABELLED = "default"
"""What SGLang and vLLM report until someone gives their weights a label."""


@dataclass(frozen=True, slots=True)
class Bracket:
    """The versions on either side of a call. That is all that is known where an engine gives no spans."""

    before: str | None
    after: str | None

    def label(self, generation: Generation) -> Generation:
        """The generation, with one span that says as much as the two versions allow."""
        length = len(generation.token_ids)
        if self.before == self.after:
            return replace(generation, versions=[VersionSpan(self.after, 0, length)])
        bounds = (self.before, self.after) if self.before and self.after else None
        return replace(generation, versions=[VersionSpan(None, 0, length, bounds)], straddles=True)


class Weights:
    """Tells each set of an engine's weights from the last, by its labels. A label may return, after a rollback."""

    def __init__(self) -> None:
        self.label: str | None = None
        self._name = ""
        """No two sets of weights have the same."""
        self._changes_to = Counter({"": 1})

    def rename(self, label: str | None) -> None:
        """Take note of the label that the weights have now, if any. The first to be heard needn't be a change."""
        if label and label != self.label and is_label(label):
            if self.label is not None:
                self.replace(label)
            self.label = label

    def replace(self, label: str | None) -> None:
        """Take note of new weights."""
        self.label = label
        returns = self._changes_to[label or ""]
        self._changes_to[label or ""] += 1
        self._name = (label or "") + (f"\0{returns}" if returns else "")

    def cache_salt(self, announced: str) -> str:
        """The salt for a call, from that of the last announcement and from what the engine has said of its weights."""
        return hashlib.blake2b(f"{announced}\n{self._name}".encode(), digest_size=12).hexdigest()


def real_label(version: str | None) -> str | None:
    """The label, unless it is the one that stands for no label."""
    return None if version == UNLABELLED else version


async def ask_label(backend: Backend) -> str | None:
    """The label that the engine gives its weights now, if it says."""
    version = await backend.version()
    if type(cast(object, version)) is int:  # A trainer may have given the engine its step number as it is.
        return str(version)
    return version


def last_label(generation: Generation) -> str | None:
    """The label that the engine's answer gives the weights at its end, if it gives one."""
    return generation.versions[-1].version if generation.versions else generation.final_version


def is_unlabelled(generation: Generation) -> bool:
    """Whether it has spans, and none of them names a version."""
    spans = generation.versions
    return bool(spans) and all(span.version == UNLABELLED for span in spans)


def name_unlabelled_spans(generation: Generation, announced: str | None) -> Generation:
    """Give the tokens from before an engine's first label the version that stood announced when the call began.

    If that is the very label which the engine took on later, it was announced early and says nothing about them.
    """
    labels = [span.version for span in generation.versions]
    if not announced or announced in labels or UNLABELLED not in labels:
        return generation
    spans = list(generation.versions)
    for index, span in enumerate(spans):
        if span.version == UNLABELLED:
            spans[index] = structs.replace(span, version=announced)
    return replace(generation, versions=spans)
