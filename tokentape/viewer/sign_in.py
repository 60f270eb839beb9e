"""Who may see the pages. Signing in gives a cookie that opens them and nothing else, until the server stops."""

import hmac
import secrets
from urllib.parse import parse_qsl

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from gateway import limits
from gateway.errors import Unauthorized
from gateway.server.access import require_admin
from gateway.server.admission import read_bytes
from tokentape.viewer.rendering import page


class PageGuard:
    def __init__(self, admin_key: str | None) -> None:
        self._admin_key = admin_key
        self._cookie, self._pass = f"tokentape-{secrets.token_hex(3)}", secrets.token_urlsafe(32)

    def turn_away(self, http: Request) -> Response | None:
        if hmac.compare_digest(http.cookies.get(self._cookie, "").encode(), self._pass.encode()):
            return None
        try:
            require_admin(http.headers, self._admin_key)
        except Unauthorized:
            return page("sign_in", 401, wanted=f"{http.url.path}?{http.url.query}".rstrip("?"), has_failed=False)
        return None

    async def sign_in(self, http: Request) -> Response:
        form = dict(parse_qsl((await read_bytes(http, limits.CONTROL_BODY_BYTES)).decode(errors="replace")))
        wanted = form["wanted"] if form.get("wanted", "").startswith("/ui") else "/ui"
        if not (self._admin_key and hmac.compare_digest(form.get("key", "").encode(), self._admin_key.encode())):
            return page("sign_in", 401, wanted=wanted, has_failed=True)
        response = RedirectResponse(wanted, 303)
        response.set_cookie(self._cookie, self._pass, path="/ui", httponly=True, samesite="lax")
        return response
