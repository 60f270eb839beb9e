"""The list of groups, and one group: its members with their advantages, and why the others are isolated."""

from dataclasses import asdict, dataclass
from itertools import islice
from statistics import fmean
from typing import Any

from gateway.errors import NotFound
from recorder.session import SessionRecord
from recorder.store.queries import Search, members_of, newest_groups
from recorder.store.reader import Store
from recorder.terms import Outcome
from trainer_bridge.groups import Exclusion, advantages, exclusion_of

_GROUPS_A_PAGE, _MEMBERS_A_PAGE = 40, 200


@dataclass(frozen=True, slots=True)
class Standing:
    record: SessionRecord
    advantage: float | None
    exclusion: Exclusion | None


def standings(members: list[SessionRecord]) -> list[Standing]:
    is_waiting = any(member.outcome is Outcome.OPEN for member in members)
    verdicts = [(member, exclusion_of(member, is_waiting)) for member in members]
    values = iter(advantages([member.reward or 0 for member, why in verdicts if not why]))
    return [Standing(member, None if why else next(values), why) for member, why in verdicts]


def listing(store: Store, search: Search, before: float) -> dict[str, Any]:
    found = list(islice(newest_groups(store, search, before), _GROUPS_A_PAGE + 1))
    asked = {name: value for name, value in asdict(search).items() if value}
    return {
        "search": search,
        "groups": [_summary(members) for _, members in found[:_GROUPS_A_PAGE]],
        "older": asked | {"before": found[-2][0]} if len(found) > _GROUPS_A_PAGE else None,
    }


def one(store: Store, name: str, start: int) -> dict[str, Any]:
    if not (members := members_of(store, name)):
        raise NotFound(f"There is no group {name!r}.")
    return {"group": _summary(members), "start": start, "size": _MEMBERS_A_PAGE}


def _summary(members: list[SessionRecord]) -> dict[str, Any]:
    every = standings(members)
    rewards = [each.record.reward or 0 for each in every if not each.exclusion]
    versions = (version for member in members if member.tally for version in member.tally.versions)
    return {
        "name": members[0].group,
        "members": every,
        "counted": len(rewards),
        "mean": fmean(rewards) if rewards else None,
        "lacks_spread": len(set(rewards)) == 1,
        "versions": [version or "none" for version in dict.fromkeys(versions)],
    }
