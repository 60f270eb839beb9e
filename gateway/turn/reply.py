"""Recorded turns as the one neutral reply that every API translates."""

from collections.abc import Sequence

from gateway.request import Choice, Reply, Request
from gateway.templates.model import ChatModel
from recorder.turn import Turn


def build_reply(model: ChatModel, request: Request, turns: Sequence[Turn]) -> Reply:
    """The reply to `request`, with a choice for each of the turns that answer it."""
    choices = tuple(_choice(model, request, turn) for turn in turns)
    return Reply(turns[0].start, choices)


def _choice(model: ChatModel, request: Request, turn: Turn) -> Choice:
    token_ids = turn.token_ids.tolist()

    reasoning_tokens = 0
    if turn.reply.reasoning and model.family.reasoning:
        _, end_of_reasoning = model.family.reasoning
        reasoning_tokens = model.vocabulary.count_through(token_ids, end_of_reasoning)

    logprobs = None
    if request.logprobs:
        texts = (model.vocabulary.decode([token_id]) for token_id in token_ids)
        logprobs = list(zip(texts, turn.logprobs.tolist(), strict=True))

    return Choice(turn.reply, turn.finish_reason, turn.stop_string, len(token_ids), reasoning_tokens, logprobs)
