"""The outcome rule: which endings are the policy's doing, and what a caller may add to them."""

import time

from msgspec.structs import replace

from gateway.errors import Conflict
from gateway.options import Finish
from recorder.session import SessionRecord
from recorder.tally import tally_of
from recorder.terms import Outcome, Reason
from recorder.tree import Tree


def judge(record: SessionRecord, finish: Finish, tree: Tree) -> SessionRecord:
    """An open session's record, finished."""
    last, tally = record.evidence.last_request, tally_of(tree.trained(), len(tree.leaves()))
    if record.evidence.interruption is Reason.GATEWAY_CRASHED:
        last = Reason.GATEWAY_CRASHED
    if finish.outcome:
        outcome, reason = Outcome(finish.outcome), finish.reason
    elif finish.agent_failed:
        was_refused = last in (Reason.CONTEXT_OVERFLOW, Reason.SESSION_LIMIT)
        outcome, reason = (Outcome.TRUNCATED, last) if was_refused else (Outcome.ABORTED, finish.reason)
    elif last and last.outcome is Outcome.ABORTED:
        outcome, reason = Outcome.ABORTED, last
    elif last or finish.hit_limit:
        outcome, reason = Outcome.TRUNCATED, finish.reason or last
    else:
        outcome, reason = Outcome.COMPLETED, finish.reason
    if outcome is not Outcome.ABORTED and not tally.trained_tokens:
        outcome, reason = Outcome.ABORTED, Reason.NO_TRAINED_TOKENS
    return replace(record, outcome=outcome, reason=reason, reward=finish.reward, finished_at=time.time(), tally=tally)


def amend(record: SessionRecord, finish: Finish) -> SessionRecord:
    """A finished session's record after another finish, which may repeat what stands or fill in what is missing."""
    stated: dict[str, tuple[object, object]] = {"reward": (record.reward, finish.reward)}
    if record.reason != Reason.NO_TRAINED_TOKENS:  # That verdict overrules a caller, who may well repeat itself.
        stated["outcome"] = (record.outcome, finish.outcome)
    if record.reason not in tuple(Reason):
        stated["reason"] = (record.reason, finish.reason)
    for name, (standing, given) in stated.items():
        if None not in (standing, given) and standing != given:
            raise Conflict(f"Session {record.id} was finished with the {name} {standing}, which can't become {given}.")
    reward = finish.reward if record.reward is None else record.reward
    return replace(record, reward=reward, reason=record.reason or finish.reason)
