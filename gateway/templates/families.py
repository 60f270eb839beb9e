"""The few facts about each model line that its chat template doesn't state."""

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
"""Those that any family can use, since they follow the reply's text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    name: str
    signs: tuple[str, ...]
    """A template is of this family if it contains all of these..."""
    unless: tuple[str, ...] = ()
    """...and none of these."""
    stop_tokens: tuple[str, ...] = ()
    """With which the model ends its turn. If none are given: the token that the template writes after a reply."""
    closers: tuple[str, ...] = ()
    """Other tokens that the template may write after a reply, and the model never does."""
    reasoning: Tags | None = None
    calls: CallSyntax | None = None

    tool_template: str | None = None
    """A file beside this one, put before a template that ignores tools."""
    before_answer: Tags = ("", "")
    """What a reply under a grammar has after its reasoning, and before its text."""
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
"""The first that fits is taken."""


def register_family(family: Family) -> None:
    """Make a family known to gateways that start in this process from now on. It is tried before the others."""
    FAMILIES[:] = [family, *(other for other in FAMILIES if other.name != family.name)]


def find_family(template: str, name: str | None = None) -> Family:
    """`name` is a known family's, or `module:attribute` for one defined elsewhere."""
    if name and ":" in name:
        return _imported(name)
    for family in FAMILIES:
        fits = all(sign in template for sign in family.signs) and not any(sign in template for sign in family.unless)
        if family.name == name or (name is None and fits):
            return family
    raise SetupError(f"There is no family {name!r}. Choose from: {', '.join(family.name for family in FAMILIES)}.")


def _imported(name: str) -> Family:
    try:
        family = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(f"Can't import the family {name}: {error}. Is its module on PYTHONPATH?") from error
    if not isinstance(family, Family):
        raise SetupError(f"{name} has to be a gateway.Family, and is a {type(family).__name__}.")
    return family
