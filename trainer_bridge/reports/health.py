"""Whether a run is healthy, in figures that a trainer can log at each step, and in words."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from recorder.session import SessionRecord
from recorder.store.reader import open_store
from recorder.tally import Tally, tally_of
from recorder.terms import Event, FinishReason, Outcome
from recorder.trajectory import Trajectory
from trainer_bridge.groups import by_group, exclusion_of

_TURN_SHARES = {"repeating": Event.REPETITION, "malformed": Event.MALFORMED_CALL, "drifting": Event.TEMPLATE_DRIFT}

_ALARMS = {
    "aborted_share": (
        0.1,
        "{:.0%} of finished sessions are aborted. If the policy can cause that, it escapes its score.",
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


def report(
    sessions: str | os.PathLike[str] | Iterable[Trajectory], *, current_version: int | None = None
) -> dict[str, float]:
    """The figures of a store, or of one step's trajectories. One that has nothing to be taken from is left out.

    Lag is counted from `current_version`, or else from the newest version in the session's own group.
    """
    if not isinstance(sessions, str | os.PathLike):
        return figures_of(by_group(sessions), current_version)
    with open_store(Path(sessions)) as store:
        return figures_of(([member.record for member in members] for members in store.groups()), current_version)


def alarms(figures: Mapping[str, float]) -> list[str]:
    """A sentence for each figure of a report that calls for a look."""
    return [words.format(figures[name]) for name, (limit, words) in _ALARMS.items() if figures.get(name, 0) > limit]


def figures_of(
    groups: Iterable[Sequence[Trajectory] | Sequence[SessionRecord]], current_version: int | None = None
) -> dict[str, float]:
    totals: dict[str, float] = Counter()  # type: ignore[assignment]
    lags: Counter[int] = Counter()
    for group in groups:
        is_waiting = any(session.outcome is Outcome.OPEN for session in group)
        rewards = [session.reward or 0 for session in group if not exclusion_of(session, is_waiting)]
        ended = [(each, _tally(each)) for each in group if each.outcome in (Outcome.COMPLETED, Outcome.TRUNCATED)]
        totals["groups"] += bool(rewards)
        totals["no_spread"] += len(set(rewards)) == 1
        totals["counted"] += len(rewards)
        totals["reward"] += sum(rewards)
        lags.update(_lags([tally for _, tally in ended], current_version))
        for session in group:
            totals[session.outcome] += 1
        for session, tally in ended:
            own = {"ended": 1, "unrewarded": session.reward is None}
            own |= {"turns": tally.turns, "streams": tally.streams, "tokens": tally.trained_tokens}
            own |= {name: min(tally.turns, session.counters.get(event, 0)) for name, event in _TURN_SHARES.items()}
            for name, amount in (own | tally.finish_reasons).items():
                totals[name] += amount
    return _figures(totals, lags)


def _figures(totals: Mapping[str, float], lags: Counter[int]) -> dict[str, float]:
    finished = sum(totals[outcome] for outcome in Outcome) - totals[Outcome.OPEN]
    ratios = {
        "reward_mean": (totals["reward"], totals["counted"]),
        "aborted_share": (totals[Outcome.ABORTED], finished),
        "unrewarded_share": (totals["unrewarded"], finished),
        "truncated_share": (totals[Outcome.TRUNCATED], totals["ended"]),
        **{f"{name}_share": (totals[name], totals["turns"]) for name in _TURN_SHARES},
        "no_spread_share": (totals["no_spread"], totals["groups"]),
        **{f"{name}_per_session": (totals[name], totals["ended"]) for name in ("streams", "turns")},
        "trained_tokens_per_session": (totals["tokens"], totals["ended"]),
        "version_lag_mean": (sum(lag * count for lag, count in lags.items()), lags.total()),
    }
    return {
        **{f"sessions_{outcome}": totals[outcome] for outcome in Outcome},
        "groups": totals["groups"],
        **{f"turns_ending_{reason}": totals[reason] for reason in FinishReason},
        **{name: part / whole for name, (part, whole) in ratios.items() if whole},
        **({"version_lag_max": max(lags)} if lags else {}),
    }


def _tally(session: Trajectory | SessionRecord) -> Tally:
    if isinstance(session, SessionRecord):
        return session.tally or Tally()
    return tally_of([turn for turn in session.turns if turn.delivered is not False], len(session.streams))


def _lags(tallies: list[Tally], current_version: int | None) -> list[int]:
    """Of the sessions that have integer versions."""
    numbered = [[int(v) for v in tally.versions if v and re.fullmatch(r"-?[0-9]+", v)] for tally in tallies]
    newest = max((version for versions in numbered for version in versions), default=0)
    return [(newest if current_version is None else current_version) - min(each) for each in numbered if each]
