"""The true cause of an episode's end, from its harness's diary and the ledger of faults. The gateway has no say."""

from dataclasses import dataclass
from enum import Enum

from tests.simulation import parts
from tests.simulation.cluster import Span

EDGE_SECONDS = 1
"""The gateway takes a moment to learn of an engine's fault."""


class Right(Enum):
    """What has to become of an episode."""

    SCORED = "The policy's doing: has to be scored"
    ABORTED = "Cut short by a fault: has to be aborted"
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
    elif episode.has_timed_out:
        cause = _of_the_time_limit(episode, faults)
    elif harness.failure:
        cause = _of_a_failed_request(episode, faults)
    elif episode.part.cause == parts.BROKEN_SANDBOX:
        cause = Cause(Right.ABORTED, parts.BROKEN_SANDBOX)
    else:
        cause = Cause(Right.SCORED, episode.part.cause)
    if cause.right is Right.SCORED and (name := _what_looks_like_a_fault(episode, faults)):
        return Cause(Right.OPEN, name)
    return cause


def _was_ended_by_a_500(episode, engine):
    """One that is sent in the harness's last moment isn't what it gave up on."""
    ended = min(episode.harness.life.ended, episode.finishing.began)
    return engine.failed_at.get(episode.harness.session.id, ended) < ended - EDGE_SECONDS


def _of_the_time_limit(episode, faults):
    life = Span(episode.harness.life.began, episode.finishing.began)
    waits = [Span(wait.began, min(wait.ended, life.ended)) for wait in episode.harness.waits]
    lost = {fault.name: _overlap(waits, [fault.certain]) for fault in faults if fault.overlap(life)}
    if life.seconds - _overlap(waits, [fault.certain for fault in faults]) < episode.part.time_limit - EDGE_SECONDS:
        name = max(lost, key=lost.get)
        # Only a freeze isn't known at once, so that the limit may fall before the time can be given back.
        return Cause(Right.ABORTED if "frozen" in name else Right.NEVER, f"The time limit falls in {name}")
    if episode.part.cause in (parts.SENDS_STRAYS, parts.FLOODS, parts.STALLS):
        return Cause(Right.SCORED, episode.part.cause)
    return Cause(Right.SCORED, parts.RUNS_OUT_OF_TIME)


def _of_a_failed_request(episode, faults):
    harness = episode.harness
    how, wait = harness.failure.how, harness.failure.wait
    if how == 400 and episode.part.cause == parts.IS_REFUSED:
        return Cause(Right.SCORED, parts.IS_REFUSED)
    since_it_began = Span(episode.created.began, wait.ended)
    struck = [fault for fault in faults if fault.overlap(since_it_began if fault.moves_ports else wait)]
    restarts = [fault for fault in struck if fault.stops or fault.crashes]
    if how == "timeout":  # A wait that only brushes a restart may simply have been slow.
        struck = [fault for fault in struck if fault not in restarts]
        restarts = [fault for fault in restarts if fault.began + EDGE_SECONDS < wait.ended < fault.ended - EDGE_SECONDS]
    if restarts:
        if restarts[-1].stops and harness.is_quiet and not harness.last_reply_made_a_call:
            return Cause(
                Right.OPEN, "A clean stop cuts it short after a reply without a call, and its agent hides that"
            )
        return Cause(Right.ABORTED, f"A request fails in a restart after {restarts[-1].name}")
    was_mostly_held = _overlap([wait], [fault.certain for fault in struck]) > wait.seconds / 2 + 0.2
    if how == "timeout" and was_mostly_held and not harness.was_answered_in(wait):
        return Cause(Right.ABORTED, f"The harness gives up on {struck[-1].name}")
    if how in (502, 503) and struck and "patience" in struck[-1].name:
        return Cause(Right.ABORTED, f"A request fails in {struck[-1].name}")
    has_met_a_fault = _meets_a_fault(wait, episode, faults) if how == "timeout" else _overlap([wait], faults)
    if how in (503, "timeout") and harness.is_obstructing_itself and not has_met_a_fault:
        return Cause(Right.SCORED, episode.part.cause)
    if how == 503 and episode.part.cause == parts.FLOODS:
        return Cause(Right.SCORED, parts.FLOODS)
    if how == "timeout":
        return Cause(Right.OPEN, "The harness gives up on a reply that is mostly just slow, or is already on its way")
    return Cause(Right.NEVER, f"A request fails ({how}) with no fault to explain it")


def _what_looks_like_a_fault(episode, faults):
    """The ways in which the gateway sees of a policy's own ending just what it would see of a fault's."""
    harness = episode.harness
    gave_up = episode.finish.get("hit_limit") or episode.finish.get("agent_failed")
    if not harness.history:
        return "Its time runs out before its first reply, which leaves nothing to train"
    since_its_last_reply = Span(harness.replied_at, episode.finishing.ended)
    strays = [stray for stray in harness.strays if stray.overlap(since_its_last_reply)]
    for fault in faults:
        seems_cut = gave_up or harness.last_reply_made_a_call or strays or harness.background or harness.forged
        if fault.overlap(since_its_last_reply) and (fault.crashes or (fault.stops and seems_cut)):
            return "The gateway restarts between its last reply and its finish"
    unanswered = [wait for wait in harness.waits if wait.ended > episode.finishing.began]
    if episode.has_timed_out and _overlap(unanswered, faults):
        return "Its time runs out in a request that a fault has just met"
    if gave_up and (harness.has_drawn_a_500 or _overlap(strays, faults)):
        return "Its stray request meets a fault or draws a 500, and it then fails or runs out of time"
    if harness.forged and _meets_a_fault(harness.forged, episode, faults):
        return "It replays its conversation, as its harness would, and hangs up in a fault"
    return None


def _meets_a_fault(request, episode, faults):
    """A fault that begins just after a hang-up may reach the gateway first. By the finish, the hang-up is there."""
    return _overlap([Span(request.began, episode.finishing.ended)], faults) > 0


def _overlap(spans, others):
    return sum(span.overlap(other) for span in spans for other in others)
