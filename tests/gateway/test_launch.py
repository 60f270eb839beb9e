"""A gateway inside another program."""

import asyncio
import subprocess
import sys

import pytest

from gateway.backends import Backend, EngineInfo, EngineUnavailable, Generation
from recorder.store.reader import open_store
from tests.support.agents import ask
from tests.support.engine import ScriptedEngine
from tests.support.models import chat_model, tiny_folder
from tests.support.rig import user
from trainer_bridge import Recorder

LEFT_OPEN = """
import sys, httpx
from trainer_bridge import Recorder
model, engine, store = sys.argv[1:]
recorder = Recorder.embedded(model, engine=engine, store=store, admin_key="k")
httpx.post(recorder.url + "/sessions", json={"id": "s"}, headers={"x-api-key": "k"}, trust_env=False).raise_for_status()
"""


@pytest.mark.slow
async def test_an_embedded_gateway_that_is_left_open_does_not_look_crashed(tmp_path):
    async with ScriptedEngine(chat_model(tiny_folder()).vocabulary).serving() as engine:
        command = [sys.executable, "-c", LEFT_OPEN, tiny_folder(), engine.url, tmp_path]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)
    complaints = [line for line in done.stderr.splitlines() if "gives its weights no version" not in line]
    assert (done.returncode, complaints) == (0, [])
    with open_store(tmp_path) as store:
        assert store.sessions_named("s")[0].record.evidence.interruption is None


class Flaky(Backend):
    """Only the two methods that a backend has to have. Its first call fails."""

    def __init__(self, ids):
        self.ids, self.prompts = ids, []

    async def start(self):
        return EngineInfo(kind="mine", model="m", context_length=100, logprobs="raw")

    async def generate(self, job, on_tokens=None):
        if job.session_id != "probe":
            self.prompts.append(job.prompt.tolist())
            if len(self.prompts) == 1:
                raise EngineUnavailable("Warming up.")
        ids = self.ids[: job.max_tokens]
        return Generation(ids, [-0.5] * len(ids), ending="stop")


@pytest.mark.slow
async def test_a_backend_of_ones_own_is_retried_versioned_and_recorded_like_a_server(tmp_path):
    backend = Flaky(chat_model(tiny_folder()).vocabulary.encode("Hi.<|im_end|>").tolist())
    recorder = await asyncio.to_thread(Recorder.embedded, tiny_folder(), own_engines={"own": backend}, store=tmp_path)
    async with recorder:
        await recorder.resume(3)
        async with recorder.session() as session:
            assert (await ask(session, user("Hello.")))["content"] == "Hi."
    (stream,), (turn,) = session.trajectory.streams, session.trajectory.turns
    assert stream.token_ids.tolist() == backend.prompts[1] + backend.ids
    assert (stream.versions[0].version, turn.provenance["replica"]) == ("3", "own")
    assert session.trajectory.counters == {"engine_retried": 1}
