"""Groups of a declared size, played over HTTP."""

from tests.support.rig import user


async def member(rig, group, size, reward=1.0, settings=None, **finish):
    """Play one session of a group to its end."""
    agent = await rig.session(group=group, group_size=size, **(settings or {}))
    await agent.chat([user("Hello.")])
    await agent.finish(reward=reward, **finish)
    return agent


async def whole_group(rig, name, rewards=(1.0, 0.0), **settings):
    return [await member(rig, name, len(rewards), reward, settings) for reward in rewards]


async def take(rig, count=100, feed="trainer", **asked):
    return await rig.control(f"/feeds/{feed}/take", count=count, **asked)


def names(taken):
    return [group["name"] for group in taken["groups"]]


async def refusal(rig, path, **body):
    response = await rig.http.post(path, json=body)
    return response.status_code, response.json()["error"]["message"]
