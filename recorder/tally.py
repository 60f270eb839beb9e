"""A session's turns in a few figures. They are kept at its finish, so that an overview needn't read any tokens."""

from collections import Counter

from msgspec import Struct

from recorder.tree import Tree


class Tally(Struct, frozen=True):
    """Of the turns that are trained."""

    turns: int = 0
    streams: int = 0
    trained_tokens: int = 0
    longest_stream: int = 0
    finish_reasons: dict[str, int] = {}
    versions: tuple[str | None, ...] = ()
    """Each once, in the order in which they came. A token between two counts as the older."""


def tally_of(tree: Tree) -> Tally:
    turns = [turn for turn in tree if tree.is_trained(turn)]
    versions = (span.between[0] if span.between else span.version for turn in turns for span in turn.versions)
    return Tally(
        turns=len(turns),
        streams=len(tree.leaves()),
        trained_tokens=sum(len(turn.token_ids) for turn in turns),
        longest_stream=max((turn.end for turn in turns), default=0),
        finish_reasons=dict(Counter(str(turn.finish_reason) for turn in turns)),
        versions=tuple(dict.fromkeys(versions)),
    )
