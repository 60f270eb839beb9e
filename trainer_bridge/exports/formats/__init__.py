"""What an export's rows can be. Most formats have one for each stream."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from recorder.errors import TokentapeError
from trainer_bridge.exports.formats import atif, sft, streams, tinker
from trainer_bridge.exports.formats.source import RowSource

RowMaker = Callable[[RowSource], Iterable[dict[str, Any]]]
"""Makes the rows of a session that counts."""

FORMATS: dict[str, RowMaker] = {
    "streams": streams.rows,
    "tinker": tinker.rows,
    "sft": sft.rows,
    "prompt_completion": sft.prompt_completion_rows,
    "atif": atif.rows,
}
SESSIONS = "sessions"

_FORMATS_WITH = {"text": ["streams"], "reasoning": ["sft", "prompt_completion"], "teacher": ["streams", "tinker"]}


def check_options(format: str, options: Mapping[str, object]) -> None:
    """Raise for an unknown format, and for one of `options` that is set though the format has no room for it."""
    if format not in (*FORMATS, SESSIONS):
        raise TokentapeError(f"There is no format {format!r}. Choose from: {', '.join([*FORMATS, SESSIONS])}.")
    for name, formats in _FORMATS_WITH.items():
        if options[name] and format not in formats:
            raise TokentapeError(f"`{name}` is for the format {' or '.join(formats)}, and not for {format}.")
