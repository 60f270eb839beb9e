"""The two ways in which a model's own template is changed so that it can serve tools."""

import logging
from importlib import resources

from gateway.templates.family import Family
from gateway.templates.files import ModelFiles
from gateway.templates.sandbox import Template

log = logging.getLogger("tokentape")

# Some of Kimi K2's templates number the calls themselves and queue the numbers in a list. No sandbox lets a template
# change a list, that of transformers included. They are made to print the ids that the model gave its calls instead.
_KIMI_QUEUE = "tool_response_queue.ids.append(formatted_id)"
_KIMI_MENDS = {
    _KIMI_QUEUE: "none",
    "{{ formatted_id }}": "{{ tool_call['id'] }}",
    "{{ tool_call_id }}": "{{ message['tool_call_id'] }}",
}


def servable_template(files: ModelFiles, family: Family) -> Template:
    """Compile the model's template, mended if it can't render calls, and with tools added if it ignores them."""
    source = files.template
    if _KIMI_QUEUE in source:
        log.info("The chat template of %s can't render calls in a sandbox, so Tokentape mends it.", files.name)
        for fault, mend in _KIMI_MENDS.items():
            source = source.replace(fault, mend)
    own = Template(source, files.special_tokens)
    if not family.tool_template:
        return own
    preamble = resources.files("gateway.templates").joinpath(family.tool_template).read_text("utf-8")
    if "tools" in own.variables & Template(preamble, {}).variables:  # Both would describe them.
        return own
    log.info(
        "The chat template of %s ignores tools or their calls, so Tokentape's own tool template adds them.", files.name
    )
    return Template(preamble + source, files.special_tokens)
