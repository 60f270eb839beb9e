"""Miles and slime. Neither is imported: their classes are taken from the samples that they pass in.

--custom-generate-function-path trainer_bridge.miles.generate
--custom-reward-post-process-path trainer_bridge.miles.post_process_rewards
--custom-config-path FILE        # tokentape: {agent: "my_module:agent", session: {time_limit: 600}}
"""

import asyncio
import copy
import secrets
import sys
from collections import defaultdict
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from recorder.errors import TokentapeError
from recorder.terms import Outcome
from recorder.trajectory import Trajectory
from trainer_bridge.adapters.rows import Row, placeholder, rows_of, summary_of, task_of
from trainer_bridge.client.factory import loop_recorder
from trainer_bridge.client.names import resolve
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.rollouts import run_agent, trainers_options
from trainer_bridge.groups import advantages

__all__ = ["generate", "post_process_rewards"]

_RUN_ID = secrets.token_hex(6)
_MILES_ADAPTER = "miles_lora"
_ABORT_POLL_SECONDS = 0.2
_STOPPED_BY_TRAINER = "the trainer stopped it"
_CENTRING_ESTIMATORS = ("grpo", "gspo", "reinforce_plus_plus_baseline")
_SCALING_ESTIMATORS = ("grpo", "gspo")
_REFUSED_FLAGS = {
    "apply_chat_template": "the agent needs messages, and the gateway applies the template",
    "partial_rollout": "an agent that was stopped can't be picked up where it was",
    "group_rm": "the reward is the agent's",
    "multi_lora": "a session has one adapter, and Miles's own choice of it isn't followed",
    "use_rollout_indexer_replay": "the indexer's choices aren't recorded",
}


async def generate(input: Any, sample: Any = None, sampling_params: Any = None, evaluation: bool = False) -> Any:
    """Run the agent on one of the trainer's samples, and return a sample for each stream of its session.

    Args:
        input: From Miles, one object that holds everything, which Miles passes because the parameter has this name.
            From slime, the trainer's flags.
        sample: From slime, the dataset's row.
        sampling_params: From slime, the sampling, which becomes the session's.
        evaluation: From slime, whether this is an evaluation, in which a session gives only one sample.
    """
    if sample is None:
        samples = await _generate(input.args, input.state, input.sample, input.sampling_params, input.evaluation)
        return _module_of(input).GenerateFnOutput(samples=samples)
    slime_driver = sys.modules.get("slime.rollout.sglang_rollout")
    state = slime_driver.GenerateState(input) if slime_driver else None
    return await _generate(input, state, sample, sampling_params, evaluation)


def post_process_rewards(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """Normalise rewards within each group, so that a session counts once and an aborted one not at all.

    Args:
        args: The trainer's flags, which say whether rewards are centred and scaled.
        samples: All the samples of a step. Those of one session share a rollout id.

    Returns:
        The raw and the normalised reward of each sample. Raw rewards are only logged. That of an aborted sample is the
        mean of the others in its group, so that it moves no mean.
    """
    raw_by_group: dict[int, dict[int, float]] = defaultdict(dict)
    for sample in samples:
        if sample.status.name != "ABORTED" and not sample.remove_sample:
            raw_by_group[sample.group_index][_rollout_id(sample)] = sample.get_reward_value(args)
    normalised_by_group = {index: _normalised(args, rewards) for index, rewards in raw_by_group.items()}

    raw = []
    normalised = []
    for sample in samples:
        group = raw_by_group[sample.group_index]
        rollout_id = _rollout_id(sample)
        if rollout_id in group:
            raw.append(group[rollout_id])
            normalised.append(normalised_by_group[sample.group_index][rollout_id])
        else:
            raw.append(fmean(group.values()) if group else 0.0)
            normalised.append(0.0)
    return raw, normalised


def _normalised(args: Any, rewards: dict[int, float]) -> dict[int, float]:
    """One group's rewards, by rollout id, centred and scaled as the trainer's flags ask."""
    if not (args.rewards_normalization and args.advantage_estimator in _CENTRING_ESTIMATORS):
        return rewards
    scale = args.grpo_std_normalization and args.advantage_estimator in _SCALING_ESTIMATORS
    return dict(zip(rewards, advantages(list(rewards.values()), scale), strict=True))


async def _generate(args: Any, state: Any, sample: Any, sampling_params: Any, evaluation: bool) -> list[Any]:
    _refuse_biased_settings(args)
    playing = asyncio.create_task(_play(args, sample, sampling_params))
    session = await _unless_trainer_aborts(state, playing)
    if session is None:
        return _left_out(args, state, sample, evaluation, {"outcome": "aborted", "reason": _STOPPED_BY_TRAINER})
    rows = rows_of(session, only_one=evaluation)
    summary = summary_of(session, rows)
    if not rows:
        return _left_out(args, state, sample, evaluation, summary)
    status = "TRUNCATED" if session.outcome is Outcome.TRUNCATED else "COMPLETED"
    return [_filled_sample(args, state, sample, row, status, session.reward, summary) for row in rows]


def _left_out(args: Any, state: Any, sample: Any, evaluation: bool, summary: dict[str, Any]) -> list[Any]:
    """What the trainer gets for a session that doesn't count."""
    # In an evaluation every sample enters the mean. The older driver, which is also slime's, can't take an empty list.
    takes_empty_list = state and not type(state).__module__.endswith(".sglang_rollout")
    if evaluation and takes_empty_list:
        return []
    expert_shape = None
    if _flag(args, "use_rollout_routing_replay"):
        expert_shape = (args.num_layers, args.moe_router_topk)
    return [_filled_sample(args, state, sample, placeholder(0, expert_shape), "ABORTED", 0.0, summary)]


async def _play(args: Any, sample: Any, sampling_params: Any) -> Trajectory:
    config = _flag(args, "tokentape") or {}
    if "agent" not in config or config.keys() - {"agent", "session"}:
        raise TokentapeError(
            "The file of --custom-config-path needs `tokentape:` with `agent` and, at most, `session`."
        )
    has_lora = _flag(args, "lora_rank") or _flag(args, "lora_adapter_path")
    samples_with_lora = has_lora and not _flag(args, "lora_train_only")
    from_trainer = {
        "group": None if sample.group_index is None else f"{_RUN_ID}-{sample.group_index}",
        "adapter": _MILES_ADAPTER if samples_with_lora else None,
        "max_stream_tokens": _flag(args, "rollout_max_context_len"),
        "routed_experts": bool(_flag(args, "use_rollout_routing_replay")),
        "template_args": _flag(args, "apply_chat_template_kwargs") or {},
    }
    options = trainers_options(from_trainer, config.get("session", {}), sampling_params)
    agent = resolve(config["agent"], "tokentape.agent")
    task = task_of(sample.prompt, sample.label, sample.metadata)
    recorder = await loop_recorder(partial(_start_gateway, args))
    return await run_agent(recorder, agent, task, **options)


async def _unless_trainer_aborts(state: Any, playing: asyncio.Task[Trajectory]) -> Trajectory | None:
    """The episode's session, or None if the trainer gave up on it first.

    Once it has enough groups, the trainer sets `state.aborted`, aborts its engines' calls and waits for the episodes.
    The gateway would resume those calls, so the agent has to be cancelled.
    """
    try:
        while not playing.done():
            if state and state.aborted:
                break
            await asyncio.wait([playing], timeout=_ABORT_POLL_SECONDS)
    finally:
        playing.cancel(_STOPPED_BY_TRAINER)
        await asyncio.wait([playing])
    if playing.cancelled():
        return None
    return playing.result()


def _start_gateway(args: Any, flags: dict[str, Any]) -> Recorder:
    from_trainer = {
        "model": args.hf_checkpoint,
        "engine": f"http://{args.sglang_router_ip}:{args.sglang_router_port}",
        "backend": "sglang",
        "chat_template": _flag(args, "chat_template_path"),
    }
    return Recorder.embedded(**(from_trainer | flags))


def _filled_sample(
    args: Any, state: Any, given: Any, row: Row, status: str, reward: float | None, summary: dict[str, Any]
) -> Any:
    """A copy of the sample that the trainer has `given`, with one row in it."""
    sample = copy.deepcopy(given)
    sample.rollout_id = _rollout_id(given)
    sample.tokens = row.prompt_ids + row.response_ids
    sample.response = state.tokenizer.decode(row.response_ids) if state else ""
    sample.response_length = len(row.response_mask)
    sample.loss_mask = row.response_mask
    sample.rollout_log_probs = row.logprobs
    sample.rollout_routed_experts = None if row.routed_experts is None else row.routed_experts.astype(np.int32)
    sample.weight_versions = _weight_versions(_module_of(given), row)
    sample.status = type(given).Status[status]
    sample.remove_sample = status == "ABORTED"
    reward_keys = [key for key in (_flag(args, "reward_key"), _flag(args, "eval_reward_key")) if key]
    sample.reward = dict.fromkeys(reward_keys, reward) if reward_keys else reward
    sample.metadata = {**(sample.metadata or {}), "tokentape": summary}
    return sample


def _weight_versions(types: Any, row: Row) -> list[Any]:
    """A row's versions as strings, or as spans if the trainer's module `types` has them, as in later releases.

    A token that was sampled between two versions counts as the older.
    """
    known = [span for span in row.versions if span.oldest is not None]
    if not hasattr(types, "WeightVersionsPerCall"):
        return [span.oldest for span in known]
    converted = [types.WeightVersionSpan(span.oldest, span.start, span.end) for span in known]
    return [types.WeightVersionsPerCall(spans=[span]) for span in converted]


def _refuse_biased_settings(args: Any) -> None:
    group_filter = _flag(args, "dynamic_sampling_filter_path") or ""
    drops_aborted_groups = group_filter.endswith(".check_no_aborted")
    if not (_flag(args, "custom_reward_post_process_path") or drops_aborted_groups):
        raise TokentapeError(
            "The trainer would count an aborted session as a reward of 0. "
            "Add --custom-reward-post-process-path trainer_bridge.miles.post_process_rewards"
        )
    for name, why in _REFUSED_FLAGS.items():
        if _flag(args, name):
            raise TokentapeError(f"Leave out --{name.replace('_', '-')}: {why}.")


def _rollout_id(sample: Any) -> int:
    rollout_id = getattr(sample, "rollout_id", None)
    return int(sample.index if rollout_id is None else rollout_id)


def _module_of(instance: Any) -> Any:
    return sys.modules[type(instance).__module__]


def _flag(args: Any, name: str) -> Any:
    """The value of a flag that only some releases of Miles and slime have, or else None."""
    return vars(args).get(name)
