"""Whether a run is healthy, in figures that a trainer can log at each step, and in words."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from recorder.groups import exclusions_of, lacks_spread
from recorder.session import COST_WORTH_A_WARNING, Change, SessionRecord, Tally
from recorder.terms import Event, FinishReason, Outcome, Reason
from recorder.turn import version_number
from trainer_bridge.reports.evaluation import Scoreboard, check_pass_at
from trainer_bridge.selection import EVERYTHING, Selection, Sessions, selected_groups

_TURN_SHARES = {
    "repeating_share": Event.REPETITION,
    "malformed_share": Event.MALFORMED_CALL,
    "drifting_share": Event.TEMPLATE_DRIFT,
}

_REFUSALS = (Event.REQUEST_REFUSED, Reason.SESSION_LIMIT)
"""The counters of requests that were refused for what they asked, or for how many there were."""

_ALARMS = {
    "aborted_share": (
        0.1,
        "{:.0%} of finished sessions are aborted. If the policy can cause that, it escapes its score.",
    ),
    "rise_in_aborted_share": (
        0.02,
        "The aborted share has climbed with the version, by {:.0%} of sessions. "
        "Read the newest aborted ones: the policy may have found a way to escape its score.",
    ),
    "rise_in_refused_share": (
        0.02,
        "The share with refused requests has climbed with the version, by {:.0%} of sessions. "
        "Read the newest of them: the policy may be using its key to look for a way out.",
    ),
    "unrewarded_share": (0.1, "{:.0%} of finished sessions have no reward, and train nothing."),
    "truncated_share": (0.2, "{:.0%} of sessions ran into a limit, so the reward may mostly measure length."),
    "repeating_share": (0.05, "{:.0%} of turns repeat themselves. Read some: the policy may be collapsing."),
    "malformed_share": (0.05, "{:.0%} of turns have a malformed tool call. Check the family and max_tokens."),
    "drifting_share": (0, "On {:.2%} of turns the splice and the chat template disagree. Run tokentape check."),
    "streams_per_session": (2, "A session has {:.1f} streams on average, so the harness keeps changing its history."),
    "no_spread_share": (0.5, "{:.0%} of groups have no spread in their rewards, and give no gradient."),
    "version_lag_max": (4, "Some sessions are {:.0f} versions behind, which is far off policy."),
}
"""For each figure, the value above which it calls for a look, and what is said then."""

_FEWEST_VERSIONS = 4
_MOST_SPANS = 12
_STANDARD_ERRORS = 3.5


class _GroupCount(NamedTuple):
    affected: int
    sessions: int


_Span = Counter[_GroupCount]
"""The groups of some neighbouring versions. Those with the same counts are kept once, with their number."""


class Trend:
    """Collects how many of each group's sessions were affected, and tells how far their share has risen.

    Two things look like a climb and aren't one. An outage spoils a few neighbouring versions and then passes, so each
    end of the run is judged by its calmer half. And chance moves a share, the more so when a group's members fail
    together.
    """

    def __init__(self) -> None:
        self._by_version: defaultdict[int, _Span] = defaultdict(Counter)

    def add_group(self, version: int, affected: int, sessions: int) -> None:
        """Count a group that began under `version`, of whose finished `sessions` some are `affected`."""
        self._by_version[version][_GroupCount(affected, sessions)] += 1

    def rise(self) -> float | None:
        """Return the share in the last third of the versions, less that in the first third.

        It is 0 if the share fell, if chance could explain the rise, or if the rise is over by the newest versions.
        It is None if there are too few versions to tell.
        """
        if len(self._by_version) < _FEWEST_VERSIONS:
            return None
        spans = self._spans()
        third = max(2, len(spans) // 3)
        early = _calmer_half(spans[:third])
        late = _calmer_half(spans[-third:])
        rise = _share(late) - _share(early)
        if rise <= _STANDARD_ERRORS * _standard_error(early, late):
            return 0.0
        if _share(spans[-1]) < _share(early) + rise / 2:
            return 0.0
        return rise

    def _spans(self) -> list[_Span]:
        versions = sorted(self._by_version)
        spans: list[_Span] = [Counter() for _ in range(min(len(versions), _MOST_SPANS))]
        for position, version in enumerate(versions):
            spans[position * len(spans) // len(versions)].update(self._by_version[version])
        return spans


def _calmer_half(spans: Sequence[_Span]) -> _Span:
    calmest_first = sorted(spans, key=_share)
    return _merged(calmest_first[: math.ceil(len(spans) / 2)])


def _merged(spans: Iterable[_Span]) -> _Span:
    return sum(spans, Counter())


def _sessions(span: _Span) -> int:
    return sum(group.sessions * times for group, times in span.items())


def _share(span: _Span) -> float:
    return sum(group.affected * times for group, times in span.items()) / _sessions(span)


def _standard_error(early: _Span, late: _Span) -> float:
    """Of the difference between two shares: if sessions fail one by one, or as their groups did, whichever is more."""
    pooled = _share(_merged([early, late]))
    one_by_one = pooled * (1 - pooled) * (1 / _sessions(early) + 1 / _sessions(late))
    by_group = _variance_by_group(early) + _variance_by_group(late)
    return math.sqrt(max(one_by_one, by_group))


def _variance_by_group(span: _Span) -> float:
    share = _share(span)
    squares = sum((group.affected - share * group.sessions) ** 2 * times for group, times in span.items())
    return squares / _sessions(span) ** 2


def report(
    sessions: Sessions,
    *,
    current_version: int | None = None,
    only: Selection = EVERYTHING,
    pass_at: Collection[int] = (),
    pass_reward: float = 1.0,
) -> dict[str, float]:
    """Sum up a run's rewards, outcomes, lengths and lag, by name. A mean or a share of nothing is left out.

    Args:
        sessions: A store's folder, an archive's path or URI, or trajectories, such as those of one step.
        current_version: The version from which lag is counted. By default it is the newest in each session's group.
        only: Which sessions to look at.
        pass_at: The values of k for which to give the pass@k, as `pass_at_1` and so on.
        pass_reward: The lowest reward that is a pass.
    """
    check_pass_at(pass_at)
    totals = _Totals()
    board = Scoreboard(pass_reward)
    for group in selected_groups(sessions, only):
        totals.add_group(group, current_version)
        if pass_at:
            board.add_group(group)
    if pass_at:
        return totals.figures() | board.figures(pass_at)
    return totals.figures()


def alarms(figures: Mapping[str, float]) -> list[str]:
    """Say in a sentence what is wrong with each figure that calls for a look. A healthy run gives an empty list.

    Args:
        figures: What `report` returned.
    """
    sentences = []
    for name, (limit, sentence) in _ALARMS.items():
        if figures.get(name, 0) > limit:
            sentences.append(sentence.format(figures[name]))
    if figures.get("fork_cost", 0) > COST_WORTH_A_WARNING:
        sentences.append(_fork_alarm(figures))
    return sentences


def _fork_alarm(figures: Mapping[str, float]) -> str:
    change = max(Change, key=lambda each: figures.get(f"forks_changing_{each}", 0))
    return (
        f"Forks multiply the tokens that a trainer reads by {figures['fork_cost']:.1f}. "
        f"The harness keeps changing {change.subject}. {change.remedy}"
    )


def figures_of(groups: Iterable[Sequence[SessionRecord]], current_version: int | None = None) -> dict[str, float]:
    """Compute the figures of `report` for sessions that are already sorted into groups."""
    totals = _Totals()
    for group in groups:
        totals.add_group(group, current_version)
    return totals.figures()


@dataclass(slots=True)
class _Totals:
    outcomes: Counter[Outcome] = field(default_factory=Counter)

    # Of the sessions that are finished.
    refused: int = 0
    aborted_trend: Trend = field(default_factory=Trend)
    refused_trend: Trend = field(default_factory=Trend)

    # Of the sessions that count, and the groups that have any.
    groups: int = 0
    groups_without_spread: int = 0
    counted: int = 0
    reward: float = 0
    named_reward_sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    named_reward_counts: Counter[str] = field(default_factory=Counter)

    # Of the sessions that are completed or truncated, with or without a reward.
    unrewarded: int = 0
    turns: int = 0
    streams: int = 0
    trained_tokens: int = 0
    cached_tokens: int = 0
    uncached_tokens: int = 0
    reread_tokens: int = 0
    waited: int = 0
    longest_hold: float = 0
    stream_tokens: int = 0
    repeated_tokens: int = 0
    forks: Counter[str] = field(default_factory=Counter)
    turns_with: Counter[Event] = field(default_factory=Counter)
    finish_reasons: Counter[str] = field(default_factory=Counter)
    lags: Counter[int] = field(default_factory=Counter)

    def add_group(self, group: Sequence[SessionRecord], current_version: int | None) -> None:
        counting = [session for session, exclusion in zip(group, exclusions_of(group), strict=True) if not exclusion]
        for session in counting:
            self._add_named_rewards(session.rewards)
        rewards = [session.reward or 0.0 for session in counting]
        self.counted += len(rewards)
        self.reward += sum(rewards)
        if rewards:
            self.groups += 1
        if lacks_spread(rewards):
            self.groups_without_spread += 1
        tallies = []
        for session in group:
            self.outcomes[session.outcome] += 1
            if session.outcome in (Outcome.COMPLETED, Outcome.TRUNCATED):
                tally = session.tally or Tally()
                self._add_session(session, tally)
                tallies.append(tally)
        self.lags.update(_lags(tallies, current_version))
        self._add_finished([session for session in group if session.outcome is not Outcome.OPEN])

    def _add_named_rewards(self, rewards: Mapping[str, float]) -> None:
        for name, reward in rewards.items():
            self.named_reward_sums[name] += reward
            self.named_reward_counts[name] += 1

    def _add_finished(self, finished: Sequence[SessionRecord]) -> None:
        aborted = [session for session in finished if session.outcome is Outcome.ABORTED]
        refused = [session for session in finished if any(map(session.counters.get, _REFUSALS))]
        self.refused += len(refused)
        # The whole group has one version, since a session that was aborted before it sampled has none of its own.
        numbers = []
        for session in finished:
            numbers += _version_numbers(session.tally or Tally())
        if numbers:
            self.aborted_trend.add_group(min(numbers), len(aborted), len(finished))
            self.refused_trend.add_group(min(numbers), len(refused), len(finished))

    def _add_session(self, session: SessionRecord, tally: Tally) -> None:
        if session.reward is None:
            self.unrewarded += 1
        self.turns += tally.turns
        self.streams += tally.streams
        self.trained_tokens += tally.trained_tokens
        self.cached_tokens += tally.cached_tokens
        self.uncached_tokens += tally.uncached_tokens
        self.reread_tokens += tally.reread_tokens
        self.waited += Event.WAITED_FOR_CACHE in session.counters
        self.longest_hold = max(self.longest_hold, tally.longest_hold)
        self.stream_tokens += tally.forks.stream_tokens
        self.repeated_tokens += tally.forks.repeated_tokens
        self.forks.update(tally.forks.changes)
        self.finish_reasons.update(tally.finish_reasons)
        for event in _TURN_SHARES.values():
            # A counter also counts turns that weren't delivered, which the tally doesn't.
            self.turns_with[event] += min(tally.turns, session.counters.get(event, 0))

    def figures(self) -> dict[str, float]:
        figures: dict[str, float] = {}
        for outcome in Outcome:
            figures[f"sessions_{outcome}"] = self.outcomes[outcome]
        figures["groups"] = self.groups
        for reason in FinishReason:
            figures[f"turns_ending_{reason}"] = self.finish_reasons[reason]
        for change, count in sorted(self.forks.items()):
            figures[f"forks_changing_{change}"] = count
        for name, (part, whole) in self._ratios().items():
            if whole:
                figures[name] = part / whole
        if self.turns:
            figures["longest_hold_seconds"] = self.longest_hold
        if self.lags:
            figures["version_lag_max"] = max(self.lags)
        for name, trend in (("aborted", self.aborted_trend), ("refused", self.refused_trend)):
            rise = trend.rise()
            if rise is not None:
                figures[f"rise_in_{name}_share"] = rise
        return figures

    def _ratios(self) -> dict[str, tuple[float, int]]:
        """Each mean and share, as its numerator and its denominator."""
        not_aborted = self.outcomes[Outcome.COMPLETED] + self.outcomes[Outcome.TRUNCATED]
        finished = not_aborted + self.outcomes[Outcome.ABORTED]
        turn_shares = {name: (self.turns_with[event], self.turns) for name, event in _TURN_SHARES.items()}
        named_means = {}
        for name, count in sorted(self.named_reward_counts.items()):
            named_means[f"reward_{name}_mean"] = (self.named_reward_sums[name], count)
        return {
            "reward_mean": (self.reward, self.counted),
            **named_means,
            "aborted_share": (self.outcomes[Outcome.ABORTED], finished),
            "refused_share": (self.refused, finished),
            "unrewarded_share": (self.unrewarded, finished),
            "truncated_share": (self.outcomes[Outcome.TRUNCATED], not_aborted),
            **turn_shares,
            "no_spread_share": (self.groups_without_spread, self.groups),
            "streams_per_session": (self.streams, not_aborted),
            "fork_cost": (self.stream_tokens, self.stream_tokens - self.repeated_tokens),
            "turns_per_session": (self.turns, not_aborted),
            "trained_tokens_per_session": (self.trained_tokens, not_aborted),
            "cache_hit_share": (self.cached_tokens, self.cached_tokens + self.uncached_tokens),
            "reread_share": (self.reread_tokens, self.uncached_tokens),
            "waited_share": (self.waited, not_aborted),
            "version_lag_mean": (sum(self.lags.elements()), self.lags.total()),
        }


def _version_numbers(tally: Tally) -> list[int]:
    """Unlike `version_range`, this passes over labels that aren't integers: a report does with what is known."""
    return [number for number in map(version_number, tally.versions) if number is not None]


def _lags(tallies: list[Tally], current_version: int | None) -> list[int]:
    """How far behind each of a group's sessions began. One that has no integer version is passed over."""
    numbers_by_session = []
    for tally in tallies:
        numbers = _version_numbers(tally)
        if numbers:
            numbers_by_session.append(numbers)
    if current_version is None:
        current_version = max(map(max, numbers_by_session), default=0)
    return [current_version - min(numbers) for numbers in numbers_by_session]
