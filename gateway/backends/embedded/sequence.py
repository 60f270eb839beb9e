"""One job in the embedded engine: picks its next token and knows when it is done."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from gateway.backends.base import Job
from gateway.backends.embedded.logits import after_temperature, after_top_p, shape
from gateway.templates.vocabulary import Vocabulary


class Sequence:
    def __init__(self, job: Job, vocabulary: Vocabulary, matcher: Any, report: Callable[[object], object]) -> None:
        """`report` is called, from the engine's thread, with each new id and then with the result or an error."""
        self.job = job
        self.report = report
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.ending: Literal["stop", "length", "abort"] | None = None
        self.abandoned = False
        self._vocabulary = vocabulary
        self._matcher = matcher
        # A token spells at least one byte, so a stop string lies within this many of the last tokens.
        self._stop_window = max((len(stop.encode()) + 1 for stop in job.sampling.stop), default=0)

    def sample(self, logits: torch.Tensor, generator: torch.Generator) -> None:
        sampling = self.job.sampling
        logits = shape(logits, sampling, self.token_ids)
        logprobs = after_temperature(self._matcher.mask(logits) if self._matcher else logits, sampling)
        broken = bool(logprobs.isnan().any())  # The NaN is reported like any logprob, and fails this turn alone.
        if broken or not sampling.temperature:
            token_id = int(logprobs.argmax())
        else:
            token_id = int(torch.multinomial(after_top_p(logprobs, sampling).exp(), 1, generator=generator))
        if self._matcher:
            self._matcher.accept(token_id)
        self.token_ids.append(token_id)
        self.logprobs.append(float(logprobs[token_id]))
        self.report(token_id)
        if broken or token_id in self.job.stop_ids or self._spelled_stop_string():
            self.ending = "stop"
        elif len(self.token_ids) >= self.job.max_tokens:
            self.ending = "length"

    def _spelled_stop_string(self) -> bool:
        ending = self._vocabulary.decode(self.token_ids[-self._stop_window :]) if self._stop_window else ""
        return any(stop in ending for stop in self.job.sampling.stop)
