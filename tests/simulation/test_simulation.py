import ast
import inspect
from unittest import mock

import pytest
from msgspec.structs import replace

from gateway.options import Finish
from gateway.sessions.outcome import judge
from recorder import outcomes
from recorder.requests import Kind
from recorder.store.reader import open_store
from tests.simulation import outage, parts
from tests.simulation.causes import Right
from tests.simulation.cluster import GatewayTask
from tests.simulation.run import simulate, wrong_verdicts
from tests.support import virtual_time

pytestmark = pytest.mark.slow


@pytest.fixture
def _quick_retries():
    """The gateway keeps its real delays here."""


def rule_without_row(number):
    """The gateway's own rule, compiled again with one row of its table left out."""
    module = ast.parse(inspect.getsource(outcomes))
    (table,) = [
        node.value for node in ast.walk(module) if isinstance(node, ast.AnnAssign) and node.target.id == "table"
    ]
    del table.elts[number]
    names = {}
    exec(compile(module, outcomes.__file__, "exec"), names)
    return names["verdict"]


def rule_that_mistakes(kind, taken_for):
    def verdict(evidence, finish):
        requests = [replace(each, kind=taken_for) if each.kind is kind else each for each in evidence.requests]
        return outcomes.verdict(replace(evidence, requests=tuple(requests)), finish)

    return verdict


def rule_that_takes_the_agent_to_have(ended_first):
    return lambda evidence, finish: outcomes.verdict(
        evidence, finish.model_copy(update={"agent_ended_first": ended_first})
    )


MISTAKES = {
    "an engine's fault is the policy's": rule_without_row(1),
    "a restart is the policy's": rule_without_row(2),
    "a held wait is the policy's": rule_without_row(3),
    "an agent's failure is never the policy's": rule_without_row(4),
    "an agent's failure is always the policy's": rule_without_row(5),
    "a stray request is the harness's": rule_that_mistakes(Kind.STRAY, Kind.MAIN),
    "a helper's request is the harness's": rule_that_mistakes(Kind.HELPER, Kind.SIDE_CALL),
    "no agent ends before a restart": rule_that_takes_the_agent_to_have(False),
    "the caller isn't asked whether it did": rule_that_takes_the_agent_to_have(None),
}


def judged_again(store, episodes, verdict):
    """What the rule `verdict` makes of the evidence that the gateway kept, and the finishes that it was sent."""
    finishes = {episode.trajectory.id: Finish.model_validate(episode.finish) for episode in episodes}
    with open_store(store) as opened, mock.patch("gateway.sessions.outcome.verdict", verdict):
        stored = [member for group in opened.groups() for member in group if member.record.id in finishes]
        return {s.record.id: judge(s.record, finishes[s.record.id], s.shard.tree(s.record)).outcome for s in stored}


@pytest.mark.timeout(400)
def test_a_short_simulation_finds_no_wrong_verdict_but_finds_each_planted_mistake(tmp_path):
    episodes = virtual_time.run(simulate(tmp_path, seed=0, least_episodes=1, gateway=GatewayTask))
    wrong = wrong_verdicts(episodes)
    assert not wrong, "\n".join(wrong)
    decided = {episode.cause.name for episode in episodes if episode.cause.right is not Right.OPEN}
    assert {part.cause for part in parts.DECK} <= decided

    real = {episode.trajectory.id: episode.trajectory.outcome for episode in episodes}
    assert judged_again(tmp_path / "tape", episodes, outcomes.verdict) == real
    unnoticed = []
    for name, verdict in MISTAKES.items():
        found = judged_again(tmp_path / "tape", episodes, verdict)
        if not wrong_verdicts(episodes, lambda episode, found=found: found[episode.trajectory.id]):
            unnoticed.append(name)
    assert not unnoticed, unnoticed


async def test_no_harness_on_the_sdks_defaults_sees_a_short_outage(tmp_path):
    figures = await outage.run(tmp_path, sessions=8, seconds=12, time_limit=10)
    assert figures["longest wait"] > 10  # So a stream had begun its keep-alives, and the time limit was passed.
