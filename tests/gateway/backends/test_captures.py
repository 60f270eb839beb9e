"""Answers recorded from real SGLang and vLLM, replayed through the backends."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web

from gateway.backends import evidence
from gateway.backends.base import Extras, Job
from gateway.backends.connect import connect
from gateway.errors import BadEvidence, EngineRefused, EngineUnavailable
from gateway.options import PLAIN
from recorder.turn import pack_ids

CAPTURES = Path(__file__).parents[2] / "captures"
ROUTES = ("/generate", "/inference/v1/generate", "/v1/completions")


def load(name):
    return json.loads((CAPTURES / f"{name}.json").read_text())


NAMES = sorted(f"{path.parent.name}/{path.stem}" for path in CAPTURES.glob("*/*.json"))
GENERATIONS = [name for name in NAMES if load(name)["request"]["path"] in ROUTES]
FAILED_STREAMS = ["sglang/bad_json_schema_stream", "sglang/overflow_stream", "vllm/generate_overflow_stream"]
REFUSALS = [name for name in GENERATIONS if load(name).get("status") in (400, 404)] + FAILED_STREAMS
ANSWERS = [name for name in GENERATIONS if load(name).get("status") == 200 and name not in FAILED_STREAMS]


@asynccontextmanager
async def replaying(name):
    """A backend whose engine gives the recorded answer, and the engine's description."""
    capture = load(name)

    async def models(_):
        return web.json_response(load(f"{name.partition('/')[0]}/models")["response"])

    async def answer(request):
        if not await request.json():
            return web.Response(status=400)
        if "client_error" in capture:
            request.transport.close()
            return web.Response()
        if "events" not in capture:
            return web.json_response(capture["response"], status=capture["status"])
        lines = (event if event == "[DONE]" else json.dumps(event) for event in capture["events"])
        return web.Response(text="".join(f"data: {line}\n\n" for line in lines))

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post(capture["request"]["path"], answer)])
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    backend = await connect(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", None, 10)
    try:
        yield backend, await backend.start()
    finally:
        await backend.close()
        await runner.cleanup()


async def replay(name, **extras):
    capture, streamed = load(name), []
    body = capture["request"]["body"]
    prompt = body.get("input_ids") or body.get("token_ids") or body.get("prompt") or []
    job = Job(
        "s", pack_ids(prompt), PLAIN, 2048, frozenset(), adapter=extras.pop("adapter", None), extras=Extras(**extras)
    )
    async with replaying(name) as (backend, _):
        generation = await backend.generate(job, streamed.extend if "events" in capture else None)
    evidence.check(generation, job, 49152)
    assert "events" not in capture or streamed == generation.token_ids
    return generation


def reported(capture):
    """The count and the ending, read from the capture in the plainest way."""
    events = [event for event in capture.get("events") or [capture["response"]] if event != "[DONE]"]
    if meta := events[-1].get("meta_info"):
        return meta["completion_tokens"], meta["finish_reason"]["type"]
    choices = [choice for event in events for choice in event["choices"]]
    return sum(len(choice["token_ids"]) for choice in choices), choices[-1]["finish_reason"]


@pytest.mark.parametrize("name", ANSWERS)
async def test_an_answer_gives_the_tokens_and_ending_that_the_engine_reported(name):
    generation = await replay(name)
    assert (len(generation.token_ids), generation.ending) == reported(load(name))
    covered = [position for span in evidence.version_spans(generation) for position in range(span.start, span.end)]
    assert covered == list(range(len(generation.token_ids)))


@pytest.mark.parametrize("name", REFUSALS)
async def test_a_refusal_is_never_taken_for_tokens(name):
    with pytest.raises(EngineRefused, match=r"The engine answered 40\d: \w"):
        await replay(name)


async def test_an_engine_that_dies_is_a_passing_fault():
    with pytest.raises(EngineUnavailable):
        await replay("sglang/bad_token_id")


@pytest.mark.parametrize("name", ["sglang/stream", "vllm/generate_stream", "vllm/completions_stream"])
async def test_streams_give_the_ids_and_logprobs_of_the_same_request_unstreamed(name):
    whole = load("sglang/normal")["response"]
    generation = await replay(name)
    assert generation.token_ids == whole["output_ids"]
    expected = [logprob for logprob, _, _ in whole["meta_info"]["output_token_logprobs"]]
    assert generation.logprobs == pytest.approx(expected, abs=1e-4)


async def test_the_id_that_sglang_repeats_on_a_retracted_abort_is_kept_once():
    name = "sglang/abort_while_retracted_stream_incremental"
    *before, last, _ = load(name)["events"]
    assert last["output_ids"] == before[-1]["output_ids"]
    assert (await replay(name)).token_ids == [event["output_ids"][0] for event in before]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sglang/weight_spans", [("v1", 0, 4), ("v2", 4, 24)]),
        ("sglang/weight_spans_stream_incremental", [("default", 0, 4), ("v1", 4, 10)]),
        ("vllm/generate_weight_spans_stream", [("default", 0, 4), ("v1", 4, 12)]),
        ("vllm/completions_normal", [(None, 0, 12)]),
    ],
)
async def test_versions_come_from_the_spans_and_not_from_the_last_label(name, expected):
    spans = evidence.version_spans(await replay(name))
    assert [(span.version, span.start, span.end) for span in spans] == expected


@pytest.mark.parametrize(("name", "kind"), [("sglang/normal", "sglang"), ("vllm/generate_normal", "vllm")])
async def test_the_engine_and_its_context_are_detected(name, kind):
    async with replaying(name) as (_, info):
        assert (info.kind, info.model, info.context_length) == (kind, "smol", 2048)


async def test_kept_sets_and_top_logprobs_are_read_and_their_absence_is_an_error():
    assert (await replay("sglang/sampling_mask", kept_tokens=True)).kept[1:] == [[17422, 284], [3365]]
    assert [token_id for token_id, _ in (await replay("sglang/top_logprobs", top_logprobs=2)).top[0]] == [504, 38634]
    for extras in ({"kept_tokens": True}, {"top_logprobs": 2}):
        with pytest.raises(BadEvidence, match="The session asks for"):
            await replay("sglang/normal", **extras)
