"""A session as a Recorder fetches it: its rows of the store, each turn once. The receiver derives the streams.

The gateway decodes none of it, and the checksums are verified on arrival. The media type names the store's format, so a
gateway and a Recorder that differ in that can tell.
"""

from typing import Any

import msgspec
from msgspec import structs

from recorder.errors import DamagedStore
from recorder.images import digest_of
from recorder.requests import Evidence
from recorder.session import SessionRecord
from recorder.store import rows
from recorder.store.reader import Snapshot
from recorder.trajectory import Trajectory, build_trajectory

TURNS_FORM = "application/x-tokentape-turns-2"
_SIGNATURE = TURNS_FORM.encode()


class _Packed(msgspec.Struct):
    record: bytes
    """It is JSON, since metadata may hold integers that are too long for MessagePack."""
    contexts: list[dict[str, Any]]
    turns: list[dict[str, Any]]
    delivered: dict[str, bool]
    image_bytes: dict[str, bytes]


def pack_turns(shard: Snapshot, record: SessionRecord) -> bytes:
    """Encode one of a shard's sessions."""
    contexts, turns, delivered = shard.turn_rows(record.id)
    digests = [digest for (digest,) in shard.select("SELECT digest FROM image_uses WHERE session = ?", record.id)]
    public = msgspec.json.encode(structs.replace(record, key_hash=None, owner=None, evidence=Evidence()))
    return _SIGNATURE + msgspec.msgpack.encode(_Packed(public, contexts, turns, delivered, shard.image_bytes(digests)))


def is_in_turns_form(answer: bytes) -> bool:
    """Tell what `pack_turns` wrote from what another release of the gateway sends."""
    return answer.startswith(_SIGNATURE)


def unpack_turns(packed: bytes) -> Trajectory:
    """Decode what `pack_turns` wrote. Raises DamagedStore if it isn't what the gateway once committed."""
    try:
        sent = msgspec.msgpack.decode(packed.removeprefix(_SIGNATURE), type=_Packed)
        record = msgspec.json.decode(sent.record, type=SessionRecord)
        tree = rows.read_tree(record, sent.contexts, sent.turns, sent.delivered)
        if tree.image_digests() != set(map(digest_of, sent.image_bytes.values())):
            raise ValueError("it hasn't the images that its turns name")
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedStore(f"A session from the gateway's store is damaged: {error}.") from error
    return build_trajectory(record, tree, sent.image_bytes)
