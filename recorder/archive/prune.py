"""Removing groups from an archive. What stays of them is written first, and from then on readers pass over their rows.

Then each file with such rows is written again under another name, and removed. A prune that is cut short leaves only
bytes too many, which the next one frees.
"""

import io
import tempfile
import time
from collections.abc import Container, Iterator, Sequence
from pathlib import Path, PurePosixPath

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from recorder.archive.files import PRUNED, SESSIONS, SHIPPED, ArchiveFiles
from recorder.archive.index import Identity
from recorder.archive.writer import parquet_writer
from recorder.session import PrunedGroup
from recorder.store.schema import decoding

_DELETION = ("shard", "shard_id", "revision", "number", "id", "group", "created_at")


def read_remains(files: ArchiveFiles) -> tuple[list[bytes], set[Identity]]:
    """Each group that has been pruned, packed; and the sessions of all."""
    groups: dict[frozenset[Identity], bytes] = {}  # Two prunes at once may both have taken a group.
    for name in files.names_in(PRUNED):
        with decoding(Path(name)):
            for packed in msgspec.msgpack.decode(files.read(name), type=list[bytes]):
                groups[frozenset((each.id, each.created_at) for each in PrunedGroup.unpack(packed).members)] = packed
    return list(groups.values()), set().union(*groups)


def remove(files: ArchiveFiles, remains: Sequence[bytes]) -> None:
    """Remove the groups of which these are to stay."""
    if remains:
        files.put(f"{PRUNED}/{time.time_ns()}.msgpack", io.BytesIO(msgspec.msgpack.encode(remains)))
    _, pruned = read_remains(files)
    names = files.session_files()
    # A shard's newest file stays even if it has no session left, since it knows of the run's rollbacks.
    newest = {_origin(name).partition("-")[2]: _origin(name) for name in names}.values()
    for name in names if pruned else ():
        with files.explained("prune"), files.open(name) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            rows = file.read(["id", "created_at", "deleted"]).to_pylist()
            doomed = [row for row in rows if (row["id"], row["created_at"]) in pruned]
            is_needed = len(doomed) < len(rows) or _origin(name) in newest
            if is_needed and all(row["deleted"] for row in doomed):
                continue
            if is_needed:
                _write_again(files, f"{_origin(name)}_{len(doomed):05}", file, pruned)
        files.remove(f"{SHIPPED}/{PurePosixPath(name).stem}")
        files.remove(name)


def _origin(name: str) -> str:
    """The revision and the shard's id, with which a file's name begins."""
    return PurePosixPath(name).stem.partition("_")[0]


def _write_again(files: ArchiveFiles, stem: str, file: pq.ParquetFile, pruned: Container[Identity]) -> None:
    with tempfile.TemporaryFile() as new:
        with parquet_writer(new, file.schema_arrow) as writer:
            for table in _row_groups_without(file, pruned):
                writer.write_table(table)
        new.seek(0)
        files.put(f"{SESSIONS}/{stem}.parquet", new)
    files.put(f"{SHIPPED}/{stem}", io.BytesIO())


def _row_groups_without(file: pq.ParquetFile, pruned: Container[Identity]) -> Iterator[pa.Table]:
    """A pruned session's row becomes that of a deleted one. Its images move to the first row that still uses them."""
    loose_images: dict[str, object] = {}
    deletions = []
    for number in range(file.num_row_groups):
        table, kept, images = file.read_row_group(number), [], []
        for index, row in enumerate(table.select([*_DELETION, "images", "image_uses"]).to_pylist()):
            loose_images |= {image["digest"]: image for image in row["images"] or ()}
            if (row["id"], row["created_at"]) in pruned:
                deletions.append({name: row[name] for name in _DELETION} | {"deleted": True})
            else:
                kept.append(index)
                digests = [use["digest"] for use in row["image_uses"] or ()]
                images.append([loose_images.pop(digest) for digest in digests if digest in loose_images])
        if kept:
            column = table.field("images")
            position = table.schema.get_field_index(column.name)
            yield table.take(kept).set_column(position, column, pa.array(images, column.type))
    yield pa.Table.from_pylist(deletions, file.schema_arrow)
