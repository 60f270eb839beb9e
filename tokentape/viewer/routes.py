"""The pages' addresses, and who may see them. Each is built on a thread, from a snapshot of the store."""

import hashlib
import hmac
import json
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import fields
from datetime import datetime
from functools import cached_property
from operator import itemgetter
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import anyio.from_thread
import jinja2
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.routing import APIRoute

from gateway import limits
from gateway.errors import NotFound, Unauthorized
from gateway.options import explain
from gateway.server.admission import BodyBudget
from gateway.server.headers import require_admin
from gateway.server.intake import read_bytes
from gateway.templates.model import Vocabularies
from recorder.errors import StoreError, TokentapeError
from recorder.figures.totals import Curves, running_curves
from recorder.messages import media_type
from recorder.search.text import delete_tag, save_tag
from recorder.sources import Source, StoreFolder
from recorder.store.reader import Store
from recorder.terms import Split
from recorder.timeline import duration
from tokentape.figures import shown, telling_apart
from tokentape.viewer import compare, groups, overview, session
from tokentape.viewer.reading import why_no_advantage
from tokentape.viewer.search import Searches, query_in
from trainer_bridge.selection import Selection

Position = Annotated[int, Query(ge=0)]
_FromCurves = Callable[[Store, Curves], dict[str, Any]]
_SIGN_IN_SECONDS = 7 * 86_400
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
}
# An image is named by its digest, so an open page that refreshes itself needn't fetch it again.
_IMAGE_HEADERS = {"Cache-Control": "private, max-age=3600", "X-Content-Type-Options": "nosniff"}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tokentape.viewer"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"notice": None, "telling_apart": telling_apart, "why_no_advantage": why_no_advantage}
_TEMPLATES.filters["json"] = lambda value: json.dumps(value, indent=1, ensure_ascii=False)  # Escaped like any text.
_TEMPLATES.filters["figure"] = lambda value, name="": shown(name, value)
_TEMPLATES.filters["duration"] = duration
_TEMPLATES.filters["moment"] = lambda seconds: f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


class PageGuard:
    """Lets a visitor see the pages with the admin key, or with the cookie that signing in gives."""

    def __init__(self, admin_key: str | None) -> None:
        self.has_key = bool(admin_key)
        self._admin_key = admin_key

    @cached_property
    def _secret(self) -> bytes:
        """It follows from the key, so that a restart signs nobody out.

        Servers on one host share a browser's cookies, so the hash is one that makes guessing the key from it slow.
        """
        return hashlib.scrypt((self._admin_key or "").encode(), salt=b"tokentape viewer", n=2**14, r=8, p=1)

    @property
    def _cookie_name(self) -> str:
        return f"tokentape-{self._secret[:3].hex()}"

    def _signed(self, moment: str) -> str:
        return f"{moment}.{hmac.new(self._secret, moment.encode(), 'sha256').hexdigest()}"

    def _is_signed_in(self, http: Request) -> bool:
        """The cookie holds the time of signing in, so that one which has leaked doesn't work for ever."""
        cookie = http.cookies.get(self._cookie_name, "")
        moment = cookie.partition(".")[0]
        is_ours = hmac.compare_digest(cookie.encode(), self._signed(moment).encode())
        return is_ours and time.time() < int(moment) + _SIGN_IN_SECONDS

    def turn_away(self, http: Request) -> Response | None:
        """The sign-in page, for a visitor who may not see what they asked for. None lets them through."""
        if self.has_key and self._is_signed_in(http):
            return None
        try:
            require_admin(http.headers, self._admin_key)
        except Unauthorized:
            wanted = f"{http.url.path}?{http.url.query}".rstrip("?")
            return page("sign_in", 401, wanted=wanted, has_failed=False)
        return None

    async def sign_in(self, http: Request) -> Response:
        """Check the key in the sign-in form. If it is right, set the cookie and go on to the page that was wanted."""
        form = await _form(http)
        wanted = form.get("wanted", "")
        if not wanted.startswith("/ui"):
            wanted = "/ui"  # So that the form can't send a visitor to another site.
        if not (self._admin_key and hmac.compare_digest(form.get("key", "").encode(), self._admin_key.encode())):
            return page("sign_in", 401, wanted=wanted, has_failed=True)
        response = RedirectResponse(wanted, 303)
        response.set_cookie(
            self._cookie_name, self._signed(str(int(time.time()))), path="/ui", httponly=True, samesite="lax"
        )
        return response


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


def page_routes(source: Source, guard: PageGuard, is_beside_turns: bool) -> APIRouter:
    """The routes under `/ui`, which show a store or an archive to visitors whom `guard` lets in."""
    router = APIRouter(prefix="/ui", include_in_schema=False, route_class=_PageRoute)
    vocabularies = Vocabularies(source)
    searches = Searches(source, is_beside_turns)

    def answer(http: Request, respond: Callable[[Store], Response]) -> Response:
        if refusal := guard.turn_away(http):
            return refusal
        try:
            with source.open() as store:
                return respond(store)
        except NotFound as error:
            return page("error", 404, message=str(error))
        except TokentapeError as error:
            return page("error", 500 if isinstance(error, StoreError) else 400, message=str(error))

    def show(http: Request, name: str, facts: Callable[[Store], dict[str, Any]]) -> Response:
        return answer(http, lambda store: page(name, notice=_notice_for(http.app, source), **facts(store)))

    def show_figures(http: Request, name: str, facts: _FromCurves, by: str | None = None) -> Response:
        """The address may narrow the figures to one environment or policy."""
        asked, scope = _asked(http), _scope(http)

        def gather(store: Store) -> dict[str, Any]:
            curves = running_curves(source, by, tasks=name == "tasks").now().where(**scope)
            return facts(store, curves) | {"asked": asked, "scope": scope}

        return show(http, name, gather)

    @router.get("")
    def overview_page(http: Request) -> Response:
        scope = _scope(http)

        def facts(store: Store) -> dict[str, Any]:
            found = overview.facts(store, running_curves(source).now(), scope)
            return found | searches.tag_facts(scope) | {"scope": scope}

        return show(http, "overview", facts)

    @router.get("/search")
    def search_page(http: Request, before: float = math.inf) -> Response:
        def facts(store: Store) -> dict[str, Any]:
            blank = {"asked": dict(filter(itemgetter(1), http.query_params.items())), "found": None, "problem": None}
            if not http.query_params.get("text"):
                return blank
            try:
                query, only = query_in(http.query_params), _selection(_asked(http))
            except TokentapeError as error:
                return blank | {"problem": str(error)}
            return blank | searches.facts(query, only, before, shows_all=guard.has_key)

        return show(http, "search", facts)

    @router.post("/tags")
    def change_tags(http: Request, form: Annotated[dict[str, str], Depends(_form)]) -> Response:
        def respond(_: Store) -> Response:
            if "delete" in form:
                delete_tag(source, form.pop("delete"))
            else:
                save_tag(source, form.pop("name", "").strip(), query_in(form))
            return RedirectResponse(f"/ui/search?{urlencode(form)}", 303)

        return answer(http, respond)

    @router.get("/time")
    def time_page(http: Request, version: int | None = None) -> Response:
        return show_figures(http, "time", lambda store, curves: overview.time(store, curves, _scope(http), version))

    @router.get("/figures")
    def figures_page(
        http: Request, by: str = "environment", figure: str = "reward_mean", start: Position = 0
    ) -> Response:
        return show_figures(http, "figures", lambda _, curves: overview.figures_by(curves, by, figure, start), by)

    @router.get("/tasks")
    def tasks_page(
        http: Request,
        order: overview.Order = "name",
        solved: str | None = None,
        split: Split | None = None,
        pass_reward: float = 1,
        start: Position = 0,
    ) -> Response:
        def facts(_: Store, curves: Curves) -> dict[str, Any]:
            return overview.tasks(curves.where(split=split) if split else curves, order, solved, pass_reward, start)

        return show_figures(http, "tasks", facts)

    @router.get("/groups")
    def groups_page(http: Request, before: float = math.inf) -> Response:
        asked = _asked(http)
        if "text" in asked:
            return RedirectResponse(f"/ui/search?{http.url.query}")
        return show(http, "groups", lambda store: groups.listing(store, _selection(asked), before) | {"asked": asked})

    @router.get("/group")
    def group_page(http: Request, name: str, start: Position = 0) -> Response:
        return show(http, "group", lambda store: groups.one(store, name, start))

    @router.get("/compare")
    def compare_page(
        http: Request, group: str, session: Annotated[list[str] | None, Query()] = None, start: Position = 0
    ) -> Response:
        return show(
            http, "compare", lambda store: compare.side_by_side(store, group, session or [], start, guard.has_key)
        )

    @router.get("/sessions")
    def sessions_page(http: Request) -> Response:
        return RedirectResponse(f"/ui/groups?{http.url.query}".rstrip("?"))

    @router.get("/sessions/{session_id}")
    def session_page(http: Request, session_id: str, view: Annotated[session.View, Depends()]) -> Response:
        def respond(store: Store) -> Response:
            vocabularies.adopt(http.app.state.model)
            notice = _notice_for(http.app, source)
            facts = session.facts(store, session_id, view, notice, vocabularies, guard.has_key)
            return page("session", notice=notice, **facts)

        return answer(http, respond)

    @router.get("/sessions/{session_id}/images/{digest}")
    def image(http: Request, session_id: str, digest: str) -> Response:
        return answer(http, lambda store: _image_file(session.image(store, session_id, digest)))

    @router.get("/sessions/{session_id}/stamp")
    def stamp(http: Request, session_id: str) -> Response:
        def respond(store: Store) -> Response:
            text = session.stamp(store, session_id, _notice_for(http.app, source))
            return PlainTextResponse(text, headers={"Cache-Control": "no-store"})

        return answer(http, respond)

    @router.get("/{rest:path}")
    def no_page(http: Request, rest: str) -> Response:
        if rest.endswith("/") or not rest:
            return RedirectResponse(http.url.path.rstrip("/"))
        return page("error", 404, message=f"There is no page {http.url.path}.")

    return router


def _asked(http: Request) -> dict[str, str]:
    """The parameters of an address, without those that a form left blank."""
    return {name: value for name, value in http.query_params.items() if value.strip()}


def _scope(http: Request) -> dict[str, str]:
    return {name: value for name, value in _asked(http).items() if name in ("environment", "policy")}


async def _form(http: Request) -> dict[str, str]:
    body = await read_bytes(BodyBudget(), http, limits.FORM_BODY_BYTES)  # Too small to need the shared budget.
    return dict(parse_qsl(body.decode(errors="replace")))


def _selection(asked: dict[str, Any]) -> Selection:
    """The filter in an address. Its parameters are the fields of a `Selection` that take text."""
    names = {each.name for each in fields(Selection) if each.default is None}
    return Selection(**{name: value for name, value in asked.items() if name in names})


def _notice_for(app: FastAPI, source: Source) -> str | None:
    """Ask the gateway that serves the page, from a page's thread. Without one, only a store's saved pause is known."""
    if app.state.why_not_ready:
        cause: str | None = anyio.from_thread.run(app.state.why_not_ready)
        return cause
    if isinstance(source, StoreFolder):
        with suppress(StoreError):  # A gateway reports such damage, and it needn't keep anyone from reading.
            with source.open() as store:
                is_paused = store.run().policy.paused
            if is_paused:
                return "The gateway of this store was paused, and hasn't been resumed."
    return None


def page(name: str, status: int = 200, /, **facts: Any) -> HTMLResponse:
    """Render the template `<name>.html` as a response, with `facts` as its variables."""
    return HTMLResponse(_TEMPLATES.get_template(f"{name}.html").render(facts), status, _HEADERS)


def _image_file(file: bytes) -> Response:
    """A stored image as a response."""
    return Response(file, headers=_IMAGE_HEADERS, media_type=media_type(file))
