"""Agents that give more than a number: named rewards, turns that aren't trained, and a helper."""

from itertools import groupby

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


async def turn_rewarding_agent(session, task):
    """Every session gets the same reward. The part that it plays is the reward of its first turn, of two or more."""
    part = await agents.agent(session, task)
    first, _ = await talk(session, [{"role": "user", "content": "An aside."}], 2)
    return {"reward": 1, "turn_rewards": {first["id"]: part}}


async def partly_untrained_agent(session, task):
    """Its part is the reward of its first turn. With the part 9, nothing of it is trained."""
    part = float(agents.next_part(task))
    turns = [each["id"] for each in await talk(session, task["prompt"], 2)]
    return {"reward": 1, "turn_rewards": {turns[0]: part}, "untrained": turns if part == 9 else []}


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


async def three_turn_agent(session, task):
    """Two turns in one stream, and one in another. Its part, such as `4,0,1`, has their rewards; `x` is an abort."""
    part = agents.next_part(task)
    completions = await talk(session, task["prompt"], 2) + await talk(session, [{"role": "user", "content": "Hm."}], 1)
    if part == "x":
        raise ConnectionError("no sandbox")
    rewards = map(float, part.split(","))
    return {
        "reward": 1,
        "turn_rewards": {each["id"]: reward for each, reward in zip(completions, rewards, strict=True)},
    }


CREDITED = "3,0,0 0,0,0 x 0,3,3"
"""Its turns have 3, 0 and 0 to go; 0, 0 and 0; and 6, 6 and 3. The means are 3, 2 and 1."""
VERLS_REWARD_TO_GO = "algorithm.adv_estimator=tokentape_reward_to_go", "algorithm.norm_adv_by_std_in_grpo=false"
CREDITS = [[-3, -2], [-1], [-1], [0, -2], [2], [3, 4]]


def by_turn(rows):
    """Given the mask and the advantages of each row that trains anything, those of its turns, in a fixed order."""
    found = []
    for mask, advantages in rows:
        runs = groupby(zip(map(int, mask), map(float, advantages), strict=True))
        found.append([advantage for (is_trained, advantage), _ in runs if is_trained])
    return sorted(filter(None, found))
