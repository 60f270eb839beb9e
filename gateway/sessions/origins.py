"""Names the reason for a fork, and notices when forks multiply a session's tokens."""

from dataclasses import dataclass, replace
from os.path import commonprefix

from gateway.sessions.matching import Agreement, index_of, same_tools
from gateway.sessions.replay import Replay
from recorder.session import COST_WORTH_A_WARNING, Change, tally_forks
from recorder.terms import Origin
from recorder.tree import Tree, path_messages
from recorder.turn import Context, Turn

_FORKS_BEFORE_WARNING = 3
_MOST_TELLING_FIRST = (
    Origin.RESAMPLED,
    Origin.EDITED_REPLY,
    Origin.DROPPED_REPLY,
    Origin.CHANGED_TOOLS,
    Origin.CHANGED_MESSAGE,
    Origin.NEW_CONVERSATION,
)
_CHANGE_OF_ROLE = {
    "system": Change.SYSTEM_MESSAGE,
    "user": Change.USER_MESSAGE,
    "tool": Change.TOOL_RESULT,
    "assistant": Change.REPLY,
}


@dataclass(frozen=True, slots=True)
class _Difference:
    """How a new turn's context differs from that of an older sibling."""

    sibling: Turn
    origin: Origin
    equal_messages: int
    rest: Replay
    """The new context, from the first message that differs."""


def with_origin(tree: Tree, parent: Turn | None, turn: Turn) -> Turn:
    """A new turn under `parent`, with the reason why it begins a stream, if it does, and what an edit has cost.

    An origin that the turn already has is the gateway's own reason.
    """
    siblings = {each for each in tree.children(parent) if tree.is_trained(each) and each.is_helpers == turn.is_helpers}
    if turn.origin and turn.context not in [each.context for each in siblings]:
        return turn
    if not siblings:
        return turn if parent else replace(turn, origin=Origin.FIRST)
    closest = _closest(tree, siblings, turn)
    change = _change(closest, turn)
    if change is None:
        return replace(turn, origin=closest.origin)
    # With no edit, this turn would have followed the stream that it leaves, and the two would be one row.
    leaf = closest.sibling
    while children := [child for child in tree.children(leaf) if tree.is_trained(child)]:
        leaf = children[-1]
    fork = {"changed": str(change), "repeated_tokens": min(turn.start, leaf.end)}
    return replace(turn, origin=closest.origin, provenance=turn.provenance | {"fork": fork})


def fork_warning(tree: Tree, turn: Turn) -> str | None:
    """What the log should say, now that `turn` has been added, if forks are multiplying the session's tokens."""
    if turn.is_helpers:
        return None
    if turn.origin is Origin.NEW_CONVERSATION:
        return _warning_of_roots(tree, turn)
    if "fork" not in turn.provenance:
        return None
    forks = tally_forks([each for each in tree.trained() if not each.is_helpers])
    if sum(forks.changes.values()) < _FORKS_BEFORE_WARNING or forks.cost < COST_WORTH_A_WARNING:
        return None
    change = Change(turn.provenance["fork"]["changed"])
    return (
        f"Forks have already multiplied the session's tokens by {forks.cost:.1f}. {change.remedy} "
        f"The harness keeps changing {_place_of_change(tree, turn)}."
    )


def _warning_of_roots(tree: Tree, turn: Turn) -> str | None:
    """A harness that never replays a reply edits nothing, and yet has a stream for each turn."""
    roots = [root for root in tree.roots(of_helpers=False) if root.origin in (Origin.FIRST, Origin.NEW_CONVERSATION)]
    if len(tree) <= _FORKS_BEFORE_WARNING or 2 * len(roots) <= len(tree):
        return None
    return f"Most turns open a new stream, because the harness keeps changing {_place_of_change(tree, turn)}."


def _closest(tree: Tree, siblings: set[Turn], turn: Turn) -> _Difference:
    """How a turn differs from the closest of some of its siblings. Of equally close ones, it is the latest."""
    children = tree.children(tree[turn.parent] if turn.parent else None)
    differing = Origin.CHANGED_MESSAGE if _has_history(turn) else Origin.NEW_CONVERSATION
    differences = []
    for agreement in index_of(tree).read(children, Replay(turn.context.replayed)):
        for sibling in filter(siblings.__contains__, agreement.turns):
            origin = _origin_after(agreement, sibling, turn.context) if agreement.is_whole else differing
            differences.append(_Difference(sibling, origin, agreement.equal_messages, agreement.rest))

    def distance(each: _Difference) -> tuple[int, int, int]:
        return _MOST_TELLING_FIRST.index(each.origin), -each.equal_messages, -tree.number(each.sibling)

    return min(differences, key=distance)


def _has_history(turn: Turn) -> bool:
    return turn.parent is not None or any(message.role == "assistant" for message in turn.context.replayed)


def _origin_after(agreement: Agreement, sibling: Turn, new: Context) -> Origin:
    """Why a context that begins with all of a sibling's doesn't continue it."""
    if not same_tools(sibling.context.tools, new.tools):
        return Origin.CHANGED_TOOLS
    following = agreement.rest.first
    if following is None:
        return Origin.RESAMPLED
    return Origin.EDITED_REPLY if following.role == "assistant" else Origin.DROPPED_REPLY


def _change(difference: _Difference, turn: Turn) -> Change | None:
    """What the harness changed. None unless the turn goes on with its sibling's conversation, in an edited form."""
    old = difference.sibling.context
    if difference.origin is Origin.RESAMPLED or not _has_history(turn):
        return None
    if difference.origin is not Origin.CHANGED_MESSAGE:
        return Change.TOOLS if difference.origin is Origin.CHANGED_TOOLS else Change.REPLY
    # `on_edit` is no remedy for these two, so they matter more than the message that differs first.
    if not _keeps_first_reply(difference.sibling, turn.context):
        return Change.REPLY
    if not same_tools(old.tools, turn.context.tools):
        return Change.TOOLS
    return _CHANGE_OF_ROLE[old.replayed[difference.equal_messages].role]


def _keeps_first_reply(sibling: Turn, new: Context) -> bool:
    """A harness that summarises its history, or slides a window over it, loses the oldest replies first."""
    replies = (message for message in sibling.context.replayed if message.role == "assistant")
    return Replay(new.replayed).skip_to_reply().after_reply(next(replies, sibling.reply)) is not None


def _place_of_change(tree: Tree, turn: Turn) -> str:
    parent = tree[turn.parent] if turn.parent else None
    older = {each for each in tree.children(parent) if tree.number(each) < tree.number(turn)}
    difference = _closest(tree, older, turn)
    if difference.origin is Origin.CHANGED_TOOLS:
        return "the list of tools"
    number = len(path_messages(tree.path(parent))) + difference.equal_messages + 1
    recorded = difference.sibling.context.replayed
    if difference.equal_messages == len(recorded):
        return f"message {number}, which should replay the model's reply"
    before = recorded[difference.equal_messages]
    after = difference.rest.first.text if difference.rest.first else ""
    equal_characters = len(commonprefix([before.text, after]))  # noqa: RUF071 - These are texts, and no paths.
    return f"message {number} ({before.role}), from character {equal_characters}"
