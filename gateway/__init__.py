"""The server between a harness and an engine, which records the tokens of every turn.

The names here are for describing a model family of your own. To read how a turn works, start at `gateway.turn`.
"""

from gateway.templates.families import CALL_SYNTAXES, register_family
from gateway.templates.family import Family
from gateway.templates.parsers.calls import CallSyntax
from recorder.messages import Call

__all__ = ["CALL_SYNTAXES", "Call", "CallSyntax", "Family", "register_family"]
