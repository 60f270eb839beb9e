"""The Responses API's computer tool, as a function with which any model can ask for one action at a time."""

from typing import Literal

import msgspec
from msgspec import Struct

from gateway.apis.wire import Json
from recorder.messages import Tool

COMPUTER_TYPES = ("computer", "computer_use_preview")
NAME = "computer"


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

_ACTIONS = ["screenshot", "click", "double_click", "move", "scroll", "drag", "keypress", "type", "wait"]
_X_AND_Y = {
    "x": {"type": "integer", "description": "The pixels from the left edge."},
    "y": {"type": "integer", "description": "The pixels from the top edge."},
}
_ARGUMENTS = {
    "type": {"type": "string", "enum": _ACTIONS},
    **_X_AND_Y,
    "button": {"type": "string", "enum": ["left", "right", "wheel", "back", "forward"]},
    "scroll_x": {"type": "integer", "description": "For scroll: the pixels to the right."},
    "scroll_y": {"type": "integer", "description": "For scroll: the pixels down."},
    "path": {"type": "array", "items": {"type": "object", "properties": _X_AND_Y}, "description": "For drag."},
    "keys": {"type": "array", "items": {"type": "string"}, "description": 'For keypress, such as ["CTRL", "S"].'},
    "text": {"type": "string", "description": "For type."},
}


def computer_tool(width: int, height: int) -> Tool:
    """Describe the tool to the model. The screen's size is 0 by 0 if the harness didn't state it."""
    screen = f"a screen of {width} by {height} pixels" if width and height else "a screen"
    purpose = f"Use the mouse and keyboard of {screen}. The result is a screenshot."
    return Tool(NAME, purpose, {"type": "object", "properties": _ARGUMENTS, "required": ["type"]})


def computer_call_fields(arguments: str, kind: str) -> Json:
    """The fields of the item for a call to a tool of the type `kind`. Raises ValidationError if it is no action."""
    action = msgspec.to_builtins(msgspec.json.decode(arguments, type=_Action, strict=False))
    actions = {"actions": [action]} if kind == "computer" else {"action": action}
    return {"type": "computer_call", **actions, "pending_safety_checks": []}
