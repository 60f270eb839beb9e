"""The README's commands and the docs' Python examples, as they are written, on the real small model."""

import ast
import asyncio
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from recorder.terms import Event, Origin, Reason
from tests.support.models import ROOT, SMOL, smol_folder
from tests.support.processes import TOKENTAPE, free_port, started, tokentape_in_process, wait_until_healthy
from tests.surface.names import PACKAGES
from tokentape.cli import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each line that runs tokentape."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").replace(SMOL, str(smol_folder())).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("tokentape ")]


@pytest.mark.slow
@pytest.mark.first
@pytest.mark.timeout(400)
async def test_the_readmes_commands_and_every_python_example_run(tmp_path, monkeypatch):
    (serve, *others), port = commands(PAGES[0]), free_port()
    url, log = f"http://127.0.0.1:{port}", tmp_path / "log"
    with started([*TOKENTAPE, *serve], log, cwd=tmp_path, env=os.environ | {"TOKENTAPE_PORT": str(port)}) as gateway:
        await wait_until_healthy(url, gateway, log)
        for program in filter(None, ("\n".join(blocks(page, "python")) for page in PAGES)):
            local = program.replace(":8400", f":{port}").replace(SMOL, str(smol_folder()))
            subprocess.run([sys.executable, "-c", local], cwd=tmp_path, check=True)  # noqa: ASYNC221
    (off_policy,) = [arguments for arguments in commands(ROOT / "docs/watching.md") if "--model" in arguments]
    monkeypatch.chdir(tmp_path)
    for arguments in [*others, *commands(ROOT / "docs/tutorial.md")[:2], off_policy]:
        done = await asyncio.to_thread(tokentape_in_process, *arguments)
        assert done.exit_code == 0, done.stderr
    assert "KL (k3)" in done.stdout
    assert (tmp_path / "groups.parquet").exists()


def test_every_flag_in_the_docs_exists_and_every_flag_has_help():
    from typer.main import get_command

    known = get_command(app).commands
    assert all(parameter.help for command in known.values() for parameter in command.params)
    for name, *words in (arguments for page in PAGES for arguments in commands(page)):
        flags = {word for word in words[: [*words, "--"].index("--")] if word.startswith("-")}
        assert flags <= {flag for parameter in known[name].params for flag in parameter.opts}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for target, heading in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
            path = Path(page.parent, target) if target else page
            assert path.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if heading else [""]
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                page.name,
                heading,
            )


def test_the_python_reference_has_every_public_name():
    reference = (ROOT / "docs/python.md").read_text()
    for package in PACKAGES:
        for file in (ROOT / package).rglob("*.py"):
            for names in re.findall(r"^__all__ = (\[.*?\])", file.read_text(), re.DOTALL | re.MULTILINE):
                assert [name for name in ast.literal_eval(names) if not re.search(rf"`{name}[`(]", reference)] == []


def test_every_named_reason_is_explained():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in (*Reason, *Event, *Origin) if f"`{name}`" not in text] == []
