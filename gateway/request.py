"""The one request and the one reply that every API is translated to and from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gateway import limits
from gateway.errors import InvalidRequest
from recorder.messages import Message, Schemas, Tool
from recorder.terms import FinishReason, Purpose


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    instructions: str | None = None
    """A system message that holds for this request alone, and goes before the history."""
    continues: str | None = None
    """The id of a reply whose history goes before `messages`."""

    sampling: dict[str, Any] = field(default_factory=dict)
    """The values that the harness sent, under the names that `Sampling` has for them."""
    n: int = 1
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    schema: dict[str, Any] | None = None
    """The JSON schema that the reply's text has to follow."""
    prefilled: bool = False
    """The last message is the start of the reply, not a reply of its own."""
    stream: bool = False
    logprobs: bool = False

    fields_passed_over: tuple[str, ...] = ()
    tools_passed_over: tuple[str, ...] = ()

    purpose: Purpose | None = None
    is_retry: bool = False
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
        offered = () if self.tool_choice == "none" else self.tools
        return {tool.name: tool.parameters for tool in offered if self.forced_tool in (None, tool.name)}


@dataclass(frozen=True, slots=True)
class Choice:
    message: Message
    finish_reason: FinishReason
    stop_string: str | None
    sampled_tokens: int
    reasoning_tokens: int
    logprobs: list[tuple[str, float]] | None
    """Each sampled token's text and logprob, if the request asked for them."""


@dataclass(frozen=True, slots=True)
class Reply:
    prompt_tokens: int
    choices: tuple[Choice, ...]


@dataclass(frozen=True, slots=True)
class ReplyHeader:
    """What is known of a reply before it is sampled."""

    id: str
    model: str
    created_at: int
