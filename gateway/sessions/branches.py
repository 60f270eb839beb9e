"""A session that starts from a turn of another. It gets its own copy of the path, and so outlives its source."""

from typing import Any

import numpy as np
from msgspec import Struct, structs

from gateway.errors import InvalidRequest
from gateway.options import NewSession, StartFrom
from gateway.request import Request
from gateway.sessions.matching import Match
from gateway.sessions.outcome import TurnNames
from recorder.messages import Message, PlacedImage, Tool
from recorder.session import SessionRecord
from recorder.store.reader import Snapshot
from recorder.terms import BESIDE_THE_CONVERSATION, FinishReason, Origin
from recorder.tree import Tree
from recorder.turn import LOGPROB, TOKEN_ID, Context, KindRuns, RequestMark, Turn

_HOW_IT_WAS_RENDERED = ("prefill", "template_args")


class _Step(Struct):
    """As much of a turn as it takes to match it and to go on from it."""

    id: str
    request: RequestMark
    context_ids: bytes
    replayed: tuple[Message, ...]
    tools: tuple[Tool, ...]
    rewritten: tuple[Message, ...] | None
    images: tuple[PlacedImage, ...]
    token_ids: bytes
    finish_reason: FinishReason
    stop_string: str | None
    reply: Message
    provenance: dict[str, Any]
    created_at: float
    kinds: KindRuns


class Excerpt(Struct):
    """The path to one turn of a session, in a form that can be sent to another worker."""

    model: str
    template_args: dict[str, Any]
    steps: list[_Step]
    image_bytes: dict[str, bytes]


def read_excerpt(shard: Snapshot, source: SessionRecord, start: StartFrom) -> Excerpt:
    """Read the path that `start` names in the session `source`."""
    tree = shard.tree(source)
    last, *other_choices = TurnNames(source.id, tree).find(start.turn, "start_from")
    if other_choices:
        raise InvalidRequest(f"start_from names {start.turn!r}, which has several choices. Give one choice's turn id.")
    if last.is_helpers:
        raise InvalidRequest(f"start_from names {start.turn!r}, which is a helper's turn and not the policy's.")
    path = tree.path(last)
    return Excerpt(
        model=source.model,
        template_args=source.options.get("template_args", {}),
        steps=[_step(turn, source.id) for turn in path],
        image_bytes=shard.image_bytes(Tree(path).image_digests()),
    )


def inherited_tree(excerpt: Excerpt, new: NewSession, model_digest: str) -> Tree:
    """The turns that a new session begins with. Raises if their ids wouldn't mean the same in it."""
    if excerpt.model != model_digest:
        raise InvalidRequest("start_from names a session that was recorded under another tokenizer or template.")
    if excerpt.template_args != new.template_args:
        raise InvalidRequest(
            f"start_from names a session whose template_args are {excerpt.template_args}. Give the branch the same."
        )
    tree = Tree()
    parent = None
    for step in excerpt.steps:
        parent = _turn(step, parent)
        tree.add(parent)
    return tree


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


def _step(turn: Turn, source_id: str) -> _Step:
    kept = {name: turn.provenance[name] for name in _HOW_IT_WAS_RENDERED if name in turn.provenance}
    return _Step(
        id=turn.id,
        request=structs.replace(turn.request, idempotency_key=None),
        context_ids=turn.context.token_ids.tobytes(),
        replayed=turn.context.replayed,
        tools=turn.context.tools,
        rewritten=turn.context.rewritten,
        images=turn.context.images,
        token_ids=turn.token_ids.tobytes(),
        finish_reason=turn.finish_reason,
        stop_string=turn.stop_string,
        reply=turn.reply,
        provenance=kept | {"inherited_from": source_id},
        created_at=turn.created_at,
        kinds=turn.kinds,
    )


def _turn(step: _Step, parent: Turn | None) -> Turn:
    context_ids = np.frombuffer(step.context_ids, TOKEN_ID)
    token_ids = np.frombuffer(step.token_ids, TOKEN_ID)
    context_start = parent.end if parent else 0
    return Turn(
        id=step.id,
        parent=parent.id if parent else None,
        origin=None if parent else Origin.FIRST,
        request=step.request,
        context=Context(step.id, context_ids, step.replayed, step.tools, step.rewritten, step.images),
        start=context_start + len(context_ids),
        token_ids=token_ids,
        logprobs=np.zeros(len(token_ids), LOGPROB),
        versions=(),
        finish_reason=step.finish_reason,
        stop_string=step.stop_string,
        reply=step.reply,
        provenance=step.provenance,
        created_at=step.created_at,
        kinds=step.kinds,
    )
