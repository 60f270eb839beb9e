"""A served gateway and an embedded one have the same settings, defaults and checks."""

import subprocess
import sys

import pytest
from typer.main import get_command

from gateway.errors import SetupError
from gateway.settings import GatewaySettings, flags_from_environment
from tokentape import cli
from trainer_bridge import Recorder

SERVE = get_command(cli.app).commands["serve"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value", "status", "message"),
    [
        ("port", 70000, 2, "--port has to be from 0 to 65535, not 70000."),
        ("port", -1, 2, "--port has to be from 0 to 65535, not -1."),
        ("shard", -1, 2, "--shard has to be at least 0, not -1."),
        ("workers", 0, 2, "--workers has to be at least 1, not 0."),
        ("context_length", 1, 2, "--context-length has to be at least 2, not 1."),
        ("engine_timeout", -1, 2, "--engine-timeout has to be at least 0, not -1.0."),
        ("keep_alive", float("nan"), 2, "--keep-alive has to be at least 0, not nan."),
        ("drain_timeout", -1, 2, "--drain-timeout has to be at least 0, not -1.0."),
        ("max_open_sessions", 0, 2, "--max-open-sessions has to be at least 1, not 0."),
        ("max_running_turns", 0, 2, "--max-running-turns has to be at least 1, not 0."),
        ("labels", "[]", 2, "--labels has to be a JSON object."),
        ("session_defaults", "x", 2, "--session-defaults isn't JSON: Expecting value: line 1 column 1 (char 0)."),
        ("log_format", "xml", 1, "--log-format: Input should be 'text' or 'json'."),
    ],
)
def test_serve_and_an_embedded_gateway_refuse_a_value_in_the_same_words(
    monkeypatch, capsys, tmp_path, name, value, status, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError) as refused:
        Recorder.embedded("./model", **{name: value})
    assert str(refused.value) == message

    monkeypatch.setattr(cli.logs, "configure", lambda: None)  # It would replace pytest's handlers.
    monkeypatch.setattr(sys, "argv", ["tokentape", "serve", "--model=./model", f"--{name.replace('_', '-')}={value}"])
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert (ended.value.code, capsys.readouterr().err) == (status, f"Error: {message}\n")


def test_serve_without_flags_has_the_defaults_of_the_settings():
    flags = SERVE.make_context("serve", ["--model", "m"]).params
    assert GatewaySettings.from_flags(flags) == GatewaySettings(model="m")


@pytest.mark.parametrize(("given", "syncs"), [([], True), (["--fsync"], True), (["--no-fsync"], False)])
def test_turns_are_synced_unless_that_is_turned_off(given, syncs):
    flags = SERVE.make_context("serve", ["--model", "m", *given]).params
    assert GatewaySettings.from_flags(flags).fsync is syncs


def test_serve_and_an_embedded_gateway_read_the_environment_alike(monkeypatch):
    given = {"MODEL": "m", "ENGINE": "http://a http://b", "FSYNC": "0", "PORT": "9", "LABELS": '{"a": "b"}'}
    for name, text in given.items():
        monkeypatch.setenv(f"TOKENTAPE_{name}", text)
    expected = GatewaySettings(model="m", engines=("http://a", "http://b"), fsync=False, port=9, labels={"a": "b"})
    assert GatewaySettings.from_flags(flags_from_environment()) == expected
    assert GatewaySettings.from_flags(SERVE.make_context("serve", []).params) == expected


@pytest.mark.slow
def test_the_help_shows_defaults_and_ranges_without_importing_the_server():
    command = [sys.executable, "-X", "importtime", "-m", "tokentape", "serve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Range: from 0 to 65535. [env var: TOKENTAPE_PORT; default: 8400]" in " ".join(done.stdout.split())
    assert "gateway.settings" in done.stderr
    assert "fastapi" not in done.stderr
    assert "gateway.options" not in done.stderr


@pytest.mark.parametrize("key", ["secret\n", "sec\x00ret"])
def test_an_admin_key_that_no_header_can_carry_is_refused_by_the_gateway_and_its_client(key):
    refusal = r"^The admin key has a line break or another control character\.$"
    with pytest.raises(SetupError, match=refusal):
        GatewaySettings(model="any", admin_key=key)
    with pytest.raises(SetupError, match=refusal):
        Recorder.connect("http://127.0.0.1:1", admin_key=key)
