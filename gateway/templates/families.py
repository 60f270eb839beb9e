"""The known model families, how a template is matched to one, and what is worked out of a template that fits none."""

import pkgutil
import re
from dataclasses import replace

from gateway.errors import InvalidRequest, SetupError
from gateway.templates.family import Family, Tags
from gateway.templates.inputs import Template, TemplateInputs
from gateway.templates.parsers import blocks, json_calls, parameter_calls, python_calls
from gateway.templates.parsers.gemma_calls import GEMMA
from gateway.templates.parsers.nested_calls import MINIMAX_M3
from gateway.templates.parsers.tagged import BareParser, TaggedParser
from gateway.templates.renderer import Renderer
from gateway.templates.round_trip import THOUGHT, TOOL, misread_answer, misread_call, reasoned_answers

CALL_SYNTAXES = {
    "hermes": json_calls.HERMES,
    "qwen_xml": parameter_calls.QWEN_XML,
    "glm": parameter_calls.GLM,
    "deepseek": json_calls.DEEPSEEK,
    "dsml": parameter_calls.DSML,
    "kimi": json_calls.KIMI,
    "lfm2": python_calls.LFM2,
    "olmo": python_calls.OLMO,
}
"""The built-in ways of writing tool calls, by name. Any of them can be the `calls` of a `Family`.

    hermes      A JSON object with a name and arguments, in `<tool_call>` tags, as in Qwen2.5 and Qwen3.
    qwen_xml    `<function=...>` and `<parameter=...>` tags, as in Qwen3-Coder and Qwen3.5.
    glm         `<arg_key>` and `<arg_value>` tags, as in GLM.
    deepseek    A name and JSON arguments between control tokens, as in DeepSeek V3.1.
    dsml        DSML's `invoke` and `parameter` tags, as in DeepSeek V4.1.
    kimi        A numbered name and JSON arguments between control tokens, as in Kimi K2.
    lfm2        A list of calls as Python writes them, between control tokens, as in LFM2.5.
    olmo        Such calls, one on a line, in `<function_calls>` tags, as in Olmo 3.

A template that no family recognises is also tried on the syntaxes of the other built-in families.
"""

_THINK = ("<think>", "</think>")
_CHATML = ("<|im_end|>", "<|endoftext|>")
_DEEPSEEK_END = ("<｜end▁of▁sentence｜>",)
_LLAMA_END = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
_MISTRAL_THINK = ("[THINK]", "[/THINK]")

UNKNOWN = Family(name="unknown", signs=())
UNKNOWN_THINKING = Family(name="unknown-thinking", signs=("think>",), reasoning=_THINK)

FAMILIES = [
    Family(
        name="gpt-oss",
        signs=("<|channel|>", "<|return|>"),
        stop_tokens=("<|return|>", "<|call|>"),
        closers=("<|end|>",),
        reasoning=("<|channel|>analysis<|message|>", "<|end|>"),
        calls=json_calls.HARMONY,
        before_answer=("<|start|>assistant", "<|channel|>final<|message|>"),
        parser=blocks.HARMONY,
    ),
    Family(
        name="glm",
        signs=("[gMASK]", "<arg_key>"),
        stop_tokens=("<|user|>", "<|observation|>", "<|endoftext|>"),
        closers=("<|system|>", "<|assistant|>"),
        reasoning=_THINK,
        calls=parameter_calls.GLM,
    ),
    Family(
        name="deepseek-v4.1",
        signs=("<｜DSML｜ calls>",),
        stop_tokens=_DEEPSEEK_END,
        reasoning=_THINK,
        calls=parameter_calls.DSML,
    ),
    Family(
        name="deepseek-v4",
        signs=("｜DSML｜", "tool_calls>"),
        stop_tokens=_DEEPSEEK_END,
        reasoning=_THINK,
        calls=parameter_calls.DSML_V4,
    ),
    Family(
        name="deepseek-v3.2",
        signs=("｜DSML｜", "function_calls>"),
        stop_tokens=_DEEPSEEK_END,
        reasoning=_THINK,
        calls=parameter_calls.DSML_V3_2,
    ),
    Family(
        name="deepseek-v3.1",
        signs=("<｜tool▁calls▁begin｜>",),
        unless=("```json",),
        stop_tokens=_DEEPSEEK_END,
        reasoning=_THINK,
        calls=json_calls.DEEPSEEK,
        tool_template="deepseek_tools.jinja",
    ),
    Family(
        name="kimi-k2", signs=("<|im_middle|>",), stop_tokens=("<|im_end|>",), reasoning=_THINK, calls=json_calls.KIMI
    ),
    Family(
        name="kimi-k3",
        signs=("<|open|>", "<|end_of_msg|>"),
        stop_tokens=("<|end_of_msg|>",),
        reasoning=("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        calls=parameter_calls.KIMI_K3,
        before_answer=("<|open|>response<|sep|>", ""),
        parser=blocks.KIMI_K3,
    ),
    Family(
        name="inkling",
        signs=("<|content_model_end_sampling|>", "add_generation_prompt"),
        stop_tokens=("<|content_model_end_sampling|>",),
        reasoning=("<|content_thinking|>", "<|end_message|>"),
        calls=json_calls.INKLING,
        before_answer=("<|message_model|>", "<|content_text|>"),
        parser=blocks.INKLING,
    ),
    Family(
        name="inkling-2",  # Its prompts stop short of the token that opens the model's first message.
        signs=("<|content_model_end_sampling|>",),
        stop_tokens=("<|content_model_end_sampling|>",),
        reasoning=("<|message_model|><|content_thinking|>", "<|end_message|>"),
        calls=json_calls.INKLING_2,
        before_answer=("", "<|message_model|><|content_text|>"),
        parser=blocks.INKLING,
    ),
    Family(
        name="gemma4",
        signs=("<|turn>", "<|tool_call>"),
        stop_tokens=("<turn|>", "<|tool_response>"),
        reasoning=("<|channel>thought", "<channel|>"),
        calls=GEMMA,
    ),
    Family(name="mistral-small-3.2", signs=("[CALL_ID]",), reasoning=_MISTRAL_THINK, calls=json_calls.MISTRAL_WITH_IDS),
    Family(name="mistral", signs=("[TOOL_CALLS]", "[ARGS]"), reasoning=_MISTRAL_THINK, calls=json_calls.MISTRAL),
    Family(name="mistral-nemo", signs=("[TOOL_CALLS]",), calls=json_calls.MISTRAL_LIST),
    Family(
        name="minimax-m3",
        signs=("]<]minimax[>[",),
        stop_tokens=("[e~[",),
        reasoning=("<mm:think>", "</mm:think>"),
        calls=MINIMAX_M3,
    ),
    Family(
        name="minimax-m2",
        signs=("<minimax:tool_call>",),
        stop_tokens=("[e~[",),
        reasoning=_THINK,
        calls=parameter_calls.MINIMAX_M2,
    ),
    Family(
        name="minimax-m1",
        signs=("<beginning_of_sentence>", "<tool_calls>"),
        reasoning=_THINK,
        calls=json_calls.MINIMAX_M1,
    ),
    Family(
        name="seed-oss",
        signs=("<seed:tool_call>",),
        stop_tokens=("<seed:eos>",),
        reasoning=("<seed:think>", "</seed:think>"),
        calls=parameter_calls.SEED,
    ),
    Family(
        name="muse",
        signs=("<atem:invoke",),
        stop_tokens=("<|eot|>",),
        reasoning=(" to=self<|message|>", "<|eom|>"),
        calls=parameter_calls.MUSE,
        before_answer=("<|start|>assistant", " to=user<|message|>"),
        parser=blocks.MUSE,
    ),
    Family(
        name="solar-open",
        signs=("<|tool_call:begin|>",),
        stop_tokens=("<|flush|>", "<|calls|>"),
        closers=("<|end|>",),
        reasoning=("<|think|>", "<|end|>"),
        calls=json_calls.SOLAR,
        before_answer=("<|begin|>assistant", "<|content|>"),
        parser=blocks.SOLAR,
    ),
    Family(
        name="cohere",  # Its templates number a result by all the calls before it, which a splice can't do.
        signs=("<|START_THINKING|>", "<|END_OF_TURN_TOKEN|>"),
        stop_tokens=("<|END_OF_TURN_TOKEN|>",),
        reasoning=("<|START_THINKING|>", "<|END_THINKING|>"),
        parser=blocks.COHERE,
    ),
    Family(
        name="hunyuan-3",
        signs=("<｜hy_eos", ":opensource"),
        reasoning=("<think:opensource>", "</think:opensource>"),
        calls=parameter_calls.HUNYUAN,
    ),
    Family(
        name="apriel",
        signs=("[BEGIN FINAL RESPONSE]", "<tool_calls>"),
        reasoning=("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
        calls=json_calls.APRIEL,
    ),
    Family(
        name="nemotron-nano-2", signs=("<SPECIAL_11>", "<TOOLCALL>"), reasoning=_THINK, calls=json_calls.NEMOTRON_LIST
    ),
    Family(name="gigachat-3.1", signs=("<|role_sep|>", "<|function_call|>"), calls=json_calls.GIGACHAT),
    Family(
        name="minicpm5",
        signs=("<|im_start|>", "<param name="),
        stop_tokens=_CHATML,
        reasoning=_THINK,
        calls=parameter_calls.MINICPM,
    ),
    Family(
        name="functionary-3.1",
        signs=("<|start_header_id|>", "<function="),
        stop_tokens=_LLAMA_END,
        calls=json_calls.FUNCTIONARY,
    ),
    Family(
        name="llama3",
        signs=("<|start_header_id|>", "ipython"),
        stop_tokens=_LLAMA_END,
        calls=json_calls.LLAMA,
        parser=BareParser,
    ),
    Family(
        name="lfm2",
        signs=("<|tool_call_start|>", "replace("),
        stop_tokens=_CHATML,
        reasoning=_THINK,
        calls=python_calls.LFM2,
    ),
    Family(
        name="lfm2-unescaped",  # Its templates put a string between quotes as it is.
        signs=("<|tool_call_start|>", "format_arg_value"),
        stop_tokens=_CHATML,
        reasoning=_THINK,
        calls=python_calls.LFM2_UNESCAPED,
    ),
    Family(
        name="lfm2-early",
        signs=("<|im_start|>", "List of tools: "),
        unless=("tool_calls",),
        stop_tokens=_CHATML,
        reasoning=_THINK,
        calls=python_calls.LFM2,
        tool_template="lfm2_calls.jinja",
    ),
    Family(
        name="olmo3",
        signs=("<|im_start|>", "<function_calls>", "tool_calls"),
        stop_tokens=_CHATML,
        calls=python_calls.OLMO,
    ),
    Family(
        name="qwen3.5",  # Nemotron 3 has the same facts.
        signs=("<|im_start|>", "<function=", "</think>"),
        stop_tokens=_CHATML,
        reasoning=_THINK,
        calls=parameter_calls.QWEN_XML,
    ),
    Family(
        name="qwen3-coder", signs=("<|im_start|>", "<function="), stop_tokens=_CHATML, calls=parameter_calls.QWEN_XML
    ),
    Family(
        name="qwen3",
        signs=("<|im_start|>", "<tool_call>", "</think>"),
        stop_tokens=_CHATML,
        reasoning=_THINK,
        calls=json_calls.HERMES,
    ),
    Family(name="qwen2.5", signs=("<|im_start|>", "<tool_call>"), stop_tokens=_CHATML, calls=json_calls.HERMES),
    Family(
        name="chatml",
        signs=("<|im_start|>", "<|im_end|>"),
        unless=("tools", "<think>", "<|im_sep|>"),
        stop_tokens=_CHATML,
        calls=json_calls.HERMES,
        tool_template="chatml_tools.jinja",
    ),
    Family(
        name="smollm3",
        signs=("<|im_start|>", "named SmolLM", "<think>"),
        stop_tokens=_CHATML,
        reasoning=_THINK,
        calls=json_calls.HERMES,
        tool_template="chatml_tools.jinja",
    ),
    UNKNOWN_THINKING,
    UNKNOWN,
]
"""The known families. A template belongs to the first one that recognises it.

A template gets the first family whose signs it has, or else `detected`, if its calls can be read, or `unknown`.

Some serve other lines too: `qwen2.5` has Qwen3-VL and Qwen3-Instruct-2507, `qwen3.5` has Qwen3.6, 3.8 and Nemotron 3,
`mistral` has Ministral 3 and Devstral, and `chatml` has SmolLM2. `lfm2-unescaped` takes a backslash as it is. XGrammar
has no style for the arguments of those marked † in the reference, so a forced call is held only to its tool's name.
"""

_TAG = r"(<[^<>\s]+>|\[[^\[\]\s]+\])"
_AROUND_THOUGHT = re.compile(rf"{_TAG}\s*{re.escape(THOUGHT)}\s*{_TAG}")


def register_family(family: Family) -> None:
    """Make a family known to the gateways that start in this process from now on.

    Args:
        family: The family to add. It is tried before all others, and replaces any that has the same name.
    """
    others = [other for other in FAMILIES if other.name != family.name]
    FAMILIES[:] = [family, *others]


def find_family(template: str, name: str | None = None) -> Family:
    """Find the family called `name`, or without a name, the first that recognises the chat template's source.

    A name of the form `module:attribute` is imported.
    """
    if name and ":" in name:
        return _imported(name)
    for family in FAMILIES:
        if family.name == name or (name is None and _recognises(family, template)):
            return family
    raise SetupError(f"There is no family {name!r}. Choose from: {', '.join(family.name for family in FAMILIES)}.")


def _recognises(family: Family, template: str) -> bool:
    if any(sign in template for sign in family.unless):
        return False
    return all(sign in template for sign in family.signs)


def _imported(name: str) -> Family:
    try:
        family = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(f"Can't import the family {name}: {error}. Is its module on PYTHONPATH?") from error
    if not isinstance(family, Family):
        raise SetupError(f"{name} has to be a gateway.Family, and is a {type(family).__name__}.")
    return family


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
