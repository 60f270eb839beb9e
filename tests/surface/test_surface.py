"""A program written against any release keeps working, and the check of that is able to fail."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated

import pytest
import typer
from fastapi import FastAPI
from pydantic import create_model

from tests.support.models import ROOT
from tests.surface import commands, names, pins, routes
from tokentape.cli import app


def assert_nothing_breaks(released, today):
    assert released
    found = pins.breaks(released, today)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("version", pins.RELEASES)
def test_released_names_signatures_and_entry_points_still_hold(version):
    released = pins.read(version)["names"]
    paths = [subject for subject, facts in released.items() if "importable" in facts]
    assert_nothing_breaks(released, names.describe(ROOT, paths))


@pytest.mark.parametrize("version", pins.RELEASES)
def test_released_commands_keep_their_flags_defaults_and_variables(version):
    assert_nothing_breaks(pins.read(version)["commands"], commands.describe(app))


@pytest.mark.slow
@pytest.mark.parametrize("server", routes.SERVERS)
async def test_released_routes_keep_their_bodies_and_answers(server, tmp_path):
    today = await routes.describe(ROOT, server, tmp_path)
    for version in pins.RELEASES:
        assert_nothing_breaks(pins.read(version)[server], today)


def test_the_first_release_is_pinned():
    assert "0.1.0" in pins.RELEASES


def defined(source):
    namespace = {"dataclass": dataclass, "field": field, "Enum": Enum, "__name__": "builtins"}
    exec(source, namespace)
    return names.describe_value("x", namespace["x"])


FUNCTION = "def x(a, b=1, *, c=2): ..."
RECORD = "@dataclass\nclass x:\n a: int\n b: list = field(default_factory=list)"
CLIENT = "class x:\n def __init__(self): self.url = ''\n async def close(self): ..."
ENUM = "class x(Enum):\n A = 'a'"


@pytest.mark.parametrize(
    ("released", "today", "complaint"),
    [
        (FUNCTION, "def x(a, b=1): ...", "x > c is gone"),
        (FUNCTION, "def x(a, renamed=1, *, c=2): ...", "x > b is gone"),
        (FUNCTION, "def x(a, b=3, *, c=2): ...", "x > b has lost `default 1`"),
        (FUNCTION, "def x(a, new=0, b=1, *, c=2): ...", "x > b has lost `position 2`"),
        (FUNCTION, "def x(a, /, b=1, *, c=2): ...", "x > a has lost `keyword`"),
        (FUNCTION, "def x(a, b=1, *, c=2, new): ...", "x > new is newly required"),
        (FUNCTION, f"async {FUNCTION}", "x has lost `function`"),
        (RECORD, RECORD.replace("=list", "=dict"), "x > b has lost `default []`"),
        (RECORD, f"{RECORD}\n new: int = field(kw_only=True)", "x > new is newly required"),
        (CLIENT, CLIENT.replace("url", "address"), "x.url is gone"),
        (CLIENT, CLIENT.replace("close", "stop"), "x.close is gone"),
        (ENUM, ENUM.replace("'a'", "'b'"), "x.A has lost `value 'a'`"),
    ],
)
def test_a_breaking_change_to_a_function_or_class_is_named(released, today, complaint):
    (found,) = pins.breaks(defined(released), defined(today))
    assert found.startswith(complaint)


@pytest.mark.parametrize(
    ("released", "today"),
    [
        (FUNCTION, "def x(a=0, b=1, c=2, new=3, **more): ..."),
        (RECORD, f"{RECORD}\n new: int = 0"),
        (CLIENT, f"{CLIENT}\n def new(self, needed): ..."),
        (CLIENT, "class x:\n url = property(str)\n async def close(self, wait=False): ..."),
        (ENUM, f"{ENUM}\n B = 'b'"),
    ],
)
def test_an_addition_to_a_function_or_class_breaks_nothing(released, today):
    assert pins.breaks(defined(released), defined(today)) == []


def test_a_name_that_leaves_its_package_is_named(monkeypatch):
    released = names.describe(ROOT, ["recorder", "recorder.StoreError"])
    monkeypatch.delattr("recorder.StoreError")
    monkeypatch.setattr("recorder.__all__", ["Stream"])
    found = "\n".join(pins.breaks(released, names.describe(ROOT, ["recorder", "recorder.StoreError"])))
    assert "recorder.StoreError is gone" in found
    assert "recorder has lost `exports Trajectory`" in found


def test_a_breaking_change_to_a_flag_is_named_and_a_new_flag_is_not():
    released, today = typer.Typer(), typer.Typer()
    for each in (released, today):
        each.callback()(lambda: None)

    @released.command("serve")
    def before(port: Annotated[int, typer.Option(envvar="PORT")] = 1, host: str = ""): ...

    @today.command("serve")
    def after(key: Annotated[str, typer.Option()], port: int = 2, new: str = ""): ...

    found = pins.breaks(commands.describe(released), commands.describe(today))
    assert [sentence.partition(".")[0] for sentence in found] == [
        "tokentape serve > --port has lost `default 1`",
        "tokentape serve > --port has lost `variable PORT`",
        "tokentape serve > --host is gone",
        "tokentape serve > --key is newly required",
    ]


def served(body, answer):
    server = FastAPI()
    body_model = create_model("Body", **body)

    @server.post("/pause", response_model=create_model("Answer", **answer))
    def pause(body: body_model): ...

    return routes.describe_document(server.openapi())


def test_a_breaking_change_to_a_route_is_named_and_a_new_field_is_not():
    released = served({"wait": (bool, False)}, {"paused": bool})
    today = served({"wait": (bool, True), "why": str, "new": (int, 0)}, {"is_paused": bool})
    assert [sentence.partition(".")[0] for sentence in pins.breaks(released, today)] == [
        "POST /pause > body > wait has lost `default false`",
        "POST /pause > answer > paused is gone",
        "POST /pause > body > why is newly required",
    ]


RELEASED_METRICS = """
    turns_total sampled_tokens_total prompt_tokens_total events_total finished_sessions_total engine_seconds
    gateway_seconds event_loop_lag_seconds open_sessions running_turns paused
"""


async def test_the_released_metrics_keep_their_names(rig):
    described = (await rig.http.get("/metrics")).text
    assert [name for name in RELEASED_METRICS.split() if f"# TYPE tokentape_{name} " not in described] == []


@pytest.mark.parametrize(
    "name", ["tokentape_grpo", "tokentape_left_out", "tokentape_truncated", "tokentape_streams_left_out"]
)
def test_the_names_in_a_users_verl_settings_and_charts_stay(name):
    """verl can't be imported here, so its modules are read as text."""
    assert any(f'"{name}"' in path.read_text() for path in (ROOT / "trainer_bridge").rglob("*verl*.py"))
