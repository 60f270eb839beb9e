"""A session as the pages and `tokentape show` read it: which stream to show, and what becomes of each turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

from msgspec.structs import replace

from gateway.errors import NotFound
from gateway.sessions.matching import same_tools
from recorder.groups import Exclusion
from recorder.session import SessionRecord
from recorder.store.queries import group_around
from recorder.store.reader import Store, StoredSession
from recorder.terms import GroupState, Origin, Outcome, Purpose, Split
from recorder.trajectory import Stream, build_trajectory
from recorder.tree import Tree
from recorder.turn import Turn
from tokentape.forks import are_instructed_alike
from trainer_bridge.groups import Standing, standings_in

TRAINED = "trained"
LAST_TURN = "last"
"""In place of a turn's name, this asks for the main conversation as it stands."""

_WHY_LEFT_OUT = {
    Exclusion.ABORTED: "isolated: aborted",
    Exclusion.NO_REWARD: "isolated: no reward",
    Exclusion.OPEN: "still open",
    Exclusion.HELD_BACK: "waits for the rest of its group",
    Exclusion.INCOMPLETE: "its group is incomplete",
    Exclusion.ROLLED_BACK: "its weights were rolled back",
    Exclusion.NO_STREAM: "isolated: no stream",
}


def find(store: Store, session_id: str) -> StoredSession:
    """The session with this id, or the newest if several shards have one. Raises NotFound if none does."""
    found = store.sessions_named(session_id)
    if not found:
        raise NotFound(f"There is no session {session_id!r}.")
    return max(found, key=lambda each: each.record.created_at)


def standings_of(members: Sequence[SessionRecord]) -> list[Standing]:
    """Each member's place in its group. As in an export, evaluation sessions are compared only with each other."""
    standings = []
    for key in {(member.split, member.group_id) for member in members}:
        standings += standings_in([member for member in members if (member.split, member.group_id) == key])
    return sorted(standings, key=lambda standing: standing.session.created_at)


def standings_around(store: Store, record: SessionRecord) -> tuple[Standing, list[SessionRecord]]:
    """A session's place in its group, and all of that group."""
    members = group_around(store, record)
    own = [each for each in standings_of(members) if each.session.id == record.id]
    return own[-1], members


def why_no_advantage(standing: Standing) -> str | None:
    """What is said in place of a session's advantage, if no trainer gets one."""
    if standing.exclusion:
        return _WHY_LEFT_OUT[standing.exclusion]
    if standing.session.split is Split.EVAL:
        return "evaluation: not trained"
    return None


@dataclass(frozen=True)
class Reading:
    """One session with its turns. A stream is named by one of its turns, since its index changes as turns come."""

    record: SessionRecord
    tree: Tree
    _whole: Tree
    """With the turns that are kept from the reader, which have their numbers too."""

    @classmethod
    def of(cls, stored: StoredSession, shows_all: bool = True) -> "Reading":
        """Read a session's turns. Unless it `shows_all`, the reader may be its policy, and gets no answers from it."""
        record, tree = stored.record, stored.shard.tree(stored.record)
        if shows_all or not record.is_closed_to(None):
            return cls(record, tree, tree)
        own_turns = Tree((turn for turn in tree if not turn.is_helpers), tree.delivered)
        return cls(replace(record, metadata={}), own_turns, tree)

    @cached_property
    def streams(self) -> tuple[Stream, ...]:
        """The streams, by the age of their last turn."""
        return build_trajectory(self.record, self.tree).streams

    def streams_by_purpose(self) -> dict[Purpose, list[Stream]]:
        """The streams of each purpose that has any, in the order in which they began."""
        by_purpose: dict[Purpose, list[Stream]] = {purpose: [] for purpose in Purpose}
        for stream in sorted(self.streams, key=lambda stream: self.number(self.first_own_turn(stream))):
            by_purpose[stream.purpose].append(stream)
        return {purpose: streams for purpose, streams in by_purpose.items() if streams}

    def number(self, turn: Turn) -> int:
        """What a reader calls a turn: its place in the session, counted from 1."""
        return self._whole.number(turn) + 1

    def turn_named(self, name: str) -> Turn:
        """The turn with this id, reply id or number. Raises NotFound if there is none."""
        for turn in self.tree:
            if name in (turn.id, turn.request.reply_id, str(self.number(turn))):
                return turn
        raise NotFound(f"The session {self.record.id!r} has no turn {name[:200]!r}.")

    def last_turn(self, stream: Stream) -> Turn:
        """The turn in which a stream ends."""
        return self.tree[stream.turn_ids[-1]]

    def first_own_turn(self, stream: Stream) -> Turn:
        """The turn with which a stream began, or left an older one."""
        turns = (self.tree[turn_id] for turn_id in reversed(stream.turn_ids))
        return next((turn for turn in turns if turn.origin), self.tree[stream.turn_ids[0]])

    def stream_through(self, turn: Turn) -> Stream | None:
        """The stream in which a turn is best read. None if it is in no stream, as when it wasn't delivered."""
        return self._best_streams.get(turn.id)

    def path_through(self, turn: Turn | None) -> tuple[list[Turn], Stream | None]:
        """The turns to show around `turn`, and their stream. For None it is the main conversation, as it stands."""
        if turn is None and not self.streams:
            return self.tree.path(next(reversed(self.tree), None)), None
        stream = self.stream_through(turn) if turn else next(reversed(self._ranks))
        return self.tree.path(self.last_turn(stream) if stream else turn), stream

    def main_turns(self) -> list[Turn]:
        """Every delivered turn of the main conversation, oldest first, through all its forks and compactions."""
        highest = max(self._ranks.values(), default=None)
        return [turn for turn in self.tree if (stream := self.stream_through(turn)) and self._ranks[stream] == highest]

    def fate(self, turn: Turn, stream: Stream | None) -> str:
        """`trained`, or why this stream doesn't train the turn."""
        if mark := self.mark(turn):
            return f"not trained: {mark}"
        if self.record.outcome is Outcome.ABORTED:
            return "not trained: aborted"
        if self.record.split is Split.EVAL:
            return "not trained: evaluation"
        if self.record.group_state is GroupState.INCOMPLETE:
            return "not trained: incomplete group"
        if self.record.reward is None and self.record.outcome is not Outcome.OPEN:
            return "not trained: no reward"
        return TRAINED if stream and stream.loss_mask[turn.start] else "trained in an earlier stream"

    def mark(self, turn: Turn) -> str | None:
        """What keeps this one turn out of the loss, if anything does."""
        if turn.is_inherited:
            return "inherited"
        if not self.tree.is_trained(turn):
            return "not delivered"
        if turn.is_helpers:
            return "helper"
        if turn.id in self._untrained:
            return "marked untrained"
        return None

    @cached_property
    def _untrained(self) -> set[str]:
        return set(self.record.untrained)

    @cached_property
    def _best_streams(self) -> dict[str, Stream]:
        """For each turn, the one of the highest rank that holds it."""
        best: dict[str, Stream] = {}
        for stream in reversed(self._ranks):
            turn_id: str | None = stream.turn_ids[-1]
            while turn_id and turn_id not in best:
                best[turn_id], turn_id = stream, self.tree[turn_id].parent
        return best

    @cached_property
    def _ranks(self) -> dict[Stream, tuple[bool, bool, bool]]:
        """The streams in the order of their ranks, so that the newest of the main conversation comes last.

        A sub-agent that its harness doesn't label shows as a new conversation, whose tools or system prompt aren't the
        first one's.
        """
        root_of: dict[str | None, Turn] = {}
        for turn in self.tree:
            root_of[turn.id] = root_of.get(turn.parent, turn)
        roots = {stream: root_of[stream.turn_ids[-1]] for stream in self.streams}
        main_roots = [root for stream, root in roots.items() if stream.purpose is Purpose.MAIN]
        first = min(main_roots, key=self.number, default=None)
        ranks = {}
        for stream, root in roots.items():
            goes_on = root.origin is not Origin.NEW_CONVERSATION or (first is not None and _is_same_agent(first, root))
            ranks[stream] = stream.purpose is not Purpose.HELPER, stream.purpose is Purpose.MAIN, goes_on
        return dict(sorted(ranks.items(), key=itemgetter(1)))


def _is_same_agent(root: Turn, other: Turn) -> bool:
    return same_tools(root.context.tools, other.context.tools) and are_instructed_alike(root, other)
