"""What an agent function may return: a number, or a mapping with a reward's parts."""

from collections.abc import Mapping
from typing import Any

from recorder.errors import TokentapeError
from trainer_bridge.client.episode import Session

Score = float | Mapping[str, Any] | None

_FIELDS = ("reward", "rewards", "turn_rewards", "untrained", "metadata")


def give_score(session: Session, score: Score) -> None:
    """Set on a session what its agent returned. What that leaves out stays as the agent has set it."""
    fields = score if isinstance(score, Mapping) else {"reward": score}
    for name, value in fields.items():
        if name not in _FIELDS:
            raise TokentapeError(
                f"The agent returned the field {name!r}, and the fields are {', '.join(_FIELDS)}. "
                "Named rewards go under `rewards`."
            )
        if value is not None:
            setattr(session, name, value)
