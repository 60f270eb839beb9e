"""The ids that a request adds to its stream. Only new messages are rendered and encoded."""

import asyncio
import secrets
from collections import Counter

from gateway.errors import InvalidRequest
from gateway.matching import Match
from gateway.templates.model import ChatModel
from gateway.templates.renderer import Setting
from recorder.terms import Event
from recorder.tree import Tree, path_messages
from recorder.turn import Context, TokenIds, Turn

_CHARACTERS_WORTH_A_THREAD = 20_000


async def context_for(model: ChatModel, tree: Tree, match: Match, setting: Setting, events: Counter[str]) -> Context:
    tools = () if match.parent else tuple(setting.tools)
    for sibling in tree.children(match.parent):
        if (sibling.context.messages, sibling.context.tools) == (match.new, tools):
            return sibling.context
    found: Counter[str] = Counter()  # The session's own counter belongs to the event loop.
    if sum(len(message.text) for message in match.new) < _CHARACTERS_WORTH_A_THREAD:
        token_ids = _encode(model, match, setting, found)
    else:
        token_ids = await asyncio.to_thread(_encode, model, match, setting, found)
    events.update(found)
    if token_ids.max(initial=0) >= model.vocabulary.size:  # Such an id would take an SGLang server down.
        raise InvalidRequest(f"The messages spell token {token_ids.max()}, which the model has no embedding for.")
    return Context(secrets.token_hex(6), token_ids, match.new, tools)


def _encode(model: ChatModel, match: Match, setting: Setting, events: Counter[str]) -> TokenIds:
    parent = match.parent
    if parent is None:
        return model.vocabulary.encode(model.renderer.opening(match.new, setting, events))
    seam = model.renderer.seam(path_messages(match.path), match.new, setting, events)
    last_sampled = int(parent.token_ids[-1])
    if last_sampled not in model.stop_ids:
        return model.vocabulary.encode(_missing_reasoning_end(model, parent) + seam)
    # The closer is encoded even when it is dropped, or some vocabularies would start what follows with a space.
    token_ids = model.vocabulary.encode(seam)
    if token_ids[0] == last_sampled:
        return token_ids[1:]
    events[Event.UNEXPECTED_STOP_TOKEN] += 1
    return token_ids


def _missing_reasoning_end(model: ChatModel, cut: Turn) -> str:
    if not model.family.reasoning:
        return ""
    begin, end = model.family.reasoning
    words = model.vocabulary.decode(cut.token_ids.tolist())
    began = model.opens_reasoning(cut.context.token_ids) or words.lstrip("\n").startswith(begin)
    return end if began and end not in words else ""
