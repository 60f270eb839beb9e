"""A stream's conversation as a template has to be given it: each reply is one message, whoever wrote its parts."""

from collections.abc import Sequence

from msgspec.structs import replace

from gateway.sessions.matching import Match
from gateway.templates.model import ChatModel
from gateway.turn.prefill import joined
from recorder.messages import Message
from recorder.terms import FinishReason
from recorder.turn import Turn


def whole_history(model: ChatModel, path: Sequence[Turn], *, as_shown: bool) -> list[Message]:
    """The messages along a path, as the model read them or else as the harness replays them.

    A reply has its prefill, the stop string that cut it, and whatever the harness added to it.
    """
    history: list[Message] = []
    was_cut = False
    for turn in path:
        context = turn.context.shown if as_shown else turn.context.replayed
        if was_cut and context and context[0].role == "assistant":
            history[-1] = joined(model, history[-1], context[0])
            context = context[1:]
        history += context
        reply = _with_stop_string(turn)
        if "prefill" in turn.provenance:
            reply = joined(model, history.pop(), reply)
        history.append(reply)
        was_cut = bool(turn.stop_string) or (turn.finish_reason is not FinishReason.STOP and not reply.calls)
    return history


def whole_conversation(model: ChatModel, match: Match, *, as_shown: bool = False) -> list[Message]:
    """The history that a request continues, and then its new messages."""
    history = whole_history(model, match.path, as_shown=as_shown)
    new = match.new
    if match.extends_reply:
        history[-1] = joined(model, history[-1], new[0])
        new = new[1:]
    is_in_pieces = len(match.conversation) > 1 and match.conversation[-2].role == "assistant"
    if match.prefill and not (new or is_in_pieces):  # Only the harness's own text says if the reasoning has ended.
        history[-1] = match.prefill
    return [*history, *new]


def _with_stop_string(turn: Turn) -> Message:
    reply = turn.reply
    if not turn.stop_string or reply.calls or (reply.reasoning and not reply.text):
        return reply
    return replace(reply, text=reply.text + turn.stop_string)
