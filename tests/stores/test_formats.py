"""A store of each format version, as it was written then, opens whole."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from recorder import read_trajectories
from recorder.encoding import trajectory_json
from recorder.store.schema import FORMAT_VERSION
from tests.support.models import chat_model
from tests.support.rig import Agent, assistant, running_rig, user
from trainer_bridge import export


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def kept(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "kept")


def like(now, then):
    """`now`, without the fields that have been added since."""
    if isinstance(then, dict):
        return {name: like(now[name], value) for name, value in then.items()}
    return [like(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_released_store_gives_the_same_trajectories_and_exports(kept, tmp_path):
    then = lines(kept / "trajectories.jsonl")
    assert like([json.loads(trajectory_json(each)) for each in read_trajectories(kept / "tape")], then) == then
    for name, read in {"rows.jsonl": lines, "rows.parquet": lambda path: pq.read_table(path).to_pylist()}.items():
        assert export(kept / "tape", tmp_path / name).rows == 4
        assert like(read(tmp_path / name), read(kept / name)) == read(kept / name)


async def test_an_open_session_in_a_released_store_goes_on_under_its_key_and_can_be_viewed(kept):
    (model,) = (kept / "tape" / "models").iterdir()
    async with running_rig(kept / "tape", chat_model(model), admin_key="k") as rig:
        agent = Agent(rig, {"id": "open", "api_key": (kept / "session-key").read_text()})
        await agent.chat([user("Hello."), assistant("Done."), user("More.")])
        assert await agent.origins() == ["first"]
        assert "a.txt" in (await rig.http.get("/ui/sessions/forked")).text
