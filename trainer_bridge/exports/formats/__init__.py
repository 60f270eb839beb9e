"""What an export's rows can be. Each format gives one row for each stream of a session."""

from collections.abc import Callable, Iterable
from typing import Any

from recorder.tree import Tree
from trainer_bridge.exports.formats import atif, sft, streams, tinker
from trainer_bridge.groups import Member

FORMATS: dict[str, Callable[[Member, Tree], Iterable[dict[str, Any]]]] = {
    "streams": streams.rows,
    "tinker": tinker.rows,
    "sft": sft.rows,
    "atif": atif.rows,
}
