"""Real verifiers, with its own harness, behind a gateway with an admin key. `make test-verifiers` runs these."""

import asyncio
import json
import os
import re
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import uvicorn
from aiohttp import web
from aiohttp.test_utils import TestServer
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from verifiers.v1.cli.eval.runner import run_eval
from verifiers.v1.configs.cli.eval import EvalConfig
from verifiers.v1.runtimes.subprocess import SubprocessConfig, SubprocessRuntime

from recorder.errors import TokentapeError
from tests.support.engine import Step
from tests.support.processes import free_port, require_loopback_only
from tests.support.rig import until
from trainer_bridge import Recorder, collect_groups, supply_feed
from trainer_bridge.verifiers import verifiers_environment

ROLE = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
REVERSING = {"taskset": {"id": "reversing"}, "agent": ROLE}


@pytest.fixture
async def rig(start, monkeypatch):
    require_loopback_only()
    monkeypatch.syspath_prepend(Path(__file__).parent)
    rig = await start(admin_key="admin")
    rig.recorder = rig.closing(Recorder.connect(rig.url, "admin"))
    return rig


def replying(rig, reply):
    rig.engine.improvise = lambda prompt: Step(f"{reply(prompt)}<|im_end|>")


async def play(rig, config, **settings):
    async with verifiers_environment(config, **settings) as environment:
        await collect_groups(rig.recorder, environment, group_size=1, progress=False)
    assert not [name for name in os.environ if name.startswith("TOKENTAPE_API_KEY")]
    return {each.task: await rig.recorder.trajectory(each.id) for each in await rig.recorder.sessions()}


async def own_rewards(rig, monkeypatch, config, **select):
    """By each task's key, what verifiers' own evaluation gives for the same replies."""
    agent = await rig.session()
    monkeypatch.setenv("EVAL_API_KEY", agent.key)
    client = {"type": "eval", "base_url": agent.url, "api_key_var": "EVAL_API_KEY"}
    quiet = {"push": False, "rich": None, "output_dir": rig.store.parent / "outputs"}
    asked = {"env": json.loads(json.dumps(config)), "model": "m", "client": client, "select": select, **quiet}
    episodes = await run_eval(EvalConfig.model_validate(asked))
    assert all(episode.ok for episode in episodes)
    return {each.task.key: trace.reward for each in episodes for trace in each.traces if trace.agent.trainable}


def rewards(sessions):
    return {task: session.reward for task, session in sessions.items()}


async def test_rewards_equal_those_of_verifiers_own_evaluation(rig, monkeypatch):
    replying(rig, lambda _: "epat")
    sessions = await play(rig, REVERSING, select={"limit": 2})
    await rig.check()
    assert sorted(rewards(sessions).values()) == [0.1, 1.1]
    assert {"exact": 1, "length": 0.4, "turns": 1} in [session.rewards for session in sessions.values()]
    assert rewards(sessions) == await own_rewards(rig, monkeypatch, REVERSING, limit=2)


async def test_a_feed_gets_its_groups_and_a_broken_scorer_aborts(rig):
    async with verifiers_environment(REVERSING) as environment:
        await supply_feed(rig.recorder, environment, feed="trainer", group_size=1)
    assert len((await rig.recorder.feed("trainer").take(3, wait=0)).groups) == 2
    aborted = await rig.recorder.sessions(outcome="aborted")
    assert aborted and all("disk is gone" in each.reason and each.environment == "reversing" for each in aborted)


async def test_a_harness_on_this_machine_inherits_no_key(monkeypatch):
    for name in ("TOKENTAPE_ADMIN_KEY", "TOKENTAPE_ENGINE_KEY", "TOKENTAPE_HELPER_KEY_JUDGE"):
        monkeypatch.setenv(name, "the-secret")
    seen = (await SubprocessRuntime(SubprocessConfig()).run(["env"], {"OWN": "kept"})).stdout
    assert ("OWN=kept" in seen, "the-secret" in seen) == (True, False)


async def test_an_engines_failure_aborts(rig):
    rig.engine.improvise = lambda _: Step(status=400)
    (session,) = (await play(rig, REVERSING, select={"limit": 1})).values()
    assert (session.outcome, session.reason) == ("aborted", "engine_failed")


async def test_a_simulated_user_is_never_trained(rig, monkeypatch):
    def reply(prompt):
        return ("###DONE###" if "epat" in prompt else "Reverse tape, please.") if "role-playing" in prompt else "epat"

    replying(rig, reply)
    config = {"id": "user-sim", "taskset": {"id": "reversing"}, "assistant": ROLE, "user": ROLE}
    sessions = await play(rig, config, select={"limit": 1})
    (session,) = sessions.values()
    assert sorted((stream.purpose, bool(stream.loss_mask.any())) for stream in session.streams) == [
        ("helper", False),
        ("main", True),
    ]
    assert rewards(sessions) == await own_rewards(rig, monkeypatch, config, limit=1)


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=0, **_):
        self.secret = seed
        return Hint(hint="start" if seed else "say anything")

    def step(self, action, **_):
        is_right = action.number == self.secret
        return Hint(hint=f"above {action.number}", done=is_right, reward=1 if is_right else -0.25)


@asynccontextmanager
async def openenv_server():
    app, port = create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=8), free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="warning"))
    serving = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    yield f"http://127.0.0.1:{port}"
    server.should_exit = True
    await serving


async def test_openenv(rig, monkeypatch):
    replying(rig, lambda prompt: "Hello." if "say anything" in prompt else 1 + len(re.findall("above", prompt)))
    async with openenv_server() as url:
        taskset = {"id": "openenv", "base_url": url, "resets": [{"seed": 2}, {"seed": 9}, {"seed": 0}]}
        config = {"taskset": taskset, "player": ROLE | {"max_turns": 2}}
        sessions = await play(rig, config)
        await rig.check()
        found = sorted((each.reward, each.outcome, len(each.turns), len(each.streams)) for each in sessions.values())
        assert found == [(-0.5, "truncated", 2, 1), (0, "truncated", 1, 1), (0.75, "completed", 2, 1)]
        assert (await own_rewards(rig, monkeypatch, config, limit=2)).items() < rewards(sessions).items()


@pytest.mark.parametrize(("is_paused", "outcome"), [(False, "truncated"), (True, "aborted")])
async def test_a_timeout_is_scored_unless_a_pause_used_it_up(rig, is_paused, outcome):
    rig.engine.say("1")
    rig.engine.then(gate=asyncio.Event())
    async with openenv_server() as url:
        taskset = {"id": "openenv", "base_url": url, "resets": [{"seed": 2}]}
        playing = asyncio.create_task(play(rig, {"taskset": taskset, "player": ROLE | {"timeout": {"rollout": 25}}}))
        await until(lambda: len(rig.engine.log) == 2, 60)
        if is_paused:
            await rig.recorder.pause()
        (session,) = (await playing).values()
    assert session.outcome == outcome


async def test_nemo_gym(rig, monkeypatch, tmp_path):
    """Its resources server is a stand-in, with the two routes that every one has."""

    async def seed(_):
        return web.json_response({})

    async def verify(request):
        row = await request.json()
        return web.json_response(row | {"reward": float(row["expected"] in json.dumps(row["response"]["output"]))})

    app = web.Application()
    app.add_routes([web.post("/seed_session", seed), web.post("/verify", verify)])
    asked = {"input": [{"role": "user", "content": "Name a city."}]}
    rows = [json.dumps({"responses_create_params": asked, "expected": city}) for city in ("Paris", "Rome")]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    replying(rig, lambda _: "Paris")
    async with TestServer(app) as server:
        task = {"resources_url": str(server.make_url("/"))}
        config = {"taskset": {"id": "nemo-gym", "dataset": str(tmp_path / "rows.jsonl"), "task": task}, "agent": ROLE}
        sessions = await play(rig, config)
        assert sorted(rewards(sessions).values()) == [0, 1]
        assert rewards(sessions) == await own_rewards(rig, monkeypatch, config)


@pytest.mark.parametrize("config", [{"taskset": {"id": "nowhere"}}, REVERSING | {"agnet": {}}, {}])
async def test_a_wrong_config_is_refused_before_anything_runs(rig, config):
    with pytest.raises(TokentapeError, match="verifiers"):
        await play(rig, config)
