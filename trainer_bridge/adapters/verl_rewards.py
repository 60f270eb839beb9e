"""A session's named rewards as verl's `reward_extra_info`, which it logs in validation and filters groups on."""

import statistics
from collections.abc import Sequence
from typing import Any

from recorder.errors import TokentapeError
from recorder.terms import Outcome
from trainer_bridge.adapters import episodes
from trainer_bridge.adapters.rows import Played, means_by_name

_UNLISTED_NAMES = (
    "verl's legacy trainer needs the same figures of every session, so named rewards reach it only if they are listed. "
    "Set `reward_names` beside `agent` in the agent loop's YAML file."
)


def check_names(names: Any) -> None:
    """Raise unless the YAML file's `reward_names` is absent, or a list of names."""
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if names is not None and not (is_list and all(isinstance(name, str) for name in names)):
        raise TokentapeError(f"reward_names has to be a list of names, such as [acc, format], and is {names!r}.")


def named_rewards(sessions: Sequence[Played], names: Sequence[str] | None, is_v1: bool) -> dict[str, float | None]:
    """The mean over `sessions` of each of the listed `names`, or None if all lack it. Without a list, V1 gets all."""
    given = means_by_name(each.session.rewards for each in sessions)
    if "acc" in given:  # verl takes a session that counts and lacks this one for a wrong answer.
        given["acc"] = statistics.mean(each.session.rewards.get("acc", 0.0) for each in sessions)
    if names is None and given and not is_v1:
        episodes.warn_once(_UNLISTED_NAMES)
    if names is None:
        names = list(given) if is_v1 else []
    # verl keeps its own figure under `reward`, and would mix a second one into it.
    return {"named_reward" if name == "reward" else name: given.get(name) for name in names}


def filtered_figure(metric: str, sessions: Sequence[Played], reward: float) -> float:
    """The named reward that groups are filtered on. A session may lack it, as one does that ran out of time."""
    given = means_by_name(each.session.rewards for each in sessions)
    if metric in given:
        return given[metric]
    if any(each.session.outcome is Outcome.COMPLETED for each in sessions):
        episodes.warn_once(
            f"algorithm.filter_groups.metric is {metric!r}, and the agent gave a session no reward of that name. "
            "Such sessions are filtered by their `reward`."
        )
    return reward
