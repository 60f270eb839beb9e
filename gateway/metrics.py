"""What a gateway tells Prometheus. Every label's values come from a fixed list, or name a feed or a part of the run."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from recorder.errors import StoreError
from recorder.figures.summary import Measure, Summary, alarms_in
from recorder.figures.totals import running_curves
from recorder.session import SessionRecord
from recorder.sources import StoreFolder
from recorder.terms import Event, FinishReason, Origin, Reason
from recorder.turn import Turn

_NAMED_REWARD = re.compile(r"(^|/)reward_.+_mean$", re.DOTALL)
_LAG_PROBE_SECONDS = 0.05
_SHORT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_LONG_BUCKETS = (0.1, 0.25, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    """One gateway's counters, gauges and histograms. It has a registry of its own, since a process may hold several."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"tokentape_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"tokentape_{name}", text, registry=registry)

        def seconds(name: str, text: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"tokentape_{name}_seconds", text, buckets=buckets, registry=registry)

        turns = counter("turns", "Turns committed.", "finish_reason")
        self._turns = {reason: turns.labels(reason) for reason in FinishReason}
        self._sampled = counter("sampled_tokens", "Tokens sampled in those turns.")
        self._prompt = counter("prompt_tokens", "Tokens in their prompts, history included.")
        self._cached = counter("cached_prompt_tokens", "Of those, the ones that an engine had in its prefix cache.")
        self._reread = counter("reread_tokens", "Tokens of histories that an engine had evicted, and read again.")
        events = counter("events", "What trajectories count: endings, forks, overrides, retries, refusals.", "event")
        forks = [f"fork_{origin}" for origin in Origin]
        self._events = {name: events.labels(name) for name in (*Event, *Reason, *forks)}
        self._finished = counter(
            "finished_sessions", "Sessions finished. A caller's reason is `callers`.", "outcome", "reason"
        )
        self.archive_backlog = gauge("archive_backlog_sessions", "Sessions that are waiting to be shipped.")
        self.archive_backlog_age = gauge("archive_backlog_seconds", "How long the oldest of them has waited.")
        self.archive_failures = counter("archive_failures", "Tries to ship that failed.")
        self.engine_seconds = seconds(
            "engine", "A request's wait for engines, pauses and retries included.", _LONG_BUCKETS
        )
        self.gateway_seconds = seconds(
            "gateway", "The rest of its time, from matching to its last byte.", _SHORT_BUCKETS
        )
        self._lag = seconds("event_loop_lag", "How late a timer fires.", _SHORT_BUCKETS)
        self.open_sessions = gauge("open_sessions", "Open sessions in memory.")
        self.running_turns = gauge("running_turns", "Requests in flight.")
        self.paused = gauge("paused", "1 while engine calls are held.")
        self.cache_room = gauge("cache_room_tokens", "KV cache that it counts on.")
        self.cache_kept = gauge("cache_kept_tokens", "Of that, what sessions keep.")
        self.waiting_sessions = gauge("waiting_sessions", "Sessions that wait for room.")
        longest = gauge("longest_hold_seconds", "The longest wait of a request for room.")
        self._longest_hold = 0.0
        longest.set_function(lambda: self._longest_hold)

    def held(self, seconds: float) -> None:
        """Take note of a request that has waited for room."""
        self._longest_hold = max(self._longest_hold, seconds)

    def committed(self, turn: Turn, reread_tokens: int) -> None:
        """Count a turn that was written to the store, and its tokens."""
        self._turns[turn.finish_reason].inc()
        self._sampled.inc(len(turn.token_ids))
        self._prompt.inc(turn.start)
        self._cached.inc(turn.cached_tokens or 0)
        self._reread.inc(reread_tokens)

    def counted(self, before: Mapping[str, int], now: Mapping[str, int]) -> None:
        """Count the events by which a session's counters have grown from `before` to `now`."""
        for name, count in now.items():
            added = count - before.get(name, 0)
            if added > 0 and name in self._events:
                self._events[name].inc(added)

    def finished(self, record: SessionRecord) -> None:
        """Count a session that has just ended, by its outcome and reason."""
        self._finished.labels(record.outcome, bounded_reason(record)).inc()

    def text(self) -> bytes:
        """Every metric in Prometheus's text format, as `GET /metrics` serves it."""
        return generate_latest(self._registry)

    async def watch_the_loop(self) -> NoReturn:
        """Measure how late the event loop wakes a sleeper, until cancelled."""
        while True:
            due = time.monotonic() + _LAG_PROBE_SECONDS
            await asyncio.sleep(_LAG_PROBE_SECONDS)
            self._lag.observe(max(0.0, time.monotonic() - due))


class FeedMetrics:
    """The coordinator's metrics. `backlogs` gives each feed's."""

    def __init__(self, backlogs: Callable[[], Mapping[str, int]]) -> None:
        self._registry = registry = CollectorRegistry()
        self._backlogs = backlogs
        self._backlog = Gauge(
            "tokentape_feed_backlog", "Complete groups that a feed hasn't committed.", ["feed"], registry=registry
        )
        self.skipped_groups = Counter(
            "tokentape_feed_skipped_groups",
            "Groups that a feed's takes passed over.",
            ["feed", "why"],
            registry=registry,
        )

    def text(self) -> bytes:
        """Their values, in Prometheus's text format."""
        self._backlog.clear()
        for feed, backlog in self._backlogs().items():
            self._backlog.labels(feed).set(backlog)
        return generate_latest(self._registry)


def figures_text(store: Path) -> bytes:
    """The report's figures and alarms, without the named rewards. A store that can't be read has none."""
    registry = CollectorRegistry()
    labels = ["figure", "part"]
    values = Gauge("tokentape_figure", "A figure of the report, of the whole run or a part.", labels, registry=registry)
    raised = Gauge("tokentape_alarm", "1 for each figure that calls for a look.", labels, registry=registry)
    source = StoreFolder(store)
    with suppress(StoreError), source.open() as opened:
        figures = Summary.of(running_curves(source).now(), Measure()).with_takes(opened).flat()
        for key, value in figures.items():
            part, _, name = key.rpartition("/")
            if not _NAMED_REWARD.search(key):
                values.labels(name, part).set(value)
        for alarm in alarms_in(figures):
            raised.labels(alarm.figure, "/".join(filter(None, [alarm.kind, alarm.part]))).set(1)
    return generate_latest(registry)


def labelled_by_worker(texts: Mapping[int, bytes]) -> bytes:
    """The metrics of several workers in one text, with each one's number as the label `replica`."""
    families: dict[str, Metric] = {}
    for number, text in texts.items():
        for family in text_string_to_metric_families(text.decode()):
            merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                merged.add_sample(sample.name, sample.labels | {"replica": str(number)}, sample.value)

    class Merged(Collector):
        def collect(self) -> list[Metric]:
            return list(families.values())

    return generate_latest(Merged())


def bounded_reason(record: SessionRecord) -> str:
    """A session's reason as one of a fixed list, which is safe in a label or a log.

    A caller's own reason may be any text, and may quote a prompt, so it becomes `callers`.
    """
    if record.reason is None:
        return "none"
    return record.reason if record.reason in tuple(Reason) else "callers"
