"""Reads a replayed conversation against the recorded one, message by message, and undoes its repackaging on the way.

The record says where each reply begins and ends, so a harness may split, join and reorder what it likes around them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from msgspec.structs import replace

from gateway.sessions.wording import NOTHING, added_by_prefill, bare_id, leftover, same_call, text_after
from recorder.messages import Call, Message, Role

_MOST_PIECES = 32  # Into which a reply may be split, besides one for each call.


@dataclass(slots=True)
class Replay:
    """What is still unread of a conversation: the messages in `ahead`, and then those of `sent` from `index` on.

    Reading never changes one. Each method gives the replay that follows, or None if this one holds something else.
    """

    sent: tuple[Message, ...]
    index: int = 0
    ahead: tuple[Message, ...] = ()
    """Messages that have been put in order, or that are left over from one of which a part was read."""
    is_inside_reply: bool = False
    """The first message is the rest of the one that held the last reply."""

    def __iter__(self) -> Iterator[Message]:
        yield from self.ahead
        for index in range(self.index, len(self.sent)):
            yield self.sent[index]

    @property
    def count(self) -> int:
        """How many messages are unread."""
        return len(self.ahead) + len(self.sent) - self.index

    @property
    def first(self) -> Message | None:
        """The next message, if there is one."""
        if self.ahead:
            return self.ahead[0]
        return self.sent[self.index] if self.index < len(self.sent) else None

    def skip(self, count: int) -> "Replay":
        """Pass over some messages, whatever they hold."""
        return Replay(self.sent, self.index + max(0, count - len(self.ahead)), self.ahead[count:])

    def skip_to_reply(self) -> "Replay":
        """Pass over everything before the next message of the assistant's."""
        others = list(takewhile(lambda message: message.role != "assistant", self))
        return self.skip(len(others)) if others else self

    def after_context(self, recorded: Sequence[Message]) -> "Replay | None":
        """Read messages that the gateway didn't sample, which have to be equal in meaning to those `recorded`."""
        if not recorded:
            return self
        end = self.index + len(recorded)
        if not self.ahead and self.sent[self.index : end] == recorded:
            return Replay(self.sent, end)
        rest, at = self.read_context(recorded, 0, len(recorded))
        return rest if at == len(recorded) else None

    def read_context(self, recorded: Sequence[Message], start: int, end: int) -> tuple["Replay", int]:
        """Read as far as the replay agrees with `recorded[start:end]`. Gives the rest, and the index that it got to."""
        replay = self
        at = start
        while at < end:
            message = recorded[at]
            count = 1
            if message.role == "assistant":
                is_prefill = at == len(recorded) - 1 and not message.calls
                rest = replay.after_reply(message, is_sampled=False, is_start=is_prefill)
            elif replay.first and _same(message, replay.first):
                rest = replay.skip(1)
            else:
                run = run_at(recorded, at)
                rest = replay._after_run(run)
                count = len(run)
            if rest is None:
                break
            replay = rest
            at += count
        return replay, at

    def after_reply(self, recorded: Message, *, is_sampled: bool = True, is_start: bool = False) -> "Replay | None":
        """Read a reply, which may be in several messages with results between them, or only the start of one."""
        if len(recorded.calls) < 2 and self.first == recorded:
            return self.skip(1)
        pieces: list[Message] = []
        calls: list[Call] = []
        results: list[Message] = []
        for message in self:
            if message.role == "tool" and 0 < len(calls) < len(recorded.calls):
                results.append(message)
                continue
            if message.role != "assistant" or len(pieces) >= _MOST_PIECES + len(recorded.calls):
                break
            pieces.append(message)
            calls += message.calls
            more = leftover(recorded, pieces, is_start=is_start) if len(calls) >= len(recorded.calls) else None
            if more is not None and (is_sampled or all(map(same_call, recorded.calls, calls))):
                return self.skip(len(pieces) + len(results))._behind(calls[: len(recorded.calls)], more, results)
        return None

    def after_reply_in_prefill(self, recorded: Message) -> "Replay | None":
        """Read a reply out of the next message, which is a prefill."""
        more = added_by_prefill(recorded, self.first) if self.first else None
        return None if more is None else self.skip(1)._behind([], more, [])

    def next_calls(self, count: int) -> list[Call]:
        """The first `count` calls that are unread."""
        return list(islice((call for message in self for call in message.calls), count))

    def _behind(self, calls: list[Call], more: Message, results: list[Message]) -> "Replay":
        """This replay, with the results of a reply's `calls` put in order, behind what was left over from it."""
        rest = self
        if len(calls) > 1:
            later = _run_of("tool", self)
            rest = self.skip(len(later))
            rest = Replay(rest.sent, rest.index, (*_ordered(calls, results + later), *rest.ahead))
        if more is NOTHING:
            return rest
        return Replay(rest.sent, rest.index, (more, *rest.ahead), is_inside_reply=True)

    def _after_run(self, recorded: list[Message]) -> "Replay | None":
        """Read messages in a row of the user's or the system's, which have been joined or split."""
        role = recorded[0].role
        replayed = _run_of(role, self)
        if role == "tool" or not replayed or len(replayed) == len(recorded):
            return None
        whole, pieces = sorted((recorded, replayed), key=len)
        rest = text_after(_joined_text(whole), _joined_text(pieces))
        if rest is None or rest.strip() or _digests(whole) != _digests(pieces):
            return None
        return self.skip(len(replayed))


def in_call_order(conversation: Sequence[Message]) -> tuple[Message, ...]:
    """Results of parallel calls arrive as they complete, and most templates tie them to calls by order alone."""
    messages = list(conversation)
    for index, message in enumerate(messages):
        if len(message.calls) > 1:
            start = index + 1
            end = start
            while end < len(messages) and messages[end].role == "tool":
                end += 1
            messages[start:end] = _ordered(message.calls, messages[start:end])
    return tuple(messages)


def run_at(messages: Sequence[Message], start: int) -> list[Message]:
    """The message at `start`, and unless it is a reply those of its role that follow it. They are read together."""
    role = messages[start].role
    if role == "assistant":
        return [messages[start]]
    return _run_of(role, (messages[index] for index in range(start, len(messages))))


def _run_of(role: Role, messages: Iterable[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role == role, messages))


def _ordered(calls: Sequence[Call], results: list[Message]) -> list[Message]:
    places = {call.id: place for place, call in enumerate(calls)}
    if all(result.call_id in places for result in results):
        return sorted(results, key=lambda result: places[result.call_id])
    bare_places = {bare_id(call_id): place for call_id, place in places.items()}
    return sorted(results, key=lambda result: bare_places.get(bare_id(result.call_id), len(places)))


def _same(recorded: Message, replayed: Message) -> bool:
    """A result is known by its place among the others, since its call's id may have been replaced."""
    return recorded == replayed or recorded == replace(replayed, call_id=recorded.call_id)


def _joined_text(messages: list[Message]) -> str:
    return "\n".join(message.text for message in messages)


def _digests(messages: list[Message]) -> list[str]:
    return [image.digest for message in messages for image in message.images]
