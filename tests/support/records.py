"""Records and turns made by hand, for tests that need no gateway."""

from dataclasses import replace

from msgspec.structs import replace as replace_fields

from recorder.messages import Call, Image, Message, PlacedImage, Tool, digest_of
from recorder.session import SessionRecord
from recorder.terms import FinishReason, Origin, Outcome
from recorder.trajectory import build_trajectory
from recorder.tree import Tree
from recorder.turn import Context, RequestMark, Turn, VersionSpan, pack_ids, pack_logprobs


def record(id, **fields):
    return SessionRecord(**{"id": id, "model": "m", "created_at": 1.0, "expires_at": 2.0} | fields)


def turn(id, parent, context, sampled, logprobs=None, origin=None):
    return Turn(
        id=id,
        parent=parent and parent.id,
        origin=origin or (None if parent else Origin.FIRST),
        request=RequestMark(id, id),
        context=Context(id, pack_ids(context), (Message("user", "é"),), () if parent else (Tool("f", "", {"a": 1}),)),
        start=(parent.end if parent else 0) + len(context),
        token_ids=pack_ids(sampled),
        logprobs=pack_logprobs(logprobs or [-token_id / 10 for token_id in sampled]),
        versions=(VersionSpan("7", 0, len(sampled)),),
        finish_reason=FinishReason.STOP,
        stop_string=None,
        reply=Message("assistant", "a", "r", (Call("c", "f", "{}"),)),
        provenance={"engine": "none"},
        created_at=1.5,
    )


def with_image(turn, data, width=4, height=3):
    """The turn, with an image whose file is `data` in its message. All of the context's ids are the image's run."""
    digest, context = digest_of(data), turn.context
    message = replace_fields(context.replayed[0], images=(Image(digest, width, height, offset=1),))
    placed = PlacedImage(digest, turn.start - len(context.token_ids), turn.start, width, height)
    return replace(turn, context=replace(context, replayed=(message,), images=(placed,)))


def trajectory(reward, group="g", outcome="completed", versions=("7",)):
    """A version may be a pair, for a token that was sampled between the two."""
    session = record("s", group=group, reward=reward, outcome=Outcome(outcome))
    spans = [
        VersionSpan(None, n, n + 1, v) if isinstance(v, tuple) else VersionSpan(v, n, n + 1)
        for n, v in enumerate(versions)
    ]
    return build_trajectory(session, Tree([replace(turn("t", None, [1], [2] * len(spans)), versions=tuple(spans))]))
