"""`python -m tests.stores.write_archive` makes the files and exports of a new archive version. They never change."""

import asyncio
import shutil
import tempfile
from pathlib import Path

import numpy as np

from recorder import read_trajectories
from recorder.archive.schema import ARCHIVE_VERSION
from recorder.encoding import trajectory_json
from recorder.messages import digest_of
from recorder.store.writer import ShardWriter
from tests.stores.write import tiny_model
from tests.support.archives import add
from tests.support.records import turn, with_image
from tests.support.rig import running_rig, user
from tests.support.stores import record_a_group
from trainer_bridge import export

PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)


async def write(folder, scratch):
    """What is expected of the archive comes from its store."""
    store, model = scratch / "tape", tiny_model(scratch)
    writer = ShardWriter(store)
    for name in "pictured", "same-picture":
        pictured = with_image(turn("t", None, [9], [2]), PNG, width=1, height=1)
        await add(writer, name, [pictured], {digest_of(PNG): PNG}, model=model.digest)
    await writer.close()
    async with running_rig(store, model, archive=str(scratch / "archive")) as rig:
        await record_a_group(rig)
        replayed = await rig.session(id="replayed", routed_experts=True, kept_tokens=True, sampling={"top_k": 2})
        rig.engine.say("Kept.", kept=True, versions=[], experts=lambda *ids: np.ones((sum(map(len, ids)) - 1, 2, 1)))
        await replayed.chat([user("é 🦜")])
        await replayed.finish(reward=-0.5, hit_limit=True, reason="time_limit")
        for name in "revised", "deleted":
            agent = await rig.session(id=name, task="t1", metadata={"task": [1, None]})
            await agent.chat([user("Hello.")])
            await agent.finish()
    async with running_rig(store, model, archive=str(scratch / "archive")) as rig:
        await rig.control("/sessions/revised/finish", reward=0.75)
        await rig.http.delete("/sessions/deleted")
        await (await rig.session(id="open")).chat([user("Hello.")])
    shutil.copytree(scratch / "archive", folder / "archive")
    export(store, folder / "rows.jsonl")
    (folder / "trajectories.jsonl").write_bytes(b"\n".join(map(trajectory_json, read_trajectories(store))))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        asyncio.run(write(Path(__file__).with_name(f"archive-{ARCHIVE_VERSION}"), Path(name)))
