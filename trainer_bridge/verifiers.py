"""An environment of verifiers, or one of its OpenEnv and NeMo Gym task sets, as an `Environment`.

It needs the `verifiers` extra.

    config = {"taskset": {"id": "gsm8k"}, "agent": {"runtime": {"type": "docker"}}}
    async with verifiers_environment(config) as environment:
        groups = await collect_groups(recorder, environment, group_size=8)
"""

import copy
import os
import statistics
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from pydantic import ValidationError
from verifiers.v1.clients import ModelContext, resolve_client
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.configs.select import SelectConfig
from verifiers.v1.interception.server import InterceptionServer
from verifiers.v1.runtimes.subprocess import SubprocessRuntime
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from gateway.options import explain
from recorder.errors import TokentapeError
from trainer_bridge.client.environments import Environment
from trainer_bridge.client.episode import TIME_LIMIT, Session, episode_of

__all__ = ["POLICY_ERRORS", "verifiers_environment"]

POLICY_ERRORS = ("non-object actions require exactly one required field", "code: VALIDATION_ERROR")
"""Parts of the error messages that are the policy's doing: OpenEnv's for a reply that is no valid action."""

_UNCLEAR_ERRORS = ("ProviderError", "HarnessError", "EnvError")
"""These may be either's doing, so the gateway decides."""

_POLICY = "policy"
_UNTRAINED = "untrained"
_LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "compaction_failed")
_SHARE_OF_A_TIMEOUT = 0.1

_clients: dict[str, Any] = {}
"""The client of each open session, by the variable that holds its key."""


@asynccontextmanager
async def verifiers_environment(
    config: Mapping[str, Any],
    *,
    name: str | None = None,
    select: Mapping[str, Any] | None = None,
    policy_errors: Collection[str] = POLICY_ERRORS,
    **settings: Any,
) -> AsyncIterator[Environment]:
    """Load an environment of verifiers, and keep its tool servers up while the block lasts.

    Each episode is one session. Its reward is that of verifiers' own evaluation: the weighted sum of a trace's rewards,
    and the mean if the policy has several traces. The named rewards and the metrics become the session's `rewards`.
    A role that isn't trainable, such as a simulated user, is a helper. Give it the name of a `--helper` as its `model`,
    or the policy's weights answer it.

    An episode that reached one of verifiers' limits is truncated, and scored. So is one that ended on one of
    `policy_errors`, or on a harness's error that the gateway saw the policy bring about. Any other error aborts it.

    Args:
        config: The `[env]` block of a verifiers config: the `taskset`, and each role with its `harness` and `runtime`.
        name: The environment's. By default it is verifiers' id for it.
        select: Which tasks to play, as in the `[select]` block, such as `{"limit": 100}`.
        policy_errors: Parts of the error messages that are the policy's doing.
        **settings: Arguments of `Environment`, such as `weight`, `epochs` and `time_limit`.
    """
    if isinstance(policy_errors, str):
        raise TokentapeError(f"policy_errors is a list of texts, such as [{policy_errors!r}].")
    try:
        env = load_environment(resolve_env_config(copy.deepcopy(dict(config))))
        tasks = env.taskset.select(SelectConfig.model_validate(select or {}))
    except ValidationError as error:
        raise TokentapeError(f"verifiers' config can't be used: {explain(error.errors())}") from None
    except (ValueError, TypeError, ImportError, AttributeError) as error:
        raise TokentapeError(f"verifiers can't load this environment: {error}") from None
    _keep_untrainable_roles_apart(env)
    settings = {"task": attrgetter("key"), **settings, "policy_models": [_POLICY]}
    environment = Environment(name or env.config.env_id, _Agent(env, tuple(policy_errors)), tasks, **settings)
    async with env.serving():
        yield environment


@dataclass(frozen=True, slots=True)
class _Agent:
    env: Any
    policy_errors: tuple[str, ...]

    async def __call__(self, session: Session, task: Any) -> None:
        if list(episode_of(session).options.get("policy_models") or ()) != [_POLICY]:
            raise TokentapeError(f'This agent needs policy_models=["{_POLICY}"], which its Environment sets.')

        def on_retry(_: object) -> None:
            session.abort("verifiers played a role again. Use the runner's retries instead")

        async with _reaching(session) as context:
            episode = await self.env.run_episode(task, context, on_discard=on_retry)
        traces = [trace for trace in episode.traces if trace.agent.trainable and trace.agent.config.model == _POLICY]
        errors = [*(trace.errors[-1] for trace in episode.traces if trace.errors and not trace.ok), *episode.errors]
        late = [trace for trace in episode.traces if trace.is_timeout]
        if faults := [error for error in errors if error.type not in _UNCLEAR_ERRORS and not self._is_policys(error)]:
            session.abort(_described(faults[0]))
        elif stages := [trace.stop_condition for trace in late if not await _used_its_time(session, trace, traces)]:
            session.abort(f"verifiers' {stages[0]}, which wasn't the policy's doing")
        elif not traces:
            session.abort(_described(errors[0]) if errors else "the policy had no role in the episode")
        else:
            session.reward = statistics.fmean(trace.reward for trace in traces)
            session.rewards.update(_named_rewards(traces))
            limits = [trace.stop_condition for trace in traces if trace.stop_condition in _LIMITS]
            if errors and not self._is_policys(errors[0]):
                episode_of(session).leave_to_gateway(_described(errors[0]))
            elif errors or late or limits:
                session.truncate(_described(errors[0]) if errors else TIME_LIMIT if late else limits[0])

    def _is_policys(self, error: Any) -> bool:
        return any(part in _described(error) for part in self.policy_errors)


def _described(error: Any) -> str:
    return f"{error.type}: {error.message}"


async def _used_its_time(session: Session, trace: Any, policys: list[Any]) -> bool:
    """verifiers goes by the wall's clock, so a pause or an outage may have used up the timeout."""
    if trace.stop_condition != "agent_timeout" or not any(trace is each for each in policys):
        return False
    seconds: float = trace.timing.agent.end - trace.timing.agent.start
    uncharged: float = (await episode_of(session).clock())["uncharged_seconds"]
    return uncharged < _SHARE_OF_A_TIMEOUT * seconds


def _named_rewards(traces: list[Any]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for trace in traces:
        scores = {name: reward and reward.score for name, reward in trace.rewards.items()}
        for name, value in (trace.metrics | scores).items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return {name: statistics.fmean(each) for name, each in values.items()}


def _keep_untrainable_roles_apart(env: Any) -> None:
    """An environment says only in its `setup` which roles aren't trained. They then ask for another model's name."""
    set_up = env.setup

    async def set_up_and_rename(agents: Any) -> None:
        await set_up(agents)
        for agent in (getattr(agents, role) for role in agent_config_fields(env.config)):
            if not agent.trainable and agent.ctx.model == _POLICY:
                agent.ctx = replace(agent.ctx, model=_UNTRAINED)

    env.setup = set_up_and_rename


@asynccontextmanager
async def _reaching(session: Session) -> AsyncIterator[Any]:
    """verifiers reads a key only from a variable. It keeps those with `API_KEY` in their names from its harnesses."""
    variable = f"TOKENTAPE_API_KEY_{session.id}"
    config = EvalClientConfig(base_url=session.base_url, api_key_var=variable)
    os.environ[variable] = session.api_key
    _clients[variable] = resolve_client(config)
    try:
        yield ModelContext(_POLICY, config)
    finally:
        del os.environ[variable]
        await _clients.pop(variable).close()


def _client_of_a_session(server: Any, config: Any, kept_client: Any = InterceptionServer._client) -> Any:
    """verifiers keeps a client for each address until it stops, and each session has an address of its own."""
    return _clients.get(config.api_key_var) or kept_client(server, config)


def _without_our_keys(runtime: Any, env: Any, own_env: Any = SubprocessRuntime.process_env) -> Any:
    """A harness on this machine inherits the other variables, and the policy could print the admin key."""
    ours = [name for name in os.environ if name.startswith("TOKENTAPE_") and "API_KEY" not in name]
    return dict.fromkeys((name for name in ours if "_KEY" in name), "") | own_env(runtime, env)


InterceptionServer._client = _client_of_a_session
SubprocessRuntime.process_env = _without_our_keys
