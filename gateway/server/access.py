"""Who may call."""

import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from gateway.errors import Forbidden, Unauthorized
from gateway.settings import is_loopback


def presented_key(headers: Headers) -> str:
    """The key in `x-api-key`, or else the Bearer token. Empty if there is neither."""
    if key := headers.get("x-api-key"):
        return key
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def require_admin(headers: Headers, admin_key: str | None) -> None:
    """Refuse a caller without the admin key or, if none is set, one that isn't a local program."""
    if not admin_key:
        require_local_program(headers)
    elif not hmac.compare_digest(presented_key(headers).encode(), admin_key.encode()):
        raise Unauthorized("This route needs the gateway's admin key, as a Bearer token.")


def require_local_program(headers: Headers) -> None:
    """Refuse a request that a web page sent through the user's browser.

    With no key, loopback is the only barrier, and a browser can reach it. Such a request names the page in `Origin`,
    or in `Host` if the page's name was pointed at loopback.
    """
    host = headers.get("host", "")
    try:
        is_local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_local = False
    own_origin = f"http://{host}"
    if not is_local or headers.get("origin", own_origin) != own_origin:
        raise Forbidden("With no admin key the gateway answers local programs only, at a loopback address.")
