import pytest

from recorder.trajectory import build_trajectory
from recorder.tree import Tree
from tests import chaos

pytestmark = pytest.mark.slow


async def test_a_short_chaos_run_loses_nothing(tmp_path, monkeypatch):
    evidence, check = [], chaos.check
    monkeypatch.setattr(
        chaos, "check", lambda *given: evidence.extend([*given[:2], {**given[2]}, given[3]]) or check(*given)
    )
    seen = await chaos.run(tmp_path, seed=0, sessions=16, turns=600, kills=4)
    assert (
        min(seen[name] for name in ("kills", "requests cut by a kill", "engine aborts", "engine errors", "groups fed"))
        > 0
    )

    def without_the_last_turn(record, tree, images):
        return build_trajectory(record, Tree(list(tree)[:-1], tree.delivered), images)

    monkeypatch.setattr("recorder.store.reader.build_trajectory", without_the_last_turn)
    with pytest.raises(AssertionError, match="not one stream"):
        check(*evidence)
