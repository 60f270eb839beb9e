"""From a file of tasks to each task's name and command. The rows are made up, in the shapes of published files."""

import datetime
import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from recorder import TokentapeError
from tests.support.processes import tokentape_in_process

ROWS = [{"id": "007", "prompt": 'Say "é, 日本",\nthen stop.', "hint": "x"}, {"id": "b", "prompt": "1,5", "hint": ""}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'id,prompt,hint\n007,"Say ""é, 日本"",\nthen stop.",x\nb,"1,5",\n'
ROW = {"id": "a", "prompt": "$(date); {id} 'x'", "tests": ["é", {"n": 1}], "the hint": "h", "none": None, "blank": ""}


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Gives each task's id and its command's last argument, as a run has them when it turns to its gateway."""
    monkeypatch.chdir(tmp_path)
    found = []

    async def look(run, dataset, log_folder):
        found.extend((task.id, task.play.__self__.command[-1]) for task in dataset())
        return True

    def planned(content, *command, flags=()):
        found.clear()
        Path("tasks").write_bytes(content if isinstance(content, bytes) else content.encode())
        tokentape_in_process("run", "--tasks", "tasks", "--name", "n", *flags, "--", *(command or ["echo", "{prompt}"]))
        return list(found)

    monkeypatch.setattr("tokentape.runs.run.Run.sample_dataset", look)
    return planned


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        gzip.compress(LINES.replace('"id"', '"task_id"').encode()),
        "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
        LINES.encode("utf-16"),
        json.dumps(ROWS, indent=2).replace('"id"', '"instance_id"'),
        CSV,
        "\ufeff" + CSV.replace("id,prompt", " Task ID , Prompt"),
        "[Draft] Tasks of May\n,,\n" + CSV + ",,\nid,prompt,hint\n",
        'id;prompt;hint\n007;"Say ""é, 日本"",\nthen stop.";x\nb;1,5'.encode("utf-16"),
        ',id,prompt,hint\n0,007,"Say ""é, 日本"",\nthen stop.",x\n1,b,"1,5",\n',
    ],
    ids=["lines", "gzip", "windows", "utf-16", "list", "csv", "headings", "title", "semicolons", "pandas"],
)
def test_a_file_as_people_save_it_gives_the_same_tasks(planned, content):
    assert planned(content) == [(row["id"], row["prompt"]) for row in ROWS]


def test_a_row_without_an_id_is_named_by_its_content_wherever_it_stands(planned):
    one, two = '{"prompt": "One?", "answer": "1"}\n', '{"prompt": "Two?", "answer": "2"}\n'
    first, second, again = planned(one + two + one)
    assert planned("Answer,Prompt\n2,Two?\n1,One?\n") == [second, first]
    assert (again[0], first[0] != second[0]) == (f"{first[0]}#2", True)


def test_nemo_gyms_rows_may_share_an_id_and_a_path_reaches_into_them(planned):
    rows = [{"id": 1, "responses_create_params": {"input": [{"content": text}]}} for text in ("A", "B")]
    path = "{responses_create_params.input[0].content}"
    assert planned(json.dumps(rows), "echo", path) == [("1", "A"), ("1#2", "B")]


def test_a_cell_is_read_as_it_stands(planned):
    assert planned("id,prompt\nsum,    return x\n") == [("sum", "    return x")]
    assert planned('id, prompt\na, "x, y"\n') == [("a", "x, y")]


def test_a_task_may_begin_as_a_row_of_totals_does(planned):
    prompts = ["Count to 10", "Sum 2 and 3", "Total of 2 and 3", "Mean of 1 2", "Sum: 2+3", "Count sheep"]
    assert [prompt for _, prompt in planned("prompt,answer\n" + ",5\n".join(prompts) + ",5")] == prompts


def test_parquets_values_become_json(planned, tmp_path):
    row = {"id": 7, "day": datetime.date(2030, 1, 2), "scores": [float("nan")], "large": "x" * 2_000_000}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "written")
    assert planned((tmp_path / "written").read_bytes(), "echo", "{day} {scores}") == [("7", "2030-01-02 [null]")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("id,prompt\n", "has no tasks"),
        ('{"id": 1, "prompt": "a"}\n\n{"id": "1"}', "line 3, repeats the id '1'"),
        ('{"prompt": "a"}\n[2]', "line 2, has to be an object"),
        ('{"prompt": "a"}\n{"id": 2', "line 2, isn't JSON"),
        ('{"id": 1.5}', "neither text nor a whole number"),
        ('{"id": "a", "text": "\\ud800"}', "line 1, can't be written as JSON"),
        ('{"Prompt": "a", "PROMPT": "b"}', "two fields named 'prompt'"),
        ("id,text\na,b\n", "no header line that names prompt"),
        ("id,prompt\n,b\n", "line 2, has an id that is empty"),
        ("id,prompt,Prompt\na,b,c\n", "two fields named 'prompt'"),
        ("id,prompt\na,Hello, you\n", "line 2, has a cell under no heading"),
        ("id,prompt\na,Hello\nExported in May\n", "line 3, has a single cell"),
        ("id,prompt,points\na,Hello,2\nTotal,1,2\n", "line 3, looks like a row of totals"),
        ("prompt,points\nHello,2\nGrand total:,2\n", "line 3, looks like a row of totals"),
        ("prompt,points\nHello,2\nTotal (1 task),2\n", "line 3, looks like a row of totals"),
        ("prompt,points\nHello,2\nAverage score,2\n", "line 3, looks like a row of totals"),
        ('id,prompt\na,"Hello\nb,Bye\n', "line 2, isn't CSV"),
        ("id,prompt\na,é\n".encode("cp1252"), "UTF-8"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "ended before"),
        (b"PK\x03\x04", "a spreadsheet"),
        (b"PAR1 cut short", "as Parquet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_cause_and_its_place(planned, content, cause):
    with pytest.raises(TokentapeError, match=cause):
        planned(content)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["echo", "{prompt}"], ROW["prompt"]),
        (["echo", "--of={id}:{the hint}:{The_Hint}"], "--of=a:h:h"),
        (["echo", "{tests} {tests.1.n}"], '["é", {"n": 1}] 1'),
        (["echo", "{{id}} {{other}}"], "{id} {other}"),
        (["sh", "-c", 'echo "$1"', "sh", "{id}"], "a"),
        (["bash", "-e", "agent.sh", "-c", "{id}"], "a"),
        *((["echo", text], text) for text in ('{"a": {"b": 1}}', "${id}", "{print $1}", "x{2}", "{}")),
    ],
)
def test_a_field_fills_one_argument_once_and_other_braces_stay(planned, command, expected):
    assert planned(json.dumps(ROW), *command) == [("a", expected)]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["echo", "{promt}"], "has {promt}, which is missing or empty. The row has: id, prompt"),
        *((["echo", field], "missing or empty") for field in ("{none}", "{blank}", "{the hnit}", "{tests.2}")),
        (["echo", "{nul}"], "NUL"),
        (["echo", "{long}"], "131,071 bytes"),
        (["sh", "-c", "echo {Prompt}"], "as code"),
        (["docker", "run", "image", "/bin/bash", "-o", "pipefail", "-lc", "echo {tests[0]}"], "as code"),
        (["bash", "-c", "-o", "pipefail", "echo {prompt}"], "as code"),
        (["bash", "-Eeuc", "echo {prompt}"], "as code"),
        (["sh", "-c", 'exec "$@"', "sh", "ash", "-c", "echo {prompt}"], "as code"),
        (["su", "agent", "-c", "echo {prompt}"], "as code"),
    ],
)
def test_a_field_that_cannot_be_filled_in_is_refused(planned, command, cause):
    with pytest.raises(TokentapeError, match=cause):
        planned(json.dumps(ROW | {"nul": "a\0", "long": "é" * 70_000}), *command)


def test_a_placeholder_without_a_file_of_tasks_is_refused():
    with pytest.raises(TokentapeError, match="only --tasks has fields"):
        tokentape_in_process("run", "--", "echo", "{prompt}")


@pytest.mark.parametrize("program", ["./lost.sh", "sh lost.sh", "./tasks"])
def test_a_program_that_cannot_be_run_is_named(planned, program):
    with pytest.raises(TokentapeError, match="There is no"):
        planned(LINES, *program.split())
    with pytest.raises(TokentapeError, match="There is no"):
        planned(LINES, flags=["--reward-command", program])
    assert planned(LINES, flags=["--reward-command", f"{program} && echo 1 || echo 0"])  # The policy may write it.
