import time

import pytest

from tests.support.processes import tokentape_in_process
from tests.support.rig import user
from trainer_bridge import prune


@pytest.mark.slow
async def test_old_groups_go_whole_and_their_space_is_freed_under_a_running_gateway(rig):
    members = {
        "old-1": "old",
        "old-2": "old",
        "alone": None,
        "early": "late",
        "waited": "open",
        "late": "late",
        "open": "open",
    }
    agents = {name: await rig.session(id=name, group=group) for name, group in members.items()}
    for name, agent in agents.items():
        await agent.chat([user(" a" * (100_000 if name == "old-1" else 1))])
    for name in list(agents)[:5]:
        await agents[name].finish(reward=1)
    moment = time.time()
    await agents["late"].finish(reward=1)

    assert (
        tokentape_in_process("prune", rig.store, "--older-than", "0s", "--dry-run").stdout
        == "Would remove 5 sessions.\n"
    )
    assert "Removed 0 sessions" in tokentape_in_process("prune", rig.store, "--older-than", "1h").stdout
    assert "such as 7d" in tokentape_in_process("prune", rig.store, "--older-than", "7").stderr
    pruned = prune(rig.store, moment)
    assert (pruned.sessions, pruned.bytes_freed > 500_000) == (3, True)
    assert sum(path.stat().st_size for path in rig.store.glob("shard-*")) < 300_000
    await agents["open"].chat([user("More.")])
    assert [each["id"] for each in await rig.trajectories()] == ["early", "late", "open", "waited"]
    await rig.check(untrained=[0, 1, 2])
