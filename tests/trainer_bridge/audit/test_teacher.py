"""A teacher scores the ids that a student sampled, and a branch is as exact as any session."""

import asyncio
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from recorder import TokentapeError, read_trajectories
from tests.support.families import CASES
from tests.support.models import qwen3_folder, random_folder, random_model
from tests.support.real import real_rig
from tests.support.releases import SGLANGS, VLLMS
from tests.support.rig import user
from trainer_bridge import export
from trainer_bridge.audit import audit, load_teacher

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    async def record(store):
        async with real_rig(store, random_folder(), seed=0, dtype="float32") as rig:
            source = await rig.session(id="source", sampling={"max_tokens": 8}, policy_models=["policy"])
            reply = (await source.post(messages=[user("Hello.")], model="policy")).json()
            await source.chat([user("Judge it.")], model="judge", temperature=0.5, max_tokens=4)
            await source.finish(reward=0)
            branch = await rig.session(
                sampling={"max_tokens": 8}, start_from={"session": "source", "turn": reply["id"]}
            )
            await branch.chat([user("Hello."), reply["choices"][0]["message"], user("More.")])
            await branch.finish(reward=1)
        return store

    return asyncio.run(record(tmp_path_factory.mktemp("teacher")))


def test_a_branch_passes_the_audit(store):
    result = audit(store, random_folder())
    assert (result.passed, result.tokens, sum(result.skipped.values())) == (True, 16, 0)


def test_the_sampling_model_gives_the_recorded_logprobs(store):
    with load_teacher(random_folder(), student=random_folder()) as teacher:
        for session in read_trajectories(store):
            for stream, logprobs in zip(session.streams, teacher.logprobs(session), strict=True):
                np.testing.assert_allclose(logprobs, stream.logprobs, atol=1e-4)


def test_an_export_has_another_models_logprobs_just_where_the_mask_is(store, tmp_path):
    random_model(tmp_path / "teacher", seed=99)
    export(store, tmp_path / "rows.parquet", teacher=tmp_path / "teacher")
    rows = pq.read_table(tmp_path / "rows.parquet").to_pylist()
    assert len(rows) == 2
    for row in rows:
        assert np.flatnonzero(row["teacher_logprobs"]).tolist() == np.flatnonzero(row["loss_mask"]).tolist()
        assert not np.allclose(row["teacher_logprobs"], row["logprobs"], atol=1e-3)

    export(store, tmp_path / "datums.jsonl", format="tinker", teacher=tmp_path / "teacher")
    inputs = json.loads((tmp_path / "datums.jsonl").read_text().splitlines()[0])["loss_fn_inputs"]
    assert inputs["mask"]["data"] == rows[0]["loss_mask"][1:]
    np.testing.assert_allclose(inputs["teacher_logprobs"]["data"], rows[0]["teacher_logprobs"][1:], atol=1e-5)


def test_a_teacher_with_another_vocabulary_is_refused(store, tmp_path):
    with pytest.raises(TokentapeError, match="another vocabulary: the id"):
        export(store, tmp_path / "rows.jsonl", teacher=qwen3_folder())
    assert not (tmp_path / "rows.jsonl").exists()


@pytest.mark.parametrize("release", [SGLANGS[-1], VLLMS[-1]], ids=str)
async def test_a_teacher_on_an_engine_scores_just_the_trained_turns(stacks, release, tmp_path):
    rig = await stacks.gateway(engine := await stacks.engine(release))
    agent = await rig.session()
    history = []
    for text in ("One.", "Two.", "Three."):
        history.append(user(text))
        history.append(await agent.chat(history))
    await agent.finish(reward=1, untrained=[(await agent.trajectory())["turns"][1]["id"]])

    teacher = shutil.copytree(qwen3_folder(), tmp_path / "teacher")
    (teacher / "config.json").write_text(json.dumps({"vocab_size": rig.model.vocabulary.size}))
    options = {"teacher": teacher, "teacher_engine": engine.url}
    await asyncio.to_thread(export, rig.store, tmp_path / "rows.jsonl", **options)
    row = json.loads((tmp_path / "rows.jsonl").read_text())
    assert row["teacher_logprobs"] == row["logprobs"]
    assert np.count_nonzero(row["teacher_logprobs"]) == 2 * len(engine.log[-1].ids)

    engine.context_length = 20
    with pytest.raises(TokentapeError, match="the teacher reads only"):
        await asyncio.to_thread(export, rig.store, tmp_path / "rows.jsonl", **options)


async def test_an_engine_that_serves_another_vocabulary_than_the_named_teachers_is_refused(stacks, tmp_path):
    rig = await stacks.gateway(await stacks.engine(SGLANGS[-1]))
    agent = await rig.session()
    await agent.chat([user("Hello.")])
    await agent.finish(reward=1)
    other = await stacks.engine(SGLANGS[-1], lambda: CASES["glm5"].model)
    teacher = shutil.copytree(qwen3_folder(), tmp_path / "teacher")
    (teacher / "config.json").write_text(f'{{"vocab_size": {rig.model.vocabulary.size}}}')
    with pytest.raises(TokentapeError, match="has another vocabulary"):
        await asyncio.to_thread(export, rig.store, tmp_path / "rows.jsonl", teacher=teacher, teacher_engine=other.url)
    assert not (tmp_path / "rows.jsonl").exists()
