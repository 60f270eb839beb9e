"""Compares the words of a reply with those that a harness replays, however it has packaged them."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from gateway import limits
from gateway.errors import GatewayError
from recorder.messages import Call, Message

_LINE = re.compile(r"\S(?:.*\S)?")
_SPACE = re.compile(r"\s*")
_PUNCTUATION = re.compile(r"[\W_]")
_REASONING_TAG = re.compile(r"\s*[<\[](\w{0,16}(?:think|thought|reason|analysis)\w{0,16})[>\]]", re.IGNORECASE)
_ANY_TAG = re.compile(r"\s*+(?:<[^<>]++>(?:thought\n)?|\[[^\[\]]++\]|◁[^◁▷]++▷)")
_WORD = re.compile(r"[!-~]+|\S")  # Some scripts have no spaces.
_PLACEHOLDER = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|<[^<>]*>|[\W_]*")
_LONGEST_FILLER = 100
_WORDS_OF_FILLER = 3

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
