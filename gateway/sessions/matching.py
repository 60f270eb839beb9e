"""Finds the turn that a request continues, although harnesses alter the history that they replay.

A request continues the deepest turn whose history it replays. The model goes on seeing the ids that it sampled, and
whatever only repackages the same words is forgiven:

- Call ids that are changed, and a call that is rewritten under its id.
- Reasoning that is dropped, cut short or moved into the text, or out of it.
- Messages that are split or joined, outer whitespace, cache markers, and filler where a reply had no text.
- Another order of the tools, or of the results of parallel calls, which are put in the order of the calls.
- Text added to a reply that a stop string cut. It becomes context.

Of equal replies, one that is replayed with its call ids and word for word wins, and then the latest. Any other change
is an edit, and forks at the last turn that still matches.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec import structs

from gateway.errors import InvalidRequest
from gateway.request import Request
from gateway.sessions.replay import Replay, bare_id, in_call_order, run_at, same_id
from recorder.messages import Call, Message, Tool
from recorder.terms import FinishReason, Purpose
from recorder.tree import Tree, path_messages
from recorder.turn import Turn

_ReadContexts = Callable[[Tree, Sequence[Turn], Replay], Iterable[tuple[Turn, Replay]]]
"""Reads what comes before the replies of one parent's children. Gives those that agree, each with the rest."""


class Agreement(NamedTuple):
    """How far a replay agrees with the contexts of some siblings."""

    turns: Sequence[Turn]
    """Oldest first."""
    equal_messages: int
    rest: Replay
    """The replay, from the first message that differs."""

    @property
    def is_whole(self) -> bool:
        """Whether the replay has all of their contexts."""
        return self.equal_messages == len(self.turns[0].context.replayed)


@dataclass(slots=True)
class _Node:
    """Siblings whose contexts have the same first `depth` messages. They are sorted further only once it is needed."""

    depth: int = 0
    turns: list[Turn] = field(default_factory=list)
    sorted_turns: int = 0
    ending_here: list[Turn] = field(default_factory=list)
    by_next_step: "dict[Hashable, _Node]" = field(default_factory=dict)

    def sort(self) -> None:
        for turn in self.turns[self.sorted_turns :]:
            messages = turn.context.replayed
            if self.depth == len(messages):
                self.ending_here.append(turn)
                continue
            step = run_at(messages, self.depth)
            end = self.depth + len(step)
            key = (end == len(messages), *map(_without_ids, step))
            if key not in self.by_next_step:
                self.by_next_step[key] = _Node(end)
            self.by_next_step[key].turns.append(turn)
        self.sorted_turns = len(self.turns)


class Index:
    """What is kept of a tree so that matching a request costs no more than reading it. Get it from `index_of`.

    A harness that edits its history each turn gives one parent a child for each turn, and their contexts begin alike.
    Comparing a request with each in turn would be quadratic. So they are kept as a prefix tree, and what they share is
    read once.
    """

    def __init__(self) -> None:
        self.call_ids: set[str] = set()
        """The bare id of each call that was sampled."""
        self.known_turns = 0
        self._children: dict[str | None, _Node] = {}

    def read(self, siblings: Sequence[Turn], replay: Replay) -> Iterator[Agreement]:
        """Compare a replay with the contexts of all the children of one parent. Each is in one of the agreements."""
        root = self._children.setdefault(siblings[0].parent, _Node())
        root.turns += siblings[len(root.turns) :]
        waiting = [(root, replay)]
        while waiting:
            node, replay = waiting.pop()
            if len(node.turns) == 1:
                recorded = node.turns[0].context.replayed
                rest, at = replay.read_context(recorded, node.depth, len(recorded))
                yield Agreement(node.turns, at, rest)
                continue
            node.sort()
            if node.ending_here:
                yield Agreement(node.ending_here, node.depth, replay)
            lone = replay.lone_message()
            for child in node.by_next_step.values():
                recorded = child.turns[0].context.replayed
                if lone and child.depth == node.depth + 1 and recorded[node.depth].text != lone.text:
                    rest, at = replay, node.depth  # Neither can have been split or joined, so they differ.
                else:
                    rest, at = replay.read_context(recorded, node.depth, child.depth)
                if at == child.depth:
                    waiting.append((child, rest))
                else:
                    yield Agreement(child.turns, at, rest)


_INDEXES: WeakKeyDictionary[Tree, Index] = WeakKeyDictionary()


def index_of(tree: Tree) -> Index:
    """The tree's index, which lasts as long as the tree does."""
    if tree not in _INDEXES:
        _INDEXES[tree] = Index()
    index = _INDEXES[tree]
    for turn in islice(reversed(tree), len(tree) - index.known_turns):
        index.call_ids.update(bare_id(call.id) for call in turn.reply.calls)
    index.known_turns = len(tree)
    return index


def _without_ids(message: Message) -> Hashable:
    """All that reading a context depends on. Some harnesses give their calls new ids in each request."""
    calls = tuple((call.name, call.arguments) for call in message.calls)
    return message.role, message.text, message.reasoning, message.images, calls


@dataclass(frozen=True, slots=True)
class Match:
    """A request's conversation, split into what is recorded and what is new."""

    path: list[Turn]
    """The recorded turns that the request replays."""
    new: tuple[Message, ...]
    """The messages after them."""
    conversation: tuple[Message, ...]
    """All of the messages, as they were sent."""
    is_prefilled: bool = False
    """The conversation ends inside the reply that is to be sampled."""
    extends_reply: bool = False
    """The first new message is text that the harness added to the last reply, which had been cut."""
    is_helpers: bool = False
    """The request is a helper's, and so can continue none of the policy's streams."""
    fork: "Match | None" = None
    """If this match ignores an edit: the one that doesn't."""
    before_parent: Replay | None = None
    """Where the parent's context begins. The next request's search starts there, if it is the same so far."""
    replayed_calls: Sequence[tuple[Call, Call]] = ()
    """Each sampled call that the search compared, with the call that the harness replayed for it."""

    @property
    def prefill(self) -> Message | None:
        """The start of the reply that is to be sampled, as the harness wrote it, if it did."""
        return self.conversation[-1] if self.is_prefilled else None

    @property
    def parent(self) -> Turn | None:
        """The turn that the request continues, if any."""
        return self.path[-1] if self.path else None


@dataclass(slots=True)
class _Found:
    """A turn whose history the conversation begins with."""

    turn: Turn
    before: Replay
    after: Replay
    call_pairs: list[tuple[Call, Call]]
    """Each of its reply's calls, with the one that is replayed for it."""
    previous: "_Found | None"
    """Its parent, unless the search began below that."""

    @property
    def has_its_ids(self) -> bool:
        """Whether its calls are replayed under their ids, or under pieces of them."""
        return all(bare_id(theirs.id) in bare_id(ours.id) for ours, theirs in self.call_pairs)

    @property
    def is_verbatim(self) -> bool:
        """Whether its reply's text is replayed word for word."""
        read = self.before.sent[self.before.index : self.after.index]
        return self.turn.reply.text.strip() in [each.text.strip() for each in read if each.role == "assistant"]


def find_match(tree: Tree, request: Request, last: Match | None = None, *, ignores_edits: bool = False) -> Match:
    """Find the deepest turn whose history the request replays.

    Args:
        tree: The session's turns.
        request: The request.
        last: An earlier match in the same tree, which spares comparing the turns that it covers.
        ignores_edits: Whether to continue a stream whose replies are all replayed, whatever else has changed.
    """
    conversation = _conversation(tree, request)

    def from_roots(read: _ReadContexts) -> Iterator[_Found]:
        replay = Replay(conversation)
        roots = [each for each in read(tree, tree.children(None), replay) if _may_begin(request, each[0])]
        return _search(tree, request, roots, replay, read)

    found = None
    if last and last.parent and (before := _resumed(last, conversation)):
        if _may_begin(request, last.path[0]):
            start = _after_contexts(tree, [last.parent], before)
            found = _best(tree, request, _search(tree, request, start, before, _after_contexts))
        if found and tree.forks and not _cannot_be_bettered(tree, request, found):
            found = None
    found = found or _best(tree, request, from_roots(_after_contexts))
    match = _as_match(tree, request, conversation, found)
    if not (ignores_edits and any(message.role == "assistant" for message in match.new)):
        return match

    replayed = from_roots(_after_replies_in_contexts)
    kept = _best(tree, request, [each for each in replayed if _ends_its_stream(tree, request, each)])
    if kept is None or kept.after.count >= len(match.new):
        return match
    return replace(_as_match(tree, request, conversation, kept), fork=match, before_parent=None)


def marks_of(reply: Message) -> list[str]:
    """What a reply is known by, wherever it stands. Any one of them is enough."""
    if not reply.calls:
        return [reply.text.strip()]
    call = reply.calls[0]
    return [bare_id(call.id), call.name + "".join(call.arguments.split())]


def same_message(recorded: Message, replayed: Message) -> bool:
    """Whether two messages that the gateway didn't sample are equal in meaning."""
    return _is_all_of((recorded,), Replay((replayed,)))


def same_tools(recorded: Sequence[Tool], offered: Sequence[Tool]) -> bool:
    """Whether two requests offer the same tools, in whatever order."""
    return recorded == offered or {tool.name: tool for tool in recorded} == {tool.name: tool for tool in offered}


def _may_begin(request: Request, root: Turn) -> bool:
    """Whether a request may continue a root's streams: it has to come from the same side, and offer the same tools."""
    is_same_side = (root.is_helpers, root.helper) == (request.is_helpers, request.helper)
    return is_same_side and same_tools(root.context.tools, request.tools)


def _conversation(tree: Tree, request: Request) -> tuple[Message, ...]:
    """The request's messages, behind its instructions and the history of the reply that it names."""
    instructions = (Message("system", request.instructions),) if request.instructions else ()
    if request.continues is None:
        return instructions + request.messages
    previous = next((turn for turn in reversed(tree) if turn.request.id == request.continues), None)
    if previous is None:
        raise InvalidRequest("The previous response that the request names isn't one of this session's.")
    history = path_messages(tree.path(previous))
    if previous.request.had_instructions:
        del history[0]
    return (*instructions, *history, *request.messages)


def _cannot_be_bettered(tree: Tree, request: Request, found: _Found) -> bool:
    """Whether the other streams needn't be searched, since none can go deeper, or win a tie in `_best`."""
    turn = found.turn
    if any(message.role == "assistant" for message in found.after):
        return False
    if not (tree.is_trained(turn) and request.continues in (None, turn.request.id)):
        return False
    if turn.reply.calls:  # No other reply has their ids.
        return all(same_id(ours.id, theirs.id) for ours, theirs in found.call_pairs)
    newer = takewhile(lambda other: other.id != turn.id, reversed(tree))
    return found.is_verbatim and all(marks_of(other.reply) != marks_of(turn.reply) for other in newer)


def _resumed(last: Match, conversation: tuple[Message, ...]) -> Replay | None:
    """The place in `conversation` of the turn that matched last time, if nothing before that place has changed."""
    before = last.before_parent
    if before is None:
        return None
    known = before.index + 1  # Reading a run of messages looks at the one after it.
    if conversation[:known] != last.conversation[:known]:
        return None
    return Replay(conversation, before.index, before.ahead, before.is_inside_reply)


def _search(
    tree: Tree, request: Request, starts: Iterable[tuple[Turn, Replay]], replay: Replay, read: _ReadContexts
) -> Iterator[_Found]:
    """Each turn whose history is replayed, at or below `starts`. Their contexts have been read from `replay`."""
    candidates: list[tuple[Turn, Replay, Replay, _Found | None]] = [(*start, replay, None) for start in starts]
    while candidates:
        turn, at_reply, before, previous = candidates.pop()
        is_in_prefill = request.prefilled and at_reply.count == 1
        after = _after_reply(turn, at_reply, is_in_prefill)
        if after is None and _adds_no_words(turn) and not at_reply.is_inside_reply:
            after = at_reply
        if after:
            replayed_calls = (call for message in at_reply for call in message.calls)
            found = _Found(turn, before, after, list(zip(turn.reply.calls, replayed_calls, strict=False)), previous)
            if not any(_is_another_call(tree, ours, theirs) for ours, theirs in found.call_pairs):
                yield found
                candidates += [(*child, after, found) for child in read(tree, tree.children(turn), after)]
        if not (is_in_prefill or turn.reply.text.strip() or turn.reply.calls):
            # What looks like filler, such as "(B)", may be the answer with which a later turn went on.
            answer = at_reply.after_reply(turn.reply, is_start=True)
            if answer and answer.is_inside_reply and answer != after:
                children = read(tree, tree.children(turn), answer)
                candidates += [(*child, answer, previous) for child in children if "prefill" in child[0].provenance]


def _is_another_call(tree: Tree, recorded: Call, replayed: Call) -> bool:
    """A policy may make the same call twice. A harness that has kept the ids shows which of them it replays."""
    return not same_id(recorded.id, replayed.id) and bare_id(replayed.id) in index_of(tree).call_ids


def _adds_no_words(turn: Turn) -> bool:
    """Whether a turn went on from a prefill with only whitespace or a stop token, which leaves no trace in a replay."""
    reply = turn.reply
    return "prefill" in turn.provenance and not (reply.text.strip() or reply.reasoning.strip() or reply.calls)


def _after_reply(turn: Turn, replay: Replay, is_in_prefill: bool) -> Replay | None:
    after = replay.after_reply_in_prefill(turn.reply) if is_in_prefill else replay.after_reply(turn.reply)
    if after and after.is_inside_reply:
        return _without_what_was_sampled(turn, after, keeps_whitespace=is_in_prefill)
    return after


def _after_contexts(tree: Tree, siblings: Sequence[Turn], replay: Replay) -> Iterator[tuple[Turn, Replay]]:
    if len(siblings) < 2:
        if siblings and (rest := replay.after_context(siblings[0].context.replayed)):
            yield siblings[0], rest
        return
    for agreement in index_of(tree).read(siblings, replay):
        if agreement.is_whole:
            yield from ((turn, agreement.rest) for turn in agreement.turns)


def _after_replies_in_contexts(tree: Tree, siblings: Sequence[Turn], replay: Replay) -> Iterator[tuple[Turn, Replay]]:
    for turn in siblings:
        if rest := _after_replies_in_context(tree, turn, replay):
            yield turn, rest


def _after_replies_in_context(tree: Tree, turn: Turn, replay: Replay) -> Replay | None:
    """Of a turn's context, only whole replies have to be replayed. What a harness added to a reply may change too."""
    recorded = turn.context.replayed
    if turn.parent and tree[turn.parent].stop_string and any(message.role != "assistant" for message in recorded):
        if recorded[0].role == "assistant":
            recorded = recorded[1:]
        if replay.first and replay.first.role == "assistant":
            replay = replay.skip(1)
    for number, message in enumerate(recorded, 1):
        if message.role == "assistant":
            rest = replay.skip_to_reply().after_reply(message)
            is_prefill = number == len(recorded)
            if rest is None and not is_prefill:
                return None
            replay = rest or replay
    return replay.skip_to_reply()


def _without_what_was_sampled(turn: Turn, replay: Replay, keeps_whitespace: bool) -> Replay:
    """The stream already has the whitespace at the end of a reply, and the stop string, which harnesses put back."""
    more, *others = replay.ahead
    reply = turn.reply.text
    text = more.text.removeprefix(reply[len(reply.rstrip()) :])
    stop_string = (turn.stop_string or "").lstrip()
    if stop_string and text.lstrip().startswith(stop_string):
        text = text.lstrip().removeprefix(stop_string)
    words = text + more.reasoning
    if not (more.calls or words.strip() or (words and keeps_whitespace)):
        return replay.skip(1)
    return Replay(replay.sent, replay.index, (structs.replace(more, text=text), *others), is_inside_reply=True)


def _best(tree: Tree, request: Request, replayed: Iterable[_Found]) -> _Found | None:
    """The deepest turn that can be continued. Of equals, one that is replayed with its ids and word for word wins.

    Then one that reached the harness does, and then the latest.
    """
    possible = [found for found in replayed if _can_be_continued(request, found)]
    fewest_new = min((found.after.count for found in possible), default=0)
    deepest = [found for found in possible if found.after.count == fewest_new]
    continued = {found.turn.parent for found in deepest}  # One message may hold several turns' parts of a reply.
    deepest = [found for found in deepest if found.turn.id not in continued]
    if len(deepest) == 1:
        return deepest[0]

    def rank(found: _Found) -> tuple[bool, bool, bool, bool, int]:
        turn = found.turn
        is_named = turn.request.id == request.continues
        return is_named, found.has_its_ids, found.is_verbatim, tree.is_trained(turn), tree.number(turn)

    return max(deepest, key=rank, default=None)


def _can_be_continued(request: Request, found: _Found) -> bool:
    """Only a reply that was cut can be added to: by a prefill, or by any text if a stop string cut it."""
    turn = found.turn
    more = found.after.first if found.after.is_inside_reply else None
    if request.prefilled and found.after.count == (1 if more else 0):
        return bool(turn.stop_string) or turn.finish_reason is not FinishReason.STOP
    if more:
        return bool(turn.stop_string) and not (more.calls or more.reasoning.strip())
    return True


def _ends_its_stream(tree: Tree, request: Request, found: _Found) -> bool:
    """Whether the request has all of a stream's replies, and the same purpose. A retry lacks only its own reply."""
    later = [turn for turn in tree.children(found.turn) if tree.is_trained(turn)]
    if later and not (request.is_retry or request.idempotency_key):
        return False
    if later and not any(_is_all_of(turn.context.replayed, found.after) for turn in later):
        return False
    return (request.purpose or Purpose.MAIN) is (found.turn.request.purpose or Purpose.MAIN)


def _is_all_of(recorded: Sequence[Message], replay: Replay) -> bool:
    rest = replay.after_context(recorded)
    return rest is not None and rest.count == 0


def _as_match(tree: Tree, request: Request, conversation: tuple[Message, ...], found: _Found | None) -> Match:
    if found is None:
        return Match([], in_call_order(conversation), conversation, request.prefilled, is_helpers=request.is_helpers)
    path = tree.path(found.turn)
    after = found.after
    new = _with_recorded_ids(path, conversation, in_call_order(after.ahead + conversation[after.index :]))
    replayed_calls: list[tuple[Call, Call]] = []
    step: _Found | None = found
    while step:
        replayed_calls += step.call_pairs
        step = step.previous
    return Match(
        path,
        new,
        conversation,
        request.prefilled,
        after.is_inside_reply,
        request.is_helpers,
        before_parent=found.before,
        replayed_calls=replayed_calls,
    )


def _with_recorded_ids(
    path: list[Turn], conversation: tuple[Message, ...], new: tuple[Message, ...]
) -> tuple[Message, ...]:
    """The `new` messages, with which `conversation` ends. Each result among them names its call as the stream does."""
    known = {call.id for call in path[-1].reply.calls}
    if all(message.call_id in known for message in new if message.role == "tool"):
        return new

    replayed = (bare_id(call.id) for message in conversation for call in message.calls)
    recorded: dict[str, list[str]] = {}  # A harness may use an id again, even within one reply.
    for message in path_messages(path):
        own: dict[str, list[str]] = {}
        for call, replayed_id in zip(message.calls, replayed, strict=False):
            own.setdefault(replayed_id, []).append(call.id)
        recorded |= own

    restored = []
    for message in new:
        for call in message.calls:
            recorded[bare_id(call.id)] = [call.id]
        if message.role == "tool" and (ids := recorded.get(bare_id(message.call_id))):
            message = structs.replace(message, call_id=ids.pop(0) if len(ids) > 1 else ids[0])
        restored.append(message)
    return tuple(restored)
