"""What a harness's edits to its history cost: each one forks a stream, whose tokens a trainer then reads again."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum, auto

from msgspec import Struct

from recorder.turn import Turn

COST_WORTH_A_WARNING = 1.5

_IGNORE_EDITS = 'The session option on_edit: "ignore" keeps one stream, for as long as that fits the context.'


class Change(StrEnum):
    """What a harness changed, so that a request forked. The turn's provenance has it under `fork`."""

    SYSTEM_MESSAGE = auto()
    USER_MESSAGE = auto()
    TOOL_RESULT = auto()
    REPLY = auto()
    TOOLS = auto()

    @property
    def subject(self) -> str:
        """What changes, as the object of a sentence."""
        return _SUBJECTS[self]

    @property
    def remedy(self) -> str:
        """A sentence that says what would prevent such forks."""
        return _REMEDIES.get(self, _IGNORE_EDITS)


_SUBJECTS = {
    Change.SYSTEM_MESSAGE: "a system message",
    Change.USER_MESSAGE: "an earlier message of the user's",
    Change.TOOL_RESULT: "earlier tool results",
    Change.REPLY: "or dropping the model's replies",
    Change.TOOLS: "the set of tools",
}
_REMEDIES = {
    Change.REPLY: "No option prevents that, not even on_edit: the harness has to replay each reply as it was given.",
    Change.TOOLS: "Not even on_edit prevents that: offer the same tools each time, or mark late ones defer_loading.",
}


class ForkTally(Struct, frozen=True):
    """The tokens of a session's streams, and how many of those are there only because of edits."""

    stream_tokens: int = 0
    repeated_tokens: int = 0
    changes: dict[str, int] = {}
    """How many forks each kind of change caused."""

    @property
    def cost(self) -> float:
        """The factor by which edits multiplied the tokens that a trainer reads."""
        return self.stream_tokens / max(1, self.stream_tokens - self.repeated_tokens)


def tally_forks(turns: Sequence[Turn]) -> ForkTally:
    """Sum up the forks of a session, given its trained turns."""
    parents = {turn.parent for turn in turns}
    forks = [turn.provenance["fork"] for turn in turns if "fork" in turn.provenance]
    return ForkTally(
        stream_tokens=sum(turn.end for turn in turns if turn.id not in parents),
        repeated_tokens=sum(fork["repeated_tokens"] for fork in forks),
        changes=dict(Counter(fork["changed"] for fork in forks)),
    )
