"""The steps of verl's `fully_async_policy` on either side of its real worker. `test_verl_fit.py` runs all of it."""

import asyncio

import numpy as np
import pytest
import torch
from hydra.errors import InstantiationException
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker, _agent_loop_registry
from verl.experimental.fully_async_policy import detach_utils

from recorder import read_trajectories
from tests.trainers.verl_setup import FULLY_ASYNC, Server, dataset_row, verl_config
from trainer_bridge.adapters import episodes

ESTIMATOR = "algorithm.adv_estimator=tokentape_grpo"
VERLS_DEFAULT = "actor_rollout_ref.rollout.agent.default_agent_loop=single_turn_agent"


async def batch_of(engine, config, *labels):
    """The groups go to one worker at once, as the rollouter sends them, and come together as the trainer has them."""
    worker = AgentLoopWorker(config, Server(engine.url))

    async def play(number, label):
        row = dataset_row(label, f"Task {number}.") | {"uid": f"uid_sample_0_{number}"}
        columns = {name: np.fromiter([value], object) for name, value in row.items()}
        prompts = detach_utils.prepare_single_generation_data(columns | {"dummy_tensor": torch.zeros(1)}, config)
        return detach_utils.RolloutSample(await worker.generate_sequences(prompts), str(number), 0, {})

    samples = await asyncio.gather(*(play(number, label) for number, label in enumerate(labels)))
    return detach_utils.assemble_batch_from_rollout_samples(samples, None, config)


@pytest.mark.parametrize("multi_turn", [False, True])
async def test_every_session_is_recorded_and_an_abort_has_its_groups_version_and_reward(engine, tmp_path, multi_turn):
    setting = f"actor_rollout_ref.rollout.multi_turn.enable={multi_turn}"
    batch = await batch_of(engine, verl_config(tmp_path, ESTIMATOR, setting, trainer=FULLY_ASYNC), "1 1 1 x", "0", "-")
    assert batch.batch["rm_scores"].sum(-1).tolist() == [1] * 4 + [0] * 8
    assert batch.meta_info["trajectory_param_versions"].tolist() == [3] * 8 + [0] * 4
    sessions = read_trajectories(tmp_path / "tape")
    assert [(session.group_size, session.group_state) for session in sessions] == [(4, "complete")] * 12


async def test_a_second_run_into_the_store_has_groups_of_its_own(engine, tmp_path, monkeypatch):
    config = verl_config(tmp_path, ESTIMATOR, trainer=FULLY_ASYNC)
    await batch_of(engine, config, "1 0")
    monkeypatch.setattr(episodes, "RUN_ID", "another-process")
    await batch_of(engine, config, "1 0")
    assert len({session.group for session in read_trajectories(tmp_path / "tape")}) == 2


async def test_a_loop_that_only_the_dataset_names_is_not_passed_over(engine, tmp_path):
    with pytest.raises(InstantiationException, match=r"multi_turn\.enable=True"):
        await batch_of(engine, verl_config(tmp_path, ESTIMATOR, VERLS_DEFAULT, trainer=FULLY_ASYNC), "1")
    assert engine.log == []


async def test_a_run_without_tokentapes_loop_keeps_verls_own(engine, tmp_path, monkeypatch):
    monkeypatch.delitem(_agent_loop_registry, "tokentape", raising=False)
    no_loops = "actor_rollout_ref.rollout.agent.agent_loop_config_path=null"
    batch = await batch_of(engine, verl_config(tmp_path, VERLS_DEFAULT, no_loops, trainer=FULLY_ASYNC), "1")
    assert (len(batch), len(engine.log), (tmp_path / "tape").exists()) == (4, 4, False)
