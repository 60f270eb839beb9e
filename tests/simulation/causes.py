"""The true cause of an episode's end, from its harness's diary and the ledger of faults. The gateway has no say."""

from dataclasses import dataclass
from enum import Enum

from tests.simulation import parts
from tests.simulation.cluster import CROWD, Span

EDGE_SECONDS = 1
"""The gateway takes a moment to learn of an engine's fault."""
HELD = "Solves its task, after a wait for room in a cache"


class Right(Enum):
    """What has to become of an episode."""

    SCORED = "The policy's doing: has to be scored"
    ABORTED = "Cut short by a fault: has to be aborted"
    CUT_OFF = "Can't be told from one that a restart cut short: has to be aborted"
    OPEN = "The gateway can have no evidence"
    NEVER = "Must not happen"


@dataclass(frozen=True)
class Cause:
    right: Right
    name: str


def cause_of(episode, cluster):
    harness = episode.harness
    faults = [fault for fault in cluster.faults if fault.port in (None, harness.port)]
    if episode.part.cause == parts.ENGINE_500 and _was_ended_by_a_500(episode, cluster.engine):
        cause = Cause(Right.ABORTED, parts.ENGINE_500)
    elif episode.has_timed_out and not (harness.failure and harness.life.ended < episode.finishing.began):
        cause = _of_the_time_limit(episode, faults)
    elif harness.failure:
        cause = _of_a_failed_request(episode, faults)
    elif episode.part.cause == parts.BROKEN_SANDBOX:
        cause = Cause(Right.ABORTED, parts.BROKEN_SANDBOX)
    else:
        cause = Cause(Right.SCORED, episode.part.cause)
    if _has_met_only_a_crowd(episode, faults) and episode.part.cause == parts.SOLVES:
        cause = Cause(Right.SCORED, HELD)
        if episode.has_timed_out or harness.failure:
            cause = Cause(Right.NEVER, "A wait for room in a cache ends an episode")
    if cause.right is not Right.SCORED:
        return cause
    restarts = [fault for fault in faults if fault.is_restart]
    is_being_served = harness.waits[-1].ended > episode.finishing.began if harness.waits else False
    reached_at = harness.asked_at if is_being_served else harness.reached_at
    on_its_own = Span(reached_at, min(harness.life.ended, episode.finishing.began))
    if any(fault.certain.touches(on_its_own) for fault in restarts):
        return Cause(Right.CUT_OFF, "The gateway goes away under a running agent, which doesn't reach it again")
    around_its_end = Span(harness.reached_at, episode.ended + EDGE_SECONDS / 2)
    until_it_is_told = Span(on_its_own.ended, episode.ended)
    if any(
        each.touches(around_its_end) if each.is_of_processes else each.certain.touches(until_it_is_told)
        for each in restarts
    ):
        return Cause(Right.OPEN, "Its agent ends at about the moment of a restart")
    if name := _what_looks_like_a_fault(episode, faults):
        return Cause(Right.OPEN, name)
    if any(fault.certain.overlap(Span(episode.ended, episode.finishing.ended)) for fault in restarts):
        return Cause(Right.SCORED, "Ends by its own doing, and the gateway restarts while it is scored")
    return cause


def _has_met_only_a_crowd(episode, faults):
    met = {fault.name for fault in faults if fault.touches(Span(episode.created.began, episode.finishing.ended))}
    return met == {CROWD} and any(wait.seconds > EDGE_SECONDS for wait in episode.harness.waits)


def _was_ended_by_a_500(episode, engine):
    """One that is sent in the harness's last moment isn't what it gave up on."""
    ended = min(episode.harness.life.ended, episode.finishing.began)
    return engine.failed_at.get(episode.harness.session.id, ended) < ended - EDGE_SECONDS


def _of_the_time_limit(episode, faults):
    life = Span(episode.harness.life.began, episode.finishing.began)
    waits = [Span(wait.began, min(wait.ended, life.ended)) for wait in episode.harness.waits]
    lost = {fault.name: _overlap(waits, [fault.certain]) for fault in faults if fault.overlap(life)}
    edge = EDGE_SECONDS if any(fault.is_of_processes for fault in faults) else 0.1
    if life.seconds - _overlap(waits, [fault.certain for fault in faults]) < episode.part.time_limit - edge:
        name = max(lost, key=lost.get)
        # Only a freeze isn't known at once, so that the limit may fall before the time can be given back.
        return Cause(Right.ABORTED if "frozen" in name else Right.NEVER, f"The time limit falls in {name}")
    if episode.part.cause in (parts.SENDS_STRAYS, parts.FLOODS, parts.STALLS):
        return Cause(Right.SCORED, episode.part.cause)
    return Cause(Right.SCORED, parts.RUNS_OUT_OF_TIME)


def _of_a_failed_request(episode, faults):
    harness = episode.harness
    how, wait = harness.failure.how, harness.failure.wait
    if (how, episode.part.cause) in [(400, parts.IS_REFUSED), ("busy", parts.FLOODS), ("busy", parts.STALLS)]:
        return Cause(Right.SCORED, episode.part.cause)
    if how == 400 and episode.part.cause == parts.JUDGE_IS_REFUSED:
        return Cause(Right.ABORTED, parts.JUDGE_IS_REFUSED)
    since_it_began = Span(episode.created.began, wait.ended)
    struck = [fault for fault in faults if fault.overlap(since_it_began if fault.moves_ports else wait)]
    restarts = [fault for fault in struck if fault.is_restart]
    if how == "timeout":  # A wait that only brushes a restart may simply have been slow.
        struck = [fault for fault in struck if fault not in restarts]
        restarts = [fault for fault in restarts if fault.began + EDGE_SECONDS < wait.ended < fault.ended - EDGE_SECONDS]
    if restarts:
        return Cause(Right.ABORTED, f"A request fails in a restart after {restarts[-1].name}")
    was_mostly_held = _overlap([wait], [fault.certain for fault in struck]) > wait.seconds / 2 + 0.2
    if how == "timeout" and was_mostly_held and not harness.was_answered_in(wait):
        return Cause(Right.ABORTED, f"The harness gives up on {struck[-1].name}")
    if how in (502, 503) and struck and "patience" in struck[-1].name:
        return Cause(Right.ABORTED, f"A request fails in {struck[-1].name}")
    has_met_a_fault = _meets_a_fault(wait, episode, faults) if how == "timeout" else _overlap([wait], faults)
    if how == "timeout" and harness.is_obstructing_itself and not has_met_a_fault:
        return Cause(Right.SCORED, episode.part.cause)
    if how == "timeout" and episode.part.cause == parts.OUTLASTS_ITS_TIMEOUT and not has_met_a_fault:
        return Cause(Right.SCORED, parts.OUTLASTS_ITS_TIMEOUT)
    if how == "timeout" and any(fault.certain.began < wait.ended < fault.certain.ended for fault in struck):
        return Cause(Right.ABORTED, f"The harness gives up on {struck[-1].name}")
    if how == "timeout":
        return Cause(Right.OPEN, "The harness gives up on a reply that is mostly just slow, or is already on its way")
    return Cause(Right.NEVER, f"A request fails ({how}) with no fault to explain it")


def _what_looks_like_a_fault(episode, faults):
    """The ways in which the gateway sees of a policy's own ending just what it would see of a fault's."""
    harness = episode.harness
    if not harness.history:
        return "Its time runs out before its first reply, which leaves nothing to train"
    unanswered = [wait for wait in harness.waits if wait.ended > episode.finishing.began]
    if episode.has_timed_out and _overlap(unanswered, [fault for fault in faults if "frozen" in fault.name]):
        return "Its time runs out in a request that a freeze has just met"
    if harness.forged and _meets_a_fault(harness.forged, episode, faults):
        return "It replays its conversation, as its harness would, and hangs up in a fault"
    return None


def _meets_a_fault(request, episode, faults):
    """A fault that begins just after a hang-up may reach the gateway first. By the agent's end, it is there."""
    return _overlap([Span(request.began, min(episode.ended, episode.finishing.ended))], faults) > 0


def _overlap(spans, others):
    return sum(span.overlap(other) for span in spans for other in others)
