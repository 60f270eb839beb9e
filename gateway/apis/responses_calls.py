"""Translates calls to and from the items of the Responses API, in which each type of tool has an item of its own."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway.apis import custom_tools
from gateway.apis.responses_tools import computer_call_fields
from gateway.apis.wire import Json
from recorder.messages import Call, ToolForm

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
        return "\n".join(filter(None, lines))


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
            return {"type": "local_shell_call", "action": {"type": "exec", **_set_fields(program)}}
        case "apply_patch":
            return {"type": "apply_patch_call", "operation": msgspec.json.decode(call.arguments, type=_Patch)}
        case "computer" | "computer_use_preview":
            return computer_call_fields(call.arguments, form.kind)
        case "tool_search":
            return {"type": "tool_search_call", "execution": "client", "arguments": msgspec.Raw(call.arguments)}
    name = {"name": call.name}
    if form.namespace:
        name = {"name": call.name.removeprefix(f"{form.namespace}__"), "namespace": form.namespace}
    if form.kind == "custom":
        return {"type": "custom_tool_call", **name, "input": custom_tools.input_of(call.arguments)}
    return {"type": "function_call", **name, "arguments": call.arguments}


def _set_fields(action: Struct) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(action).items() if value is not None}
