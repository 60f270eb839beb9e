"""Tokentape's front door: the command line and the demo."""

__all__: list[str] = []
