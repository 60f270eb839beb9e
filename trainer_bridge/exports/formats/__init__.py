"""What an export's rows can be. Each format gives one row for each stream of a session."""

from collections.abc import Callable, Iterable
from typing import Any

from recorder.tree import Tree
from trainer_bridge.exports.formats import atif, sft, streams, tinker
from trainer_bridge.groups import Member

RowMaker = Callable[[Member, Tree], Iterable[dict[str, Any]]]
"""Makes the rows of a member. The tree holds its turns, for a format that needs their messages."""

FORMATS: dict[str, RowMaker] = {
    "streams": streams.rows,
    "tinker": tinker.rows,
    "sft": sft.rows,
    "atif": atif.rows,
}
