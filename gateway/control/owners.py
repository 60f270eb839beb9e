"""Which clients are alive, as their heartbeats show."""

import time

SILENCE_SECONDS = 60.0
"""How long an owner may be silent. A Recorder beats every ten seconds."""

LONGEST_STEP_SECONDS = 5.0


class Owners:
    """How long each owner has been silent. Time in which the gateway was frozen or down doesn't count."""

    def __init__(self) -> None:
        self._silences: dict[str, float] = {}
        self._looked_at = time.monotonic()

    def hear_from(self, owner: str | None) -> None:
        """Start an owner's silence anew. The next look adds all the time since the last, so that is taken off."""
        if owner:
            self._silences[owner] = -min(time.monotonic() - self._looked_at, LONGEST_STEP_SECONDS)

    def lost(self) -> list[str]:
        """The owners that have been silent for too long. Call this about once a second."""
        now = time.monotonic()
        step = min(now - self._looked_at, LONGEST_STEP_SECONDS)
        self._looked_at = now
        self._silences = {owner: silence + step for owner, silence in self._silences.items()}
        return list(filter(self.is_lost, self._silences))

    def is_lost(self, owner: str) -> bool:
        """Whether an owner that was found lost still hasn't been heard from."""
        return self._silences[owner] > SILENCE_SECONDS

    def forget(self, owner: str) -> None:
        """Stop watching an owner, unless it has been heard from since it was found lost."""
        if self.is_lost(owner):
            del self._silences[owner]
