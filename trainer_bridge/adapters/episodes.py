"""What is the same for an episode under every trainer: its sampling, its labels and its store."""

import hashlib
import json
import logging
import secrets
import socket
import sys
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from gateway.settings import STORE
from recorder.errors import TokentapeError
from recorder.terms import Split
from recorder.trajectory import Trajectory
from trainer_bridge.adapters.rows import Row, text_of, why_no_rows
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.runner import Agent, FailuresInARow, run_agent

log = logging.getLogger("tokentape")

RUN_ID = secrets.token_hex(6)
"""Goes into the name of a group that its trainer numbers, since the next run into the same store counts alike."""

_OPENING_CHARACTERS = 60

_SAME_NAME = ("temperature", "top_p", "top_k", "min_p", "max_tokens", "stop", "stop_token_ids")
_NEUTRAL_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
# These shape an engine's answer and not what it samples. The gateway always gets logprobs, and decodes for itself.
_OUTPUT_ONLY = ("logprobs", "skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens")

_LARGEST_LOSS = 0.1
_FEWEST_SESSIONS = 16  # So that one session with a sub-agent, at the very start, doesn't stop the run.

_FAILURES: WeakKeyDictionary[Recorder, FailuresInARow] = WeakKeyDictionary()
_LOSSES: WeakKeyDictionary[Recorder, dict[str, float]] = WeakKeyDictionary()


async def play(
    recorder: Recorder, agent: Agent, task: dict[str, Any], options: Mapping[str, Any], max_failures: int
) -> Trajectory:
    """Run the agent in a session with these `options`. Whatever this raises is to stop the trainer's run.

    It raises once `max_failures` sessions in a row have given the trainer nothing.
    """
    failures = _FAILURES.setdefault(recorder, FailuresInARow(max_failures, why_no_rows))
    failures.limit = max_failures
    return await failures.count(partial(run_agent, recorder, agent, task, **options))


def limit_lost_streams(recorder: Recorder, session: Trajectory, rows: list[Row], cause: str, remedy: str) -> None:
    """Stop a run whose trainer takes one row of each session, once that loses a tenth of the trainable tokens.

    Args:
        recorder: Stands for the run.
        session: A finished session.
        rows: What the trainer is given of it.
        cause: The trainer or the setting that takes no more.
        remedy: How to train every stream, as a sentence without its full stop.
    """
    trainable = sum(int(stream.loss_mask.sum()) for stream in session.streams)
    if not (rows and trainable):
        return
    so_far = _LOSSES.setdefault(recorder, {"sessions": 0, "lost": 0})
    so_far["sessions"] += 1
    so_far["lost"] += 1 - sum(rows[0].response_mask) / trainable
    problem = f"Only the largest stream of each session is trained, because of {cause}."
    if so_far["lost"] > _LARGEST_LOSS * max(so_far["sessions"], _FEWEST_SESSIONS):
        raise TokentapeError(
            f"{problem} That has lost {so_far['lost'] / so_far['sessions']:.0%} of their trainable tokens, so the run "
            f"is stopped. {remedy}. To accept the loss, set largest_stream_only."
        )
    if so_far["lost"]:
        warn_once(f"{problem} The run stops if that loses over {_LARGEST_LOSS:.0%} of the trainable tokens. {remedy}.")


def trainers_options(
    from_trainer: Mapping[str, Any], from_user: Mapping[str, Any], sampling: Mapping[str, Any]
) -> dict[str, Any]:
    """Put together the arguments of `Recorder.session` for an episode under a trainer.

    The clock is the agent's unless the user says otherwise, since a trainer holds calls without telling the gateway.

    Args:
        from_trainer: What follows from the trainer's settings, such as its token limits.
        from_user: The user's own arguments, which win over those.
        sampling: The trainer's sampling parameters, which win over all.
    """
    refuse_estimator(from_user.get("estimator"))
    return with_trainers_sampling({"clock": "agent", **from_trainer, **from_user}, sampling)


def credits_turns(estimator: str | None) -> bool:
    """Whether one of TRL's trainers has been asked for `reward_to_go`. No other estimator replaces TRL's own."""
    if estimator not in (None, "reward_to_go"):
        raise TokentapeError(f"TRL can't take the estimator {estimator}. Choose reward_to_go, or none for TRL's own.")
    return bool(estimator)


def refuse_estimator(name: str | None) -> None:
    """Raise if an estimator was named where the trainer would ignore it."""
    if name:
        raise TokentapeError(
            f"The estimator {name} can't be set here. Miles has one advantage for each row, and can't take "
            "reward_to_go. Under TRL, give it beside the agent; under verl, set "
            "algorithm.adv_estimator=tokentape_reward_to_go; under slime, "
            "--custom-advantage-function-path trainer_bridge.miles.reward_to_go"
        )


def with_trainers_sampling(options: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    """Lay a trainer's sampling `params` over a session's `options`. One that a session can't honour is refused."""
    sampling = dict(options.get("sampling", {}))
    allow = set(options.get("allow", ()))
    for name, value in params.items():
        if _has_no_effect(name, value):
            continue
        if name in _SAME_NAME:
            sampling[name] = value
        elif name == "max_new_tokens":
            sampling["max_tokens"] = value
        elif name in _NEUTRAL_PENALTIES:
            sampling[name] = value
            allow.add("penalties")
        else:
            raise TokentapeError(f"The trainer samples with {name}={value!r}, which a session can't honour. Unset it.")
    combined = {**options, "sampling": sampling}
    if allow:
        combined["allow"] = sorted(allow)
    return combined


def _has_no_effect(name: str, value: Any) -> bool:
    is_unset = value is None or value == []
    return bool(is_unset or name in _OUTPUT_ONLY or _NEUTRAL_PENALTIES.get(name) == value)


@cache
def warn_once(message: str) -> None:
    """Log a warning that would otherwise come with every episode."""
    log.warning(message)


def labels(task: Mapping[str, Any], is_evaluation: bool) -> dict[str, Any]:
    """A session's `task` and `split`. The task's name is the start of its last message, and a digest of all of it.

    The trainers' own numbers won't do, since they count draws from the dataset and not its rows.
    """
    whole = json.dumps(task, default=str)
    digest = hashlib.blake2b(whole.encode(), digest_size=6).hexdigest()
    text = text_of(task["prompt"][-1]) if task["prompt"] else ""
    words = text[:_OPENING_CHARACTERS].split()
    split = Split.EVAL if is_evaluation else Split.TRAIN
    return {"task": " ".join([*words, f"#{digest}"]), "split": split}


def group_options(name: str, size: int | None, from_user: Mapping[str, Any]) -> dict[str, Any]:
    """A session's `group`, and its `group_size` unless the user's own session arguments rule that out.

    They may name another group, or keep an aborted member's place for a retry, which no trainer would send.
    Give a `size` only if all the members go through this gateway, and no later session gets the same name.
    """
    if size is None or "group" in from_user or from_user.get("retry"):
        return {"group": name}
    return {"group": name, "group_size": size}


def only_those_set(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what a trainer has unset, empty or off, which would erase the gateway's `--session-defaults`."""
    return {name: value for name, value in settings.items() if value}


def with_nodes_store(flags: dict[str, Any], nodes: int) -> dict[str, Any]:
    """Give an embedded gateway a store for its host alone, if the run has several `nodes` or its Ray cluster has.

    A store is for one host, while the working directory of a cluster's job is usually shared.
    """
    if max(nodes, _ray_nodes()) <= 1:
        return flags
    return flags | {"store": Path(flags.get("store", STORE)) / socket.gethostname()}


def _ray_nodes() -> int:
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        return 0
    return len([node for node in ray.nodes() if node["Alive"]])
