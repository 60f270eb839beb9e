"""People record first, stop the gateway and score later. That costs no session, but a crash does."""

import shutil

from recorder.store.writer import ShardWriter
from tests.support.rig import TOOLS, call, quick_rig, user
from trainer_bridge import export


async def test_a_late_reward_counts_after_a_clean_stop_and_not_after_a_crash_with_or_without_a_restart(tmp_path):
    async with quick_rig(tmp_path / "stopped") as rig:
        rig.engine.say(call())
        agent = await rig.session(id="s")
        await agent.chat([user("Hello.")], tools=TOOLS)
        crashed = shutil.copytree(rig.store, tmp_path / "crashed", symlinks=True)
    (tmp_path / "rewards.csv").write_text("session_id,reward\ns,0\n")

    def scored(store):
        summary = export(store, tmp_path / "rows.jsonl", rewards=tmp_path / "rewards.csv")
        return summary.sessions, summary.abort_reasons

    for _ in range(2):
        assert scored(rig.store) == (1, {})
        assert scored(crashed) == (0, {"gateway_crashed": 1})
        for store in (rig.store, crashed):
            await ShardWriter(store).close()
