"""TRL's GRPO trainer.

GRPOTrainer(model, rollout_func=rollout_func(agent), reward_funcs=reward_func, ...)
"""

import json
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gateway.policy.policy import EMBEDDED
from gateway.runtime.threads import LoopThread
from recorder.errors import TokentapeError
from recorder.trajectory import Trajectory
from trainer_bridge.adapters.rows import placeholder, rows_of, summary_of, task_of
from trainer_bridge.client.factory import loop_recorder
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.rollouts import Agent, all_of, run_agent, with_trainers_sampling

__all__ = ["reward_func", "rollout_func"]


def rollout_func(agent: Agent, **session: Any) -> Callable[[list[Any], Any], dict[str, Any]]:
    """Runs the agent once for each prompt. `session` holds arguments for `Recorder.session`."""
    return _Rollouts(agent, session)


def reward_func(tokentape_reward: list[float | None], **_: Any) -> list[float | None]:
    """The agent's rewards. TRL leaves a row whose reward is None out of its group."""
    return tokentape_reward


class _Rollouts:
    def __init__(self, agent: Agent, session: Mapping[str, Any]) -> None:
        self._agent, self._session = agent, session
        self._thread = LoopThread("tokentape-trl")
        self._rows_by_prompt: dict[str, dict[str, Any]] | None = None
        self._loaded_step: int | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """The prompts come already repeated, a group's side by side."""
        _refuse_biased_settings(trainer)
        recorder = self._thread.submit(loop_recorder(partial(_embedded, trainer))).result()
        if self._loaded_step != trainer.state.global_step:
            self._update_weights(recorder, trainer)
        sessions = self._thread.submit(self._play(recorder, prompts, trainer)).result()
        kept = [rows_of(session, only_one=True) for session in sessions]
        rows = [each[0] if each else placeholder(trainer.processing_class.eos_token_id) for each in kept]
        return {
            "prompt_ids": [row.prompt_ids for row in rows],
            "completion_ids": [row.response_ids for row in rows],
            "logprobs": [row.logprobs for row in rows],
            "env_mask": [row.response_mask for row in rows],
            "tokentape_reward": [s.reward if each else None for s, each in zip(sessions, kept, strict=True)],
            "tokentape": list(map(summary_of, sessions, kept)),
        }

    def _update_weights(self, recorder: Recorder, trainer: Any) -> None:
        """The embedded engine is given the weights. TRL updates its own vLLM, and then the version is announced."""
        step = trainer.state.global_step
        engines = self._thread.submit(recorder._control.json("/policy")).result()["engines"]
        if any(engine["url"] == EMBEDDED for engine in engines):
            self._thread.submit(recorder.load_weights(trainer.accelerator.get_state_dict(trainer.model), step)).result()
        elif trainer.use_vllm:
            self._thread.submit(recorder.resume(step)).result()
        else:
            raise TokentapeError("Nothing would update the engine's weights. Set use_vllm, or unset TOKENTAPE_ENGINE.")
        self._loaded_step = step

    async def _play(self, recorder: Recorder, prompts: list[Any], trainer: Any) -> list[Trajectory]:
        args, run = trainer.args, secrets.token_hex(6)
        own = {"max_response_tokens": args.max_completion_length, "template_args": args.chat_template_kwargs or {}}
        sampling = {name: vars(args)[name] for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
        settings = with_trainers_sampling(own | dict(self._session), sampling | (args.generation_kwargs or {}))
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        tasks = [self._task(prompt, trainer) for prompt in prompts]
        return await all_of(
            run_agent(recorder, self._agent, task, group=f"{run}-{at // size}", **settings)
            for at, task in enumerate(tasks)
        )

    def _task(self, prompt: Any, trainer: Any) -> dict[str, Any]:
        """TRL passes on the prompt alone, so the rest of its row is looked up."""
        if self._rows_by_prompt is None:
            self._rows_by_prompt = _rows_by_prompt(trainer)
        rest = dict(self._rows_by_prompt.get(json.dumps(prompt), {}))
        return task_of(prompt, rest.pop("label", None), rest)


def _rows_by_prompt(trainer: Any) -> dict[str, dict[str, Any]]:
    held_out, found = trainer.eval_dataset, dict[str, dict[str, Any]]()
    datasets = [trainer.train_dataset, *(held_out.values() if isinstance(held_out, dict) else [held_out])]
    for row in (dict(row) for dataset in datasets if hasattr(dataset, "__len__") for row in dataset):
        prompt = json.dumps(row.pop("prompt"))
        if found.setdefault(prompt, row) != row:
            raise TokentapeError(f"Two different rows have the prompt {prompt[:200]}. Make the prompts differ.")
    return found


def _embedded(trainer: Any, flags: dict[str, Any]) -> Recorder:
    return Recorder._embedded({"model": trainer.model.name_or_path} | flags)


def _refuse_biased_settings(trainer: Any) -> None:
    if list(trainer.reward_funcs) != [reward_func]:
        raise TokentapeError(
            "Another reward function would score aborted sessions. Give reward_funcs=trainer_bridge.trl.reward_func "
            "alone, and add the other rewards up in the agent."
        )
