"""Runs an agent function in sessions."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from recorder.errors import TokentapeError
from recorder.trajectory import Trajectory
from trainer_bridge.client.control import NotFound
from trainer_bridge.client.episode import Session, has_trajectory, is_lost
from trainer_bridge.client.recorder import Recorder
from trainer_bridge.client.scores import Score, give_score

log = logging.getLogger("tokentape")

Agent = Callable[[Session, Any], Awaitable[Score]]
"""Plays a task in a session. It returns the reward or a mapping with its parts, or else sets them on the session."""

_SAME_NAME = ("temperature", "top_p", "top_k", "min_p", "max_tokens", "stop", "stop_token_ids")
_NEUTRAL_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
# These shape an engine's answer and not what it samples. The gateway always gets logprobs, and decodes for itself.
_OUTPUT_ONLY = ("logprobs", "skip_special_tokens", "no_stop_trim", "spaces_between_special_tokens")


class SessionLost(NotFound):
    """A session was deleted while it was played, or was lost with its replica's disk."""


async def run_agent(recorder: Recorder, agent: Agent, task: Any, /, **options: Any) -> Trajectory:
    """Play one task in a session of its own, and return the trajectory. `options` go to `Recorder.session`.

    What the agent raises is logged, and costs only that session. A gateway that refuses or is gone raises here.
    """
    session = None
    try:
        async with recorder.session(**options) as session:
            give_score(session, await agent(session, task))
    except Exception as error:
        if session and is_lost(session):
            raise _loss_of(session) from error
        if session is None or not has_trajectory(session):
            raise
        log.exception("Session %s is aborted, because its agent raised.", session.id)
    assert session
    if options.get("group") and not session.trajectory.group:
        raise _loss_of(session)  # A gateway without an admin key has opened another under its id, for a later request.
    return session.trajectory


def _loss_of(session: Session) -> SessionLost:
    return SessionLost(f"The gateway no longer has session {session.id}. It was deleted, or lost with its node.")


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
    return with_trainers_sampling({"clock": "agent", **from_trainer, **from_user}, sampling)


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
