"""An agent that plays whatever part its task's label gives it, for tests of groups."""

import asyncio
from collections import Counter

import httpx

_PLAYED = Counter()

# A member's part is its reward, with "*3" for three streams; or "x", for a sandbox that was lost
# after the first reply; or "-", for one that never came.
EQUAL = "1 1 1 x", [0, 0, 0]
MIXED = "1*3 0 1 x", [0.577, -1.155, 0.577]
LONE = "1 x x x", [0]


def forget_parts():
    _PLAYED.clear()


async def ask(session, *messages, **more):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=300) as http:
        headers = {"Authorization": f"Bearer {session.api_key}"}
        response = await http.post(
            f"{session.base_url}/chat/completions", json={"messages": messages, **more}, headers=headers
        )
    if response.is_error:
        raise RuntimeError(response.text)
    return response.json()["choices"][0]["message"]


def next_part(task):
    parts, key = task["label"].split(), (task["label"], task["prompt"][0]["content"])
    part = parts[_PLAYED[key] % len(parts)]
    _PLAYED[key] += 1
    return part


async def agent(session, task):
    part = next_part(task)
    reward, _, streams = part.partition("*")
    if part == "-":
        raise ConnectionError("no sandbox")
    reply = await ask(session, *task["prompt"])
    if part == "x":
        raise ConnectionError("no sandbox")
    if part == "hang":
        await asyncio.Event().wait()
    for branch in range(int(streams or 1)):
        await ask(session, *task["prompt"], reply, {"role": "user", "content": f"Go on, way {branch}."})
    return float(reward)
