"""One job in the embedded engine: picks its next token and knows when it is done."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from gateway.backends.base import Generation, Job
from gateway.backends.embedded.logits import after_temperature, after_top_p, shape
from gateway.templates.vocabulary import Vocabulary
from recorder.turn import VersionSpan


class Sequence:
    def __init__(self, job: Job, vocabulary: Vocabulary, matcher: Any, report: Callable[[object], object]) -> None:
        """`report` is called, from the engine's thread, with each new id and then with the result or an error."""
        self.job = job
        self.report = report
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self._routes: list[torch.Tensor] = []
        self._kept: list[list[int]] = []
        self._top: list[list[tuple[int, float]]] = []
        self.ending: Literal["stop", "length", "abort"] | None = None
        self.abandoned = False
        self._vocabulary = vocabulary
        self._matcher = matcher
        # A token spells at least one byte, so a stop string lies within this many of the last tokens.
        self._stop_window = max((len(stop.encode()) + 1 for stop in job.sampling.stop), default=0)

    def sample(self, logits: torch.Tensor, routes: torch.Tensor | None, generator: torch.Generator) -> None:
        """`routes` are those of the tokens that were read to get these logits."""
        sampling, extras = self.job.sampling, self.job.extras
        logits = shape(logits, sampling, self.token_ids)
        logprobs = after_temperature(self._matcher.mask(logits) if self._matcher else logits, sampling)
        broken = bool(logprobs.isnan().any())  # The NaN is reported like any logprob, and fails this turn alone.
        if broken or not sampling.temperature:
            weights = torch.zeros_like(logprobs).index_fill(0, logprobs.argmax(), 1)
        else:
            weights = after_top_p(logprobs, sampling).exp()
        token_id = int(torch.multinomial(weights, 1, generator=generator))
        if routes is not None and extras.experts_from is not None:
            self._routes.append(routes)
        if extras.kept_tokens:
            self._kept.append(weights.nonzero()[:, 0].tolist())
        if extras.top_logprobs:
            values, ids = (part.tolist() for part in logprobs.topk(extras.top_logprobs))
            self._top.append([(each, value) for each, value in zip(ids, values, strict=True) if value > -torch.inf])
        if self._matcher:
            self._matcher.accept(token_id)
        self.token_ids.append(token_id)
        self.logprobs.append(float(logprobs[token_id]))
        self.report(token_id)
        if broken or token_id in self.job.stop_ids or self._spelled_stop_string():
            self.ending = "stop"
        elif len(self.token_ids) >= self.job.max_tokens:
            self.ending = "length"

    def generation(self, version: str) -> Generation:
        first, read = self.job.extras.experts_from or 0, len(self.job.prompt) + len(self.token_ids) - 1
        return Generation(
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            ending=self.ending or "abort",
            versions=[VersionSpan(version, 0, len(self.token_ids))],
            prompt_tokens=len(self.job.prompt),
            experts=torch.cat(self._routes)[first - read :].cpu().numpy() if self._routes else None,
            kept=self._kept,
            top=self._top,
        )

    def _spelled_stop_string(self) -> bool:
        ending = self._vocabulary.decode(self.token_ids[-self._stop_window :]) if self._stop_window else ""
        return any(stop in ending for stop in self.job.sampling.stop)
