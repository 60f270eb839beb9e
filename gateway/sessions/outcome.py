"""The outcome rule: an episode is scored for what the policy did, and aborted for what happened to it.

Both mistakes bias training. An outage that is scored 0 punishes a good policy, and a failure that escapes as an abort
rewards a bad one. `docs/how-it-works.md` has the same table in words.
"""

import time

from msgspec.structs import replace

from gateway.errors import Conflict
from gateway.options import Finish
from gateway.sessions.signals import with_signals
from recorder.evidence import Evidence
from recorder.session import SessionRecord
from recorder.tallying import tally_of_tree
from recorder.terms import FinishReason, Outcome, Purpose, Reason
from recorder.tree import Tree
from recorder.turn import Turn

_FAULTS = (
    Reason.ENGINE_FAILED,
    Reason.BAD_EVIDENCE,
    Reason.GATEWAY_FAILED,
    Reason.OVERLOADED,
    Reason.MODEL_CHANGED,
    Reason.TEMPLATE_DRIFT,
)
_LIMITS_THAT_REFUSE = (Reason.CONTEXT_OVERFLOW, Reason.SESSION_LIMIT)
_CUT_BY = {FinishReason.LENGTH: Reason.MAX_TOKENS, FinishReason.LOOP: Reason.LOOP}


def judge(record: SessionRecord, finish: Finish, tree: Tree) -> SessionRecord:
    """An open session's record, finished. The gateway and every reader of a store judge by this."""
    record = with_signals(record, finish, tree)
    tally = tally_of_tree(tree, record.untrained)
    outcome, reason = verdict(record.evidence, finish, tree)
    if outcome is not Outcome.ABORTED and not tally.streams:
        outcome = Outcome.ABORTED
        reason = Reason.NO_TRAINED_TOKENS
    is_aborted = outcome is Outcome.ABORTED
    return replace(
        record,
        outcome=outcome,
        reason=reason,
        reward=finish.reward,
        finished_at=time.time(),
        tally=tally,
        is_abandoned=is_aborted and finish.interrupted,
        retried=is_aborted and finish.retry and not finish.interrupted,
    )


def verdict(evidence: Evidence, finish: Finish, tree: Tree) -> tuple[Outcome, str | None]:
    """The outcome and its reason: the caller's own, or else those of the first row that fits."""
    if finish.outcome:
        return Outcome(finish.outcome), finish.reason
    if finish.interrupted:
        return Outcome.ABORTED, finish.reason or Reason.INTERRUPTED

    gave_up = finish.agent_failed or finish.hit_limit
    endings = [evidence.last_request, evidence.side_call]
    if gave_up:
        endings.append(evidence.stray)
    fault = next((ending for ending in endings if ending in _FAULTS), None)
    crashed = evidence.interruption is Reason.GATEWAY_CRASHED and not finish.agent_ended_first
    stopped = evidence.interruption is Reason.GATEWAY_STOPPED
    meant_to_go_on = stopped and (gave_up or _last_reply_made_a_call(tree))
    if finish.agent_ended_first is not None:
        meant_to_go_on = stopped and not finish.agent_ended_first
    policy_failure = _refusal(evidence) or _flaw_of_last_main_reply(tree)

    table: list[tuple[object, Outcome, str | None]] = [
        (fault, Outcome.ABORTED, fault),
        (crashed, Outcome.ABORTED, Reason.GATEWAY_CRASHED),
        (Reason.GATEWAY_STOPPED in endings or meant_to_go_on, Outcome.ABORTED, Reason.GATEWAY_STOPPED),
        (Reason.HANG_UP_WHILE_HELD in endings, Outcome.ABORTED, Reason.HANG_UP_WHILE_HELD),
        (finish.agent_failed and policy_failure, Outcome.TRUNCATED, policy_failure),
        (finish.agent_failed, Outcome.ABORTED, finish.reason or Reason.AGENT_FAILED),
        (finish.hit_limit or evidence.last_request, Outcome.TRUNCATED, finish.reason or evidence.last_request),
        (True, Outcome.COMPLETED, finish.reason),
    ]
    return next((outcome, reason) for fits, outcome, reason in table if fits)


def amend(record: SessionRecord, finish: Finish, tree: Tree) -> SessionRecord:
    """A finished session's record after another finish, which may repeat what stands or fill in what is missing."""
    _refuse_change(record, "reward", record.reward, finish.reward)
    if record.reason != Reason.NO_TRAINED_TOKENS:  # That verdict overrules a caller, who may well repeat itself.
        _refuse_change(record, "outcome", record.outcome, finish.outcome)
    if record.reason not in tuple(Reason):
        _refuse_change(record, "reason", record.reason, finish.reason)

    if record.reward is None:
        record = replace(record, reward=finish.reward)
    if finish.interrupted and record.reward is None and record.outcome is not Outcome.ABORTED:
        # Its reward will never come, as after a time limit. The others of its group would be the quick ones.
        record = replace(record, is_abandoned=True)
    if finish.reason and record.reason in (None, Reason.AGENT_FAILED):
        record = replace(record, reason=finish.reason)
    return with_signals(record, finish, tree)


def limit_that_cut(turn: Turn) -> Reason | None:
    """`max_tokens` or `loop`, if the reply didn't reach its own end."""
    return _CUT_BY.get(turn.finish_reason)


def _refuse_change(record: SessionRecord, name: str, standing: object, given: object) -> None:
    if standing is not None and given is not None and standing != given:
        raise Conflict(f"Session {record.id} was finished with the {name} {standing}, which can't become {given}.")


def _refusal(evidence: Evidence) -> Reason | None:
    if evidence.last_request in _LIMITS_THAT_REFUSE:
        return evidence.last_request
    return evidence.refusal


def _last_reply_made_a_call(tree: Tree) -> bool:
    last_reply = _last_reply(tree, _replies(tree), (Purpose.MAIN, Purpose.SUBAGENT))
    return any(turn.reply.calls for turn in last_reply)


def _flaw_of_last_main_reply(tree: Tree) -> Reason | None:
    """Where there is a conversation, its last reply counts too, or a stray request after it would hide its flaw."""
    replies = _replies(tree)
    in_a_conversation = [turn for turn in replies if turn.parent or _has_history(turn)]
    for candidates in (replies, in_a_conversation):
        for turn in _last_reply(tree, candidates, (Purpose.MAIN,)):
            if flaw := limit_that_cut(turn) or turn.flaw:
                return flaw
    return None


def _has_history(root: Turn) -> bool:
    return any(message.role == "assistant" for message in root.context.replayed)


def _replies(tree: Tree) -> list[Turn]:
    """The turns that the harness got, oldest first."""
    return [turn for turn in tree.trained() if "compaction_summary" not in turn.provenance]


def _last_reply(tree: Tree, replies: list[Turn], purposes: tuple[Purpose, ...]) -> list[Turn]:
    """The choices of the last of `replies` that belongs to a conversation with one of these purposes."""
    for last in reversed(replies):
        if tree.purpose_of(last) in purposes:
            return [turn for turn in replies if turn.request.id == last.request.id]
    return []
