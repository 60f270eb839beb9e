"""verl's agent loop. Register it in the YAML file that `rollout.agent.agent_loop_config_path` names:

- name: tokentape
  _target_: trainer_bridge.verl.AgentLoop
  agent: my_module:agent
"""

import asyncio
import contextlib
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
from trainer_bridge import verl_estimator
from trainer_bridge.adapters.rows import Row, placeholder, rows_of, summary_of, task_of
from trainer_bridge.adapters.verl_backend import VerlServers
from trainer_bridge.client.factory import loop_recorder
from trainer_bridge.client.names import resolve
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.rollouts import run_agent, with_trainers_sampling

__all__ = ["AgentLoop"]

_SURVIVAL: dict[str, list[asyncio.Future[float | None]]] = {}
"""By group, the reward of each member that counts. The V1 trainer starts a group's members together, on one loop."""


class AgentLoop:
    """verl builds one for each sample. `session` holds arguments for `Recorder.session`."""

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
        self._servers, self._tokenizer = server_manager, tokenizer
        self._agent = resolve(agent, "The agent loop's `agent`")
        self._session = _plain(session)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        is_v1 = "session_id" in row
        self._refuse_biased_settings(is_v1)
        return await (self._run_v1 if is_v1 else self._run_legacy)(sampling_params, row)

    async def _run_legacy(self, sampling_params: dict[str, Any], row: dict[str, Any]) -> Any:
        session, seconds = await self._play(sampling_params, row)
        rows = rows_of(session, only_one=True, longest_prompt=self._rollout.prompt_length)
        return _output(rows[0] if rows else self._placeholder(), session, rows, seconds, dispatched_at=None)

    async def _run_v1(self, sampling_params: dict[str, Any], row: dict[str, Any]) -> list[Any]:
        group, mine = _SURVIVAL.setdefault(row["uid"], []), asyncio.Future[float | None]()
        group.append(mine)
        rows: list[Row] = []
        try:
            session, seconds = await self._play(sampling_params, row)
            rows = rows_of(session, longest_prompt=self._rollout.prompt_length)
        finally:
            mine.set_result(session.reward if rows else None)
            _SURVIVAL.pop(row["uid"], None)
        rewards = [reward for member in group if (reward := await asyncio.shield(member)) is not None]
        if not rewards:  # verl refills a group that failed, but not one that is merely empty.
            raise TokentapeError(f"No session of group {row['uid']} counts. This one: {session.reason or 'no reward'}.")
        # verl gives a lone survivor its raw reward, and equal fractions their rounding error over 1e-6. A masked last
        # row makes a session's advantage 0.
        is_miscounted = len(rewards) == 1 < len(group) or (len(set(rewards)) == 1 < len(rewards) and rewards[0] % 1)
        padding = [self._placeholder()] if rows and is_miscounted else []
        return [_output(each, session, rows, seconds, int(row["global_steps"]) - 1) for each in rows + padding]

    async def _play(self, sampling_params: dict[str, Any], row: dict[str, Any]) -> tuple[Trajectory, float]:
        rollout, started = self._rollout, time.monotonic()
        own = {
            "group": row.get("uid"),
            "max_response_tokens": rollout.response_length,
            "max_stream_tokens": rollout.prompt_length + rollout.response_length,
            "routed_experts": bool(rollout.get("enable_rollout_routing_replay")),
            "template_args": _plain(self._config.data.get("apply_chat_template_kwargs")),
        }
        settings = with_trainers_sampling(own | self._session, sampling_params)
        recorder = await loop_recorder(partial(self._embedded, asyncio.get_running_loop()))
        task = task_of(row["raw_prompt"], (row.get("reward_model") or {}).get("ground_truth"), row.get("extra_info"))
        return await run_agent(recorder, self._agent, task, **settings), time.monotonic() - started

    def _embedded(self, loop: asyncio.AbstractEventLoop, flags: dict[str, Any]) -> Recorder:
        if self._config.actor_rollout_ref.model.get("custom_chat_template") and "chat_template" not in flags:
            raise TokentapeError("Save model.custom_chat_template to a file, and set TOKENTAPE_CHAT_TEMPLATE to it.")
        model = self._tokenizer.name_or_path
        return Recorder._embedded(
            {"model": model} | flags, {"verl": VerlServers(self._servers, loop, self._rollout, model)}
        )

    def _placeholder(self) -> Row:
        replays_routing = self._rollout.get("enable_rollout_routing_replay")
        shape = load_expert_shape(self._tokenizer.name_or_path) if replays_routing else None
        return placeholder(self._tokenizer.eos_token_id, shape)

    def _refuse_biased_settings(self, is_v1: bool) -> None:
        estimator, needed = self._config.algorithm.adv_estimator, "grpo" if is_v1 else verl_estimator.NAME
        if estimator != needed:
            bias = "counts each stream as a session" if is_v1 else "counts an aborted session as a reward of 0"
            raise TokentapeError(
                f"With trainer.use_v1={is_v1}, the estimator {estimator} {bias}. Set algorithm.adv_estimator={needed}."
            )
        if self._rollout.get("ignore_eos"):
            raise TokentapeError("A turn ends at its stop token. Set actor_rollout_ref.rollout.ignore_eos=False.")


def _output(row: Row, session: Trajectory, rows: list[Row], seconds: float, dispatched_at: int | None) -> Any:
    """verl needs integer versions. Where no server gave one, it gets that under which it dispatched the prompt."""
    steps, summary = [], summary_of(session, rows)
    for span in (span for each in rows for span in each.versions):
        with contextlib.suppress(ValueError):
            steps += [int(label or "") for label in span.between or (span.version,)]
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
            "min_global_steps": min(steps, default=dispatched_at),
            "max_global_steps": max(steps, default=dispatched_at),
            "reward_extra_info": shares,
            "tokentape": summary,
        },
    )


def _plain(settings: Any) -> dict[str, Any]:
    return dict(OmegaConf.to_object(OmegaConf.create(settings or {})))
