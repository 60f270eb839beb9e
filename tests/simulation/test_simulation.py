import ast
import asyncio
import inspect

import pytest
from msgspec.structs import replace

from gateway.options import Finish
from gateway.sessions import outcome
from recorder.store.reader import open_store
from tests.simulation import outage, parts
from tests.simulation.causes import Right
from tests.simulation.run import few_faults, simulate, wrong_verdicts

pytestmark = pytest.mark.slow


def rule_without_row(number):
    """The gateway's own rule, compiled again with one row of its table left out."""
    module = ast.parse(inspect.getsource(outcome))
    (table,) = [node for node in ast.walk(module) if isinstance(node, ast.AnnAssign) and node.target.id == "table"]
    del table.value.elts[number]
    names = {}
    exec(compile(module, outcome.__file__, "exec"), names)
    return names["judge"]


def rule_that_misreads(mistake):
    def judge(record, finish, tree):
        return outcome.judge(replace(record, evidence=mistake(record.evidence)), finish, tree)

    return judge


MISTAKES = {
    "an engine's fault is the policy's": rule_without_row(0),
    "a crash is the policy's": rule_without_row(1),
    "a clean stop is the policy's": rule_without_row(2),
    "a held wait is the policy's": rule_without_row(3),
    "an agent's failure is never the policy's": rule_without_row(4),
    "an agent's failure is always the policy's": rule_without_row(5),
    "a stray request counts": rule_that_misreads(lambda seen: replace(seen, side_call=seen.side_call or seen.stray)),
    "a refusal is forgotten": rule_that_misreads(lambda seen: replace(seen, refusal=None)),
}


def judged_again(store, episodes, judge):
    """What `judge` makes of the evidence that the gateway kept, and the finishes that it was sent."""
    finishes = {episode.trajectory.id: Finish.model_validate(episode.finish) for episode in episodes}
    with open_store(store) as opened:
        stored = [member for group in opened.groups() for member in group]
        return {s.record.id: judge(s.record, finishes[s.record.id], s.shard.tree(s.record)).outcome for s in stored}


@pytest.mark.timeout(400)
def test_a_short_simulation_finds_no_wrong_verdict_but_finds_each_planted_mistake(tmp_path):
    episodes = asyncio.run(simulate(tmp_path, seed=0, least_episodes=200, faults=few_faults, at_once=64))
    wrong = wrong_verdicts(episodes)
    assert not wrong, "\n".join(wrong)
    decided = {episode.cause.name for episode in episodes if episode.cause.right is not Right.OPEN}
    assert {parts.SOLVES, parts.RUNS_OUT_OF_TIME, parts.FAILS_ON_A_REPLY, parts.SENDS_STRAYS, parts.FLOODS} <= decided

    real = {episode.trajectory.id: episode.trajectory.outcome for episode in episodes}
    assert judged_again(tmp_path / "tape", episodes, outcome.judge) == real
    unnoticed = []
    for name, judge in MISTAKES.items():
        outcomes = judged_again(tmp_path / "tape", episodes, judge)
        if not wrong_verdicts(episodes, lambda episode, outcomes=outcomes: outcomes[episode.trajectory.id]):
            unnoticed.append(name)
    assert not unnoticed, unnoticed


async def test_no_harness_on_the_sdks_defaults_sees_a_short_outage(tmp_path):
    figures = await outage.run(tmp_path, sessions=8, seconds=12, time_limit=10)
    assert figures["longest wait"] > 10  # So a stream had begun its keep-alives, and the time limit was passed.
