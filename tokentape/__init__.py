"""Tokentape's front door: the command line, the demo and the viewer."""

__all__: list[str] = []
