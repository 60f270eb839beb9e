"""One job in the embedded engine: picks its next token and knows when it is done."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from gateway.backends.base import Generation, Job
from gateway.backends.embedded.pixels import ModelPrompt
from gateway.backends.embedded.weights import after_penalties, after_temperature, after_top_p
from gateway.errors import EngineError
from gateway.templates.vocabulary import Vocabulary
from recorder.turn import VersionSpan

Report = int | Generation | EngineError
"""What the engine's thread tells a job's caller: each new id, and at last the result or an error."""


class RunningJob:
    """A job, and what has been sampled for it so far.

    Args:
        job: What to sample.
        prompt: The job's prompt, as the model reads it.
        vocabulary: Decodes the latest tokens, to look for stop strings.
        matcher: The `Matcher` of the job's grammar, or None if it has no grammar.
        report: Is called from the engine's thread with each `Report`.
    """

    def __init__(
        self, job: Job, prompt: ModelPrompt, vocabulary: Vocabulary, matcher: Any, report: Callable[[Report], object]
    ) -> None:
        self.job = job
        self.prompt = prompt
        self.report = report
        self.cached_tokens = 0
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self._routes: list[torch.Tensor] = []
        self._kept: list[list[int]] = []
        self._top: list[list[tuple[int, float]]] = []
        self.ending: Literal["stop", "length", "abort"] | None = None
        self.abandoned = False
        """Set by the caller once it no longer waits for the result."""
        self._vocabulary = vocabulary
        self._matcher = matcher
        # A token holds at least one byte, so a stop string lies within this many of the last tokens.
        self._stop_window = max((len(stop.encode()) + 1 for stop in job.sampling.stop), default=0)

    def sample(self, logits: torch.Tensor, routes: torch.Tensor | None, generator: torch.Generator) -> None:
        """Sample the next token from `logits`, report it, and set `ending` if it is the last.

        `routes` are the experts of the tokens that were read to get these logits.
        """
        sampling = self.job.sampling
        logits = after_penalties(logits, sampling, self.token_ids)
        if self._matcher:
            logits = self._matcher.mask(logits)
        logprobs = after_temperature(logits, sampling)
        broken = bool(logprobs.isnan().any())  # The NaN is reported like any logprob, and fails this turn alone.
        allowed = self._without_banned(logprobs)
        if broken or not sampling.temperature:
            weights = torch.zeros_like(logprobs).index_fill(0, allowed.argmax(), 1)
        else:
            weights = after_top_p(allowed, sampling).exp()
        token_id = int(torch.multinomial(weights, 1, generator=generator))
        self._record_extras(logprobs, weights, routes)
        if self._matcher:
            self._matcher.accept(token_id)
        self.token_ids.append(token_id)
        self.logprobs.append(float(logprobs[token_id]))
        self.report(token_id)
        if broken or token_id in self.job.stop_ids or self._reached_stop_string():
            self.ending = "stop"
        elif len(self.token_ids) >= self.job.max_tokens:
            self.ending = "length"

    def generation(self, version: str) -> Generation:
        """Return what has been sampled so far, all of it by the weights `version`. An unfinished job is aborted."""
        experts = None
        if self._routes:
            read = len(self.job.prompt) + len(self.token_ids) - 1
            wanted = read - (self.job.extras.experts_from or 0)
            experts = torch.cat(self._routes)[-wanted:].cpu().numpy()
        return Generation(
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            ending=self.ending or "abort",
            versions=[VersionSpan(version, 0, len(self.token_ids))],
            prompt_tokens=len(self.job.prompt),
            cached_tokens=self.cached_tokens,
            experts=experts,
            kept=self._kept,
            top=self._top,
            prompt_ids=self.prompt.token_ids.tolist() if self.job.images else None,
        )

    def _without_banned(self, logprobs: torch.Tensor) -> torch.Tensor:
        """The ban only narrows the choice. The logprobs that are reported stay those that a trainer computes."""
        if not self.job.images:
            return logprobs
        banned = torch.tensor(sorted(self.job.images.banned_ids), device=logprobs.device)
        return logprobs.index_fill(0, banned, -torch.inf)

    def _record_extras(self, logprobs: torch.Tensor, weights: torch.Tensor, routes: torch.Tensor | None) -> None:
        extras = self.job.extras
        if routes is not None and extras.experts_from is not None:
            self._routes.append(routes)
        if extras.kept_tokens:
            self._kept.append(weights.nonzero()[:, 0].tolist())
        if extras.top_logprobs:
            top = logprobs.topk(extras.top_logprobs)
            pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
            self._top.append([(token_id, logprob) for token_id, logprob in pairs if logprob > -torch.inf])

    def _reached_stop_string(self) -> bool:
        if not self._stop_window:
            return False
        latest = self._vocabulary.decode(self.token_ids[-self._stop_window :])
        return any(stop in latest for stop in self.job.sampling.stop)
