"""What the commands print with, and read their flags with."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from gateway.errors import InvalidFlag

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)  # Names and replies are not markup.


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar on stderr, and give the function that moves it: `advance(done, total)`."""
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as bar:
        task = bar.add_task(label, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)


@cache
def warn_once(message: str) -> None:
    """Print a warning on stderr, unless the same one has been printed."""
    print(f"Warning: {message}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    """Put a number before a noun, as in "1 row" or "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def whole_numbers(text: str | None, option: str) -> list[int]:
    """Parse a list such as `1,4`, in order and without repeats. `option` names the flag in the error."""
    if text is None:
        return []
    parts = text.replace(",", " ").split()
    if not parts or not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):
        raise InvalidFlag(f"{option} takes whole numbers from 1 with commas between them, and not {text!r}.")
    return sorted(set(map(int, parts)))
