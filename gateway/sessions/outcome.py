"""Finishes a session's record: its verdict, by the rule in `recorder.outcomes`, and its other signals and metadata."""

import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from gateway.errors import Conflict, InvalidRequest
from gateway.options import Finish
from gateway.sessions.kinds import opening_helper_turns
from recorder.messages import Call, Tool
from recorder.outcomes import verdict
from recorder.requests import Evidence, Kind, RequestRecord
from recorder.scoring import Signals
from recorder.session import SessionRecord, tally_of
from recorder.terms import FinishReason, GroupState, Outcome, Purpose, Reason
from recorder.tree import Tree
from recorder.turn import Turn


def judge(record: SessionRecord, finish: Finish, tree: Tree) -> SessionRecord:
    """An open session's record, finished. The gateway and every reader of a store judge by this."""
    record = with_signals(record, finish, tree)
    others = [] if finish.agents_turns is None else list(tree)[finish.agents_turns :]
    if not record.options.get("policy_models"):
        others += opening_helper_turns(tree)
    untrained = [*record.untrained, *(turn.id for turn in others if not turn.is_helpers)]
    record = replace(record, untrained=tuple(dict.fromkeys(untrained)))
    tally = tally_of(tree, record.untrained)
    if finish.agent_ended_first == "unknown":
        has_ended = not (finish.agent_failed or finish.hit_limit) and _has_final_answer(tree)
        finish = finish.model_copy(update={"agent_ended_first": has_ended})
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


def _has_final_answer(tree: Tree) -> bool:
    """Whether the policy has called tools in each turn and then answered, after which an agent asks it no more."""
    path = tree.path(next((turn for turn in reversed(tree) if not turn.is_helpers), None))
    if len(path) < 2:
        return False
    *steps, answer = path
    is_answer = answer.finish_reason is FinishReason.STOP and not (answer.reply.calls or answer.flaw)
    has_arrived = tree.purpose_of(answer) is Purpose.MAIN and tree.delivered.get(answer.id, False)
    return is_answer and has_arrived and all(step.reply.calls for step in steps)


def unattended(evidence: Evidence) -> Finish:
    """The finish of a session that nobody finishes. People record first, stop the gateway and score later."""
    return Finish(agent_ended_first=evidence.interruption is not Reason.GATEWAY_CRASHED)


def amend(record: SessionRecord, finish: Finish, tree: Tree) -> SessionRecord:
    """A finished session's record after another finish, which may repeat what stands or fill in what is missing."""
    _refuse_change(record, "reward", record.reward, finish.reward)
    if record.reason != Reason.NO_TRAINED_TOKENS:  # That verdict overrules a caller, who may well repeat itself.
        _refuse_change(record, "outcome", record.outcome, finish.outcome)
    if record.reason not in tuple(Reason):
        _refuse_change(record, "reason", record.reason, finish.reason)

    if record.reward is None and finish.reward is not None:
        record = replace(record, reward=finish.reward, scored_at=time.time())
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


class TurnNames:
    """Finds a session's turns by what a caller calls them: a turn's id, or the id of the reply that the SDK showed."""

    def __init__(self, session_id: str, turns: Iterable[Turn]) -> None:
        self._session_id = session_id
        self._turns: dict[str, list[Turn]] = {}
        for turn in turns:
            for name in filter(None, (turn.id, turn.request.reply_id)):
                self._turns.setdefault(name, []).append(turn)

    def find(self, name: str, field: str) -> list[Turn]:
        """The turn of this name, or all the choices of a reply. `field` tells an error where the name was given."""
        if name not in self._turns:
            raise InvalidRequest(
                f"{field} names the turn {name[:200]!r}, which session {self._session_id} doesn't have. "
                "Give a turn's id, or the id of its reply."
            )
        return self._turns[name]


def with_signals(record: SessionRecord, signals: Signals, tree: Tree, *, replaces: bool = False) -> SessionRecord:
    """A record with more signals filled in. Raises for an unknown turn, and for a reward that contradicts one it has.

    Args:
        record: The session, open or finished.
        signals: What to add.
        tree: Its turns. They are read only if `signals` names some.
        replaces: Whether a new reward takes the place of an old one, in place of being refused.
    """
    turn_rewards: dict[str, float] = {}
    untrained = dict.fromkeys(record.untrained)
    if signals.names_turns:
        names = TurnNames(record.id, tree.sampled())
        for name, reward in signals.turn_rewards.items():
            for turn in names.find(name, "turn_rewards"):
                if turn_rewards.setdefault(turn.id, reward) != reward:
                    raise InvalidRequest(f"turn_rewards gives the turn {turn.id} two rewards, under two of its names.")
        for name in signals.untrained:
            untrained |= dict.fromkeys(turn.id for turn in names.find(name, "untrained"))
    if not replaces:
        for kind, old, new in (
            ("reward", record.rewards, signals.rewards),
            ("reward for the turn", record.turn_rewards, turn_rewards),
        ):
            for name, reward in new.items():
                if (known := old.get(name, reward)) != reward:
                    raise Conflict(
                        f"Session {record.id} has the {kind} {name!r} of {known}, which can't become {reward}."
                    )

    tally = record.tally
    if tally and len(untrained) > len(record.untrained):
        tally = tally_of(tree, untrained)
    return replace(
        record,
        rewards=record.rewards | signals.rewards,
        turn_rewards=record.turn_rewards | turn_rewards,
        untrained=tuple(untrained),
        metadata=record.metadata | signals.metadata,
        tally=tally,
    )
