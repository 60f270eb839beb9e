import datetime
import json

import pyarrow
import pyarrow.parquet
import pytest

from recorder import TokentapeError
from tokentape.runs.task_file import ROW_BYTES, read_rows

ROWS = [{"id": "007", "prompt": 'Say "é, 日本",\nthen stop.', "hint": "x"}, {"id": "b", "prompt": "1,5", "hint": ""}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'id,prompt,hint\n007,"Say ""é, 日本"",\nthen stop.",x\nb,"1,5",\n'


def read(tmp_path, content):
    path = tmp_path / "tasks"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [{"id": row.id, **row.fields} for row in read_rows(path)]


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
        LINES.encode("utf-16"),
        json.dumps(ROWS, indent=2),
        CSV,
        "\ufeff" + CSV.replace("id,prompt", " ID , prompt"),
        "[Draft] Tasks of May\n,,\n" + CSV + ",,\nid,prompt,hint\n",
        'id;prompt;hint\n007;"Say ""é, 日本"",\nthen stop.";x\nb;1,5'.encode("utf-16"),
        ',id,prompt,hint\n0,007,"Say ""é, 日本"",\nthen stop.",x\n1,b,"1,5",\n',
    ],
    ids=["lines", "windows", "utf-16", "list", "csv", "headings", "title", "semicolons", "pandas"],
)
def test_a_file_as_people_save_it_gives_the_same_tasks(tmp_path, content):
    assert read(tmp_path, content) == ROWS


def test_a_cell_keeps_its_indent_unless_the_header_has_spaces_too(tmp_path):
    assert read(tmp_path, "id,code\na,    return x\n") == [{"id": "a", "code": "    return x"}]
    assert read(tmp_path, 'id, code\na, "x, y"\n') == [{"id": "a", "code": "x, y"}]


def test_parquets_values_become_json(tmp_path):
    row = {"id": 7, "day": datetime.date(2030, 1, 2), "score": float("nan"), "tests": ["a", "b"]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "written")
    expected = {"id": "7", "day": "2030-01-02", "score": None, "tests": ["a", "b"]}
    assert read(tmp_path, (tmp_path / "written").read_bytes()) == [expected]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no tasks"),
        ("id,prompt\n", "has no tasks"),
        ('{"id": 1}\n\n{"id": "1"}', "line 3, repeats the id '1' of line 1"),
        ('{"id": 1}\n{"name": "b"}', "line 2, has no id"),
        ('{"id": 1}\n[2]', "line 2, has to be an object"),
        ('{"id": 1}\n{"id": 2', "line 2, isn't JSON"),
        ('{"id": 1.5}', "neither text nor a whole number"),
        ('{"id": "a", "text": "\\ud800"}', "line 1, can't be a session's metadata"),
        ('{"id": "a", "deep": ' + "[" * 127 + "]" * 127 + "}", "nested"),
        (json.dumps({"id": "a", "text": "x" * ROW_BYTES}), "into the task's workspace"),
        ("name,prompt\na,b\n", "column named id"),
        ("id,prompt,prompt\na,b,c\n", "two fields named 'prompt'"),
        ("id,prompt\na,Hello, you\n", "line 2, has a cell under no heading"),
        ("id,prompt\na,Hello\nExported in May\n", "line 3, has a single cell"),
        ('id,prompt\na,"Hello\nb,Bye\n', "line 2, isn't CSV"),
        ("id,prompt\na,é\n".encode("cp1252"), "UTF-8"),
        (b"PK\x03\x04", "a spreadsheet"),
        (b"PAR1 cut short", "as Parquet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_cause_and_its_place(tmp_path, content, cause):
    with pytest.raises(TokentapeError, match=cause):
        read(tmp_path, content)
