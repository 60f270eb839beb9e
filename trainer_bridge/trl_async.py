"""Trains an agent with TRL's asynchronous GRPO trainer.

AsyncGRPOTrainer(model, agent=agent, args=config, train_dataset=dataset).train()
"""

import asyncio
import math
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, compress, pairwise
from typing import Any, Literal

import numpy as np
import trl
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from gateway.scheduler.policy import EMBEDDED
from recorder.errors import TokentapeError
from recorder.terms import DEFAULT_POLICY, Outcome
from recorder.threads import LoopThread, cancel_and_wait
from recorder.trajectory import Trajectory
from trainer_bridge.adapters import episodes
from trainer_bridge.adapters.rows import Row, credited, rows_of
from trainer_bridge.client.recorder import Recorder, control_of, loop_recorder
from trainer_bridge.client.runner import Agent, failure_limit

__all__ = ["AsyncGRPOTrainer"]

_TRLS_OWN_LOOP = ("reward_funcs", "tools", "environment_factory")


@dataclass(frozen=True, slots=True)
class _Orders:
    """What the trainer tells its rollout process."""

    agent: Agent
    session: Mapping[str, Any]
    max_failures: int | None
    credits_turns: bool
    url: str = ""
    admin_key: str | None = None


class _ByToken(np.ndarray[Any, Any]):
    """An advantage for each trained token of a sample. TRL's packer takes it as it is, and its logs show the mean."""

    def __float__(self) -> float:
        return float(np.asarray(self).mean())

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)


class _AgentLoop(AsyncRolloutLoop):  # type: ignore[misc]
    """Plays the episodes, in TRL's rollout process."""

    def __init__(self, *, orders: _Orders, **trls: Any) -> None:
        super().__init__(**trls)
        self._orders = orders
        self._tasks: dict[int, dict[str, Any]] = {}
        self._rows: defaultdict[int, list[Row]] = defaultdict(list)
        """Under `reward_to_go`, those of each group that is being played."""
        self._any_has_counted = False

    async def setup(self) -> None:
        self._recorder = Recorder.connect(self._orders.url, self._orders.admin_key)
        self._stopped = asyncio.create_task(self._stop_event.wait())

    async def close(self) -> None:
        await cancel_and_wait([self._stopped])
        await self._recorder.close()

    def _repeat_iterator(self) -> Iterator[tuple[int, int, dict[str, Any] | None]]:
        """`generate_one` gets only a row's prompt, so its task is kept here until its group is scored."""
        for group_id, row_index, row in super()._repeat_iterator():
            if row is not None and group_id not in self._tasks:
                columns = dict(row)
                self._tasks[group_id] = episodes.task_of(columns.pop("prompt"), columns.pop("label", None), columns)
            yield group_id, row_index, row

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Rollout:
        """TRL would wait for the agents at the end of its run, and then kill this process, so they are cancelled."""
        playing = asyncio.create_task(self._play(group_id))
        try:
            await asyncio.wait([playing, self._stopped], return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel_and_wait([playing])
        return Rollout([], [], []) if playing.cancelled() else playing.result()

    async def _score_group(self, group: Any) -> Any:
        """Under `reward_to_go`, its advantages take the place of TRL's."""
        del self._tasks[group.group_id]
        if not (rows := self._rows.pop(group.group_id, None)):
            return await super()._score_group(group)
        places = {each[0].rollout_id: place for place, each in enumerate(group.completions_sequences) if each}
        # A member that trains nothing has no samples, and still counts in the baseline.
        rows.sort(key=lambda row: places.get(row.session and row.session.id, 0))
        advantages = credited([(None, row.credit(), len(row.response_ids)) for row in rows], scale=True)
        trained = list(compress(chain(*advantages), chain(*(row.response_mask for row in rows))))
        distinct = set(group.rollout_rewards) - {None}
        if any(trained) and len(distinct) == 1:  # TRL would drop the group, although its turns differ.
            (reward,) = distinct
            group.rollout_rewards[group.rollout_rewards.index(reward)] = math.nextafter(reward, math.inf)
        samples = await super()._score_group(group)
        remaining = iter(trained)
        for sample in samples:
            sample.advantage = np.fromiter(remaining, np.float64, sample.completion_mask.sum()).view(_ByToken)
        return samples

    async def _play(self, group_id: int) -> Rollout:
        task = self._tasks[group_id]
        options = self._options(task, group_id)
        session = await episodes.play(self._recorder, self._orders.agent, task, options, self._max_failures())
        rows = rows_of(session)
        self._log(session, rows)
        if not rows:
            return Rollout([], [], [], rollout_id=session.id)
        self._any_has_counted = True
        if self._orders.credits_turns:
            self._rows[group_id] += rows
        return await asyncio.to_thread(_rollout, session, rows, len(task["prompt"]))

    def _options(self, task: dict[str, Any], group_id: int) -> dict[str, Any]:
        config = self.config
        from_trl = {
            "max_stream_tokens": config.token_budget,  # TRL drops a row that is longer.
            "template_args": config.chat_template_kwargs,
            "group": f"{episodes.RUN_ID}-{group_id}",
            "group_size": config.num_generations,
        }
        sampling = {name: vars(config)[name] or 0 for name in ("temperature", "top_p", "top_k", "min_p")}
        sampling["max_tokens"] = config.max_completion_length
        for_the_loss = {"top_logprobs": self.num_sampler_logprobs, "kept_tokens": self.sampling_replay}
        options = episodes.session_options(task, from_trl, self._orders.session, sampling)
        return options | episodes.only_those_set(for_the_loss)

    def _max_failures(self) -> int:
        """Until a session has counted, TRL plays one group at a time, and after an epoch it blames the rewards."""
        chosen, size = self._orders.max_failures, self.config.num_generations
        if self._any_has_counted or chosen:
            return failure_limit(chosen, size, self.config.max_concurrent_rollouts)
        return min(failure_limit(None, size), size * (self._max_dropped_groups or 2**31))

    def _log(self, session: Trajectory, rows: list[Row]) -> None:
        """A pair is a sum and a count, of which TRL logs the quotient."""
        figures = {"tokentape/left_out": not rows, "tokentape/truncated": session.outcome is Outcome.TRUNCATED}
        named = {f"rewards/{name}/mean": value for name, value in session.rewards.items() if rows}
        self._push_metrics({name: (float(value), 1.0) for name, value in (figures | named).items()})


class AsyncGRPOTrainer(trl.AsyncGRPOTrainer):  # type: ignore[misc]
    """TRL's `AsyncGRPOTrainer`, with an agent in the place of its reward functions, tools and environments.

    Every stream of a session is a row, with what score centering and top-p need. The gateway samples from TRL's vLLM,
    and is paused for each update. Its versions are TRL's `model_version`, which is 1 before the first step.

    Args:
        model: As for TRL.
        agent: An async function of a session and a task, which returns the reward. TRL pickles it for its rollout
            process, so define it at the top of a module.
        session: Arguments for `Recorder.session`, such as `time_limit`.
        estimator: `reward_to_go` gives each turn an advantage of its own. By default TRL computes the advantages.
        max_failures_in_a_row: How many sessions in a row, by being left out, stop the run.
        **trls: TRL's other arguments, such as `args`, `train_dataset` and `peft_config`.
    """

    loop_cls = _AgentLoop

    def __init__(
        self,
        model: Any,
        *,
        agent: Agent,
        session: Mapping[str, Any] | None = None,
        estimator: Literal["reward_to_go"] | None = None,
        max_failures_in_a_row: int | None = None,
        **trls: Any,
    ) -> None:
        if given := [name for name in _TRLS_OWN_LOOP if trls.get(name)]:
            raise TokentapeError(f"Leave out {given[0]}. The agent runs its own tools, and adds up its rewards.")
        self._orders = _Orders(agent, dict(session or {}), max_failures_in_a_row, episodes.credits_turns(estimator))
        self._policy = self._orders.session.get("policy", DEFAULT_POLICY)
        try:
            pickle.dumps(self._orders)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TokentapeError(f"TRL plays in another process. Define the agent in a module: {error}") from error
        super().__init__(model, **trls)
        self._thread = LoopThread("tokentape-trl")

    def _sync_weight(self) -> None:
        """TRL calls this before it starts its rollout process, and after each step. Only the first rank has one."""
        if not self.accelerator.is_main_process:
            super()._sync_weight()
            return
        recorder = self._thread.run(self._paused_recorder())
        super()._sync_weight()
        adapter = f"{self._lora_name}-v{self.model_version}" if self._lora_sync else None
        self._thread.run(recorder.resume(self.model_version, adapter=adapter, policy=self._policy))
        control = control_of(recorder)
        self.rollout_worker._loop_kwargs["orders"] = replace(self._orders, url=control.url, admin_key=control.admin_key)

    async def _paused_recorder(self) -> Recorder:
        from_trl = {"model": self.model.name_or_path, "engine": self.args.vllm_server_base_url}
        recorder = await loop_recorder(lambda flags: Recorder.embedded(**(from_trl | flags)))
        if any(engine["url"] == EMBEDDED for engine in (await recorder.policy(self._policy))["engines"]):
            raise TokentapeError(f"TRL updates only its vLLM. Start the gateway with --engine {from_trl['engine']}.")
        await recorder.pause(policy=self._policy)
        return recorder


def _rollout(session: Trajectory, rows: list[Row], prompt_messages: int) -> Rollout:
    if any(row.stream.images for row in rows):
        raise TokentapeError(
            "A session has images, and TRL's asynchronous trainer trains on text. Use another trainer."
        )
    trained = [token for row in rows for token, mask in zip(row.response_ids, row.response_mask, strict=True) if mask]
    messages = session.messages()[prompt_messages:]
    return Rollout(messages, trained, list(map(_turn, rows)), reward=session.reward, rollout_id=session.id)


def _turn(row: Row) -> TurnRecord:
    """To TRL, a whole stream is one turn, with a mask."""
    kept_ids, offsets = row.sampling_mask()
    kept = [kept_ids[start:end] for start, end in pairwise(offsets)] if "kept_ids" in row.stream.replay else None
    top_ids = top_logprobs = None
    if "top_ids" in row.stream.replay:
        top_ids, top_logprobs = (row.stream.replay[name][len(row.prompt_ids) :] for name in ("top_ids", "top_logprobs"))
        top_logprobs = np.where(top_ids < 0, -np.inf, top_logprobs).astype(np.float32)
    return TurnRecord(row.prompt_ids, row.response_ids, row.logprobs, row.response_mask, kept, top_ids, top_logprobs)
