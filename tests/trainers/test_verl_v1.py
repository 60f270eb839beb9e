"""verl's real V1 manager, load balancer, client and TransferQueue on local Ray. Only the rollout server is ours."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support import agents
from tests.support.local_ray import confine_ray
from tests.support.promises import assert_rows_exact
from tests.trainers import signals

CASES = {
    "equal": agents.EQUAL,
    "mixed": agents.MIXED,
    "lone": agents.LONE,
    "none": ("x x x x", []),
    "same": ("0.9 0.9 0.9 x", []),
}


@pytest.fixture
def ray(tmp_path_factory, monkeypatch):
    confine_ray(monkeypatch, tmp_path_factory.getbasetemp())  # A process's first Ray leaves a file there for the next.
    import ray
    import transfer_queue

    ray.init("local", num_cpus=4, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=200 << 20)
    yield ray
    transfer_queue.close()
    ray.shutdown()


def submit(ray, engine_url, folder, cases=CASES, agent="naming_agent", more=()):
    import transfer_queue
    from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ
    from verl.utils import tensordict_utils
    from verl.workers.rollout.llm_server import LLMServerClient
    from verl.workers.rollout.router import GlobalRequestLoadBalancer

    from tests.trainers.verl_setup import DISTILLING, Server, Teacher, dataset_row, verl_config

    settings = "algorithm.adv_estimator=grpo", "transfer_queue.backend.SimpleStorage.num_data_storage_units=1"
    config = verl_config(folder, *settings, *DISTILLING, *more, agent=f"tests.trainers.signals:{agent}")
    transfer_queue.init(config.transfer_queue)
    balancer = ray.remote(GlobalRequestLoadBalancer).remote(servers={"s": ray.remote(Server).remote(engine_url)})
    client = LLMServerClient(config, load_balancer_handle=balancer)
    manager = AgentLoopManagerTQ.create(config, client, teacher_client={"default": Teacher()})
    rows = [dataset_row(label) | {"uid": uid, "index": 0} for uid, (label, _) in cases.items()]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    manager.generate_sequences(tensordict_utils.get_tensordict(columns, {"global_steps": 4}))
    return config, manager


@pytest.mark.timeout(900)
async def test_a_session_counts_once_and_an_aborted_one_not_at_all(ray, engine, tmp_path):
    import transfer_queue
    from verl import DataProto
    from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
    from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

    from tests.trainers.verl_setup import Teacher

    config, _manager = await asyncio.to_thread(submit, ray, engine.url, tmp_path)
    tags = {}
    while any(tags.get(uid, {}).get("status") not in ("finished", "failure") for uid in CASES):
        await asyncio.sleep(1)
        tags = (await transfer_queue.async_kv_list()).get("train", {})
    assert [tags[uid]["status"] for uid in CASES] == ["finished", "finished", "finished", "failure", "finished"]

    keys = sorted(tags.keys() - CASES.keys())
    arrays = ["prompts", "responses", "response_mask", "rollout_log_probs"]
    data = await transfer_queue.async_kv_batch_get(keys, "train", [*arrays, "rm_scores"])
    assert_rows_exact(engine.log, zip(*([row.tolist() for row in data[name]] for name in arrays), strict=True))
    assert {(tags[key]["min_global_steps"], tags[key]["max_global_steps"]) for key in keys} == {(3, 3)}
    in_metrics = Counter(key.partition("_")[0] for key in keys if not tags[key].get("is_padding"))
    assert in_metrics == {"equal": 3, "mixed": 3, "lone": 1, "same": 3}
    others = Counter(key.partition("_")[0] for key in keys) - in_metrics
    assert others == {"mixed": 2, "lone": 1}  # Two further streams, and the lone survivor's twin.

    taught = await transfer_queue.async_kv_batch_get(keys, "train", ["input_ids", "teacher_logprobs"])
    assert [row.tolist() for row in taught["teacher_logprobs"]] == [
        Teacher.scores(row.tolist()) for row in taught["input_ids"]
    ]

    padded = {"response_mask": data["response_mask"], "token_level_rewards": data["rm_scores"]}
    padded = {name: each.to_padded_tensor(0) if each.is_nested else each for name, each in padded.items()}
    batch = DataProto.from_dict(padded, {"uid": [key.rsplit("_", 2)[0] for key in keys]})
    batch = compute_advantage_for_multi_trajectories(batch, keys, "grpo", config=config.algorithm).batch
    found = {uid: [] for uid in CASES}
    for key, advantages, mask in zip(keys, batch["advantages"], batch["response_mask"].bool(), strict=True):
        found[key.rsplit("_", 2)[0]] += {round(each, 3) for each in advantages[mask].tolist()}
    assert {uid: sorted(each) for uid, each in found.items()} == {
        "equal": [0, 0, 0], "mixed": [-1.155, 0.577, 0.577, 0.577, 0.577], "lone": [0], "none": [], "same": [0] * 3,
    }  # fmt: skip

    settings = {"trainer_config": {}, "max_off_policy_threshold": None, "max_off_policy_strategy": "drop"}
    for metric in ("reward", "lost"):
        buffer = ReplayBuffer("sync", **settings, sampler_kwargs={}, refill_fn=len, filter_groups_metric=metric)
        buffer.partitions["train"] = {key: tags[key] for key in keys}
        buffer.finished_keys["train"] = CASES.keys() - {"none"}
        without_spread, _ = await asyncio.to_thread(buffer._dapo_filtered_keys, "train")
        assert without_spread == {"equal", "lone", "same"}


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_reward_to_go_gives_each_turn_of_each_stream_its_own_advantage(ray, engine, tmp_path):
    import transfer_queue
    from verl.trainer.ppo.v1.trainer_base import PPOTrainer

    cases = {"u": (signals.CREDITED, None)}
    settings = *signals.VERLS_REWARD_TO_GO, "algorithm.rollout_correction.bypass_mode=true"  # No actor has scored it.
    config, _manager = await asyncio.to_thread(submit, ray, engine.url, tmp_path, cases, "three_turn_agent", settings)
    tags = {}
    while tags.get("u", {}).get("status") not in ("finished", "failure"):
        await asyncio.sleep(1)
        tags = (await transfer_queue.async_kv_list()).get("train", {})
    keys = sorted(tags.keys() - {"u"})
    batch = transfer_queue.KVBatchMeta(keys=keys, tags=[tags[key] for key in keys], partition_id="train")
    await asyncio.to_thread(PPOTrainer._compute_advantage, SimpleNamespace(config=config), batch, {})
    data = await transfer_queue.async_kv_batch_get(keys, "train", ["response_mask", "advantages"])
    assert signals.by_turn(zip(data["response_mask"], data["advantages"], strict=True)) == signals.CREDITS
