"""TRL's real asynchronous trainer and rollout process, from an agent function to optimizer steps."""

from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pytest
from trl.trainer import async_grpo_trainer

from recorder import TokentapeError, read_trajectories
from recorder.threads import ServerThread
from tests.support.models import chat_model
from tests.support.promises import assert_rows_exact
from tests.trainers.signals import naming_agent, partly_untrained_agent, turn_rewarding_agent
from tests.trainers.tiny_model import write_tiny_model
from tests.trainers.trl_async_on_cpu import KERNEL, SamplingServer, WeightTransfer, async_trainer
from trainer_bridge import grpo_groups


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda _: KERNEL)
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None)
    folder, thread = write_tiny_model(tmp_path / "model"), ServerThread("vllm")
    try:
        yield thread.enter(SamplingServer(chat_model(folder).vocabulary, folder).serving())
    finally:
        thread.close()


def by_group(run):
    """The samples of each group, but for the last, of which the trainer may have taken only some."""
    groups = defaultdict(list)
    for sample in run.samples:
        groups[sample.group_id].append(sample)
    return list(groups.values())[:-1]


def test_rewards_of_1_0_1_and_an_abort_train_every_stream_under_score_centering_and_top_p(vllm, tmp_path):
    settings = {"top_k": 20, "top_p": 0.8, "temperature": 0.7}
    run = async_trainer(tmp_path, vllm.url, "1*3 0 1 -", agent=naming_agent, max_staleness=1, **settings)
    run.train()

    assert by_group(run)
    for samples in by_group(run):
        assert sorted(round(sample.advantage, 3) for sample in samples) == [-1.414] + [0.707] * 4
        assert sum(sample.completion_mask.sum() for sample in samples) <= 8 * 6  # The shared turn counts once.
    assert_rows_exact(
        vllm.log, [([], each.input_ids.tolist(), each.completion_mask, each.old_log_probs) for each in run.samples]
    )
    for sample in run.samples:
        trained = sample.completion_mask == 1
        assert sample.sampler_ids.shape == (len(trained), 8)
        assert np.array_equal(sample.sampler_ids < 0, np.isneginf(sample.sampler_log_probs))
        assert np.array_equal(sample.sampling_mask_counts > 0, trained)

    first = run.state.log_history[0]
    assert first["sampling/sampling_logp_difference/max"] < 1e-3  # With a cut, only the right kept sets give that.
    assert (0.5 < first["sampling/sampler_mass"] < 1.001, first["grad_norm"] > 0) == (True, True)
    assert (first["reward"], first["rewards/won/mean"]) == pytest.approx((2 / 3, 1))
    assert first["tokentape/left_out"] > 0

    sessions = list(read_trajectories(tmp_path / "tape"))
    assert "open" not in {session.outcome for session in sessions}
    labels = {(turn.provenance["adapter"], turn.versions[0].version) for each in sessions for turn in each.turns}
    assert len(labels) > 1
    assert labels <= {(f"trl-policy-v{version}", str(version)) for version in range(1, 5)}
    assert set(Counter(session.group for session in sessions if session.group_state == "complete").values()) == {4}


@pytest.mark.slow
def test_full_weights_are_labelled_and_each_version_has_a_cache_of_its_own(vllm, tmp_path, monkeypatch):
    monkeypatch.setattr(async_grpo_trainer, "WeightTransferClient", partial(WeightTransfer, vllm))
    run = async_trainer(tmp_path, vllm.url, "1 0 1 -", lora=False, max_steps=4, max_staleness=1)
    run.train()
    assert run.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-3
    calls = {np.float32(call.logprobs).tobytes(): call for call in vllm.log}
    salts = defaultdict(set)
    for turn in (turn for session in read_trajectories(tmp_path / "tape") for turn in session.turns):
        call, (span,) = calls[np.float32(turn.logprobs).tobytes()], turn.versions
        assert int(span.oldest) <= call.updates <= int(span.newest)
        salts[call.body["cache_salt"]].add(span.oldest)
    assert len(salts) > 1
    assert {len(versions) for versions in salts.values()} == {1}


@pytest.mark.slow
def test_an_estimator_gives_each_turn_its_own_advantage_although_the_rewards_are_equal(vllm, tmp_path):
    own = {"estimator": "reward_to_go"}
    run = async_trainer(tmp_path, vllm.url, "1*2 0 1 -", agent=turn_rewarding_agent, own=own, log_completions=True)
    run.train()
    expected = Counter()
    for group in grpo_groups(read_trajectories(tmp_path / "tape"), **own):
        for member in group.members:
            for stream in member.trajectory.streams:
                expected[stream.token_ids.tobytes(), *member.advantages(stream)[stream.loss_mask == 1]] += 1
    assert Counter((each.input_ids.astype(np.int32).tobytes(), *each.advantage) for each in run.samples) <= expected
    assert any(len(set(sample.advantage)) > 1 for sample in run.samples)
    first = run.state.log_history[0]
    assert (first["reward"], first["grad_norm"] > 0) == (pytest.approx(1), True)


@pytest.mark.slow
def test_a_member_that_trains_nothing_counts_in_the_estimators_baseline(vllm, tmp_path):
    own = {"estimator": "reward_to_go"}
    run = async_trainer(tmp_path, vllm.url, "1 1 1 9", agent=partly_untrained_agent, own=own, max_steps=1)
    run.train()
    assert {(round(sample.advantage[0], 3), sample.advantage[-1]) for sample in run.samples} == {(-0.5, 0)}


@pytest.mark.slow
def test_the_end_of_the_run_finishes_the_sessions_that_are_being_played(vllm, tmp_path):
    async_trainer(tmp_path, vllm.url, "1 0", endless_task=1, max_steps=1, token_budget=512).train()
    endless = [each.outcome for each in read_trajectories(tmp_path / "tape") if each.task.startswith("Task 1. ")]
    assert endless == ["aborted"] * 4


@pytest.mark.slow
def test_an_agent_that_always_fails_stops_the_run_with_its_cause(vllm, tmp_path):
    with pytest.raises(RuntimeError) as raised:
        async_trainer(tmp_path, vllm.url, "-").train()
    assert "32 sessions in a row" in str(raised.value.__cause__)
    assert "ConnectionError: no sandbox" in str(raised.value.__cause__)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [({"own": {"reward_funcs": len}}, "Leave out reward_funcs"), ({"agent": lambda *_: 1}, "Define the agent in")],
)
def test_what_cant_be_served_is_refused_at_once(tmp_path, mistake, remedy):
    with pytest.raises(TokentapeError, match=remedy):
        async_trainer(tmp_path, "http://127.0.0.1:1", "1", **mistake)
