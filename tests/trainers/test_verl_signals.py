"""Named rewards, cleared masks, helpers and a teacher, through verl's real legacy worker and our loop under V1."""

import asyncio

import numpy as np
import pytest
from verl import DataProto
from verl.experimental.agent_loop.agent_loop import AgentLoopWorker, DictConfigWrap
from verl.trainer.ppo.metric_utils import process_validation_metrics
from verl.trainer.ppo.reward import extract_reward

from recorder import TokentapeError, read_trajectories
from tests.trainers.signals import WITH_HELPERS, assert_only_last_replies_are_trained
from tests.trainers.verl_setup import DISTILLING, LEGACY, Server, Teacher, dataset_row, tokenizer, verl_config
from trainer_bridge.adapters.episodes import warn_once
from trainer_bridge.verl import AgentLoop

NAMING = "tests.trainers.signals:naming_agent"
MASKING = {"agent": "tests.trainers.signals:masking_agent", "session": WITH_HELPERS}
ROOMY = "actor_rollout_ref.rollout.response_length=256"


def rows(*labels):
    return [dataset_row(label, f"Task {number}.") | {"uid": "u"} for number, label in enumerate(labels)]


async def legacy_batch(engine, config, samples, **teachers):
    columns = {name: np.fromiter((row[name] for row in samples), object) for name in samples[0]}
    worker = AgentLoopWorker(config, Server(engine.url), teachers)
    return await worker.generate_sequences(DataProto(non_tensor_batch=columns))


async def v1_outputs(engine, config, samples, **settings):
    loop = AgentLoop(DictConfigWrap(config), Server(engine.url), tokenizer(), **settings)
    runs = [loop.run({"temperature": 1}, **row, global_steps=1, session_id=n) for n, row in enumerate(samples)]
    return await asyncio.gather(*runs)


async def test_the_legacy_trainer_logs_the_listed_rewards_though_one_worker_has_only_aborts(engine, tmp_path):
    config = verl_config(tmp_path, *LEGACY, agent=NAMING, reward_names=["lost", "won", "reward"])
    shares = [await legacy_batch(engine, config, rows(*labels)) for labels in ("x", "x101")]
    for share in shares:
        del share.meta_info["metrics"]  # As verl's manager does.
    _, figures = extract_reward(DataProto.concat(shares))
    logged = process_validation_metrics(["set"] * 5, list("abcde"), figures)["set"]
    means = [logged[name]["mean@1"] for name in ("lost", "won", "named_reward")]
    assert means == pytest.approx([1 / 3, 1, 20 / 3])


async def test_the_legacy_trainer_says_how_to_get_named_rewards_and_refuses_a_wrong_list(engine, tmp_path, caplog):
    warn_once.cache_clear()
    batch = await legacy_batch(engine, verl_config(tmp_path, *LEGACY, agent=NAMING), rows("1", "0", "x"))
    assert caplog.text.count("Set `reward_names`") == 1
    assert batch.non_tensor_batch["tokentape"][1]["rewards"] == {"lost": 1, "reward": 0, "acc": 0}
    with pytest.raises(TokentapeError, match="reward_names has to be a list"):
        await legacy_batch(engine, verl_config(tmp_path, *LEGACY, reward_names="lost"), rows("1"))


async def test_a_session_that_lacks_the_filters_metric_is_filtered_by_its_reward(engine, tmp_path, caplog):
    warn_once.cache_clear()
    filtered = "algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=won"
    config = verl_config(tmp_path, "algorithm.adv_estimator=grpo", *filtered)
    outputs = await v1_outputs(engine, config, rows("1", "0.25", "0"), agent=NAMING)
    assert [output.extra_fields["reward_extra_info"]["won"] for (output,) in outputs] == [1, 0.25, 0]
    assert caplog.text.count("no reward of that name") == 1


async def test_under_v1_a_cleared_mask_stays_cleared_and_a_helper_is_in_no_row(engine, tmp_path):
    config = verl_config(tmp_path, "algorithm.adv_estimator=grpo", ROOMY)
    outputs = await v1_outputs(engine, config, rows("last", "nothing", "last"), **MASKING)
    assert [output.reward_score for (output,) in outputs] == [1, 0, 1]
    masks = [[0] * len(output.prompt_ids) + output.response_mask for each in outputs for output in each]
    assert_only_last_replies_are_trained(masks, read_trajectories(tmp_path / "tape"))


async def test_under_the_legacy_trainer_a_cleared_mask_stays_cleared_and_a_helper_is_in_no_row(engine, tmp_path):
    batch = await legacy_batch(engine, verl_config(tmp_path, *LEGACY, ROOMY, **MASKING), rows("last", "nothing"))
    assert batch.non_tensor_batch["tokentape_left_out"].tolist() == [0, 0]
    masks = [np.pad(row["response_mask"], (64, 0))[row["attention_mask"].bool()].tolist() for row in batch.batch]
    assert_only_last_replies_are_trained(masks, read_trajectories(tmp_path / "tape"))


async def test_under_the_legacy_trainer_the_teacher_scores_every_row(engine, tmp_path):
    config = verl_config(tmp_path, *LEGACY, *DISTILLING)
    tensors = (await legacy_batch(engine, config, rows("1*3", "x"), default=Teacher())).batch
    for row in tensors:
        attended = row["attention_mask"].bool()
        assert row["teacher_logprobs"][attended].tolist() == Teacher.scores(row["input_ids"][attended].tolist())


async def v1_validation(engine, config, labels):
    """The figures that the V1 trainer logs, from the rows that its worker gets. Each label is one task's."""
    server = Server(engine.url)

    async def _run_agent_loop(row, member, trajectory):  # The loop reads from this frame that it is for validation.
        loop = AgentLoop(DictConfigWrap(config), server, tokenizer(), NAMING)
        return [(row["uid"], output) for output in await loop.run({}, **row, global_steps=0, session_id=member)]

    size = config.actor_rollout_ref.rollout.val_kwargs.n
    tasks = [row | {"uid": str(number)} for number, row in enumerate(rows(*labels))]
    runs = [_run_agent_loop(task, member, {"validate": True}) for task in tasks for member in range(size)]
    ended = await asyncio.gather(*runs, return_exceptions=True)
    uids, outputs = zip(*(each[-1] for each in ended if each and isinstance(each, list)), strict=True)
    infos = [{"reward": each.reward_score} | each.extra_fields["reward_extra_info"] for each in outputs]
    columns = {name: [info.get(name) for info in infos] for name in set().union(*infos)}
    expected = {("set", task["uid"]): size for task in tasks}
    return process_validation_metrics(["set"] * len(uids), uids, columns, expected_acc_counts=expected)["set"]


@pytest.mark.parametrize(
    ("labels", "size", "mean"),
    [(["1 1 1 x"], 4, 1), (["1", "1", "1", "x"], 1, 1), (["1 1 1 x", "1 0 0 0", "x"], 4, (1 + 1 / 4) / 2)],
)
async def test_under_v1_an_abort_is_no_wrong_answer_and_its_task_stays_in_the_mean(
    engine, tmp_path, labels, size, mean
):
    config = verl_config(tmp_path, "algorithm.adv_estimator=grpo", f"actor_rollout_ref.rollout.val_kwargs.n={size}")
    logged = await v1_validation(engine, config, labels)
    assert [logged[name][f"mean@{size}"] for name in ("acc", "reward")] == pytest.approx([mean, mean])


def test_without_tokentapes_rows_verl_still_takes_a_failed_task_for_a_wrong_answer():
    expected = {("set", "played"): 1, ("set", "failed"): 1}
    logged = process_validation_metrics(["set"], ["played"], {"acc": [1.0]}, expected_acc_counts=expected)
    assert logged["set"]["acc"]["mean@1"] == 0.5
