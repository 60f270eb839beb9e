"""verl's agent loop. Register it in the YAML file that `rollout.agent.agent_loop_config_path` names:

- name: tokentape
  _target_: trainer_bridge.verl.AgentLoop
  agent: my_module:agent
"""

import asyncio
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from omegaconf import OmegaConf
from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput

from gateway.templates.files import load_expert_shape
from recorder.errors import TokentapeError
from recorder.terms import Outcome
from recorder.trajectory import Trajectory
from recorder.turn import version_number
from trainer_bridge import verl_estimator
from trainer_bridge.adapters.rows import Row, placeholder, rows_of, summary_of, task_of
from trainer_bridge.adapters.verl_backend import VerlServers
from trainer_bridge.client.factory import loop_recorder
from trainer_bridge.client.names import resolve
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.rollouts import run_agent, trainers_options

__all__ = ["AgentLoop"]

_GROUP_REWARDS: dict[str, list[asyncio.Future[float | None]]] = {}
"""For each running group, the reward to come of each member, which is None if the member doesn't count.

The V1 trainer starts a group's members together on one loop, so all have entered before the first one ends.
"""


class AgentLoop:
    """Runs an agent on one of verl's samples, and returns the session as verl's rows. verl builds one for each sample.

    Args:
        trainer_config: verl's configuration, which verl passes.
        server_manager: verl's client for its rollout servers, which verl passes.
        tokenizer: The model's tokenizer, which verl passes.
        agent: From the YAML file: the agent function, as `module:function`.
        session: From the YAML file: arguments for `Recorder.session`, such as `time_limit`.
    """

    def __init__(
        self,
        trainer_config: Any,
        server_manager: Any,
        tokenizer: Any,
        agent: str,
        session: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        self._config = trainer_config.config
        self._rollout = self._config.actor_rollout_ref.rollout
        self._server_manager = server_manager
        self._tokenizer = tokenizer
        self._agent = resolve(agent, "The agent loop's `agent`")
        self._session_options = _plain_dict(session)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        """Play one episode. The V1 trainer gets a list with an output for each stream, and the legacy trainer one.

        Args:
            sampling_params: verl's sampling, which becomes the session's.
            **row: The dataset's row, and what verl adds to it. Only the V1 trainer adds a `session_id`.
        """
        is_v1 = "session_id" in row
        self._refuse_biased_settings(is_v1)
        if is_v1:
            return await self._run_v1(sampling_params, row)
        return await self._run_legacy(sampling_params, row)

    async def _run_legacy(self, sampling_params: dict[str, Any], sample: dict[str, Any]) -> Any:
        session, seconds = await self._play(sampling_params, sample)
        rows = rows_of(session, only_one=True, longest_prompt=self._rollout.prompt_length)
        row = rows[0] if rows else self._placeholder()
        return _output(row, session, rows, seconds, dispatch_step=None)

    async def _run_v1(self, sampling_params: dict[str, Any], sample: dict[str, Any]) -> list[Any]:
        uid = sample["uid"]
        own_reward = asyncio.Future[float | None]()
        group = _GROUP_REWARDS.setdefault(uid, [])
        group.append(own_reward)
        rows: list[Row] = []
        try:
            session, seconds = await self._play(sampling_params, sample)
            rows = rows_of(session, longest_prompt=self._rollout.prompt_length)
        finally:
            own_reward.set_result(session.reward if rows else None)
            _GROUP_REWARDS.pop(uid, None)

        all_rewards = [await asyncio.shield(member) for member in group]
        rewards = [reward for reward in all_rewards if reward is not None]
        if not rewards:  # verl refills a group that failed, but not one that is merely empty.
            raise TokentapeError(f"No session of group {uid} counts. This one: {session.reason or 'no reward'}.")
        given = list(rows)
        if rows and _verl_would_invent_an_advantage(rewards, len(group)):
            given.append(self._placeholder())  # A masked last row makes the session's advantage 0.
        dispatch_step = int(sample["global_steps"]) - 1
        return [_output(row, session, rows, seconds, dispatch_step) for row in given]

    async def _play(self, sampling_params: dict[str, Any], sample: dict[str, Any]) -> tuple[Trajectory, float]:
        """Run the agent, and return its session and how many seconds it took."""
        started = time.monotonic()
        rollout = self._rollout
        from_verl = {
            "group": sample.get("uid"),
            "max_response_tokens": rollout.response_length,
            "max_stream_tokens": rollout.prompt_length + rollout.response_length,
            "routed_experts": bool(rollout.get("enable_rollout_routing_replay")),
            "template_args": _plain_dict(self._config.data.get("apply_chat_template_kwargs")),
        }
        options = trainers_options(from_verl, self._session_options, sampling_params)
        recorder = await loop_recorder(partial(self._start_gateway, asyncio.get_running_loop()))
        reward_model = sample.get("reward_model") or {}
        task = task_of(sample["raw_prompt"], reward_model.get("ground_truth"), sample.get("extra_info"))
        session = await run_agent(recorder, self._agent, task, **options)
        return session, time.monotonic() - started

    def _start_gateway(self, loop: asyncio.AbstractEventLoop, flags: dict[str, Any]) -> Recorder:
        if self._config.actor_rollout_ref.model.get("custom_chat_template") and "chat_template" not in flags:
            raise TokentapeError("Save model.custom_chat_template to a file, and set TOKENTAPE_CHAT_TEMPLATE to it.")
        model = self._tokenizer.name_or_path
        servers = VerlServers(self._server_manager, loop, self._rollout, model)
        flags = {"model": model} | flags
        return Recorder.embedded(own_engines={"verl": servers}, **flags)

    def _placeholder(self) -> Row:
        expert_shape = None
        if self._rollout.get("enable_rollout_routing_replay"):
            expert_shape = load_expert_shape(self._tokenizer.name_or_path)
        return placeholder(self._tokenizer.eos_token_id, expert_shape)

    def _refuse_biased_settings(self, is_v1: bool) -> None:
        if is_v1:
            needed = "grpo"
            bias = "counts each stream as a session"
        else:
            needed = verl_estimator.NAME
            bias = "counts an aborted session as a reward of 0"
        estimator = self._config.algorithm.adv_estimator
        if estimator != needed:
            raise TokentapeError(
                f"With trainer.use_v1={is_v1}, the estimator {estimator} {bias}. Set algorithm.adv_estimator={needed}."
            )
        if self._rollout.get("ignore_eos"):
            raise TokentapeError("A turn ends at its stop token. Set actor_rollout_ref.rollout.ignore_eos=False.")


def _verl_would_invent_an_advantage(rewards: list[float], group_size: int) -> bool:
    """Whether verl's GRPO gives these `rewards`, of the members that count, an advantage where there is none."""
    if len(rewards) == 1:
        return group_size > 1  # It gives a lone survivor its raw reward.
    # It gives equal rewards the rounding error of their mean, divided by 1e-6. Whole numbers have no such error.
    return len(set(rewards)) == 1 and rewards[0] % 1 != 0


def _output(row: Row, session: Trajectory, rows: list[Row], seconds: float, dispatch_step: int | None) -> Any:
    """Put `row` into verl's type. `rows` are all that the session trains.

    verl needs integer versions. Where no server gave one, it gets `dispatch_step`, under which it sent the prompt.
    """
    steps = _sampling_steps(rows)
    summary = summary_of(session, rows)
    shares = {
        "tokentape_left_out": float(not rows),
        "tokentape_truncated": float(session.outcome is Outcome.TRUNCATED),
        "tokentape_streams_left_out": float(summary["streams_left_out"]),
    }
    return AgentLoopOutput(
        prompt_ids=row.prompt_ids,
        response_ids=row.response_ids,
        response_mask=row.response_mask,
        response_logprobs=row.logprobs,
        routed_experts=row.routed_experts,
        reward_score=session.reward if rows else 0.0,
        num_turns=row.turns,
        metrics=AgentLoopMetrics(generate_sequences=seconds),
        extra_fields={
            "min_global_steps": min(steps, default=dispatch_step),
            "max_global_steps": max(steps, default=dispatch_step),
            "reward_extra_info": shares,
            "tokentape": summary,
        },
    )


def _sampling_steps(rows: list[Row]) -> list[int]:
    """The steps whose weights may have sampled the rows. A span whose versions aren't integers adds none."""
    steps = []
    for row in rows:
        for span in row.versions:
            oldest = version_number(span.oldest)
            newest = version_number(span.newest)
            if oldest is not None and newest is not None:
                steps += [oldest, newest]
    return steps


def _plain_dict(config: Any) -> dict[str, Any]:
    """A part of verl's configuration without OmegaConf's containers, which can't be sent as JSON."""
    return dict(OmegaConf.to_object(OmegaConf.create(config or {})))
