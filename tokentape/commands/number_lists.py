"""Flags that take a list of numbers."""

import re

from gateway.errors import InvalidFlag


def whole_numbers(text: str | None, option: str) -> list[int]:
    """Parse a list such as `1,4`, in order and without repeats. `option` names the flag in the error."""
    if text is None:
        return []
    parts = text.replace(",", " ").split()
    if not parts or not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):
        raise InvalidFlag(f"{option} takes whole numbers from 1 with commas between them, and not {text!r}.")
    return sorted(set(map(int, parts)))
