"""What is the same for an episode under every trainer: its labels, its store, and when failures end the run."""

import hashlib
import json
import logging
import secrets
import socket
import sys
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from gateway.settings import STORE
from recorder.errors import TokentapeError
from recorder.terms import Split
from recorder.trajectory import Trajectory
from trainer_bridge.adapters.images import text_of
from trainer_bridge.adapters.rows import why_no_rows
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.rollouts import Agent, run_agent

log = logging.getLogger("tokentape")

RUN_ID = secrets.token_hex(6)
"""Goes into the name of a group that its trainer numbers, since the next run into the same store counts alike."""

_FEWEST_FAILURES = 32
_FAILED_GROUPS = 8
_OPENING_CHARACTERS = 60


class _Failures:
    """The sessions of one Recorder that didn't count, numbered in the order in which they began.

    Failures are quick, so in the order of their ends even a few among thousands would all come first.
    """

    def __init__(self) -> None:
        self._begun = 0
        self._causes: dict[int, str] = {}
        self._verdict: str | None = None

    def begin(self) -> int:
        """Give the next session its number, unless the run is over."""
        if self._verdict:
            raise TokentapeError(self._verdict)
        self._begun += 1
        return self._begun

    def add(self, number: int, cause: str, limit: int) -> None:
        """Note that a session failed, and raise if that makes `limit` in a row."""
        self._causes[number] = cause
        first = number
        while first - 1 in self._causes:
            first -= 1
        causes: list[str] = []
        while first + len(causes) in self._causes:
            causes.append(self._causes[first + len(causes)])
        if len(causes) >= limit and not self._verdict:
            self._verdict = (
                f"{limit} sessions in a row were left out, so the run is stopped. {commonest_cause(causes)} "
                "To let more fail, set max_failures_in_a_row."
            )
        if self._verdict:
            raise TokentapeError(self._verdict)


_FAILURES: WeakKeyDictionary[Recorder, _Failures] = WeakKeyDictionary()


async def play(
    recorder: Recorder, agent: Agent, task: dict[str, Any], options: Mapping[str, Any], max_failures: int
) -> Trajectory:
    """Run the agent in a session with these `options`. Whatever this raises is to stop the trainer's run.

    It raises once `max_failures` sessions in a row have given the trainer nothing.
    """
    failures = _FAILURES.setdefault(recorder, _Failures())
    number = failures.begin()
    session = await run_agent(recorder, agent, task, **options)
    if cause := why_no_rows(session):
        failures.add(number, cause, max_failures)
    return session


def failure_limit(chosen: Any, group_size: int) -> int:
    """The `max_failures_in_a_row` that the user has `chosen`, or else one that a few broken tasks don't reach."""
    if chosen is None:
        return max(_FEWEST_FAILURES, _FAILED_GROUPS * group_size)
    if not isinstance(chosen, int) or chosen < 1:
        raise TokentapeError(f"max_failures_in_a_row has to be a whole number of at least 1, and is {chosen!r}.")
    return chosen


def commonest_cause(causes: list[str]) -> str:
    """A sentence for an error, about why sessions were left out."""
    cause, times = Counter(causes).most_common(1)[0]
    return f"The commonest cause, {times} times, is: {cause}. The log has the details."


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
