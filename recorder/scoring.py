"""What a scorer says of an episode: its reward, and the other signals."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationInfo, field_validator

from recorder.groups import LARGEST_REWARD

_MOST_NAMED_REWARDS = 256

Reward = Annotated[float, Field(strict=True, ge=-LARGEST_REWARD, le=LARGEST_REWARD)]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class StrictModel(BaseModel):
    """The base of the control routes' bodies. A misspelled field is refused, not ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Signals(StrictModel):
    """What is said of an episode besides its verdict. A turn is named by its id, or by the id of its reply.

    A value that is NaN, infinite or null is left out, and never costs the reward.

    Attributes:
        rewards: The parts of the reward, by name. They are reported and logged, and not trained.
        turn_rewards: Rewards for single turns.
        untrained: Turns that stay in their streams with mask 0. The session still counts in its group's baseline.
        metadata: It is merged into the session's, key by key.
    """

    rewards: dict[Name, Reward] = Field(default={}, max_length=_MOST_NAMED_REWARDS)
    turn_rewards: dict[str, Reward] = {}
    untrained: tuple[str, ...] = ()
    metadata: dict[str, JsonValue] = {}

    @field_validator("rewards", "turn_rewards", "untrained", "metadata", mode="before")
    @classmethod
    def _without_missing_values(cls, given: Any, about: ValidationInfo) -> Any:
        """NaN and null, as 0/0 gives when the policy did nothing, mean that there is no value. They cost no reward."""
        plain = msgspec.json.decode(msgspec.json.encode(given))  # What isn't finite becomes null.
        if plain is None:
            return () if about.field_name == "untrained" else {}
        if isinstance(plain, list):
            return [turn for turn in plain if turn is not None]
        if isinstance(plain, dict) and about.field_name != "metadata":
            return {name: reward for name, reward in plain.items() if reward is not None}
        return plain

    @property
    def names_turns(self) -> bool:
        """Whether the session's turns are needed to make sense of these."""
        return bool(self.turn_rewards or self.untrained)


class Scoring(Signals):
    """The one reward that is trained, with the other signals. A rewards file gives this."""

    reward: Reward | None = None
    """The one number that is trained."""

    @classmethod
    def as_written(cls, fields: Mapping[str, Any]) -> Self:
        """Validate what a scorer has written, in which `true` is 1 and `false` is 0."""
        plain = {**fields, "reward": _truth_as_number(fields.get("reward"))}
        for name in ("rewards", "turn_rewards"):
            if isinstance(parts := fields.get(name), dict):
                plain[name] = {key: _truth_as_number(value) for key, value in parts.items()}
        return cls.model_validate(plain)


def _truth_as_number(value: Any) -> Any:
    return float(value) if isinstance(value, bool) else value
