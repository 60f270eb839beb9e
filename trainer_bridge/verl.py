"""verl's agent loop. Register it in the YAML file that `rollout.agent.agent_loop_config_path` names:

- name: tokentape
  _target_: trainer_bridge.verl.AgentLoop
  agent: my_module:agent
"""

import asyncio
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput

from gateway.templates.files import load_expert_shape
from recorder.errors import TokentapeError
from recorder.lazy import resolve
from recorder.terms import Outcome
from recorder.threads import gather_or_cancel
from recorder.trajectory import Trajectory
from recorder.turn import version_number
from trainer_bridge.adapters import episodes, verl_worker
from trainer_bridge.adapters.rows import Row, placeholder, rows_of, summary_of, why_no_rows
from trainer_bridge.adapters.verl_backend import VerlServers, calls_ended
from trainer_bridge.client.recorder import Recorder, loop_recorder
from trainer_bridge.client.runner import failure_limit

__all__ = ["AgentLoop"]

_FLOAT32_BITS = 24
_FURTHER_ROWS = (
    "A session has several streams, and each is a row. verl's mini-batches have a fixed number of rows, so it may take "
    "more optimizer steps than with one row a session. To keep their number, and leave the other streams untrained, "
    "set `largest_stream_only: true` beside `agent` in the agent loop's YAML file."
)


@dataclass(frozen=True, slots=True)
class _Played:
    """A finished session, the rows that it trains, and how many seconds it took. Without rows it doesn't count."""

    session: Trajectory
    rows: list[Row]
    seconds: float


@dataclass(slots=True)
class _Peers:
    """The members of a running group. verl starts them together on one loop, so all enter before the first one plays.

    `coming` has what each member played, or None if that raised. `together` is how many had entered by then.
    """

    coming: list[asyncio.Future[_Played | None]] = field(default_factory=list)
    together: int = 0

    async def ended(self) -> list[_Played | None]:
        await asyncio.wait(self.coming)
        return [member.result() for member in self.coming]


_RUNNING: dict[str, _Peers] = {}


class AgentLoop:
    """Runs an agent on one of verl's samples, and returns the session as verl's rows. verl builds one for each sample.

    Under V1, further streams are rows that are tagged as padding: they are trained, and enter no logged mean. A group
    in which nothing counts fails, so that verl refills it. A lone survivor gets a masked twin, which makes its
    advantage 0; with `use_kl_in_reward` its group fails instead. Where verl needs a row for an aborted session, a
    masked one carries the mean reward of the others, and `tokentape_left_out` gives their share.

    A version is verl's step. The named reward `acc` becomes its `val-core` metric, in which V1 takes a missing one for
    0, and `reward` becomes `named_reward`. verl can't abort one call, so a session that is cut waits for its last.

    Args:
        trainer_config: verl's configuration, which verl passes.
        server_manager: verl's client for its rollout servers, which verl passes.
        tokenizer: The model's tokenizer, which verl passes.
        agent: From the YAML file: the agent function, as `module:function`.
        session: From the YAML file: arguments for `Recorder.session`, such as `time_limit`.
        max_failures_in_a_row: From the YAML file: how many of a worker's sessions in a row, by being left out, stop the
            run. By default, those of 8 groups and at least 32.
        largest_stream_only: From the YAML file: whether to train only a session's stream with the most trainable
            tokens. Under V1 no further row then adds an optimizer step, and the legacy trainer isn't stopped.
        processor: The processor of a vision model, which verl passes.
        reward_names: From the YAML file: the named rewards that verl gets. By default the V1 trainer gets all, and the
            legacy trainer none.
    """

    def __init__(
        self,
        trainer_config: Any,
        server_manager: Any,
        tokenizer: Any,
        agent: str = "",
        session: Mapping[str, Any] | None = None,
        max_failures_in_a_row: int | None = None,
        largest_stream_only: bool = False,
        processor: Any = None,
        reward_names: Sequence[str] | None = None,
        **others: Any,
    ) -> None:
        # Nothing is checked before `run`, since the V1 trainer would swallow what is raised here.
        self._config = trainer_config.config
        self._rollout = self._config.actor_rollout_ref.rollout
        self._server_manager = server_manager
        self._tokenizer = tokenizer
        self._processor = processor
        self._agent_name = agent
        self._session_options = session
        self._estimator = others.get("estimator")
        self._max_failures = max_failures_in_a_row
        self._largest_stream_only = largest_stream_only
        self._reward_names = reward_names
        self._caller = verl_worker.find_caller()
        self._is_validation = self._caller.is_validation
        self._is_v1 = False

    @property
    def _trains_fully_async(self) -> bool:
        """Whether the sample's whole group is in this worker, under a uid that is a mere count of the run's prompts."""
        return verl_worker.is_fully_async(self._config) and not self._is_validation

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        """Play one episode. The V1 trainer gets a list with an output for each stream, and the legacy trainer one.

        An agent's failure costs only its session. Any other error stops the run.

        Args:
            sampling_params: verl's sampling, which becomes the session's.
            **row: The dataset's row, and what verl adds to it. Only the V1 trainer adds a `session_id`.
        """
        self._is_v1 = "session_id" in row
        if self._is_v1:
            return await self._run_v1(sampling_params, row)
        try:
            return await self._run_legacy(sampling_params, row)
        except Exception as error:
            if self._trains_fully_async:
                verl_worker.stop_fully_async(error)
            raise

    async def _run_legacy(self, sampling_params: dict[str, Any], sample: dict[str, Any]) -> Any:
        batch = "validation" if self._is_validation else "training"
        if self._trains_fully_async:
            batch = sample["uid"]
        played, peers = await self._play_with_peers(batch, sampling_params, sample)
        dispatch_step = max(self._caller.step - 1, 0)
        if played.rows:
            return self._output(played.rows[0], played, _reward(played), dispatch_step, [played])

        # Every row enters the means that verl logs, so a placeholder gets the mean of the worker's others.
        counted = [peer for peer in await peers.ended() if peer and peer.rows]
        stand_in = statistics.mean(map(_reward, counted)) if counted else 0.0
        return self._output(self._placeholder(), played, stand_in, max(_steps(counted), default=dispatch_step), [])

    async def _run_v1(self, sampling_params: dict[str, Any], sample: dict[str, Any]) -> list[Any]:
        uid = sample["uid"]
        played, peers = await self._play_with_peers(uid, sampling_params, sample)
        ended = await peers.ended()
        counted = [peer for peer in ended if peer and peer.rows]
        rewards = list(map(_reward, counted))
        if not rewards:  # verl refills a group that failed, but not one that is merely empty.
            raise TokentapeError(f"No session of group {uid} counts. This one: {why_no_rows(played.session)}.")
        dispatch_step = int(sample["global_steps"]) - 1

        # verl would give a lone survivor its raw reward as an advantage. A twin with the same reward makes that 0.
        needs_twin = len(counted) == 1 and len(ended) > 1 and not self._is_validation
        if needs_twin and self._config.algorithm.get("use_kl_in_reward"):  # The penalty would set the two apart.
            raise TokentapeError(f"Only one session of group {uid} counts, and it has nothing to be compared with.")
        is_twin = needs_twin and played is next(peer for peer in ended if peer is not counted[0])
        if is_twin:
            await verl_worker.mark_as_padding(uid, sample["session_id"], row=0)
        if not played.rows:
            if is_twin or self._is_validation:  # verl leaves a group that lacks a row out of its `mean@n`.
                return [self._output(self._placeholder(), played, statistics.mean(rewards), dispatch_step, counted)]
            return []

        reward = _reward(played)
        if not self._is_validation:
            if len(rewards) > 2 and len(set(map(np.float32, rewards))) == 1:
                reward = _with_exact_mean(rewards[0], len(rewards))
            for further_row in range(1, len(played.rows)):  # They are trained, but the session enters a mean once.
                episodes.warn_once(_FURTHER_ROWS)
                await verl_worker.mark_as_padding(uid, sample["session_id"], further_row)
        outputs = [self._output(row, played, reward, dispatch_step, [played]) for row in played.rows]
        await gather_or_cancel([self._caller.ask_teacher(output, sample) for output in outputs[:-1]])
        return outputs

    async def _play_with_peers(
        self, group: str, sampling_params: dict[str, Any], sample: dict[str, Any]
    ) -> tuple[_Played, _Peers]:
        """Play, and give all who were started under the same `group`, this one included."""
        own_end = asyncio.Future[_Played | None]()
        peers = _RUNNING.setdefault(group, _Peers())
        peers.coming.append(own_end)
        played = None
        try:
            await asyncio.sleep(0)  # The others were started together with this one, and now enter too.
            peers.together = peers.together or len(peers.coming)
            played = await self._play(sampling_params, sample, peers.together)
        except Exception as error:
            if self._is_v1:
                await verl_worker.stop_v1_trainer(error)
            raise
        finally:
            own_end.set_result(played)
            if _RUNNING.get(group) is peers:
                del _RUNNING[group]
        return played, peers

    async def _play(self, sampling_params: dict[str, Any], sample: dict[str, Any], peer_count: int) -> _Played:
        started = time.monotonic()
        verl_worker.check_config(self._config, self._is_v1, self._reward_names)
        episodes.refuse_estimator(self._estimator)
        agent = resolve(self._agent_name, "The agent loop's `agent`")
        largest_group = max(self._rollout.n, self._rollout.val_kwargs.n)
        max_failures = failure_limit(self._max_failures, largest_group)

        reward_model = sample.get("reward_model") or {}
        task = episodes.task_of(sample["raw_prompt"], reward_model.get("ground_truth"), sample.get("extra_info"))
        from_verl = {
            "max_response_tokens": self._rollout.response_length,
            "max_stream_tokens": self._rollout.prompt_length + self._rollout.response_length,
            "routed_experts": self._rollout.get("enable_rollout_routing_replay"),
            "template_args": verl_worker.plain_dict(self._config.data.get("apply_chat_template_kwargs")),
        }
        if "uid" in sample:
            from_verl["group"] = f"{episodes.RUN_ID}-{sample['uid']}" if self._trains_fully_async else sample["uid"]
            from_verl["group_size"] = self._declared_size(peer_count)
        from_user = verl_worker.plain_dict(self._session_options)
        options = episodes.session_options(task, from_verl, from_user, sampling_params, self._is_validation)

        start_gateway = partial(self._start_gateway, asyncio.get_running_loop())
        recorder = await loop_recorder(start_gateway, id(self._server_manager))
        session = await episodes.play(recorder, agent, task, options, max_failures)
        await calls_ended(session.id)
        only_one = self._largest_stream_only or not self._is_v1
        rows = rows_of(session, only_one=only_one, longest_prompt=self._rollout.prompt_length)
        if not (self._is_v1 or self._largest_stream_only or self._is_validation):
            remedy = "Use the V1 trainer, which takes every stream (trainer.use_v1=true)"
            episodes.limit_lost_streams(recorder, session, rows, "verl's legacy trainer", remedy)
        if any(row.stream.images for row in rows):
            verl_worker.check_images_can_be_trained(self._config, self._processor)
        return _Played(session, rows, time.monotonic() - started)

    def _declared_size(self, peer_count: int) -> int | None:
        """The size of a group, if all of it is in this worker, that is certain, and its name never comes again.

        verl tells no loop the size. A dataset may set its own, and a subclass that waits may enter late. So it is
        certain only if as many have entered together as the configuration says.
        """
        is_played_once_by_v1 = self._is_v1 and (self._is_validation or verl_worker.is_synchronous(self._config))
        if not (is_played_once_by_v1 or self._trains_fully_async):
            return None
        configured = self._rollout.val_kwargs.n if self._is_validation else self._rollout.n
        return peer_count if peer_count == configured else None

    def _start_gateway(self, loop: asyncio.AbstractEventLoop, flags: dict[str, Any]) -> Recorder:
        if self._config.actor_rollout_ref.model.get("custom_chat_template") and "chat_template" not in flags:
            raise TokentapeError("Save model.custom_chat_template to a file, and set TOKENTAPE_CHAT_TEMPLATE to it.")
        model = self._tokenizer.name_or_path
        caches = verl_worker.caches_for_each_worker(self._config)
        servers = VerlServers(self._server_manager, loop, self._rollout, model, caches)
        from_verl = {"model": model, "context_length": self._rollout.get("max_model_len")}
        nodes = verl_worker.node_count(self._config)
        return episodes.start_gateway(from_verl | {"own_engines": {"verl": servers}}, nodes, flags)

    def _placeholder(self) -> Row:
        expert_shape = None
        if self._rollout.get("enable_rollout_routing_replay"):
            expert_shape = load_expert_shape(self._tokenizer.name_or_path)
        return placeholder(self._tokenizer.eos_token_id, expert_shape)

    def _output(self, row: Row, played: _Played, reward: float, step: int, stands_for: Sequence[_Played]) -> Any:
        """Put `row` into verl's type.

        verl needs integer versions, so a row for which no server gave one gets `step`. Its named rewards are the means
        of the sessions that it `stands_for`, so that a placeholder moves no mean and shows a filter no spread.
        """
        steps = _steps([played])
        sessions = [each.session for each in stands_for]
        summary = summary_of(played.session, played.rows)
        shares = {
            "tokentape_left_out": float(not played.rows),
            "tokentape_truncated": float(played.session.outcome is Outcome.TRUNCATED),
            "tokentape_streams_left_out": float(summary["streams_left_out"]),
        }
        figures = verl_worker.named_rewards(sessions, self._reward_names, self._is_v1) | shares
        if not self._is_validation:
            verl_worker.add_filter_metric(figures, self._config, sessions, reward)
        credits_turns = self._config.algorithm.adv_estimator == verl_worker.REWARD_TO_GO
        return AgentLoopOutput(
            prompt_ids=row.prompt_ids,
            response_ids=row.response_ids,
            response_mask=row.response_mask,
            response_logprobs=row.logprobs,
            routed_experts=row.stream.replay.get("routed_experts"),
            reward_score=reward,
            num_turns=len(row.stream.turn_ids),
            metrics=AgentLoopMetrics(generate_sequences=played.seconds),
            extra_fields={
                "min_global_steps": min(steps, default=step),
                "max_global_steps": max(steps, default=step),
                "reward_extra_info": figures,
                "tokentape": summary,
                **({verl_worker.CREDIT: row.credit()} if credits_turns else {}),
            },
            **verl_worker.image_fields(row, self._processor),
        )


def _reward(played: _Played) -> float:
    return played.session.reward or 0.0


def _with_exact_mean(reward: float, count: int) -> float:
    """Round off a reward's last bits, so that `count` copies of it add up without error in float32.

    verl divides the error of a group's mean by 1e-6, which gives eight rewards of 0.7 an advantage of 0.056 each.
    """
    bits = _FLOAT32_BITS - (count - 1).bit_length()
    fraction, exponent = math.frexp(reward)
    return math.ldexp(round(math.ldexp(fraction, bits)), exponent - bits)


def _steps(sessions: list[_Played]) -> list[int]:
    """The steps whose weights may have sampled their rows. A span whose versions aren't integers adds none."""
    steps = []
    for span in (span for played in sessions for row in played.rows for span in row.stream.versions):
        oldest, newest = version_number(span.oldest), version_number(span.newest)
        if oldest is not None and newest is not None:
            steps += [oldest, newest]
    return steps
