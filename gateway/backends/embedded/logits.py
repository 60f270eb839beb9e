"""From logits to the distribution that is sampled. The audit scores tokens with the same steps."""

from collections.abc import Sequence

import torch

from gateway.options import Sampling


def shape(logits: torch.Tensor, sampling: Sampling, sampled: Sequence[int]) -> torch.Tensor:
    """Apply logit bias and penalties to one position's logits. As in SGLang, penalties count sampled ids only."""
    if not sampling.shapings():
        return logits
    logits = logits.clone()
    for token_id, bias in sampling.logit_bias.items():
        logits[token_id] += bias
    ids, counts = torch.tensor(sampled, dtype=torch.long, device=logits.device).unique(return_counts=True)
    seen = logits[ids]
    seen = torch.where(seen > 0, seen / sampling.repetition_penalty, seen * sampling.repetition_penalty)
    logits[ids] = seen - sampling.frequency_penalty * counts - sampling.presence_penalty
    return logits


def after_temperature(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Logprobs. Engines leave those of greedy sampling unscaled."""
    return (logits.float() / (sampling.temperature or 1.0)).log_softmax(-1)


def after_top_p(logprobs: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Logprobs over what is left by min-p, top-k and top-p, in that order."""
    if not sampling.temperature:
        return logprobs
    if sampling.min_p:
        unlikely = logprobs.exp() < sampling.min_p * logprobs.amax(-1, keepdim=True).exp()
        logprobs = logprobs.masked_fill(unlikely, -torch.inf)
    if 0 < sampling.top_k < logprobs.shape[-1]:
        logprobs = logprobs.masked_fill(logprobs < logprobs.topk(sampling.top_k).values[..., -1:], -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logprobs.softmax(-1).sort(-1, descending=True)
        beyond = probabilities.cumsum(-1) - probabilities >= sampling.top_p
        logprobs = logprobs.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logprobs.log_softmax(-1)
