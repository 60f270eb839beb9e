"""What a finish says of a session besides its verdict: named rewards, turn rewards, untrained turns and metadata."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gateway.errors import Conflict, InvalidRequest
from gateway.options import Signals
from recorder.session import SessionRecord
from recorder.tally import tally_of
from recorder.tree import Tree
from recorder.turn import Turn


class TurnNames:
    """Finds a session's turns by what a caller calls them: a turn's id, or the id of the reply that the SDK showed."""

    def __init__(self, session_id: str, turns: Iterable[Turn]) -> None:
        self._session_id = session_id
        self._turns: dict[str, list[Turn]] = {}
        for turn in turns:
            for name in filter(None, (turn.id, turn.request.reply_id)):
                self._turns.setdefault(name, []).append(turn)

    def find(self, name: str, field: str) -> list[Turn]:
        """The turn of this name, or all the choices of a reply. `field` tells an error where the name was given."""
        if name not in self._turns:
            raise InvalidRequest(
                f"{field} names the turn {name[:200]!r}, which session {self._session_id} doesn't have. "
                "Give a turn's id, or the id of its reply."
            )
        return self._turns[name]


def with_signals(record: SessionRecord, signals: Signals, tree: Tree, *, replaces: bool = False) -> SessionRecord:
    """A record with more signals filled in. Raises for an unknown turn, and for a reward that contradicts one it has.

    Args:
        record: The session, open or finished.
        signals: What to add.
        tree: Its turns. They are read only if `signals` names some.
        replaces: Whether a new reward takes the place of an old one, in place of being refused.
    """
    turn_rewards: dict[str, float] = {}
    untrained = dict.fromkeys(record.untrained)
    if signals.names_turns:
        names = TurnNames(record.id, tree.sampled())
        for name, reward in signals.turn_rewards.items():
            for turn in names.find(name, "turn_rewards"):
                if turn_rewards.setdefault(turn.id, reward) != reward:
                    raise InvalidRequest(f"turn_rewards gives the turn {turn.id} two rewards, under two of its names.")
        for name in signals.untrained:
            untrained |= dict.fromkeys(turn.id for turn in names.find(name, "untrained"))
    if not replaces:
        _refuse_changes(record, "reward", record.rewards, signals.rewards)
        _refuse_changes(record, "reward for the turn", record.turn_rewards, turn_rewards)

    tally = record.tally
    if tally and len(untrained) > len(record.untrained):
        tally = tally_of(tree, untrained)
    return replace(
        record,
        rewards=record.rewards | signals.rewards,
        turn_rewards=record.turn_rewards | turn_rewards,
        untrained=tuple(untrained),
        metadata=record.metadata | signals.metadata,
        tally=tally,
    )


def _refuse_changes(record: SessionRecord, kind: str, old: Mapping[str, float], new: Mapping[str, float]) -> None:
    for name, reward in new.items():
        if old.get(name, reward) != reward:
            raise Conflict(f"Session {record.id} has the {kind} {name!r} of {old[name]}, which can't become {reward}.")
