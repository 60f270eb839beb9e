"""Miles and slime. Neither is imported: their classes are taken from the samples that they pass in.

--custom-generate-function-path trainer_bridge.miles.generate
--custom-reward-post-process-path trainer_bridge.miles.post_process_rewards
--custom-config-path FILE        # tokentape: {agent: "my_module:agent", session: {time_limit: 600}}
--dynamic-sampling-filter-path trainer_bridge.miles.check_reward_spread        # optional
--custom-rollout-log-function-path trainer_bridge.miles.log_rewards            # optional
--custom-advantage-function-path trainer_bridge.miles.reward_to_go             # optional, and only for slime
"""

import asyncio
import copy
import importlib
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from statistics import mean
from typing import Any

from recorder.errors import TokentapeError
from recorder.groups import advantages, lacks_spread, turn_advantages
from recorder.lazy import resolve
from recorder.terms import Outcome
from recorder.threads import gather_or_cancel
from recorder.trajectory import Trajectory
from trainer_bridge.adapters import episodes, miles_drivers, miles_flags
from trainer_bridge.adapters.miles_flags import flag
from trainer_bridge.adapters.miles_samples import (
    Peers,
    Reward,
    add_pixels,
    add_teacher_logprobs,
    check_teachers,
    counts,
    filled_sample,
    is_placeholder,
    log_named_rewards,
    module_of,
    peers_of,
    placeholder_row,
    rollout_id_of,
    shaped_reward,
    trainer_of,
)
from trainer_bridge.adapters.rows import Row, credit_of, credited, rows_of, summary_of, task_of
from trainer_bridge.client.recorder import Recorder, loop_recorder
from trainer_bridge.client.runner import commonest_cause, failure_limit

__all__ = ["check_reward_spread", "generate", "log_rewards", "post_process_rewards", "reward_to_go"]


async def generate(input: Any, sample: Any = None, sampling_params: Any = None, evaluation: bool = False) -> Any:
    """Run the agent on one of the trainer's samples, and return a sample for each stream of its session.

    An agent's failure costs only its session. Any other error stops the run, also under a driver that swallows it.

    An aborted session gives an `ABORTED` placeholder, or under slime's fully asynchronous driver a `FAILED` one. It has
    one masked token and the mean reward of the others, so it moves no logged mean reward. With `--reward-key reward`, a
    sample's reward is a dict that has the named rewards too, of which `--eval-reward-key` can pick one.

    Args:
        input: From Miles, one object that holds everything, which Miles passes because the parameter has this name.
            From slime, the trainer's flags.
        sample: From slime, the dataset's row.
        sampling_params: From slime, the sampling, which becomes the session's.
        evaluation: From slime, whether this is an evaluation, in which a session gives only one sample.
    """
    if sample is None:
        call = _Call(input.args, input.state, input.sample, input.sampling_params, input.evaluation)
        return module_of(input).GenerateFnOutput(samples=await call.answer())
    slime_driver = sys.modules.get("slime.rollout.sglang_rollout")
    state = slime_driver.GenerateState(input) if slime_driver and trainer_of(sample) == "slime" else None
    return await _Call(input, state, sample, sampling_params, evaluation).answer()


def post_process_rewards(args: Any, samples: list[Any]) -> tuple[list[float], list[Any]]:
    """Normalise rewards within each group, so that a session counts once and an aborted one not at all.

    A step in which no session counts stops the run.

    Args:
        args: The trainer's flags, which say whether rewards are centred and scaled.
        samples: All the samples of a step. Those of one session share a rollout id.

    Returns:
        The raw and the normalised reward of each sample. Raw rewards are only logged. That of an aborted sample is the
        mean of the others in its group, and that of a session's further stream is the step's, so neither moves a mean.
        Under `reward_to_go`, a normalised reward is a list, with the advantage of each token.
    """
    rewards_by_group: dict[int, dict[int, float]] = defaultdict(dict)
    for sample in filter(counts, samples):
        rewards_by_group[sample.group_index][rollout_id_of(sample)] = sample.get_reward_value(args)
    if samples and all(is_placeholder(sample) for sample in samples):
        causes = [_why_left_out(sample) for sample in samples]
        raise TokentapeError(f"No session of this step counts. {commonest_cause(causes)}")

    if miles_flags.credits_turns(args):
        credits = [sample.metadata["tokentape"]["credit"] if counts(sample) else None for sample in samples]
        rows = [(each.group_index, credit, each.response_length) for each, credit in zip(samples, credits, strict=True)]
        return _logged_rewards(samples, rewards_by_group), credited(rows, miles_flags.normalisation(args) == "scaled")
    normalised_by_group = {index: _normalised(args, rewards) for index, rewards in rewards_by_group.items()}
    normalised = []
    for sample in samples:
        group = normalised_by_group.get(sample.group_index, {})
        normalised.append(group.get(rollout_id_of(sample), 0.0))
    return _logged_rewards(samples, rewards_by_group), normalised


def reward_to_go(args: Any, rollout_data: dict[str, Any]) -> None:
    """Give each turn an advantage of its own, as `grpo_groups` does under this name. Miles has no such hook.

    It is for slime's `--custom-advantage-function-path`, and hands on what `post_process_rewards` has computed.

    Args:
        args: The trainer's flags.
        rollout_data: One rank's share of a step. Its `rewards` become each sample's mean advantage, which slime logs.
    """
    own_part = importlib.import_module("slime.backends.megatron_utils.cp_utils").slice_log_prob_with_cp
    by_token = rollout_data["rewards"]
    rollout_data["advantages"] = [
        like.new_tensor(own_part(each, length, len(each)))
        for each, length, like in zip(by_token, rollout_data["total_lengths"], rollout_data["kl"], strict=True)
    ]
    rollout_data["returns"] = list(rollout_data["advantages"])
    masks = rollout_data["loss_masks"]
    rollout_data["rewards"] = [sum(each) / max(1, int(mask.sum())) for each, mask in zip(by_token, masks, strict=True)]


def check_reward_spread(args: Any, samples: list[Any], **_: Any) -> Any:
    """Keep a group only if the sessions that count in it have different rewards, so that it gives a gradient.

    Rewards of 1, 1, 1 and an abort are dropped. It is for `--dynamic-sampling-filter-path`.

    Args:
        args: The trainer's flags.
        samples: One group, with a sample or a list of samples for each session.
    """
    firsts = [each[0] if isinstance(each, list) else each for each in samples]
    rewards = [sample.get_reward_value(args) for sample in firsts if counts(sample)]
    verdict = importlib.import_module(f"{trainer_of(firsts[0])}.rollout.filter_hub.base_types").DynamicFilterOutput
    if not rewards:
        return verdict(keep=False, reason="all_aborted")
    has_spread = not lacks_spread(rewards)
    if miles_flags.credits_turns(args):
        returns = [sample.metadata["tokentape"]["credit"]["returns"] for sample in firsts if counts(sample)]
        has_spread = any(any(each.values()) for each in turn_advantages(returns))
    if not has_spread:
        return verdict(keep=False, reason=f"zero_std_{round(rewards[0], 1)}")
    return verdict(keep=True)


def log_rewards(rollout_id: int, args: Any, samples: Any, *_: Any) -> bool:
    """Log the mean of each named reward, over the sessions that count. The trainer then logs its own figures too.

    It is for `--custom-rollout-log-function-path` and `--custom-eval-rollout-log-function-path`.

    Args:
        rollout_id: The trainer's step.
        args: The trainer's flags.
        samples: All the samples of a step, or the results of an evaluation by dataset.
    """
    if isinstance(samples, dict):
        by_prefix = {f"eval/{dataset}": result.get("samples") or [] for dataset, result in samples.items()}
        log_named_rewards(args, rollout_id, "eval/step", by_prefix)
    else:
        log_named_rewards(args, rollout_id, "rollout/step", {"rollout": samples})
    return False


@dataclass(frozen=True, slots=True)
class _Call:
    """One call of `generate`. `state` is the driver's, and `given` is the sample that holds the dataset's row."""

    args: Any
    state: Any
    given: Any
    sampling_params: dict[str, Any]
    is_evaluation: bool

    async def answer(self) -> Any:
        """Play the episode, and give its samples in the shape that the driver takes."""
        in_async_worker = miles_drivers.in_slimes_async_worker()
        try:
            miles_flags.check_flags(self.args, trainer_of(self.given))
            samples = await self._samples()
        except Exception as error:
            if in_async_worker:
                return miles_drivers.sample_that_raises(self.given, error)
            miles_drivers.raise_past_the_driver(error)
        if in_async_worker or miles_flags.needs_bare_samples(self.args, trainer_of(self.given)):
            return samples[0]
        return samples

    async def _samples(self) -> list[Any]:
        peers = peers_of(self.given, miles_flags.router_url(self.args), self.is_evaluation)
        played = await miles_drivers.unless_trainer_aborts(self.state, asyncio.create_task(self._play(peers)))
        if played is None:
            return self._left_out(peers, {"outcome": "aborted", "reason": miles_drivers.STOPPED_BY_TRAINER})
        session, rows = played
        summary = summary_of(session, rows)
        if not rows or session.reward is None:
            return self._left_out(peers, summary)

        self._warn_of_missing_sets(rows)
        reward = shaped_reward(self.args, session.reward, session.rewards)
        peers.add_reward(self.given.index, reward)
        status = "TRUNCATED" if session.outcome is Outcome.TRUNCATED else "COMPLETED"
        samples = [self._sample(row, status, reward, summary) for row in rows]
        for sample, row in zip(samples, rows, strict=True):
            if miles_flags.credits_turns(self.args):
                sample.metadata["tokentape"] = summary | {"credit": credit_of(session, row)}
            if row.images and not self.is_evaluation:
                await asyncio.to_thread(add_pixels, sample, row, self.state and self.state.processor)
        if self._needs_teacher:
            await gather_or_cancel([add_teacher_logprobs(self.args, sample) for sample in samples])
        return samples

    async def _play(self, peers: Peers) -> tuple[Trajectory, list[Row]]:
        args = self.args
        given = self.given
        config = args.tokentape
        metadata = dict(given.metadata or {})
        metadata.pop("tokentape", None)  # slime's asynchronous driver sends a placeholder back to be played again.
        task = task_of(given.prompt, given.label, metadata)

        from_trainer = miles_flags.session_options(args, self.is_evaluation) | episodes.labels(task, self.is_evaluation)
        from_user = config.get("session") or {}
        if given.group_index is not None:
            from_trainer |= self._group_options(peers, from_user)
        sampling = dict(self.sampling_params)
        if miles_flags.asks_for_top_p_sets(sampling):
            from_trainer["top_p_sets"] = True
            del sampling["custom_params"]
        options = episodes.trainers_options(from_trainer, from_user, sampling)

        agent = resolve(config["agent"], "tokentape.agent")
        max_failures = failure_limit(config.get("max_failures_in_a_row"), _largest_group(args))
        if miles_flags.has_sglang_teacher(args) and self.state:
            await check_teachers(args, self.state.tokenizer)
        recorder = await loop_recorder(partial(_start_gateway, args), miles_flags.router_url(args))
        session = await episodes.play(recorder, agent, task, options, max_failures)
        wants_one = self.is_evaluation or config.get("largest_stream_only")
        rows = rows_of(session, only_one=bool(wants_one or self._why_one_sample))
        if self._why_one_sample and not wants_one:
            remedy = "Do without that, and every stream is trained"
            episodes.limit_lost_streams(recorder, session, rows, self._why_one_sample, remedy)
        return session, rows

    def _group_options(self, peers: Peers, from_user: dict[str, Any]) -> dict[str, Any]:
        """A driver may play a group again, or a part of it. Those sessions get another name, and no size."""
        name = f"{episodes.RUN_ID}-{self.given.group_index}"
        size = flag(self.args, "n_samples_per_prompt")
        if self.is_evaluation:
            return {"group": f"{name}-eval"}
        if not size:
            return {"group": name}
        if round_number := peers.begin(self.given.index, size):
            return {"group": f"{name}-again-{round_number}"}
        return episodes.group_options(name, size, from_user)

    @property
    def _needs_teacher(self) -> bool:
        return miles_flags.has_sglang_teacher(self.args) and not self.is_evaluation

    @property
    def _why_one_sample(self) -> str | None:
        if miles_drivers.in_slimes_async_worker():
            return "slime's fully asynchronous driver"
        return miles_flags.why_one_sample(self.args, trainer_of(self.given))

    def _left_out(self, peers: Peers, summary: dict[str, Any]) -> list[Any]:
        """What the trainer gets for a session that doesn't count."""
        # The older driver, which is also slime's, can't take an empty list. Nor can the pass rate.
        is_newer_driver = self.state and not type(self.state).__module__.endswith(".sglang_rollout")
        if self.is_evaluation and is_newer_driver and not flag(self.args, "log_passrate"):
            return []
        status = "ABORTED"
        if miles_drivers.in_slimes_async_worker() and summary["reason"] != miles_drivers.STOPPED_BY_TRAINER:
            status = "FAILED"  # That worker plays an aborted group again, for ever if its task always fails.
        sample = self._sample(placeholder_row(self.args), status, shaped_reward(self.args, 0.0, {}), summary)
        sample.remove_sample = True
        if self._needs_teacher:  # The trainers take the field from every sample, or from none.
            sample.teacher_log_probs = [0.0] * sample.response_length
        is_dropped_by_a_filter = not self.is_evaluation and not flag(self.args, "custom_reward_post_process_path")
        if not is_dropped_by_a_filter:
            peers.add_placeholder(sample)
        return [sample]

    def _sample(self, row: Row, status: str, reward: Reward, summary: dict[str, Any]) -> Any:
        sample = filled_sample(self.given, row, status, summary, miles_flags.asks_for_top_p_sets(self.sampling_params))
        sample.response = self.state.tokenizer.decode(row.response_ids) if self.state else ""
        sample.reward = copy.copy(reward)
        if not self._why_one_sample:  # Given a rollout id, Miles neither trims nor sizes its batch.
            sample.rollout_id = rollout_id_of(self.given)
        return sample

    def _warn_of_missing_sets(self, rows: list[Row]) -> None:
        if (
            miles_flags.asks_for_top_p_sets(self.sampling_params)
            and any(rows[0].response_mask)
            and not rows[0].kept_ids
        ):
            episodes.warn_once(
                "No top-p sets came, so slime trains on the whole vocabulary. They need slime's build of SGLang, and a "
                "router that keeps custom_params, which the stock sglang-router drops."
            )


def _largest_group(args: Any) -> int:
    """The most sessions that one task gets, in training or in any evaluation."""
    sizes = [flag(args, "n_samples_per_prompt"), flag(args, "n_samples_per_eval_prompt")]
    sizes += [dataset.n_samples_per_eval_prompt for dataset in flag(args, "eval_datasets") or ()]
    return int(max(size or 1 for size in sizes))


def _start_gateway(args: Any, flags: dict[str, Any]) -> Recorder:
    flags = episodes.with_nodes_store(flags, miles_flags.training_nodes(args))
    return Recorder.embedded(**(miles_flags.gateway_flags(args) | flags))


def _normalised(args: Any, rewards: dict[int, float]) -> dict[int, float]:
    """One group's rewards, by rollout id, centred and scaled as the trainer's flags ask."""
    normalisation = miles_flags.normalisation(args)
    if normalisation == "raw":
        return rewards
    return dict(zip(rewards, advantages(list(rewards.values()), scale=normalisation == "scaled"), strict=True))


def _logged_rewards(samples: list[Any], rewards_by_group: dict[int, dict[int, float]]) -> list[float]:
    """A number for each sample, whose mean is that of the groups' mean rewards."""
    group_means = {index: mean(rewards.values()) for index, rewards in rewards_by_group.items()}
    step_mean = mean(group_means.values()) if group_means else 0.0
    seen = set()
    logged = []
    for sample in samples:
        session = (sample.group_index, rollout_id_of(sample))
        if session in seen or sample.group_index not in group_means:
            logged.append(step_mean)
        else:
            group = rewards_by_group[sample.group_index]
            logged.append(group.get(rollout_id_of(sample), group_means[sample.group_index]))
        seen.add(session)
    return logged


def _why_left_out(sample: Any) -> str:
    summary = (sample.metadata or {}).get("tokentape", {})
    return str(summary.get("reason") or "no reward")
