"""The prompt for a request: the stream that it continues, and the ids that it adds. Only new messages are encoded."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import msgspec

from gateway.errors import ContextOverflow, InvalidRequest
from gateway.scheduler.policy import Policy
from gateway.sessions.matching import Match, same_tools
from gateway.sessions.open_session import OpenSession
from gateway.sessions.replay import in_call_order
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.turn.images import shows_too_much, with_image_runs, within_the_engines_means, would_misplace_an_image
from gateway.turn.seams import Prefill, Seam, prefill_of, render_prefilled, whole_conversation
from recorder.messages import Message, Tool
from recorder.terms import Event, Origin
from recorder.tree import shown_messages
from recorder.turn import Context, TokenIds, Turn

_BYTES_WORTH_A_THREAD = 30_000
_CHARACTERS_A_TOKEN = 6  # More than ordinary text has, so that a prompt which fits is seldom encoded twice.
_SLICE = 1 << 16
_TOKENS_LOST_TO_A_CUT = 64


@dataclass(frozen=True, slots=True)
class Prompt:
    """What the model reads before a reply: the recorded turns in `path`, and then `context`."""

    path: Sequence[Turn]
    context: Context
    origin: Origin | None = None
    """Set when the gateway itself chose to begin a stream."""
    events: Counter[str] = field(default_factory=Counter)
    """What the rendering noticed. It is counted only if the prompt is used."""
    prefill: Prefill | None = None
    """Set when the prompt ends inside the reply."""
    template_args: Mapping[str, Any] = field(default_factory=dict)

    @property
    def parent(self) -> Turn | None:
        """The turn that the reply will follow. None if the reply begins a stream."""
        return self.path[-1] if self.path else None

    @property
    def length(self) -> int:
        """The number of tokens, history included."""
        recorded = self.parent.end if self.parent else 0
        return recorded + len(self.context.token_ids)

    @property
    def drifts(self) -> bool:
        """Whether the template, given the whole history, would have written something else."""
        return bool(self.events[Event.TEMPLATE_DRIFT])


async def render_prompt(policy: Policy, session: OpenSession, match: Match, inputs: TemplateInputs) -> Prompt:
    """The prompt for a matched request: a splice onto its stream, or the opening of a new one."""
    if would_misplace_an_image(policy.model, match.path, match.new):
        return await _rendered_again(policy, session, match, inputs, Origin.SAMPLED_PLACEHOLDER)
    if not match.path:
        earlier = recorded_root(policy.model, session, match, inputs)
        return earlier or await new_root(policy, session, match, match.new, inputs)
    if _must_render_again(policy.model, session, match, inputs):
        return await _rendered_again(policy, session, match, inputs, Origin.TEMPLATE_HISTORY)
    seam = Seam(policy.model, match.path, match.new, match.extends_reply, match.prefill)
    if seam.reopens_reasoning:
        return await _rendered_again(policy, session, match, inputs, Origin.EDITED_REPLY)
    return await splice(policy, session, seam, inputs)


def recorded_root(model: ChatModel, session: OpenSession, match: Match, inputs: TemplateInputs) -> Prompt | None:
    """The prompt of a root that already stands for this very conversation, if there is one."""
    conversation = in_call_order(match.conversation)
    prefill = prefill_of(model, match.prefill) if match.prefill else None
    for root in session.tree.roots(match.is_helpers):
        if not _stands_for(root, conversation) or not same_tools(root.context.tools, inputs.tools):
            continue
        if _was_rendered_alike(session, root, inputs, prefill):
            origin = root.origin if match.path else None
            return Prompt((), root.context, origin, Counter(), prefill, inputs.arguments)
    return None


async def new_root(
    policy: Policy,
    session: OpenSession,
    match: Match,
    messages: Sequence[Message],
    inputs: TemplateInputs,
    origin: Origin | None = None,
) -> Prompt:
    """The opening of a stream, in which the model is shown `messages` in place of the request's conversation."""
    events: Counter[str] = Counter()
    model = policy.model
    shown = within_the_engines_means(session.images, (), messages, events)
    is_prefilled = match.is_prefilled and shown[-1].role == "assistant"
    prefill = prefill_of(model, shown[-1]) if is_prefilled else None

    def render() -> TokenIds:
        opening = partial(model.renderer.opening, inputs=inputs, events=events)
        return _encode(policy, render_prefilled(model, shown, opening) if is_prefilled else opening(shown))

    context = Context(
        id=secrets.token_hex(6),
        token_ids=await _rendered(policy, shown, inputs.tools, render),
        replayed=in_call_order(match.conversation),
        tools=tuple(inputs.tools),
        rewritten=shown if origin or shown != tuple(messages) else None,
    )
    return Prompt((), with_image_runs(policy.model, context, 0), origin, events, prefill, inputs.arguments)


async def splice(policy: Policy, session: OpenSession, seam: Seam, inputs: TemplateInputs) -> Prompt:
    """The recorded turns before a seam, followed by its messages."""
    path = seam.path
    new = seam.new
    prefill = seam.prefill
    events: Counter[str] = Counter()
    for sibling in session.tree.children(path[-1]):
        if _stands_for(sibling, new) and _was_rendered_alike(session, sibling, inputs, prefill):
            if Event.TEMPLATE_DRIFT in sibling.provenance:
                events[Event.TEMPLATE_DRIFT] += 1
            return Prompt(path, sibling.context, None, events, prefill, inputs.arguments)

    seam = replace(seam, new=within_the_engines_means(session.images, path, new, events))
    inputs = policy.model.renderer.for_seam(new, replace(inputs, tools=path[0].context.tools))
    token_ids = await _rendered(policy, new, inputs.tools, lambda: seam.ids(inputs, partial(_encode, policy), events))
    context = Context(secrets.token_hex(6), token_ids, new, rewritten=None if seam.new == new else seam.new)
    return Prompt(path, with_image_runs(policy.model, context, path[-1].end), None, events, prefill, inputs.arguments)


async def _rendered_again(
    policy: Policy, session: OpenSession, match: Match, inputs: TemplateInputs, origin: Origin
) -> Prompt:
    """A new stream with the same conversation, encoded from its text. A placeholder that was sampled is plain text."""
    if earlier := recorded_root(policy.model, session, match, inputs):
        return earlier
    conversation = whole_conversation(policy.model, match, as_shown=True)
    return await new_root(policy, session, match, conversation, inputs, origin)


def _stands_for(turn: Turn, messages: tuple[Message, ...]) -> bool:
    """Tuples are compared item by item even if their lengths differ, and many siblings may begin alike."""
    return len(turn.context.replayed) == len(messages) and turn.context.replayed == messages


def _was_rendered_alike(session: OpenSession, turn: Turn, inputs: TemplateInputs, prefill: Prefill | None) -> bool:
    """Whether a turn's context can serve again for the same messages."""
    if shows_too_much(session, turn):
        return False
    return _arguments_of(session, turn) == inputs.arguments and turn.provenance.get("prefill") == prefill


def _arguments_of(session: OpenSession, turn: Turn) -> Any:
    return turn.provenance.get("template_args", session.options.template_args)


def _must_render_again(model: ChatModel, session: OpenSession, match: Match, inputs: TemplateInputs) -> bool:
    """Whether the template would now write the history otherwise, in a way that the request or the session wants."""
    first_arguments = _arguments_of(session, match.path[0])
    if first_arguments != inputs.arguments:
        first_inputs = replace(inputs, arguments=first_arguments)
        if _preamble(model, first_inputs) != _preamble(model, inputs):
            return True
    return _must_drop_reasoning(model, session, match, inputs)


def _preamble(model: ChatModel, inputs: TemplateInputs) -> str:
    """What the template writes before the first message."""
    first = Message("user", "u2u")
    return model.renderer.opening([first], inputs, Counter()).rpartition(first.text)[0]


def _must_drop_reasoning(model: ChatModel, session: OpenSession, match: Match, inputs: TemplateInputs) -> bool:
    """Whether the session follows its template's history, and the template would now drop earlier reasoning."""
    if session.options.history != "template":
        return False
    if not any(turn.reply.reasoning for turn in match.path):
        return False
    return not model.renderer.keeps_reasoning(shown_messages(match.path), match.new, inputs)


async def _rendered(
    policy: Policy, messages: Sequence[Message], tools: Sequence[Tool], render: Callable[[], TokenIds]
) -> TokenIds:
    """Long work goes to a thread. There the messages are measured first, since rendering copies them."""

    def measure_and_render() -> TokenIds:
        _refuse_if_far_too_long(policy, "".join(message.text for message in messages))
        return render()

    if len(msgspec.json.encode((messages, tools))) < _BYTES_WORTH_A_THREAD:
        return render()
    return await asyncio.to_thread(measure_and_render)


def _encode(policy: Policy, text: str) -> TokenIds:
    _refuse_if_far_too_long(policy, text)
    token_ids = policy.model.vocabulary.encode(text)
    if token_ids.max(initial=0) >= policy.model.vocabulary.size:  # Such an id would take an SGLang server down.
        raise InvalidRequest(f"The messages spell token {token_ids.max()}, which the model has no embedding for.")
    return token_ids


def _refuse_if_far_too_long(policy: Policy, text: str) -> None:
    """Count slice by slice, and stop once the text is sure not to fit. The error's count is then an estimate."""
    context_length = policy.context_length
    if len(text) <= max(_SLICE, context_length * _CHARACTERS_A_TOKEN):
        return
    encode = lru_cache(maxsize=8)(policy.model.vocabulary.encode)  # The slices of a long run are mostly equal.
    tokens = 0
    for start in range(0, len(text), _SLICE):
        end = start + _SLICE
        tokens += len(encode(text[start:end])) - _TOKENS_LOST_TO_A_CUT
        if tokens > context_length:
            estimate = max(tokens, tokens * len(text) // end)
            raise ContextOverflow.of(estimate, context_length)
