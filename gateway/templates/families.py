"""Model families: the few facts about a line of models that its chat template doesn't state."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gateway.errors import SetupError
from gateway.templates.parsers import blocks, json_calls, python_calls
from gateway.templates.parsers import tag_calls as tag_calls
from gateway.templates.parsers.base import BareParser, CallSyntax, Parsed, Parser, TaggedParser
from recorder.messages import Schemas

Tags = tuple[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    """What the gateway needs to know about a line of models, beyond what their chat template says.

    Pass one to `register_family`, or name it on the command line as `--family my_module:MINE`.

        MINE = Family(name="mine", signs=("<|my_turn|>",), calls=CALL_SYNTAXES["hermes"])

    Args:
        name: What `--family` and messages call the family.
        signs: Texts by which its chat template is recognised. The template has to contain all of them.
        unless: Texts that rule a template out, even if it has all the signs.
        stop_tokens: The tokens with which the model ends its turn. By default, it is the token that the template
            writes after a reply. The end-of-sequence tokens that the model's files name always count too.
        closers: Other tokens that the template may write straight after a reply, but that don't end sampling.
        reasoning: The tags that open and close the model's reasoning, such as `("<think>", "</think>")`.
            None means that it doesn't reason.
        calls: How the model writes tool calls: a value of `CALL_SYNTAXES`, or a `CallSyntax` of your own.
            With None, requests that offer tools are refused.
        tool_template: The name of a Jinja file in `gateway.templates` that describes tools to the model, or
            writes their calls. It is put in front of a chat template that doesn't.
        before_answer: Two texts that a grammar has to include when it forces a call or a JSON answer. The first
            follows the end of the reasoning, and the second goes before a JSON answer.
        parser: Makes the parser for one reply. It is called with `reasoning`, `calls`, the schemas of the tools
            on offer, and whether the prompt has already opened the reasoning. The default reads reasoning between
            tags, then text, then calls.
    """

    name: str
    signs: tuple[str, ...]
    unless: tuple[str, ...] = ()
    stop_tokens: tuple[str, ...] = ()
    closers: tuple[str, ...] = ()
    reasoning: Tags | None = None
    calls: CallSyntax | None = None
    tool_template: str | None = None
    before_answer: Tags = ("", "")
    parser: Callable[[Tags | None, CallSyntax | None, Schemas, bool], Parser] = TaggedParser


CALL_SYNTAXES = {
    "hermes": json_calls.HERMES,
    "qwen_xml": tag_calls.QWEN_XML,
    "glm": tag_calls.GLM,
    "deepseek": json_calls.DEEPSEEK,
    "dsml": tag_calls.DSML,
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
_MISTRAL_THINK = ("[THINK]", "[/THINK]")

_chatml = partial(Family, stop_tokens=("<|im_end|>", "<|endoftext|>"))
_deepseek = partial(Family, stop_tokens=("<｜end▁of▁sentence｜>",), reasoning=_THINK)
_llama = partial(Family, stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"))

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
        calls=tag_calls.GLM,
    ),
    _deepseek(name="deepseek-v4.1", signs=("<｜DSML｜ calls>",), calls=tag_calls.DSML),
    _deepseek(name="deepseek-v4", signs=("｜DSML｜", "tool_calls>"), calls=tag_calls.DSML_V4),
    _deepseek(name="deepseek-v3.2", signs=("｜DSML｜", "function_calls>"), calls=tag_calls.DSML_V3_2),
    _deepseek(
        name="deepseek-v3.1",
        signs=("<｜tool▁calls▁begin｜>",),
        unless=("```json",),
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
        calls=tag_calls.KIMI_K3,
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
        calls=json_calls.GEMMA,
    ),
    Family(name="mistral-small-3.2", signs=("[CALL_ID]",), reasoning=_MISTRAL_THINK, calls=json_calls.MISTRAL_WITH_IDS),
    Family(name="mistral", signs=("[TOOL_CALLS]", "[ARGS]"), reasoning=_MISTRAL_THINK, calls=json_calls.MISTRAL),
    Family(name="mistral-nemo", signs=("[TOOL_CALLS]",), calls=json_calls.MISTRAL_LIST),
    Family(
        name="minimax-m3",
        signs=("]<]minimax[>[",),
        stop_tokens=("[e~[",),
        reasoning=("<mm:think>", "</mm:think>"),
        calls=tag_calls.MINIMAX_M3,
    ),
    Family(
        name="minimax-m2",
        signs=("<minimax:tool_call>",),
        stop_tokens=("[e~[",),
        reasoning=_THINK,
        calls=tag_calls.MINIMAX_M2,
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
        calls=tag_calls.SEED,
    ),
    Family(
        name="muse",
        signs=("<atem:invoke",),
        stop_tokens=("<|eot|>",),
        reasoning=(" to=self<|message|>", "<|eom|>"),
        calls=tag_calls.MUSE,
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
        calls=tag_calls.HUNYUAN,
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
    _chatml(name="minicpm5", signs=("<|im_start|>", "<param name="), reasoning=_THINK, calls=tag_calls.MINICPM),
    _llama(name="functionary-3.1", signs=("<|start_header_id|>", "<function="), calls=json_calls.FUNCTIONARY),
    _llama(name="llama3", signs=("<|start_header_id|>", "ipython"), calls=json_calls.LLAMA, parser=BareParser),
    _chatml(name="lfm2", signs=("<|tool_call_start|>", "replace("), reasoning=_THINK, calls=python_calls.LFM2),
    _chatml(
        name="lfm2-unescaped",  # Its templates put a string between quotes as it is.
        signs=("<|tool_call_start|>", "format_arg_value"),
        reasoning=_THINK,
        calls=python_calls.LFM2_UNESCAPED,
    ),
    _chatml(
        name="lfm2-early",
        signs=("<|im_start|>", "List of tools: "),
        unless=("tool_calls",),
        reasoning=_THINK,
        calls=python_calls.LFM2,
        tool_template="lfm2_calls.jinja",
    ),
    _chatml(name="olmo3", signs=("<|im_start|>", "<function_calls>", "tool_calls"), calls=python_calls.OLMO),
    _chatml(
        name="qwen3.5",  # Nemotron 3 has the same facts.
        signs=("<|im_start|>", "<function=", "</think>"),
        reasoning=_THINK,
        calls=tag_calls.QWEN_XML,
    ),
    _chatml(name="qwen3-coder", signs=("<|im_start|>", "<function="), calls=tag_calls.QWEN_XML),
    _chatml(name="qwen3", signs=("<|im_start|>", "<tool_call>", "</think>"), reasoning=_THINK, calls=json_calls.HERMES),
    _chatml(name="qwen2.5", signs=("<|im_start|>", "<tool_call>"), calls=json_calls.HERMES),
    _chatml(
        name="chatml",
        signs=("<|im_start|>", "<|im_end|>"),
        unless=("tools", "<think>", "<|im_sep|>"),
        calls=json_calls.HERMES,
        tool_template="chatml_tools.jinja",
    ),
    _chatml(
        name="smollm3",
        signs=("<|im_start|>", "named SmolLM", "<think>"),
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
    return all(sign in template for sign in family.signs) and not any(sign in template for sign in family.unless)


def _imported(name: str) -> Family:
    try:
        family = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(f"Can't import the family {name}: {error}. Is its module on PYTHONPATH?") from error
    if not isinstance(family, Family):
        raise SetupError(f"{name} has to be a gateway.Family, and is a {type(family).__name__}.")
    return family


# Calls that no parser has read

# Pieces of the known syntaxes that prose has no use for. A call keeps one of them when it loses its opening tag.
_CALL_MARKUP = re.compile(
    r"<function=[\w.-]++>"
    r"|<parameter=[\w.-]++>"
    r'|<[^<>"\n]{0,16}(?:invoke|function|parameter|param) name="[\w.-]++">'
    r"|</arg_key(?::\w++)?>\s*+<arg_value"
    r"|</tool_call>"
    r"|\}</function>"
    r"|<tool_call\|>"
    r"|<\|tool_call(?:_argument_begin|:args)\|>"
    r"|<\|(?:open|close)\|>call"
    r"|<｜tool▁sep｜>"
    r"|\[ARGS\]\{"
    r"|\)\]<\|tool_call_end\|>"
    r"|\)\s*+</function_calls>"
    r"|to=functions\.\w"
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
