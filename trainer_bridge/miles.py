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
from trainer_bridge.client.rollouts import run_agent, with_trainers_sampling
from trainer_bridge.groups import advantages

__all__ = ["generate", "post_process_rewards"]

_RUN = secrets.token_hex(6)
_MILES_ADAPTER = "miles_lora"
_ABORT_POLL_SECONDS = 0.2
_CANT_BE_HONOURED = {
    "apply_chat_template": "the agent needs messages, and the gateway applies the template",
    "partial_rollout": "an agent that was stopped can't be picked up where it was",
    "group_rm": "the reward is the agent's",
    "multi_lora": "a session has one adapter, and Miles's own choice of it isn't followed",
    "use_rollout_indexer_replay": "the indexer's choices aren't recorded",
}


async def generate(input: Any, sample: Any = None, sampling_params: Any = None, evaluation: bool = False) -> Any:
    """Runs the agent on a sample, and gives a sample for each stream.

    Miles passes one object to a function whose first parameter is called `input`. slime passes the four apart.
    """
    if sample is not None:
        driver = sys.modules.get("slime.rollout.sglang_rollout")
        return await _generate(input, driver and driver.GenerateState(input), sample, sampling_params, evaluation)
    samples = await _generate(input.args, input.state, input.sample, input.sampling_params, input.evaluation)
    return sys.modules[type(input).__module__].GenerateFnOutput(samples=samples)


def post_process_rewards(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """The raw and the normalised reward of each sample. A session counts once, and an aborted one not at all.

    Raw rewards are only logged. An aborted sample's is the mean of its group's others, so that it moves no mean.
    """
    groups: dict[int, dict[int, float]] = defaultdict(dict)
    for sample in samples:
        if sample.status.name != "ABORTED" and not sample.remove_sample:
            groups[sample.group_index][_rollout_id(sample)] = sample.get_reward_value(args)
    estimator = args.advantage_estimator
    centres = args.rewards_normalization and estimator in ("grpo", "gspo", "reinforce_plus_plus_baseline")
    scale = args.grpo_std_normalization and estimator in ("grpo", "gspo")
    normalised = {
        index: dict(zip(rewards, advantages(list(rewards.values()), scale), strict=True)) if centres else rewards
        for index, rewards in groups.items()
    }
    return (
        [groups[s.group_index].get(_rollout_id(s), fmean(groups[s.group_index].values() or [0])) for s in samples],
        [normalised.get(s.group_index, {}).get(_rollout_id(s), 0.0) for s in samples],
    )


async def _generate(args: Any, state: Any, sample: Any, sampling_params: Any, evaluation: bool) -> list[Any]:
    _refuse_biased_settings(args)
    session = await _unless_aborted(state, asyncio.create_task(_play(args, sample, sampling_params)))
    rows = rows_of(session, only_one=evaluation) if session else []
    summary = summary_of(session, rows) if session else {"outcome": "aborted", "reason": "the trainer stopped it"}
    if session and rows:
        status = "TRUNCATED" if session.outcome is Outcome.TRUNCATED else "COMPLETED"
        return [_sample(args, state, sample, row, status, session.reward, summary) for row in rows]
    # In an evaluation every sample enters the mean. The older driver, which is also slime's, can't take an empty list.
    if evaluation and state and not type(state).__module__.endswith(".sglang_rollout"):
        return []
    shape = (args.num_layers, args.moe_router_topk) if _flag(args, "use_rollout_routing_replay") else None
    return [_sample(args, state, sample, placeholder(0, shape), "ABORTED", 0.0, summary)]


async def _play(args: Any, sample: Any, sampling_params: Any) -> Trajectory:
    config = _flag(args, "tokentape") or {}
    if "agent" not in config or config.keys() - {"agent", "session"}:
        raise TokentapeError(
            "The file of --custom-config-path needs `tokentape:` with `agent` and, at most, `session`."
        )
    has_lora = _flag(args, "lora_rank") or _flag(args, "lora_adapter_path")
    own = {
        "group": None if sample.group_index is None else f"{_RUN}-{sample.group_index}",
        "adapter": _MILES_ADAPTER if has_lora and not _flag(args, "lora_train_only") else None,
        "max_stream_tokens": _flag(args, "rollout_max_context_len"),
        "routed_experts": bool(_flag(args, "use_rollout_routing_replay")),
        "template_args": _flag(args, "apply_chat_template_kwargs") or {},
    }
    settings = with_trainers_sampling(own | config.get("session", {}), sampling_params)
    agent, task = resolve(config["agent"], "tokentape.agent"), task_of(sample.prompt, sample.label, sample.metadata)
    return await run_agent(await loop_recorder(partial(_embedded, args)), agent, task, **settings)


async def _unless_aborted(state: Any, play: asyncio.Task[Trajectory]) -> Trajectory | None:
    """Once it has enough groups, the trainer sets a flag, aborts its engines and waits. The gateway would resume."""
    try:
        while not play.done() and not (state and state.aborted):
            await asyncio.wait([play], timeout=_ABORT_POLL_SECONDS)
    finally:
        play.cancel("the trainer stopped it")
        await asyncio.wait([play])
    return None if play.cancelled() else play.result()


def _embedded(args: Any, flags: dict[str, Any]) -> Recorder:
    router = f"http://{args.sglang_router_ip}:{args.sglang_router_port}"
    own = {"model": args.hf_checkpoint, "engine": router, "backend": "sglang"}
    return Recorder._embedded(own | {"chat_template": _flag(args, "chat_template_path")} | flags)


def _sample(args: Any, state: Any, given: Any, row: Row, status: str, reward: float | None, summary: Any) -> Any:
    sample = copy.deepcopy(given)
    sample.rollout_id = _rollout_id(given)
    sample.tokens = row.prompt_ids + row.response_ids
    sample.response = state.tokenizer.decode(row.response_ids) if state else ""
    sample.response_length = len(row.response_mask)
    sample.loss_mask, sample.rollout_log_probs = row.response_mask, row.logprobs
    sample.rollout_routed_experts = None if row.routed_experts is None else row.routed_experts.astype(np.int32)
    sample.weight_versions = _weight_versions(sys.modules[type(given).__module__], row)
    sample.status, sample.remove_sample = type(given).Status[status], status == "ABORTED"
    keys = [key for key in (_flag(args, "reward_key"), _flag(args, "eval_reward_key")) if key]
    sample.reward = dict.fromkeys(keys, reward) if keys else reward
    sample.metadata = {**(sample.metadata or {}), "tokentape": summary}
    return sample


def _weight_versions(types: Any, row: Row) -> list[Any]:
    """Strings, or the spans of later releases. A token between two versions counts as the older."""
    labelled = [(span.between[0] if span.between else span.version, span.start, span.end) for span in row.versions]
    known = [span for span in labelled if span[0] is not None]
    if hasattr(types, "WeightVersionsPerCall"):
        return [types.WeightVersionsPerCall(spans=[types.WeightVersionSpan(*span)]) for span in known]
    return [version for version, _, _ in known]


def _refuse_biased_settings(args: Any) -> None:
    drops_aborted_groups = (_flag(args, "dynamic_sampling_filter_path") or "").endswith(".check_no_aborted")
    if not (_flag(args, "custom_reward_post_process_path") or drops_aborted_groups):
        raise TokentapeError(
            "The trainer would count an aborted session as a reward of 0. "
            "Add --custom-reward-post-process-path trainer_bridge.miles.post_process_rewards"
        )
    for name, why in _CANT_BE_HONOURED.items():
        if _flag(args, name):
            raise TokentapeError(f"Leave out --{name.replace('_', '-')}: {why}.")


def _rollout_id(sample: Any) -> int:
    return int(sample.index if getattr(sample, "rollout_id", None) is None else sample.rollout_id)


def _flag(args: Any, name: str) -> Any:
    """One that only some releases of Miles and slime have."""
    return vars(args).get(name)
