"""The names that a trajectory uses to explain itself. `docs/data.md` describes each."""

from enum import StrEnum, auto


class Outcome(StrEnum):
    """How a session ended. An aborted session is never trained."""

    OPEN = auto()
    COMPLETED = auto()
    TRUNCATED = auto()
    ABORTED = auto()


class Reason(StrEnum):
    """Why the gateway judged a session truncated or aborted."""

    MAX_TOKENS = auto()
    CONTEXT_OVERFLOW = auto()
    LOOP = auto()
    SESSION_LIMIT = auto()
    HANG_UP = auto()

    HANG_UP_WHILE_HELD = auto()
    ENGINE_FAILED = auto()
    BAD_EVIDENCE = auto()
    GATEWAY_FAILED = auto()
    GATEWAY_CRASHED = auto()
    OVERLOADED = auto()
    MODEL_CHANGED = auto()
    TEMPLATE_DRIFT = auto()
    NO_TRAINED_TOKENS = auto()
    EXPIRED = auto()

    @property
    def outcome(self) -> Outcome:
        policys_own = (Reason.MAX_TOKENS, Reason.CONTEXT_OVERFLOW, Reason.LOOP, Reason.SESSION_LIMIT, Reason.HANG_UP)
        return Outcome.TRUNCATED if self in policys_own else Outcome.ABORTED


class FinishReason(StrEnum):
    """Why sampling ended."""

    STOP = auto()
    LENGTH = auto()
    LOOP = auto()


class Origin(StrEnum):
    """Why a turn began a stream instead of extending one."""

    FIRST = auto()
    NEW_CONVERSATION = auto()
    RESAMPLED = auto()
    EDITED_REPLY = auto()
    DROPPED_REPLY = auto()
    CHANGED_MESSAGE = auto()
    CHANGED_TOOLS = auto()
    TEMPLATE_HISTORY = auto()
    COMPACTION = auto()


class Purpose(StrEnum):
    """Whose conversation a turn belongs to."""

    MAIN = auto()
    SUBAGENT = auto()
    SIDE_CALL = auto()


class Event(StrEnum):
    """What a trajectory counts, besides each `Reason` that a request ended on and each fork."""

    SAMPLING_OVERRIDDEN = auto()
    FIELD_PASSED_OVER = auto()
    TOOL_PASSED_OVER = auto()
    REQUEST_REFUSED = auto()
    REQUEST_RETRIED = auto()
    REPLY_UNDELIVERED = auto()
    ENGINE_RETRIED = auto()
    GENERATION_RESUMED = auto()
    GENERATION_RESTARTED = auto()
    VERSION_RESAMPLED = auto()
    VERSION_UNCERTAIN = auto()
    ROUTED_EXPERTS_MISSING = auto()
    REPETITION = auto()
    MALFORMED_CALL = auto()
    UNKNOWN_TOOL = auto()
    FOREIGN_CALL = auto()
    UNEXPECTED_STOP_TOKEN = auto()
    TEMPLATE_DRIFT = auto()
    RESULTS_LABELLED = auto()
    SYSTEM_MESSAGE_WRAPPED = auto()
