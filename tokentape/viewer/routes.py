"""The pages' addresses. Each is built on a thread, from a snapshot of the store."""

import math
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, RedirectResponse
from fastapi.routing import APIRoute
from msgspec.structs import replace

from gateway.errors import NotFound
from gateway.options import explain
from gateway.templates.model import Vocabularies
from recorder.errors import TokentapeError
from recorder.sources import Source
from recorder.store.queries import Search
from recorder.store.reader import Store
from tokentape.viewer import compare, groups, overview, session, tasks
from tokentape.viewer.notices import notice_for
from tokentape.viewer.rendering import image_file, page
from tokentape.viewer.sign_in import PageGuard

Position = Annotated[int, Query(ge=0)]


class _PageRoute(APIRoute):
    """A route whose visitor is a person, and so is told of a mistake in the address by a page and not by JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(http: Request) -> Response:
            try:
                return await handle(http)
            except RequestValidationError as error:
                return page("error", 400, message=explain(error.errors()))

        return handle_or_explain


def page_routes(source: Source, guard: PageGuard) -> APIRouter:
    """The routes under `/ui`, which show a store or an archive to visitors whom `guard` lets in."""
    router = APIRouter(prefix="/ui", include_in_schema=False, route_class=_PageRoute)
    vocabularies = Vocabularies(source)

    def answer(http: Request, respond: Callable[[Store], Response]) -> Response:
        if refusal := guard.turn_away(http):
            return refusal
        try:
            with source.open() as store:
                return respond(store)
        except NotFound as error:
            return page("error", 404, message=str(error))
        except TokentapeError as error:
            return page("error", 500, message=str(error))

    def show(http: Request, name: str, facts: Callable[[Store], dict[str, Any]]) -> Response:
        return answer(http, lambda store: page(name, notice=notice_for(http.app, source), **facts(store)))

    @router.get("")
    def overview_page(http: Request) -> Response:
        return show(http, "overview", overview.facts)

    @router.get("/tasks")
    def tasks_page(http: Request, order: tasks.Order = "name", start: Position = 0) -> Response:
        return show(http, "tasks", lambda store: tasks.listing(store, order, start))

    @router.get("/groups")
    def groups_page(http: Request, search: Annotated[Search, Depends()], before: float = math.inf) -> Response:
        return show(http, "groups", lambda store: groups.listing(store, search, before))

    @router.get("/group")
    def group_page(http: Request, name: str, start: Position = 0) -> Response:
        return show(http, "group", lambda store: groups.one(store, name, start))

    @router.get("/compare")
    def compare_page(
        http: Request, group: str, session: Annotated[list[str] | None, Query()] = None, start: Position = 0
    ) -> Response:
        return show(http, "compare", lambda store: compare.facts(store, group, session or [], start))

    @router.get("/sessions")
    def sessions_page(http: Request) -> Response:
        return RedirectResponse(f"/ui/groups?{http.url.query}".rstrip("?"))

    @router.get("/sessions/{session_id}")
    def session_page(http: Request, session_id: str, view: Annotated[session.View, Depends()]) -> Response:
        def respond(store: Store) -> Response:
            vocabularies.adopt(http.app.state.model)
            notice = notice_for(http.app, source)
            facts = session.facts(store, session_id, view, notice, vocabularies)
            if not guard.has_key and facts["record"].is_closed_to(None):  # Its policy may be the visitor.
                facts["record"] = replace(facts["record"], metadata={})
            return page("session", notice=notice, **facts)

        return answer(http, respond)

    @router.get("/sessions/{session_id}/images/{digest}")
    def image(http: Request, session_id: str, digest: str) -> Response:
        return answer(http, lambda store: image_file(session.image(store, session_id, digest)))

    @router.get("/sessions/{session_id}/stamp")
    def stamp(http: Request, session_id: str) -> Response:
        def respond(store: Store) -> Response:
            text = session.stamp(store, session_id, notice_for(http.app, source))
            return PlainTextResponse(text, headers={"Cache-Control": "no-store"})

        return answer(http, respond)

    @router.get("/{rest:path}")
    def no_page(http: Request, rest: str) -> Response:
        if rest.endswith("/") or not rest:
            return RedirectResponse(http.url.path.rstrip("/"))
        return page("error", 404, message=f"There is no page {http.url.path}.")

    return router
