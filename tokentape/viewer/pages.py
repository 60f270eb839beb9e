"""What every page has in common: who may see it, what it is built from, and how it tells of an error.

A page is a function of a `Visit` and of the parameters in its address. It runs on a thread, and gives the variables for
the template of its own name, or else a whole response.
"""

import hashlib
import hmac
import json
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import datetime
from functools import cached_property
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, cast
from urllib.parse import parse_qsl

import anyio.from_thread
import jinja2
from fastapi import Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute

from gateway import limits
from gateway.errors import NotFound, Unauthorized
from gateway.options import explain
from gateway.server.admission import BodyBudget
from gateway.server.headers import require_admin
from gateway.server.intake import read_bytes
from recorder.errors import StoreError, TokentapeError
from recorder.figures.totals import Curves, running_curves
from recorder.sources import Source, StoreFolder
from recorder.store.reader import Store
from recorder.timeline import duration
from tokentape.figures import shown, telling_apart
from tokentape.reading import why_no_advantage
from trainer_bridge.selection import Selection

Variables = dict[str, Any]
Position = Annotated[int, Query(ge=0)]
_SIGN_IN_SECONDS = 7 * 86_400
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
}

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
            return _render("sign_in", 401, wanted=wanted, has_failed=False)
        return None

    async def sign_in(self, http: Request) -> Response:
        """Check the key in the sign-in form. If it is right, set the cookie and go on to the page that was wanted."""
        form = await form_in(http)
        wanted = form.get("wanted", "")
        if not wanted.startswith("/ui"):
            wanted = "/ui"  # So that the form can't send a visitor to another site.
        if not (self._admin_key and hmac.compare_digest(form.get("key", "").encode(), self._admin_key.encode())):
            return _render("sign_in", 401, wanted=wanted, has_failed=True)
        response = RedirectResponse(wanted, 303)
        response.set_cookie(
            self._cookie_name, self._signed(str(int(time.time()))), path="/ui", httponly=True, samesite="lax"
        )
        return response


class PageRoute(APIRoute):
    """A route whose visitor is a person, and so is told of a mistake in the address by a page and not by JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(http: Request) -> Response:
            try:
                return await handle(http)
            except RequestValidationError as error:
                return _render("error", 400, message=explain(error.errors()))

        return handle_or_explain


@dataclass
class Visit:
    """One request for a page, with a snapshot of the store."""

    http: Request
    source: Source
    store: Store
    shows_all: bool
    """The visitor has shown the admin key. Any other may be an open session's policy, and gets no answers."""

    @property
    def asked(self) -> dict[str, str]:
        """The parameters of the address, without those that a form left blank."""
        return {name: value for name, value in self.http.query_params.items() if value.strip()}

    @property
    def scope(self) -> dict[str, str]:
        """The environment or policy to which the address narrows the figures."""
        return {name: value for name, value in self.asked.items() if name in ("environment", "policy")}

    def curves(self, by: str | None = None, tasks: bool = False) -> Curves:
        """The totals of the sessions in `scope`. The arguments are those of `Curves.add_group`."""
        return running_curves(self.source, by, tasks).now().where(**self.scope)

    def selection(self) -> Selection:
        """The filter in the address. Its parameters are the fields of a `Selection` that take text."""
        names = {each.name for each in fields(Selection) if each.default is None}
        values: dict[str, Any] = {name: value for name, value in self.asked.items() if name in names}
        return Selection(**values)

    @cached_property
    def notice(self) -> str | None:
        """Why the gateway that serves the page isn't ready. Without a gateway, only a store's saved pause is known."""
        if why_not_ready := self.http.app.state.why_not_ready:
            return cast("str | None", anyio.from_thread.run(why_not_ready))
        with suppress(StoreError):  # A gateway reports such damage, and it needn't keep anyone from reading.
            if isinstance(self.source, StoreFolder) and self.store.run().policy.paused:
                return "The gateway of this store was paused, and hasn't been resumed."
        return None


def endpoint(page: Callable[..., Variables | Response], source: Source, guard: PageGuard) -> Callable[..., Response]:
    """What FastAPI calls to show a page of a store or an archive to the visitors whom `guard` lets in."""

    def respond(http: Request, **parameters: Any) -> Response:
        if refusal := guard.turn_away(http):
            return refusal
        try:
            with source.open() as store:
                visit = Visit(http, source, store, shows_all=guard.has_key)
                found = page(visit, **parameters)
                if isinstance(found, Response):
                    return found
                common = {"notice": visit.notice, "asked": visit.asked, "scope": visit.scope}
                return _render(page.__name__, **common | found)
        except NotFound as error:
            return _render("error", 404, message=str(error))
        except TokentapeError as error:
            return _render("error", 500 if isinstance(error, StoreError) else 400, message=str(error))

    request = Parameter("http", Parameter.POSITIONAL_ONLY, annotation=Request)
    _, *in_the_address = signature(page).parameters.values()
    respond.__signature__ = Signature([request, *in_the_address])  # type: ignore[attr-defined]
    return respond


def elsewhere(http: Request, rest: str) -> Response:
    """The answer at an address that has no page."""
    if rest == "sessions":
        return RedirectResponse(f"/ui/groups?{http.url.query}".rstrip("?"))
    if rest.endswith("/") or not rest:
        return RedirectResponse(http.url.path.rstrip("/"))
    return _render("error", 404, message=f"There is no page {http.url.path}.")


async def form_in(http: Request) -> dict[str, str]:
    """The fields of a form that has been posted."""
    body = await read_bytes(BodyBudget(), http, limits.FORM_BODY_BYTES)  # Too small to need the shared budget.
    return dict(parse_qsl(body.decode(errors="replace")))


def _render(template: str, status: int = 200, /, **variables: Any) -> HTMLResponse:
    return HTMLResponse(_TEMPLATES.get_template(f"{template}.html").render(variables), status, _HEADERS)
