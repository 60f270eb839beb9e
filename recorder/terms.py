"""The names that a trajectory uses to explain itself. `docs/data.md` describes each."""

from enum import StrEnum, auto

DEFAULT_POLICY = "default"
"""The policy of the sessions, feeds and engines that name none."""


class Outcome(StrEnum):
    """How a session ended, if it has. Each member equals its name in lower case.

    Attributes:
        OPEN: The session hasn't been finished yet.
        COMPLETED: The episode came to its own end.
        TRUNCATED: The policy ran into a limit. The session is still scored and trained.
        ABORTED: Something other than the policy failed. The session is never trained, and moves no group's baseline.
    """

    OPEN = auto()
    COMPLETED = auto()
    TRUNCATED = auto()
    ABORTED = auto()


class Split(StrEnum):
    """What a session is for. One for evaluation is reported and viewed, but exported only when it is asked for."""

    TRAIN = auto()
    EVAL = auto()


class GroupState(StrEnum):
    """How a group of a declared size stands.

    Attributes:
        FILLING: Some of its members haven't ended, or haven't begun.
        COMPLETE: All of them have ended.
        INCOMPLETE: It was given up. Its survivors would be the quick ones, so it isn't trained.
    """

    FILLING = auto()
    COMPLETE = auto()
    INCOMPLETE = auto()


class Reason(StrEnum):
    """Why the gateway judged a session truncated or aborted."""

    MAX_TOKENS = auto()
    CONTEXT_OVERFLOW = auto()
    LOOP = auto()
    SESSION_LIMIT = auto()
    HANG_UP = auto()
    MALFORMED_CALL = auto()
    UNKNOWN_TOOL = auto()
    INVALID_REQUEST = auto()
    SESSION_BUSY = auto()

    HANG_UP_WHILE_HELD = auto()
    ENGINE_FAILED = auto()
    HELPER_FAILED = auto()
    BAD_EVIDENCE = auto()
    GATEWAY_FAILED = auto()
    GATEWAY_CRASHED = auto()
    GATEWAY_STOPPED = auto()
    AGENT_FAILED = auto()
    OVERLOADED = auto()
    MODEL_CHANGED = auto()
    TEMPLATE_DRIFT = auto()
    NO_TRAINED_TOKENS = auto()
    EXPIRED = auto()
    OWNER_LOST = auto()
    INTERRUPTED = auto()

    @property
    def outcome(self) -> Outcome:
        """The outcome of a session that ends for this reason: truncated if the policy caused it, or else aborted."""
        if self in _CAUSED_BY_THE_POLICY:
            return Outcome.TRUNCATED
        return Outcome.ABORTED


_CAUSED_BY_THE_POLICY = (
    Reason.MAX_TOKENS,
    Reason.CONTEXT_OVERFLOW,
    Reason.LOOP,
    Reason.SESSION_LIMIT,
    Reason.HANG_UP,
    Reason.MALFORMED_CALL,
    Reason.UNKNOWN_TOOL,
    Reason.INVALID_REQUEST,
    Reason.SESSION_BUSY,
)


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
    SAMPLED_PLACEHOLDER = auto()


class Purpose(StrEnum):
    """Whose conversation a turn belongs to."""

    MAIN = auto()
    SUBAGENT = auto()
    SIDE_CALL = auto()
    HELPER = auto()


BESIDE_THE_CONVERSATION = (Purpose.SIDE_CALL, Purpose.HELPER)


class Event(StrEnum):
    """What a trajectory counts, besides each `Reason` that a request ended on and each fork."""

    SAMPLING_OVERRIDDEN = auto()
    FIELD_PASSED_OVER = auto()
    TOOL_PASSED_OVER = auto()
    IMAGE_PASSED_OVER = auto()
    ATTACHMENT_PASSED_OVER = auto()
    REQUEST_REFUSED = auto()
    REQUEST_RETRIED = auto()
    REPLY_UNDELIVERED = auto()
    WAITED_FOR_CACHE = auto()
    ENGINE_RETRIED = auto()
    GENERATION_RESUMED = auto()
    GENERATION_RESTARTED = auto()
    VERSION_RESAMPLED = auto()
    PLACEHOLDER_RESAMPLED = auto()
    VERSION_UNCERTAIN = auto()
    ROUTED_EXPERTS_MISSING = auto()
    REPETITION = auto()
    MALFORMED_CALL = auto()
    UNKNOWN_TOOL = auto()
    FOREIGN_CALL = auto()
    FORCED_TOOL_NOT_CALLED = auto()
    EDIT_IGNORED = auto()
    CALL_REWRITTEN = auto()
    UNEXPECTED_STOP_TOKEN = auto()
    TEMPLATE_DRIFT = auto()
    RESULTS_LABELLED = auto()
    SYSTEM_MESSAGE_WRAPPED = auto()
    PROMPT_REWRITTEN = auto()
