"""Tinker as an engine, through its real SDK and a local server."""

import asyncio
import re
import subprocess
import sys

import pytest

from gateway.errors import SetupError
from recorder import TokentapeError, read_trajectories
from tests.support.models import ROOT
from tests.support.processes import gateway_process, tokentape_in_process
from tests.support.promises import assert_rows_exact
from tests.support.rig import until, user
from tests.trainers.signals import complete, talk, turn_rewarding_agent
from tests.trainers.tinker_service import tinker_service
from tests.trainers.tiny_model import write_tiny_model
from trainer_bridge import Recorder, collect_groups, grpo_groups
from trainer_bridge.tinker import datums

SHORT = {"max_tokens": 5}


@pytest.fixture
def service(tmp_path, monkeypatch):
    with tinker_service(write_tiny_model(tmp_path / "model"), monkeypatch) as service:
        yield service


def embedded(service, tmp_path, **flags):
    flags = {"engine": f"tinker:{service.model_name}", "store": tmp_path / "tape"} | flags
    return Recorder.embedded(service.model_name, **flags)


async def played(recorder, turns=1, **options):
    async with recorder.session(**{"sampling": SHORT} | options) as session:
        await talk(session, [user("Hello.")], turns)
        session.reward = 1
    return session.trajectory


def versions(session):
    return [(span.version, turn.provenance["adapter"]) for turn in session.turns for span in turn.versions]


async def test_a_session_is_exact_and_the_engine_is_described(service, tmp_path):
    async with embedded(service, tmp_path) as recorder:
        session = await played(recorder, 2, sampling=SHORT | {"temperature": 0.7, "top_k": 9}, top_logprobs=3)
    (stream,) = session.streams
    assert_rows_exact(service.log, [([], stream.token_ids.tolist(), stream.loss_mask, stream.logprobs)])
    assert stream.loss_mask.sum() == sum(len(call.ids) for call in service.log[-2:])
    assert service.log[-1].params.items() >= {"temperature": 0.7, "top_k": 9, "max_tokens": 5}.items()
    assert 257 in service.log[-1].params["stop"]
    assert (stream.replay["top_ids"][stream.loss_mask == 1] >= 0).all()
    assert session.turns[0].provenance.items() >= {"engine": "tinker", "logprobs": "after_temperature"}.items()


async def test_each_turn_has_the_version_of_its_own_weights_even_if_an_update_overtakes_it(service, tmp_path):
    old, new = service.save("old"), service.save("new")
    async with embedded(service, tmp_path) as recorder:
        await recorder.resume(1, adapter=old)
        service.loop.call_soon_threadsafe(service.answering.clear)
        playing = asyncio.create_task(played(recorder, 2))
        await until(lambda: service.log[-1].path == old)
        with pytest.raises(TokentapeError, match="save_weights_for_sampler"):
            await recorder.resume(2)
        await recorder.resume(2, adapter=new)
        service.loop.call_soon_threadsafe(service.answering.set)
        session = await playing
    assert versions(session) == [("1", old), ("2", new)]
    assert [call.path for call in service.log[-2:]] == [old, new]
    assert (len(session.streams), any(turn.provenance.get("stale_cache") for turn in session.turns)) == (1, False)


@pytest.mark.slow
async def test_serve_keeps_the_weights_through_a_restart_and_gives_them_to_each_worker(service, tmp_path):
    flags = ["--model", service.model_name, "--engine", f"tinker:{service.model_name}"]
    path = service.save("trained")
    async with gateway_process(tmp_path, *flags, start=subprocess.Popen) as (url, _), Recorder.connect(url) as recorder:
        await recorder.resume(7, adapter=path)
    async with (
        gateway_process(tmp_path, *flags, "--workers", 2, start=subprocess.Popen) as (url, _),
        Recorder.connect(url) as recorder,
    ):
        sessions = await asyncio.gather(*(played(recorder) for _ in range(4)))
    assert [versions(session) for session in sessions] == [[("7", path)]] * 4
    assert [call.path for call in service.log if call.params["max_tokens"] == 5] == [path] * 4


async def test_a_datum_has_each_turns_own_advantage(service, tmp_path):
    task = {"prompt": [user("Hello.")], "label": "1 0"}
    async with embedded(service, tmp_path) as recorder:
        (group,) = await collect_groups(recorder, turn_rewarding_agent, [task], group_size=2, sampling=SHORT)
    batch = datums(grpo_groups([member.trajectory for member in group.members], estimator="reward_to_go"))
    asides = [datum.loss_fn_inputs["advantages"].to_numpy() for datum in batch[1::2]]
    assert sorted(round(float(each.sum() / (each != 0).sum()), 3) for each in asides) == [-0.707, 0.707]
    assert not any(each[-1] for each in asides)  # Nothing is left to earn in the last turn.


async def test_an_engine_may_be_a_checkpoint(service, tmp_path):
    path = service.save("trained")
    async with embedded(service, tmp_path, engine=path) as recorder:
        session = await played(recorder)
    assert (service.log[-1].path, session.turns[0].provenance["model"]) == (path, service.model_name)


async def test_a_reply_is_cut_at_a_stop_string_and_at_the_end_of_the_context(service, tmp_path):
    service.script = lambda _: list(b"one, two" * 100)
    async with embedded(service, tmp_path) as recorder:
        async with recorder.session(sampling={"stop": [","]}) as session:
            answer = await complete(session, [user("Count.")])
        endless = await played(recorder, sampling={})
    assert answer["choices"][0]["message"]["content"] == "one"
    assert len(endless.streams[0].token_ids) == service.context_length


@pytest.mark.parametrize(("fault", "outcome"), [(429, "completed"), ("server", "completed"), ("user", "aborted")])
async def test_a_passing_fault_costs_nothing_and_a_refusal_aborts(service, tmp_path, fault, outcome):
    service.script = lambda _: [*b"Hi.", 257]
    async with embedded(service, tmp_path) as recorder:
        service.failures.append(fault)
        await asyncio.gather(played(recorder), return_exceptions=True)
    assert ([session.outcome for session in read_trajectories(tmp_path / "tape")], service.failures) == ([outcome], [])


async def test_what_tinker_cant_sample_is_refused_before_a_session_opens(service, tmp_path):
    async with embedded(service, tmp_path) as recorder:
        for options in ({"sampling": {"min_p": 0.1}}, {"sampling": {"presence_penalty": 1}, "allow": ["penalties"]}):
            with pytest.raises(TokentapeError, match="Tinker's sampler takes no"):
                await played(recorder, **options)
        assert await recorder.sessions() == []


async def test_weights_that_dont_exist_fail_the_check(service, tmp_path):
    async with embedded(service, tmp_path) as recorder:
        state = await recorder.resume(1, adapter="tinker://run:train:0/sampler_weights/typo", check=True)
    assert "no such weights" in str(state["failed"])


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ({"engine": "tinker:Nobody/Nothing"}, "names no model of Tinker's. It has: .*model"),
        ({"engine": "tinker"}, "tinker:MODEL"),
        ({"engine_key": "tml-wrong"}, "Give its API key"),
    ],
)
def test_a_mistake_stops_the_start(service, tmp_path, flags, remedy):
    with pytest.raises(SetupError, match=remedy):
        embedded(service, tmp_path, **flags)


@pytest.mark.slow
async def test_check_and_audit_go_through_the_service(service, tmp_path):
    flags = ["--model", service.model_name, "--engine", f"tinker:{service.model_name}"]
    async with embedded(service, tmp_path) as recorder:
        await played(recorder, 2)
        await recorder.resume(1, adapter=service.save_random("trained"))
        await played(recorder, 2)
    checked = await asyncio.to_thread(tokentape_in_process, "check", *flags)
    assert re.search(r"same vocabulary\W+ok.*one real turn\W+ok", checked.output, re.DOTALL), checked.output
    audited = await asyncio.to_thread(tokentape_in_process, "audit", tmp_path / "tape", *flags)
    assert audited.exit_code == 0, audited.output


HARNESS = """curl -s "$OPENAI_BASE_URL/chat/completions" -H "Authorization: Bearer $OPENAI_API_KEY" \
    -d '{"messages": [{"role": "user", "content": "Speak."}]}' > reply"""
SCORER = "grep -q choices reply && echo $((TOKENTAPE_SESSION_INDEX % 2))"


@pytest.mark.slow
def test_the_example_trains_a_command_toward_its_rewarded_replies(service, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"id": "speak"}')
    (tmp_path / "repo").mkdir()
    own = ["--model", service.model_name, "--steps", "2", "--learning-rate", "0.0002"]
    run = ["--tasks", "tasks.jsonl", "-n", "4", "--jobs", "4", "--workspace", "repo", "--reward-command", SCORER]
    run += ["--session", '{"sampling": {"max_tokens": 2}}']
    command = [sys.executable, ROOT / "examples/train_on_tinker.py", *own, *run, "--", "sh", "-c", HARNESS]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert len(re.findall(r"step \d: mean reward \S+ in 4 sessions", printed)) == 2
    assert printed.split()[-1] in service.saved
    assert max(service.gaps) < 1e-3  # Each step was sampled from the very weights that it trained.

    first, second = grpo_groups(read_trajectories(*(tmp_path / "tape").iterdir()))
    ((version, updated),) = versions(second.members[0].trajectory)
    gain = 0
    for member in first.members:
        (stream,) = member.trajectory.streams
        ids, trained = stream.token_ids.tolist(), stream.loss_mask.nonzero()[0]
        logprobs = service.logits(ids, updated).log_softmax(-1)[trained - 1, stream.token_ids[trained]]
        gain += member.advantage * (float(logprobs.sum()) - stream.logprobs.sum())
    assert (version, gain > 0.1) == ("1", True), gain
