"""Finds a model's chat template, in whichever of its files transformers would."""

import re
from typing import Any

from gateway.errors import SetupError
from gateway.templates.hub import read_file, read_json

# In the order in which they are read: a later file replaces an earlier one of the same name.
_TEMPLATE_FILES = (
    ("default", "chat_template.jinja"),
    ("default", "additional_chat_templates/default.jinja"),
    ("tool_use", "additional_chat_templates/tool_use.jinja"),
)
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


def load_chat_template(name: str, tokenizer_config: dict[str, Any]) -> str:
    """Get the source of the chat template of the model `name`.

    Files of their own come before the tokenizer's configuration, and a processor's template comes last. If the model
    has a `tool_use` template beside its default, the result is one template that picks between the two.
    """
    templates = _from_own_files(name) or _by_name(name, tokenizer_config) or _from_processor(name)
    default = templates.get("default")
    tool_use = templates.get("tool_use")
    if default and tool_use:
        return _either(tool_use, default)
    if only := default or tool_use:
        return only
    if templates:
        problem = f"has no default among its chat templates ({', '.join(templates)})"
    else:
        problem = "has no chat template"
    raise SetupError(f"The model {name!r} {problem}. Give one with --chat-template.")


def _from_own_files(name: str) -> dict[str, str]:
    templates = {}
    for template_name, filename in _TEMPLATE_FILES:
        if source := read_file(name, filename):
            try:
                templates[template_name] = source.decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise SetupError(f"Can't read {filename} of the model {name!r}: {error}.") from error
    return templates


def _from_processor(name: str) -> dict[str, str]:
    for filename in _PROCESSOR_FILES:
        if templates := _by_name(name, read_json(name, filename)):
            return templates
    return {}


def _by_name(name: str, config: dict[str, Any]) -> dict[str, str]:
    """Read a configuration's `chat_template`: one template, a list of named ones, or an object of them."""
    entry = config.get("chat_template") or {}
    if isinstance(entry, str):
        return {"default": entry}
    try:
        named = entry if isinstance(entry, dict) else {each["name"]: each["template"] for each in entry}
    except (KeyError, TypeError) as error:
        raise SetupError(f"Each chat_template of the model {name!r} needs a name and a template.") from error
    return {key: source for key, source in named.items() if isinstance(source, str)}


def _either(with_tools: str, without_tools: str) -> str:
    """Join two templates into one that writes exactly what the first does when tools are offered, or else the second.

    Jinja drops the last newline of a template and the first after a tag, and `+` keeps the spaces before a tag.
    """
    first, second = (re.sub(r"(\r\n|\r|\n)\Z", "", source) for source in (with_tools, without_tools))
    return "{% if tools is defined and tools is not none %}\n" + first + "{%+ else %}\n" + second + "{%+ endif %}"
