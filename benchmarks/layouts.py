"""A training step in each layout, on a GPU: `python -m benchmarks.layouts`. The weights and the tokens are random."""

import argparse
import time
from functools import partial

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from recorder.terms import Outcome
from recorder.trajectory import build_trajectory
from recorder.tree import Tree
from tests.support.records import record, turn
from trainer_bridge import grpo_groups
from trainer_bridge.torch_batches import batches, logprobs_of

QWEN3_1_7B = Qwen3Config(
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
MAX_TOKENS = 65_536
# The prompt's tokens, the fewest and the most turns, and how many of the latest results the harness leaves whole.
WORKLOADS = {"shared": (8000, 2, 6, None), "eliding": (3000, 6, 10, 2), "long": (3000, 16, 28, None)}
ELIDED = [7] * 12


def episode(words, prompt, turns, results_kept):
    """Replies have 100 to 300 tokens, and results 300 to 1,200. Eliding a result begins a new stream."""

    def reply():
        token_ids = words(100, 300)
        return token_ids, [-12.0] * len(token_ids)  # That is about what random weights give.

    made = [turn("0", None, prompt, *reply())]
    results = []
    for number in range(1, turns):
        results.append(words(300, 1200))
        parent, context = made[-1], results[-1]
        if results_kept and len(results) > results_kept:
            shown = [ELIDED] * (len(results) - results_kept) + results[-results_kept:]
            parent, context = None, list(prompt)
            for earlier, result in zip(made, shown, strict=True):
                context += [*earlier.token_ids, *result]
        made.append(turn(str(number), parent, context, *reply()))
    return Tree(made)


def workload(name, groups=2, size=8):
    prompt_tokens, fewest, most, results_kept = WORKLOADS[name]
    chance = np.random.default_rng(0)

    def words(least, most):
        return chance.integers(10, 150_000, chance.integers(least, most + 1)).tolist()

    sessions = []
    for group in range(groups):
        prompt = words(prompt_tokens, prompt_tokens)
        for member in range(size):
            tree = episode(words, prompt, chance.integers(fewest, most + 1), results_kept)
            finished = record(f"{group}-{member}", group=str(group), reward=member % 2, outcome=Outcome.COMPLETED)
            sessions.append(build_trajectory(finished, tree))
    return grpo_groups(sessions)


def with_attention_mask(model, batch):
    """A padded batch as its own fields suggest. It too computes only the logits that it needs."""
    hidden = model.model(batch.input_ids, batch.attention_mask, use_cache=False).last_hidden_state
    logits = model.lm_head(hidden.flatten(0, 1)[batch.parents[batch.loss_mask]])
    chosen = -torch.nn.functional.cross_entropy(logits.float(), batch.targets[batch.loss_mask], reduction="none")
    return torch.zeros_like(batch.logprobs).masked_scatter(batch.loss_mask, chosen)


def step(model, optimizer, made, score):
    """Gives the seconds, with those of making the batches, and the tokens forwarded."""
    torch.cuda.synchronize()
    started, tokens = time.perf_counter(), 0
    for batch in made:
        (-batch.weights * batch.advantages * score(model, batch)).sum().backward()
        tokens += batch.input_ids.numel()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    return time.perf_counter() - started, tokens


def main(names, repeats):
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(QWEN3_1_7B, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in names:
        groups = workload(name)
        longest = max(
            len(stream.token_ids) for group in groups for each in group.members for stream in each.trajectory.streams
        )
        ways = {
            "tree": (logprobs_of, {"max_tokens": MAX_TOKENS, "layout": "tree"}),
            "packed": (logprobs_of, {"max_tokens": MAX_TOKENS, "layout": "packed"}),
            "padded, sorted": (logprobs_of, {"max_tokens": MAX_TOKENS}),
            "padded, by rows": (with_attention_mask, {"rows": MAX_TOKENS // longest}),
        }
        for way, (score, options) in ways.items():
            make = partial(batches, groups, device="cuda", **options)
            step(model, optimizer, list(make())[:2], score)  # FlexAttention is compiled for two lengths, then for any.
            seconds, tokens = zip(*(step(model, optimizer, make(), score) for _ in range(repeats)), strict=True)
            print(f"{name:8} {way:16} {tokens[0]:9,} tokens", *(f"{each:6.2f} s" for each in seconds), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=1)
    main(**vars(parser.parse_args()))
