"""Finds the turn that a request continues, although harnesses alter the history that they replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from gateway import limits
from gateway.errors import GatewayError, InvalidRequest
from gateway.request import Request
from recorder.messages import Message
from recorder.tree import Tree, path_messages
from recorder.turn import Turn


@dataclass(frozen=True, slots=True)
class Match:
    path: list[Turn]
    """The recorded turns that the request replays."""
    new: tuple[Message, ...]
    """The messages after them."""
    conversation: tuple[Message, ...]

    @property
    def parent(self) -> Turn | None:
        return self.path[-1] if self.path else None


def match(tree: Tree, request: Request, last: Match | None = None) -> Match:
    """The deepest turn whose history the request replays. Among equals: one that arrived, and then the latest."""
    conversation = _in_call_order(_conversation(tree, request))

    def rank(turn: Turn) -> tuple[bool, bool, int]:
        return turn.request.id == request.continues, tree.is_trained(turn), tree.number(turn)

    starts = [(root, 0) for root in tree.children(None) if root.context.tools == request.tools]
    if starts and last and last.parent and not tree.forks:  # With one stream, what matched last time still does.
        known = len(last.conversation) - len(last.new)
        if conversation[:known] == last.conversation[:known]:
            starts = [(last.parent, known - 1 - len(last.parent.context.replayed))]
    replayed = list(_replayed_turns(tree, conversation, starts))
    depth = max((depth for _, depth in replayed), default=0)
    parent = max((turn for turn, its_depth in replayed if its_depth == depth), key=rank, default=None)
    return Match(tree.path(parent), conversation[depth:], conversation)


def same_messages(recorded: Sequence[Message], replayed: Sequence[Message]) -> bool:
    """Whether messages that the gateway didn't sample are equal in meaning."""
    return recorded == replayed or (len(recorded) == len(replayed) and all(map(same_message, recorded, replayed)))


def same_message(recorded: Message, replayed: Message) -> bool:
    if recorded.role != "assistant":
        return recorded == replayed
    return _same_reply(recorded, replayed) and all(
        ours.name == theirs.name and _value(ours.arguments) == _value(theirs.arguments)
        for ours, theirs in zip(recorded.calls, replayed.calls, strict=True)
    )


def _same_reply(sampled: Message, replayed: Message) -> bool:
    """Call ids are never issued twice, so they identify a call whatever became of its name and arguments."""
    return sampled == replayed or (
        replayed.role == "assistant"
        and [call.id for call in sampled.calls] == [call.id for call in replayed.calls]
        and sampled.text.strip() == replayed.text.strip()
        and sampled.reasoning.strip().startswith(replayed.reasoning.strip())
    )


def _value(arguments: str) -> object:
    try:
        limits.check_shape(arguments.encode())
        return msgspec.json.decode(arguments)
    except (ValueError, GatewayError):
        return arguments


def _replayed_turns(
    tree: Tree, messages: tuple[Message, ...], candidates: list[tuple[Turn, int]]
) -> Iterator[tuple[Turn, int]]:
    """Each turn whose history begins `messages`, with its length. Candidates come with where their context begins."""
    while candidates:
        turn, start = candidates.pop()
        reply_at = start + len(turn.context.replayed)
        if (
            reply_at < len(messages)
            and _same_reply(turn.reply, messages[reply_at])
            and same_messages(turn.context.replayed, messages[start:reply_at])
        ):
            yield turn, reply_at + 1
            candidates += [(child, reply_at + 1) for child in tree.children(turn)]


def _conversation(tree: Tree, request: Request) -> list[Message]:
    instructions = [Message("system", request.instructions)] if request.instructions else []
    if request.continues is None:
        return [*instructions, *request.messages]
    previous = next((turn for turn in tree if turn.request.id == request.continues), None)
    if previous is None:
        raise InvalidRequest("The previous response that the request names isn't one of this session's.")
    history = path_messages(tree.path(previous))[previous.request.had_instructions :]
    return [*instructions, *history, *request.messages]


def _in_call_order(messages: list[Message]) -> tuple[Message, ...]:
    """Results of parallel calls arrive as they complete, and most templates tie them to calls by order alone."""
    for index, message in enumerate(messages):
        if len(message.calls) > 1:
            start = end = index + 1
            while end < len(messages) and messages[end].role == "tool":
                end += 1
            order = {call.id: place for place, call in enumerate(message.calls)}
            messages[start:end] = sorted(messages[start:end], key=lambda result: order.get(result.call_id, len(order)))
    return tuple(messages)
