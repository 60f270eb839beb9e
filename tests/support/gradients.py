"""Holds each layout's gradient against that of separate rows, which are run without `batches` or its helper."""

import math

import torch

from tests.support.agents import ask
from trainer_bridge import grpo_groups
from trainer_bridge.adapters.rows import decoded
from trainer_bridge.torch_batches import batches, logprobs_of

BE_BRIEF = {"role": "user", "content": "Be brief."}
DRIFT = 0.3
"""Times a wave, it is added to the recorded logprobs, so that some ratios are clipped on each side and some aren't."""


async def branching_groups(recorder, showing):
    """Two groups, with siblings, a fork, turn rewards, an untrained turn and branches. `showing(n)` is a message."""
    sessions = []
    sampling = {"max_tokens": 3}
    for member in range(2):
        async with recorder.session(group="tasks", sampling=sampling) as session:
            await ask(session, showing(0), n=2)
            reply = await ask(session, showing(0), BE_BRIEF)
            await ask(session, showing(0), BE_BRIEF, reply, showing(1 + member))
            await ask(session, showing(0), BE_BRIEF, reply, {"role": "user", "content": "Elided."})
            turns = (await recorder.trajectory(session.id)).turns
            session.reward, session.turn_rewards, session.untrained = (
                member,
                {turns[2].id: 3 - 3 * member},
                [turns[0].id],
            )
        sessions.append(session.trajectory)
    for member in range(2):
        start = {"session": session.id, "turn": turns[2].id}
        async with recorder.session(group="branches", sampling=sampling, start_from=start) as branch:
            await ask(branch, showing(0), BE_BRIEF, reply, showing(2))
            branch.reward = member
        sessions.append(branch.trajectory)
    return grpo_groups(sessions, estimator="reward_to_go")


def clipped(logprobs, recorded, targets, advantages):
    ratio = (logprobs - recorded - DRIFT * targets.sin()).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def gradient(model):
    """That of each parameter. To join them would copy the whole model."""
    parts = [each.grad for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    return parts


def norm(parts):
    """Over a long run of float32, a sum of squares loses digits, so it is taken along the last axis first."""
    return math.hypot(*(float(part.norm(dim=-1).double().norm()) for part in parts))


def of_separate_rows(model, groups, image_processor=None):
    rows = [(stream, each) for group in groups for each in group.members for stream in each.trajectory.streams]
    tokens = sum(int(stream.loss_mask.sum()) for stream, _ in rows)
    for stream, member in rows:
        ids = torch.tensor(stream.token_ids, dtype=torch.long, device=model.device)
        inputs = {}
        if files := [member.trajectory.image_bytes[image.digest] for image in stream.images]:
            inputs = dict(image_processor(images=[decoded(files)], return_tensors="pt"))
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).long()[None]
        at = torch.tensor(stream.loss_mask.nonzero()[0], device=model.device)
        logits = model(input_ids=ids[None], **inputs).logits[0, at - 1]
        logprobs = logits.double().log_softmax(-1).gather(-1, ids[at, None])[:, 0]
        recorded, advantages = (logits.new_tensor(each)[at] for each in (stream.logprobs, member.advantages(stream)))
        (clipped(logprobs, recorded, ids[at], advantages).sum() / tokens).backward()
    return gradient(model)


def differences(model, groups, image_processor=None, **options):
    """For each layout, the norm of its gradient's difference from that of separate rows, relative to the latter's."""
    expected = of_separate_rows(model, groups, image_processor)
    size, found = norm(expected), {}
    for layout in ("padded", "packed", "tree"):
        for batch in batches(groups, layout=layout, image_processor=image_processor, device=model.device, **options):
            loss = clipped(logprobs_of(model, batch), batch.logprobs, batch.targets, batch.advantages)
            (batch.weights * loss).sum().backward()
        found[layout] = norm(own.sub_(part) for own, part in zip(gradient(model), expected, strict=True)) / size
    return found
