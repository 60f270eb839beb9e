"""Sampled text to the message that is recorded, and recorded turns to the reply that is sent."""

import secrets
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gateway.request import Choice, Reply, Request
from gateway.templates.families import FAMILIES
from gateway.templates.model import ChatModel
from recorder.messages import Message, Schemas
from recorder.terms import Event
from recorder.turn import TokenIds, Turn


def parse(model: ChatModel, context: TokenIds, words: str, schemas: Schemas, events: Counter[str]) -> Message:
    parser = model.parser(context, schemas)
    parser.feed(words)
    parsed = parser.finish()
    events[Event.MALFORMED_CALL] += parsed.malformed_calls
    events[Event.UNKNOWN_TOOL] += sum(call.name not in schemas for call in parsed.calls)
    events[Event.FOREIGN_CALL] += bool(schemas and parsed.text) and _has_foreign_call(model, parsed.text, schemas)
    calls = tuple(replace(call, id=f"call_{secrets.token_hex(12)}") for call in parsed.calls)
    return Message("assistant", parsed.text, parsed.reasoning, calls)


def _has_foreign_call(model: ChatModel, text: str, schemas: Schemas) -> bool:
    others = {family.calls for family in FAMILIES} - {model.family.calls}
    return any(syntax and syntax.find(text, schemas)[0] for syntax in others)


def reply_from(turns: Sequence[Turn], request: Request, model: ChatModel) -> Reply:
    return Reply(turns[0].start, tuple(_choice(turn, request, model) for turn in turns))


def _choice(turn: Turn, request: Request, model: ChatModel) -> Choice:
    token_ids = turn.token_ids.tolist()
    reasoning_tokens = 0
    if turn.reply.reasoning and model.family.reasoning:
        reasoning_tokens = model.vocabulary.count_through(token_ids, model.family.reasoning[1])
    logprobs = None
    if request.logprobs:
        texts = (model.vocabulary.decode([token_id]) for token_id in token_ids)
        logprobs = list(zip(texts, turn.logprobs.tolist(), strict=True))
    return Choice(turn.reply, turn.finish_reason, turn.stop_string, len(token_ids), reasoning_tokens, logprobs)
