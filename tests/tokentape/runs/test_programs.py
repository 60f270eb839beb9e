from pathlib import Path

import pytest

from recorder import TokentapeError
from tokentape.runs.programs import filled, located, located_in_shell, require_in_shell

ROW = {"id": "a", "prompt": "$(date); {id} 'x'", "tests": ["é", 1], "the hint": "h", "empty": None}


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("{prompt}", ROW["prompt"]),
        ("--of={id}:{the hint}", "--of=a:h"),
        ("{tests}", '["é", 1]'),
        ("{{id}} {{other}}", "{id} {other}"),
        *((text, text) for text in ('{"a": {"b": 1}}', "${id}", "{print $1}", "x{2}", "{}")),
    ],
)
def test_a_field_fills_one_argument_once_and_other_braces_stay(argument, expected):
    assert filled(["echo", argument], ROW) == ["echo", expected]


@pytest.mark.parametrize(
    ("command", "row", "cause"),
    [
        (["echo", "{promt}"], ROW, "has {promt}, and the row has only: id, prompt"),
        (["echo", "{empty}"], ROW, "has {empty}"),
        (["echo", "{text}"], {"text": "a\0"}, "NUL"),
        (["echo", "{text}"], {"text": "é" * 70_000}, "131,071 bytes"),
        (["sh", "-c", "echo {prompt}"], ROW, "as code"),
        (["docker", "run", "image", "/bin/bash", "-o", "pipefail", "-lc", "echo {prompt}"], ROW, "as code"),
        (["bash", "-o", "errexit", "-c", "echo {prompt}"], ROW, "as code"),
        (["bash", "-c", "-o", "pipefail", "echo {prompt}"], ROW, "as code"),
        (["bash", "-Eeuc", "echo {prompt}"], ROW, "as code"),
        (["sh", "-c", 'exec "$@"', "sh", "ash", "-c", "echo {prompt}"], ROW, "as code"),
        (["su", "agent", "-c", "echo {prompt}"], ROW, "as code"),
    ],
)
def test_a_field_that_cannot_be_filled_in_is_refused(command, row, cause):
    with pytest.raises(TokentapeError, match=cause):
        filled(command, row)


def test_an_empty_cell_is_filled_in_with_a_warning(capsys):
    assert filled(["echo", "{blank}"], {"blank": ""}) == ["echo", ""]
    assert "an empty {blank}" in capsys.readouterr().err


def test_a_shell_may_get_a_field_as_an_argument():
    assert filled(["sh", "-c", 'echo "$1"', "sh", "{id}"], ROW)[-1] == "a"
    assert filled(["bash", "agent.sh", "-c", "{id}"], ROW)[-1] == "a"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work").mkdir()
    for name in ("both.sh", "work/both.sh", "outside.sh", "answer.txt"):
        (tmp_path / name).touch(0o755)
    (tmp_path / "plain.py").touch(0o644)
    return tmp_path / "work"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("./outside.sh --quick | tail -1", "HERE/outside.sh --quick | tail -1"),
        ("python3 plain.py; echo 1", "python3 HERE/plain.py; echo 1"),
        *(
            (same, same)
            for same in ("./both.sh", "cat answer.txt", "(./outside.sh)", "A=1 true", "if true; then :; fi")
        ),
    ],
)
def test_a_relative_program_is_the_workspaces_or_else_the_current_folders(workspace, command, expected):
    found = located_in_shell(command, workspace, [Path()])
    assert found == expected.replace("HERE", str(workspace.parent))
    require_in_shell(found, workspace)


@pytest.mark.parametrize(
    ("command", "cause"),
    [("no-such-one", "on the PATH"), ("./lost.sh", "no program"), ("sh lost.sh", "no script"), ("./plain.py", "chmod")],
)
def test_a_program_that_cannot_be_run_is_named(workspace, command, cause):
    with pytest.raises(TokentapeError, match=cause):
        located(command.split(), workspace)
    with pytest.raises(TokentapeError, match=cause):
        require_in_shell(located_in_shell(command, workspace, [Path()]), workspace)


def test_a_reward_command_may_run_what_the_policy_has_yet_to_write(workspace, capsys):
    require_in_shell("./solution.sh && echo 1 || echo 0", workspace)
    assert "Unless the harness makes it" in capsys.readouterr().err


def test_a_file_from_outside_that_may_stand_in_for_the_policys_gets_a_warning(workspace, capsys):
    located_in_shell("python3 plain.py && echo 1 || echo 0", workspace, [Path()])
    assert f"runs {workspace.parent}/plain.py, and no plain.py that the harness writes" in capsys.readouterr().err
