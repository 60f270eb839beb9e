"""The control routes and the keys."""

import asyncio
import json

import httpx
import pytest
import safetensors.numpy

from tests.support.rig import Agent, until, user

HELLO = [user("Hello.")]


async def test_a_session_has_a_url_a_key_and_what_it_was_given(rig):
    group = "täsk'); DROP TABLE sessions; --"
    created = (await rig.http.post("/sessions", json={"id": "s1", "group": group, "metadata": {"n": 10**30}})).json()
    assert (created["id"], created["base_url"]) == ("s1", f"{rig.url}/sessions/s1/v1")
    trajectory = await Agent(rig, created).trajectory()
    assert (trajectory["group"], trajectory["metadata"], trajectory["outcome"]) == (group, {"n": 10**30}, "open")
    assert (await rig.http.post("/sessions")).status_code == 201


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"id": "../x"}', "id: String should match"),
        ('{"sampling": {"temprature": 1}}', "sampling.temprature: Extra inputs"),
        ('{"sampling": {"top_p": 0}}', "sampling.top_p"),
        ('{"sampling": {"temperature": 0.001}}', "at least 0.01"),
        ('{"metadata": {"x": NaN}}', "finite numbers"),
        ("[]", "JSON object"),
    ],
)
async def test_bad_settings_are_refused_by_name(rig, body, cause):
    response = await rig.http.post("/sessions", content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


async def test_the_same_create_again_issues_a_new_key_until_the_first_turn(rig):
    old, new = await rig.session(id="s1", group="g"), await rig.session(id="s1", group="g")
    assert (await rig.http.post("/sessions", json={"id": "s1", "group": "other"})).status_code == 409
    assert (await old.post(messages=HELLO)).status_code == 401
    await new.chat(HELLO)
    assert (await rig.http.post("/sessions", json={"id": "s1", "group": "g"})).status_code == 409
    await rig.check()


async def test_a_session_key_opens_its_own_model_routes_and_nothing_else(start):
    rig = await start(admin_key="secret")
    mine, other = await rig.session(), await rig.session()
    async with httpx.AsyncClient(base_url=rig.url, headers={"x-api-key": mine.key}, trust_env=False) as http:
        assert (await http.post("/v1/chat/completions", json={"messages": HELLO})).status_code == 200
        assert (await http.get(f"{mine.url}/models")).json()["data"][0]["max_model_len"] == 200_000
        for method, path in [
            ("POST", f"{other.url}/chat/completions"),
            ("GET", f"{other.url}/models"),
            ("POST", "/sessions/unknown/v1/chat/completions"),
            ("POST", "/sessions"),
            ("GET", "/sessions"),
            ("GET", f"/sessions/{mine.id}"),
            ("POST", f"/sessions/{mine.id}/finish"),
            ("DELETE", f"/sessions/{mine.id}"),
        ]:
            assert (path, (await http.request(method, path)).status_code) == (path, 401)
        assert (await http.get("/health", headers={"x-api-key": ""})).status_code == 200
    assert (await rig.http.post("/v1/chat/completions", json={"messages": HELLO})).status_code == 401
    assert len((await mine.trajectory())["turns"]) == 1
    assert all(mine.key.encode() not in path.read_bytes() for path in rig.store.glob("shard-*.sqlite*"))


async def test_with_no_admin_key_an_unknown_id_or_key_opens_a_session(start):
    rig = await start(session_defaults={"group": "g", "sampling": {"temperature": 0.5}})
    await Agent(rig, {"id": "mine", "api_key": "anything"}).chat(HELLO)
    for key in ("one", "two", "one"):
        response = await rig.http.post("/v1/chat/completions", json={"messages": HELLO}, headers={"x-api-key": key})
        assert response.status_code == 200
    assert (await rig.http.get("/sessions/only-looking/v1/models")).status_code == 200
    trajectories = await rig.trajectories()
    assert sorted(len(t["turns"]) for t in trajectories) == [1, 1, 2]
    assert {(t["group"], t["sampling"]["temperature"]) for t in trajectories} == {("g", 0.5)}
    await rig.check()


@pytest.mark.parametrize("headers", [{"Origin": "http://page.example"}, {"Host": "page.example"}])
async def test_with_no_admin_key_a_web_page_is_turned_away(rig, headers):
    assert (await rig.http.get("/sessions", headers=headers)).status_code == 403
    response = await rig.http.post("/sessions/s/v1/chat/completions", json={"messages": HELLO}, headers=headers)
    assert response.status_code == 403


async def test_finish_can_be_repeated_and_filled_in_but_not_contradicted(rig, agent):
    await agent.chat(HELLO)
    assert await agent.finish() == {"id": agent.id, "outcome": "completed", "reason": None, "reward": None}
    assert (await agent.finish(reward=0))["reward"] == 0
    assert (await agent.finish(reward=0, outcome="completed"))["reward"] == 0
    for contradiction in ({"reward": 1}, {"outcome": "aborted"}):
        assert (await rig.http.post(f"/sessions/{agent.id}/finish", json=contradiction)).status_code == 409
    assert (await agent.post(messages=HELLO)).status_code == 410
    assert (await agent.trajectory())["reward"] == 0


@pytest.mark.parametrize("body", ['{"reward": NaN}', '{"reward": 1e999}', '{"reward": "1"}', '{"outcome": "open"}'])
async def test_a_bad_finish_leaves_the_session_open(rig, agent, body):
    assert (await rig.http.post(f"/sessions/{agent.id}/finish", content=body)).status_code == 400
    assert (await agent.trajectory())["outcome"] == "open"


async def test_sessions_are_listed_in_pages_filtered_and_deleted(rig):
    agents = [await rig.session(id=f"s{n}", group="odd" if n % 2 else "even") for n in range(5)]
    await agents[2].chat(HELLO)
    await agents[2].finish(reward=1)

    async def listed(**query):
        page = (await rig.http.get("/sessions", params=query)).json()
        return [session["id"] for session in page["sessions"]], page["next"]

    assert await listed(group="even", limit=2) == (["s0", "s2"], "s2")
    assert await listed(group="even", limit=2, after="s2") == (["s4"], None)
    assert await listed(outcome="completed") == (["s2"], None)
    assert (await rig.http.get("/sessions", params={"outcome": "great"})).status_code == 400
    assert (await rig.http.delete("/sessions/s2")).status_code == 204
    assert [(await rig.http.request(verb, "/sessions/s2")).status_code for verb in ("GET", "DELETE")] == [404, 404]
    assert (await (await rig.session(id="s2")).trajectory())["turns"] == []


async def test_safetensors_hold_the_same_trajectory(rig, agent):
    await agent.chat(HELLO)
    packed = (await rig.http.get(f"/sessions/{agent.id}", headers={"Accept": "application/x-safetensors"})).content
    header = json.loads(packed[8 : 8 + int.from_bytes(packed[:8], "little")])
    trajectory = json.loads(header["__metadata__"]["trajectory"])
    for name, array in safetensors.numpy.load(packed).items():
        _, index, field = name.split(".")
        trajectory["streams"][int(index)][field] = array.tolist()
    as_json = await agent.trajectory()
    for turn in as_json["turns"]:
        del turn["messages"]
    assert trajectory == as_json


@pytest.mark.slow
async def test_an_idle_session_expires_but_a_waiting_one_does_not(start):
    rig = await start(session_defaults={"idle_timeout": 0.5})
    created, waiting = await rig.session(), await rig.session()
    unasked = Agent(rig, {"id": "unasked", "api_key": "x"})
    await created.chat(HELLO)
    rig.engine.say("Slow.", gate=(gate := asyncio.Event()))
    slow = asyncio.create_task(waiting.chat(HELLO))
    await until(lambda: len(rig.engine.log) == 2)
    await unasked.chat(HELLO)

    async def has_expired():
        return (await unasked.trajectory())["outcome"] != "open"

    await until(has_expired)
    endings = [await agent.trajectory() for agent in (created, unasked, waiting)]
    assert [(t["outcome"], t["reason"]) for t in endings] == [
        ("aborted", "expired"), ("completed", None), ("open", None),
    ]  # fmt: skip
    gate.set()
    await slow


async def test_the_openapi_document_describes_the_bodies(rig):
    document = (await rig.http.get("/openapi.json")).json()
    schema = document["paths"]["/sessions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert "temperature" in schema["properties"]["sampling"]["properties"]
