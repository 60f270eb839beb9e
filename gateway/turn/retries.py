"""Decides what follows a failed engine call: another engine, a wait, one of a few more tries, or giving up.

| The engine | The gateway |
|---|---|
| Aborts a reply | Resumes from its last token. Under a grammar or penalties, or on another engine, it starts again |
| Is out of reach, or answers 408, 429 or 502 to 504 | Tries the others, and holds the call for `--engine-patience` |
| Answers 500, or is silent for `--engine-timeout` | Probes it. If it is healthy, tries three more times, then 503 |
| Gives no call back for 3 seconds | Asks its health route. With no good answer in 3 more, it has been down since |
| Answers another 4xx | Answers 502 at once, with the engine's words |
| Refuses a call as too long | Lowers its limits to those that the refusal states |

Calls on a frozen engine stay in case it thaws, for 20 seconds if another is healthy. One that passes its health route
and samples nothing looks busy, and a step of over 3 seconds on SGLang looks like a short outage.
"""

import random
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from gateway.backends.engine import Engine
from gateway.errors import CallFailed, EngineUnavailable, OutOfPatience
from gateway.scheduler.policy import Policy
from recorder.requests import Cause, Wait, waiting

RETRY_DELAYS = (0.1, 0.5, 2.0)
"""The waits before each further try of a call that a healthy engine fails."""
FIRST_BACKOFF_SECONDS = 0.1
LONGEST_BACKOFF_SECONDS = 5.0

_TRIES_THAT_MAY_BE_LONG = 8  # There is a bound, or a call that always fails slowly would be repeated for ever.


@dataclass(frozen=True, slots=True)
class Retry:
    """The plan to repeat a call after `delay` seconds."""

    delay: float
    cause: Cause = Cause.OUTAGE
    """Why the call's time was lost. It is `RETRY` if the engine is healthy, and failed this call with a 500."""


class Retries:
    """The tries at one engine call. Patience runs from the first fault or outage that the call meets."""

    def __init__(self, policy: Policy) -> None:
        self.failed_on: list[Engine] = []
        self._policy = policy
        self._gate = policy.gate
        self._own_delays = list(RETRY_DELAYS)
        self._backoff = FIRST_BACKOFF_SECONDS
        self._deadline: float | None = None

    async def wait_for_an_engine(self, waits: list[Wait]) -> None:
        """Hold the call through a pause or an outage. Then the next try begins."""
        pool, gate = self._policy.pool, self._policy.gate
        if pool.outage:
            self._start_patience()
        if pool.outage or gate.paused:
            with waiting(waits, Cause.PAUSE if gate.paused else Cause.OUTAGE):
                await self._gate.wait_until_serving(self._deadline)
        self._began_at = self._gate.unpaused_time()
        self._paused_before = gate.paused_seconds
        self._failures_before = len(self.failed_on)

    def turn(self, waits: list[Wait]) -> AbstractAsyncContextManager[None]:
        """The block for the next try and its diagnosis. Calls that failed behind a router enter it one at a time."""
        if self.failed_on and self.failed_on[-1].router:
            return self._policy.pool.single_file.turn(waits)
        return nullcontext()

    async def after(self, fault: EngineUnavailable) -> Retry:
        """Plan the next try after the latest failed, or raise if there is to be none."""
        pool, gate = self._policy.pool, self._policy.gate
        if isinstance(fault, OutOfPatience):
            raise fault
        if self._deadline is not None and len(self.failed_on) <= _TRIES_THAT_MAY_BE_LONG:
            # The time that it spent sampling wasn't a wait.
            self._deadline += self._gate.unpaused_time() - self._began_at
        reached_no_engine = len(self.failed_on) == self._failures_before
        met_a_pause = gate.paused_seconds > self._paused_before  # An engine that is being updated may well refuse.
        if reached_no_engine or met_a_pause or pool.has_healthy_engine(besides=self.failed_on):
            return Retry(0)

        deadline = self._start_patience()
        if isinstance(fault, CallFailed):
            engine = self.failed_on[-1]
            await pool.diagnose(engine)
            if not (engine.problem or pool.gate.paused):
                return self._one_of_a_few(fault)
        seconds_left = deadline - self._gate.unpaused_time()
        if seconds_left <= 0:
            raise OutOfPatience.of(fault, pool.patience)
        delay = random.uniform(self._backoff / 2, self._backoff)
        self._backoff = min(2 * self._backoff, LONGEST_BACKOFF_SECONDS)
        return Retry(min(delay, seconds_left))

    def _one_of_a_few(self, fault: CallFailed) -> Retry:
        if not self._own_delays:
            raise fault
        return Retry(self._own_delays.pop(0), Cause.RETRY)

    def _start_patience(self) -> float:
        if self._deadline is None:
            self._deadline = self._gate.unpaused_time() + self._policy.pool.patience
        return self._deadline
