"""The list of groups, and one group: its members with their advantages."""

from collections import Counter
from statistics import fmean
from typing import Any

from gateway.errors import NotFound
from recorder.groups import lacks_spread
from recorder.session import SessionRecord
from recorder.store.queries import members_of, newest_groups
from recorder.store.reader import Store
from recorder.terms import GroupState, Split
from tokentape.figures import telling_apart
from tokentape.viewer.reading import standings_of
from trainer_bridge.selection import Selection, columns_of, picked_from

_GROUPS_A_PAGE = 40
_MEMBERS_A_PAGE = 200
_MOST_NAMED_REWARDS = 8


def listing(store: Store, only: Selection, before: float) -> dict[str, Any]:
    """Gather what the list page shows: the newest groups that have a picked member and began `before` a Unix time."""
    groups: list[dict[str, Any]] = []
    for time, members in newest_groups(store, columns_of(only), before):
        if picked := picked_from(members, only):
            if len(groups) == _GROUPS_A_PAGE:
                return {"groups": groups, "older": groups[-1]["time"]}
            groups.append(_summary(members) | {"time": time, "matches": picked if only.outcome or only.reason else []})
    return {"groups": groups, "older": None}


def one(store: Store, name: str, start: int) -> dict[str, Any]:
    """Gather what one group's page shows. Its table of members begins with the one at position `start`."""
    members = members_of(store, name)
    if not members:
        raise NotFound(f"There is no group {name!r}.")
    names: Counter[str] = Counter()
    for member in members:
        names.update(member.rewards.keys())
    parts = {}
    for part, _ in names.most_common(_MOST_NAMED_REWARDS):
        parts[part] = telling_apart(member.rewards.get(part) for member in members)
    return {"group": _summary(members), "parts_written": parts, "start": start, "size": _MEMBERS_A_PAGE}


def _summary(members: list[SessionRecord]) -> dict[str, Any]:
    standings = standings_of(members)
    split = Split.TRAIN if any(member.split is Split.TRAIN for member in members) else Split.EVAL
    counted = [each.session for each in standings if not each.exclusion and each.session.split is split]
    rewards = [member.reward for member in counted if member.reward is not None]
    versions: list[str | None] = []
    for member in members:
        if member.tally:
            versions += member.tally.versions
    states = {member.group_state for member in members}
    return {
        "name": members[0].group,
        "task": members[0].task,
        "split": split,
        "size": members[0].group_size,
        # A member that is still open hasn't yet been told that its group was given up.
        "state": next((state for state in (GroupState.INCOMPLETE, GroupState.FILLING) if state in states), None),
        "members": standings,
        "counted": len(rewards),
        "mean": fmean(rewards) if rewards else None,
        "written": telling_apart(member.reward for member in members),
        "advantage_written": telling_apart((each.advantage for each in standings), least=3),
        "lacks_spread": lacks_spread(rewards),
        "versions": [version or "none" for version in dict.fromkeys(versions)],
    }
