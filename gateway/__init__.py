"""The server between a harness and an engine, which records the tokens of every turn.

The names here are for describing a model family of your own. To read how a turn works, start at `gateway.turn`.
"""

from typing import TYPE_CHECKING

from recorder.lazy import importing_on_use

if TYPE_CHECKING:
    from gateway.templates.families import CALL_SYNTAXES, Family, register_family
    from gateway.templates.parsers.base import CallSyntax
    from recorder.messages import Call
else:
    __getattr__ = importing_on_use(
        __name__,
        {
            "CALL_SYNTAXES": "gateway.templates.families",
            "register_family": "gateway.templates.families",
            "Family": "gateway.templates.families",
            "CallSyntax": "gateway.templates.parsers.base",
            "Call": "recorder.messages",
        },
    )

__all__ = ["CALL_SYNTAXES", "Call", "CallSyntax", "Family", "register_family"]
