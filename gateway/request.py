"""The one request and the one reply that every API is translated to and from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gateway import limits
from gateway.errors import InvalidRequest
from recorder.messages import Message, Schemas, Tool
from recorder.terms import FinishReason, Purpose


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What a harness asks of the model, whichever API it spoke. Making one checks its size and its tool choice."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    instructions: str | None = None
    """A system message that holds for this request alone, and goes before the history."""
    continues: str | None = None
    """The id of a reply whose history goes before `messages`."""

    sampling: dict[str, Any] = field(default_factory=dict)
    """The values that the harness sent, under the names that `Sampling` has for them."""
    n: int = 1
    """How many choices to sample."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    """The name of the one tool that the reply has to call."""
    schema: dict[str, Any] | None = None
    """The JSON schema that the reply's text has to follow."""
    prefilled: bool = False
    """The last message is the start of the reply, not a reply of its own."""
    stream: bool = False
    logprobs: bool = False

    fields_passed_over: tuple[str, ...] = ()
    """The fields that the harness sent and that have no effect. The session counts them."""
    tools_passed_over: tuple[str, ...] = ()
    """The hosted tools, such as web search, that the model isn't offered. The session counts them too."""

    purpose: Purpose | None = None
    """Whose conversation this is, if the harness labelled it."""
    is_compaction: bool = False
    """The harness labelled it a request for a summary, which its main conversation waits for."""
    is_retry: bool = False
    """The harness says that it has sent this request before."""
    idempotency_key: str | None = None

    def __post_init__(self) -> None:
        limits.check_count(len(self.messages), limits.MESSAGES, "messages")
        limits.check_count(len(self.tools), limits.TOOLS, "tools")
        if not (self.messages or self.continues):
            raise InvalidRequest("The request has no messages.")
        if self.tool_choice == "required" and not self.schemas:
            raise InvalidRequest(f"tool_choice asks for {self.forced_tool or 'a tool'}, which `tools` doesn't offer.")

    @property
    def schemas(self) -> Schemas:
        """The tools that this reply may call."""
        if self.tool_choice == "none":
            return {}
        if self.forced_tool is None:
            return {tool.name: tool.parameters for tool in self.tools}
        return {tool.name: tool.parameters for tool in self.tools if tool.name == self.forced_tool}


@dataclass(frozen=True, slots=True)
class Choice:
    """One sampled message, with what an API needs to report how it ended and what it cost."""

    message: Message
    finish_reason: FinishReason
    stop_string: str | None
    sampled_tokens: int
    reasoning_tokens: int
    logprobs: list[tuple[str, float]] | None
    """Each sampled token's text and logprob, if the request asked for them."""


@dataclass(frozen=True, slots=True)
class Reply:
    """The answer to a request, which has `n` choices for the same prompt."""

    prompt_tokens: int
    choices: tuple[Choice, ...]


@dataclass(frozen=True, slots=True)
class ReplyHeader:
    """What is known of a reply before it is sampled."""

    id: str
    model: str
    created_at: int
