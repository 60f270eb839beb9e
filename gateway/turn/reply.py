"""Recorded turns as the one neutral reply that every API translates."""

from collections.abc import Sequence

from gateway.request import Choice, Reply, Request
from gateway.templates.model import ChatModel
from recorder.messages import Message
from recorder.terms import FinishReason
from recorder.tree import Tree, path_ids
from recorder.turn import Turn


def build_reply(model: ChatModel, tree: Tree, request: Request, turns: Sequence[Turn]) -> Reply:
    """The reply to `request`, with a choice for each of the turns that answer it."""
    first = turns[0]
    prompt_ids = None
    if request.token_ids:
        prompt_ids = path_ids(tree.path(first))[: first.start].tolist()
    choices = tuple(_choice(model, turn, request.logprobs, request.token_ids) for turn in turns)
    return Reply(first.start, first.cached_tokens or 0, choices, prompt_ids)


def empty_reply(prompt_tokens: int) -> Reply:
    """The reply to a request that only announces its prompt."""
    return Reply(prompt_tokens, 0, (Choice(Message("assistant"), FinishReason.LENGTH, None, 0, 0, None, None),), None)


def recorded_reply(model: ChatModel, turn: Turn) -> Reply:
    """The reply that a turn gave, for a harness that asks for it again by its id."""
    return Reply(turn.start, turn.cached_tokens or 0, (_choice(model, turn),), None)


def _choice(model: ChatModel, turn: Turn, with_logprobs: bool = False, with_ids: bool = False) -> Choice:
    token_ids = turn.token_ids.tolist()

    reasoning_tokens = 0
    if turn.reply.reasoning and model.family.reasoning:
        _, end_of_reasoning = model.family.reasoning
        reasoning_tokens = model.vocabulary.count_through(token_ids, end_of_reasoning)

    logprobs = None
    if with_logprobs:
        texts = (model.vocabulary.decode([token_id]) for token_id in token_ids)
        logprobs = list(zip(texts, turn.logprobs.tolist(), strict=True))

    ids = token_ids if with_ids else None
    return Choice(turn.reply, turn.finish_reason, turn.stop_string, len(token_ids), reasoning_tokens, logprobs, ids)
