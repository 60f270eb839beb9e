"""A model family: the few facts about a line of models that its chat template doesn't state."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.templates.parsers.base import Parser
from gateway.templates.parsers.calls import CallSyntax
from gateway.templates.parsers.tagged import TaggedParser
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
