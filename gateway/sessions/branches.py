"""A session that starts from a turn of another. It gets its own copy of the path, and so outlives its source."""

from base64 import b64decode
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from gateway.errors import InvalidRequest
from gateway.options import NewSession, StartFrom
from gateway.request import Request
from gateway.sessions.matching import Match
from gateway.sessions.outcome import TurnNames
from recorder.session import SessionRecord
from recorder.store.reader import Snapshot
from recorder.terms import BESIDE_THE_CONVERSATION, Origin
from recorder.tree import Tree
from recorder.turn import Turn

_HOW_IT_WAS_RENDERED = ("prefill", "template_args")


class Excerpt(msgspec.Struct):
    """The path to one turn of a session, in a form that can be sent to another worker."""

    model: str
    template_args: dict[str, Any]
    turns: bytes
    """As JSON, in which an array is its dtype and its bytes."""
    image_bytes: dict[str, bytes]


def read_excerpt(shard: Snapshot, source: SessionRecord, start: StartFrom) -> Excerpt:
    """Read the path that `start` names in the session `source`."""
    tree = shard.tree(source)
    last, *other_choices = TurnNames(source.id, tree).find(start.turn, "start_from")
    if other_choices:
        raise InvalidRequest(f"start_from names {start.turn!r}, which has several choices. Give one choice's turn id.")
    if last.is_helpers:
        raise InvalidRequest(f"start_from names {start.turn!r}, which is a helper's turn and not the policy's.")
    turns = [_inherited(turn, source.id) for turn in tree.path(last)]
    return Excerpt(
        model=source.model,
        template_args=source.options.get("template_args", {}),
        turns=msgspec.json.encode(turns, enc_hook=lambda array: (array.dtype.str, array.tobytes())),
        image_bytes=shard.image_bytes(Tree(turns).image_digests()),
    )


def inherited_tree(excerpt: Excerpt, new: NewSession, model_digest: str) -> Tree:
    """The turns that a new session begins with. Raises if their ids wouldn't mean the same in it."""
    if excerpt.model != model_digest:
        raise InvalidRequest("start_from names a session that was recorded under another tokenizer or template.")
    if excerpt.template_args != new.template_args:
        raise InvalidRequest(
            f"start_from names a session whose template_args are {excerpt.template_args}. Give the branch the same."
        )

    def array(_: type, packed: list[str]) -> Any:
        dtype, data = packed
        return np.frombuffer(b64decode(data), dtype)

    return Tree(msgspec.json.decode(excerpt.turns, type=list[Turn], dec_hook=array))


def require_replayed_start(tree: Tree, request: Request, match: Match) -> None:
    """Refuse the request that opens a branch's conversation, unless it replays all that the branch starts from."""
    if request.purpose in BESIDE_THE_CONVERSATION:
        return
    inherited = 0
    for turn in tree:
        if turn.is_inherited:
            inherited += 1
        elif not inherited or turn.request.purpose not in BESIDE_THE_CONVERSATION:
            return
    replayed = len([turn for turn in match.path if turn.is_inherited])
    if replayed < inherited:
        raise InvalidRequest(
            "This session has start_from, so its first request has to replay the conversation through that turn's "
            f"reply, with the same tools. It replays {replayed} of the {inherited} turns."
        )


def _inherited(turn: Turn, source_id: str) -> Turn:
    """As much of a turn as it takes to match it and to go on from it."""
    kept = {name: turn.provenance[name] for name in _HOW_IT_WAS_RENDERED if name in turn.provenance}
    return Turn(
        id=turn.id,
        parent=turn.parent,
        origin=None if turn.parent else Origin.FIRST,
        request=msgspec.structs.replace(turn.request, idempotency_key=None),
        context=replace(turn.context, id=turn.id),
        start=turn.start,
        token_ids=turn.token_ids,
        logprobs=np.zeros_like(turn.logprobs),
        versions=(),
        finish_reason=turn.finish_reason,
        stop_string=turn.stop_string,
        reply=turn.reply,
        provenance=kept | {"inherited_from": source_id},
        created_at=turn.created_at,
        kinds=turn.kinds,
    )
