import asyncio
import json
import shutil

import numpy as np
import pytest

from recorder import TokentapeError, read_trajectories
from tests.support.models import RANDOM_SIZES, random_folder, random_model
from tests.support.processes import tokentape_in_process
from tests.support.real import real_rig, three_turns
from tests.support.rig import user
from tests.support.stores import change
from trainer_bridge.audit import Audit, audit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    async def record(store):
        async with real_rig(store, random_folder(), seed=0, dtype="float32") as rig:
            await three_turns(await rig.session(id="plain", sampling={"temperature": 0.7}), stream=False)
            shaped = await rig.session(allow=["penalties"], sampling={"repetition_penalty": 1.5, "max_tokens": 3})
            await shaped.chat([user("Hello.")])
        return store

    return asyncio.run(record(tmp_path_factory.mktemp("audit")))


@pytest.fixture
def store(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "tape")


def test_a_true_recording_passes_the_audit_in_chunks_and_shaped_turns_are_skipped(store, monkeypatch):
    monkeypatch.setattr("trainer_bridge.audit.local_scorer._CHUNK", 16)
    result = audit(store, str(random_folder()))
    assert (result.passed, result.dtype, sum(result.skipped.values())) == (True, "float32", 3)
    assert not audit(store, str(random_folder()), tolerance=0).passed


def test_a_program_gives_texts_or_paths_and_gets_each_score_and_the_worst_token(store):
    scores = {}
    progress = []
    result = audit(
        str(store),
        random_folder(),
        on_scores=lambda session, _, logprobs: scores.update({session.id: logprobs}),
        on_progress=lambda *counts: progress.append(counts),
    )
    ((stream,),) = [session.streams for session in read_trajectories(store) if session.id == "plain"]
    differences = np.abs(scores["plain"] - stream.logprobs)
    assert isinstance(result, Audit)
    assert (result.tokens, result.largest) == (stream.loss_mask.sum(), np.nanmax(differences))
    assert result.mean == pytest.approx(np.nanmean(differences))
    assert (result.worst.session_id, differences[result.worst.position]) == ("plain", result.largest)
    assert progress == [(1, 2), (2, 2)]
    assert {name for name in dir(result) if not name.startswith("_")} == {
        *("passed", "tokens", "mean", "largest", "worst"),
        *("limits", "dtype", "tolerance", "versions", "ids", "skipped", "loosened_by"),
    }


def test_one_changed_context_token_fails_the_audit(store):
    (packed,) = change(store, "SELECT token_ids FROM contexts WHERE rowid = 2")
    token_ids = np.frombuffer(packed, "<i4").copy()
    token_ids[6] += 1
    change(store, "UPDATE contexts SET token_ids = ? WHERE rowid = 2", token_ids.tobytes())
    done = tokentape_in_process("audit", store, "--model", random_folder())
    assert done.exit_code == 1
    assert "worst at session plain, stream 0, position" in done.stdout
    assert "The audit failed" in done.stdout


@pytest.mark.parametrize(("convention", "passes"), [("raw", False), ("unknown", True)])
def test_the_audit_honours_the_recorded_logprob_convention(store, convention, passes):
    change(store, "UPDATE turns SET details = replace(details, 'after_temperature', ?)", convention)
    assert audit(store, str(random_folder())).passed is passes


def test_a_store_with_nothing_to_audit_does_not_pass(store):
    change(store, "DELETE FROM turns WHERE session = 'plain'")
    with pytest.raises(TokentapeError, match="no trained token that can be audited"):
        audit(store, str(random_folder()))


def test_an_audit_that_runs_out_of_memory_has_a_status_of_its_own(store, monkeypatch):
    import torch

    monkeypatch.setattr(torch.nn.Linear, "forward", lambda *_: torch.empty(1 << 60, dtype=torch.int8))
    done = tokentape_in_process("audit", store, "--model", random_folder())
    assert (done.exit_code, "Traceback" in done.stderr) == (3, False)
    assert all(words in done.stderr for words in ("allocate memory", "--engine", "4 turns were checked"))
    assert tokentape_in_process("audit", store / "nowhere", "--model", random_folder()).exit_code == 3


def record(store, model, dtype="bfloat16", sessions=3, **session):
    async def play():
        async with real_rig(store, model, seed=0, dtype=dtype) as rig:
            for _ in range(sessions):
                await three_turns(await rig.session(**session), stream=False)

    asyncio.run(play())
    return store


@pytest.mark.parametrize(("models", "wrong_tokens"), [("bfloat16", 1), ("float16", None), ("float32", None)])
def test_the_logprobs_may_narrow_the_limits_of_an_unstated_dtype_and_never_widen_them(tmp_path, models, wrong_tokens):
    import transformers

    model = tmp_path / "model"
    random_model(model, 0, transformers.LlamaConfig(**RANDOM_SIZES))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"dtype": models}))
    store = record(tmp_path / "tape", model, "float32", sessions=1)
    change(store, """UPDATE turns SET details = replace(details, '"dtype":"float32"', '"dtype":null')""")
    turns = next(read_trajectories(store)).turns
    assert {turn.provenance["dtype"] for turn in turns} == {None}
    result = audit(store, model)
    assert (result.passed, result.dtype) == (True, "float32")

    for number in range(1, len(turns) + 1):
        (packed,) = change(store, "SELECT logprobs FROM turns WHERE number = ?", number)
        logprobs = np.frombuffer(packed, "<f8").copy()
        logprobs[:wrong_tokens] -= 0.05
        change(store, "UPDATE turns SET logprobs = ? WHERE number = ?", logprobs.tobytes(), number)
    assert not audit(store, model).passed


def mixture_of_experts(folder, kind):
    import transformers

    sizes = RANDOM_SIZES | {"num_hidden_layers": 4, "num_experts_per_tok": 2, "initializer_range": 0.2}
    configs = {
        "qwen3": lambda: transformers.Qwen3MoeConfig(
            **sizes, num_experts=64, moe_intermediate_size=64, norm_topk_prob=True
        ),
        "glm": lambda: transformers.Glm4MoeConfig(
            **sizes, n_routed_experts=64, moe_intermediate_size=64, n_group=4, topk_group=4
        ),
        "gpt-oss": lambda: transformers.GptOssConfig(**sizes, num_local_experts=64, head_dim=16),
    }
    random_model(folder, 0, configs[kind]())
    return folder


@pytest.mark.parametrize("kind", ["qwen3", "glm", "gpt-oss"])
def test_recorded_experts_are_replayed_and_without_them_the_limits_are_wide(tmp_path, kind):
    model = mixture_of_experts(tmp_path / "model", kind)
    replayed = audit(record(tmp_path / "with", model, routed_experts=True), model)
    assert (replayed.passed, replayed.limits, replayed.loosened_by) == (True, (1.0, 0.1), None)
    rerouted = audit(record(tmp_path / "without", model), model)
    assert (rerouted.passed, "routed_experts" in rerouted.loosened_by) == (True, True)
    assert replayed.largest < rerouted.largest / 2
