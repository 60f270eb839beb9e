"""Runs a chat template, which is untrusted code, as transformers would, on messages guarded against control tokens."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2 import ext, meta, nodes, parser, sandbox, utils

from gateway import limits
from gateway.errors import GatewayError, InvalidRequest, SetupError
from gateway.templates.images.sent import has_marks, template_parts
from gateway.templates.vocabulary import Vocabulary
from recorder.messages import Call, Message, Tool

OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")
"""The template variables that the gateway sets itself, so that a session can't."""

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in which one they read.
_TRIAL_TEXT = "u2u"


class Template:
    """A compiled chat template.

    Args:
        source: The template's Jinja text.
        special_tokens: `bos_token` and the like, which the template can read as variables.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        try:
            code = _ENVIRONMENT.compile(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"The chat template has an error on line {error.lineno}: {error.message}") from error
        self._compiled = jinja2.Template.from_code(_ENVIRONMENT, code, {**_ENVIRONMENT.globals, **special_tokens})

    @cached_property
    def variables(self) -> set[str]:
        """Every name that the template may take from its caller."""
        return meta.find_undeclared_variables(_ENVIRONMENT.parse(self.source)) - {"strftime_now"}

    def render(self, variables: Mapping[str, Any], now: datetime) -> str:
        """Run the template, with `now` as any date that it prints. A failure is raised as `InvalidRequest`."""
        try:
            return self._compiled.render(variables, strftime_now=now.strftime)
        except Exception as error:  # A template can fail in any way that Python can.
            raise InvalidRequest(f"The model's chat template can't render this conversation: {error}") from error


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks replies for transformers' masks. Here it only has to pass its body on."""

    tags = {"generation"}

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Stands in for the class `dict`, through whose methods a template could change its input."""
    return dict(*args, **kwargs)


def _namespace(*args: Any, **kwargs: Any) -> utils.Namespace:
    """Jinja and Python treat some underscored attributes specially, so a template can't supply them."""
    attributes = dict(*args, **kwargs)
    if any(str(name).startswith("_") for name in attributes):
        raise jinja2.exceptions.SecurityError("a namespace attribute can't start with an underscore")
    return utils.Namespace(attributes)


_ENVIRONMENT = sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, dict=_dict, namespace=_namespace)


@dataclass(frozen=True, slots=True)
class TemplateInputs:
    """What a template is given besides the messages."""

    tools: Sequence[Tool] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Further variables, such as `enable_thinking`."""
    now: datetime = field(default_factory=datetime.now)
    """The date and time that the template prints, if it prints any."""


TRIAL_TOOL = Tool("t0t", "A tool.", {"type": "object", "properties": {}, "required": []})
WITH_A_TOOL = TemplateInputs((TRIAL_TOOL,))
"""The inputs for trying a template on calls. Some templates render none unless a tool is on offer."""


class TemplateCaller:
    """Calls a template with messages and tools, as the dicts that transformers would give it.

    Args:
        template: The chat template.
        vocabulary: Guards the messages' text, so that it can't form control tokens.
        call_label: The `CallSyntax.label` of the model's family. It names the calls that the model didn't write.

    Attributes:
        describes_tools: Whether the template tells the model of the tools on offer.
    """

    def __init__(self, template: Template, vocabulary: Vocabulary, call_label: str = "") -> None:
        self._template = template
        self._vocabulary = vocabulary
        self._call_label = call_label
        self._takes_objects = True
        self._no_tools: list[Any] | None = None
        if not self._trial("user", _TRIAL_TEXT) and self._trial("user", _TRIAL_TEXT, tools=[]):
            self._no_tools = []  # A template that was written for tools alone loops over them.
        # Some vision models' templates read only a list of parts, and print nothing for a string.
        prints_strings = _TRIAL_TEXT in self._trial("user", _TRIAL_TEXT)
        self._needs_parts = not prints_strings and _TRIAL_TEXT in self._trial("user", template_parts(_TRIAL_TEXT))
        tools = self.variables([], WITH_A_TOOL)["tools"]
        self.describes_tools = TRIAL_TOOL.name in self._trial("user", self._content("user", _TRIAL_TEXT), tools=tools)
        asked = Message("assistant", calls=(Call("call00001", "f", '{"k": "v"}'),))
        try:
            self.render([Message("user", "Hi."), asked, Message("tool", "Ho.", call_id="call00001")], WITH_A_TOOL)
        except InvalidRequest:
            self._takes_objects = False  # DeepSeek's templates want a call's arguments as text.

    def render(self, messages: Sequence[Message], inputs: TemplateInputs) -> str:
        """Render `messages` just as they are, up to the point where the model's next reply begins."""
        return self._template.render(self.variables(messages, inputs), inputs.now)

    def variables(self, messages: Sequence[Message], inputs: TemplateInputs) -> dict[str, Any]:
        """Build the variables that the template is rendered with."""
        tools = [{"type": "function", "function": self._guarded(tool)} for tool in inputs.tools]
        calls: dict[str, dict[str, Any]] = {}
        return {
            **inputs.arguments,
            "messages": [self._message_dict(message, calls) for message in messages],
            "tools": tools or self._no_tools,
            "documents": None,
            "add_generation_prompt": True,
        }

    def _trial(self, role: str, content: object, **more: object) -> str:
        """What the template prints for one message, which is nothing if it fails."""
        variables = self.variables([], TemplateInputs()) | {"messages": [{"role": role, "content": content}]}
        try:
            return self._template.render(variables | more, datetime.now())
        except InvalidRequest:
            return ""

    @cached_property
    def _image_in_a_result(self) -> str | None:
        """What the template prints for an image, if it takes parts from a user and only a string from a tool.

        That is so where Tokentape adds the tools, as to Qwen2.5-VL's template.
        """
        text = {"type": "text", "text": _TRIAL_TEXT}
        parts = [text, {"type": "image"}, text]
        if self._trial("tool", parts) or not self._trial("tool", _TRIAL_TEXT):
            return None
        _, _, from_the_image = self._trial("user", parts).partition(_TRIAL_TEXT)
        return from_the_image.partition(_TRIAL_TEXT)[0]

    def _content(self, role: str, text: str) -> str | list[dict[str, Any]]:
        if not (self._needs_parts or has_marks(text)):
            return text
        parts = template_parts(text)
        if role == "tool" and self._image_in_a_result is not None:
            return "".join(part.get("text", self._image_in_a_result) for part in parts)
        return parts

    def _message_dict(self, message: Message, calls: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """`calls` holds the dicts of the calls so far, by id. This message's own are added to it."""
        vocabulary = self._vocabulary
        # A tool's output keeps its stricter guard when it has to travel as the user's message.
        guard = vocabulary.guard_all if message.call_id else vocabulary.guard
        fields: dict[str, Any] = {"role": message.role, "content": self._content(message.role, guard(message.text))}
        if message.role == "tool":
            answered = calls.get(message.call_id) or {"id": message.call_id, "function": {"name": "tool"}}
            fields["tool_call_id"] = vocabulary.guard_all(answered["id"])
            fields["name"] = vocabulary.guard_all(answered["function"]["name"])
        if message.reasoning:
            fields |= dict.fromkeys(_REASONING_FIELDS, vocabulary.guard(message.reasoning))
        if message.calls:
            fields["tool_calls"] = []
            for index, call in enumerate(message.calls, len(calls)):
                calls[call.id] = self._call_dict(call, index)
                fields["tool_calls"].append(calls[call.id])
        return fields

    def _call_dict(self, call: Call, index: int) -> Any:
        label = call.label or self._made_up_label(call, index)
        arguments = _as_object(call.arguments) if self._takes_objects else call.arguments
        return self._guarded({"id": label, "type": "function", "function": {"name": call.name, "arguments": arguments}})

    def _made_up_label(self, call: Call, index: int) -> str:
        if not self._call_label:
            return call.id
        digest = hashlib.sha256(call.id.encode()).hexdigest()
        return self._call_label.format(name=call.name, index=index, digest=digest)

    def _guarded(self, value: object) -> Any:
        """Copy `value` as plain JSON data, with every string in it guarded."""
        text = msgspec.json.encode(value).decode()
        return msgspec.json.decode(self._vocabulary.guard(text))


def _as_object(arguments: str) -> dict[str, Any]:
    """Templates loop over arguments, so broken ones in a replayed call become the value of one argument."""
    try:
        limits.check_shape(arguments.encode())
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (ValueError, GatewayError):
        return {"arguments": arguments}
