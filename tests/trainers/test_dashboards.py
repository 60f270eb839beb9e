"""The documented line for each dashboard, run with the real library, whose own reader then finds every figure."""

import re

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from tests.support.models import ROOT
from tests.support.planted import plant
from trainer_bridge import report


@pytest.fixture
async def figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await plant(tmp_path / "tape")
    figures = report("tape")
    assert {"reward_mean", "environment/math/reward_mean", "eval/code/pass_at_4"} <= figures.keys()
    return figures


def run_the_documented_line(word, **names):
    (line,) = re.findall(rf"`([^`\n]*{re.escape(word)}[^`\n]*)`", (ROOT / "docs/guides/watching.md").read_text())
    exec(line, {"report": report, "step": 12, **names})


def test_a_report_goes_to_weights_and_biases(figures, tmp_path, monkeypatch):
    for name in ("HOME", "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with wandb.init(mode="offline") as run:
        run_the_documented_line("wandb.log(", wandb=wandb)
        run.log({}, commit=True)
        logged = dict(run.summary)
    wandb.teardown()
    assert (logged["_step"], {name: logged[name] for name in figures}) == (12, figures)


def test_a_report_goes_to_tensorboard(figures):
    with SummaryWriter("board") as writer:
        run_the_documented_line("writer.add_scalar(", writer=writer)
    board = EventAccumulator("board").Reload()
    events = {name: board.Scalars(name) for name in board.Tags()["scalars"]}
    assert {name: event.value for name, (event,) in events.items() if event.step == 12} == pytest.approx(figures)
