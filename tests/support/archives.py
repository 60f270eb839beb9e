"""Shipping a shard by hand, and holding an archive against its store."""

import os
import re

import pyarrow.parquet as pq

from recorder import read_trajectories
from recorder.archive.writer import ArchiveWriter
from recorder.encoding import safetensors_pieces
from recorder.store import outbox
from recorder.terms import Outcome
from tests.support.models import ROOT
from tests.support.records import record, turn
from trainer_bridge import export
from trainer_bridge.offline.formats import FORMATS

EXPORTS = [("streams", "parquet"), *((name, "jsonl") for name in FORMATS)]


async def add(writer, name, turns=None, images=None, **fields):
    """Record a finished session with one turn, unless told otherwise."""
    session = record(name, **{"outcome": Outcome.COMPLETED, "reward": 1.0} | fields)
    await writer.create(session)
    await writer.save(session, turns or [turn("t", None, [1, 2], [3])], images=images)


async def delete(writer, name):
    await writer.transact(lambda db: db.execute("DELETE FROM sessions WHERE id = ?", (name,)))


async def ship(writer, archive, everything=False):
    """Ship all that is due, as a gateway does. Gives the number of files."""
    if not (await writer.read(outbox.shipping)).receipt:
        await writer.transact(lambda db: outbox.begin_shipping(db, "receipt"))
    shipper, files = ArchiveWriter(writer.path, os.fspath(archive)), 0
    while shipment := shipper.ship(everything):
        await writer.transact(shipment.mark_shipped)
        files += 1
    return files


def files_of(archive):
    return sorted(archive.glob("sessions/*.parquet"))


def ids_by_file(archive):
    return [pq.read_table(path, columns=["id"])["id"].to_pylist() for path in files_of(archive)]


def everything_in(source):
    return [b"".join(safetensors_pieces(each)) for each in read_trajectories(source)]


def exports_of(source, folder, **options):
    """The bytes of an export in every format, and what each summary said."""
    found = {}
    for name, ending in EXPORTS:
        summary = export(source, folder / f"rows.{ending}", format=name, **options)
        found[name, ending] = (folder / f"rows.{ending}").read_bytes(), summary
    return found


def assert_equal_to_its_store(archive, store, folder, **options):
    expected = exports_of(store, folder, **options)
    assert all(summary.rows for _, summary in expected.values())
    assert exports_of(archive, folder, **options) == expected
    assert everything_in(archive) == everything_in(store)


def documented(language):
    """The one example in this language on the archive's page."""
    (block,) = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/operations.md").read_text(), re.DOTALL | re.M)
    return block
