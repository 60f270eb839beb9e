"""The search page, and the tags that it saves. No page waits long for the index."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, TypeVar
from urllib.parse import urlencode

import anyio.from_thread
import anyio.to_process
from fastapi import Depends, Response
from fastapi.responses import RedirectResponse

from recorder.errors import TokentapeError
from recorder.search.index import Index, TagShare
from recorder.search.text import Hit, Query, Where, delete_tag, save_tag, saved_tags
from recorder.session import SessionRecord
from recorder.sources import Source
from recorder.terms import Split
from tokentape.viewer.charts import MOST_SERIES, Axis, Chart
from tokentape.viewer.pages import Variables, Visit, form_in
from trainer_bridge.offline.searches import picked_hits
from trainer_bridge.selection import Selection

T = TypeVar("T")

MOST_PROCESSES = 2
_SESSIONS_A_PAGE = 50
_INDEXING_SECONDS = 5
_READING_SECONDS = 5
_POLICYS_OWN = (Where.WROTE, Where.CALLED, Where.READ)

_finishing = threading.Lock()


def search(visit: Visit, before: float = math.inf) -> Variables:
    """The newest sessions with hits that began `before` a time, and the tags that stand for this search."""
    asked = {name: value for name, value in visit.http.query_params.items() if value}  # A space may be looked for.
    blank = {"asked": asked, "found": None, "problem": None}
    if "text" not in asked:
        return blank
    try:
        query, only = _query_in(asked), visit.selection()
    except TokentapeError as error:
        return blank | {"problem": str(error)}
    tags = _tags(visit, {name: saved for name, saved in saved_tags(visit.source).items() if saved == query})
    return blank | tags | _run(visit, partial(_page_of_hits, visit.source, query, only, before, visit.shows_all))


def change_tags(visit: Visit, form: Annotated[dict[str, str], Depends(form_in)]) -> Response:
    """Save a search as a tag, or delete one, and go back to that search."""
    if "delete" in form:
        delete_tag(visit.source, form.pop("delete"))
    else:
        save_tag(visit.source, form.pop("name", "").strip(), _query_in(form))
    return RedirectResponse(f"/ui/search?{urlencode(form)}", 303)


def every_tag(visit: Visit) -> Variables:
    """What the overview shows of the tags. Without any, no index is built."""
    try:
        tags = saved_tags(visit.source)
        return _tags(visit, tags) if tags else {"tags": []}
    except TokentapeError as error:  # The index needs room, and the overview is wanted most when there is none.
        return {"tags": [], "tag_problem": str(error)}


def _tags(visit: Visit, tags: Mapping[str, Query]) -> Variables:
    is_behind = not _run(visit, partial(_catch_up, visit.source, list(tags.values())))
    index = Index(visit.source)
    shares = {name: index.shares(query, {"split": Split.TRAIN, **visit.scope}) for name, query in tags.items()}
    rows = [(name, _parameters(tags[name]), _pooled(each), each[-1:]) for name, each in shares.items()]
    return {"is_behind": is_behind, "tags": rows, "tag_charts": _charts(Axis(visit.curves()), shares) if tags else []}


def _charts(axis: Axis, shares: Mapping[str, list[TagShare]]) -> list[Chart]:
    """A line for each of the commonest tags."""
    sizes = Counter({name: sum(each.tagged for each in by_version) for name, by_version in shares.items()})
    points = {}
    for name, _ in sizes.most_common(MOST_SERIES):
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


def _run(visit: Visit, work: Callable[[], T]) -> T:
    """Beside a gateway's turns, work is done in another process, since a thread would keep them waiting for the GIL."""
    state = visit.http.app.state
    if state.why_not_ready:  # Only a gateway has that.
        return anyio.from_thread.run(partial(anyio.to_process.run_sync, work, limiter=state.search_processes))
    return work()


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


def _page_of_hits(source: Source, query: Query, only: Selection, before: float, shows_all: bool) -> Variables:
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


def _query_in(parameters: Mapping[str, str]) -> Query:
    within = parameters.get("in", "").replace(",", " ").split()
    return Query.checked(parameters.get("text", ""), bool(parameters.get("regex")), within)


def _parameters(query: Query) -> dict[str, str]:
    return {"text": query.text, "regex": "on" if query.regex else "", "in": ",".join(query.within)}
