"""The pages' addresses. Each is built on a thread, from a snapshot of the store."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response

from gateway.errors import NotFound
from gateway.templates.stored import Vocabularies
from recorder.errors import TokentapeError
from recorder.sources import Source
from recorder.store.queries import Search
from recorder.store.reader import Store
from tokentape.viewer import groups, overview, session
from tokentape.viewer.rendering import image_file, page
from tokentape.viewer.sign_in import PageGuard

Position = Annotated[int, Query(ge=0)]


def page_routes(source: Source, guard: PageGuard) -> APIRouter:
    """The routes under `/ui`, which show a store or an archive to visitors whom `guard` lets in."""
    router = APIRouter(prefix="/ui", include_in_schema=False)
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
        return answer(http, lambda store: page(name, **facts(store)))

    @router.get("")
    def overview_page(http: Request) -> Response:
        return show(http, "overview", overview.facts)

    @router.get("/groups")
    def groups_page(http: Request, search: Annotated[Search, Depends()], before: float = math.inf) -> Response:
        return show(http, "groups", lambda store: groups.listing(store, search, before))

    @router.get("/group")
    def group_page(http: Request, name: str, start: Position = 0) -> Response:
        return show(http, "group", lambda store: groups.one(store, name, start))

    @router.get("/sessions/{session_id}")
    def session_page(http: Request, session_id: str, stream: Position = 0, at: Position = 0) -> Response:
        vocabularies.adopt(http.app.state.model)
        return show(http, "session", lambda store: session.facts(store, session_id, stream, at, vocabularies))

    @router.get("/sessions/{session_id}/images/{digest}")
    def image(http: Request, session_id: str, digest: str) -> Response:
        return answer(http, lambda store: image_file(session.image(store, session_id, digest)))

    @router.get("/sessions/{session_id}/stamp")
    def stamp(http: Request, session_id: str) -> Response:
        return show(http, "stamp", lambda store: {"stamp": session.stamp(session.find(store, session_id).record)})

    return router
