"""OpenAI's custom tools take free text. The model sees each as a function with one string argument."""

import msgspec

from gateway.apis.wire import Json

_INPUT = "input"


def parameters(syntax: str = "", definition: str = "") -> Json:
    """Make the schema of the one argument. A grammar is shown to the model, and isn't enforced."""
    description = "The tool's whole input."
    if syntax:
        description += f" It must follow this {syntax} grammar:\n{definition}"
    argument = {"type": "string", "description": description}
    return {"type": "object", "properties": {_INPUT: argument}, "required": [_INPUT]}


def arguments_of(text: str) -> str:
    """Write a custom tool's input as the arguments of a function."""
    return msgspec.json.encode({_INPUT: text}).decode()


def input_of(arguments: str) -> str:
    """Get a custom tool's input. If the model didn't use the one argument, the tool gets what it did write."""
    text = msgspec.json.decode(arguments).get(_INPUT)
    return text if isinstance(text, str) else arguments
