"""The one request and the one reply that every API is translated to and from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gateway import limits
from gateway.errors import InvalidRequest
from gateway.options import SUMMARY_PROMPT, Sampling
from recorder.messages import ImageFile, Message, Schemas, Tool, ToolForm
from recorder.terms import FinishReason, Purpose

ToolChoice = Literal["auto", "none", "required"]

_HANDOVER = "The conversation so far no longer fits. This is your own summary of it:\n\n{}\n\nCarry on from there."


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What a harness asks of the model, whichever API it spoke. Making one checks its size and its tool choice."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    deferred_tools: tuple[Tool, ...] = ()
    """Further tools that may be called. The model is shown each only in a result that refers to it."""
    tool_forms: dict[str, ToolForm] = field(default_factory=dict)
    """How the API knows each tool that isn't a plain function there, by the name that the model sees."""
    instructions: str | None = None
    """A system message that holds for this request alone, and goes before the history."""
    continues: str | None = None
    """The id of a reply whose history goes before `messages`."""

    sampling: dict[str, Any] = field(default_factory=dict)
    """The values that the harness sent, under the names that `Sampling` has for them."""
    n: int = 1
    """How many choices to sample."""
    tool_choice: ToolChoice = "auto"
    chosen_tools: tuple[str, ...] | None = None
    """The names of the only tools that the reply may call, if the harness chose some."""
    most_calls: int | None = None
    """How many of a reply's calls its API has room for."""
    schema: dict[str, Any] | None = None
    """The JSON schema that the reply's text has to follow."""
    prefilled: bool = False
    """The last message is the start of the reply, not a reply of its own."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, besides the session's."""
    stream: bool = False
    logprobs: bool = False
    token_ids: bool = False
    """The reply is to come with its ids, and with those of the prompt."""
    is_prewarm: bool = False
    """It only announces a prompt to the cache. Its reply is empty, and nothing is sampled or recorded."""

    fields_passed_over: tuple[str, ...] = ()
    """The fields that the harness sent and that have no effect. The session counts them."""
    tools_passed_over: tuple[str, ...] = ()
    """The hosted tools, such as web search, that the model isn't offered. The session counts them too."""
    notes: Mapping[str, int] = field(default_factory=dict)
    """How many attachments since the last reply became a note, by the event as which they are counted."""
    new_images: tuple[ImageFile, ...] = ()
    """The files that the store doesn't have yet. They stay in memory for as long as a request holds them."""

    model: str | None = None
    """The name that the harness asked for. It only tells a helper from the policy."""
    helper: str | None = None
    """That name, if it is a `--helper`, whose own server is to answer."""
    id_prefix: str | None = None
    """What the harness's API puts before the id of a reply."""
    purpose: Purpose | None = None
    """Whose conversation this is, if the harness labelled it or if it is a helper's."""
    is_presumed_helpers: bool = False
    """Its purpose is `helper` although no setting says so. It may be a stray."""
    is_compaction: bool = False
    """The harness labelled it a request for a summary, which its main conversation waits for."""
    is_retry: bool = False
    """The harness says that it has sent this request before."""
    idempotency_key: str | None = None
    timeout: float | None = None
    """How many seconds the harness says that it will wait."""

    def __post_init__(self) -> None:
        limits.check_count(len(self.messages), limits.MESSAGES, "messages")
        limits.check_count(len(self.tools) + len(self.deferred_tools), limits.TOOLS, "tools")
        if not (self.messages or self.continues or self.instructions):
            raise InvalidRequest("The request has no messages.")
        if self.tool_choice == "required" and not self.schemas:
            wanted = " or ".join(self.chosen_tools or ["a tool"])
            raise InvalidRequest(f"tool_choice asks for {wanted}, which `tools` doesn't offer.")
        if self.prefilled and (self.messages[-1].role != "assistant" or self.messages[-1].calls):
            raise InvalidRequest("A reply can be continued only from a last message of the assistant's, with no calls.")

    @property
    def is_helpers(self) -> bool:
        """Whether it comes from a helper, such as a judge or a simulated user, and not from the policy's harness."""
        return self.purpose is Purpose.HELPER

    @property
    def schemas(self) -> Schemas:
        """The tools that this reply may call."""
        if self.tool_choice == "none":
            return {}
        schemas = {tool.name: tool.parameters for tool in (*self.tools, *self.deferred_tools)}
        if self.chosen_tools is None:
            return schemas
        return {name: schemas[name] for name in self.chosen_tools if name in schemas}

    def without_tools(self, names: Collection[str]) -> "Request":
        """The request, in which these tools stay in the prompt and can no longer be called."""
        if not names:
            return self
        return replace(self, chosen_tools=tuple(name for name in self.schemas if name not in names))

    def for_a_summary(self, prompt: str | None = None) -> "Request":
        """The side call that asks for a summary of this conversation. With no tools, there is more room for it."""
        question = Message("user", prompt if prompt and prompt.strip() else SUMMARY_PROMPT)
        return replace(
            self,
            messages=(*self.messages, question),
            tools=(),
            deferred_tools=(),
            tool_choice="none",
            schema=None,
            prefilled=False,
            purpose=Purpose.SIDE_CALL,
            is_compaction=True,
        )


def summary_in(reply: Message) -> str:
    """The summary that a reply gives. One that was cut may have only its reasoning."""
    return reply.text.strip() or reply.reasoning


def handover(summary: str) -> Message:
    """The message that stands for a conversation after its compaction."""
    return Message("user", _HANDOVER.format(summary))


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
    token_ids: list[int] | None
    """The sampled ids, if the request asked for them."""


@dataclass(frozen=True, slots=True)
class Reply:
    """The answer to a request, which has `n` choices for the same prompt."""

    prompt_tokens: int
    cached_tokens: int
    """How many of those the engine said it had in its prefix cache."""
    choices: tuple[Choice, ...]
    prompt_token_ids: list[int] | None
    """The ids that the engine read, if the request asked for them."""


@dataclass(frozen=True, slots=True)
class ReplyHeader:
    """What is known of a reply before it is sampled."""

    id: str
    model: str
    created_at: int
    sampling: Sampling
