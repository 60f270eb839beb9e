"""A reply as it is put together from one or more engine calls."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from gateway.backends import evidence
from gateway.backends.base import Generation, Job
from gateway.backends.engine import Answer, Engine
from gateway.request import Request
from gateway.sessions.open_session import OpenSession
from gateway.templates.model import ChatModel
from gateway.templates.parsers.base import Delta, Parser, unfinished
from gateway.turn.seams import Prefill
from recorder.terms import FinishReason
from recorder.turn import MISSING, VersionSpan, digest_of_ids, pack_ids

OnDelta = Callable[[Delta], None]

# The decoder holds ids back until they end in a whole character, and slows down quadratically while it does.
_LONGEST_BROKEN_RUN = 32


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


@dataclass(slots=True)
class Draft:
    """What one engine has sampled of a reply so far."""

    engine: Engine
    keeps_its_salt: bool
    """Its session goes on under the cache salt that it began with."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[VersionSpan] = field(default_factory=list)
    straddles: bool = False
    """The weights changed during a call whose engine didn't say where."""
    experts: NDArray[np.int16] | None = None
    kept: list[list[int]] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)
    stop_string: str | None = None
    text_end: int | None = None
    """Where in its text that stop string begins."""
    finish_reason: FinishReason = FinishReason.LENGTH
    stops_in_reasoning: int = 0
    """How often the engine has stopped at a stop string that didn't end the reply."""
    cached_tokens: int | None = None
    """How much of the prompt the engine had in its prefix cache, if it said."""
    cache_salt: str | None = None
    """That of the first call."""
    has_stale_cache: bool = False
    announced: str | None = None
    adapter: str | None = None
    ids_digest: str | None = None

    @property
    def mixes_versions(self) -> bool:
        """Whether more than one set of weights may have sampled it."""
        return self.straddles or len({span.version for span in self.versions}) > 1

    @property
    def routed_positions(self) -> int:
        """How many positions have come with their routed experts."""
        return 0 if self.experts is None else len(self.experts)

    def text(self, model: ChatModel) -> str:
        """What the harness gets to see: no stop token, and nothing from a stop string on."""
        return model.text_of(self.token_ids)[: self.text_end]

    def extend(self, answer: Answer, call: Job, model: ChatModel, stops: StopStrings) -> None:
        """Add what the engine sampled for `call`, and notice whether the reply has stopped."""
        generation = answer.generation
        known = len(self.token_ids)
        self.cache_salt = self.cache_salt or answer.cache_salt
        self.announced = self.announced or answer.announced
        self.adapter = answer.adapter
        self.has_stale_cache |= answer.has_stale_cache and bool(generation.token_ids)
        if not self.token_ids and generation.cached_tokens is not None:
            self.cached_tokens = max(0, min(generation.cached_tokens, len(call.prompt) - 1))
        self._add_versions(generation)
        self.token_ids += generation.token_ids
        self.logprobs += [logprob for logprob in generation.logprobs if logprob is not None]
        self._add_alternatives(generation, call)
        routes = evidence.expert_routes(generation, call, model.files.expert_shape)
        if routes is not None:
            self._add_routes(routes)

        if stops.strings and stops.first_in(self.text(model)):
            self._end_at_stop_string(stops, model, is_routed_to_the_end=routes is not None)
        self.ids_digest = digest_of_ids(call.prompt, pack_ids(generation.token_ids[: len(self.token_ids) - known]))
        if self.stop_string or not call.stop_ids.isdisjoint(self.token_ids[-1:]):
            self.finish_reason = FinishReason.STOP
        elif generation.ending == "stop" and self._ends_with_one_of(call.sampling.stop, model):
            self.stops_in_reasoning += 1
        elif generation.ending == "stop":
            self.finish_reason = FinishReason.STOP

    def end_as_loop(self) -> None:
        """Record that the loop guard stopped the reply."""
        self.finish_reason = FinishReason.LOOP

    def _add_versions(self, generation: Generation) -> None:
        """A span that goes on across two calls stays one span."""
        for own_span in evidence.version_spans(generation):
            span = own_span.shifted(len(self.token_ids))
            last = self.versions[-1] if self.versions else None
            if last and last.version == span.version and last.between == span.between:
                self.versions[-1] = structs.replace(last, end=span.end)
            else:
                self.versions.append(span)
        if generation.straddles:
            self.straddles = True

    def _add_routes(self, routes: NDArray[np.int16]) -> None:
        if self.experts is None:
            self.experts = routes
        else:
            evidence.check_same_layers(self.experts, routes)
            self.experts = np.concatenate([self.experts, routes])

    def _add_alternatives(self, generation: Generation, call: Job) -> None:
        if call.extras.kept_tokens:
            self.kept += generation.kept
        elif call.extras.top_p_sets:
            self.kept += generation.kept or [[] for _ in generation.token_ids]
        if width := call.extras.top_logprobs:
            for row in generation.top:
                # A cut or a grammar can leave fewer tokens than were asked for.
                padding = [(MISSING, 0.0)] * (width - len(row))
                self.top.append(row + padding)

    def _ends_with_one_of(self, strings: tuple[str, ...], model: ChatModel) -> bool:
        """Whether the last token completes one of these strings."""
        if not strings:
            return False
        text = self.text(model)
        last_token = model.text_of(self.token_ids[-1:])
        return any(string in text[-len(string) - len(last_token) :] for string in strings)

    def _end_at_stop_string(self, stops: StopStrings, model: ChatModel, is_routed_to_the_end: bool) -> None:
        """End the reply with the token that completes the first stop string.

        An engine can't see a string that straddles a resume. What it sampled after that is no part of the reply.
        """

        def has_stopped(length: int) -> bool:
            return stops.first_in(model.text_of(self.token_ids[:length])) is not None

        length = bisect.bisect_left(range(len(self.token_ids)), True, key=has_stopped)
        dropped = len(self.token_ids) - length
        if self.experts is not None and is_routed_to_the_end:
            self.experts = self.experts[: len(self.experts) - dropped]
        for values in (self.token_ids, self.logprobs, self.kept, self.top):
            del values[length:]
        kept_spans = [span for span in self.versions if span.start < length]
        self.versions = [structs.replace(span, end=min(span.end, length)) for span in kept_spans]

        found = stops.first_in(self.text(model))
        assert found
        self.text_end, self.stop_string = found


class LiveText:
    """Sends only what the finished reply is sure to begin with. The rest follows after the commit."""

    def __init__(self, model: ChatModel, new_parser: Callable[[], Parser], stops: Sequence[str], send: OnDelta) -> None:
        self._model = model
        self._new_parser = new_parser
        self._stops = stops
        self._send = send
        self._has_sent = False
        self._undecoded = 0
        self._start_over()

    def feed(self, token_ids: Sequence[int]) -> None:
        """Take newly sampled ids, and send whatever text they settle."""
        self._fed += len(token_ids)
        for token_id in token_ids:
            if token_id in self._model.stop_ids or self._undecoded > _LONGEST_BROKEN_RUN:
                self._has_ended = True
            if self._has_ended:
                return
            piece = self._decoder.step(self._model.vocabulary.tokenizer, token_id) or ""
            self._undecoded = 0 if piece else self._undecoded + 1
            for delta in self._parser.feed(piece):
                if delta.kind == "text" and self._stops:
                    delta = Delta("text", self._short_of_stop_strings(delta.text))
                if delta.text and not self._has_ended:
                    self._has_sent = True
                    self._send(delta)

    def rewind_to(self, token_ids: Sequence[int]) -> bool:
        """Forget what was fed after `token_ids`. That fails if the harness already has some text."""
        if self._fed <= len(token_ids):
            return True
        if self._has_sent:
            return False
        self._start_over()
        self.feed(token_ids)
        return True

    def _start_over(self) -> None:
        self._fed = 0
        self._parser = self._new_parser()
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._undecoded = 0
        self._held = ""
        self._has_ended = False

    def _short_of_stop_strings(self, piece: str) -> str:
        """Hold back an ending that may turn out to be the start of a stop string."""
        text = self._held + piece
        if any(stop in text for stop in self._stops):
            self._has_ended = True
            return ""
        cut = len(text) - max((unfinished(text, stop) for stop in self._stops), default=0)
        self._held = text[cut:]
        return text[:cut]


def live_text_for(
    model: ChatModel,
    session: OpenSession,
    request: Request,
    new_parser: Callable[[], Parser],
    stops: Sequence[str],
    send: OnDelta,
) -> LiveText | None:
    """What streams this reply as it is sampled. None if the reply is sent only after its commit.

    The text is read by a parser from `new_parser`, and goes to `send` unless it may be the start of one of `stops`.
    """
    if session.options.delivery != "live" or not request.stream or request.n > 1:
        return None
    return LiveText(model, new_parser, stops, send)
