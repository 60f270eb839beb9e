"""Real steps of TRL's GRPO trainer on a dataset with images, sampled by the embedded engine."""

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from recorder import TokentapeError
from tests.support.agents import ask
from tests.support.vision import random_qwen_folder
from tests.trainers.seeing import looking_agent, noise
from trainer_bridge.trl import reward_func, rollout_func

QUESTION = [{"role": "user", "content": "What is this?"}]


class Watched(GRPOTrainer):
    """Keeps the largest difference between the recorded logprobs and those that TRL computes for its loss."""

    def _compute_loss(self, model, inputs):
        self.batch = inputs
        return super()._compute_loss(model, inputs)

    def _get_per_token_logps_and_entropies(self, *arguments, **options):
        result = super()._get_per_token_logps_and_entropies(*arguments, **options)
        trained = (self.batch["completion_mask"] * self.batch["tool_mask"]).bool()
        errors = (result[0].detach() - self.batch["sampling_per_token_logps"])[trained].abs()
        self.seen.append((int(trained.any(-1).sum()), float(errors.max())))
        return result


def trainer(folder, agent, rows):
    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        max_steps=2,
        num_generations=2,
        per_device_train_batch_size=4,
        shuffle_dataset=False,
        temperature=0.8,
        learning_rate=1e-3,
        max_completion_length=128,
        report_to="none",
        save_strategy="no",
    )
    rollouts = rollout_func(agent, sampling={"max_tokens": 6})
    model = random_qwen_folder("qwen3_vl")
    run = Watched(str(model), reward_func, config, Dataset.from_list(rows), rollout_func=rollouts)
    run.seen = []
    return run


def test_trls_own_logprobs_match_on_a_prompts_images_beside_an_abort(tmp_path):
    labels = []

    async def agent(session, task):
        labels.append(task["label"])
        assert task["metadata"] == {}
        if labels.count("two") == 1 and task["label"] == "two":
            raise ConnectionError("no sandbox")
        reply = await ask(session, *task["prompt"])
        await ask(session, *task["prompt"], reply, {"role": "user", "content": "Go on."})
        return float(len(labels) % 2 + int(session.id, 16) % 5)

    rows = [
        {"prompt": QUESTION, "images": [noise(1, channels=4)], "label": "one"},
        {"prompt": QUESTION, "images": [noise(2, 200, 150), noise(3)], "label": "two"},
    ]
    run = trainer(tmp_path, agent, rows)
    before = run.model.lm_head.weight.clone()
    run.train()
    assert sorted(labels) == ["one"] * 4 + ["two"] * 4
    assert [trained_rows for trained_rows, _ in run.seen] == [3, 4]
    assert max(error for _, error in run.seen) < 1e-3
    assert not torch.equal(before, run.model.lm_head.weight)


async def agent_with_two_streams(session, task):
    await ask(session, *task["prompt"], n=2)
    return 1.0


def test_a_run_with_images_stops_once_it_has_lost_a_tenth_of_its_tokens_with_the_further_streams(tmp_path):
    rows = [{"prompt": QUESTION, "image": noise(1)}] * 2
    with pytest.raises(TokentapeError, match=r"because of the images.*lost 50%.*Use verl.*largest_stream_only"):
        trainer(tmp_path, agent_with_two_streams, rows).train()


async def agent_with_a_system_prompt(session, task):
    await ask(session, {"role": "system", "content": "Be brief."}, *task["prompt"])
    return 1.0


@pytest.mark.parametrize(
    ("agent", "columns", "reason"),
    [
        (looking_agent, {"image": noise(1)}, "the images of the dataset's row and no others"),
        (looking_agent, {}, "the images of the dataset's row and no others"),
        (agent_with_a_system_prompt, {"image": noise(1)}, "a session began with other tokens"),
    ],
)
def test_what_trl_would_train_without_its_pixels_or_out_of_place_is_refused(tmp_path, agent, columns, reason):
    with pytest.raises(TokentapeError, match=reason):
        trainer(tmp_path, agent, [{"prompt": QUESTION, "label": "And this?"} | columns] * 2).train()
