"""A reply's text to its reasoning, words and calls. Parsers repair nothing, never raise, and take linear time."""
