"""Sends a session in the form that was asked for, with no more than a few of its streams in memory."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fastapi import Response
from fastapi.responses import StreamingResponse

from gateway.sessions.registry import no_such_session
from recorder.encoding import SAFETENSORS, json_pieces, safetensors_pieces
from recorder.store.reader import Snapshot
from recorder.trajectory import derive_streams, outline_of
from recorder.turns_form import TURNS_FORM, pack_turns

_CHUNK_BYTES = 1 << 20
_STREAMS_HELD = 2  # Safetensors takes five passes over the streams. More than these are derived anew for each.


def trajectory_response(session_id: str, accepted: str, shard: Snapshot) -> Response:
    """Read a session, and give the response that sends it. `accepted` is the request's Accept header."""
    record = shard.session(session_id)
    if not record:
        raise no_such_session(session_id)
    if TURNS_FORM in [kind.strip() for kind in accepted.split(",")]:
        return Response(pack_turns(shard, record), media_type=TURNS_FORM)

    tree = shard.tree(record)
    outline = outline_of(record, tree)
    if "safetensors" not in accepted:
        pieces = json_pieces(outline, derive_streams(outline, tree))
        return StreamingResponse(_in_chunks(pieces), media_type="application/json")
    outline = replace(outline, image_bytes=shard.image_bytes(tree.image_digests()))
    if len(tree.leaves()) > _STREAMS_HELD:
        pieces = safetensors_pieces(outline, partial(derive_streams, outline, tree))
    else:
        streams = list(derive_streams(outline, tree))
        pieces = safetensors_pieces(outline, lambda: streams)
    return StreamingResponse(_in_chunks(pieces), media_type=SAFETENSORS)


def _in_chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Each chunk is made in a thread, so small pieces are put together."""
    held = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= _CHUNK_BYTES:
            yield b"".join(held)
            held = []
            size = 0
    yield b"".join(held)
