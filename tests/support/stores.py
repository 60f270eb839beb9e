"""A small recording with everything that a reader of stores has to handle, and a way to falsify one."""

import sqlite3
from contextlib import closing

from recorder.sources import source_at
from recorder.store.rows import _checksum
from tests.support.rig import TOOLS, call, results, think, user
from trainer_bridge.audit.ids import IdChecker


async def record_a_group(rig):
    """Session `forked` scores 1 with a tool turn and two endings, `plain` scores 0, and `lost` is aborted."""
    rig.engine.say(think("Look first.") + call("ls"), "Found it.", "Found nothing.")
    forked, task = (
        await rig.session(id="forked", group="g"),
        [{"role": "system", "content": "Be brief."}, user("Find it.")],
    )
    reply = await forked.chat(task, tools=TOOLS)
    for result in ("a.txt", "nothing"):
        await forked.chat([*task, reply, *results(reply, result)], tools=TOOLS)
    await forked.finish(reward=1)
    for name, finish in {"plain": {"reward": 0}, "lost": {"outcome": "aborted", "reason": "no sandbox"}}.items():
        agent = await rig.session(id=name, group="g")
        await agent.chat(task, tools=TOOLS)
        await agent.finish(**finish)


def change(store, sql, *values):
    """The checksums are mended, so that the store looks as if a faulty gateway had written it so."""
    with closing(sqlite3.connect(store / "shard-000.sqlite")) as db, db:
        found = db.execute(sql, values).fetchone()
        for number, *row, _ in db.execute("SELECT * FROM turns").fetchall():
            db.execute("UPDATE turns SET checksum = ? WHERE number = ?", (_checksum(row), number))
        for number, *row, _, rewritten, images in db.execute("SELECT rowid, * FROM contexts").fetchall():
            checksum = _checksum([*row, rewritten or "", images or ""])
            db.execute("UPDATE contexts SET checksum = ? WHERE rowid = ?", (checksum, number))
        return found


def check_ids(store, model=None):
    """The audit's check of the ids alone. A `model` that is loaded already saves loading the store's."""
    with source_at(store) as source, source.open() as opened:
        sessions = [stored for group in opened.groups() for stored in group]
        checker = IdChecker(source, str(source.model_folder(sessions[0].record.model)), None)
        if model:
            checker._model = lambda *_: model
        for stored in sessions:
            checker.add_session(stored.record, stored.shard.tree(stored.record))
    return checker.result()
