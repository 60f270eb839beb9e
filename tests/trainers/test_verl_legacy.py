"""verl's real worker, post-processing and advantage step. Only the rollout server is ours."""

import asyncio
import itertools
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from verl import DataProto
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker, DictConfigWrap
from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage
from verl.trainer.ppo.metric_utils import compute_data_metrics
from verl.trainer.ppo.ray_trainer import compute_advantage

from recorder import TokentapeError, read_trajectories
from tests.support import agents
from tests.support.models import chat_model, smol_folder
from tests.support.promises import assert_rows_exact
from tests.support.rig import until
from tests.trainers import signals
from tests.trainers.verl_setup import LEGACY, Server, dataset_row, tokenizer, verl_config
from trainer_bridge import export
from trainer_bridge.adapters.episodes import warn_once
from trainer_bridge.verl import AgentLoop, _with_exact_mean


async def step(server, config, label, **meta_info):
    rows = [dataset_row(label) | {"uid": "u"} for _ in label.split()]
    columns = {name: np.fromiter((row[name] for row in rows), object) for name in rows[0]}
    prompts = DataProto(non_tensor_batch=columns, meta_info=meta_info)
    batch = await AgentLoopWorker(config, server).generate_sequences(prompts)
    batch.batch["token_level_rewards"] = batch.batch["rm_scores"]
    return compute_advantage(batch, config.algorithm.adv_estimator, config=config.algorithm)


def advantages(batch):
    """By reward, of the rows that train anything."""
    tensors = batch.batch
    rows = zip(tensors["rm_scores"].sum(-1), tensors["advantages"], tensors["response_mask"].bool(), strict=True)
    return sorted((float(reward), round(float(each[mask].mean()), 3)) for reward, each, mask in rows if mask.any())


@pytest.mark.parametrize(("label", "expected"), [agents.EQUAL, agents.MIXED, agents.LONE])
async def test_an_aborted_session_is_a_placeholder_outside_the_group(engine, tmp_path, label, expected):
    batch = await step(Server(engine.url), verl_config(tmp_path, *LEGACY), label)
    assert [advantage for _, advantage in advantages(batch)] == sorted(expected)
    assert batch.non_tensor_batch["tokentape_left_out"].sum() == label.count("x")
    assert set(batch.non_tensor_batch["min_global_steps"]) == {3}
    assert {call.params["temperature"] for call in engine.log} == {0.7}
    rows = [
        (
            row["prompts"][row["attention_mask"][:64].bool()],
            row["responses"],
            row["response_mask"],
            row["rollout_log_probs"],
        )
        for row in batch.batch
    ]
    assert_rows_exact(engine.log, [[each.tolist() for each in row] for row in rows])
    assert [(each.group, each.metadata) for each in read_trajectories(tmp_path / "tape")] == [
        ("u", {"from": "yaml"})
    ] * 4


async def test_reward_to_go_gives_each_turn_its_own_advantage(engine, tmp_path):
    loop = {"agent": "tests.trainers.signals:three_turn_agent", "largest_stream_only": True}
    config = verl_config(tmp_path, *LEGACY, *signals.VERLS_REWARD_TO_GO, **loop)
    tensors = (await step(Server(engine.url), config, signals.CREDITED)).batch
    found = signals.by_turn(zip(tensors["response_mask"], tensors["advantages"], strict=True))
    assert found == [each for each in signals.CREDITS if len(each) == 2]


async def test_losing_many_streams_stops_the_run_unless_that_is_asked_for(engine, tmp_path):
    server, label = Server(engine.url), "1*4 0*4 1*4 0*4"
    batch = await step(server, verl_config(tmp_path, *LEGACY, largest_stream_only=True), label)
    assert batch.non_tensor_batch["tokentape_streams_left_out"].tolist() == [3] * 4
    with pytest.raises(TokentapeError, match=r"lost 60% of their trainable tokens.*trainer\.use_v1=true"):
        await step(server, verl_config(tmp_path, *LEGACY), label)


async def test_plain_grpo_would_be_biased_and_is_refused(engine, tmp_path):
    batch = await step(Server(engine.url), verl_config(tmp_path, *LEGACY), agents.MIXED[0])
    assert advantages(compute_advantage(batch, "grpo")) == [(0, -1.414), (1, 0.707), (1, 0.707)]
    with pytest.raises(TokentapeError, match=r"Set algorithm\.adv_estimator=tokentape_grpo"):
        await step(Server(engine.url), verl_config(tmp_path, "algorithm.adv_estimator=grpo"), "1")


async def test_an_episode_is_kept_within_the_rows_width_through_an_abort_and_an_update(engine, tmp_path):
    server = Server(engine.url)
    server.steps["max_global_steps"], server.routes = 4, True
    engine.then("Half", abort=True)
    engine.say(" way.", "word " * 100)
    batch = await step(
        server, verl_config(tmp_path, *LEGACY, "actor_rollout_ref.rollout.enable_rollout_routing_replay=True"), "1"
    )
    fields, (stream,) = batch.non_tensor_batch, next(read_trajectories(tmp_path / "tape")).streams
    assert batch.batch["attention_mask"][0, 64:].all()
    assert (fields["min_global_steps"][0], fields["max_global_steps"][0], fields["tokentape_truncated"][0]) == (3, 4, 1)
    assert {span.between for span in stream.versions} == {("3", "4")}
    assert fields["tokentape"][0]["provenance"][0]["engine"] == "verl-vllm"
    routes = batch.batch["routed_experts"][0, -len(stream.token_ids) : -1, 0, 0]
    assert routes.tolist() == list(range(len(stream.token_ids) - 1))


async def test_validation_is_labelled_and_its_mean_is_that_of_the_sessions_that_count(engine, tmp_path):
    batch = await step(Server(engine.url), verl_config(tmp_path, *LEGACY), "1 1 0 x", validate=True)
    assert float(batch.batch["rm_scores"].sum(-1).mean()) == pytest.approx(2 / 3)
    assert [session.split for session in read_trajectories(tmp_path / "tape")] == ["eval"] * 4


@pytest.mark.parametrize(("label", "mean"), [(agents.EQUAL[0], 1), (agents.MIXED[0], 2 / 3), (agents.LONE[0], 1)])
async def test_the_reward_that_training_logs_is_the_mean_of_the_sessions_that_count(engine, tmp_path, label, mean):
    batch = await step(Server(engine.url), verl_config(tmp_path, *LEGACY), label)
    batch.batch["token_level_scores"] = batch.batch["rm_scores"]
    assert compute_data_metrics(batch, use_critic=False)["critic/score/mean"] == pytest.approx(mean)


async def test_a_step_in_which_no_session_counts_stops_the_run(engine, tmp_path):
    with pytest.raises(TokentapeError, match="No session of this step counts"):
        await step(Server(engine.url), verl_config(tmp_path, *LEGACY), "x x")


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("reward.reward_model.enable=true", "Set reward.reward_model.enable=False"),
        ("actor_rollout_ref.rollout.ignore_eos=true", "ignore_eos=False"),
    ],
)
async def test_a_setting_that_cant_be_served_is_refused_before_anything_is_sampled(engine, tmp_path, setting, remedy):
    with pytest.raises(TokentapeError, match=remedy):
        await step(Server(engine.url), verl_config(tmp_path, *LEGACY, *setting.split()), "1")
    assert engine.log == []


async def test_on_several_nodes_each_host_has_a_store_and_the_gateways_defaults_stand(engine, tmp_path, monkeypatch):
    template = chat_model(smol_folder()).files.template
    (tmp_path / "template.jinja").write_text("{{ motto }}" + template)
    monkeypatch.setenv("TOKENTAPE_CHAT_TEMPLATE", str(tmp_path / "template.jinja"))
    monkeypatch.setenv("TOKENTAPE_SESSION_DEFAULTS", '{"template_args": {"motto": "Be brief."}}')
    for host in ("node-a", "node-b"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        await step(Server(engine.url), verl_config(tmp_path, *LEGACY, "trainer.nnodes=2"), "1 0")
        assert len(list(read_trajectories(tmp_path / "tape" / host))) == 2
    assert engine.prompt_text().startswith("Be brief.")


def test_equal_rewards_are_rounded_so_that_verls_grpo_gives_them_no_advantage():
    def verls_advantage(reward, count):
        scores = torch.full((count, 1), reward)
        return float(compute_grpo_outcome_advantage(scores, torch.ones(count, 1), np.zeros(count))[0].abs().max())

    assert verls_advantage(0.7, 8) > 0.05
    for reward, count in itertools.product((0.1, 0.7, 0.9, -1 / 3, 123.456, 1e-9), range(2, 65)):
        assert _with_exact_mean(reward, count) == pytest.approx(reward, rel=4e-6)
        assert verls_advantage(_with_exact_mean(reward, count), count) == 0


def test_importing_verl_is_enough_to_find_the_estimator():
    program = "import verl.trainer.ppo.core_algos as c; print(c.get_adv_estimator_fn('tokentape_grpo').__module__)"
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1]
        == "trainer_bridge.verl_estimator"
    )


@pytest.mark.parametrize(("largest_stream_only", "rows", "warnings"), [(False, [3, 3], 1), (True, [1, 1], 0)])
async def test_further_rows_under_v1_draw_one_warning_whose_remedy_works(
    engine, tmp_path, caplog, largest_stream_only, rows, warnings
):
    warn_once.cache_clear()
    config = DictConfigWrap(verl_config(tmp_path, "algorithm.adv_estimator=grpo"))
    server = Server(engine.url)
    loop = AgentLoop(config, server, tokenizer(), "tests.support.agents:agent", largest_stream_only=largest_stream_only)
    row = dataset_row("1*3 0*3") | {"uid": "u", "global_steps": 1}
    outputs = await asyncio.gather(*(loop.run({"temperature": 1}, **row, session_id=member) for member in range(2)))
    assert [len(each) for each in outputs] == rows
    assert caplog.text.count("largest_stream_only: true") == warnings


@pytest.mark.parametrize(("mode", "declared"), [("sync", (4, "complete")), ("colocate_async", (None, None))])
async def test_v1_declares_the_size_of_a_group_whose_uid_never_comes_again(engine, tmp_path, mode, declared):
    config = DictConfigWrap(verl_config(tmp_path, "algorithm.adv_estimator=grpo", f"trainer.v1.trainer_mode={mode}"))
    loop = AgentLoop(config, Server(engine.url), tokenizer(), "tests.support.agents:agent")
    for uid in ("starts the gateway", "finds it running"):
        row = dataset_row("1 0 x 1") | {"uid": uid, "global_steps": 1}
        await asyncio.gather(*(loop.run({"temperature": 1}, **row, session_id=member) for member in range(4)))
    assert [(each.group_size, each.group_state) for each in read_trajectories(tmp_path / "tape")] == [declared] * 8


@pytest.mark.parametrize(("delays", "session"), [((0, 0.01, 0.02, 0.03), {}), ((0, 0, 0, 0), {"retry": True})])
async def test_v1_declares_no_size_that_would_refuse_a_member_or_never_be_reached(engine, tmp_path, delays, session):
    config = DictConfigWrap(verl_config(tmp_path, "algorithm.adv_estimator=grpo"))
    loop = AgentLoop(config, Server(engine.url), tokenizer(), "tests.support.agents:agent", session)

    async def run_after(seconds, member):  # As a subclass does that first waits for a sandbox.
        await asyncio.sleep(seconds)
        await loop.run({"temperature": 1}, **dataset_row("1 0 x 1"), uid="u", global_steps=1, session_id=member)

    await asyncio.gather(*map(run_after, delays, range(4)))
    assert export(tmp_path / "tape", tmp_path / "rows.jsonl").sessions == 3


@pytest.mark.parametrize("is_v1", [False, True])
async def test_no_row_is_handed_over_while_a_call_that_was_cut_is_still_running(engine, tmp_path, is_v1):
    limited = {"time_limit": 2, "clock": "wall"}
    answer = asyncio.Event()
    engine.say("In time.")
    engine.say("Too late.", gate=answer)
    if is_v1:
        config = DictConfigWrap(verl_config(tmp_path, "algorithm.adv_estimator=grpo"))
        loop = AgentLoop(config, Server(engine.url), tokenizer(), "tests.support.agents:agent", limited)
        rows = loop.run({"temperature": 1}, **dataset_row("1"), uid="u", global_steps=1, session_id=0)
    else:
        rows = step(Server(engine.url), verl_config(tmp_path, *LEGACY, session=limited), "1")
    rows = asyncio.ensure_future(rows)

    await until(lambda: engine.log and [each.reason for each in read_trajectories(tmp_path / "tape")] == ["time_limit"])
    await asyncio.wait([rows], timeout=0.5)
    assert (rows.done(), engine.log[1].stopped) == (False, False)
    answer.set()
    assert len(await rows) == 1
