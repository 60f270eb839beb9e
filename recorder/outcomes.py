"""The outcome rule: an episode is scored for what the policy did, and aborted for what happened to it.

Both mistakes bias training. An outage that is scored 0 punishes a good policy, and a failure that escapes as an abort
rewards a bad one. `docs/concepts/outcomes.md` has the same table in words.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal, Protocol

from recorder.requests import Evidence, Kind, RequestRecord
from recorder.terms import Outcome, Reason

REFUSALS = (Reason.INVALID_REQUEST, Reason.SESSION_BUSY, Reason.CONTEXT_OVERFLOW, Reason.SESSION_LIMIT)
"""The endings of a request that was turned away for what it asked, or for its own session's flood."""

_LIMITS = (Reason.MAX_TOKENS, Reason.LOOP, Reason.HANG_UP, Reason.CONTEXT_OVERFLOW, Reason.SESSION_LIMIT)
_FAULTS = {reason for reason in Reason if reason.outcome is Outcome.ABORTED} - {Reason.HANG_UP_WHILE_HELD}
_ALL_BUT_STRAYS = set(Kind) - {Kind.STRAY}


class Finish(Protocol):
    """What the caller says of how an episode ended."""

    reason: str | None
    hit_limit: bool
    agent_failed: bool
    interrupted: bool
    agent_ended_first: bool | Literal["unknown"] | None


def verdict(evidence: Evidence, finish: Finish) -> tuple[Outcome, str | None]:
    """The outcome and its reason, from the first row that fits."""
    requests = latest(evidence.requests)
    fault = _ending(requests, _FAULTS, _ALL_BUT_STRAYS)
    gave_up_in_a_hold = _ending(requests, [Reason.HANG_UP_WHILE_HELD], _ALL_BUT_STRAYS - {Kind.CLAIMED})
    helper_failed = _ending(requests, list(Reason), [Kind.HELPER])
    limit = _ending(requests, _LIMITS, [Kind.MAIN, Kind.UNREAD])
    flaw = next((request.flaw for request in reversed(requests) if request.flaw), None)

    table: list[tuple[object, Outcome, str | None]] = [
        (finish.interrupted, Outcome.ABORTED, finish.reason or Reason.INTERRUPTED),
        (fault, Outcome.ABORTED, fault),
        (_was_cut_off(evidence, finish), Outcome.ABORTED, evidence.interruption),
        (gave_up_in_a_hold, Outcome.ABORTED, Reason.HANG_UP_WHILE_HELD),
        (finish.agent_failed and flaw and not helper_failed, Outcome.TRUNCATED, flaw),
        (finish.agent_failed, Outcome.ABORTED, finish.reason or Reason.AGENT_FAILED),
        (finish.hit_limit or limit, Outcome.TRUNCATED, finish.reason or limit),
        (True, Outcome.COMPLETED, finish.reason),
    ]
    return next((outcome, reason) for fits, outcome, reason in table if fits)


def latest(requests: Iterable[RequestRecord]) -> list[RequestRecord]:
    """The requests that the episode hasn't got over, in the order of their arrival. Only they decide anything.

    One of the main conversation gets over all before it, and any other over those of its own kind. One that was refused
    gets over nothing but refusals.
    """
    standing: list[RequestRecord] = []
    for request in requests:
        if request.ending in REFUSALS:
            standing = [each for each in standing if each.kind is not request.kind or each.ending not in REFUSALS]
        elif request.kind is Kind.MAIN:
            standing = []
        else:
            standing = [each for each in standing if each.kind is not request.kind]
        standing.append(request)
    return standing


def last_fault(evidence: Evidence) -> Reason | None:
    """The fault that the very last request met, whoever sent it. It explains a harness that then fails."""
    return _ending(evidence.requests[-1:], _FAULTS, set(Kind))


def _was_cut_off(evidence: Evidence, finish: Finish) -> bool:
    """Whether the gateway went away under the agent. If the caller doesn't say, the last reply has to tell."""
    if evidence.interruption is None:
        return False
    if finish.agent_ended_first is not None:
        return not finish.agent_ended_first
    calls = [request.made_a_call for request in evidence.requests if request.kind in (Kind.MAIN, Kind.SUBAGENT)]
    meant_to_go_on = finish.agent_failed or finish.hit_limit or any(calls)
    return evidence.interruption is Reason.GATEWAY_CRASHED or meant_to_go_on


def _ending(requests: Sequence[RequestRecord], endings: Collection[Reason], kinds: Collection[Kind]) -> Reason | None:
    """The first of `endings` that a request of one of these `kinds` ended on."""
    return next((each.ending for each in requests if each.kind in kinds and each.ending in endings), None)
