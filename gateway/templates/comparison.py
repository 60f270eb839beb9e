"""Compares our first prompts with those of transformers, which loads the model's files for itself."""

from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gateway.templates.checks import Finding
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.templates.round_trip import OPENING, TOOL

_CHECK = "same as transformers"
_CONTEXT_CHARACTERS = 40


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
    for difference in differences:
        if difference:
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
    same = next((at for at, (one, other) in enumerate(zip(ours, theirs, strict=False)) if one != other), None)
    if same is None:
        same = min(len(ours), len(theirs))
    our_rest = model.vocabulary.decode(ours[same:])[:_CONTEXT_CHARACTERS]
    their_rest = tokenizer.decode(theirs[same:])[:_CONTEXT_CHARACTERS]
    return f"from token {same} on, its prompt has {their_rest!r} and ours {our_rest!r}"
