"""Finds the turn that a request continues, although harnesses alter the history that they replay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from gateway import limits
from gateway.errors import GatewayError, InvalidRequest
from gateway.request import Request
from recorder.messages import Call, Message
from recorder.terms import Purpose
from recorder.tree import Tree, path_messages
from recorder.turn import Turn

_Candidate = tuple[Turn, int]
"""A turn, and the index in the conversation at which its context would begin."""


@dataclass(frozen=True, slots=True)
class Match:
    """A request's conversation, split into what is recorded and what is new."""

    path: list[Turn]
    """The recorded turns that the request replays."""
    new: tuple[Message, ...]
    """The messages after them."""
    conversation: tuple[Message, ...]

    @property
    def parent(self) -> Turn | None:
        """The turn that the request continues, if any."""
        return self.path[-1] if self.path else None


def find_match(tree: Tree, request: Request, last: Match | None = None) -> Match:
    """Find the deepest turn whose history the request replays.

    Among equals, one that reached the harness wins, and then the latest. `last` is an earlier match in the same tree,
    which spares comparing the turns that it covers.
    """
    conversation = _in_call_order(_conversation(tree, request))
    replayed = list(_replayed_turns(tree, conversation, _starts(tree, request, conversation, last)))
    depth = max((depth for _, depth in replayed), default=0)
    deepest = [turn for turn, its_depth in replayed if its_depth == depth]

    def rank(turn: Turn) -> tuple[bool, bool, int]:
        return turn.request.id == request.continues, tree.is_trained(turn), tree.number(turn)

    parent = max(deepest, key=rank, default=None)
    return Match(tree.path(parent), conversation[depth:], conversation)


def replays_a_reply(tree: Tree, match: Match) -> bool:
    """Whether a request holds one of the session's replies. It may, and match no turn, if its history was changed."""
    if match.path or _quotes_a_summary(tree, match):
        return True
    replayed = {_identity(message) for message in match.new if message.role == "assistant"}
    return bool(replayed) and any(_identity(turn.reply) in replayed for turn in tree)


def _quotes_a_summary(tree: Tree, match: Match) -> bool:
    """After a compaction, a harness starts afresh with the last side call's reply inside a message of its own."""
    side_calls = [turn for turn in tree if turn.request.purpose is Purpose.SIDE_CALL]
    summary = side_calls[-1].reply.text.strip() if side_calls else ""
    return bool(summary) and any(summary in message.text for message in match.new)


def _identity(reply: Message) -> str:
    """What a reply is known by, wherever it stands."""
    return reply.calls[0].id if reply.calls else reply.text.strip()


def same_messages(recorded: Sequence[Message], replayed: Sequence[Message]) -> bool:
    """Whether two runs of messages that the gateway didn't sample are equal in meaning."""
    if recorded == replayed:
        return True
    return len(recorded) == len(replayed) and all(map(same_message, recorded, replayed))


def same_message(recorded: Message, replayed: Message) -> bool:
    """Whether two messages that the gateway didn't sample are equal in meaning."""
    if recorded.role != "assistant":
        return recorded == replayed
    return _same_reply(recorded, replayed) and all(map(_same_call, recorded.calls, replayed.calls))


def _same_reply(sampled: Message, replayed: Message) -> bool:
    """Call ids are never issued twice, so they identify a call whatever became of its name and arguments."""
    if sampled == replayed:
        return True
    return (
        replayed.role == "assistant"
        and [call.id for call in sampled.calls] == [call.id for call in replayed.calls]
        and sampled.text.strip() == replayed.text.strip()
        and sampled.reasoning.strip().startswith(replayed.reasoning.strip())
    )


def _same_call(recorded: Call, replayed: Call) -> bool:
    return recorded.name == replayed.name and _decoded(recorded.arguments) == _decoded(replayed.arguments)


def _decoded(arguments: str) -> object:
    try:
        limits.check_shape(arguments.encode())
        return msgspec.json.decode(arguments)
    except (ValueError, GatewayError):
        return arguments


def _starts(tree: Tree, request: Request, conversation: tuple[Message, ...], last: Match | None) -> list[_Candidate]:
    """Where the search begins: at the roots, or in a session of one stream at the turn that matched last time."""
    roots = [(root, 0) for root in tree.children(None) if root.context.tools == request.tools]
    if not (roots and last and last.parent) or tree.forks:
        return roots
    known = len(last.conversation) - len(last.new)
    if conversation[:known] != last.conversation[:known]:
        return roots
    reply_at = known - 1
    return [(last.parent, reply_at - len(last.parent.context.replayed))]


def _replayed_turns(
    tree: Tree, messages: tuple[Message, ...], candidates: list[_Candidate]
) -> Iterator[tuple[Turn, int]]:
    """Each turn whose history is the beginning of `messages`, with the length of that history."""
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
    """The request's messages, behind its instructions and the history of the reply that it names."""
    instructions = [Message("system", request.instructions)] if request.instructions else []
    if request.continues is None:
        return [*instructions, *request.messages]
    previous = next((turn for turn in tree if turn.request.id == request.continues), None)
    if previous is None:
        raise InvalidRequest("The previous response that the request names isn't one of this session's.")
    history = path_messages(tree.path(previous))
    if previous.request.had_instructions:
        del history[0]
    return [*instructions, *history, *request.messages]


def _in_call_order(messages: list[Message]) -> tuple[Message, ...]:
    """Results of parallel calls arrive as they complete, and most templates tie them to calls by order alone."""
    for index, message in enumerate(messages):
        if len(message.calls) > 1:
            start = index + 1
            end = start
            while end < len(messages) and messages[end].role == "tool":
                end += 1
            order = {call.id: place for place, call in enumerate(message.calls)}
            messages[start:end] = sorted(messages[start:end], key=lambda result: order.get(result.call_id, len(order)))
    return tuple(messages)
