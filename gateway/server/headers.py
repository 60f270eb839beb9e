"""What a request's headers say: who is calling, whether it is a retry, and whose conversation it belongs to."""

import hashlib
import hmac
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

import msgspec
from starlette.datastructures import Headers

from gateway.errors import Forbidden, InvalidRequest, Unauthorized
from gateway.request import Request
from gateway.settings import is_loopback
from recorder.terms import Purpose

_LONGEST_KEY = 1024
_LABELS = (Purpose.MAIN, Purpose.SUBAGENT, Purpose.SIDE_CALL)

_PURPOSE = b"x-tokentape-purpose"
_RETRY_COUNT = b"x-stainless-retry-count"
_IDEMPOTENCY_KEY = b"idempotency-key"
_TIMEOUTS = (b"x-stainless-read-timeout", b"x-stainless-timeout")
_CODEX_TURN = b"x-codex-turn-metadata"
_CLAUDE_CODE_CLASS = b"x-claude-code-request-class"
_CLAUDE_CODE_SIDE_CALLS = ("compaction", "auxiliary")
_SUBAGENT_HEADERS = {
    b"x-openai-subagent",  # Codex
    b"x-codex-parent-thread-id",
    b"x-claude-code-agent-id",
    b"x-parent-session-id",  # opencode
}
_HINT_HEADERS = {
    _PURPOSE,
    _RETRY_COUNT,
    _IDEMPOTENCY_KEY,
    _CODEX_TURN,
    _CLAUDE_CODE_CLASS,
    *_TIMEOUTS,
    *_SUBAGENT_HEADERS,
}

_Hints = dict[bytes, str]


class _CodexTurn(msgspec.Struct):
    request_kind: str = "turn"


def with_hints(request: Request, headers: Headers) -> Request:
    """The request, with what its headers say about it."""
    hints = _hints_in(headers)
    if not hints:
        return request
    kinds = (_codex_request_kind(hints), hints.get(_CLAUDE_CODE_CLASS))
    return replace(
        request,
        purpose=request.purpose or _purpose(hints),
        is_compaction=request.is_compaction or "compaction" in kinds,
        is_retry=hints.get(_RETRY_COUNT, "0") not in ("", "0"),
        idempotency_key=_idempotency_key(hints),
        timeout=_timeout(hints),
    )


def purpose_of(headers: Headers) -> Purpose | None:
    """Whose conversation the headers say that a request belongs to. None if they don't say."""
    return _purpose(_hints_in(headers))


def _hints_in(headers: Headers) -> _Hints:
    """Pick the few headers that matter in one pass. Of a header that is repeated, the first counts."""
    hints: _Hints = {}
    for name, value in headers.raw:
        if name in _HINT_HEADERS:
            hints.setdefault(name, value.decode("latin-1"))
    return hints


def _purpose(hints: _Hints) -> Purpose | None:
    if label := hints.get(_PURPOSE):
        if label not in _LABELS:
            raise InvalidRequest(f"X-Tokentape-Purpose has to be one of: {', '.join(_LABELS)}.")
        return Purpose(label)
    if _codex_request_kind(hints) != "turn" or hints.get(_CLAUDE_CODE_CLASS) in _CLAUDE_CODE_SIDE_CALLS:
        return Purpose.SIDE_CALL
    if not _SUBAGENT_HEADERS.isdisjoint(hints):
        return Purpose.SUBAGENT
    return None


def _idempotency_key(hints: _Hints) -> str | None:
    """A key is kept with its turn for good, so a digest stands in for one that is longer than any client makes."""
    key = hints.get(_IDEMPOTENCY_KEY, "")
    if len(key) > _LONGEST_KEY:
        return hashlib.sha256(key.encode()).hexdigest()
    return key or None


def _timeout(hints: _Hints) -> float | None:
    for name in _TIMEOUTS:
        with suppress(KeyError, ValueError):
            return float(hints[name])
    return None


def _codex_request_kind(hints: _Hints) -> str:
    metadata = hints.get(_CODEX_TURN)
    if not metadata:
        return "turn"
    try:
        return msgspec.json.decode(metadata, type=_CodexTurn).request_kind
    except ValueError:
        return "turn"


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
