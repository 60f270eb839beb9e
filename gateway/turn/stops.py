"""Finds stop strings in a reply. A harness means them for the answer, so those in the reasoning don't count."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.backends.base import Job
from gateway.templates.model import ChatModel
from gateway.turn.prefill import Prefill


@dataclass(frozen=True, slots=True)
class StopStrings:
    """The stop strings of one reply, and what it takes to tell where its answer begins."""

    strings: Sequence[str] = ()
    reasoning_tags: tuple[str, str] | None = None
    """None if the reply can have no reasoning."""
    starts_in_reasoning: bool = False

    @classmethod
    def of(cls, model: ChatModel, job: Job, prefill: Prefill | None = None) -> "StopStrings":
        """Those of a job whose prompt may end in a `prefill`."""
        if not job.sampling.stop or prefill is Prefill.TEXT:
            return cls(job.sampling.stop)
        is_open = prefill is Prefill.REASONING or model.opens_reasoning(job.prompt)
        return cls(job.sampling.stop, model.family.reasoning, is_open)

    def first_in(self, text: str) -> tuple[int, str] | None:
        """The place of the first stop string that ends the reply whose text this is, and that string."""
        if not self.strings:
            return None
        answer_start = self._answer_start(text)
        places = []
        for string in self.strings:
            # One that holds the end of the reasoning can only be meant to stop there.
            ends_reasoning = self.reasoning_tags and self.reasoning_tags[1] in string
            places.append((text.find(string, 0 if ends_reasoning else answer_start), string))
        return min((place for place in places if place[0] >= 0), default=None)

    def _answer_start(self, text: str) -> int:
        if not self.reasoning_tags:
            return 0
        begin, end = self.reasoning_tags
        begin = begin.lstrip()
        start = text.lstrip()
        may_reason = start.startswith(begin) or (bool(start) and begin.startswith(start))
        if not (self.starts_in_reasoning or may_reason):
            return 0
        _, _, answer = text.partition(end)
        return len(text) - len(answer.lstrip("\n"))
