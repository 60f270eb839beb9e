"""Trains an agent with TRL's GRPO trainer.

GRPOTrainer(model, rollout_func=rollout_func(agent), reward_funcs=reward_func, ...)
"""

import copy
import hashlib
import inspect
import json
import math
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
from PIL.Image import Image, fromarray
from transformers.image_transforms import convert_to_rgb

from gateway.options import PLAIN
from gateway.scheduler.policy import EMBEDDED
from recorder.errors import TokentapeError
from recorder.terms import DEFAULT_POLICY
from recorder.threads import LoopThread, gather_or_cancel
from recorder.trajectory import Trajectory
from trainer_bridge.adapters import episodes
from trainer_bridge.adapters.rows import Row, credited, placeholder, rows_of, summary_of, why_no_rows
from trainer_bridge.client.recorder import Recorder, loop_recorder
from trainer_bridge.client.runner import Agent, commonest_cause, failure_limit

__all__ = ["reward_func", "rollout_func"]

_ADVANTAGES = "tokentape_advantages"
_SAMPLING_SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def rollout_func(
    agent: Agent,
    *,
    estimator: Literal["reward_to_go"] | None = None,
    max_failures_in_a_row: int | None = None,
    largest_stream_only: bool = False,
    **session: Any,
) -> Callable[[list[Any], Any], dict[str, Any]]:
    """Make the `rollout_func` of a `GRPOTrainer`, which runs an agent once for each prompt.

    Every stream of a session is trained, with the session's advantage, and no optimizer step is added. Only in a
    batch with images is the largest one all that TRL can take.

    Args:
        agent: An async function of a session and a task, which returns the reward.
        estimator: `reward_to_go` gives each turn an advantage of its own. By default TRL computes the advantages.
        max_failures_in_a_row: How many of a process's sessions in a row, by being left out, stop the run. By default,
            those of 8 groups and at least 32.
        largest_stream_only: Whether to train only a session's stream with the most trainable tokens.
        **session: Arguments for `Recorder.session`, such as `time_limit`.
    """
    return _Rollouts(agent, session, max_failures_in_a_row, largest_stream_only, episodes.credits_turns(estimator))


def reward_func(
    tokentape_reward: list[float | None],
    tokentape: Sequence[Mapping[str, Any]],
    log_metric: Callable[[str, float], None] | None = None,
    **_: Any,
) -> list[float | None]:
    """Hand TRL the agent's rewards. It has to be the trainer's only reward function.

    Args:
        tokentape_reward: The rewards that `rollout_func` returned. TRL leaves a row with None out of its group.
        tokentape: What `rollout_func` returned about each session, with its named rewards.
        log_metric: TRL's own, which gets each named reward of the sessions that count, and logs their mean.
    """
    for reward, summary in zip(tokentape_reward, tokentape, strict=True):
        if log_metric and reward is not None:
            for name, value in summary["rewards"].items():
                log_metric(f"rewards/{name}/mean", value)
    return tokentape_reward


@dataclass(eq=False)
class _Rollouts:
    """TRL calls this without an event loop, so the Recorder and the agents run on a thread of their own."""

    _agent: Agent
    _session_options: Mapping[str, Any]
    _max_failures: int | None
    _only_one: bool
    _credits_turns: bool
    _thread: LoopThread = field(default_factory=lambda: LoopThread("tokentape-trl"))
    _further: "_FurtherStreams | None" = None
    _columns_by_prompt: dict[str, dict[str, Any]] | None = None
    _loaded_step: int | None = None
    _any_has_counted: bool = False

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Play a batch. TRL has already repeated each prompt, and put the copies that make a group side by side."""
        if not self._further or self._further.trainer is not trainer:
            self._further = _FurtherStreams(trainer)
        if self._further.offered:
            return self._further.offered
        _check_settings(trainer, self._options(trainer.args, {"prompt": []}))
        has_images = any(_from_each_process(any(map(_images_of, prompts))))
        if self._credits_turns and (has_images or trainer.scale_rewards == "batch"):
            raise TokentapeError('With images or scale_rewards="batch", TRL can\'t take the estimator reward_to_go.')
        tasks = list(map(_task, prompts, self._columns_of(prompts, trainer)))
        batch_id = _from_each_process(secrets.token_hex(6))[0]  # This waits for the first, which updates vLLM.
        start = partial(episodes.start_gateway, {"model": trainer.model.name_or_path}, _nodes(trainer))
        recorder = self._thread.run(loop_recorder(start))
        if self._loaded_step != trainer.state.global_step:
            self._update_weights(recorder, trainer)
        sessions = self._thread.run(self._play(recorder, tasks, trainer, batch_id))
        self._refuse_hopeless_start(sessions, trainer)
        first, *further = self._batches(recorder, sessions, prompts, trainer, has_images)
        if trainer.model.training:
            self._further.prepare(prompts, [first, *further] if self._credits_turns else further)
        return first

    def _columns_of(self, prompts: list[Any], trainer: Any) -> list[dict[str, Any]]:
        """The other columns of each prompt's row. TRL passes on the prompts alone, so they are read from its frame.

        They are looked up by their prompts only if TRL has removed them, or isn't the caller.
        """
        frames = (each.frame for each in inspect.stack(0) if each.function == "_generate_and_score_completions")
        rows: list[dict[str, Any]] = next((frame.f_locals["inputs"] for frame in frames), [])
        if len(rows) == len(prompts) and not trainer.args.remove_unused_columns:
            return [_split(row)[1] for row in rows]
        if self._columns_by_prompt is None:
            self._columns_by_prompt = _columns_by_prompt(trainer)
        return [self._columns_by_prompt.get(_key(prompt, _images_of(prompt)), {}) for prompt in prompts]

    def _batches(
        self, recorder: Recorder, sessions: list[Trajectory], prompts: list[Any], trainer: Any, has_images: bool
    ) -> list[dict[str, Any]]:
        """TRL's columns for each session's longest stream, then for each one's second, and so on."""
        wants_one = self._only_one or not trainer.model.training
        rows = [rows_of(session, only_one=wants_one or has_images) for session in sessions]
        padded = []
        depth = max(1, *_from_each_process(max(map(len, rows))))
        for session, prompt, own in zip(sessions, prompts, rows, strict=True):
            trl_ids = _rendered_by_trl(prompt, trainer) if has_images else None
            for row in own:
                _check_images(row, prompt, trl_ids)
            if has_images and not wants_one:
                cause = "the images, which TRL places by its own rendering of the prompt"
                episodes.limit_lost_streams(recorder, session, own, cause, "Use verl, Miles or slime")
            own.sort(key=lambda row: -len(row.response_ids))
            padded.append(own + [_placeholder(trl_ids, trainer)] * (depth - len(own)))
        about_sessions = {
            "tokentape_reward": [session.reward if own else None for session, own in zip(sessions, rows, strict=True)],
            "tokentape": list(map(summary_of, sessions, rows)),
        }
        batches = [_columns(batch) | about_sessions for batch in zip(*padded, strict=True)]
        if self._credits_turns and trainer.model.training:
            _add_advantages(batches, padded, trainer)
        return batches

    def _refuse_hopeless_start(self, sessions: list[Trajectory], trainer: Any) -> None:
        """Stop a run whose first batch is all left out. Later that may be one broken task, since batches are small."""
        causes = [cause for cause in map(why_no_rows, sessions) if cause]
        if len(causes) < len(sessions):
            self._any_has_counted = True
        if not self._any_has_counted and len(sessions) >= trainer.num_generations:
            raise TokentapeError(f"No session of the first batch counts. {commonest_cause(causes)}")

    def _update_weights(self, recorder: Recorder, trainer: Any) -> None:
        """Give the embedded engine the weights. TRL updates its own vLLM, for which only the version is announced."""
        step = trainer.state.global_step
        policy = self._session_options.get("policy", DEFAULT_POLICY)
        engines = self._thread.run(recorder.policy(policy))["engines"]
        _check_engines(trainer, engines)
        if any(engine["url"] == EMBEDDED for engine in engines):
            weights = trainer.accelerator.get_state_dict(trainer.model)
            self._thread.run(recorder.load_weights(weights, step))
        else:
            self._thread.run(recorder.resume(step, policy=policy))
        self._loaded_step = step

    async def _play(self, recorder: Recorder, tasks: list[Any], trainer: Any, batch_id: str) -> list[Trajectory]:
        is_evaluation = not trainer.model.training
        group_size = trainer.num_generations_eval if is_evaluation else trainer.num_generations
        largest_group = max(trainer.num_generations, trainer.num_generations_eval)
        max_failures = failure_limit(self._max_failures, largest_group)
        has_whole_groups = len(tasks) % group_size == 0  # Otherwise TRL has divided some among its processes.
        first_position = trainer.accelerator.process_index * len(tasks)  # A share may begin inside a group.
        adapter = episodes.only_those_set({"adapter": _served_adapter(trainer)})
        plays = []
        for position, task in enumerate(tasks, first_position):
            group = {"group": f"{batch_id}-{position // group_size}", "group_size": has_whole_groups and group_size}
            options = self._options(trainer.args, task, is_evaluation, **group) | adapter
            plays.append(episodes.play(recorder, self._agent, task, options, max_failures))
        return await gather_or_cancel(plays)

    def _options(self, args: Any, task: dict[str, Any], is_evaluation: bool = False, **group: Any) -> dict[str, Any]:
        from_trl = {"max_response_tokens": args.max_completion_length, "template_args": args.chat_template_kwargs}
        sampling = {name: vars(args)[name] for name in _SAMPLING_SETTINGS} | (args.generation_kwargs or {})
        return episodes.session_options(task, from_trl | group, self._session_options, sampling, is_evaluation)


class _FurtherStreams:
    """Trains the streams that follow each session's first, although TRL takes one row for each prompt.

    TRL prepares every session's second stream as one more batch, with the same rewards and so the same advantages,
    and then every third. Their micro-batches are trained together with those of the first streams, one at a time.
    An estimator's advantages can only be put into such a batch, so then the first streams are prepared here as well.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.offered: dict[str, Any] | None = None
        """The columns that `rollout_func` has to give, while TRL prepares one of these batches."""
        self._batches: list[list[dict[str, Any]]] = []
        self._trls_loss = trainer.compute_loss
        self._trls_scoring = trainer._generate_and_score_completions
        self._has_first_streams = False
        trainer.compute_loss = self._loss
        trainer._generate_and_score_completions = self._scored

    def prepare(self, prompts: list[Any], batches: list[dict[str, Any]]) -> None:
        """Have TRL turn batches into micro-batches, without logging their sessions again."""
        trainer = self.trainer
        self._batches = []
        self._has_first_streams = any(_ADVANTAGES in batch for batch in batches)
        kept = {name: vars(trainer)[name] for name in ("_metrics", "_logs", "_buffered_inputs")}
        for self.offered in batches:
            trainer._metrics, trainer._logs = copy.deepcopy((trainer._metrics, trainer._logs))
            try:
                trainer._prepare_inputs([{"prompt": prompt} for prompt in prompts])
                self._batches.append(trainer._buffered_inputs)
            finally:
                self.offered = None
                vars(trainer).update(kept)

    def _scored(self, inputs: Any) -> Any:
        batch = self._trls_scoring(inputs)
        if self.offered and _ADVANTAGES in self.offered:
            batch["advantages"] = batch["advantages"].new_zeros(batch["completion_ids"].shape)
            for padded, own in zip(batch["advantages"], self.offered[_ADVANTAGES], strict=True):
                padded[: len(own)] = padded.new_tensor(own)
        return batch

    def _loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        parts = [batch[self.trainer._step % len(batch)] for batch in self._batches if model.training]
        if not (parts and self._has_first_streams):
            parts.insert(0, inputs)
        tokens = sum(part["num_items_in_batch"] for part in parts)

        def loss_of(part: dict[str, Any]) -> Any:
            advantages = part["advantages"]
            if advantages.ndim == 2:  # TRL has cut the padding off its other tensors.
                advantages = advantages[:, : part["completion_ids"].shape[1]]
            return self._trls_loss(
                model, part | {"num_items_in_batch": tokens, "advantages": advantages}, *args, **kwargs
            )

        further_loss = 0
        for part in parts[1:]:
            if any(_from_each_process(bool((part["completion_mask"] * part["tool_mask"]).any()))):
                loss = loss_of(part)
                self._backward(loss)
                further_loss += loss.detach()
        return loss_of(parts[0]) + further_loss

    def _backward(self, loss: Any) -> None:
        """As the trainer's own, except that DeepSpeed mustn't take its optimizer step yet."""
        accelerator = self.trainer.accelerator
        is_last, accelerator.sync_gradients = accelerator.sync_gradients, False
        accelerator.backward(loss, **({"scale_wrt_gas": False} if self.trainer.is_deepspeed_enabled else {}))
        accelerator.sync_gradients = is_last


def _columns(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "prompt_ids": [row.prompt_ids for row in rows],
        "completion_ids": [row.response_ids for row in rows],
        "logprobs": [row.logprobs for row in rows],
        "env_mask": [row.response_mask for row in rows],
    }


def _add_advantages(batches: list[dict[str, Any]], rows: list[list[Row]], trainer: Any) -> None:
    """Give each token its advantage under `reward_to_go`. Another process may have played a part of its group."""
    rank = trainer.accelerator.process_index
    own = [
        (position // trainer.num_generations, row.credit(), len(row.response_ids))
        for position, its_rows in enumerate(rows, rank * len(rows))
        for row in its_rows
    ]
    everyones = list(chain.from_iterable(_from_each_process(own)))
    advantages = credited(everyones, scale=trainer.scale_rewards != "none")[rank * len(own) : (rank + 1) * len(own)]
    for index, batch in enumerate(batches):
        batch[_ADVANTAGES] = advantages[index :: len(batches)]


def _placeholder(trl_ids: list[int] | None, trainer: Any) -> Row:
    """In a batch with images it keeps its prompt, since TRL gives it that prompt's pixels."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)  # A processor wraps one.
    row = placeholder(tokenizer.eos_token_id)
    return replace(row, prompt_ids=trl_ids or row.prompt_ids)


def _nodes(trainer: Any) -> int:
    processes: int = trainer.accelerator.num_processes
    return math.ceil(processes / int(os.environ.get("LOCAL_WORLD_SIZE", processes)))


def _from_each_process(own: Any) -> list[Any]:
    from accelerate.utils import gather_object

    return list(gather_object([own]))


def _served_adapter(trainer: Any) -> str | None:
    """The name under which TRL has loaded this step's LoRA adapter into vLLM, if it leaves the base weights alone."""
    if not trainer.use_vllm:
        return None
    return getattr(trainer.vllm_generation, "lora_name", None)  # Before 1.21, TRL merged every adapter into them.


def _corrects_importance(trainer: Any) -> bool:
    """Whether TRL weighs each row by the ratio of its own probabilities to the recorded ones, as it does by default."""
    return bool(trainer.use_vllm and trainer.args.vllm_importance_sampling_correction)


def _check_settings(trainer: Any, options: Mapping[str, Any]) -> None:
    """Raise if TRL's settings, or the `options` that they give a session, would train the wrong thing."""
    if trainer.use_vllm and trainer.args.vllm_mode == "colocate":
        raise TokentapeError(
            'TRL would update a vLLM in its own process, which no gateway reaches. Set vllm_mode="server" and '
            "TOKENTAPE_ENGINE to that server, or use_vllm=False."
        )
    if trainer.get_tp_size() > 1 or vars(trainer).get("_tp_size", 1) > 1:  # The model's own, or TRL's for its batches.
        raise TokentapeError(
            "Tensor-parallel ranks have to train the same rows, and each would play episodes of its own. Shard the "
            "model with FSDP or DeepSpeed's ZeRO instead."
        )
    if _corrects_importance(trainer) and (PLAIN.model_copy(update=options["sampling"]).cuts or options.get("allow")):
        raise TokentapeError(
            "TRL's importance correction would shrink the gradient to nothing, since a rollout_func can't give it the "
            "tokens that the sampler chose among. Sample without top_k, top_p, min_p, penalties and the session's "
            "`allow`, or set vllm_importance_sampling_correction=False."
        )
    if trainer.args.vllm_structured_outputs_regex:
        raise TokentapeError("An agent's replies aren't held to a pattern. Leave out vllm_structured_outputs_regex.")
    if vars(trainer).get("tools") or vars(trainer).get("environment_factories"):  # Earlier releases lack them.
        raise TokentapeError("TRL would run the agent's calls again. Leave out `tools` and `environment_factory`.")
    if list(trainer.reward_funcs) != [reward_func]:
        raise TokentapeError(
            "Another reward function would score aborted sessions. Give reward_funcs=trainer_bridge.trl.reward_func "
            "alone, and add the other rewards up in the agent."
        )


def _check_engines(trainer: Any, engines: list[dict[str, Any]]) -> None:
    """Raise unless the gateway's engines get TRL's updates, and give the logprobs that TRL takes them for."""
    is_embedded = any(engine["url"] == EMBEDDED for engine in engines)
    if not (is_embedded or trainer.use_vllm):
        raise TokentapeError("Nothing would update the engine's weights. Set use_vllm, or unset TOKENTAPE_ENGINE.")
    if is_embedded and hasattr(trainer.model, "peft_config"):
        raise TokentapeError(
            'The embedded engine takes no PEFT adapter. Set use_vllm and vllm_mode="server", and TOKENTAPE_ENGINE to '
            "that server."
        )
    has_raw_logprobs = any(engine["provenance"]["logprobs"] == "raw" for engine in engines)
    if has_raw_logprobs and _corrects_importance(trainer) and trainer.args.temperature != 1:
        raise TokentapeError(
            "The engine's logprobs leave out the temperature, so TRL's importance correction would weigh each row "
            "wrongly. Start vLLM with --logprobs-mode processed_logprobs, or set "
            "vllm_importance_sampling_correction=False."
        )


def _columns_by_prompt(trainer: Any) -> dict[str, dict[str, Any]]:
    """An iterable dataset is passed over, since it may never end."""
    for_evaluation = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    finite = [dataset for dataset in (trainer.train_dataset, *for_evaluation) if hasattr(dataset, "__len__")]
    found: dict[str, dict[str, Any]] = {}
    for row in chain(*finite):
        images, columns = _split(row)
        key = _key(row["prompt"], images)
        if found.setdefault(key, columns) != columns:
            raise TokentapeError(f"Two different rows have the prompt {key[:200]}. Set remove_unused_columns=False.")
    return found


def _split(row: Mapping[str, Any]) -> tuple[list[Image], dict[str, Any]]:
    """A row's images, and its columns besides those and the prompt."""
    images = row.get("images") or ([] if row.get("image") is None else [row["image"]])
    if _images_of(row["prompt"]) and not images:
        raise TokentapeError("TRL trains without an image that is inside a prompt. Move it to a column `images`.")
    return images, {name: value for name, value in row.items() if name not in ("prompt", "image", "images")}


def _task(prompt: Any, columns: Mapping[str, Any]) -> dict[str, Any]:
    """The agent's task. The gateway keeps its images as they are, and TRL's processor makes the same pixels of them."""
    metadata = dict(columns)
    as_trained = {id(image): _as_trained(image) for image in _images_of(prompt)}
    prompt = copy.deepcopy(prompt, memo=as_trained)  # The copy has these in the place of the originals.
    return episodes.task_of(prompt, metadata.pop("label", None), metadata)


def _images_of(prompt: Any) -> list[Image]:
    """The images that TRL has put into a prompt, in their order."""
    contents = [] if isinstance(prompt, str) else [message.get("content") for message in prompt]
    parts = chain.from_iterable(content for content in contents if isinstance(content, list))
    return [part["image"] for part in parts if part.get("image") is not None]


def _rendered_by_trl(prompt: Any, trainer: Any) -> list[int]:
    """The ids of a prompt as TRL renders it for a batch with images."""
    (ids,) = trainer.processing_class.apply_chat_template(
        [prompt], add_generation_prompt=True, tokenize=True, **trainer.chat_template_kwargs
    )
    return list(ids)


def _check_images(row: Row, prompt: Any, trl_ids: list[int] | None) -> None:
    """Raise unless TRL would give `row` the pixels that it was sampled with, at their positions.

    `rollout_func` can't return images. TRL takes the pixels from the dataset's column, and their positions from its own
    rendering of the prompt. So a row has to begin with exactly that rendering, and hold no other image.

    `trl_ids` is TRL's rendering of the prompt, or None in a batch without images.
    """
    if list(map(_pixel_digest, row.images())) != list(map(_pixel_digest, _images_of(prompt))):
        raise TokentapeError(
            "TRL trains on the images of the dataset's row and no others, and a session's images aren't those. "
            "Send the prompt's images unchanged, and add none. For images from tools, use verl, Miles or slime."
        )
    if trl_ids is not None and row.prompt_ids != trl_ids:
        raise TokentapeError(
            "TRL places images by its own rendering of the prompt, and a session began with other tokens. Send "
            "task['prompt'] as the first request, with no further message and no tools."
        )


def _as_trained(image: Image) -> Image:
    """Some releases of transformers drop an alpha channel and others flatten it onto white, so theirs is asked."""
    if not isinstance(image, Image):
        raise TokentapeError(f"An image in the dataset is a {type(image).__name__}. Cast its column to datasets.Image.")
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    return fromarray(np.asarray(convert_to_rgb(image)))


def _key(prompt: Any, images: list[Image]) -> str:
    """What is the same in a dataset's row and in the prompt that TRL makes of it, which may have its text in parts."""
    if isinstance(prompt, str):
        return json.dumps(prompt)
    messages = [{**message, "content": episodes.text_of(message)} for message in prompt]
    return json.dumps([*messages, *map(_pixel_digest, images)], sort_keys=True)


def _pixel_digest(image: Image) -> str:
    return f"{image.width}x{image.height} {hashlib.sha256(_as_trained(image).tobytes()).hexdigest()}"
