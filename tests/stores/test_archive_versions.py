"""An archive of each version, as it was written then, reads whole. Its page says what is in it."""

import json
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recorder import read_trajectories
from recorder.archive.schema import ARCHIVE_VERSION, SCHEMA
from recorder.encoding import trajectory_json
from tests.stores.test_formats import like, lines
from tests.stores.write_archive import PNG
from tests.support.archives import documented, files_of
from tests.support.models import ROOT
from trainer_bridge import export

NEWEST = Path(__file__).with_name(f"archive-{ARCHIVE_VERSION}") / "archive"


@pytest.mark.parametrize("version", range(1, ARCHIVE_VERSION + 1))
def test_a_released_archive_gives_what_its_store_did(version, tmp_path):
    kept = Path(__file__).with_name(f"archive-{version}")
    trajectories, then = list(read_trajectories(kept / "archive")), lines(kept / "trajectories.jsonl")
    assert like([json.loads(trajectory_json(each)) for each in trajectories], then) == then
    assert [data for each in trajectories for data in each.image_bytes.values()] == [PNG, PNG]
    assert export(kept / "archive", tmp_path / "rows.jsonl").rows == 7
    assert like(lines(tmp_path / "rows.jsonl"), lines(kept / "rows.jsonl")) == lines(kept / "rows.jsonl")


def types_by_path(schema):
    types = {}
    for column in schema:
        if pa.types.is_list(column.type):
            types |= {(column.name, field.name): field.type for field in column.type.value_type}
        else:
            types[column.name,] = column.type
    return types


def test_within_a_version_columns_are_only_added():
    assert types_by_path(pq.read_schema(files_of(NEWEST)[0])).items() <= types_by_path(SCHEMA).items()


def test_every_column_is_on_the_archives_page():
    page = (ROOT / "docs/reference/fields.md").read_text()
    assert [name for path in types_by_path(SCHEMA) for name in path if f"`{name}`" not in page] == []


def test_duckdb_runs_the_documented_query_on_the_files_as_they_are():
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    found = db.execute(documented("sql").replace("s3://bucket/run-7", str(NEWEST))).fetchall()
    expected = [
        (each.id, each.task, each.reward, sum(turn.end - turn.start for turn in each.turns))
        for each in read_trajectories(NEWEST)
        if each.outcome == "completed"
    ]
    assert found == sorted(expected)
    assert ("revised", "t1", 0.75) in [row[:3] for row in found]
