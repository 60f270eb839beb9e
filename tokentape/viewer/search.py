"""The search page, and the tags that it saves."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio.from_thread
import anyio.to_process

from recorder.errors import TokentapeError
from recorder.figures.totals import running_curves
from recorder.search.index import Index, TagShare
from recorder.search.text import Hit, Query, Where, saved_tags
from recorder.session import SessionRecord
from recorder.sources import Source
from recorder.terms import Split
from tokentape.viewer.overview import Axis, Chart
from trainer_bridge.offline.searches import picked_hits
from trainer_bridge.selection import Selection

T = TypeVar("T")

_MOST_PROCESSES = 2
_SESSIONS_A_PAGE = 50
_INDEXING_SECONDS = 5
_READING_SECONDS = 5
_MOST_LINES = 6
_POLICYS_OWN = (Where.WROTE, Where.CALLED, Where.READ)

_finishing = threading.Lock()


class Searches:
    """Searches a source for pages, none of which waits long.

    Beside a gateway's turns that is done in another process, since a thread would keep them waiting for the GIL.
    """

    def __init__(self, source: Source, is_beside_turns: bool) -> None:
        self._source = source
        self._is_beside_turns = is_beside_turns
        self._processes = anyio.CapacityLimiter(_MOST_PROCESSES)

    def facts(self, query: Query, only: Selection, before: float, shows_all: bool) -> dict[str, Any]:
        """Gather the newest sessions with hits that began `before` a time, and the tags that stand for this search.

        Without `shows_all` the visitor may be an open session's policy, from which its metadata and helpers are kept.
        """
        tags = {name: saved for name, saved in saved_tags(self._source).items() if saved == query}
        facts = self._tag_facts(tags, {"environment": only.environment, "policy": only.policy})
        return facts | self._run(partial(_page_of_hits, self._source, query, only, before, shows_all))

    def tag_facts(self, scope: Mapping[str, str]) -> dict[str, Any]:
        """Gather what the overview shows of the tags. Without any, no index is built."""
        try:
            tags = saved_tags(self._source)
            return self._tag_facts(tags, scope) if tags else {"tags": []}
        except TokentapeError as error:  # The index needs room, and the overview is wanted most when there is none.
            return {"tags": [], "tag_problem": str(error)}

    def _tag_facts(self, tags: Mapping[str, Query], scope: Mapping[str, str | None]) -> dict[str, Any]:
        is_behind = not self._run(partial(_catch_up, self._source, list(tags.values())))
        index = Index(self._source)
        shares = {name: index.shares(query, {"split": Split.TRAIN, **scope}) for name, query in tags.items()}
        rows = [(name, _parameters(tags[name]), _pooled(each), each[-1:]) for name, each in shares.items()]
        return {"is_behind": is_behind, "tags": rows, "tag_charts": self._charts(shares, scope) if tags else []}

    def _run(self, work: Callable[[], T]) -> T:
        """This is called on a page's thread."""
        if self._is_beside_turns:
            return anyio.from_thread.run(partial(anyio.to_process.run_sync, work, limiter=self._processes))
        return work()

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


def _catch_up(source: Source, tags: Sequence[Query]) -> bool:
    """Whether the index is up to date within a few seconds. If it isn't, a thread goes on with it."""

    def finish() -> None:
        try:
            with suppress(TokentapeError):  # The next page meets it too, and says so.
                Index(source).catch_up(tags=tags)
        finally:
            _finishing.release()

    is_done = Index(source).catch_up(0 if _finishing.locked() else _INDEXING_SECONDS, tags)
    if not is_done and _finishing.acquire(blocking=False):
        threading.Thread(target=finish, daemon=True).start()
    return is_done


def _page_of_hits(source: Source, query: Query, only: Selection, before: float, shows_all: bool) -> dict[str, Any]:
    deadline = time.monotonic() + _READING_SECONDS
    found: list[tuple[SessionRecord, list[Hit]]] = []
    last = None
    with source.open() as store:
        for record, hits in picked_hits(source, store, query, only, before):
            if record.created_at != last and (len(found) >= _SESSIONS_A_PAGE or time.monotonic() > deadline) and last:
                return {"found": found, "older": last}
            last = record.created_at
            if hits := [hit for hit in hits if hit.where in _POLICYS_OWN or shows_all or not record.is_closed_to(None)]:
                found.append((record, hits))
    return {"found": found, "older": None}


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
