"""A run's figures and alarms, which follow from its totals. The report, the viewer and the metrics all show these.

A figure of a part of the run has that part before its name: `environment/math/reward_mean`, `policy/critic/groups`,
`recent/repeating_share`, `eval/math/pass_at_4`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple, get_args

from recorder.errors import TokentapeError
from recorder.figures.bottleneck import Bottleneck, bottleneck_in
from recorder.figures.drawn import Drawn, drawn_in, flat_figures
from recorder.figures.evaluations import Evaluation, Solved, TaskScore, evaluations_in, pass_figures, task_scores_of
from recorder.figures.totals import Curves, Totals, version_order
from recorder.figures.trends import DATED, Trends
from recorder.session import COST_WORTH_A_WARNING, Change
from recorder.store.reader import Store
from recorder.terms import Event, FinishReason, Outcome, Split
from recorder.timeline import by_activity

Figures = dict[str, float]
"""Figures by name. Rewards and groups are those that count. Turns are those of completed and truncated sessions.

Keys:
    sessions_<outcome>, groups, turns_ending_<finish reason>: Counts.
    reward_mean, turns_per_session, trained_tokens_per_session, longest_stream_mean, streams_per_session: Means.
    reward_<name>_mean: The mean of a named reward, over the sessions that have it.
    aborted_share, unrewarded_share: Of finished sessions. The second are not aborted, and have no reward.
    refused_share: Of those, the ones with a request that was invalid, or over a limit other than the context.
    truncated_share, waited_share: Of the sessions that weren't aborted. The second waited for room in a cache.
    no_spread_share: Of groups, those whose rewards are all equal.
    repeating_share, malformed_share, drifting_share: Of turns: `repetition`, `malformed_call` and `template_drift`.
    rise_in_aborted_share, rise_in_refused_share, rise_in_unrewarded_share: The share in the last third of the versions,
        less that in the first. It takes four integer versions, and is 0 if chance could explain it.
    fall_in_reward_mean, reward_fell_at_version: Likewise the steepest loss of a third of the mean reward or more, in
        the worst environment. One that comes of a curriculum doesn't count: the same tasks score as they did, or a run
        that was repeating its tasks has moved to new ones, which don't all score alike.
    cache_hit_share: The share of prompt tokens that came from a prefix cache, where the engine says.
    reread_share: Of the others, those that an engine had evicted, and read again under the same weights.
    longest_hold_seconds: The largest `held_seconds` of a turn, which includes pauses.
    fork_cost: The factor by which edits multiply the tokens that a trainer reads.
    forks_changing_<what>: Counts, for `system_message`, `user_message`, `tool_result`, `reply` and `tools`.
    version_lag_mean, version_lag_max: From a session's oldest token to the current version, or its group's newest.
    pass_at_<k>, tasks, tasks_short_of_<k>: The mean over tasks, without those that have fewer than k scored sessions.
    versions_spanned: How many versions sampled an evaluation.
    <activity>_seconds_per_session: Means of the sessions' timelines.
    rise_in_tool_seconds, rise_in_scorer_seconds: By how much they have slowed, if their time has doubled and matters.
    tool_slowed_at_version, scorer_slowed_at_version: From when.
    groups_trained, groups_skipped, groups_skipped_<cause>: Each group once, by the last take that met it.
    drawn_share, trained_share, shortfall_share: Under `drawn_by_environment/`, `drawn_by_duration/` and
        `drawn_by_tokens/`, a part's shares of the newest 10,000 groups that were given, skipped or given up. Losses
        to chance, `needs_spread`, a rollback or a killed producer are no shortfall.
    forwarded_per_trained_<layout>: The tokens that a trainer forwards for each that it trains, in up to eight of
        the newest groups that count, each as one batch. `/metrics` doesn't have them.
"""

UNNAMED = "none"
"""The part of the sessions that have no environment, no task or no such key."""

RECENT_GROUPS = 200
_ALWAYS_APART = ("environment", "policy")
_MOST_PARTS_AN_ALARM = 3

_ALARMS = {
    "fall_in_reward_mean": (
        0,
        "The mean reward has fallen by {:.3g} from version {reward_fell_at_version:.0f} on. "
        "Unless the tasks are harder, a scorer or a tool has broken, or the policy has collapsed.",
    ),
    "rise_in_tool_seconds": (
        0,
        "The tools have become slow: from version {tool_slowed_at_version:.0f} on they take {:.3g} s more a turn.",
    ),
    "rise_in_scorer_seconds": (
        0,
        "The scorer has become slow: from version {scorer_slowed_at_version:.0f} on it takes {:.3g} s more a session.",
    ),
    "shortfall_share": (
        0.1,
        "These are {drawn_share:.0%} of the groups that were drawn, and {trained_share:.0%} of those trained. "
        'Read why groups were skipped. For stale ones, take with on_stale="wait".',
    ),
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
    "rise_in_unrewarded_share": (
        0.02,
        "The share without a reward has climbed with the version, by {:.0%} of sessions. The scorer may be failing.",
    ),
    "truncated_share": (0.2, "{:.0%} of sessions ran into a limit, so the reward may mostly measure length."),
    "repeating_share": (0.05, "{:.0%} of turns repeat themselves. Read some: the policy may be collapsing."),
    "malformed_share": (0.05, "{:.0%} of turns have a malformed tool call. Check the family and max_tokens."),
    "drifting_share": (0, "On {:.2%} of turns the splice and the chat template disagree. Run tokentape check."),
    "streams_per_session": (2, "A session has {:.1f} streams on average, so the harness keeps changing its history."),
    "no_spread_share": (0.5, "{:.0%} of groups have no spread in their rewards, and give no gradient."),
    "version_lag_max": (4, "Some sessions are {:.0f} versions behind, which is far off policy."),
    "fork_cost": (
        COST_WORTH_A_WARNING,
        "Forks multiply the tokens that a trainer reads by {:.1f}. "
        "The harness keeps changing {change.subject}. {change.remedy}",
    ),
    "versions_spanned": (
        1,
        "It was sampled by {:.0f} versions, and so measures none of them. Hold the update until it has ended.",
    ),
}
"""For each figure, the value above which it calls for a look, and what is said then."""

_PLACES = {
    "environment": "In the environment {}: ",
    "policy": "For the policy {}: ",
    "recent": "In the newest versions: ",
    "eval": "In the newest evaluation of {}: ",
    "drawn_by_environment": "Training lacks groups of the environment {}. ",
    "drawn_by_duration": "Training lacks groups of the {} by duration. ",
    "drawn_by_tokens": "Training lacks groups of the {} by tokens. ",
}


class Alarm(NamedTuple):
    """A figure that calls for a look: in the whole run, or in the `part` of it that is of this `kind`."""

    sentence: str
    figure: str
    kind: str = ""
    part: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Measure:
    """How totals are turned into figures. `trainer_bridge.report` describes each field."""

    current_version: int | None = None
    pass_at: Collection[int] = ()
    pass_reward: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.pass_at, Collection) or not all(isinstance(k, int) and k >= 1 for k in self.pass_at):
            raise TokentapeError(f"pass_at takes whole numbers from 1, such as [1, 4], and not {self.pass_at!r}.")
        if not math.isfinite(self.pass_reward):
            raise TokentapeError(f"The reward of a pass has to be a finite number, and is {self.pass_reward}.")

    def of_totals(self, totals: Totals) -> Figures:
        """The figures of some sessions. A mean or a share of nothing is left out."""
        figures = {f"sessions_{outcome}": totals[outcome] for outcome in Outcome}
        figures["groups"] = totals["reward.groups"]
        figures |= {f"turns_ending_{reason}": totals[f"ending:{reason}"] for reason in FinishReason}
        figures |= {f"forks_changing_{change}": count for change, count in totals.each("change").items()}
        figures |= totals.mean_rewards()
        figures |= {name: part / whole for name, (part, whole) in _ratios(totals).items() if whole}
        if timed := totals["scorer.n"]:
            spent = by_activity(totals.each("spent"))
            figures |= {f"{activity}_seconds_per_session": seconds / timed for activity, seconds in spent.items()}
        if totals["turns"]:
            figures["longest_hold_seconds"] = totals.peaks["hold"]
        if versioned := totals["versioned"]:
            lag, largest = totals["lag"], totals.peaks["lag"]
            if self.current_version is not None:
                lag = self.current_version * versioned - totals["oldest"]
                largest = self.current_version + totals.peaks["-oldest"]
            figures |= {"version_lag_mean": lag / versioned, "version_lag_max": largest}
        if self.pass_at:
            figures |= pass_figures(task_scores_of([(None, totals)], self.pass_reward), self.pass_at)
        return figures

    def of(self, curves: Curves) -> Figures:
        """The figures of some cells, with their trends."""
        return self.of_totals(curves.total()) | Trends(curves).figures()

    def tasks(self, curves: Curves, solved: str | None = None) -> list[TaskScore]:
        """Score each task over the versions, or those that are so `solved`. The most newly solved come first."""
        if solved not in (None, *get_args(Solved)):
            raise TokentapeError(f"A task is never, always or newly solved, and not {solved!r}.")
        parts = ((version, totals) for version, part in curves.parts("version").items() for totals in part.values())
        scores = [score for score in task_scores_of(parts, self.pass_reward) if solved in (None, score.solved)]
        if solved == "newly":
            scores.sort(key=lambda score: -version_order(score.first_solved))
        return scores

    def by(self, curves: Curves, by: str) -> dict[str, Figures]:
        """The figures of each environment, policy or version, or else of each label."""
        return {name or UNNAMED: self.of(part) for name, part in curves.parts(by).items()}


def _ratios(totals: Totals) -> dict[str, tuple[float, float]]:
    """Each mean and share, as its numerator and its denominator."""
    played = totals[Outcome.COMPLETED] + totals[Outcome.TRUNCATED]
    finished = played + totals[Outcome.ABORTED]
    return {
        "aborted_share": (totals[Outcome.ABORTED], finished),
        "refused_share": (totals["refused"], finished),
        "unrewarded_share": (totals["unrewarded"], finished),
        "truncated_share": (totals[Outcome.TRUNCATED], played),
        "repeating_share": (totals[Event.REPETITION], totals["turns"]),
        "malformed_share": (totals[Event.MALFORMED_CALL], totals["turns"]),
        "drifting_share": (totals[Event.TEMPLATE_DRIFT], totals["turns"]),
        "no_spread_share": (totals["groups_without_spread"], totals["reward.groups"]),
        "streams_per_session": (totals["streams"], played),
        "fork_cost": (totals["stream_tokens"], totals["stream_tokens"] - totals["repeated_tokens"]),
        "turns_per_session": (totals["turns"], played),
        "trained_tokens_per_session": (totals["trained_tokens"], played),
        "longest_stream_mean": (totals["longest_stream"], played),
        "cache_hit_share": (totals["cached_tokens"], totals["cached_tokens"] + totals["uncached_tokens"]),
        "reread_share": (totals["reread_tokens"], totals["uncached_tokens"]),
        "waited_share": (totals[Event.WAITED_FOR_CACHE], played),
    }


def described(curves: Curves) -> tuple[Split, Curves]:
    """The split that figures describe, with its cells: training, unless there is only evaluation."""
    splits = curves.grouped_by(attrgetter("split"))
    split = Split.EVAL if splits.keys() == {Split.EVAL} else Split.TRAIN
    return split, splits.get(split, Curves())


@dataclass(frozen=True, slots=True)
class Summary:
    """All that is said of a run.

    Attributes:
        split: What `whole` and `parts` describe.
        whole: The figures of all its sessions.
        parts: By `environment` and by `policy` if there are several, the figures of each.
        recent: Those of the newest versions, in a run that is long enough to hide them.
        evaluations: The oldest first.
        drawn: What each feed has drawn and trained. This and the next are known only of a store or an archive.
        bottleneck: What limits the run now.
    """

    split: Split
    whole: Figures
    parts: dict[str, dict[str, Figures]]
    recent: Figures
    evaluations: list[Evaluation]
    drawn: Sequence[Drawn] = ()
    bottleneck: Bottleneck | None = None

    @classmethod
    def of(
        cls, curves: Curves, measure: Measure, version: str | None = None, pooled: Curves | None = None
    ) -> "Summary":
        """Sum up a run, or the groups that began under one `version`. An evaluation is shown whole even then.

        A caller that has `pooled` the cells which are summed up spares it that work.
        """
        evaluations = evaluations_in(curves, measure.pass_at, measure.pass_reward, version)
        split, cells = described(curves if version is None else curves.of_version(version))
        sums, trends = (pooled or cells).where(split=split).pooled({}), Trends(cells)

        def figures(**values: object) -> Figures:
            return measure.of_totals(sums.where(**values).total()) | trends.figures(**values)

        names = {by: sums.parts(by).keys() for by in _ALWAYS_APART}
        parts = {
            by: {name or UNNAMED: figures(**{by: name}) for name in names[by]} for by in names if len(names[by]) > 1
        }
        newest = _newest_versions(cells.where(is_rolled_back=False))
        recent = measure.of_totals(Totals.of(newest)) if 0 < len(newest) < len(cells) else {}
        return cls(split, figures(), parts, recent, evaluations)

    def with_takes(self, store: Store, environment: str | None = None, policy: str | None = None) -> "Summary":
        """The same, with what follows from a store's takes and its newest groups."""
        drawn, bottleneck = drawn_in(store, environment, policy), bottleneck_in(store, environment, policy)
        return replace(self, drawn=drawn, bottleneck=bottleneck)

    def flat(self) -> Figures:
        """Every figure under one name. Of each environment's evaluations it has the newest that has ended."""
        parts = {f"{by}/{name}": figures for by, each in self.parts.items() for name, figures in each.items()}
        parts["recent"] = self.recent
        parts |= {f"eval/{each.name}": each.figures for each in self.evaluations if each.state == "ended"}
        whole = self.whole | dict(flat_figures(self.drawn))
        return whole | {f"{part}/{name}": value for part in parts for name, value in parts[part].items()}


def _newest_versions(curves: Curves) -> list[Totals]:
    """The cells of as many of each policy's newest versions as hold `RECENT_GROUPS`."""
    newest: list[Totals] = []
    for policy in curves.parts("policy").values():
        groups = 0.0
        for cells in reversed(policy.parts("version").values()):
            if groups < RECENT_GROUPS:
                newest += cells.values()
                groups += sum(totals["aborted.groups"] for totals in cells.values())
    return newest


def alarms_in(figures: Mapping[str, float]) -> list[Alarm]:
    """What calls for a look among `Summary.flat`. A part is named unless the whole and all its like are as bad."""
    parts: dict[str, dict[str, Figures]] = defaultdict(lambda: defaultdict(dict))
    for key, value in figures.items():
        place, _, name = key.rpartition("/")
        kind, _, part = place.partition("/")
        parts[kind][part][name] = value
    found = [alarm for name in _ALARMS for alarm in _alarms_of(name, parts)]
    # The whole has the change of its worst part, which needn't be said twice.
    placed = {alarm.figure for alarm in found if alarm.kind and alarm.figure in DATED}
    return [alarm for alarm in found if alarm.kind or alarm.figure not in placed]


def _alarms_of(name: str, parts: Mapping[str, Mapping[str, Figures]]) -> Iterator[Alarm]:
    limit, sentence = _ALARMS[name]
    is_everywhere = False
    for kind in ("", *_PLACES):
        known = {part: figures for part, figures in parts.get(kind, {}).items() if name in figures}
        over = sorted((part for part in known if known[part][name] > limit), key=lambda part: -known[part][name])
        if not kind:
            is_everywhere = bool(over)
        elif is_everywhere and len(over) == len(known):
            continue
        for part in over[:_MOST_PARTS_AN_ALARM]:
            figures = known[part]
            change = max(Change, key=lambda each: figures.get(f"forks_changing_{each}", 0))
            said = sentence.format(figures[name], change=change, **figures)
            yield Alarm(_PLACES.get(kind, "").format(part) + said, name, kind, part)
