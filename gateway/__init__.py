"""Stands between a harness and an engine. `gateway.turn` is the place to start reading."""

from gateway.templates.families import CALL_SYNTAXES, Family, register_family
from gateway.templates.parsers.calls import CallSyntax
from recorder.messages import Call

__all__ = ["CALL_SYNTAXES", "Call", "CallSyntax", "Family", "register_family"]
