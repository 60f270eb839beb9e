"""A reply as it is put together from one or more engine calls."""

from dataclasses import dataclass, field

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from gateway.backends import evidence
from gateway.backends.base import Generation, Job
from gateway.policy.engine import Engine
from gateway.templates.model import ChatModel
from recorder.extras import MISSING, ExtraArrays, pack_extras
from recorder.terms import FinishReason
from recorder.turn import VersionSpan


@dataclass(slots=True)
class Draft:
    engine: Engine | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[VersionSpan] = field(default_factory=list)
    straddles: bool = False
    """The weights changed during a call whose engine didn't say where."""
    experts: NDArray[np.int16] | None = None
    kept: list[list[int]] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)
    words: str = ""
    """What the harness gets to see: no stop token, and nothing from a stop string on."""
    stop_string: str | None = None
    finish_reason: FinishReason = FinishReason.LENGTH

    @property
    def mixes_versions(self) -> bool:
        return self.straddles or len({span.version for span in self.versions}) > 1

    @property
    def routed_positions(self) -> int:
        return 0 if self.experts is None else len(self.experts)

    def replay(self) -> ExtraArrays:
        return pack_extras(self.experts, self.kept, self.top)

    def extend(self, generation: Generation, call: Job, model: ChatModel) -> None:
        for span in evidence.version_spans(generation):
            span = span.shifted(len(self.token_ids))
            if self.versions and (self.versions[-1].version, self.versions[-1].between) == (span.version, span.between):
                span = structs.replace(span, start=self.versions.pop().start)
            self.versions.append(span)
        self.straddles |= generation.straddles
        self.token_ids += generation.token_ids
        self.logprobs += [logprob for logprob in generation.logprobs if logprob is not None]
        self.kept += generation.kept if call.extras.kept_tokens else ()
        if width := call.extras.top_logprobs:  # A cut or a grammar can leave fewer tokens than were asked for.
            self.top += (row + [(MISSING, 0.0)] * (width - len(row)) for row in generation.top)
        if (routes := evidence.expert_routes(generation, call, model.files.expert_shape)) is not None:
            self.experts = routes if self.experts is None else np.concatenate([self.experts, routes])

        self.words = model.text_of(self.token_ids)
        if spelled := [stop for stop in call.sampling.stop if stop in self.words]:
            self._end_at_stop_string(spelled, model, is_routed_to_the_end=routes is not None)
        if spelled or generation.ending == "stop" or not model.stop_ids.isdisjoint(self.token_ids[-1:]):
            self.finish_reason = FinishReason.STOP

    def _end_at_stop_string(self, spelled: list[str], model: ChatModel, is_routed_to_the_end: bool) -> None:
        """The reply ends with the token that completes the string, also where the engine couldn't see that.

        It can't when the string straddles a resume. What it sampled later is then no part of the reply.
        """
        count = min(model.vocabulary.count_through(self.token_ids, stop) for stop in spelled)
        if self.experts is not None and is_routed_to_the_end:
            self.experts = self.experts[: len(self.experts) - (len(self.token_ids) - count)]
        del self.token_ids[count:], self.logprobs[count:], self.kept[count:], self.top[count:]
        self.versions = [structs.replace(s, end=min(s.end, count)) for s in self.versions if s.start < count]
        words = model.text_of(self.token_ids)
        cut, self.stop_string = min((words.find(stop), stop) for stop in spelled if stop in words)
        self.words = words[:cut]
