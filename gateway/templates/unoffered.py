"""Finds what looks like a call in a parsed reply, but wasn't offered to the harness as one."""

from gateway.templates.families import FAMILIES
from gateway.templates.family import Family
from gateway.templates.parsers.base import Parsed
from gateway.templates.parsers.lookalikes import looks_like_call
from recorder.messages import Schemas


def has_foreign_call(family: Family, parsed: Parsed, schemas: Schemas) -> bool:
    """Tell whether the reply's text holds a whole call in the syntax of a family other than `family`."""
    if not (schemas and parsed.text):
        return False
    for other in FAMILIES:
        syntax = other.calls
        if not syntax or syntax.opener not in parsed.text:
            continue
        if family.calls and syntax.pattern == family.calls.pattern:
            continue
        calls, _, _ = syntax.find(parsed.text, schemas)
        if calls:
            return True
    return False


def has_stray_call(parsed: Parsed, schemas: Schemas) -> bool:
    """Tell whether the reply holds a call that no parser would notice, such as one without its opening tag.

    A call in the reasoning counts only if the reply makes none, since models often draft a call before they make it.
    """
    if not schemas:
        return False
    if looks_like_call(parsed.text, schemas):
        return True
    return not parsed.calls and looks_like_call(parsed.reasoning, schemas)
