"""The server between a harness and an engine, which records the tokens of every turn.

The names here are for describing a model family of your own. To read how a turn works, start at `gateway.turn`.
"""

from typing import TYPE_CHECKING

from recorder.lazy import importing_on_use

if TYPE_CHECKING:
    from gateway.templates.families import CALL_SYNTAXES, register_family
    from gateway.templates.family import Family
    from gateway.templates.parsers.calls import CallSyntax
    from recorder.messages import Call
else:
    __getattr__ = importing_on_use(
        __name__,
        {
            "CALL_SYNTAXES": "gateway.templates.families",
            "register_family": "gateway.templates.families",
            "Family": "gateway.templates.family",
            "CallSyntax": "gateway.templates.parsers.calls",
            "Call": "recorder.messages",
        },
    )

__all__ = ["CALL_SYNTAXES", "Call", "CallSyntax", "Family", "register_family"]
