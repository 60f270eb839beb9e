"""Who may see the pages. Signing in gives a cookie that opens them and nothing else, until the server stops."""

import hmac
import secrets
from urllib.parse import parse_qsl

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from gateway import limits
from gateway.errors import Unauthorized
from gateway.server.access import require_admin
from gateway.server.budget import BodyBudget, read_bytes
from tokentape.viewer.rendering import page


class PageGuard:
    """Lets a visitor see the pages with the admin key, or with the cookie that signing in gives."""

    def __init__(self, admin_key: str | None) -> None:
        self.has_key = bool(admin_key)
        self._admin_key = admin_key
        self._cookie_name = f"tokentape-{secrets.token_hex(3)}"  # Servers on one host share a browser's cookies.
        self._cookie_value = secrets.token_urlsafe(32)

    def turn_away(self, http: Request) -> Response | None:
        """The sign-in page, for a visitor who may not see what they asked for. None lets them through."""
        cookie = http.cookies.get(self._cookie_name, "")
        if hmac.compare_digest(cookie.encode(), self._cookie_value.encode()):
            return None
        try:
            require_admin(http.headers, self._admin_key)
        except Unauthorized:
            wanted = f"{http.url.path}?{http.url.query}".rstrip("?")
            return page("sign_in", 401, wanted=wanted, has_failed=False)
        return None

    async def sign_in(self, http: Request) -> Response:
        """Check the key in the sign-in form. If it is right, set the cookie and go on to the page that was wanted."""
        body = await read_bytes(BodyBudget(), http, limits.SIGN_IN_BODY_BYTES)  # Too small to need the shared budget.
        form = dict(parse_qsl(body.decode(errors="replace")))
        wanted = form.get("wanted", "")
        if not wanted.startswith("/ui"):
            wanted = "/ui"  # So that the form can't send a visitor to another site.
        if not (self._admin_key and hmac.compare_digest(form.get("key", "").encode(), self._admin_key.encode())):
            return page("sign_in", 401, wanted=wanted, has_failed=True)
        response = RedirectResponse(wanted, 303)
        response.set_cookie(self._cookie_name, self._cookie_value, path="/ui", httponly=True, samesite="lax")
        return response
