"""The search page, and the tags that it saves."""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from recorder.errors import TokentapeError
from recorder.figures.totals import running_curves
from recorder.search.index import Index, TagShare
from recorder.search.text import Hit, Query, Where, saved_tags
from recorder.session import SessionRecord
from recorder.sources import Source
from recorder.store.reader import Store
from recorder.terms import Split
from tokentape.viewer.overview import Axis, Chart
from trainer_bridge.offline.searches import picked_hits
from trainer_bridge.selection import Selection

_SESSIONS_A_PAGE = 50
_INDEXING_SECONDS = 5
_READING_SECONDS = 5
_MOST_LINES = 6
_POLICYS_OWN = (Where.WROTE, Where.CALLED, Where.READ)


class Searches:
    """Searches a source for pages, none of which waits long. What the index lacks after that, a thread goes on with."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._index = Index(source)
        self._finishing = threading.Lock()

    def facts(self, store: Store, query: Query, only: Selection, before: float, shows_all: bool) -> dict[str, Any]:
        """Gather the newest sessions with hits that began `before` a time, and the tags that stand for this search.

        Without `shows_all` the visitor may be an open session's policy, from which its metadata and helpers are kept.
        """
        tags = {name: saved for name, saved in saved_tags(self._source).items() if saved == query}
        facts = self._tag_facts(tags, {"environment": only.environment, "policy": only.policy})
        deadline = time.monotonic() + _READING_SECONDS
        found: list[tuple[SessionRecord, list[Hit]]] = []
        older = last = None
        for record, hits in picked_hits(self._source, store, query, only, before):
            if record.created_at != last and (len(found) >= _SESSIONS_A_PAGE or time.monotonic() > deadline) and last:
                older = last
                break
            last = record.created_at
            if hits := [hit for hit in hits if hit.where in _POLICYS_OWN or shows_all or not record.is_closed_to(None)]:
                found.append((record, hits))
        return facts | {"found": found, "older": older}

    def tag_facts(self, scope: Mapping[str, str]) -> dict[str, Any]:
        """Gather what the overview shows of the tags. Without any, no index is built."""
        try:
            tags = saved_tags(self._source)
            return self._tag_facts(tags, scope) if tags else {"tags": []}
        except TokentapeError as error:  # The index needs room, and the overview is wanted most when there is none.
            return {"tags": [], "tag_problem": str(error)}

    def _tag_facts(self, tags: Mapping[str, Query], scope: Mapping[str, str | None]) -> dict[str, Any]:
        seconds = 0 if self._finishing.locked() else _INDEXING_SECONDS
        is_behind = not self._index.catch_up(seconds, list(tags.values()))
        if is_behind and self._finishing.acquire(blocking=False):
            threading.Thread(target=self._finish, args=[list(tags.values())], daemon=True).start()
        shares = {name: self._index.shares(query, {"split": Split.TRAIN, **scope}) for name, query in tags.items()}
        rows = [(name, _parameters(tags[name]), _pooled(each), each[-1:]) for name, each in shares.items()]
        return {"is_behind": is_behind, "tags": rows, "tag_charts": self._charts(shares, scope) if tags else []}

    def _finish(self, tags: Sequence[Query]) -> None:
        try:
            with suppress(TokentapeError):  # The next page meets it too, and says so.
                self._index.catch_up(tags=tags)
        finally:
            self._finishing.release()

    def _charts(self, shares: Mapping[str, list[TagShare]], scope: Mapping[str, str | None]) -> list[Chart]:
        """A line for each of the commonest tags."""
        axis = Axis(running_curves(self._source).now().where(**{name: value for name, value in scope.items() if value}))
        sizes = Counter({name: sum(each.tagged for each in by_version) for name, by_version in shares.items()})
        points = {}
        for name, _ in sizes.most_common(_MOST_LINES):
            columns: list[list[TagShare]] = [[] for _ in axis.labels]
            for each in shares[name]:
                if each.version in axis.column_of:
                    columns[axis.column_of[each.version]].append(each)
            points[name] = list(map(_pooled, columns))

        def chart(title: str, figure: str, unit: str) -> Chart:
            series = {name: [point.get(figure) for point in line] for name, line in points.items()}
            return Chart(title, axis.labels, series, unit=unit)

        charts = [chart("Share of sessions", "share", "share"), chart("Their mean advantage", "advantage", "")]
        return charts if axis.labels else []


def _pooled(shares: Sequence[TagShare]) -> dict[str, float]:
    """The figures of several versions together. One that has nothing to be taken from is left out."""
    figures: dict[str, float] = {"tagged": sum(each.tagged for each in shares)}
    if sessions := sum(each.sessions for each in shares):
        figures["share"] = figures["tagged"] / sessions
    if counted := sum(each.counted for each in shares):
        figures["advantage"] = sum(each.counted * (each.advantage or 0) for each in shares) / counted
    return figures


def query_in(parameters: Mapping[str, str]) -> Query:
    """The search that an address or a form asks for."""
    within = parameters.get("in", "").replace(",", " ").split()
    return Query.checked(parameters.get("text", ""), bool(parameters.get("regex")), within)


def _parameters(query: Query) -> dict[str, str]:
    return {"text": query.text, "regex": "on" if query.regex else "", "in": ",".join(query.within)}
