"""Whatever an engine sends is either refused before the commit, or can be read and exported in every format."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest

from gateway.backends import vllm
from gateway.backends.base import EngineInfo
from gateway.errors import BadEvidence
from recorder.turn import VersionSpan
from tests.support.rig import TOOLS, call, user
from trainer_bridge import export

HELLO = [user("Hello.")]


async def assert_readable(rig, agent, turns):
    await agent.finish(reward=1, outcome="completed")
    assert len((await agent.trajectory())["turns"]) == turns
    for page in ("/ui", f"/ui/sessions/{agent.id}"):
        assert (await rig.http.get(page)).status_code == 200
    for name in ("streams.parquet", "streams.jsonl", "tinker.jsonl", "sft.jsonl", "atif.jsonl"):
        path = rig.store.parent / name
        assert export(rig.store, path, format=path.stem).sessions == 1
        if path.suffix == ".jsonl":
            assert all(map(json.loads, path.read_bytes().splitlines()))


def changing(patch, backend, change):
    """A backend of the user's own can return what JSON can't carry, so the change is made after the decoding."""
    generate = backend.generate

    async def changed(self, job, on_tokens=None):
        generation = await generate(self, job, on_tokens)
        return replace(generation, **change(generation, job))

    patch.setattr(backend, "generate", changed)


def version(label, between=None):
    return lambda sampled, _: {"versions": [VersionSpan(label, 0, len(sampled.token_ids), between)]}


def top(*row, extra_rows=()):
    return lambda sampled, _: {"top": [list(row) for _ in sampled.token_ids] + list(extra_rows)}


def kept(other):
    return lambda sampled, _: {"kept": [[token_id, other] for token_id in sampled.token_ids]}


def experts(value, shape=(2, 2)):
    return lambda sampled, job: {"experts": np.full((len(job.prompt) + len(sampled.token_ids) - 1, *shape), value)}


def sound(sampled, job):
    return top((5, -1.0))(sampled, job) | kept(0)(sampled, job) | experts(1)(sampled, job)


REFUSED = {
    "a version with a lone surrogate": version("\ud800"),
    "a version that is an object": version({"step": 7}),
    "a version that is a float": version(7.5),
    "a version of a megabyte": version("7" * 2**20),
    "odd bounds of a version": version(None, ("7", 8)),
    "a kept id over 32 bits": kept(2**31),
    "a negative kept id": kept(-5),
    "a top id over 64 bits": top((2**70, -1.0)),
    "a negative top id": top((-1, -1.0)),
    "a top logprob of NaN": top((5, float("nan"))),
    "a top logprob of minus infinity": top((5, float("-inf"))),
    "a top logprob above 0": top((5, 1e300)),
    "more rows of top logprobs than tokens": top((5, -1.0), extra_rows=[[]]),
    "experts of another shape than in the last turn": experts(1, (3, 2)),
    "experts that would be broadcast": experts(1, (1, 1)),
    "an expert over 16 bits": experts(2**15),
    "experts that are NaN": experts(float("nan")),
    "experts that are text": experts("a"),
}


@pytest.fixture
async def rig(start):
    return await start(kind="vllm")


@pytest.mark.parametrize("name", REFUSED)
async def test_what_could_not_be_read_again_is_refused_and_spares_the_session(rig, monkeypatch, name):
    changing(monkeypatch, vllm.VLLM, sound)
    agent = await rig.session(routed_experts=True, kept_tokens=True, top_logprobs=2, sampling={"top_k": 2})
    history = [*HELLO, await agent.chat(HELLO), user("More.")]
    changing(monkeypatch, vllm.VLLM, REFUSED[name])
    response = await agent.post(messages=history)
    assert (response.status_code, response.json()["error"]["code"]) == (502, "bad_evidence")
    await assert_readable(rig, agent, turns=1)


async def test_experts_that_change_shape_within_a_reply_are_refused(rig):
    agent = await rig.session(routed_experts=True)
    for layers, step in ((2, {"abort": True}), (3, {})):
        rig.engine.then("a", experts=lambda *ids, n=layers: np.ones((sum(map(len, ids)) - 1, n, 2), int), **step)
    assert (await agent.post(messages=HELLO)).json()["error"]["code"] == "bad_evidence"


@pytest.mark.parametrize(
    "label", ["9" * 4000, "9" * 30, "-0", "", "\x00", "1e999", "٣"], ids=lambda label: ascii(label)[:40]
)
async def test_an_odd_version_that_is_text_is_kept(rig, agent, label):
    rig.engine.version = label
    await agent.chat(HELLO)
    assert await agent.versions() == [label]
    await assert_readable(rig, agent, turns=1)


@pytest.mark.parametrize(("stated", "recorded"), [(7, "7"), ({"step": 7}, None), ([7], None), (True, None)])
async def test_a_version_route_may_give_an_integer_but_no_other_json(start, stated, recorded):
    rig = await start(kind="vllm-completions")
    rig.engine.reports_version = True
    rig.engine.version = stated
    agent = await rig.session()
    response = await agent.post(messages=HELLO)
    if recorded:
        assert await agent.versions() == [recorded]
    else:
        assert response.json()["error"]["code"] == "bad_evidence"


async def test_an_odd_description_of_the_engine_is_recorded_as_text(start, monkeypatch):
    async def describe(_):
        odd = {"model": {"a": [1]}, "version": 0.5, "dtype": "\udc80", "quantization": 10**400}
        return EngineInfo(kind="vllm", context_length=1000, logprobs="raw", **odd)

    monkeypatch.setattr(vllm.VLLM, "start", describe)
    rig = await start(kind="vllm")
    agent = await rig.session()
    await agent.chat(HELLO)
    provenance = (await agent.trajectory())["turns"][0]["provenance"]
    assert [provenance[name] for name in ("model", "engine_version", "dtype")] == ["{'a': [1]}", "0.5", r"'\udc80'"]
    await assert_readable(rig, agent, turns=1)


@pytest.mark.parametrize(
    "value",
    [r'"\ud800"', "1e999", "9" * 5000, "NaN", "[" * 3000 + "]" * 3000, r'"\u0000"'],
    ids=lambda value: value[:10],
)
async def test_a_sampled_call_with_odd_json_can_be_exported(rig, agent, value):
    rig.engine.say(call(arguments=f'{{"cmd": {value}}}'))
    await agent.chat(HELLO, tools=TOOLS)
    await assert_readable(rig, agent, turns=1)


def test_a_file_of_experts_that_is_no_plain_array_is_refused():
    archive = io.BytesIO()
    np.savez(archive, a=np.ones(3))
    lying = io.BytesIO()
    np.lib.format.write_array_header_1_0(lying, {"descr": "<i4", "fortran_order": False, "shape": (2**50,)})
    for content in (archive.getvalue(), lying.getvalue(), b"\x93NUMPY\x01\x00\x02\x00(("):
        with pytest.raises(BadEvidence):
            vllm._routes(vllm._Choice(routed_experts=content))
