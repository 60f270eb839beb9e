"""Recognises text that was meant as a call, though it is in no syntax that a parser reads."""

import re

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


def looks_like_call(text: str, schemas: Schemas) -> bool:
    """Tell whether `text` holds the markup of a call, or calls one of the tools in `schemas` as JSON or Python."""
    if _CALL_MARKUP.search(text):
        return True
    names = _JSON_CALL.findall(text) + _PYTHON_CALL.findall(text)
    if '"arguments"' in text:
        names += _NAME_AFTER_ARGUMENTS.findall(text)
    return any(name in schemas for name in names)
