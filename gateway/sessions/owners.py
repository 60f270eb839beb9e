"""Which clients are alive, as their heartbeats show."""

from gateway.policy.held import HeldTime

SILENCE_SECONDS = 60.0
"""How long an owner may be silent. A Recorder beats every ten seconds."""

_LONGEST_STEP_SECONDS = 5.0


class Owners:
    """How long each owner has been silent.

    Time in which the gateway was held, frozen or down doesn't count, since a heartbeat may not have got through.
    """

    def __init__(self, held: HeldTime) -> None:
        self._held = held
        self._silences: dict[str, float] = {}
        self._looked_at = held.serving_time()

    def hear_from(self, owner: str | None) -> None:
        """Start an owner's silence anew."""
        if owner:
            self._silences[owner] = 0.0

    def lost(self) -> list[str]:
        """The owners that have been silent for too long. Call this about once a second."""
        now = self._held.serving_time()
        step = min(max(0.0, now - self._looked_at), _LONGEST_STEP_SECONDS)
        self._looked_at = now
        self._silences = {owner: silence + step for owner, silence in self._silences.items()}
        return [owner for owner, silence in self._silences.items() if silence > SILENCE_SECONDS]

    def forget(self, owner: str) -> None:
        """Stop watching an owner, unless it has been heard from since it was found lost."""
        if self._silences[owner] > SILENCE_SECONDS:
            del self._silences[owner]
