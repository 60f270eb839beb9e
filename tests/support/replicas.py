"""What has to hold of several replicas, whatever runs them."""

import asyncio
import contextlib
import json
from urllib.parse import urlsplit

import openai
import psutil

from tests.support.promises import assert_exact_and_once
from tests.support.rig import user
from trainer_bridge import collect_groups, export


def kill_the_writer_of(shard):
    writer_of(shard).kill()


def writer_of(shard):
    """It is looked for among this test's own descendants."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if str(shard.with_suffix(".lock")) in [file.path for file in child.open_files()]:
                return child
    raise AssertionError(f"nothing writes to {shard}")


async def assert_a_group_survives_a_killed_replica(recorder, engine, store):
    halfway, killed, ports, size = [], asyncio.Event(), set(), 32

    async def agent(session, _):
        ports.add(urlsplit(session.base_url).port)
        history = [user("Hello.")]
        async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key, max_retries=30) as client:
            history += [
                (await client.chat.completions.create(model="m", messages=history)).choices[0].message,
                user("More."),
            ]
            halfway.append(session)
            if len(halfway) == size:
                killed.set()
                kill_the_writer_of(store / "shard-001.sqlite")
            await killed.wait()
            await client.chat.completions.create(model="m", messages=history)
        return float(session is halfway[0])

    await recorder.resume("announced")
    groups = await collect_groups(recorder, agent, range(size // 2), group_size=2, progress=False)
    members = [member for group in groups for member in group.members]
    assert len(ports - {urlsplit(recorder.url).port}) == 2
    assert [(len(m.trajectory.streams), m.trajectory.outcome) for m in members] == [(1, "completed")] * size

    assert export(store, store / "rows.jsonl").groups == size // 2
    rows = [json.loads(line) for line in (store / "rows.jsonl").read_text().splitlines()]
    assert [[span["version"] for span in row["versions"]] for row in rows] == [["announced"] * 2] * size
    assert_exact_and_once(engine.log, [{"streams": rows}])

    feed = recorder.feed("trainer")
    first, second = await feed.take(3), await feed.take(size // 2 - 3)
    assert sorted(group.name for group in first.groups + second.groups) == sorted(group.name for group in groups)
    await first.commit()
    assert (await feed.state())["backlog"] == len(second.groups)
