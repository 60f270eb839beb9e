"""The prompt for a request: the stream that it continues, and the ids that it adds. Only new messages are encoded."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec

from gateway.errors import ContextOverflow, InvalidRequest
from gateway.policy.policy import Policy
from gateway.sessions.matching import Match
from gateway.sessions.open_session import OpenSession
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from recorder.messages import Message, Tool
from recorder.terms import Event, Origin
from recorder.tree import path_messages
from recorder.turn import Context, TokenIds, Turn

_BYTES_WORTH_A_THREAD = 30_000
_CHARACTERS_A_TOKEN = 6  # More than ordinary text has, so that a prompt which fits is seldom encoded twice.
_SLICE = 1 << 16
_TOKENS_LOST_TO_A_CUT = 64


@dataclass(frozen=True, slots=True)
class Prompt:
    path: Sequence[Turn]
    context: Context
    origin: Origin | None = None
    """Set when the gateway itself chose to begin a stream."""
    events: Counter[str] = field(default_factory=Counter)
    """What there was to count in the rendering. It is counted if the prompt is used."""

    @property
    def parent(self) -> Turn | None:
        return self.path[-1] if self.path else None

    @property
    def length(self) -> int:
        return (self.path[-1].end if self.path else 0) + len(self.context.token_ids)

    @property
    def drifts(self) -> bool:
        return bool(self.events[Event.TEMPLATE_DRIFT])


async def prompt_for(policy: Policy, session: OpenSession, match: Match, inputs: TemplateInputs) -> Prompt:
    if not match.path:
        return recorded_root(session, match, inputs) or await new_root(policy, match, match.new, inputs)
    if (
        session.options.history == "template"
        and any(turn.reply.reasoning for turn in match.path)
        and not policy.model.renderer.keeps_reasoning(path_messages(match.path), match.new, inputs)
    ):
        shown = [*path_messages(match.path), *match.new]
        return recorded_root(session, match, inputs) or await new_root(
            policy, match, shown, inputs, Origin.TEMPLATE_HISTORY
        )
    return await splice(policy, session, match.path, match.new, inputs)


def recorded_root(session: OpenSession, match: Match, inputs: TemplateInputs) -> Prompt | None:
    """The prompt of a root that already stands for this very conversation."""
    for root in session.tree.children(None):
        if (root.context.replayed, root.context.tools) == (match.conversation, inputs.tools):
            return Prompt((), root.context, root.origin if match.path else None)
    return None


async def new_root(
    policy: Policy, match: Match, shown: Sequence[Message], inputs: TemplateInputs, origin: Origin | None = None
) -> Prompt:
    """The model is shown `shown`. The root keeps the request's whole conversation, which later requests replay."""
    events: Counter[str] = Counter()
    token_ids = await _rendered(
        policy, shown, inputs.tools, lambda: _encode(policy, policy.model.renderer.opening(shown, inputs, events))
    )
    return Prompt((), Context(secrets.token_hex(6), token_ids, match.conversation, tuple(inputs.tools)), origin, events)


async def splice(
    policy: Policy, session: OpenSession, path: Sequence[Turn], new: tuple[Message, ...], inputs: TemplateInputs
) -> Prompt:
    events: Counter[str] = Counter()
    for sibling in session.tree.children(path[-1]):
        if sibling.context.replayed == new:
            events[Event.TEMPLATE_DRIFT] += Event.TEMPLATE_DRIFT in sibling.provenance
            return Prompt(path, sibling.context, None, events)
    inputs = policy.model.renderer.for_seam(new, inputs)
    token_ids = await _rendered(policy, new, inputs.tools, lambda: _seam_ids(policy, path, new, inputs, events))
    return Prompt(path, Context(secrets.token_hex(6), token_ids, new), None, events)


async def _rendered(
    policy: Policy, messages: Sequence[Message], tools: Sequence[Tool], work: Callable[[], TokenIds]
) -> TokenIds:
    """Long work goes to a thread. There the messages are measured first, since rendering copies them."""

    def measured() -> TokenIds:
        _refuse_if_far_too_long(policy, "".join(message.text for message in messages))
        return work()

    if len(msgspec.json.encode((messages, tools))) < _BYTES_WORTH_A_THREAD:
        return work()
    return await asyncio.to_thread(measured)


def _encode(policy: Policy, text: str) -> TokenIds:
    _refuse_if_far_too_long(policy, text)
    token_ids = policy.model.vocabulary.encode(text)
    if token_ids.max(initial=0) >= policy.model.vocabulary.size:  # Such an id would take an SGLang server down.
        raise InvalidRequest(f"The messages spell token {token_ids.max()}, which the model has no embedding for.")
    return token_ids


def _refuse_if_far_too_long(policy: Policy, text: str) -> None:
    """Counts slice by slice, and stops once the text is sure not to fit. The error's count is then an estimate."""
    context, tokens = policy.context_length, 0
    if len(text) > max(_SLICE, context * _CHARACTERS_A_TOKEN):
        for start in range(0, len(text), _SLICE):
            tokens += len(policy.model.vocabulary.encode(text[start : start + _SLICE])) - _TOKENS_LOST_TO_A_CUT
            if tokens > context:
                raise ContextOverflow.of(max(tokens, tokens * len(text) // (start + _SLICE)), context)


def _seam_ids(
    policy: Policy, path: Sequence[Turn], new: Sequence[Message], inputs: TemplateInputs, events: Counter[str]
) -> TokenIds:
    model, history, last_sampled = policy.model, path_messages(path), int(path[-1].token_ids[-1])
    seam = model.renderer.seam(history, new, inputs, events)
    events[Event.TEMPLATE_DRIFT] += model.renderer.drifts(history, new, seam, inputs)
    if last_sampled not in model.stop_ids and not seam.startswith(end := _missing_reasoning_end(model, path[-1])):
        seam = end + seam
    # The closer is encoded even when it is dropped, or some vocabularies would start what follows with a space.
    token_ids = _encode(policy, seam)
    if token_ids[0] == last_sampled:
        return token_ids[1:]
    events[Event.UNEXPECTED_STOP_TOKEN] += last_sampled in model.stop_ids
    return token_ids


def _missing_reasoning_end(model: ChatModel, cut: Turn) -> str:
    if not model.family.reasoning:
        return ""
    begin, end = model.family.reasoning
    words = model.vocabulary.decode(cut.token_ids.tolist())
    began = model.opens_reasoning(cut.context.token_ids) or words.lstrip("\n").startswith(begin)
    return end if began and end not in words else ""
