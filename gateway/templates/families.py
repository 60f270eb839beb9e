"""Model families: the few facts about each line of models that its chat template doesn't state."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from gateway.errors import SetupError
from gateway.templates.parsers.bare import BareParser
from gateway.templates.parsers.base import Parser
from gateway.templates.parsers.calls import CallSyntax
from gateway.templates.parsers.harmony import HarmonyParser
from gateway.templates.parsers.json_calls import DEEPSEEK, HARMONY, HERMES, KIMI, LLAMA
from gateway.templates.parsers.parameter_calls import DSML, GLM, QWEN_XML
from gateway.templates.parsers.tagged import TaggedParser
from recorder.messages import Schemas

Tags = tuple[str, str]

CALL_SYNTAXES = {"hermes": HERMES, "qwen_xml": QWEN_XML, "glm": GLM, "deepseek": DEEPSEEK, "dsml": DSML, "kimi": KIMI}
"""The built-in ways of writing tool calls, by name. Any of them can be the `calls` of a `Family`.

    hermes      A JSON object with a name and arguments, in `<tool_call>` tags, as in Qwen2.5 and Qwen3.
    qwen_xml    `<function=...>` and `<parameter=...>` tags, as in Qwen3-Coder and Qwen3.5.
    glm         `<arg_key>` and `<arg_value>` tags, as in GLM.
    deepseek    A name and JSON arguments between control tokens, as in DeepSeek V3.1.
    dsml        DSML's `invoke` and `parameter` tags, as in DeepSeek V4.1.
    kimi        A numbered name and JSON arguments between control tokens, as in Kimi K2.

Llama's and gpt-oss's are not here, because each needs a parser of its own.
"""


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
        tool_template: The name of a Jinja file in `gateway.templates` that describes tools to the model.
            It is put in front of a chat template that ignores tools.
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


_THINK = ("<think>", "</think>")
_CHATML = ("<|im_end|>", "<|endoftext|>")
_DEEPSEEK_END = ("<｜end▁of▁sentence｜>",)

FAMILIES = [
    Family(
        name="gpt-oss",
        signs=("<|channel|>", "<|return|>"),
        stop_tokens=("<|return|>", "<|call|>"),
        closers=("<|end|>",),
        reasoning=("<|channel|>analysis<|message|>", "<|end|>"),
        calls=HARMONY,
        before_answer=("<|start|>assistant", "<|channel|>final<|message|>"),
        parser=HarmonyParser,
    ),
    Family(
        name="glm",
        signs=("[gMASK]", "<arg_key>"),
        stop_tokens=("<|user|>", "<|observation|>", "<|endoftext|>"),
        closers=("<|system|>", "<|assistant|>"),
        reasoning=_THINK,
        calls=GLM,
    ),
    Family(name="deepseek-v4.1", signs=("<｜DSML｜ calls>",), stop_tokens=_DEEPSEEK_END, reasoning=_THINK, calls=DSML),
    Family(
        name="deepseek-v3.1",
        signs=("<｜tool▁calls▁begin｜>",),
        unless=("```json",),
        stop_tokens=_DEEPSEEK_END,
        reasoning=_THINK,
        calls=DEEPSEEK,
        tool_template="deepseek_tools.jinja",
    ),
    Family(name="kimi-k2", signs=("<|im_middle|>",), stop_tokens=("<|im_end|>",), reasoning=_THINK, calls=KIMI),
    Family(
        name="llama3",
        signs=("<|start_header_id|>", "ipython"),
        stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
        calls=LLAMA,
        parser=BareParser,
    ),
    Family(
        name="qwen3.5",  # Nemotron 3 has the same facts.
        signs=("<|im_start|>", "<function=", "</think>"),
        stop_tokens=_CHATML,
        reasoning=_THINK,
        calls=QWEN_XML,
    ),
    Family(name="qwen3-coder", signs=("<|im_start|>", "<function="), stop_tokens=_CHATML, calls=QWEN_XML),
    Family(
        name="qwen3",
        signs=("<|im_start|>", "<tool_call>", "</think>"),
        stop_tokens=_CHATML,
        reasoning=_THINK,
        calls=HERMES,
    ),
    Family(name="qwen2.5", signs=("<|im_start|>", "<tool_call>"), stop_tokens=_CHATML, calls=HERMES),
    Family(
        name="chatml",
        signs=("<|im_start|>", "<|im_end|>"),
        unless=("tools", "<think>", "<|im_sep|>"),
        stop_tokens=_CHATML,
        calls=HERMES,
        tool_template="chatml_tools.jinja",
    ),
    Family(name="unknown-thinking", signs=("think>",), reasoning=_THINK),
    Family(name="unknown", signs=()),
]
"""The known families. A template belongs to the first one that recognises it."""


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
