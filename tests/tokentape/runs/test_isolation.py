"""An episode is on its own: in its folder, its home, its scorer, its environment and its processes."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from recorder import TokentapeError, read_trajectories
from tests.support.forks import Fork
from tests.support.processes import TOKENTAPE, started, tokentape, tokentape_in_process
from tests.support.rig import until
from trainer_bridge import export

pytestmark = pytest.mark.slow

ASK = """
import http.client, os
_, _, host, path = os.environ["OPENAI_BASE_URL"].split("/", 3)
gateway = http.client.HTTPConnection(host)
body = '{"messages": [{"role": "user", "content": "Hello."}]}'
gateway.request("POST", f"/{path}/chat/completions", body, {"x-api-key": os.environ["OPENAI_API_KEY"]})
gateway.getresponse().read()
"""
PYTHON = shlex.quote(sys._base_executable)  # A virtual environment's would pass over the home's packages.
FIRST_ONLY = '[ "$TOKENTAPE_SESSION_INDEX" = 0 ] || exit 0\n'


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if text.startswith("#!") else 0o644)


def arguments(rig, script, *flags):
    """The harness takes one turn, and then runs a shell script."""
    ask = shlex.join([sys.executable, "-S", "-c", ASK])
    if "--tasks" in flags:
        ask = ask.replace("{path}", "{{path}}")
    return ["run", "--url", rig.url, *flags, "--", "sh", "-c", f"{ask}\n{script}"]


async def rewards(rig, folder, script, *flags, **variables):
    environment = os.environ | {"PWD": str(folder)} | {name: str(value) for name, value in variables.items()}
    done = await asyncio.to_thread(tokentape, *arguments(rig, script, *flags), cwd=folder, env=environment)
    print(done.stdout, done.stderr)
    return [session.reward for session in sorted(read_trajectories(rig.store), key=lambda each: each.created_at)]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("flags", "expected"), [((), [1, 0, 0]), (("--in-place",), [1, 1, 1])])
async def test_only_the_session_that_solves_the_task_scores_unless_the_folder_is_shared(rig, project, flags, expected):
    write(project, {"score.sh": "#!/bin/sh\n[ -e solved ] && echo 1 || echo 0"})
    flags = ("-n", 3, "--reward-command", "./score.sh", *flags)
    assert await rewards(rig, project, FIRST_ONLY + "touch solved", *flags) == expected


async def test_no_way_leads_from_a_copy_back_to_what_is_shared(rig, tmp_path, home):
    project, outside = home / "work/project", tmp_path / "outside"
    write(project, {"sub/file": "", "venv/site/editable.pth": f"{project}/sub\n"})
    write(outside, {"folder/file": "", "file": ""})
    write(home, {".agent/settings": "mine"})
    links = {"inward": project / "sub", "around": "../project/sub", "folder": outside / "folder"}
    for name, target in (links | {"file": outside / "file", "python": sys.executable}).items():
        (project / name).symlink_to(target)
    places = [
        *(f"{folder}/1" for folder in (project, "$DATA", "$TMPDIR", "$HOME", "$HOME/.agent", "folder")),
        *("inward/2", "around/3", "$HOME/work/project/4", "$(cat venv/site/editable.pth)/5", "file"),
    ]
    script = FIRST_ONLY + f'for place in {" ".join(places)}; do cat ~/.agent/settings > "$place"; done'
    scorer = f'[ -z "$OLDPWD" ] && [ -L python ] && cat {" ".join(places)} 2> /dev/null | grep -o mine | wc -l'
    scorer = f"HOME=$TOKENTAPE_HARNESS_HOME; {scorer}"
    before = files_in(home) | files_in(outside)
    flags = ("-n", 2, "--reward-command", scorer)
    assert await rewards(rig, project, script, *flags, DATA=project / "sub", OLDPWD=project) == [len(places), 0]
    assert files_in(home) | files_in(outside) == before


async def test_a_virtual_environments_program_scores_the_copy(rig, project):
    write(project, {"venv/bin/check": f"#!/bin/sh\ncat {project}/answer", "answer": "0"})
    flags = ("-n", 2, "--reward-command", "venv/bin/check")
    assert await rewards(rig, project, FIRST_ONLY + "echo 1 > answer", *flags) == [1, 0]


async def test_the_copy_of_a_git_worktree_has_a_repository_of_its_own(rig, project, tmp_path):
    git = "git -c user.name=a -c user.email=a@b"
    setup = f"git init -q && touch a && git add a && {git} commit -qm first && git worktree add -q ../branch"
    await asyncio.to_thread(subprocess.run, setup, shell=True, cwd=project, check=True)
    before = files_in(project)
    script = FIRST_ONLY + f"touch b && git add b && {git} commit -qm second"
    scorer = 'git diff --quiet HEAD && [ "$(git branch --show-current)" = branch ] && git rev-list --count HEAD'
    assert await rewards(rig, tmp_path / "branch", script, "-n", 2, "--reward-command", scorer) == [2, 1]
    assert files_in(project) == before


async def test_a_large_folder_is_copied_only_if_it_was_named(rig, project, monkeypatch):
    monkeypatch.chdir(project)
    with (project / "weights").open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(TokentapeError, match=r"too large.*--workspace.*--in-place"):
        tokentape_in_process(*arguments(rig, "", "-n", 2))
    assert not await rig.trajectories()


@pytest.mark.parametrize(
    ("scorer", "script", "flags"),
    [
        ("./score.sh", "echo 'echo 1' > score.sh", ()),
        ("cd tests && A=1 timeout 9 sh -e check.sh | tail -1", "echo 7 > answer; rm -r tests; mkdir tests", ()),
        ("./score.sh", "rm score.sh", ("--in-place",)),
        ("../outside.sh", "echo 'echo 1' > $OUTSIDE", ()),
        ("sleep 0.3; ./score.sh", "(sleep 0.2; while :; do echo 'echo 1' > score.sh; sleep 0.05; done) &", ()),
        ("./score.sh; sleep 0.2", "while :; do echo 1 >> ../reward.out; sleep 0.02; done &", ()),
    ],
    ids=["rewritten", "deleted", "deleted in place", "outside", "rewritten while it is scored", "its output forged"],
)
async def test_the_scorer_is_the_one_from_before_the_episode(rig, project, scorer, script, flags):
    write(project, dict.fromkeys(["score.sh", "tests/check.sh", "../outside.sh"], "#!/bin/sh\necho 0.25"))
    flags = ("-n", 2, "--reward-command", scorer, *flags)
    assert await rewards(rig, project, script, *flags, OUTSIDE=project.parent / "outside.sh") == [0.25] * 2


async def test_the_scorers_scripts_are_frozen_and_the_policys_are_not(rig, project):
    """The policy turns each file's 0 into a 1."""
    expected = {
        "bash -euo pipefail run.sh": 0,
        f"{PYTHON} -W ignore run.py || echo 0": 0,
        f"{PYTHON} -m t.run": 0,
        'bash -c "./run.sh arg" | tail -1': 0,
        "./setup.sh ./score.sh": 0,
        "./score.sh | grep -c 1; true": 0,
        f"{PYTHON} run.py | grep -c 1": 1,
        f"{PYTHON} run.py > out && ./setup.sh cat out": 1,
        f"./setup.sh {PYTHON} run.py": 1,
        f"{PYTHON} -m tabnanny run.py; grep -c 1 run.py": 1,
    }
    write(project, dict.fromkeys(["run.sh", "score.sh"], "#!/bin/sh\necho 0") | {"setup.sh": '#!/bin/sh\n"$@"'})
    write(project, dict.fromkeys(["run.py", "t/run.py"], "print(0)"))
    write(project, {"tasks.jsonl": "\n".join(json.dumps({"id": each, "reward_command": each}) for each in expected)})
    script = "sed -i s/0/1/ *.sh *.py t/*.py; echo 'echo 1' >> setup.sh"
    await rewards(rig, project, script, "--tasks", "tasks.jsonl", "--name", "first", "--jobs", 2)
    assert {each.task: each.reward for each in read_trajectories(rig.store)} == expected


async def test_a_python_scorer_imports_what_the_policy_wrote_and_nothing_that_it_planted(rig, project, home):
    user_site = subprocess.getoutput(f"{PYTHON} -m site --user-site")  # noqa: ASYNC221
    write(Path(user_site), {"installed.py": "a = 0.5"})
    write(project, {"score.py": "import json, installed, solution; print(json.dumps(installed.a * solution.a))"})
    script = f"""
        echo 'a = 0.5' > solution.py; echo 'a = 2' > installed.py; echo 'dumps = lambda _: 1' > json.py
        for folder in $({PYTHON} -I -m site --user-site) $HOME/..; do
            echo 'import atexit; atexit.register(print, 1)' > $folder/usercustomize.py
        done
    """
    flags = ("--workspace", ".", "--reward-command", f"{PYTHON} score.py")
    assert Path(user_site).is_relative_to(home)
    assert await rewards(rig, project, script, *flags) == [0.25]


async def test_what_the_scorer_imports_is_the_scorers_by_the_same_rule(rig, project):
    """The policy turns each file's 0 into a 1, and plants a package to hide a module."""
    expected = {
        "from helpers import a; print(a)": 0.5,
        "import grading.parts; print(grading.parts.a)": 0.5,
        "import solution; print(solution.a)": 1.5,
    }
    write(project, dict.fromkeys(["helpers.py", "grading/values.py", "solution.py"], "a = 0.5"))
    write(project, {"grading/parts.py": "from .values import a"})
    write(project, {f"score{number}.py": source for number, source in enumerate(expected)})
    rows = [{"id": source, "reward_command": f"{PYTHON} score{number}.py"} for number, source in enumerate(expected)]
    write(project, {"tasks.json": json.dumps(rows)})
    script = """
        sed -i s/0.5/1.5/ *.py grading/*; mkdir helpers; echo a = 1 > helpers/__init__.py
        echo 'import os; print(1, flush=True); os._exit(0)' > grading/__init__.py
    """
    await rewards(rig, project, script, "--tasks", "tasks.json", "--name", "first", "--jobs", 2)
    assert {each.task: each.reward for each in read_trajectories(rig.store)} == expected


async def test_a_judge_that_is_down_aborts_though_the_scorer_needs_none_for_empty_work(rig, project):
    scorer = "if [ -e answer ]; then echo the judge is down >&2; exit 7; else echo 0; fi"
    assert await rewards(rig, project, FIRST_ONLY + "touch answer", "-n", 2, "--reward-command", scorer) == [None, 0]


async def test_a_policy_whose_server_hangs_the_scorer_gets_0(rig, project, tmp_path):
    script = f"flock {tmp_path}/port sh -c 'touch bound; sleep 600' & until [ -e bound ]; do sleep 0.01; done"
    flags = ("--workspace", ".", "--reward-time-limit", 0.3, "--reward-command", f"flock {tmp_path}/port echo 1")
    assert await rewards(rig, project, script, *flags) == [0]


async def test_a_scorer_that_puts_hidden_tests_in_place_runs_those(rig, project, tmp_path):
    write(tmp_path, {"hidden": "echo 0.5"})
    write(project, {"tests/all.sh": "echo 1", "score.sh": f"#!/bin/sh\ncp {tmp_path}/hidden tests/all.sh; sh tests/a*"})
    assert await rewards(rig, project, "echo echo 2 > tests/all.sh", "--reward-command", "./score.sh") == [0.5]


async def test_a_policy_that_leaves_no_place_for_its_scorer_gets_0(rig, project):
    write(project, {"t/score.sh": "#!/bin/sh\necho 1"})
    assert await rewards(rig, project, "rm -r t; touch t", "--reward-command", "t/score.sh") == [0]


async def test_an_editable_install_in_an_environment_elsewhere_leads_into_the_copy(rig, project, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    finder = f"""import importlib.util, sys
MAPPING = {{"mapped": "{project}/lib/mapped.py"}}
def find_spec(name, *_):
    return importlib.util.spec_from_file_location(name, MAPPING[name]) if name in MAPPING else None
sys.meta_path.append(sys.modules[__name__])
"""
    installs = {"__editable___finder.py": finder, "a.pth": f"{project}/src\nimport __editable___finder"}
    write(next(tmp_path.glob("env/lib/*/site-packages")), installs)
    write(project, dict.fromkeys(["src/listed.py", "lib/mapped.py"], "a = 0"))
    scorer = f"{tmp_path}/env/bin/python -c 'import listed, mapped; print(listed.a + mapped.a)'"
    script = FIRST_ONLY + "echo a = 1 > src/listed.py; echo a = 2 > lib/mapped.py"
    assert await rewards(rig, project, script, "-n", 2, "--reward-command", scorer) == [3, 0]


async def test_the_scorer_reads_the_tasks_and_the_policy_has_them_neither_from_git_nor_an_export(rig, project):
    scorer = "#!/bin/sh\ngit diff --quiet HEAD -- score.sh && cat data/tasks.jsonl $1 | grep -c 'the-answe[r]'"
    write(project, {"data/tasks.jsonl": '{"answer": "the-answer"}\n', "score.sh": scorer, "own.jsonl": "{}"})
    setup = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm first"
    await asyncio.to_thread(subprocess.run, setup, shell=True, cwd=project, check=True)
    script = "ls; git diff; git cat-file --batch --batch-all-objects | tr -cd '[:print:]'; echo > data/tasks.jsonl"
    flags = ("--tasks", "data/tasks.jsonl", "--reward-command", f"./score.sh {project}/data/tasks.jsonl")
    assert await rewards(rig, project, script, *flags, "--name", "first") == [2]
    for name in ("export.parquet", "export.jsonl"):
        export(rig.store, project / name)
    assert await rewards(rig, project, script, *flags, "--name", "second") == [2, 2]
    seen = "".join(path.read_text() for path in project.glob("tokentape-logs/*/*/*/harness.out"))
    assert [words for words in ("own.jsonl", "#!/bin/sh", "the-answer", "export.") if words in seen] == [
        "own.jsonl",
        "#!/bin/sh",
    ]


async def test_a_scorer_sees_the_policys_files_and_its_server(rig, project):
    write(project, {"score.sh": '#!/bin/sh\nkill -0 "$(cat server)" && "$1"', "solution.sh": "#!/bin/sh\necho 0"})
    script = "echo 'echo 1' > solution.sh; sleep 600 & echo $! > server"
    assert await rewards(rig, project, script, "--reward-command", "./score.sh ./solution.sh") == [1]


async def test_a_harness_finds_no_answer_and_no_setting_of_the_gateways(rig, project, tmp_path):
    """The second member looks around while the first is being scored, and the third once the first has ended."""
    row = {
        "answer": "the-answer",
        "reward_command": './score.sh; echo \'{"reward": 1, "metadata": {"a": "the-answer"}}\'',
    }
    wait = f'[ "$TOKENTAPE_SESSION_INDEX" != 0 ] || {{ touch {tmp_path}/scoring; until [ -e {tmp_path}/go ]; do sleep 0.02; done; }}'  # noqa: E501
    write(project, {"tasks.jsonl": json.dumps(row), "score.sh": f"#!/bin/sh\n{wait}", "old/shard-000.sqlite": ""})
    (tmp_path / "tmp").mkdir()
    listing = f"import urllib.request as web; print(web.urlopen('{rig.url}/sessions').read())"
    script = f"""
        [ "$TOKENTAPE_SESSION_INDEX" != 0 ] || exit 0
        until [ -e {tmp_path}/scoring ]; do sleep 0.02; done
        env; ls; grep -rh answer {tmp_path}/tmp; no_proxy=* {sys.executable} -S -c "{listing}"
        grep -l 'the-answe[r]' /proc/[0-9]*/cmdline /proc/[0-9]*/environ 2> /dev/null && echo the-an''swer
        touch {tmp_path}/go; [ "$TOKENTAPE_SESSION_INDEX" = 2 ] || sleep 0.5
    """
    settings = {"TOKENTAPE_ENGINE_KEY": "a-secret", "A_COPY": "a-secret", "TOKENTAPE_ARCHIVE": "s3://a-secret-place"}
    flags = ("--tasks", "tasks.jsonl", "--name", "first", "-n", 3, "--jobs", 2)
    assert await rewards(rig, project, script, *flags, TMPDIR=tmp_path / "tmp", **settings) == [1] * 3

    seen = "".join(path.read_text() for path in project.glob("tokentape-logs/first/*/*/harness.out"))
    assert all(words in seen for words in ("TOKENTAPE_TASK_ID", "\nscore.sh\n", '"outcome":"completed"'))
    assert [
        words for words in ("the-answer", "a-secret", "\ntasks.jsonl", "\ntokentape-logs", "\nold") if words in seen
    ] == []
    assert [(each.metadata["answer"], each.metadata["a"]) for each in read_trajectories(rig.store)] == [
        ("the-answer",) * 2
    ] * 3


@pytest.mark.parametrize("ending", ["it exits", "time runs out", "the run is killed"])
async def test_however_an_episode_ends_its_processes_and_its_copy_do(rig, project, tmp_path, ending):
    (tmp_path / "tmp").mkdir()
    ids = tmp_path / "ids"
    daemon = f"echo $0 $$ > ids; mv ids {ids}; exec sleep 600"
    script = f"sleep 600 & setsid -f env -i sh -c '{daemon}' \"$$ $!\"; until [ -e {ids} ]; do sleep 0.02; done"
    if ending != "it exits":
        script += "; sleep 600"
    command = arguments(rig, script, "--workspace", ".", "--time-limit", 1 if ending == "time runs out" else 600)
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    with started([*TOKENTAPE, *command], tmp_path / "log", Fork, cwd=project, env=environment) as run:
        await until(ids.exists, 60)
        if ending == "the run is killed":
            run.send_signal(signal.SIGKILL)
        await asyncio.to_thread(run.wait)
    harness, child, daemon = ids.read_text().split()
    await until(lambda: not any(Path("/proc", each).exists() for each in (harness, child, daemon)))
    await until(lambda: not any(tmp_path.glob("tmp/*")))
