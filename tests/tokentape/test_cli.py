import os
import signal
import subprocess
import sys

import httpx
import pyarrow.parquet as pq
import pytest

from tests.support.engine import ScriptedEngine
from tests.support.models import smol_folder, tiny, tiny_folder
from tests.support.processes import gateway_process, tokentape

pytestmark = pytest.mark.slow


@pytest.mark.first
def test_the_demo_records_audits_and_exports(tmp_path):
    done = tokentape("demo", "--model", smol_folder(), cwd=tmp_path, start=subprocess.Popen)
    assert done.returncode == 0, done.stderr
    assert "isolated: the referee died" in done.stdout
    assert "The audit passed." in done.stdout
    (output,) = tmp_path.glob("tokentape-demo/*/groups.parquet")
    rows = pq.read_table(output).to_pylist()
    assert (len(rows), len({row["group"] for row in rows})) == (11, 3)
    assert any(row["advantage"] for row in rows)


def test_the_base_install_imports_neither_torch_nor_transformers():
    program = (
        "import sys, tokentape.cli, gateway.server.app, trainer_bridge.audit, recorder;"
        "print({'torch', 'transformers', 'openai'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


async def test_serve_reads_its_flags_from_the_environment_and_stops_on_sigterm(tmp_path):
    async with ScriptedEngine(tiny().vocabulary).serving() as engine:
        settings = {"MODEL": str(tiny_folder()), "ENGINE": engine.url, "ADMIN_KEY": "k", "CONTEXT_LENGTH": "999"}
        environment = os.environ | {f"TOKENTAPE_{name}": value for name, value in settings.items()}
        async with gateway_process(tmp_path, env=environment) as (url, process), httpx.AsyncClient() as http:
            assert (await http.get(f"{url}/sessions")).status_code == 401
            process.send_signal(signal.SIGTERM)
            assert process.wait() == 0
    assert "family qwen3, engine sglang, context 999 tokens" in (tmp_path / "gateway.log").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "./no/such/folder"], "Found no tokenizer.json"),
        (["--engine", "localhost:30000"], "must start with http://"),
        (["--host", "0.0.0.0"], "Set --admin-key"),
        (["--family", "nope"], "Choose from: "),
        (["--session-defaults", '{"sampling": {"top_p": 2}}'], "sampling.top_p"),
    ],
)
def test_a_mistaken_serve_flag_gives_one_line_of_error(tmp_path, flags, cause):
    done = tokentape("serve", "--model", tiny_folder(), "--port", 0, *flags, cwd=tmp_path, timeout=120)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("Error: "), cause in line) == (1, True, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unneeded"),
    [
        ("tokentape.cli", {"numpy", "pydantic", "tokenizers", "gateway.templates", "recorder.store"}),
        ("trainer_bridge", {"gateway", "aiohttp", "tokenizers", "jinja2", "pyarrow"}),
    ],
)
def test_neither_the_help_nor_the_recorder_imports_the_server_or_its_libraries(module, unneeded):
    listing = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.run(
        [sys.executable, "-c", listing], check=True, capture_output=True, text=True
    ).stdout.split()
    assert not unneeded & set(imported)
