"""Why a request wasn't served. Each API puts these into its own error shape.

Harnesses retry 409 and 5xx, so a model route uses those only for what a retry can mend.
"""

from typing import ClassVar

from recorder.errors import TokentapeError
from recorder.terms import Reason


class SetupError(TokentapeError):
    """The model, the engine or a setting doesn't let the gateway start."""


class GatewayError(TokentapeError):
    status: ClassVar[int] = 500
    code: ClassVar[str] = "gateway_failed"
    reason: ClassVar[Reason | None] = Reason.GATEWAY_FAILED
    """What this means for the outcome of a session that ends on it. None: nothing."""


class InvalidRequest(GatewayError):
    status, code, reason = 400, "invalid_request", None


class ContextOverflow(GatewayError):
    status, code, reason = 400, "context_length_exceeded", Reason.CONTEXT_OVERFLOW

    @classmethod
    def of(cls, tokens: int, maximum: int) -> "ContextOverflow":
        # Harnesses look for these very words before they compact.
        return cls(
            f"prompt is too long: {tokens} tokens > {maximum} maximum. "
            f"This model's maximum context length is {maximum} tokens."
        )


class SessionLimit(GatewayError):
    status, code, reason = 400, "session_limit_exceeded", Reason.SESSION_LIMIT

    @classmethod
    def of(cls, limit: int, things: str) -> "SessionLimit":
        return cls(f"The session has reached its limit of {limit:,} {things}. Finish it.")


class Unauthorized(GatewayError):
    status, code, reason = 401, "invalid_api_key", None


class Forbidden(GatewayError):
    status, code, reason = 403, "forbidden", None


class NotFound(GatewayError):
    status, code, reason = 404, "not_found", None


class SlowBody(GatewayError):
    status, code, reason = 408, "request_timeout", None


class Conflict(GatewayError):
    status, code, reason = 409, "conflict", None


class SessionFinished(GatewayError):
    status, code, reason = 410, "session_finished", None


class TooLarge(GatewayError):
    status, code, reason = 413, "request_too_large", Reason.SESSION_LIMIT

    @classmethod
    def of(cls, limit: str) -> "TooLarge":
        return cls(f"The request is over a limit: it may have {limit}.")


class SessionBusy(GatewayError):
    status, code, reason = 503, "session_busy", None


class Overloaded(GatewayError):
    status, code, reason = 503, "overloaded", Reason.OVERLOADED


class ReplicaUnavailable(GatewayError):
    status, code = 503, "replica_unavailable"


class EngineError(GatewayError):
    status, code, reason = 502, "engine_failed", Reason.ENGINE_FAILED


class EngineUnavailable(EngineError):
    """A fault that may pass, so the call is worth repeating."""

    status, code = 503, "engine_unavailable"


class EngineRefused(EngineError):
    """The engine found fault with the call itself."""


class BadEvidence(EngineError):
    """The engine's answer can't be trusted to say what was sampled."""

    code, reason = "bad_evidence", Reason.BAD_EVIDENCE
