"""What a gateway tells Prometheus. Every label's values come from a fixed list."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from recorder.session import SessionRecord
from recorder.terms import Event, FinishReason, Origin, Reason
from recorder.turn import Turn

_LAG_PROBE_SECONDS = 0.05
_SHORT = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_LONG = (0.1, 0.25, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"tokentape_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"tokentape_{name}_seconds", text, buckets=buckets, registry=registry)

        turns = counter("turns", "Turns committed.", "finish_reason")
        self._turns = {reason: turns.labels(reason) for reason in FinishReason}
        self._sampled = counter("sampled_tokens", "Tokens sampled in those turns.")
        self._prompt = counter("prompt_tokens", "Tokens in their prompts, history included.")
        events = counter("events", "What trajectories count: endings, forks, overrides, retries, refusals.", "event")
        self._events = {name: events.labels(name) for name in (*Event, *Reason, *(f"fork_{o}" for o in Origin))}
        self._finished = counter("finished_sessions", "Sessions finished.", "outcome", "reason")
        self.engine_seconds = seconds("engine", "A request's wait for engines, pauses and retries included.", _LONG)
        self.gateway_seconds = seconds("gateway", "The rest of its time, from matching to its last byte.", _SHORT)
        self._lag = seconds("event_loop_lag", "How late a timer fires.", _SHORT)
        self.open_sessions = Gauge("tokentape_open_sessions", "Open sessions in memory.", registry=registry)
        self.running_turns = Gauge("tokentape_running_turns", "Requests in flight.", registry=registry)
        self.paused = Gauge("tokentape_paused", "1 while engine calls are held.", registry=registry)

    def committed(self, turn: Turn) -> None:
        self._turns[turn.finish_reason].inc()
        self._sampled.inc(len(turn.token_ids))
        self._prompt.inc(turn.start)

    def counted(self, before: Mapping[str, int], now: Mapping[str, int]) -> None:
        for name, count in now.items():
            if count > before.get(name, 0) and name in self._events:
                self._events[name].inc(count - before.get(name, 0))

    def finished(self, record: SessionRecord) -> None:
        self._finished.labels(record.outcome, bounded_reason(record)).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    async def watch_the_loop(self) -> NoReturn:
        while True:
            due = time.monotonic() + _LAG_PROBE_SECONDS
            await asyncio.sleep(_LAG_PROBE_SECONDS)
            self._lag.observe(max(0.0, time.monotonic() - due))


def bounded_reason(record: SessionRecord) -> str:
    """A caller's reason may be any text, and may quote a prompt."""
    return "none" if record.reason is None else record.reason if record.reason in tuple(Reason) else "callers"
