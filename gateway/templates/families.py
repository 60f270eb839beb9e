"""The few facts about each model line that its chat template doesn't state."""

from dataclasses import dataclass

from gateway.errors import SetupError
from gateway.templates.parsers.base import Parser, Schemas
from gateway.templates.parsers.calls import CallSyntax
from gateway.templates.parsers.json_calls import HERMES
from gateway.templates.parsers.tagged import TaggedParser

THINK = ("<think>", "</think>")


@dataclass(frozen=True, slots=True, kw_only=True)
class Family:
    name: str
    signs: tuple[str, ...]
    """A template is of this family if it contains all of these..."""
    unless: tuple[str, ...] = ()
    """...and none of these."""
    stop_tokens: tuple[str, ...]
    """The tokens with which the model ends its turn. The end tokens in the model's own files are added."""
    reasoning: tuple[str, str] | None = None
    """The tags around reasoning."""
    calls: CallSyntax | None = None
    tool_template: str | None = None
    """A file beside this one, put before a template that ignores tools."""

    def parser(self, schemas: Schemas, in_reasoning: bool) -> Parser:
        return TaggedParser(self.reasoning, self.calls, schemas, in_reasoning)


_CHATML_STOPS = ("<|im_end|>", "<|endoftext|>")

FAMILIES = [
    Family(
        name="qwen3",
        signs=("<|im_start|>", "<tool_call>", "</think>"),
        unless=("<function=",),
        stop_tokens=_CHATML_STOPS,
        reasoning=THINK,
        calls=HERMES,
    ),
    Family(
        name="qwen2.5",
        signs=("<|im_start|>", "<tool_call>"),
        unless=("<function=",),
        stop_tokens=_CHATML_STOPS,
        calls=HERMES,
    ),
    Family(
        name="chatml",
        signs=("<|im_start|>", "<|im_end|>"),
        unless=("tools",),
        stop_tokens=_CHATML_STOPS,
        calls=HERMES,
        tool_template="chatml_tools.jinja",
    ),
    Family(name="unknown", signs=(), stop_tokens=()),
]
"""The first that fits is taken."""


def find_family(template: str, name: str | None = None) -> Family:
    for family in FAMILIES:
        fits = all(sign in template for sign in family.signs) and not any(sign in template for sign in family.unless)
        if family.name == name or (name is None and fits):
            return family
    raise SetupError(f"There is no family {name!r}. Choose from: {', '.join(family.name for family in FAMILIES)}.")
