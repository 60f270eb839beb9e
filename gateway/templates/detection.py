"""Works out the facts of a template that no family recognises, by trying those of the known families on it."""

import re
from dataclasses import replace

from gateway.errors import InvalidRequest
from gateway.templates.families import FAMILIES, UNKNOWN_THINKING
from gateway.templates.family import Family, Tags
from gateway.templates.inputs import TemplateInputs
from gateway.templates.parsers.tagged import TaggedParser
from gateway.templates.renderer import Renderer
from gateway.templates.round_trip import THOUGHT, TOOL, misread_answer, misread_call, reasoned_answers
from gateway.templates.sandbox import Template

_TAG = r"(<[^<>\s]+>|\[[^\[\]\s]+\])"
_AROUND_THOUGHT = re.compile(rf"{_TAG}\s*{re.escape(THOUGHT)}\s*{_TAG}")


def detect_family(unknown: Family, template: Template, renderer: Renderer) -> Family:
    """Add to `unknown` the reasoning tags and the call syntax that read back what the template itself writes."""
    family = unknown
    if tags := _reasoning_tags(unknown, template, renderer):
        family = replace(unknown, name=UNKNOWN_THINKING.name, reasoning=tags)
    inputs = TemplateInputs((TOOL,))
    try:
        for candidate in _with_each_syntax(family):
            if not misread_call(candidate, renderer, inputs):
                return candidate
    except InvalidRequest:
        pass  # The template fails on tools.
    return family


def _reasoning_tags(unknown: Family, template: Template, renderer: Renderer) -> Tags | None:
    known = [family.reasoning for family in FAMILIES if family.reasoning and family.parser is TaggedParser]
    inputs = TemplateInputs()
    showing = [written for written in reasoned_answers(renderer, inputs) if THOUGHT in written.text]
    if not showing:  # Many templates print no reasoning, and name its closing tag only to cut it off.
        return next((tags for tags in known if tags[1] in template.source), None)
    around = _AROUND_THOUGHT.search(showing[0].before + showing[0].text)
    own = [(around[1], around[2])] if around else []
    for tags in dict.fromkeys(known + own):
        if not misread_answer(replace(unknown, reasoning=tags), renderer, inputs):
            return tags
    return None


def _with_each_syntax(family: Family) -> list[Family]:
    """A syntax that needs a parser of its own is tried with that parser, and the reasoning tags that go with it."""
    candidates = []
    for known in FAMILIES:
        if not known.calls:
            continue
        candidate = replace(family, name="detected", calls=known.calls)
        if known.parser is not TaggedParser:
            candidate = replace(
                candidate, parser=known.parser, reasoning=known.reasoning, before_answer=known.before_answer
            )
        if candidate.reasoning or not family.reasoning:
            candidates.append(candidate)
    return list(dict.fromkeys(candidates))
