"""Joins rewards that were computed later to a store's sessions. The store itself isn't changed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gateway.errors import InvalidRequest
from gateway.sessions.outcome import judge, unattended, with_signals
from recorder.errors import TokentapeError
from recorder.session import SessionRecord
from recorder.store.reader import Store, StoredSession
from recorder.terms import Outcome
from recorder.tree import Tree
from trainer_bridge.exports.rewards_file import LateReward


def regrouped(store: Store, rewards: Mapping[str, LateReward]) -> Iterator[list[StoredSession]]:
    """Yield the store's groups. A session that was recorded without one joins the group that `rewards` gives it."""
    joining: dict[str | None, list[StoredSession]] = defaultdict(list)
    moved_ids = set()
    for session_id, late in rewards.items():
        stored = _only_session_named(store, session_id, late.place)
        if not late.group:
            continue
        recorded_group = stored.record.group
        if recorded_group is None:
            joining[late.group].append(StoredSession(replace(stored.record, group=late.group), stored.shard))
            moved_ids.add(session_id)
        elif recorded_group and late.group != recorded_group.strip():
            raise TokentapeError(
                f"{late.place} puts session {session_id} in {late.group!r}, but it is in {recorded_group!r}."
            )
    for members in store.groups():
        first = members[0].record
        if first.id not in moved_ids:  # One that moves had no group, and so comes alone.
            yield members + joining.pop(first.group, [])
    yield from joining.values()


def rewarded(record: SessionRecord, tree: Tree, late: LateReward | None) -> SessionRecord:
    """Give a session its `late` reward, if it has one. An open session is finished by it, under the ordinary rule."""
    if late is None:
        return record
    try:
        record = with_signals(record, late.scoring, tree, replaces=True)
    except InvalidRequest as error:
        raise TokentapeError(f"{late.place} can't be used: {error}") from None
    if record.outcome is Outcome.OPEN:
        record = judge(record, unattended(record.evidence), tree)
    if late.scoring.reward is None:
        return record
    return replace(record, reward=late.scoring.reward)


def _only_session_named(store: Store, session_id: str, place: str) -> StoredSession:
    found = store.sessions_named(session_id)
    if len(found) != 1:
        problem = f"{len(found)} shards each have" if found else "the store doesn't have"
        raise TokentapeError(f"{place} names the session {session_id!r}, which {problem}.")
    return found[0]
