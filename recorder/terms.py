"""The names that a trajectory uses to explain itself."""

from enum import IntEnum, StrEnum, auto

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

    A group is given up when a member is deleted, or is lost with its owner; when its block ends before all members have
    begun; or when none is open, and none has joined or ended for their `idle_timeout`.

    Attributes:
        FILLING: Some of its members haven't ended, or haven't begun.
        COMPLETE: All of them have ended.
        INCOMPLETE: It was given up. Its survivors would be the quick ones, so it isn't trained.
    """

    FILLING = auto()
    COMPLETE = auto()
    INCOMPLETE = auto()


class Reason(StrEnum):
    """Why the gateway judged a session truncated or aborted.

    Attributes:
        MAX_TOKENS: The reply reached its limit.
        CONTEXT_OVERFLOW: The prompt left no room.
        LOOP: The loop guard stopped the reply.
        SESSION_LIMIT: The request or the session was over one of the gateway's limits.
        HANG_UP: The harness gave up, or the session was finished, while a healthy engine was sampling. It is no flaw of
            the policy's if the harness left before half the timeout that its SDK stated.
        MALFORMED_CALL: The agent failed after a call that can't be read, or that breaks its tool's schema.
        UNKNOWN_TOOL: It failed after a call to a tool that wasn't offered.
        INVALID_REQUEST: It failed after a 400.
        SESSION_BUSY: It failed after a 408, after a 503 for its own flood, or behind its own uploads.
        HANG_UP_WHILE_HELD: A request was given up in a pause, an outage, a queue, a repeated call or a frozen engine,
            or after a wait of which half was held, or a twentieth by the scheduler.
        ENGINE_FAILED: The engine refused the call, failed it several times, or stayed away past `--engine-patience`.
        HELPER_FAILED: A helper's own server gave no reply.
        BAD_EVIDENCE: The engine's answer failed its checks.
        GATEWAY_FAILED: The gateway failed, as on a full disk.
        GATEWAY_CRASHED: It crashed under a running agent, which never reached it again.
        GATEWAY_STOPPED: The same, for a clean stop.
        AGENT_FAILED: The agent ended on an error that the policy doesn't explain.
        OVERLOADED: The gateway had no room for another held request.
        MODEL_CHANGED: It came back with another tokenizer or template.
        TEMPLATE_DRIFT: The template drifted, in a session with `on_drift: "abort"`.
        NO_TRAINED_TOKENS: Nothing was sampled and delivered.
        EXPIRED: A created session idled past its `idle_timeout`.
        OWNER_LOST: The Recorder that opened it sent no heartbeat for 60 seconds, not counting the gateway's downtime.
        INTERRUPTED: The caller was interrupted.
    """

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
    """Why sampling ended: on a `stop` token or string, at its `length`, or in a `loop`."""

    STOP = auto()
    LENGTH = auto()
    LOOP = auto()


class Origin(StrEnum):
    """Why a turn began a stream instead of extending one.

    Attributes:
        FIRST: Its request was the session's first to be committed.
        NEW_CONVERSATION: It began another conversation, with no history.
        RESAMPLED: It equalled an earlier one.
        EDITED_REPLY: It replayed a reply with changes.
        DROPPED_REPLY: It went on without a reply that it had been given.
        CHANGED_MESSAGE: It changed a message that the model hadn't written.
        CHANGED_TOOLS: It offered other tools.
        TEMPLATE_HISTORY: The template dropped earlier reasoning, or `chat_template_kwargs` changed its opening.
        COMPACTION: It left too little room, in a session with `compaction`.
        SAMPLED_PLACEHOLDER: It brought the first image, after the policy had sampled an image's placeholder as text.
    """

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
    """Whose conversation a turn belongs to. The header `X-Tokentape-Purpose` can name any of the first three.

    Attributes:
        MAIN: The agent's own.
        SUBAGENT: Its request has `x-openai-subagent`, `x-codex-parent-thread-id`, `x-claude-code-agent-id` or
            `x-parent-session-id`.
        SIDE_CALL: A title or a summary, which never truncates the session. Its `x-codex-turn-metadata` has a
            `request_kind` other than `turn`, its `x-claude-code-request-class` is `compaction` or `auxiliary`, or it
            has no tools and replays no reply in a session that otherwise offers tools.
        HELPER: A judge's or a simulated user's. It has mask 0, and is in no export or trainer's row.
    """

    MAIN = auto()
    SUBAGENT = auto()
    SIDE_CALL = auto()
    HELPER = auto()


BESIDE_THE_CONVERSATION = (Purpose.SIDE_CALL, Purpose.HELPER)


class Event(StrEnum):
    """What a trajectory counts, besides each `Reason` that a request ended on, and each fork as `fork_<origin>`.

    Attributes:
        SAMPLING_OVERRIDDEN: Sampling values of the harness's that weren't used.
        FIELD_PASSED_OVER: Request fields without effect.
        TOOL_PASSED_OVER: Hosted tools, such as web search.
        IMAGE_PASSED_OVER: Images that became a note: corrupt ones, those given by URL or over a limit, those where the
            template prints none, and those that the model or the engine doesn't take.
        ATTACHMENT_PASSED_OVER: PDFs, other files, audio and video, which became a note.
        REQUEST_REFUSED: Invalid requests, and those that met the session's own flood.
        REQUEST_RETRIED: Retries that were given an earlier request's reply.
        REPLY_UNDELIVERED: Turns that were committed and never reached the harness.
        WAITED_FOR_CACHE: Requests that the scheduler held, and a start that it put off.
        ENGINE_RETRIED: Engine calls that were repeated after a passing fault.
        GENERATION_RESUMED: Aborts by the engine, after which the reply went on.
        GENERATION_RESTARTED: Those after which it was sampled again whole.
        VERSION_RESAMPLED: Replies sampled again for `on_version_change`, or because they read an older cache.
        PLACEHOLDER_RESAMPLED: Replies sampled again for an image's placeholder, since a router dropped the ban on it.
        VERSION_UNCERTAIN: Turns that were kept although the version changed at an unknown token.
        ROUTED_EXPERTS_MISSING: Turns with a gap in their routed experts.
        REPETITION: Turns of 32 tokens or more in which under 30% of the last 512 tokens' 4-grams are distinct.
        MALFORMED_CALL: Broken, cut-off or untagged calls, and calls in the reasoning alone. They came back as text.
        UNKNOWN_TOOL: Calls to a tool that wasn't offered. They are passed on as calls.
        FOREIGN_CALL: Replies with a call in another family's syntax, which came back as text.
        FORCED_TOOL_NOT_CALLED: Under `forced_tools: "auto"`, replies that didn't make the call that was forced.
        EDIT_IGNORED: Under `on_edit: "ignore"`, requests that went on in their stream despite an edit.
        CALL_REWRITTEN: Calls replayed under their id with another name or other arguments. The model sees its own.
        UNEXPECTED_STOP_TOKEN: Turns that the template closes with another token than the one sampled. Both stay.
        TEMPLATE_DRIFT: Turns that the template would render otherwise, given the whole history. They are still exact.
        RESULTS_LABELLED: Runs of tool results that weren't one for each call, and got lines that name their calls.
        SYSTEM_MESSAGE_WRAPPED: System messages that had to be sent as the user's.
        PROMPT_REWRITTEN: Prompts whose messages or tools had to be changed for the template in another way.
    """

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


class TokenKind(IntEnum):
    """What a token is part of, as `Stream.kinds` numbers it.

    Attributes:
        UNKNOWN: Its turn was recorded by 0.2.0 or before.
        SYSTEM: The text of a system message.
        USER: The text or an image of a user's message.
        TOOL_RESULT: The text or an image of a tool's result.
        TEMPLATE: What the chat template wrote around the messages, including its description of the tools.
        REASONING: A reply's reasoning. A sampled token is never `TEMPLATE`, so the tags of a sampled part belong to it.
        ANSWER: A reply's text. The stop token belongs to a reply's last part.
        CALL: A reply's calls, from the first on.
    """

    UNKNOWN = 0
    SYSTEM = 1
    USER = 2
    TOOL_RESULT = 3
    TEMPLATE = 4
    REASONING = 5
    ANSWER = 6
    CALL = 7
