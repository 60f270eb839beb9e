"""Turns logits into the distribution that is sampled. The audit scores tokens with the same steps."""

from collections.abc import Sequence

import torch

from gateway.options import Sampling


def after_penalties(logits: torch.Tensor, sampling: Sampling, sampled: Sequence[int]) -> torch.Tensor:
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
    """Turn logits into logprobs at the sampling's temperature. At 0 they stay unscaled, as in other engines."""
    return (logits.float() / (sampling.temperature or 1.0)).log_softmax(-1)


def after_top_p(logprobs: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Drop the tokens that min-p, top-k and top-p exclude, in that order, and normalise the logprobs of the rest."""
    if not sampling.temperature:
        return logprobs
    if sampling.min_p:
        unlikely = logprobs.exp() < sampling.min_p * logprobs.amax(-1, keepdim=True).exp()
        logprobs = logprobs.masked_fill(unlikely, -torch.inf)
    if 0 < sampling.top_k < logprobs.shape[-1]:
        lowest_kept = logprobs.topk(sampling.top_k).values[..., -1:]
        logprobs = logprobs.masked_fill(logprobs < lowest_kept, -torch.inf)
    if sampling.top_p < 1:
        probabilities, order = logprobs.softmax(-1).sort(-1, descending=True)
        mass_before = probabilities.cumsum(-1) - probabilities
        beyond = mass_before >= sampling.top_p
        beyond_by_id = beyond.scatter(-1, order, beyond)
        logprobs = logprobs.masked_fill(beyond_by_id, -torch.inf)
    return logprobs.log_softmax(-1)
