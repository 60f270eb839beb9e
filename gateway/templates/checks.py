"""Tests the renderer and the parser against a model's own template, on made-up conversations."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from gateway.errors import InvalidRequest
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.round_trip import OPENING, TOOL, calling, misread_answer, misread_call, shared_length
from gateway.templates.vocabulary import unguarded
from recorder.messages import Message, Tool
from recorder.terms import Event

_CHECK = "same as transformers"
_CONTEXT_CHARACTERS = 40


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one check."""

    check: str
    """The check's name."""
    status: Literal["ok", "failed", "skipped"]
    detail: str
    """What was seen. For a failure, it says what went wrong and what to do."""


class _Mismatch(Exception):
    """Raised by a check that fails. The message says what differed."""


PLAIN_CHAT = ("first prompt", "user turn", "cut turn")
"""The checks that a model can't be served without."""

_ADVICE = "Give the right --family, or a mended template with --chat-template."
_ODD_TOOL = Tool("odd", None, {"properties": {"a": True, "b": {"enum": [1, 2], "default": 1}}})
_REPLY_END_CHARACTERS = 100  # A reply's text has to lie within this distance before the seam.


def check_template(model: ChatModel) -> Iterator[Finding]:
    """Run every check that applies to the model's family, and yield a finding for each."""
    if model.family.calls:
        inputs = TemplateInputs((TOOL,))
        past = [*OPENING, calling(model.family, 0), _result(0)]
    else:
        inputs = TemplateInputs()
        past = [*OPENING, Message("assistant", "Which note?"), Message("user", "Any note.")]

    def seam_after(check: str, reply: Message, *new: Message) -> Finding:
        return _attempt(check, lambda: _check_seam(model, inputs, [*past, reply], list(new)))

    answer = Message("assistant", "It is noted.")
    yield _attempt("family", lambda: _check_family(model, inputs))
    yield _attempt("first prompt", lambda: _check_opening(model, inputs))
    yield seam_after("user turn", answer, Message("user", "Another one."))
    yield seam_after("cut turn", Message("assistant", "It is no"), Message("user", "Continue."))
    yield seam_after("late system message", answer, Message("system", "Time is short."), Message("user", "Finish up."))
    yield _attempt("odd requests", lambda: _check_odd_requests(model, inputs))
    if not model.family.calls:
        detail = "Its calls are in no syntax that Tokentape reads, so tools are refused. Give a --family that has one."
        yield Finding("tool calls", "failed", detail)
        return
    yield seam_after("tool result", calling(model.family, 1), _result(1))
    if prints_whole(model, calling(model.family, 1, 2)):
        yield seam_after("parallel results", calling(model.family, 1, 2), _result(1), _result(2))
    else:
        yield Finding("parallel results", "skipped", "This template has one call in a reply.")
    yield _attempt("call parsed back", lambda: _check_call(model, inputs))


def _attempt(check: str, run: Callable[[], str]) -> Finding:
    """Run the check named `check`. `run` returns the detail of a pass, and raises `_Mismatch` on a failure."""
    try:
        return Finding(check, "ok", run())
    except (_Mismatch, InvalidRequest) as failure:
        return Finding(check, "failed", f"{str(failure).rstrip('.')}. {_ADVICE}")


def prints_whole(model: ChatModel, reply: Message) -> bool:
    """Tell whether the template prints a reply with calls as one, or whether it has to be split."""
    results = [Message("tool", "Done.", call_id=call.id) for call in reply.calls]
    try:
        fitted = model.renderer.fitted([*OPENING, reply, *results], TemplateInputs((TOOL,)))
    except InvalidRequest:
        return False
    return sum(message.role == "assistant" for message in fitted) == 1


def _result(number: int) -> Message:
    return Message("tool", f"Note {number} is saved.", call_id=f"call0000{number}")


def _check_opening(model: ChatModel, inputs: TemplateInputs) -> str:
    token_ids = model.vocabulary.encode(model.renderer.opening(OPENING, inputs, Counter()))
    text = model.vocabulary.decode(token_ids.tolist())
    expected = [message.text for message in OPENING] + [tool.name for tool in inputs.tools]
    for wanted in expected:
        if wanted not in text:
            raise _Mismatch(f"{wanted!r} doesn't reach the model")
    covered = "every message and tool" if inputs.tools else "every message"
    return f"{len(token_ids)} tokens, with {covered}"


def _check_seam(model: ChatModel, inputs: TemplateInputs, history: list[Message], new: list[Message]) -> str:
    events: Counter[str] = Counter()
    seam = model.renderer.seam(history, new, inputs, events)
    full = model.renderer.opening(history + new, inputs, Counter())
    seam_ids = model.vocabulary.encode(seam).tolist()
    full_ids = model.vocabulary.encode(full).tolist()
    if full_ids[-len(seam_ids) :] != seam_ids:
        raise _Mismatch(
            f"The splice adds {unguarded(seam)!r}, and a full render ends {unguarded(full[-len(seam) :])!r}"
        )
    for message in new:
        if message.text not in seam:
            raise _Mismatch(f"The template drops or moves {message.text!r}")
    before_seam = full[: -len(seam)]
    if history[-1].text not in before_seam[-_REPLY_END_CHARACTERS:]:
        raise _Mismatch("The seam doesn't begin where the reply ends")
    detail = f"{len(seam_ids)} tokens, equal to a full render"
    if events[Event.SYSTEM_MESSAGE_WRAPPED]:
        detail += ", sent as the user's since the template has no place for it"
    return detail


def _check_odd_requests(model: ChatModel, inputs: TemplateInputs) -> str:
    """Any request can be rewritten into the plainest form, so a template that prints this one prints them all."""
    odd = [Message("assistant", "Hello."), _result(3), Message("system", "Time is short."), Message("user", "")]
    odd += [calling(model.family, 1, 2), Message("assistant", "Well?")]
    offers = [TemplateInputs(), TemplateInputs((_ODD_TOOL,))] if inputs.tools else [inputs]
    for offer in offers:
        opening = model.renderer.opening(odd, offer, Counter())
        seam = model.renderer.seam([*OPENING, Message("assistant", "It is noted.")], odd, offer, Counter())
        for message in odd:
            if message.text not in opening or message.text not in seam:
                raise _Mismatch(f"The template drops {message.text!r}")
    return "messages in any order, and tools with any schema, reach the model"


def _check_family(model: ChatModel, inputs: TemplateInputs) -> str:
    if problem := misread_answer(model.family, model.renderer, inputs):
        raise _Mismatch(problem)
    if not model.family.calls:
        return f"{model.family.name}: it serves plain chat only, since its way of calling tools is unknown"
    if not model.caller.describes_tools:
        return f"{model.family.name}: the template describes no tools, so Tokentape does, and asks for calls as JSON"
    return f"{model.family.name}: calls are parsed"


def _check_call(model: ChatModel, inputs: TemplateInputs) -> str:
    if problem := misread_call(model.family, model.renderer, inputs):
        raise _Mismatch(problem)
    return "the name, the types and the whitespace survive"


def compare_with_transformers(model: ChatModel, template_file: Path | None = None) -> Finding:
    """Check that a first prompt, with tools and without, has the ids that a trainer gets from `apply_chat_template`.

    Args:
        model: The model as the gateway loaded it.
        template_file: The file that replaces the model's own template, if one does. transformers is given it too.
    """
    if not find_spec("transformers"):
        return Finding(_CHECK, "skipped", "transformers isn't installed.")
    # Where the gateway adds tools to a template, the model's own has no prompt with tools to compare.
    is_extended = model.family.tool_template is not None and model.template.source != model.files.template
    offers = [TemplateInputs()]
    if model.family.calls and model.caller.describes_tools and not is_extended:
        offers.append(TemplateInputs((TOOL,)))
    try:
        tokenizer = _their_tokenizer(model.files.name, template_file)
        differences = [_difference(model, tokenizer, inputs) for inputs in offers]
    except Exception as error:  # It has many ways of not loading a tokenizer.
        cause = str(error).strip().partition("\n")[0]
        return Finding(_CHECK, "skipped", f"It can't render this model: {cause}")
    if difference := next(filter(None, differences), None):
        advice = "Save the tokenizer again with save_pretrained, and give that folder as --model."
        return Finding(_CHECK, "failed", f"apply_chat_template gives other ids: {difference}. {advice}")
    detail = "apply_chat_template gives the same first prompt"
    if is_extended:
        detail += " without tools. With tools it needs the template that the store keeps"
    return Finding(_CHECK, "ok", detail)


def _their_tokenizer(name: str, template_file: Path | None) -> Any:
    from transformers import AutoTokenizer, ProcessorMixin

    tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if template_file:
        tokenizer.chat_template = template_file.read_text(encoding="utf-8-sig")
    elif tokenizer.chat_template is None:
        processor_config, _ = ProcessorMixin.get_processor_dict(name)
        tokenizer.chat_template = processor_config.get("chat_template")
    return tokenizer


def _difference(model: ChatModel, tokenizer: Any, inputs: TemplateInputs) -> str | None:
    """Say where the two prompts first differ, if they do."""
    ours = model.vocabulary.encode(model.renderer.opening(OPENING, inputs, Counter())).tolist()
    if not inputs.tools and isinstance(tokenizer.chat_template, dict) and "default" not in tokenizer.chat_template:
        return None
    variables = model.caller.variables(model.renderer.fitted(OPENING, inputs), inputs)
    theirs = tokenizer.apply_chat_template(variables.pop("messages"), return_dict=False, **variables)
    if ours == theirs:
        return None
    same = shared_length(ours, theirs)
    our_rest = model.vocabulary.decode(ours[same:])[:_CONTEXT_CHARACTERS]
    their_rest = tokenizer.decode(theirs[same:])[:_CONTEXT_CHARACTERS]
    return f"from token {same} on, its prompt has {their_rest!r} and ours {our_rest!r}"
