"""The list of groups, and one group: its members with their advantages, and why the others are left out."""

from dataclasses import asdict
from itertools import islice
from statistics import fmean
from typing import Any

from gateway.errors import NotFound
from recorder.advantages import lacks_spread
from recorder.session import SessionRecord
from recorder.store.queries import Search, members_of, newest_groups
from recorder.store.reader import Store
from trainer_bridge.groups import assess_group

_GROUPS_A_PAGE = 40
_MEMBERS_A_PAGE = 200


def listing(store: Store, search: Search, before: float) -> dict[str, Any]:
    """Gather what the list page shows: the newest groups that fit `search` and began `before` that Unix time."""
    # One more than a page is read, to learn whether there is a next page.
    found = list(islice(newest_groups(store, search, before), _GROUPS_A_PAGE + 1))
    shown = found[:_GROUPS_A_PAGE]
    next_page_query: dict[str, Any] | None = None
    if len(found) > len(shown):
        last_began_at, _ = shown[-1]
        next_page_query = {name: value for name, value in asdict(search).items() if value}
        next_page_query["before"] = last_began_at
    return {"search": search, "groups": [_summary(members) for _, members in shown], "older": next_page_query}


def one(store: Store, name: str, start: int) -> dict[str, Any]:
    """Gather what one group's page shows. Its table of members begins with the one at position `start`."""
    members = members_of(store, name)
    if not members:
        raise NotFound(f"There is no group {name!r}.")
    return {"group": _summary(members), "start": start, "size": _MEMBERS_A_PAGE}


def _summary(members: list[SessionRecord]) -> dict[str, Any]:
    assessment = assess_group(members)
    rewards = assessment.rewards
    versions: list[str | None] = []
    for member in members:
        if member.tally:
            versions += member.tally.versions
    return {
        "name": members[0].group,
        "members": assessment.standings(),
        "counted": len(rewards),
        "mean": fmean(rewards) if rewards else None,
        "lacks_spread": lacks_spread(rewards),
        "versions": [version or "none" for version in dict.fromkeys(versions)],
    }
