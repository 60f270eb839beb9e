"""What Miles's and slime's flags mean for a session, and which of them can't be served."""

import math
import os
from collections.abc import Mapping
from typing import Any

from recorder.errors import TokentapeError
from trainer_bridge.adapters.episodes import refuse_estimator

NO_TEACHER_FOR_IMAGES = "Use --opd-type megatron: an sglang teacher can't be shown a session's images."

_POST_PROCESS = "trainer_bridge.miles.post_process_rewards"
_MILES_ADAPTER = "miles_lora"
_CONFIG_KEYS = {"agent", "session", "max_failures_in_a_row", "largest_stream_only"}
_SLIMES_TOP_P = {"return_top_p_token_ids": True}
_OWN_ENGINE_VARIABLES = ("TOKENTAPE_RECORDER", "TOKENTAPE_URL", "TOKENTAPE_ENGINE")

_NORMALISATIONS = {
    "grpo": "scaled",
    "gspo": "scaled",
    "cispo": "scaled",
    "reinforce_plus_plus_baseline": "centred",
    "reinforce_plus_plus": "raw",
    "ppo": "raw",
}
"""What the trainers do to a group's rewards before each estimator gets them."""

_NEEDS_MESSAGES = "the agent needs messages, and the gateway applies the template"
_NO_MINIMUM = "a reply ends at its first stop token"
_REFUSED_FLAGS = {
    "apply_chat_template": _NEEDS_MESSAGES,
    "partial_rollout": "an agent that was stopped can't be picked up where it was",
    "group_rm": "the reward is the agent's",
    "log_reward_category": "the agent's rewards are numbers, with no category",
    "opd_log_prob_top_k": "a teacher scores only the sampled tokens",
    "multi_lora": "a session has one adapter, and Miles's own choice of it isn't followed",
    "use_rollout_indexer_replay": "the indexer's choices aren't recorded",
    "recompute_logprobs_via_prefill": "Miles can't score the samples of a generate function that returns lists",
    "sglang_enable_deterministic_inference": "a session takes no seed",
    "eval_min_new_tokens": _NO_MINIMUM,
}
_REFUSED_EVAL_SETTINGS = {"apply_chat_template": _NEEDS_MESSAGES, "min_new_tokens": _NO_MINIMUM}


def flag(args: Any, name: str) -> Any:
    """The value of a flag that only some releases of Miles and slime have, or else None."""
    return vars(args).get(name)


def check_flags(args: Any, trainer: str) -> None:
    """Raise, with every remedy, if the run would be biased, or would crash after a rollout or at an evaluation."""
    problems = [f"Leave out {_spelled(name)}: {why}." for name, why in _REFUSED_FLAGS.items() if flag(args, name)]
    problems += _reward_problems(args)
    problems += _teacher_problems(args)
    problems += _evaluation_problems(args)
    config = flag(args, "tokentape")
    if isinstance(config, Mapping):
        refuse_estimator(config.get("estimator"))
    if credits_turns(args) and trainer != "slime":
        refuse_estimator("reward_to_go")
    if not isinstance(config, Mapping) or "agent" not in config or config.keys() - _CONFIG_KEYS:
        problems.append(
            "The file of --custom-config-path needs `tokentape:` with `agent` and, at most, `session`, "
            "`max_failures_in_a_row` and `largest_stream_only`."
        )
    if problems:
        raise TokentapeError(" ".join(problems))
    normalisation(args)


def normalisation(args: Any) -> str:
    """Whether a group's rewards stay `raw`, are `centred` on their mean, or are also `scaled` by their deviation."""
    estimator = args.advantage_estimator
    if estimator not in _NORMALISATIONS:
        raise TokentapeError(
            f"It isn't known how rewards are normalised for --advantage-estimator {estimator}. "
            f"Choose from: {', '.join(_NORMALISATIONS)}."
        )
    if not args.rewards_normalization:
        return "raw"
    if _NORMALISATIONS[estimator] == "scaled" and not args.grpo_std_normalization:
        return "centred"
    return _NORMALISATIONS[estimator]


def credits_turns(args: Any) -> bool:
    """Whether the estimator is `reward_to_go`."""
    return bool(flag(args, "custom_advantage_function_path") == "trainer_bridge.miles.reward_to_go")


def session_options(args: Any, is_evaluation: bool) -> dict[str, Any]:
    """The options of a session that follow from the flags, apart from its sampling."""
    has_lora = flag(args, "lora_rank") or flag(args, "lora_adapter_path")
    samples_with_lora = has_lora and not flag(args, "lora_train_only")
    longest_stream = flag(args, "rollout_max_context_len")
    if is_evaluation:
        longest_stream = flag(args, "eval_max_context_len") or longest_stream
    return {
        "adapter": _MILES_ADAPTER if samples_with_lora else None,
        "max_stream_tokens": longest_stream,
        "routed_experts": flag(args, "use_rollout_routing_replay"),
        "template_args": flag(args, "apply_chat_template_kwargs"),
    }


def asks_for_top_p_sets(sampling_params: Mapping[str, Any]) -> bool:
    """Whether slime will train on each token's top-p set, which it asks its engines for through `custom_params`."""
    return bool(sampling_params.get("custom_params") == _SLIMES_TOP_P)


def has_sglang_teacher(args: Any) -> bool:
    """Whether samples have to come with a teacher's logprobs. A Megatron teacher scores them in the trainer."""
    return bool(flag(args, "use_opd") and flag(args, "opd_type") == "sglang")


def teacher_urls(args: Any) -> list[str]:
    """The `/generate` of each teacher. Miles may have several, as `NAME=URL`."""
    if named := flag(args, "opd_teacher_urls"):
        return [each.partition("=")[2].strip() for each in named]
    return [args.rm_url] if flag(args, "rm_url") else []


def router_url(args: Any) -> str:
    """The router that this call is for. Miles's evaluation fleet passes a copy of the flags with its own."""
    return f"http://{args.sglang_router_ip}:{args.sglang_router_port}"


def gateway_flags(args: Any) -> dict[str, Any]:
    """The flags of an embedded gateway in front of the router. The stock router tells nobody its engines' context."""
    context_length = flag(args, "sglang_context_length")
    eval_router = (flag(args, "sglang_model_routers") or {}).get("eval", ())
    if tuple(eval_router) == (args.sglang_router_ip, args.sglang_router_port):
        context_length = flag(args, "eval_sglang_context_length") or context_length
    return {
        "model": args.hf_checkpoint,
        "engine": router_url(args),
        "backend": "sglang",
        "chat_template": flag(args, "chat_template_path"),
        "context_length": context_length,
    }


def needs_bare_samples(args: Any, trainer: str) -> bool:
    """Whether the group filter is one of slime's own, which crash on a list in the place of a sample."""
    group_filter = flag(args, "dynamic_sampling_filter_path") or ""
    return trainer == "slime" and group_filter.startswith("slime.")


def why_one_sample(args: Any, trainer: str) -> str | None:
    """The setting under which a second sample of a session would crash the trainer, or add an optimizer step.

    `trainer` is `miles` or `slime`. None means that every stream can be trained.
    """
    if needs_bare_samples(args, trainer):
        return "slime's own filter, in place of trainer_bridge.miles.check_reward_spread"
    if trainer == "slime" and flag(args, "log_passrate"):
        return "--log-passrate"
    if flag(args, "train_backend") == "fsdp":
        return "--train-backend fsdp"
    for name in ("use_dynamic_global_batch_size", "delay_split_train_data_by_dp"):
        if flag(args, name):
            return _spelled(name)
    if flag(args, "use_dynamic_batch_size") is False and _aligns_micro_batches(args):
        return "static micro-batches, in place of --use-dynamic-batch-size"
    return None


def largest_group(args: Any) -> int:
    """The most sessions that one task gets, in training or in any evaluation."""
    sizes = [flag(args, "n_samples_per_prompt"), flag(args, "n_samples_per_eval_prompt")]
    sizes += [dataset.n_samples_per_eval_prompt for dataset in flag(args, "eval_datasets") or ()]
    return int(max(size or 1 for size in sizes))


def training_nodes(args: Any) -> int:
    """How many nodes the actor has."""
    return int(flag(args, "actor_num_nodes") or 1)


def _aligns_micro_batches(args: Any) -> bool:
    """Whether the number of micro-batches has to divide evenly, among data-parallel ranks or virtual stages."""
    gpus = training_nodes(args) * (flag(args, "actor_num_gpus_per_node") or 1)
    sizes = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    gpus_for_one_model = math.prod(flag(args, name) or 1 for name in sizes)
    return bool(gpus > gpus_for_one_model or flag(args, "virtual_pipeline_model_parallel_size"))


def _reward_problems(args: Any) -> list[str]:
    problems = []
    group_filter = flag(args, "dynamic_sampling_filter_path") or ""
    if not (flag(args, "custom_reward_post_process_path") or group_filter.endswith(".check_no_aborted")):
        problems.append(
            "The trainer would count an aborted session as a reward of 0. "
            "Add --custom-reward-post-process-path trainer_bridge.miles.post_process_rewards"
        )
    post_process = flag(args, "custom_reward_post_process_path")
    if credits_turns(args) and (post_process != _POST_PROCESS or normalisation(args) == "raw"):
        problems.append(
            f"reward_to_go needs --custom-reward-post-process-path {_POST_PROCESS}, and rewards that are normalised, "
            "as under --advantage-estimator grpo."
        )
    if flag(args, "eval_reward_key") and not flag(args, "reward_key"):
        problems.append("Leave out --eval-reward-key, or add --reward-key: the trainer's metrics need both.")
    return problems


def _teacher_problems(args: Any) -> list[str]:
    """The trainers' recipes for distillation name two functions that take the teacher's answer for the reward."""
    problems = []
    if ".rollout.on_policy_distillation." in (flag(args, "custom_rm_path") or ""):
        problems.append("Leave out --custom-rm-path: the teacher is asked without it, and the reward is the agent's.")
    if ".rollout.on_policy_distillation." in (flag(args, "custom_reward_post_process_path") or ""):
        problems.append(
            "Set --custom-reward-post-process-path trainer_bridge.miles.post_process_rewards: the samples come with "
            "the teacher's logprobs."
        )
    if has_sglang_teacher(args) and not teacher_urls(args):
        problems.append("Add --rm-url, with the address of the teacher's /generate.")
    if has_sglang_teacher(args) and flag(args, "multimodal_keys"):
        problems.append(NO_TEACHER_FOR_IMAGES)
    return problems


def _evaluation_problems(args: Any) -> list[str]:
    problems = []
    for dataset in flag(args, "eval_datasets") or ():
        for name, why in _REFUSED_EVAL_SETTINGS.items():
            if flag(dataset, name):
                problems.append(f"Leave `{name}` out of the evaluation dataset {dataset.name}: {why}.")
        if flag(dataset, "apply_chat_template_kwargs") not in (None, flag(args, "apply_chat_template_kwargs")):
            problems.append(
                f"Leave `apply_chat_template_kwargs` out of the evaluation dataset {dataset.name}: a sample doesn't "
                "name its dataset, so every session gets those of --apply-chat-template-kwargs."
            )
    for variable in _OWN_ENGINE_VARIABLES:
        if flag(args, "eval_num_gpus") and os.environ.get(variable):
            problems.append(f"Unset {variable} or --eval-num-gpus: evaluation would sample from the training engines.")
    return problems


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")
