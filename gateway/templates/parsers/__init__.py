"""Splits a reply into reasoning, text and calls. Parsers repair nothing, never raise, and take linear time.

A broken or cut-off call comes back as text, and is trained like any other tokens. JSON arguments are passed on byte for
byte. Those between tags are typed from the tool's schema, and a value that isn't of its type stays a string. The
newlines that a template puts around reasoning and calls aren't content.
"""
