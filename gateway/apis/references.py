"""Finds the parts of a session's replies by the ids that their items had in the Responses API."""

from gateway.apis.responses_calls import call_id_of
from gateway.errors import InvalidRequest
from recorder.messages import Call, Message
from recorder.tree import Tree


class ItemIndex:
    """Resolves one request's `item_reference`s. It reads turns from the newest, and only as far back as it must."""

    def __init__(self, tree: Tree) -> None:
        self._unread = reversed(tree)
        self._replies: dict[str, Message] = {}
        self._calls: dict[str, Call] = {}

    def part(self, item_id: str) -> Message:
        """Get the reasoning, the text or the call that an item held, as a message of its own."""
        part = self._known_part(item_id)
        while part is None:
            turn = next(self._unread, None)
            if turn is None:
                raise InvalidRequest(f"The item {item_id[:100]!r} isn't one of this session's. Send it whole.")
            self._replies[turn.request.id] = turn.reply
            self._calls |= {call.id: call for call in turn.reply.calls}
            part = self._known_part(item_id)
        return part

    def _known_part(self, item_id: str) -> Message | None:
        if call := self._calls.get(call_id_of(item_id)):
            return Message("assistant", calls=(call,))
        prefix, _, reply_id = item_id.partition("_")
        reply = self._replies.get(reply_id)
        if reply and prefix == "rs":
            return Message("assistant", reasoning=reply.reasoning)
        if reply and prefix == "msg":
            return Message("assistant", reply.text)
        return None
