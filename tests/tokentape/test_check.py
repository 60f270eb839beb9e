import asyncio
import codecs
import shutil

import pytest

from tests.support.engine import ScriptedEngine
from tests.support.families import DEEPSEEK_R1
from tests.support.models import qwen3, qwen3_folder, tiny_folder
from tests.support.processes import free_port, tokentape, tokentape_in_process

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _rows_of_one_line(monkeypatch):
    monkeypatch.setattr("tokentape.terminal.console._width", 2000)


def check(*flags):
    """The exit status, and each row's result and detail."""
    done = tokentape_in_process("check", *flags)
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in done.stdout.splitlines() if "│" in line]
    return done.exit_code, {name: (status, detail) for name, status, detail in rows}


async def test_a_sound_model_and_engine_pass_every_row_of_check():
    async with ScriptedEngine(qwen3().vocabulary).serving() as engine:
        status, rows = await asyncio.to_thread(check, "--model", qwen3_folder(), "--engine", engine.url)
    assert (status, {result for result, _ in rows.values()}, len(rows)) == (0, {"ok"}, 13)
    assert rows["family"][1].startswith("qwen3")


async def test_an_engine_with_another_vocabulary_is_sent_no_ids():
    async with ScriptedEngine(qwen3().vocabulary).serving() as engine:
        status, rows = await asyncio.to_thread(check, "--model", tiny_folder(), "--engine", engine.url)
    assert (status, rows["same vocabulary"][0], engine.log) == (1, "failed", [])


def test_each_failed_row_of_check_says_what_to_do():
    flags = ("--model", DEEPSEEK_R1.folder, "--chat-template", DEEPSEEK_R1.path, "--family", DEEPSEEK_R1.family)
    status, rows = check(*flags, "--engine", f"http://127.0.0.1:{free_port()}")
    failures = {name: detail for name, (result, detail) in rows.items() if result == "failed"}
    assert (status, set(failures)) == (1, {"tool result", "parallel results", "call parsed back", "engine"})
    assert all("--" in detail for detail in failures.values())


@pytest.mark.parametrize("name", ["given.jinja", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"])
def test_a_byte_order_mark_in_a_models_file_changes_no_prompt(tmp_path, name):
    folder = shutil.copytree(tiny_folder(), tmp_path / "model")
    shutil.copy(folder / "chat_template.jinja", folder / "given.jinja")
    (folder / name).write_bytes(codecs.BOM_UTF8 + (folder / name).read_bytes())
    flags = ("--chat-template", folder / name) if name == "given.jinja" else ()
    status, rows = check("--model", folder, *flags)
    assert rows["first prompt"] == check("--model", tiny_folder())[1]["first prompt"]
    assert status == (name == "chat_template.jinja")  # There transformers, and so a trainer, would keep the mark.


def test_serve_refuses_a_template_that_cannot_be_spliced(tmp_path):
    template = tmp_path / "numbered.jinja"
    template.write_text("{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}")
    done = tokentape("serve", "--model", tiny_folder(), "--chat-template", template, "--port", 0, cwd=tmp_path)
    assert (done.returncode, "fails the check 'user turn'" in done.stderr) == (1, True)
