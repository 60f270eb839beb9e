"""Finds what looks like a call in a parsed reply, but wasn't offered to the harness as one."""

import re

from gateway.templates.families import FAMILIES
from gateway.templates.family import Family
from gateway.templates.parsers.base import Parsed
from recorder.messages import Schemas

# Pieces of the known syntaxes that prose has no use for. A call keeps one of them when it loses its opening tag.
_CALL_MARKUP = re.compile(
    "|".join(
        (
            r"<function=[\w.-]++>",
            r"<parameter=[\w.-]++>",
            r'<[^<>"\n]{0,16}(?:invoke|function|parameter|param) name="[\w.-]++">',
            r"</arg_key(?::\w++)?>\s*+<arg_value",
            r"</tool_call>",
            r"\}</function>",
            r"<tool_call\|>",
            r"<\|tool_call(?:_argument_begin|:args)\|>",
            r"<\|(?:open|close)\|>call",
            r"<｜tool▁sep｜>",
            r"\[ARGS\]\{",
            r"\)\]<\|tool_call_end\|>",
            r"\)\s*+</function_calls>",
            r"to=functions\.\w",
        )
    )
)

# An answer may well be JSON with these fields, so it counts only if it names a tool on offer.
_JSON_CALL = re.compile(r'"(?:name|tool_name)"\s*+:\s*+"([^"\n]{1,256})"\s*+,\s*+"(?:arguments|parameters|args)"')
_NAME_AFTER_ARGUMENTS = re.compile(r'\}\s*+,\s*+"name"\s*+:\s*+"([^"\n]{1,256})"\s*+\}')
_PYTHON_CALL = re.compile(r"^\[([\w.-]{1,256})\(\w++=", re.MULTILINE)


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
    if _looks_like_call(parsed.text, schemas):
        return True
    return not parsed.calls and _looks_like_call(parsed.reasoning, schemas)


def _looks_like_call(text: str, schemas: Schemas) -> bool:
    """Tell whether `text` holds the markup of a call, or calls one of the tools in `schemas` as JSON or Python."""
    if _CALL_MARKUP.search(text):
        return True
    names = _JSON_CALL.findall(text) + _PYTHON_CALL.findall(text)
    if '"arguments"' in text:
        names += _NAME_AFTER_ARGUMENTS.findall(text)
    return any(name in schemas for name in names)
