"""Reads a replayed conversation against the recorded one, message by message, and undoes its repackaging on the way.

The record says where each reply begins and ends, so a harness may split, join and reorder what it likes around them.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

import msgspec
from msgspec.structs import replace

from gateway import limits
from gateway.errors import GatewayError
from recorder.messages import Call, Message, Role

_LINE = re.compile(r"\S(?:.*\S)?")
_SPACE = re.compile(r"\s*")
_PUNCTUATION = re.compile(r"[\W_]")
_REASONING_TAG = re.compile(r"\s*[<\[](\w{0,16}(?:think|thought|reason|analysis)\w{0,16})[>\]]", re.IGNORECASE)
_ANY_TAG = re.compile(r"\s*+(?:<[^<>]++>(?:thought\n)?|\[[^\[\]]++\]|◁[^◁▷]++▷)")
_WORD = re.compile(r"[!-~]+|\S")  # Some scripts have no spaces.
_PLACEHOLDER = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|<[^<>]*>|[\W_]*")
_LONGEST_FILLER = 100
_WORDS_OF_FILLER = 3
_MOST_PIECES = 32  # Into which a reply may be split, besides one for each call.

NOTHING = Message("assistant")
"""What is left of a replayed message that held one reply and no more."""


def bare_id(call_id: str) -> str:
    """A call's id without its punctuation, which harnesses change to suit one vendor or another."""
    return _PUNCTUATION.sub("", call_id)


def same_id(recorded: str, replayed: str) -> bool:
    """Whether two ids name the same call."""
    return recorded == replayed or bare_id(recorded) == bare_id(replayed)


def same_call(recorded: Call, replayed: Call) -> bool:
    """Whether two calls have the same name and the same arguments, however their JSON is written."""
    if recorded.name != replayed.name:
        return False
    if recorded.arguments == replayed.arguments:
        return True
    ours = _decoded(recorded.arguments)
    theirs = _decoded(replayed.arguments)
    if recorded.form and recorded.form.kind != "function":  # An API's own item fills in defaults, and makes lists.
        return set(_values(ours)) <= set(_values(theirs))
    return ours == theirs


def _decoded(arguments: str) -> object:
    try:
        limits.check_shape(arguments.encode())
        return msgspec.json.decode(arguments or "{}")
    except (ValueError, GatewayError):
        return arguments


def _values(arguments: object) -> Iterator[str]:
    if isinstance(arguments, dict | list):
        for value in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _values(value)
    elif arguments is not None:
        yield str(arguments)


def leftover(recorded: Message, pieces: Sequence[Message], *, is_start: bool = False) -> Message | None:
    """What assistant messages in a row hold beyond the reply `recorded`, or None if they don't begin with all of it.

    A call is known by its id, which is never issued twice, or else by its name and arguments. If `recorded`
    `is_start` of a reply that went on, whatever follows it is no filler, and its reasoning may still be open.
    """
    calls = [call for piece in pieces for call in piece.calls]
    if len(calls) < len(recorded.calls):
        return None
    for ours, theirs in zip(recorded.calls, calls, strict=False):
        if not (same_id(ours.id, theirs.id) or same_call(ours, theirs)):
            return None
    later_calls = tuple(calls[len(recorded.calls) :])

    best = None
    for reasoning, text in _leftover_words(recorded, pieces, is_start):
        if not (reasoning.strip() or text.strip()):
            return Message("assistant", calls=later_calls) if later_calls else NOTHING
        if best is None or len(reasoning) + len(text) < len(best.reasoning) + len(best.text):
            best = Message("assistant", text, reasoning, later_calls)
    return best


def added_by_prefill(recorded: Message, prefill: Message) -> Message | None:
    """What a prefill adds to the reply `recorded`, or None if it doesn't begin with all of that.

    The model goes on from a prefill's last character, so nothing in one is filler, and no reasoning is cut short.
    """
    if recorded.calls:
        return None
    has_text = bool(recorded.text.strip())
    for replayed in (_untagged(prefill), prefill):
        text = text_after(recorded.text, replayed.text) if has_text else replayed.text
        is_dropped = has_text and not replayed.reasoning.strip()
        reasoning = "" if is_dropped else text_after(recorded.reasoning, replayed.reasoning)
        if text is not None and reasoning is not None:
            return Message("assistant", text, reasoning) if text or reasoning else NOTHING
    return None


def text_after(recorded: str, replayed: str) -> str | None:
    """What follows `recorded` in `replayed`, or None if `replayed` doesn't begin with it.

    Outer whitespace doesn't count. Nor does a line break in `replayed`, where it may have been split and joined again,
    unless the line's indentation has changed.
    """
    recorded = recorded.strip()
    replayed = replayed.lstrip()
    if replayed.startswith(recorded):
        return replayed[len(recorded) :]
    at = 0
    last_line_end = 0
    for line in _LINE.finditer(replayed):
        gap = _SPACE.match(recorded, at)
        assert gap
        if not _keeps_indentation(gap[0], replayed[last_line_end : line.start()]):
            return None
        words = line[0][: len(recorded) - gap.end()]
        if not recorded.startswith(words, gap.end()):
            return None
        at = gap.end() + len(words)
        last_line_end = line.end()
        if at == len(recorded):
            return replayed[line.start() + len(words) :]
    return None


def _keeps_indentation(recorded_gap: str, replayed_gap: str) -> bool:
    if "\n" not in recorded_gap or recorded_gap.replace("\n", "") == replayed_gap.replace("\n", ""):
        return True
    return recorded_gap.rpartition("\n")[2] == replayed_gap.rpartition("\n")[2]


def _leftover_words(recorded: Message, pieces: Sequence[Message], is_start: bool) -> Iterator[tuple[str, str]]:
    """The reasoning and text that are left over, under each reading of the pieces that holds the recorded words."""
    for replayed in _joinings(pieces):
        readings = [(recorded, replayed), (_untagged(recorded, may_be_open=is_start), _untagged(replayed))]
        if (answer := _after_tagged_reasoning(recorded.reasoning, replayed.text)) is not None:
            readings.append((recorded, Message("assistant", answer, replayed.reasoning)))
        for ours, theirs in readings:
            if words := _after_both(ours, theirs, is_start):
                yield words
        # Reasoning may also have moved into the text, or out of it, with nothing to mark where it ends.
        if (rest := text_after(recorded.reasoning, f"{replayed.reasoning}\n{replayed.text}")) is not None:
            text = text_after(recorded.text, rest)
            if text is not None:
                is_filler = not (is_start or recorded.text.strip()) and _is_placeholder(text)
                yield "", "" if is_filler else text


def _joinings(pieces: Sequence[Message]) -> Iterator[Message]:
    """The words of the pieces as one message, and then again without the filler that a split may have needed."""
    if len(pieces) == 1:
        yield pieces[0]
        return
    reasoning = "\n".join(dict.fromkeys(piece.reasoning for piece in pieces))
    yield Message("assistant", "\n".join(piece.text for piece in pieces), reasoning)
    texts = [piece.text for piece in pieces if not _is_placeholder(piece.text)]
    yield Message("assistant", "\n".join(texts), reasoning)
    # A piece of the reply's own text, such as a lone bracket, may look like filler too.
    texts = [piece.text for piece in pieces if not (piece.calls and _is_placeholder(piece.text))]
    yield Message("assistant", "\n".join(texts), reasoning)


def _after_tagged_reasoning(reasoning: str, text: str) -> str | None:
    """The rest of a text that begins with the whole of this reasoning, between two tags of any kind."""
    opening = _ANY_TAG.match(text) if reasoning.strip() else None
    rest = text_after(reasoning, text[opening.end() :]) if opening else None
    if rest and (closing := _ANY_TAG.match(rest)):
        return rest[closing.end() :]
    return None


def _after_both(recorded: Message, replayed: Message, is_start: bool) -> tuple[str, str] | None:
    """Reasoning may have been dropped, or cut short."""
    text = text_after(recorded.text, replayed.text) if is_start else _after_text(recorded, replayed.text)
    if text is None:
        return None
    if recorded.reasoning.strip().startswith(replayed.reasoning.strip()):
        return "", text
    reasoning = text_after(recorded.reasoning, replayed.reasoning)
    return None if reasoning is None else (reasoning, text)


def _after_text(recorded: Message, text: str) -> str | None:
    if recorded.text.strip() or not _is_filler(text, is_beside_calls=bool(recorded.calls)):
        return text_after(recorded.text, text)
    return ""


def _is_filler(text: str, is_beside_calls: bool) -> bool:
    """Some vendors refuse a message with no text. Beside calls, which leave no doubt, any few words will do."""
    if _is_placeholder(text):
        return True
    if not is_beside_calls or len(text) > _LONGEST_FILLER or _REASONING_TAG.match(text):
        return False
    return len(_WORD.findall(text)) <= _WORDS_OF_FILLER


def _is_placeholder(text: str) -> bool:
    """Whether a text has no words, or only a few in brackets, such as `(empty)`."""
    text = text.strip()
    return len(text) <= _LONGEST_FILLER and bool(_PLACEHOLDER.fullmatch(text))


def _untagged(message: Message, *, may_be_open: bool = True) -> Message:
    """The message's words, with any reasoning that leads its text between tags taken out of the text."""
    tag = _REASONING_TAG.match(message.text)
    if not tag:
        return message
    closing_tag = f"</{tag[1]}>" if tag[0].endswith(">") else f"[/{tag[1]}]"
    reasoning, is_closed, text = message.text[tag.end() :].partition(closing_tag)
    if not (is_closed or may_be_open):
        return message
    if reasoning.strip() != message.reasoning.strip():
        reasoning = f"{message.reasoning}\n{reasoning}"
    return Message("assistant", text, reasoning)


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

    def lone_message(self) -> Message | None:
        """The next message, unless it is the assistant's or the one after it has the same role."""
        roles = [message.role for message in islice(self, 2)]
        return self.first if roles and roles[0] != "assistant" and roles.count(roles[0]) == 1 else None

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
        rest = text_after("\n".join(each.text for each in whole), "\n".join(each.text for each in pieces))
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


def _digests(messages: list[Message]) -> list[str]:
    return [image.digest for message in messages for image in message.images]
