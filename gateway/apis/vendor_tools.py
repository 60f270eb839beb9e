"""Describes the vendors' own tools that a harness runs, such as Anthropic's `bash` and OpenAI's `shell`.

A request names one by its type alone, because the vendor's models were trained on it. Any other model has to be told
what it does. The arguments are those that the vendors' SDKs expect. The descriptions are part of a stream's first
prompt, so a change to one makes open sessions fork.

They are Anthropic's `bash_*`, `text_editor_*`, `memory_*` and `computer_*`, and OpenAI's `shell`, `local_shell`,
`apply_patch`, `computer`, `computer_use_preview`, and `tool_search` with `execution: "client"`.
"""

import msgspec

from gateway.apis.wire import Json
from recorder.messages import Tool


class Grammar(msgspec.Struct):
    """What the input of a custom tool has to follow."""

    syntax: str = ""
    definition: str = ""


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required}


def _string(description: str) -> Json:
    return {"type": "string", "description": description}


def _integer(description: str) -> Json:
    return {"type": "integer", "description": description}


def _list_of(kind: str, description: str) -> Json:
    return {"type": "array", "items": {"type": kind}, "description": description}


def _one_of(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


_FILE_ARGUMENTS = {
    "path": _string("The absolute path of the file or folder."),
    "view_range": _list_of("integer", "For view: the first and last line, from 1. A last line of -1 is the end."),
    "file_text": _string("For create: the whole content."),
    "old_str": _string("For str_replace: the text to replace. It has to occur exactly once."),
    "new_str": _string("For str_replace: the text to put in its place."),
    "insert_line": _integer("For insert: the line after which the text goes. 0 is the start."),
}
_INSERT_TEXT = _string("For insert: the text.")
_FILE_COMMANDS = ("view", "create", "str_replace", "insert")
_EDITS_FILES = "View a file or folder, create a file, or change a file's text."

_BASH = _object(
    [],
    command=_string("The command to run."),
    restart={"type": "boolean", "description": "Start a new shell instead of running a command."},
)
_EDITOR = _object(["command", "path"], command=_one_of(*_FILE_COMMANDS), **_FILE_ARGUMENTS, insert_text=_INSERT_TEXT)
_EARLY_EDITOR_ARGUMENTS = _FILE_ARGUMENTS | {"new_str": _string("For str_replace and insert: the new text.")}
_EDITOR_WITH_UNDO = _object(
    ["command", "path"], command=_one_of(*_FILE_COMMANDS, "undo_edit"), **_EARLY_EDITOR_ARGUMENTS
)
_EARLY_EDITORS = {
    "20241022": _EDITOR_WITH_UNDO,
    "20250124": _EDITOR_WITH_UNDO,
    "20250429": _object(["command", "path"], command=_one_of(*_FILE_COMMANDS), **_EARLY_EDITOR_ARGUMENTS),
}
_MEMORY = _object(
    ["command"],
    command=_one_of(*_FILE_COMMANDS, "delete", "rename"),
    **_FILE_ARGUMENTS,
    insert_text=_INSERT_TEXT,
    old_path=_string("For rename: the path now."),
    new_path=_string("For rename: the new path."),
)

_FIRST_ACTIONS = (
    *("screenshot", "key", "type", "mouse_move", "cursor_position"),
    *("left_click", "right_click", "middle_click", "double_click", "left_click_drag"),
)
_LATER_ACTIONS = ("triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait")
_POINTER_ARGUMENTS = {
    "coordinate": _list_of("integer", "The x and y of the place, from the top left corner."),
    "text": _string("For type: the text. For a key: its name as xdotool spells it, such as ctrl+s."),
}
_FIRST_COMPUTER = _object(["action"], action=_one_of(*_FIRST_ACTIONS), **_POINTER_ARGUMENTS)
_COMPUTER = _object(
    ["action"],
    action=_one_of(*_FIRST_ACTIONS, *_LATER_ACTIONS),
    **_POINTER_ARGUMENTS,
    start_coordinate=_list_of("integer", "For left_click_drag: the x and y at which it starts."),
    scroll_direction=_one_of("up", "down", "left", "right"),
    scroll_amount=_integer("For scroll: how many steps of the wheel."),
    duration=_integer("For hold_key and wait: the seconds."),
)

_TIMEOUT = _integer("The milliseconds after which to give up.")

_X_AND_Y = {"x": _integer("The pixels from the left edge."), "y": _integer("The pixels from the top edge.")}
_OPENAI_COMPUTER = _object(
    ["type"],
    type=_one_of("screenshot", "click", "double_click", "move", "scroll", "drag", "keypress", "type", "wait"),
    **_X_AND_Y,
    button=_one_of("left", "right", "wheel", "back", "forward"),
    scroll_x=_integer("For scroll: the pixels to the right."),
    scroll_y=_integer("For scroll: the pixels down."),
    path={"type": "array", "items": {"type": "object", "properties": _X_AND_Y}, "description": "For drag."},
    keys=_list_of("string", 'For keypress, such as ["CTRL", "S"].'),
    text=_string("For type."),
)

OPENAI_TOOLS = {
    "shell": Tool(
        "shell",
        "Run shell commands, one after another, and get the output and exit code of each.",
        _object(
            ["commands"],
            commands=_list_of("string", "The command lines."),
            timeout_ms=_TIMEOUT,
            max_output_length=_integer("The most characters of output to return."),
        ),
    ),
    "local_shell": Tool(
        "local_shell",
        "Run a program, and get its output.",
        _object(
            ["command"],
            command=_list_of("string", 'The program and its arguments, such as ["bash", "-lc", "ls"].'),
            working_directory=_string("The folder to run it in."),
            timeout_ms=_TIMEOUT,
        ),
    ),
    "apply_patch": Tool(
        "apply_patch",
        "Create, change or delete one file.",
        _object(
            ["type", "path"],
            type=_one_of("create_file", "update_file", "delete_file"),
            path=_string("The file's path."),
            diff=_string(
                "For create_file: the content, with + before each line. For update_file: hunks that each start with "
                "a line @@, and have a space before each line of context, - before each to remove and + before each "
                "to add."
            ),
        ),
    ),
    "tool_search": Tool(
        "tool_search",
        "Find more tools. Those that are found can be called from then on.",
        _object(["query"], query=_string("What the tool should do.")),
    ),
}
"""The tools of the Responses API that a harness runs, by their type, which is also the name that the model sees."""


def openai_computer(width: int, height: int) -> Tool:
    """Describe either of OpenAI's computer tools. The screen's size is 0 by 0 if the harness didn't state it."""
    screen = f"a screen of {width} by {height} pixels" if width and height else "a screen"
    return Tool("computer", f"Use the mouse and keyboard of {screen}. The result is a screenshot.", _OPENAI_COMPUTER)


def anthropic_tool(kind: str, name: str, width: int, height: int) -> Tool | None:
    """Describe a tool of the Messages API by its type, such as `bash_20250124`. None if no harness runs that type.

    `width` and `height` are those of the screen, if it controls one.
    """
    line, _, date = kind.rpartition("_")
    match line:
        case "bash":
            return Tool(name, "Run a command in a bash shell, which keeps its state between calls.", _BASH)
        case "text_editor":
            return Tool(name, _EDITS_FILES, _EARLY_EDITORS.get(date, _EDITOR))
        case "memory":
            return Tool(name, "Read and keep notes that outlast this conversation, as files under /memories.", _MEMORY)
        case "computer":
            purpose = f"Use the mouse and keyboard of a screen of {width} by {height} pixels."
            return Tool(name, purpose, _FIRST_COMPUTER if date == "20241022" else _COMPUTER)
    return None


def custom_parameters(grammar: Grammar | None) -> Json:
    """OpenAI's custom tools take free text. The model sees each as a function with this one string argument.

    A grammar is shown to the model, and isn't enforced.
    """
    description = "The tool's whole input."
    if grammar and grammar.syntax:
        description += f" It must follow this {grammar.syntax} grammar:\n{grammar.definition}"
    return _object(["input"], input=_string(description))


def custom_arguments(text: str) -> str:
    """Write a custom tool's input as the arguments of a function."""
    return msgspec.json.encode({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """Get a custom tool's input. If the model didn't use the one argument, the tool gets what it did write."""
    text = msgspec.json.decode(arguments).get("input")
    return text if isinstance(text, str) else arguments
