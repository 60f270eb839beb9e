"""Finishes a session's record, by the rule in `recorder.outcomes`, and fills in what a later finish adds."""

import time
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gateway.errors import Conflict
from gateway.options import Finish
from gateway.sessions.signals import with_signals
from recorder.messages import Call, Tool
from recorder.outcomes import verdict
from recorder.requests import Evidence, Kind, RequestRecord
from recorder.session import SessionRecord
from recorder.tally import tally_of
from recorder.terms import GroupState, Outcome, Purpose, Reason
from recorder.tree import Tree


def judge(record: SessionRecord, finish: Finish, tree: Tree) -> SessionRecord:
    """An open session's record, finished. The gateway and every reader of a store judge by this."""
    record = with_signals(record, finish, tree)
    tally = tally_of(tree, record.untrained)
    requests = tuple(_with_its_calls(request, tree, finish) for request in record.evidence.requests)
    evidence = replace(record.evidence, requests=requests)
    outcome, reason = verdict(evidence, finish)
    if finish.outcome:
        outcome, reason = Outcome(finish.outcome), finish.reason
    if outcome is not Outcome.ABORTED and not tally.streams:
        outcome = Outcome.ABORTED
        reason = Reason.NO_TRAINED_TOKENS
    is_aborted = outcome is Outcome.ABORTED
    record = replace(
        record,
        outcome=outcome,
        reason=reason,
        reward=finish.reward,
        finished_at=time.time(),
        tally=tally,
        retried=is_aborted and finish.retry and not finish.interrupted,
    )
    return _abandoned(record) if is_aborted and finish.interrupted else record


def unattended(evidence: Evidence) -> Finish:
    """The finish of a session that nobody finishes. People record first, stop the gateway and score later."""
    return Finish.model_validate({"agent_ended_first": evidence.interruption is not Reason.GATEWAY_CRASHED})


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
        record = _abandoned(record)
    if finish.reason and record.reason in (None, Reason.AGENT_FAILED):
        record = replace(record, reason=finish.reason)
    return with_signals(record, finish, tree)


def _abandoned(record: SessionRecord) -> SessionRecord:
    """That gives up its group, which a reader has to see even before the coordinator has."""
    return replace(record, is_abandoned=True, group_state=GroupState.INCOMPLETE if record.group_size else None)


def _refuse_change(record: SessionRecord, name: str, standing: object, given: object) -> None:
    if standing is not None and given is not None and standing != given:
        raise Conflict(f"Session {record.id} was finished with the {name} {standing}, which can't become {given}.")


def _with_its_calls(request: RequestRecord, tree: Tree, finish: Finish) -> RequestRecord:
    """Add what the calls in a request's reply show. Only a verdict needs that, so no turn pays for it."""
    turns = [tree[turn_id] for turn_id in request.turns]
    if request.kind is Kind.MAIN and not turns:  # The reply before it is still the last.
        turns = [turn for turn in tree.trained() if tree.purpose_of(turn) is Purpose.MAIN][-1:]
    request = replace(request, made_a_call=any(turn.reply.calls for turn in turns))
    if finish.timed_out and request.kind is Kind.MAIN and request.ending is Reason.HANG_UP:
        return replace(request, flaw=Reason.HANG_UP)
    if finish.agent_failed and request.turns and request.kind is not Kind.HELPER and not request.flaw:
        tools = {tool.name: tool for tool in tree.path(turns[0])[0].context.tools}
        if any(_breaks(call, tools[call.name]) for turn in turns for call in turn.reply.calls if call.name in tools):
            return replace(request, flaw=Reason.MALFORMED_CALL)
    return request


def _breaks(call: Call, tool: Tool) -> bool:
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    # The policy's text must set off no regular expression, and the empty registry lets no reference be fetched.
    unchecked = dict.fromkeys(["pattern", "patternProperties"], lambda *_: ())
    schema = tool.parameters or {}
    if "properties" in schema:  # A harness passes the arguments on to a function, which takes no others.
        schema = {"unevaluatedProperties": False} | schema
    validator = validators.extend(Draft202012Validator, unchecked)(schema, registry=Registry())
    with suppress(Exception):  # Harnesses send all kinds of schemas. One that can't be used forbids nothing.
        return not validator.is_valid(msgspec.json.decode(call.arguments))
    return False
