"""`python -m tests.stores.write_run FILE.tar.xz` records a whole run under two workers, and packs what it left.

To record an earlier release, run this file as a script in its checkout, with `PYTHONPATH=.`. The packs never change.

| In a pack | Is |
|---|---|
| `model/` | What to serve the stores with |
| `crashed/` | The store as a kill left it, with its write-ahead logs |
| `tape/`, `archive/` | The store after two more gateways, which stopped cleanly, and a prune; and its archive |
| `exports/<source>/` | Each of `EXPORTS` and the trajectories, of those three |
| `rewards/<source>.jsonl` | A reward for each session that has none |
| `saved.json` | The keys of the open sessions, the positions that trainers hold, and what the gateway last answered |

Sessions that were left open are named for what came next: the gateway `crashed`, was `restarted`, or `stopped`.
"""

import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import httpx
import numpy as np

from recorder import read_trajectories
from recorder.encoding import trajectory_json
from tests.support.engine import ScriptedEngine
from tests.support.groups import member, take, whole_group
from tests.support.models import QWEN_PLAIN, QWEN_SPECIAL, QWEN_SPLIT, add_tokens, byte_level_tokenizer, chat_model
from tests.support.models import write_model as write_text_model
from tests.support.processes import gateway_process, tokentape
from tests.support.rig import TOOLS, Agent, Rig, assistant, call, results, think, until, user
from tests.support.stores import record_a_group
from tests.support.vision import Eyes, picture, showing, write_processor
from trainer_bridge import Filter, export

ADMIN_KEY = "admin-key-of-the-fixture"
FOR_EVER = {"idle_timeout": 1e12}
HELLO = [user("Hello.")]
MORE = [*HELLO, assistant("Done."), user("More.")]
SIDE_CALL = {"X-Tokentape-Purpose": "side_call"}
SOURCES = ("crashed", "tape", "archive")
EXPORTS = {
    "streams.jsonl": {"text": True},
    "streams.parquet": {},
    "sessions.jsonl": {"format": "sessions"},
    "sessions.parquet": {"format": "sessions"},
    "tinker.jsonl": {"format": "tinker"},
    "sft.jsonl": {"format": "sft", "reasoning": True},
    "atif.jsonl": {"format": "atif"},
    "evaluation.jsonl": {"only": Filter(split="eval")},
    "incomplete.jsonl": {"incomplete": True, "final_only": True, "estimator": "leave_one_out"},
    "fresh.jsonl": {"current_version": 7, "max_lag": 1},
}
NOT_KEPT = ("*.lock", "*.stopping", "*@*", "*-shm", "reserve-*", "cache")
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function.name }} {% endfor %}go in <tool_call> tags.<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}
{%- if message.content is string %}{{ message.content }}{% else %}
{%- for part in message.content or [] %}
{%- if part.type == "text" %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}
{%- endfor %}{% endif %}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def write_model(folder):
    """A token for each byte, with reasoning, calls and images."""
    folder.mkdir()
    tokenizer = byte_level_tokenizer({bytes([byte]): byte for byte in range(256)}, [], QWEN_SPLIT)
    add_tokens(tokenizer, QWEN_SPECIAL, QWEN_PLAIN)
    (folder / "template").write_text(TEMPLATE)
    write_text_model(folder, tokenizer, folder / "template", eos_token="<|im_end|>")
    (folder / "template").unlink()
    write_processor(folder, "qwen3_vl")
    config = {"model_type": "qwen3_vl", "vision_config": {}, "num_hidden_layers": 2, "num_experts_per_tok": 1}
    (folder / "config.json").write_text(json.dumps(config))


class Run(Rig):
    """Sends each session's turns to its own worker. `keys` has each one's key, and its port less the front's."""

    def __init__(self, stack, engine, store, keys):
        super().__init__(stack, engine, store)
        self.keys = keys

    async def session(self, headers=None, **settings):
        response = await self.http.post("/sessions", json=FOR_EVER | settings, headers=headers)
        created = response.raise_for_status().json()
        worker = httpx.URL(created["base_url"]).port - httpx.URL(self.url).port
        self.keys[created["id"]] = {"api_key": created["api_key"], "worker": worker}
        return self.agent(created["id"])

    def agent(self, name):
        return AgentAtItsWorker(self, {"id": name, **self.keys[name]})

    async def answered(self, name, **settings):
        agent = await self.session(id=name, **settings)
        await agent.chat(HELLO)
        return agent

    async def announce(self, version):
        self.engine.version = version
        await self.control("/policy/resume", version=version)


class AgentAtItsWorker(Agent):
    @property
    def url(self):
        port = httpx.URL(self.rig.url).port + self.rig.keys[self.id]["worker"]
        return f"http://127.0.0.1:{port}/sessions/{self.id}/v1"


@contextlib.asynccontextmanager
async def serving(folder, keys, *flags, **options):
    """`tokentape serve` on the store `tape` in `folder`. Gives a `Run`, whose `process` is the gateway."""
    model = chat_model(folder / "model")
    async with contextlib.AsyncExitStack() as stack:
        engine = ScriptedEngine(model.vocabulary, context_length=2000)
        engine.eyes = Eyes(model)
        await stack.enter_async_context(engine.serving())
        run = Run(stack, engine, folder / "tape", keys)
        flags += ("--model", "model", "--engine", engine.url, "--workers", 2, "--admin-key", ADMIN_KEY)
        url, run.process = await stack.enter_async_context(gateway_process(folder, *flags, cwd=folder, **options))
        run.attach(url, ADMIN_KEY)
        yield run


async def fail(agent, messages, **request):
    """The engine refuses the request."""
    agent.rig.engine.then("No.", status=400)
    assert (await agent.post(messages=messages, **request)).status_code == 502


async def hang_up(agent, messages):
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(agent.post(messages=messages), 0.5)
    await asyncio.sleep(0.2)


async def leave_sessions_open(run, prefix):
    """One for each way in which a session's last request can have ended. None of them has a group."""
    await run.session(id=f"{prefix}-unused")
    await run.answered(f"{prefix}-answered", headers={"X-Tokentape-Owner": "a-recorder"})
    run.engine.say(call())
    await (await run.session(id=f"{prefix}-called")).chat(HELLO, tools=TOOLS)
    await run.answered(f"{prefix}-max-tokens", sampling={"max_tokens": 3})
    refused = await run.answered(f"{prefix}-refused")
    assert (await refused.post(messages=MORE, n=0)).status_code == 400
    overflowed = await run.answered(f"{prefix}-overflowed")
    assert (await overflowed.post(messages=[*MORE, user("a" * 2000)])).status_code == 400
    await fail(await run.answered(f"{prefix}-engine-failed"), MORE)
    await fail(await run.answered(f"{prefix}-side-call-failed"), [user("A title?")], headers=SIDE_CALL)
    recovered = await run.answered(f"{prefix}-recovered")
    await fail(recovered, MORE)
    await recovered.chat(MORE)

    impatient = await run.answered(f"{prefix}-hung-up")
    run.engine.say("Late.", gate=asyncio.Event())
    await hang_up(impatient, MORE)
    held, stray = await run.answered(f"{prefix}-hung-up-in-a-pause"), await run.answered(f"{prefix}-stray")
    await run.control("/policy/pause")
    await hang_up(held, MORE)
    await hang_up(stray, [user("Something else.")])
    await run.control("/policy/resume")


async def finish_groups(run):
    await whole_group(run, "no-spread", (1.0, 1.0), task="easy")
    await whole_group(run, "evaluated", task="easy", split="eval")
    await whole_group(run, "unscored", (None, None))
    await record_a_group(run)

    await member(run, "retried", 2, None, outcome="aborted", reason="no sandbox", retry=True)
    await whole_group(run, "retried", task="hard")
    await member(run, "one-aborted", 3, None, agent_failed=True)
    await member(run, "one-aborted", 3, 0.0, hit_limit=True, reason="time_limit")
    await member(run, "one-aborted", 3, 0.5)
    await member(run, "all-aborted", 1, None, outcome="aborted")
    await member(run, "interrupted", 2)
    await member(run, "interrupted", 2, None, interrupted=True)
    await member(run, "closed", 2)
    (await run.http.post("/groups/close", json={"name": "closed"})).raise_for_status()
    await member(run, "half-begun", 2)
    for name, size in {"half-finished": {"group_size": 2}, "half-finished-unsized": {}}.items():
        await (await run.answered(f"{name}-1", group=name, **size)).finish(reward=1)
        await run.answered(f"{name}-2", group=name, **size)

    await (await run.answered("deleted")).finish(reward=1)
    (await run.http.delete("/sessions/deleted")).raise_for_status()


async def finish_a_group_of_every_feature(run):
    async def joined(name, **settings):
        return await run.session(id=name, group="features", group_size=7, task="hard", **settings)

    signals = await joined("signals", metadata={"row": [1, None]}, policy_models=["policy"])
    first = (await signals.post(messages=HELLO, model="policy")).json()["id"]
    second = (await signals.post(messages=MORE, model="policy")).json()["id"]
    await signals.chat([user("Is it right?")], model="judge")
    await signals.chat([user("A title?")], model="policy", headers=SIDE_CALL)
    await signals.chat([user("A part of it.")], model="policy", headers={"X-Tokentape-Purpose": "subagent"})
    await signals.finish(reward=1, rewards={"tests": 0.5}, turn_rewards={second: 0.25}, untrained=[first])

    branch = await joined("branch", start_from={"session": "signals", "turn": first})
    await branch.chat(MORE, n=2)
    await branch.finish(reward=0.1)

    pictured = await joined("pictured")
    await pictured.chat([showing("What is this?", picture(0, 8, 8))])
    await pictured.finish(reward=0.2)

    compacted = await joined("compacted", compaction={"threshold": 1800, "keep_steps": 1, "prompt": "Sum up."})
    history = list(HELLO)
    for _ in range(3):
        history += [await compacted.chat(history), user("And more. " * 8)]
    assert "compaction" in await compacted.origins()
    await compacted.finish(reward=0.3)

    extras = await joined("extras", routed_experts=True, kept_tokens=True, sampling={"top_k": 2})
    run.engine.say("Kept.", kept=True, experts=lambda *ids: np.ones((sum(map(len, ids)) - 1, 2, 1)))
    await extras.chat([user("é 🦜")])
    await extras.finish(reward=-0.5)

    other_apis = await joined("other-apis")
    run.engine.say(think("Look.") + call(), call(name="unknown"))
    called = await other_apis.chat(HELLO, tools=TOOLS)
    await other_apis.chat([*HELLO, called, *results(called)], tools=TOOLS)
    (await other_apis.post("/responses", input="Hi.", instructions="Be brief.")).raise_for_status()
    (await other_apis.post("/messages", messages=[user("Hey.")], max_tokens=20)).raise_for_status()
    await other_apis.finish(reward=0.4)

    two_versions = await joined("two-versions")
    await two_versions.chat(HELLO)
    await run.announce("7")
    await two_versions.chat(MORE)
    await two_versions.finish()
    await asyncio.sleep(4)  # The archive gets the group, and then a revision.
    await two_versions.finish(reward=0.75)


async def stop_some_clocks(run):
    """The members of one group share a worker, and so the differences between their clocks outlast a restart."""
    group = {"group": "clocks", "group_size": 3}
    await run.answered("clock-paused", **group)
    await run.control("/policy/pause")
    await asyncio.sleep(1)
    await run.control("/policy/resume")
    await run.answered("clock-plain", **group)
    run.engine.say("Slow.", gate=(gate := asyncio.Event()))
    asyncio.get_running_loop().call_later(0.5, gate.set)
    await run.answered("clock-waited", clock="agent", **group)


async def first_life(run):
    """Gives a position whose next groups will be pruned."""
    await run.announce("5")
    for number in range(4):
        await whole_group(run, f"pruned-{number}")
    outrun, taken = await take(run, 1), await take(run)
    await run.control("/feeds/trainer/commit", position=taken["position"])
    await whole_group(run, "before-the-crash")
    await leave_sessions_open(run, "crashed")
    await run.answered("crashed-and-went-on")
    await asyncio.sleep(4)  # For the archive.
    return outrun["position"]


async def last_life(run):
    """Gives what the trainers hold, and what the gateway would give them next."""
    await run.announce("6")
    await run.agent("crashed-and-went-on").chat(MORE)
    await finish_groups(run)
    await finish_a_group_of_every_feature(run)
    for number in range(6):
        await whole_group(run, f"late-{number}", (1.0, 0.0, number / 10))
    await leave_sessions_open(run, "stopped")
    await stop_some_clocks(run)

    committed = (await take(run, 3))["position"]
    await run.control("/feeds/trainer/commit", position=committed)
    held = (await take(run, 4, after=committed))["position"]
    (await run.http.put("/feeds/critic", json={"ahead": 64})).raise_for_status()
    await run.control("/feeds/critic/commit", position=(await take(run, 1))["position"])
    await take(run, feed="critic", needs_spread=True)
    return {"held": held}


async def answers(rig, positions):
    """What a trainer is told of the run. Positions are opaque, so they are left out."""

    async def get(path):
        return (await rig.http.get(path)).raise_for_status().json()

    found = {
        "trainer": await take(rig),
        "trainer, after the position that it holds": await take(rig, after=positions["held"]),
        "trainer, with a lag of 0": await take(rig, max_lag=0),
        "critic": await take(rig, feed="critic", needs_spread=True),
        "state of trainer": await get("/feeds/trainer"),
        "state of critic": await get("/feeds/critic"),
    }
    for answer in found.values():
        del answer["position"]
    policy = await get("/policy")
    return found | {"policy": {"paused": policy["paused"], "version": policy["version"]}}


async def clocks(rig):
    """For how much longer than the third's the other two clocks have been stopped. The policy mustn't be paused."""
    seconds = {}
    for name in "clock-paused", "clock-waited", "clock-plain":
        seconds[name] = (await rig.http.get(f"/sessions/{name}/clock")).json()["uncharged_seconds"]
    plain = seconds.pop("clock-plain")
    return {name: each - plain for name, each in seconds.items()}


def write_exports(folder, source, output):
    output.mkdir(parents=True)
    for name, options in EXPORTS.items():
        export(folder / source, output / name, **options)
    export(folder / source, output / "rewarded.jsonl", rewards=folder / "rewards" / f"{source}.jsonl")
    (output / "trajectories.jsonl").write_bytes(b"\n".join(map(trajectory_json, read_trajectories(folder / source))))


def write_rewards(folder, source):
    unscored = [each.id for each in read_trajectories(folder / source) if each.reward is None]
    (folder / "rewards").mkdir(exist_ok=True)
    rows = [json.dumps({"session_id": name, "reward": number % 2}) for number, name in enumerate(unscored)]
    (folder / "rewards" / f"{source}.jsonl").write_text("\n".join(rows))


async def stop(run):
    run.process.terminate()
    await asyncio.to_thread(run.process.wait)


async def record(folder):
    write_model(folder / "model")
    keys = {}
    flags = ("--archive", folder / "archive", "--drain-timeout", 1, "--labels", '{"rack": "7"}')
    async with serving(folder, keys, *flags, start=subprocess.Popen) as run:  # Leaving the block kills it.
        outrun = await first_life(run)
    await asyncio.sleep(3)
    shutil.copytree(folder / "tape", folder / "crashed")

    async with serving(folder, keys, *flags, start=subprocess.Popen) as run:
        await leave_sessions_open(run, "restarted")
        await stop(run)

    async with serving(folder, keys, *flags, start=subprocess.Popen) as run:
        pruned = await asyncio.to_thread(tokentape, "prune", folder / "tape", "--committed", start=subprocess.Popen)
        assert "Removed 8 sessions" in pruned.stdout, pruned
        positions = await last_life(run) | {"outrun": outrun}
        saved = {"positions": positions, "clocks": await clocks(run)}

        cut, calls = await run.answered("stopped-in-a-request"), len(run.engine.log)
        run.engine.say("Never.", gate=asyncio.Event())
        request = asyncio.create_task(cut.post(messages=MORE))
        await until(lambda: len(run.engine.log) > calls)
        await run.control("/policy/pause")
        saved["answers"] = await answers(run, positions)
        await asyncio.gather(request, stop(run), return_exceptions=True)
    saved["keys"] = {each.id: keys[each.id] for each in read_trajectories(folder / "tape") if each.outcome == "open"}
    (folder / "saved.json").write_text(json.dumps(saved, indent=1))


def pack(folder, file):
    def without_this_machine(entry):
        is_kept = not any(map(Path(entry.name).match, NOT_KEPT))
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False) if is_kept else None

    with tarfile.open(file, "x:xz") as packed:
        for name in "model", *SOURCES, "exports", "rewards", "saved.json":
            packed.add(folder / name, name, filter=without_this_machine)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(record(Path(scratch)))
        for each in SOURCES:
            write_rewards(Path(scratch), each)
            write_exports(Path(scratch), each, Path(scratch, "exports", each))
        pack(Path(scratch), sys.argv[1])
