"""A small recording with everything that a reader of stores has to handle."""

from tests.support.rig import TOOLS, call, results, think, user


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
