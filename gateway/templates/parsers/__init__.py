"""Splits a reply into reasoning, text and calls. Parsers repair nothing, never raise, and take linear time."""
