"""What a harness's headers say about a request: whether it is a retry, and whose conversation it belongs to."""

import hashlib
from dataclasses import replace

import msgspec
from starlette.datastructures import Headers

from gateway.errors import InvalidRequest
from gateway.request import Request
from recorder.terms import Purpose

_LONGEST_KEY = 1024

_SUBAGENT_HEADERS = {
    "x-openai-subagent",  # Codex
    "x-codex-parent-thread-id",
    "x-claude-code-agent-id",
    "x-parent-session-id",  # opencode
}


class _CodexTurn(msgspec.Struct):
    request_kind: str = "turn"


def with_hints(request: Request, headers: Headers) -> Request:
    """The request, with what its headers say about it."""
    return replace(
        request,
        purpose=purpose_of(headers),
        is_compaction=_codex_request_kind(headers) == "compaction",
        is_retry=headers.get("x-stainless-retry-count", "0") not in ("", "0"),
        idempotency_key=_idempotency_key(headers),
    )


def purpose_of(headers: Headers) -> Purpose | None:
    """Whose conversation the headers say that a request belongs to. None if they don't say."""
    if label := headers.get("x-tokentape-purpose"):
        if label not in tuple(Purpose):
            raise InvalidRequest(f"X-Tokentape-Purpose has to be one of: {', '.join(Purpose)}.")
        return Purpose(label)
    if _codex_request_kind(headers) != "turn":
        return Purpose.SIDE_CALL
    if not _SUBAGENT_HEADERS.isdisjoint(headers.keys()):
        return Purpose.SUBAGENT
    return None


def _idempotency_key(headers: Headers) -> str | None:
    """A key is kept with its turn for good, so a digest stands in for one that is longer than any client makes."""
    key = headers.get("idempotency-key", "")
    if len(key) > _LONGEST_KEY:
        return hashlib.sha256(key.encode()).hexdigest()
    return key or None


def _codex_request_kind(headers: Headers) -> str:
    metadata = headers.get("x-codex-turn-metadata")
    if not metadata:
        return "turn"
    try:
        return msgspec.json.decode(metadata, type=_CodexTurn).request_kind
    except ValueError:
        return "turn"
