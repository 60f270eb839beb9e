"""Agents that give more than a number: named rewards, turns that aren't trained, and a helper."""

import httpx

from tests.support import agents

WITH_HELPERS = {"policy_models": ["policy"]}


async def naming_agent(session, task):
    """Plays its part as `agents.agent` does. It has a named reward `won` only if it did."""
    reward = await agents.agent(session, task)
    named = {"lost": 1 - reward, "reward": 10 * reward, "acc": reward}
    if reward == 1:
        named["won"] = 1
    return {"reward": reward, "rewards": named}


async def crediting_agent(session, task):
    """Every session gets the same reward. The part that it plays is the reward of its first turn, of two or more."""
    part = await agents.agent(session, task)
    first, _ = await talk(session, [{"role": "user", "content": "An aside."}], 2)
    return {"reward": 1, "turn_rewards": {first["id"]: part}}


async def complete(session, messages, model="policy"):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=120) as http:
        headers = {"Authorization": f"Bearer {session.api_key}"}
        body = {"model": model, "messages": messages}
        response = await http.post(f"{session.base_url}/chat/completions", json=body, headers=headers)
    return response.raise_for_status().json()


async def talk(session, opening, turns, model="policy"):
    messages = list(opening)
    completions = []
    for _ in range(turns):
        completions.append(await complete(session, messages, model))
        messages += [completions[-1]["choices"][0]["message"], {"role": "user", "content": "Go on."}]
    return completions


async def masking_agent(session, task):
    """Only its last reply is trained. With the label `nothing` none is, and it scores 0.

    Its two other conversations are longer. Its metadata has the sizes that the harness saw.
    """
    first, last = await talk(session, task["prompt"], 2)
    aside = await talk(session, [{"role": "user", "content": "An aside."}], 3)
    await talk(session, [{"role": "user", "content": "Judge it."}], 3, model="judge")
    untrained, trained, reward = [first, *aside], last["usage"]["completion_tokens"], 1
    if task["label"] == "nothing":
        untrained, trained, reward = [first, last, *aside], 0, 0
    metadata = {"length": last["usage"]["total_tokens"], "trained": trained}
    return {"reward": reward, "untrained": [each["id"] for each in untrained], "metadata": metadata}


def assert_only_last_replies_are_trained(masks, sessions):
    """`masks` has one for each row, from its first token to its last."""
    sizes = [(session.metadata["length"], session.metadata["trained"]) for session in sessions]
    assert any(trained for _, trained in sizes)
    assert sorted(masks) == sorted([0] * (length - trained) + [1] * trained for length, trained in sizes)
