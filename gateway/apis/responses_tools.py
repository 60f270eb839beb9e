"""Translates the Responses API's tools into plain functions, and calls to and from the item that each type has."""

from collections import ChainMap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from gateway.apis.vendor_tools import OPENAI_TOOLS, Grammar, custom_input, custom_parameters, openai_computer
from gateway.apis.wire import Json, join_parts, without_none
from gateway.errors import InvalidRequest
from recorder.messages import Call, Tool, ToolForm

_COMPUTER_TYPES = ("computer", "computer_use_preview")
_ID_PREFIXES = {
    "function": "fc",
    "custom": "ctc",
    "shell": "sh",
    "local_shell": "lsh",
    "apply_patch": "apc",
    "tool_search": "tsc",
    "computer": "cu",
    "computer_use_preview": "cu",
}


class _Environment(Struct):
    type: str = "local"


class SentTool(Struct, omit_defaults=True):
    """A tool of any type, as the harness sent it."""

    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: Grammar | None = None
    tools: "list[SentTool]" = []
    defer_loading: bool | None = None
    execution: str | None = None
    environment: _Environment | str | None = None
    display_width: int = 0
    display_height: int = 0

    @property
    def is_hosted(self) -> bool:
        """Whether only OpenAI could run it."""
        if self.type == "tool_search":
            return self.execution != "client"
        if self.type == "shell" and isinstance(self.environment, _Environment):
            return self.environment.type != "local"
        return self.type not in ("function", "custom", "namespace", *OPENAI_TOOLS, *_COMPUTER_TYPES)


class ToolName(Struct):
    """A tool, or a whole namespace, as a `tool_choice` or an update names it."""

    type: str = "function"
    name: str = ""
    namespace: str | None = None

    @property
    def shown_name(self) -> str:
        """The name that the model sees."""
        return full_name(self.namespace, self.name or self.type)


class _ToolEntry(Struct):
    definition: SentTool | None = None
    reference: ToolName | None = None


class ToolUpdate(Struct):
    """The `tools` of a `configuration_update`."""

    add: list[_ToolEntry] = []
    remove: list[ToolName] = []
    replace: list[_ToolEntry] | None = None

    def unknown_to(self, offer: "ToolOffer") -> list[str]:
        """The names of the functions that it adds by reference, and that `offer` lacks."""
        references = [entry.reference for entry in self.replace or self.add if entry.reference]
        names = [reference.shown_name for reference in references if reference.type in ("function", "custom")]
        return [name for name in names if name not in offer.shown and name not in offer.deferred]


@dataclass(slots=True)
class ToolOffer:
    """A request's tools as functions, under the names that the model sees."""

    shown: dict[str, Tool] = field(default_factory=dict)
    deferred: dict[str, Tool] = field(default_factory=dict)
    forms: dict[str, ToolForm] = field(default_factory=dict)
    hosted: list[str] = field(default_factory=list)
    """The types of the tools that aren't offered."""
    removed: set[str] = field(default_factory=set)
    """The names of those that an update has withdrawn."""

    def add(self, tools: Iterable[SentTool], *, defers: bool | None, namespace: str = "") -> None:
        """Add tools, and those of their namespaces. With None for `defers`, each says whether it is deferred."""
        for tool in tools:
            if tool.is_hosted:
                self.hosted.append(tool.type)
            elif tool.type in OPENAI_TOOLS:
                own = OPENAI_TOOLS[tool.type]
                function = Tool(own.name, tool.description or own.description, tool.parameters or own.parameters)
                self.shown[own.name] = function
                self.forms[own.name] = ToolForm(tool.type)
            elif tool.type in _COMPUTER_TYPES:
                function = openai_computer(tool.display_width, tool.display_height)
                self.shown[function.name] = function
                self.forms[function.name] = ToolForm(tool.type)
            elif not tool.name:
                raise InvalidRequest(f"A {tool.type} tool needs a `name` beside its `type`.")
            elif tool.type == "namespace":
                self.add(tool.tools, defers=defers, namespace=tool.name)
            else:
                self._add_function(tool, namespace, bool(tool.defer_loading) if defers is None else defers)

    def update(self, update: ToolUpdate) -> list[Tool]:
        """Apply an update in the middle of a conversation, and return the tools that it makes available."""
        if update.replace is not None:
            self.removed |= self.shown.keys() | self.deferred.keys()
        for name in update.remove:
            self.removed |= self._named(name).keys()
        added: dict[str, Tool] = {}
        for entry in update.replace or update.add:
            if entry.definition:
                defined = ToolOffer(forms=self.forms, hosted=self.hosted)
                defined.add([entry.definition], defers=True)
                self.deferred |= defined.shown | defined.deferred
                added |= defined.shown | defined.deferred
            elif entry.reference:
                added |= self._named(entry.reference)
        self.removed -= added.keys()
        return list(added.values())

    def _named(self, name: ToolName) -> dict[str, Tool]:
        known = ChainMap(self.deferred, self.shown)
        if name.type == "namespace":
            return {each: known[each] for each, form in self.forms.items() if form.namespace == name.name}
        return {name.shown_name: known[name.shown_name]} if name.shown_name in known else {}

    def _add_function(self, tool: SentTool, namespace: str, is_deferred: bool) -> None:
        parameters = custom_parameters(tool.format) if tool.type == "custom" else tool.parameters
        name = full_name(namespace, tool.name)
        functions = self.deferred if is_deferred else self.shown
        functions[name] = Tool(name, tool.description, parameters)
        if namespace or tool.type == "custom":
            self.forms[name] = ToolForm(tool.type, namespace)


def full_name(namespace: str | None, name: str) -> str:
    """Get the name under which the model sees a tool."""
    return f"{namespace}__{name}" if namespace else name


class _Point(Struct):
    x: int
    y: int


class _Click(_Point, tag="click"):
    button: Literal["left", "right", "wheel", "back", "forward"] = "left"


class _DoubleClick(_Point, tag="double_click"):
    pass


class _Move(_Point, tag="move"):
    pass


class _Scroll(_Point, tag="scroll"):
    scroll_x: int = 0
    scroll_y: int = 0


class _Drag(Struct, tag="drag"):
    path: list[_Point]


class _Keypress(Struct, tag="keypress"):
    keys: list[str]


class _Type(Struct, tag="type"):
    text: str


class _Wait(Struct, tag="wait"):
    pass


class _Screenshot(Struct, tag="screenshot"):
    pass


_Action = _Click | _DoubleClick | _Move | _Scroll | _Drag | _Keypress | _Type | _Wait | _Screenshot


class _ShellAction(Struct):
    commands: list[str] | str
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _LocalShellAction(Struct):
    command: list[str] | str
    env: dict[str, str] = {}
    working_directory: str | None = None
    timeout_ms: int | None = None


class _Patch(Struct):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str = ""


class _Outcome(Struct):
    type: str = "exit"
    exit_code: int | None = None


class ShellResult(Struct):
    """What one command of a `shell` call gave."""

    stdout: str = ""
    stderr: str = ""
    outcome: _Outcome | None = None

    def as_text(self) -> str:
        """Write it for the model: both outputs, and how the command ended unless it succeeded."""
        lines = [self.stdout, self.stderr]
        if self.outcome and self.outcome.type == "timeout":
            lines.append("[The command timed out.]")
        elif self.outcome and self.outcome.exit_code:
            lines.append(f"[Exit code {self.outcome.exit_code}.]")
        return join_parts(lines)


def call_item(call: Call, form: ToolForm | None) -> Json:
    """Write a call as an output item, in the form that its tool was offered in."""
    form = form or ToolForm()
    try:
        fields = _fields(call, form)
    except msgspec.ValidationError:  # No such item can hold these arguments, so the harness is left to refuse them.
        form = ToolForm()
        fields = _fields(call, form)
    item_id = f"{_ID_PREFIXES.get(form.kind, 'fc')}_{call.id.removeprefix('call_')}"
    return fields | {"id": item_id, "call_id": call.id, "status": "completed"}


def call_id_of(item_id: str) -> str:
    """Get the id of the call that one of the gateway's items stands for. Any other id is returned as it is."""
    prefix, _, serial = item_id.partition("_")
    return f"call_{serial}" if prefix in _ID_PREFIXES.values() else item_id


def _fields(call: Call, form: ToolForm) -> Json:
    match form.kind:
        case "shell":
            shell = msgspec.json.decode(call.arguments, type=_ShellAction, strict=False)
            if isinstance(shell.commands, str):
                shell.commands = [shell.commands]
            return {"type": "shell_call", "action": shell}
        case "local_shell":
            program = msgspec.json.decode(call.arguments, type=_LocalShellAction, strict=False)
            if isinstance(program.command, str):
                program.command = ["bash", "-lc", program.command]
            return {"type": "local_shell_call", "action": {"type": "exec", **without_none(**asdict(program))}}
        case "apply_patch":
            return {"type": "apply_patch_call", "operation": msgspec.json.decode(call.arguments, type=_Patch)}
        case "computer" | "computer_use_preview":
            action = msgspec.to_builtins(msgspec.json.decode(call.arguments, type=_Action, strict=False))
            actions = {"actions": [action]} if form.kind == "computer" else {"action": action}
            return {"type": "computer_call", **actions, "pending_safety_checks": []}
        case "tool_search":
            return {"type": "tool_search_call", "execution": "client", "arguments": msgspec.Raw(call.arguments)}
    name = {"name": call.name}
    if form.namespace:
        name = {"name": call.name.removeprefix(f"{form.namespace}__"), "namespace": form.namespace}
    if form.kind == "custom":
        return {"type": "custom_tool_call", **name, "input": custom_input(call.arguments)}
    return {"type": "function_call", **name, "arguments": call.arguments}
