"""Names the reason for a fork."""

from gateway.sessions.matching import same_message, same_messages
from recorder.terms import Origin
from recorder.tree import Tree
from recorder.turn import Context, Turn

_TURNS_BEFORE_WARNING = 4
_ON_PURPOSE = (Origin.RESAMPLED, Origin.TEMPLATE_HISTORY, Origin.COMPACTION, Origin.SAMPLED_PLACEHOLDER)
_MOST_TELLING_FIRST = (
    Origin.RESAMPLED,
    Origin.EDITED_REPLY,
    Origin.DROPPED_REPLY,
    Origin.CHANGED_TOOLS,
    Origin.CHANGED_MESSAGE,
    Origin.NEW_CONVERSATION,
)


def origin_of(tree: Tree, parent: Turn | None, context: Context, chosen: Origin | None) -> Origin | None:
    """Why a new turn under `parent` begins a stream, or None if it extends one. `chosen` is the gateway's reason."""
    siblings = [turn.context for turn in tree.children(parent) if tree.is_trained(turn)]
    if chosen and context not in siblings:
        return chosen
    if not siblings:
        return None if parent else Origin.FIRST
    differences = (_difference(sibling, context, is_root=parent is None) for sibling in siblings)
    return min(differences, key=_MOST_TELLING_FIRST.index)


def _difference(old: Context, new: Context, is_root: bool) -> Origin:
    shared = len(old.replayed)
    if same_messages(old.replayed, new.replayed[:shared]):
        if old.tools != new.tools:
            return Origin.CHANGED_TOOLS
        if len(new.replayed) == shared:
            return Origin.RESAMPLED
        if new.replayed[shared].role == "assistant":
            return Origin.EDITED_REPLY
        return Origin.DROPPED_REPLY
    has_history = not is_root or any(message.role == "assistant" for message in new.replayed)
    return Origin.CHANGED_MESSAGE if has_history else Origin.NEW_CONVERSATION


def restless_history(tree: Tree) -> str | None:
    """If most turns opened a new root, what set the last two roots apart. Otherwise None."""
    roots = [root.context for root in tree.children(None) if root.origin not in _ON_PURPOSE]
    if len(tree) < _TURNS_BEFORE_WARNING or 2 * len(roots) <= len(tree):
        return None
    return _first_change(*roots[-2:])


def _first_change(old: Context, new: Context) -> str:
    if old.tools != new.tools:
        return "the list of tools"
    for number, (before, after) in enumerate(zip(old.replayed, new.replayed, strict=False), 1):
        if not same_message(before, after):
            return f"message {number} ({after.role}), from character {_shared_characters(before.text, after.text)}"
    return f"message {len(old.replayed) + 1}, which should replay the model's reply"


def _shared_characters(old: str, new: str) -> int:
    for index, (one, other) in enumerate(zip(old, new, strict=False)):
        if one != other:
            return index
    return min(len(old), len(new))
