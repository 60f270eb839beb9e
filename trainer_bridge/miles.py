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
import logging
import sys
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from statistics import mean
from typing import Any
from weakref import WeakKeyDictionary

from recorder.errors import TokentapeError
from recorder.groups import advantages, lacks_spread, turn_advantages
from recorder.lazy import resolve
from recorder.terms import Outcome
from recorder.threads import gather_or_cancel
from recorder.trajectory import Trajectory
from trainer_bridge.adapters import episodes, miles_flags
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
    module_of,
    peers_of,
    placeholder_row,
    rollout_id_of,
    shaped_reward,
    trainer_of,
)
from trainer_bridge.adapters.rows import Row, credited, means_by_name, rows_of, summary_of
from trainer_bridge.client.recorder import Recorder, loop_recorder
from trainer_bridge.client.runner import commonest_cause, failure_limit

__all__ = ["check_reward_spread", "generate", "log_rewards", "post_process_rewards", "reward_to_go"]

log = logging.getLogger("tokentape")

_MODULES = {
    "miles": ("miles.utils.tracking_utils.tracking", "miles.utils.metric_utils"),
    "slime": ("slime.observability.logging_utils", "slime.observability.metric_utils"),
}
"""Where each trainer has its `log`, and its `compute_rollout_step`."""

_NO_TOP_P_SETS = (
    "No top-p sets came, so slime trains on the whole vocabulary. They need slime's build of SGLang, and a router that "
    "keeps custom_params, which the stock sglang-router drops."
)
_STOPPED_BY_TRAINER = "the trainer stopped it"
_ABORT_POLL_SECONDS = 0.2
_RAISED: WeakKeyDictionary[asyncio.AbstractEventLoop, set[str]] = WeakKeyDictionary()


class RunStopped(BaseException):
    """Ends a run whose driver has swallowed an error. Like an interrupt, it passes through `except Exception`."""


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
        causes = [_summary(sample).get("reason") or "no reward" for sample in samples]
        raise TokentapeError(f"No session of this step counts. {commonest_cause(causes)}")

    logged = _logged_rewards(samples, rewards_by_group)
    normalisation = miles_flags.normalisation(args)
    if miles_flags.credits_turns(args):
        credits = [_summary(sample)["credit"] if counts(sample) else None for sample in samples]
        rows = [(each.group_index, credit, each.response_length) for each, credit in zip(samples, credits, strict=True)]
        return logged, credited(rows, scale=normalisation == "scaled")
    if normalisation != "raw":
        for rewards in rewards_by_group.values():
            rewards.update(zip(rewards, advantages(list(rewards.values()), normalisation == "scaled"), strict=True))
    return logged, [rewards_by_group[sample.group_index].get(rollout_id_of(sample), 0.0) for sample in samples]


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
        returns = [_summary(sample)["credit"]["returns"] for sample in firsts if counts(sample)]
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
    step_key, by_prefix = "rollout/step", {"rollout": samples}
    if isinstance(samples, dict):
        step_key = "eval/step"
        by_prefix = {f"eval/{dataset}": result.get("samples") or [] for dataset, result in samples.items()}
    figures: dict[str, float] = {}
    for prefix, its_samples in by_prefix.items():
        summaries = [_summary(sample) for sample in its_samples if counts(sample)]
        by_session = {summary["session_id"]: summary["rewards"] for summary in summaries if summary}
        figures |= {f"{prefix}/rewards/{name}": value for name, value in means_by_name(by_session.values()).items()}
    if figures:
        any_sample = next(its_samples[0] for its_samples in by_prefix.values() if its_samples)
        tracking, metrics = map(importlib.import_module, _MODULES[trainer_of(any_sample)])
        log.info("Named rewards %s: %s", rollout_id, figures)
        tracking.log(args, figures | {step_key: metrics.compute_rollout_step(args, rollout_id)}, step_key=step_key)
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
        trainer = trainer_of(self.given)
        try:
            miles_flags.check_flags(self.args, trainer)
            samples = await self._samples()
        except Exception as error:
            return self._stop_the_run(error)
        takes_bare_sample = _in_slimes_async_worker() or miles_flags.needs_bare_samples(self.args, trainer)
        return samples[0] if takes_bare_sample else samples

    def _stop_the_run(self, error: Exception) -> Any:
        """Two drivers log an error and draw another group, without end: Miles's default, and slime's asynchronous one.

        The death of slime's worker would leave the trainer waiting for ever, so a sample carries the error out of it.
        Any other driver gets the error as it is, and `RunStopped` if it calls again for the same.
        """
        if _in_slimes_async_worker():
            sample = copy.copy(self.given)
            sample.status = type(sample).Status.FAILED
            sample.reward = 0.0  # Without one, the worker would ask a reward model.
            sample.index = _FailingIndex(error)
            return sample
        raised = _RAISED.setdefault(asyncio.get_running_loop(), set())
        if str(error) in raised:
            raise RunStopped(f"{type(error).__name__}: {error}") from error
        raised.add(str(error))
        raise error

    async def _unless_trainer_aborts(self, peers: Peers) -> tuple[Trajectory, list[Row]] | None:
        """Play, unless the trainer gives up on the episode first.

        Once it has enough groups, the trainer sets `state.aborted`, aborts its engines' calls and waits for the
        episodes. The gateway would resume those calls, so the agent has to be cancelled.
        """
        playing = asyncio.create_task(self._play(peers))
        try:
            while not (playing.done() or (self.state and self.state.aborted)):
                await asyncio.wait([playing], timeout=_ABORT_POLL_SECONDS)
        finally:
            playing.cancel(_STOPPED_BY_TRAINER)
            await asyncio.wait([playing])
        return None if playing.cancelled() else playing.result()

    async def _samples(self) -> list[Any]:
        peers = peers_of(self.given, miles_flags.router_url(self.args), self.is_evaluation)
        played = await self._unless_trainer_aborts(peers)
        if played is None:
            return self._left_out(peers, {"outcome": "aborted", "reason": _STOPPED_BY_TRAINER})
        session, rows = played
        summary = summary_of(session, rows)
        if not rows or session.reward is None:
            return self._left_out(peers, summary)

        has_no_sets = any(rows[0].response_mask) and not len(rows[0].stream.replay.get("kept_ids", ()))
        if has_no_sets and miles_flags.asks_for_top_p_sets(self.sampling_params):
            episodes.warn_once(_NO_TOP_P_SETS)
        reward = shaped_reward(self.args, session.reward, session.rewards)
        peers.add_reward(self.given.index, reward)
        status = "TRUNCATED" if session.outcome is Outcome.TRUNCATED else "COMPLETED"
        samples = [self._sample(row, status, reward, summary) for row in rows]
        for sample, row in zip(samples, rows, strict=True):
            if miles_flags.credits_turns(self.args):
                sample.metadata["tokentape"] = summary | {"credit": row.credit()}
            if row.stream.images and not self.is_evaluation:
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
        task = episodes.task_of(given.prompt, given.label, metadata)

        from_trainer = miles_flags.session_options(args, self.is_evaluation)
        if given.group_index is not None:
            from_trainer |= self._group_options(peers)
        sampling = dict(self.sampling_params)
        if miles_flags.asks_for_top_p_sets(sampling):
            from_trainer["top_p_sets"] = True
            del sampling["custom_params"]
        from_user = config.get("session") or {}
        options = episodes.session_options(task, from_trainer, from_user, sampling, self.is_evaluation)

        agent = resolve(config["agent"], "tokentape.agent")
        max_failures = failure_limit(config.get("max_failures_in_a_row"), miles_flags.largest_group(args))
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

    def _group_options(self, peers: Peers) -> dict[str, Any]:
        """A driver may play a group again, or a part of it. Those sessions get another name, and no size."""
        name = f"{episodes.RUN_ID}-{self.given.group_index}"
        size = flag(self.args, "n_samples_per_prompt")
        if self.is_evaluation:
            return {"group": f"{name}-eval"}
        if size and (round_number := peers.begin(self.given.index, size)):
            return {"group": f"{name}-again-{round_number}"}
        return {"group": name, "group_size": size}

    @property
    def _needs_teacher(self) -> bool:
        return miles_flags.has_sglang_teacher(self.args) and not self.is_evaluation

    @property
    def _why_one_sample(self) -> str | None:
        if _in_slimes_async_worker():
            return "slime's fully asynchronous driver"
        return miles_flags.why_one_sample(self.args, trainer_of(self.given))

    def _left_out(self, peers: Peers, summary: dict[str, Any]) -> list[Any]:
        """What the trainer gets for a session that doesn't count."""
        # The older driver, which is also slime's, can't take an empty list. Nor can the pass rate.
        is_newer_driver = self.state and not type(self.state).__module__.endswith(".sglang_rollout")
        if self.is_evaluation and is_newer_driver and not flag(self.args, "log_passrate"):
            return []
        status = "ABORTED"
        if _in_slimes_async_worker() and summary["reason"] != _STOPPED_BY_TRAINER:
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


def _start_gateway(args: Any, flags: dict[str, Any]) -> Recorder:
    return episodes.start_gateway(miles_flags.gateway_flags(args), miles_flags.training_nodes(args), flags)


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


def _summary(sample: Any) -> dict[str, Any]:
    """What `generate` has noted of a sample's session."""
    return dict((sample.metadata or {}).get("tokentape") or {})


def _in_slimes_async_worker() -> bool:
    """Whether this runs under slime's fully asynchronous driver, which takes one bare sample for each session."""
    return threading.current_thread().name == "fully-async-rollout"


@dataclass(frozen=True, slots=True)
class _FailingIndex:
    """Raises an error where slime's fully asynchronous driver sorts a finished batch by its samples' indices."""

    error: Exception

    def __int__(self) -> int:
        raise self.error
