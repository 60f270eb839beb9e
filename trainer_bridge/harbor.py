"""Harbor's tasks, agents and environments as one agent function. It needs the `harbor` extra, and Python 3.12.

agent = harbor_agent("terminus-2", config={"environment": {"type": "docker"}})
groups = await collect_groups(recorder, agent, harbor_tasks("tasks"), group_size=8)
"""

import copy
import json
import math
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harbor.agents.factory import AgentFactory
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.environments.factory import EnvironmentFactory
from harbor.models.task.task import Task
from harbor.models.trial.config import AgentConfig, TrialConfig
from harbor.trial.errors import AgentTimeoutError
from harbor.trial.trial import Trial
from harbor.verifier.verifier import Verifier, VerifierOutputParseError
from pydantic import ValidationError

from gateway.options import explain
from recorder.errors import TokentapeError
from trainer_bridge.adapters.harness_settings import harbor_agent_told
from trainer_bridge.client.episode import Session, episode_of
from trainer_bridge.client.runner import Agent

__all__ = ["POLICY_ERRORS", "harbor_agent", "harbor_tasks"]

POLICY_ERRORS = (
    "AgentTimeoutError",
    "NonZeroAgentExitCodeError",
    "ContextWindowExceededError",
    "ContextLengthExceededError",
    "OutputTokenExceededError",
    "OutputLengthExceededError",
    "AgentSafetyRefusalError",
)
"""The exceptions of a trial that are the policy's doing. Harbor itself takes any that it doesn't know for one."""

_UNCLEAR_ERRORS = {"BadRequestError", *(pattern.exception.__name__ for pattern in BaseInstalledAgent.ERROR_PATTERNS)}
"""These may be either's doing, so the gateway decides. A session's limit on turns is a 400. And Harbor names a failed
agent's error by searching its output, where the policy's own commands may have printed "Connection refused"."""

_DEFAULT_AGENT = "terminus-2"
_KEY_VARIABLE = "TOKENTAPE_API_KEY"
_ANTHROPIC = "anthropic_messages"
_API_FORMATS = ("openai_chat_completions", "openai_responses", _ANTHROPIC)
_SET_FOR_EACH_TRIAL = ("task", "trial_name")
_STAND_IN = Session("check", "http://127.0.0.1/v1", "check", context_length=32_768)
"""Fills the session's place while the settings are checked. Nothing is sent to it."""


def harbor_tasks(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """List Harbor's tasks as rows of a dataset. A task that Harbor can't load is an error.

    A row's `id` is the name of the task's folder, and its `label` is that folder's full path. Its `prompt` holds only
    the name, since trainers need one, and Harbor's agent makes its own.

    Args:
        folder: A folder of tasks, or one task.
    """
    root = Path(folder).resolve()
    if (root / "task.toml").exists():
        paths = [root]
    else:
        marks = [*root.glob("*/task.toml"), *root.glob("*/instruction.md")]
        paths = sorted({mark.parent for mark in marks})
    if not paths:
        raise TokentapeError(f"{root} has no Harbor task: no task.toml in it, or in a folder directly below it.")
    rows = []
    for path in paths:
        try:
            Task(path)
        except (OSError, ValueError, RuntimeError) as error:
            raise TokentapeError(f"Harbor can't load the task {path}: {error}") from None
        rows.append({"id": path.name, "prompt": [{"role": "user", "content": path.name}], "label": str(path)})
    return rows


def harbor_agent(
    agent: str | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    reward: str | None = None,
    policy_errors: Collection[str] = POLICY_ERRORS,
) -> Agent:
    """Make an agent function that runs one Harbor trial against its session. The task's `label` is the task's folder.

    The verifier's rewards become the session's `rewards`. A trial that ended on one of `policy_errors` is truncated,
    and scored by its verifier. So is one with an API error, if the gateway saw that the policy brought it about. Any
    other exception aborts the session, and so does a verifier that gave no reward. A session's `time_limit` caps the
    agent's timeout in each step, and so isn't charged for the sandbox's start or the verifier.

    Args:
        agent: The name of one of Harbor's agents, or `module:Class`. By default it is the config's, or terminus-2.
        config: Fields of Harbor's `TrialConfig`, such as `agent`, `environment` and `trials_dir`. The task, the trial's
            name and the agent's address and key are set for each trial. So is its context length, unless you set it.
        reward: Which of the verifier's rewards is trained. By default it is the one named `reward`, or the only one.
        policy_errors: The names of the exceptions that are the policy's doing.
    """
    if isinstance(policy_errors, str):
        raise TokentapeError(f"policy_errors is a list of names, such as [{policy_errors!r}].")
    try:
        settings = _settings(agent, config or {})
        _check(_trial_config(settings, _STAND_IN, Path("task")))
    except ValidationError as error:
        raise TokentapeError(f"Harbor's config can't be used: {explain(error.errors())}") from None
    except (ValueError, TypeError, ImportError, OSError, RuntimeError, SystemExit) as error:  # Without Docker it exits.
        raise TokentapeError(f"Harbor can't run with these settings: {error}") from None
    return _HarborAgent(settings, reward, frozenset(policy_errors))


@dataclass(frozen=True, slots=True)
class _HarborAgent:
    settings: dict[str, Any]
    reward: str | None
    policy_errors: frozenset[str]

    async def __call__(self, session: Session, task: Mapping[str, Any]) -> None:
        if not task.get("label"):
            raise TokentapeError("A task's label has to be its Harbor folder, as in the rows of harbor_tasks.")
        config = _trial_config(self.settings, session, Path(task["label"]))
        session.metadata["log_folder"] = str((config.trials_dir / config.trial_name).absolute())
        time_limit = episode_of(session).hand_over_time_limit()
        try:
            trial = await Trial.create(config)
            _time_the_agent_by(session, trial, time_limit)
            result = await trial.run()
        except Exception as error:
            # Raised on, it would be taken for the policy's doing if the last reply happened to be cut or malformed.
            session.abort(f"{type(error).__name__}: {error}")
            return
        self._score(session, result)

    def _score(self, session: Session, result: Any) -> None:
        exceptions = result.recorded_exceptions()
        # Harbor keeps only a phase's first exception. So a verifier that fails after a timeout shows only by its
        # lack of a result, and over several steps Harbor would average the others.
        is_verified = all(part.verifier_result and part.verifier_result.rewards for part in _scored_parts(result))
        faults = [each for each in exceptions if each.exception_type not in self.policy_errors]
        certain_faults = [each for each in faults if each.exception_type not in _UNCLEAR_ERRORS]
        if certain_faults:
            session.abort(_described(certain_faults[0]))
        elif not is_verified:
            cause = f", after {_described(exceptions[-1])}" if exceptions else ""
            session.abort(f"the verifier gave no reward{cause}")
        else:
            self._set_rewards(session, result.verifier_result.rewards)
            if faults:
                episode_of(session).leave_to_gateway(_described(faults[0]))
            elif exceptions:
                session.truncate(exceptions[0].exception_type)

    def _set_rewards(self, session: Session, rewards: dict[str, float]) -> None:
        session.rewards.update(rewards)
        name = self.reward
        if name is None:
            name = next(iter(rewards)) if len(rewards) == 1 else "reward"
        if name in rewards:
            session.reward = rewards[name]
        else:
            session.abort(
                f"the verifier gave {', '.join(sorted(rewards))}, and no {name}. "
                "Name the one to train, with --harbor-reward or reward="
            )


def _scored_parts(result: Any) -> list[Any]:
    return [result, *(result.step_results or [])]


def _described(exception: Any) -> str:
    return f"{exception.exception_type}: {exception.exception_message}"


def _time_the_agent_by(session: Session, trial: Any, time_limit: float | None) -> None:
    """Measure the agent's timeout on the session's clock. Harbor's own would charge it for pauses and outages."""
    episode = episode_of(session)
    run_phase = trial._run_agent_phase

    async def timed_phase(*, timeout_sec: float | None, **arguments: Any) -> None:
        timeout_sec = min((each for each in (timeout_sec, time_limit) if each is not None), default=None)
        episode.agents_turns.clear()  # A task may have several steps, each with a phase.
        try:
            is_in_time = await episode.ends_in_time(run_phase(timeout_sec=None, **arguments), timeout_sec)
        except AgentTimeoutError as error:
            # Harbor gives this name to any TimeoutError in the phase, such as that of a sandbox's connection.
            raise error.__cause__ or error from None
        finally:
            await episode.note_agents_end()
        if not is_in_time:
            raise AgentTimeoutError(f"The agent has used its {timeout_sec:g} seconds.")

    trial._run_agent_phase = timed_phase


def _rewards_with_gaps(verifier: Any, parse: Any = Verifier._parse_reward_json) -> Any:
    """Harbor refuses a whole file for one value that is NaN or null. Only the trained reward has to be a number."""
    try:
        return parse(verifier)
    except VerifierOutputParseError as error:
        if error.__cause__:  # It isn't JSON.
            raise
        rewards = json.loads(verifier.trial_paths.reward_json_path.read_text())
        return {name: value if isinstance(value, int | float) else math.nan for name, value in rewards.items()}


Verifier._parse_reward_json = _rewards_with_gaps


def _settings(agent: str | None, config: Mapping[str, Any]) -> dict[str, Any]:
    """The user's fields, with an agent, and with an API that both it and the gateway speak."""
    settings = copy.deepcopy(dict(config))
    for name in _SET_FOR_EACH_TRIAL:
        if name in settings:
            raise TokentapeError(f"Harbor's config can't have a {name}, since each trial gets its own.")
    if not isinstance(settings.get("agent", {}), Mapping):
        raise TokentapeError('The agent in Harbor\'s config has to be an object, such as {"name": "terminus-2"}.')
    of_agent = dict(settings.get("agent", {}))
    settings["agent"] = of_agent
    if agent:
        of_agent["name"] = agent
    elif not of_agent.get("import_path"):
        of_agent.setdefault("name", _DEFAULT_AGENT)
    checked = TrialConfig.model_validate(settings | {"task": {"path": "task"}}, extra="forbid")
    if checked.verifier.disable:
        raise TokentapeError("Harbor's verifier is disabled, so no session would get a reward.")
    graded = {name: {"should_grade": True} for name in _UNCLEAR_ERRORS}
    settings["override_error_policy"] = graded | settings.get("override_error_policy", {})
    of_agent["model_api_format"] = _api_format(checked.agent)
    provider = "anthropic" if of_agent["model_api_format"] == _ANTHROPIC else "openai"
    of_agent.setdefault("model_name", f"{provider}/policy")
    return settings


def _api_format(agent: Any) -> str:
    agent_class = AgentFactory.get_agent_class_from_config(agent)
    spoken = getattr(agent_class.MODEL_CONNECTION, "supported_api_formats", None) or []
    if agent.model_api_format:
        spoken = [agent.model_api_format]
    for api_format in _API_FORMATS:
        if api_format in spoken:
            return api_format
    raise TokentapeError(
        f"Harbor's agent {agent.name or agent.import_path} can't be pointed at a session. "
        f"It would have to support one of: {', '.join(_API_FORMATS)}."
    )


def _trial_config(settings: dict[str, Any], session: Session, task: Path) -> Any:
    settings = copy.deepcopy(settings)
    if session.context_length:
        settings["agent"] = _with_context_length(settings["agent"], session.context_length)
    agent = settings["agent"]
    agent["base_url"] = session.base_url
    if agent["model_api_format"] == _ANTHROPIC:
        agent["base_url"] = session.base_url.removesuffix("/v1")
    agent["model_api_key_name"] = _KEY_VARIABLE
    agent["env"] = {**agent.get("env", {}), _KEY_VARIABLE: session.api_key}
    name = f"{task.name[:32]}__{session.id}"
    return TrialConfig.model_validate(settings | {"task": {"path": task}, "trial_name": name})


def _with_context_length(agent: dict[str, Any], length: int) -> dict[str, Any]:
    agent_class = AgentFactory.get_agent_class_from_config(AgentConfig.model_validate(agent))
    own_config = agent.get("kwargs", {}).get("config")
    if agent_class.name() == "codex" and isinstance(own_config, str | Path):
        agent["kwargs"]["config"] = tomllib.loads(Path(own_config).read_text())
    options = agent_class.options_model.model_fields if agent_class.options_model else ()
    return harbor_agent_told(agent, agent_class.name(), options, length)


def _check(config: Any) -> None:
    """Harbor's own checks of an agent's options, and of an environment's programs and credentials."""
    AgentFactory.run_preflight(config.agent)
    environment = config.environment
    EnvironmentFactory.run_preflight(environment.type, environment.import_path, environment.kwargs)
