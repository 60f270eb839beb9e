import asyncio
import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import respx

from gateway.backends.base import EngineInfo, Generation
from recorder import TokentapeError, read_trajectories
from recorder.encoding import trajectory_json
from tests.support.agents import ask
from tests.support.models import tiny, tiny_folder
from tests.support.rig import TOOLS, assistant, user
from tests.trainer_bridge.client.simulated import on_virtual_time
from trainer_bridge import BlockingRecorder, ControlError, Recorder, recorder_from_env
from trainer_bridge.client.recorder import loop_recorder

HELLO = user("Hello.")


def ending(session):
    return session.trajectory.outcome, session.trajectory.reason, session.trajectory.reward


async def test_the_trajectory_that_arrives_is_the_gateways_own(rig, recorder):
    async with recorder.session(group="g", metadata={"n": 1}) as session:
        reply = await ask(session, HELLO)
        for text in ("Left.", "Right."):
            await ask(session, HELLO, reply, user(text))
        session.reward = 1
        with pytest.raises(TokentapeError, match="no trajectory yet"):
            _ = session.trajectory
    assert trajectory_json(session.trajectory) == (await rig.http.get(f"/sessions/{session.id}")).content
    (second,) = session.trajectory.select(lambda stream: stream is session.trajectory.streams[1]).streams
    assert second.logprobs[second.loss_mask == 1].tolist() == rig.engine.log[0].logprobs + rig.engine.log[2].logprobs
    assert session.api_key not in repr(session)
    await rig.check()


async def test_an_agents_exception_aborts_the_session_and_is_raised_again(recorder):
    with pytest.raises(ConnectionError):
        async with recorder.session() as session:
            await ask(session, HELLO)
            session.reward = 0
            raise ConnectionError("no sandbox")
    assert ending(session) == ("aborted", "ConnectionError: no sandbox", None)


async def test_a_listed_exception_is_the_policys_and_is_scored(recorder):
    async with recorder.session(policy_errors=["builtins:KeyError"], limit_reward=-1) as session:
        await ask(session, HELLO)
        raise KeyError("no such tool")
    assert ending(session) == ("truncated", "KeyError", -1)


class GraphRecursionError(RecursionError):
    """Known by its name. The harnesses' tier raises the real ones."""


class OwnLimit(GraphRecursionError):
    pass


async def test_a_frameworks_limit_is_the_policys_until_the_agent_has_ended(recorder):
    async with recorder.session(policy_errors=[KeyError]) as session:
        await ask(session, HELLO)
        raise ExceptionGroup("", [OwnLimit()])
    with pytest.raises(GraphRecursionError):
        async with recorder.session() as judged:
            await ask(judged, HELLO)
            judged.agent_ended()
            raise GraphRecursionError
    assert (ending(session), ending(judged)[0]) == (("truncated", "OwnLimit", 0), "aborted")


async def test_a_framework_that_gives_up_on_a_judge_aborts(rig, recorder):
    with pytest.raises(GraphRecursionError):
        async with recorder.session(policy_models=["policy"]) as session:
            client = rig.closing(openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key))
            for model in ("policy", "judge"):
                await client.chat.completions.create(model=model, messages=[user(model)])
            raise GraphRecursionError
    assert ending(session)[0] == "aborted"


async def test_what_is_asked_after_the_agent_has_ended_is_not_trained(rig, recorder):
    async with recorder.session() as session:
        await ask(session, HELLO)
        session.agent_ended()
        sampled = asyncio.Event()
        asyncio.get_running_loop().call_later(0.1, sampled.set)
        rig.engine.say("Good.", gate=sampled)
        await ask(session, user("Rate it."))
        session.reward = 1
    assert [stream.loss_mask.any() for stream in session.trajectory.streams] == [True, False]


async def test_a_judge_that_blocks_the_agents_loop_is_not_trained(rig):
    gateways_loop, sampled = asyncio.get_running_loop(), asyncio.Event()

    async def play():
        async with Recorder.connect(rig.url) as recorder, recorder.session() as session:
            await ask(session, HELLO)
            session.agent_ended()
            gateways_loop.call_soon_threadsafe(gateways_loop.call_later, 0.3, sampled.set)
            with ThreadPoolExecutor() as pool:
                pool.submit(asyncio.run, ask(session, user("Rate it."))).result()
            session.reward = 1
        return session.trajectory

    rig.engine.say("Hi.")
    rig.engine.say("Good.", gate=sampled)
    trajectory = await asyncio.to_thread(asyncio.run, play())
    assert [stream.loss_mask.any() for stream in trajectory.streams] == [True, False]


@on_virtual_time
async def test_an_abort_stands_although_the_time_then_runs_out(recorder):
    async with recorder.session(time_limit=0.3) as session:
        await ask(session, HELLO)
        session.abort("the sandbox died")
        await asyncio.Event().wait()
    assert ending(session)[:2] == ("aborted", "the sandbox died")


@on_virtual_time
async def test_scoring_has_a_time_limit_of_its_own(recorder):
    async with recorder.session(time_limit=2) as session:
        await ask(session, HELLO)
        await asyncio.sleep(1.1)
        session.agent_ended()
        await asyncio.sleep(1.1)
        session.reward = 1
    assert ending(session) == ("completed", None, 1)


async def test_an_agents_own_timeout_on_a_slow_reply_truncates(rig, recorder):
    async with recorder.session() as session:
        client = rig.closing(openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key))
        await client.chat.completions.create(model="m", messages=[HELLO])
        rig.engine.say("Late.", gate=asyncio.Event())
        history = [HELLO, {"role": "assistant", "content": "Done."}, user("More.")]
        await asyncio.wait_for(client.chat.completions.create(model="m", messages=history), 0.5)
    assert ending(session) == ("truncated", "hang_up", 0)


async def test_a_context_overflow_through_the_real_sdk_truncates(rig, recorder):
    async with recorder.session(max_stream_tokens=100) as session:
        client = rig.closing(openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key))
        await client.chat.completions.create(model="m", messages=[HELLO])
        await client.chat.completions.create(model="m", messages=[HELLO], tools=TOOLS)
    assert ending(session) == ("truncated", "context_overflow", 0)


async def test_only_the_gateways_own_overflow_truncates_whatever_the_exception_says(recorder):
    async with recorder.session(max_stream_tokens=100) as overflowed:
        await ask(overflowed, HELLO)
        with contextlib.suppress(RuntimeError):
            await ask(overflowed, user("word " * 200))
        raise OSError("the harness exited with status 1")
    with pytest.raises(ValueError, match="too long"):
        async with recorder.session() as judged:
            await ask(judged, HELLO)
            raise ValueError("the judge says: prompt is too long: 9 tokens > 8 maximum \udcff")
    assert (ending(overflowed), ending(judged)[0]) == (("truncated", "context_overflow", 0), "aborted")


@pytest.mark.parametrize("given", [{"time_limit": "1e3"}, {"policy_errors": ["os:path"]}, {"policy_errors": ["Nope"]}])
async def test_a_mistaken_argument_opens_no_session(rig, recorder, given):
    with pytest.raises(TokentapeError, match=next(iter(given))):
        async with recorder.session(**given):
            pass
    assert not await rig.trajectories()


async def test_a_response_limit_counts_from_the_first_prompt(rig, recorder):
    rig.engine.say("One.", "word " * 50)
    async with recorder.session(max_response_tokens=30) as session:
        history = [HELLO, await ask(session, HELLO), user("More.")]
        await ask(session, *history, await ask(session, *history), user("More."))
    (stream,) = session.trajectory.streams
    assert len(stream.token_ids) - stream.loss_mask.argmax() == 30
    assert ending(session) == ("truncated", "context_overflow", 0)
    await rig.check()


@on_virtual_time
async def test_the_time_limit_truncates_and_gives_paused_time_back(rig, recorder):
    async with recorder.session(time_limit=0.5) as session:
        await recorder.pause()
        asking = asyncio.create_task(ask(session, HELLO))
        await asyncio.sleep(1)
        await recorder.resume(7)
        await asking
        await asyncio.Event().wait()
    assert ending(session) == ("truncated", "time_limit", 0)
    await rig.check()


async def test_a_listed_exception_after_an_engine_outage_still_aborts(rig, recorder):
    async with recorder.session(policy_errors=(RuntimeError,)) as session:
        reply = await ask(session, HELLO)
        rig.engine.then("broken", status=400)
        await ask(session, HELLO, reply, user("More."))
    assert ending(session)[:2] == ("aborted", "engine_failed")


@pytest.mark.parametrize("reward", [float("nan"), float("inf"), "1"])
async def test_a_reward_that_is_no_finite_number_aborts(recorder, reward):
    async with recorder.session() as session:
        await ask(session, HELLO)
        session.reward = reward
    assert ending(session) == ("aborted", "the reward is not a finite number", None)


@on_virtual_time
async def test_a_lost_answer_or_half_a_download_is_asked_for_again(rig, recorder):
    faults = {"/sessions": httpx.ReadError("reset"), "finish": httpx.Response(503), "GET": httpx.ReadError("half")}

    async def relay(request):
        accept = {"Accept": request.headers["Accept"]}
        answer = await rig.http.request(request.method, request.url.path, content=request.content, headers=accept)
        kind = next((k for k in faults if request.url.path.endswith(k) or k == request.method), None)
        if isinstance(fault := faults.pop(kind, None), Exception):
            raise fault
        return fault or httpx.Response(answer.status_code, content=answer.content)

    with respx.mock as network:
        network.route(host="gateway.invalid").mock(side_effect=relay)
        network.route(host="127.0.0.1").pass_through()
        async with Recorder.connect("http://gateway.invalid") as flaky, flaky.session() as session:
            await rig.http.post(f"/sessions/{session.id}/v1/chat/completions", json={"messages": [HELLO]},
                                headers={"x-api-key": session.api_key})  # fmt: skip
            session.reward = 1
    assert not faults
    assert ending(session) == ("completed", None, 1)
    assert len(await rig.trajectories()) == 1


@on_virtual_time
async def test_a_failure_to_finish_never_hides_the_agents_error():
    with respx.mock(base_url="http://gateway.invalid") as network:
        network.post("/sessions").respond(201, json={"id": "s", "base_url": "", "api_key": ""})
        finish = network.post("/sessions/s/finish").mock(side_effect=httpx.ConnectError("gone"))
        async with Recorder.connect("http://gateway.invalid") as recorder:
            with pytest.raises(ZeroDivisionError):
                async with recorder.session():
                    _ = 1 / 0
            with pytest.raises(ControlError, match="No gateway answers"):
                async with recorder.session():
                    pass
    assert finish.call_count == 2 * 125  # Each is tried for ten minutes.


async def test_an_open_session_can_be_sent_to_another_process(recorder):
    async with recorder.session() as session:
        assert pickle.loads(pickle.dumps(session)) == session


async def test_a_refusal_names_its_cause_and_survives_pickling(recorder):
    with pytest.raises(ControlError, match="temprature") as caught:
        async with recorder.session(sampling={"temprature": 1}):
            pass
    assert repr(pickle.loads(pickle.dumps(caught.value))) == repr(caught.value)


@pytest.mark.slow
async def test_a_blocking_recorder_is_shared_by_threads_and_keeps_a_time_limit(rig):
    def episode(recorder, time_limit):
        with (
            recorder.session("g", time_limit=time_limit) as session,
            openai.OpenAI(base_url=session.base_url, api_key=session.api_key) as client,
        ):
            client.chat.completions.create(model="m", messages=[HELLO])
            while time_limit:
                client.chat.completions.create(model="m", messages=[HELLO, assistant("Done."), HELLO])
            session.reward = 1
        return ending(session)

    def play():
        with BlockingRecorder.connect(rig.url) as recorder, ThreadPoolExecutor() as threads:
            return list(threads.map(episode, [recorder] * 3, [None, None, 2]))

    assert await asyncio.to_thread(play) == [("completed", None, 1)] * 2 + [("truncated", "time_limit", 0)]


@pytest.mark.slow
async def test_embedded_gateways_take_a_port_a_shard_and_a_key_of_their_own(start, tmp_path, monkeypatch):
    rig = await start(model=tiny())
    for name, value in {"MODEL": tiny_folder(), "ENGINE": rig.engine.url, "STORE": tmp_path / "own"}.items():
        monkeypatch.setenv(f"TOKENTAPE_{name}", str(value))
    first = await asyncio.to_thread(recorder_from_env)
    monkeypatch.setenv("TOKENTAPE_ADVERTISE", "localhost")
    async with first, await asyncio.to_thread(recorder_from_env) as second:
        for recorder in (first, second):
            async with recorder.session() as session:
                await ask(session, HELLO)
        assert session.base_url.startswith(second.url.replace("127.0.0.1", "localhost"))
        assert (await rig.http.get(f"{first.url}/sessions")).status_code == 401
    assert len(list((tmp_path / "own").glob("*.sqlite"))) == len(list(read_trajectories(tmp_path / "own"))) == 2


class Parrot:
    """An engine with no address, which always gives the same ids."""

    def __init__(self, token_ids):
        self.token_ids = token_ids
        self.prompts = []
        self.is_closed = False

    async def start(self):
        return EngineInfo(kind="parrot", version=None, model="m", dtype=None, context_length=1000, logprobs="raw")

    async def generate(self, job, on_tokens=None):
        self.prompts.append(job.prompt.tolist())
        token_ids = [*self.token_ids, min(job.stop_ids)]
        return Generation(token_ids, [-0.5] * len(token_ids), "stop")

    async def version(self):
        return None

    async def close(self):
        self.is_closed = True


@pytest.mark.slow
def test_an_embedded_gateway_samples_from_a_backend_of_ones_own_and_closes_it(tmp_path):
    parrot = Parrot([40, 41])
    with BlockingRecorder.embedded(tiny_folder(), own_engines={"mine": parrot}, store=tmp_path) as recorder:
        recorder.resume(3)
        policy = recorder.policy()
        with recorder.session() as session:
            asyncio.run(ask(session, HELLO))
    (stream,) = session.trajectory.streams
    assert stream.token_ids[:-1].tolist() == [*parrot.prompts[-1], 40, 41]
    assert (policy["version"], [engine["url"] for engine in policy["engines"]]) == ("3", ["mine"])
    assert parrot.is_closed


def test_own_engines_without_names_are_refused():
    with pytest.raises(TokentapeError, match="own_engines takes backends by name"):
        Recorder.embedded(tiny_folder(), own_engines=[Parrot([])])


MADE = []


def own_recorder():
    MADE.append(Recorder.connect("http://own.invalid"))
    return MADE[-1]


async def test_the_recorder_factory_is_called_once_for_an_event_loop(monkeypatch):
    monkeypatch.setenv("TOKENTAPE_URL", "http://named.invalid")
    assert recorder_from_env().url == "http://named.invalid"
    monkeypatch.setenv("TOKENTAPE_RECORDER", f"{__name__}:own_recorder")
    assert set(await asyncio.gather(*(loop_recorder(pytest.fail) for _ in range(8)))) == {*MADE}
    assert len(MADE) == 1


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({}, "Set TOKENTAPE_MODEL"),
        ({"RECORDER": "no.such:thing"}, "can't be imported"),
        ({"RECORDER": "builtins:dict"}, "has to give a Recorder"),
        ({"MODEL": "m", "PORT": "eighty"}, "port"),
    ],
)
def test_recorder_from_env_explains_a_bad_variable(monkeypatch, environment, cause):
    for name, value in environment.items():
        monkeypatch.setenv(f"TOKENTAPE_{name}", value)
    with pytest.raises(TokentapeError, match=cause):
        recorder_from_env()
