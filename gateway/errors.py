"""Why a request wasn't served. Each API puts these into its own error shape.

Harnesses retry 409 and 5xx, so a model route uses those only for what a retry can mend.
"""

from typing import ClassVar

from recorder.errors import SetupError as SetupError
from recorder.errors import TokentapeError
from recorder.terms import Reason


class InvalidFlag(SetupError):
    """The value of a flag is out of its range, or isn't the JSON that the flag takes."""


class GatewayError(TokentapeError):
    """The gateway failed to serve a request.

    Each subclass sets the HTTP status and the `error.code` of its response.
    """

    status: ClassVar[int] = 500
    code: ClassVar[str] = "gateway_failed"
    reason: ClassVar[Reason | None] = Reason.GATEWAY_FAILED
    """The ending that its request is recorded with. With None, the error has no bearing on the session's outcome."""


class InvalidRequest(GatewayError):
    """The request is malformed, or asks for something that the session doesn't allow."""

    status = 400
    code = "invalid_request"
    reason = Reason.INVALID_REQUEST


class Unsupported(GatewayError):
    """The session allows what the request asks for, and the engine can't do it. That is no fault of the policy's."""

    status = 400
    code = "invalid_request"
    reason = Reason.ENGINE_FAILED


class ContextOverflow(GatewayError):
    """The prompt leaves no room for a reply."""

    status = 400
    code = "context_length_exceeded"
    reason = Reason.CONTEXT_OVERFLOW

    @classmethod
    def of(cls, tokens: int, maximum: int) -> "ContextOverflow":
        """Make the error for a prompt of `tokens`. Harnesses look for these very words before they compact."""
        return cls(
            f"prompt is too long: {tokens} tokens > {maximum} maximum. "
            f"This model's maximum context length is {maximum} tokens."
        )


class SessionLimit(GatewayError):
    """The session has as many turns or forks as it may have."""

    status = 400
    code = "session_limit_exceeded"
    reason = Reason.SESSION_LIMIT

    @classmethod
    def of(cls, limit: int, things: str) -> "SessionLimit":
        """Make the error for a limit on some `things`, such as "turns"."""
        return cls(f"The session has reached its limit of {limit:,} {things}. Finish it.")


class Unauthorized(GatewayError):
    """The key is missing, or doesn't open this route."""

    status = 401
    code = "invalid_api_key"
    reason = None


class Forbidden(GatewayError):
    """A gateway without an admin key got a request that isn't from a local program, such as one from a web page."""

    status = 403
    code = "forbidden"
    reason = None


class NotFound(GatewayError):
    """The request names a session, an engine or a route that doesn't exist."""

    status = 404
    code = "not_found"
    reason = None


class NoWebSocket(GatewayError):
    """The harness asked for a WebSocket. Codex falls back to HTTP at once on this status, and retries any other."""

    status = 426
    code = "websocket_not_served"
    reason = None


class SlowBody(GatewayError):
    """The request's body took too long to arrive."""

    status = 408
    code = "request_timeout"
    reason = Reason.SESSION_BUSY


class Conflict(GatewayError):
    """A control call contradicts what has already happened. Model routes never give it, since harnesses retry it."""

    status = 409
    code = "conflict"
    reason = None


class PositionPruned(GatewayError):
    """Some of the groups that follow a feed's position have been pruned."""

    status = 410
    code = "position_pruned"
    reason = None


class SessionFinished(GatewayError):
    """The session has ended, and takes no more turns."""

    status = 410
    code = "session_finished"
    reason: ClassVar[Reason | None] = None


class ModelChanged(SessionFinished):
    """The session began under another tokenizer or template, so its stream can't be continued."""

    reason: ClassVar[Reason | None] = Reason.MODEL_CHANGED


class TooLarge(GatewayError):
    """One request is over a limit on its size."""

    status = 413
    code = "request_too_large"
    reason = Reason.SESSION_LIMIT

    @classmethod
    def of(cls, limit: str) -> "TooLarge":
        """Make the error for a limit given in words, such as "2,048 tools"."""
        return cls(f"The request is over a limit: it may have {limit}.")


class SessionBusy(GatewayError):
    """The session has too many requests in flight."""

    status = 503
    code = "session_busy"
    reason = Reason.SESSION_BUSY


class Overloaded(GatewayError):
    """The gateway as a whole has no room for another session, or for another held request."""

    status = 503
    code = "overloaded"
    reason = Reason.OVERLOADED


class WorkerUnavailable(GatewayError):
    """The coordinator got no usable answer from one of its workers."""

    status = 503
    code = "replica_unavailable"


class HelperFailed(GatewayError):
    """A helper's own server gave no reply."""

    status: ClassVar[int] = 502
    code = "helper_failed"
    reason = Reason.HELPER_FAILED


class HelperRefused(HelperFailed):
    """A helper's own server found fault with the request, so a retry is of no use."""

    status = 400


class EngineError(GatewayError):
    """An engine failed to sample a reply."""

    status = 502
    code = "engine_failed"
    reason = Reason.ENGINE_FAILED


class EngineUnavailable(EngineError):
    """The engine has a fault that may pass, so the call is worth repeating."""

    status = 503
    code = "engine_unavailable"


class CallFailed(EngineUnavailable):
    """The engine answered 500, or never. If it is healthy, the fault lies with this call, which gets a few tries."""


class OutOfPatience(EngineUnavailable):
    """No engine could serve a call for as long as calls are held."""

    @classmethod
    def of(cls, cause: object, patience: float) -> "OutOfPatience":
        """Make the error for an outage that outlasted `patience` seconds."""
        return cls(f"{str(cause).rstrip('.')}. The call was held for {patience:g} seconds (--engine-patience).")


class EngineRefused(EngineError):
    """The engine found fault with the call itself."""


class BadEvidence(EngineError):
    """The engine's answer can't be trusted to say what was sampled."""

    code = "bad_evidence"
    reason = Reason.BAD_EVIDENCE
