"""Joins rewards that were computed later to a store's sessions. The store itself isn't changed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gateway.options import Finish
from gateway.sessions.outcome import judge
from recorder.errors import TokentapeError
from recorder.session import SessionRecord
from recorder.store.reader import Store, StoredSession
from recorder.terms import Outcome
from recorder.tree import Tree
from trainer_bridge.exports.rewards_file import LateReward


def regrouped(store: Store, rewards: Mapping[str, LateReward]) -> Iterator[list[StoredSession]]:
    """The store's groups, with the sessions that had none in the groups that they are given."""
    joining: dict[str | None, list[StoredSession]] = defaultdict(list)
    for session_id, late in rewards.items():
        if len(found := store.sessions_named(session_id)) != 1:
            problem = f"{len(found)} shards each have" if found else "the store doesn't have"
            raise TokentapeError(f"{late.place} names the session {session_id!r}, which {problem}.")
        record = found[0].record
        if late.group and record.group is None:
            joining[late.group].append(StoredSession(replace(record, group=late.group), found[0].shard))
        elif late.group and record.group and late.group != record.group.strip():
            raise TokentapeError(
                f"{late.place} puts session {session_id} in {late.group!r}, but it is in {record.group!r}."
            )
    moved = {session.record.id for sessions in joining.values() for session in sessions}
    for members in store.groups():
        if members[0].record.id not in moved:
            yield members + joining.pop(members[0].record.group, [])
    yield from joining.values()


def rewarded(record: SessionRecord, tree: Tree, late: LateReward | None) -> SessionRecord:
    """A session that is named counts as finished, with its outcome by the ordinary rule."""
    if late and record.outcome is Outcome.OPEN:
        return judge(record, Finish.model_validate({"reward": late.reward}), tree)
    return replace(record, reward=late.reward) if late and late.reward is not None else record
