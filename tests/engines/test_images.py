"""Sessions with images on the real engines, directly and behind the routers, and the example on the embedded one."""

import asyncio
import os
import subprocess
import sys

import httpx
import pytest

from tests.engines.conftest import running_server
from tests.support.looking import assert_audit_sees_the_pixels, look_at_pictures, two_turns
from tests.support.models import ROOT, chat_model
from tests.support.processes import tokentape
from tests.support.real import real_rig
from tests.support.rig import user
from tests.support.stacks import ROUTERS, running_router
from tests.support.vision import coarse_smolvlm_folder, picture, random_qwen_folder, showing, smolvlm_folder
from trainer_bridge.audit import audit

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

SIZE = (448, 224)  # Neither Qwen scales it. The engines would do so with torchvision, and the audit here with Pillow.
WITH_TORCHVISION = {"PYTHONPATH": str(ROOT / ".venvs/torchvision")}
SGLANG_FLAGS = ("--skip-server-warmup", "--mm-attention-backend", "sdpa")
SIX_IMAGES = '{"image": 6}'
FLAGS = {
    "sglang": (*SGLANG_FLAGS, "--mm-preprocess-cache-size-mb", 1024, "--limit-mm-data-per-request", SIX_IMAGES),
    "vllm": ("--skip-mm-profiling", "--limit-mm-per-prompt", SIX_IMAGES),
}
PAIRS = [("vllm", "smolvlm"), ("vllm", "qwen3_vl"), ("sglang", "qwen2_5_vl"), ("sglang", "qwen3_vl")]
CHECK_BEHIND = {
    ("sglang", "sglang-router"): "length",
    ("sglang", "smg"): "echo",
    ("sglang", "vllm-router"): None,  # It drops the images.
    ("vllm", "vllm-router"): "echo",
}


@pytest.fixture(scope="module", params=PAIRS, ids="-".join)
def seeing(request, tmp_path_factory):
    """The engine's name, its address, and the folder of its model."""
    name, kind = request.param
    folder = coarse_smolvlm_folder() if kind == "smolvlm" else random_qwen_folder(kind)
    # vLLM's code for Qwen imports torchvision. With SmolVLM it does without, and then scales as the audit does.
    environment = WITH_TORCHVISION if request.param == ("vllm", "qwen3_vl") else {}
    with running_server(name, tmp_path_factory.mktemp(name), folder, FLAGS[name], environment) as (url, _):
        yield name, url, folder


@pytest.fixture
def quick(seeing):
    """The same, for a test that would take minutes on SmolVLM's real weights."""
    if seeing[2] == coarse_smolvlm_folder():
        pytest.skip("The random Qwen on the same engine shows this.")
    return seeing


def whole_cells(seed):
    return picture(seed, *SIZE)


def assert_audit_passes(store, folder):
    result = audit(store, folder, dtype="float32")
    assert (sum(result.skipped.values()), result.largest < 1e-3) == (0, True), result


async def test_the_audit_passes_with_the_recorded_images_and_fails_with_another(seeing, tmp_path):
    name, url, folder = seeing
    async with real_rig(tmp_path / "tape", folder, engines=(url,)) as rig:
        await look_at_pictures(rig, *SIZE, sessions=1 if folder == coarse_smolvlm_folder() else 2)
    print(f"\n{name}, {folder.name}:", end="")
    assert_audit_sees_the_pixels(tmp_path / "tape", folder, *SIZE)


async def test_images_that_are_scaled_pass_an_audit_that_has_torchvision_as_the_engine_does(quick, tmp_path):
    _, url, folder = quick
    async with real_rig(tmp_path / "tape", folder, engines=(url,)) as rig:
        await two_turns(await rig.session(), picture(1, 150, 70), picture(2, 45, 333))
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{WITH_TORCHVISION['PYTHONPATH']}"}
    flags = ("audit", rig.store, "--model", folder, "--dtype", "float32")
    done = await asyncio.to_thread(tokentape, *flags, env=environment, start=subprocess.Popen)
    print(done.stdout, f"With Pillow alone: largest {audit(rig.store, folder, dtype='float32').largest:.1e}")
    assert done.returncode == 0, done.stdout + done.stderr


async def test_the_audit_can_score_images_on_the_engine_itself(quick, tmp_path):
    _, url, folder = quick
    async with real_rig(tmp_path / "tape", folder, engines=(url,)) as rig:
        await look_at_pictures(rig, *SIZE)
    await asyncio.to_thread(assert_audit_sees_the_pixels, tmp_path / "tape", folder, *SIZE, engine=url)


async def test_a_live_stream_is_checked_by_its_echo_too(quick, tmp_path):
    _, url, folder = quick
    async with real_rig(tmp_path / "tape", folder, engines=(url,)) as rig:
        agent = await rig.session(delivery="live")
        answer = await agent.post(messages=[showing(whole_cells(1), "Well?")], max_tokens=8, stream=True)
        assert "[DONE]" in answer.text
        assert [turn["provenance"]["image_check"] for turn in (await agent.trajectory())["turns"]] == ["echo"]
    assert_audit_passes(tmp_path / "tape", folder)


async def test_a_placeholder_that_is_spelled_or_favoured_misplaces_no_image(quick, tmp_path):
    _, url, folder = quick
    pad = chat_model(str(folder)).images.placeholder
    async with real_rig(tmp_path / "tape", folder, engines=(url,)) as rig:
        agent = await rig.session(allow=["logit_bias"], sampling={"logit_bias": {pad: 30}, "max_tokens": 3})
        messages = [user("Hello.")]
        page = "<|vision_start|><|image_pad|><|vision_end|> <|video_pad|> <image>"
        for new in showing(page, whole_cells(1)), showing(whole_cells(2), page):
            messages += [await agent.chat(messages), new]
        await agent.chat(messages)
        trajectory = await agent.trajectory()
    text_only, with_images = trajectory["streams"]
    assert (text_only["token_ids"][-3:], with_images["origin"]) == ([pad] * 3, "sampled_placeholder")
    assert with_images["token_ids"].count(pad) == sum(image["end"] - image["start"] for image in with_images["images"])
    assert "placeholder_resampled" not in trajectory["counters"]


async def test_images_of_any_shape_are_shown_up_to_the_engines_limit_and_the_rest_are_notes(quick, tmp_path):
    _, url, folder = quick
    async with real_rig(tmp_path / "tape", folder, engines=(url,)) as rig:
        agent, messages = await rig.session(sampling={"max_tokens": 3, "temperature": 0}), [user("Hello.")]
        for sizes in [(1, 1), (3, 3), (40, 1), (1, 200)], [(200, 3), SIZE, SIZE], [(64, 64)]:
            messages += [await agent.chat(messages), showing(*(picture(0, *size) for size in sizes))]
        await agent.chat(messages)
        trajectory = await agent.trajectory()
    assert [len(stream["images"]) for stream in trajectory["streams"]] == [6]
    assert trajectory["counters"]["image_passed_over"] == 2


async def test_an_engine_that_has_lost_its_caches_is_sent_the_files_again(quick, tmp_path):
    name, url, folder = quick
    routes = {"vllm": ("/reset_mm_cache", "/reset_encoder_cache", "/reset_prefix_cache"), "sglang": ("/flush_cache",)}
    async with real_rig(tmp_path / "tape", folder, engines=(url,)) as rig:
        await two_turns(await rig.session(), whole_cells(20), whole_cells(21))
        async with httpx.AsyncClient(headers={"Authorization": "Bearer test-admin"}, trust_env=False) as engine:
            for route in routes[name]:
                (await engine.post(url + route)).raise_for_status()
        agent = await rig.session()
        await two_turns(agent, whole_cells(20), whole_cells(21))
        assert "engine_retried" not in await agent.counters()
    assert_audit_passes(tmp_path / "tape", folder)


async def test_a_reply_that_is_taken_in_slices_has_the_images_in_each(quick, tmp_path, monkeypatch):
    """Each slice is resumed from the ids so far, as after an abort."""
    _, url, folder = quick
    monkeypatch.setattr("gateway.turn.generate.TOKENS_BETWEEN_CHECKS", 3)
    async with real_rig(tmp_path / "tape", folder, engines=(url,)) as rig:
        await two_turns(await rig.session(loop_guard={}), whole_cells(30), whole_cells(31))
    assert_audit_passes(tmp_path / "tape", folder)


@pytest.mark.parametrize("router", ROUTERS)
async def test_a_router_carries_images_or_is_named_in_the_error(quick, tmp_path, router):
    name, url, folder = quick
    if folder != random_qwen_folder("qwen3_vl") or (name, router) not in CHECK_BEHIND:
        pytest.skip("One model is enough, and only vllm-router carries token ids to vLLM.")
    async with (
        running_router(router, [url], tmp_path) as front,
        real_rig(tmp_path / "tape", folder, engines=(front,)) as rig,
    ):
        agent = await rig.session()
        if CHECK_BEHIND[name, router] is None:
            answer = await agent.post(messages=[showing(whole_cells(1))], max_tokens=8)
            assert (answer.status_code, f"{router}, drops images" in answer.text) == (502, True), answer.text
            return
        await two_turns(agent, whole_cells(40), whole_cells(41))
        checks = [turn["provenance"]["image_check"] for turn in (await agent.trajectory())["turns"]]
        assert checks == [CHECK_BEHIND[name, router]] * 2
    assert_audit_passes(tmp_path / "tape", folder)


def test_check_reports_that_the_engine_takes_images(quick):
    _, url, folder = quick
    done = tokentape("check", "--model", folder, "--engine", url)
    assert (done.returncode, "yes, checked by echo" in done.stdout) == (0, True), done.stdout


def test_sglang_without_its_flag_refuses_an_image_in_the_task_and_shows_a_note_for_a_later_one(tmp_path):
    folder = random_qwen_folder("qwen2_5_vl")

    async def run(url):
        async with real_rig(tmp_path / "tape", folder, engines=(url,)) as rig:
            answer = await (await rig.session()).post(messages=[showing(whole_cells(1))], max_tokens=4)
            assert (answer.status_code, "--mm-preprocess-cache-size-mb" in answer.text) == (502, True), answer.text
            agent, messages = await rig.session(sampling={"max_tokens": 4}), [user("Hello.")]
            await agent.chat([*messages, await agent.chat(messages), showing(whole_cells(1))])
            assert (await agent.origins(), (await agent.counters())["image_passed_over"]) == (["first"], 1)

    with running_server("sglang", tmp_path, folder, SGLANG_FLAGS) as (url, _):
        asyncio.run(run(url))


def test_the_example_names_the_colours_and_passes_the_audit(tmp_path):
    command = [sys.executable, ROOT / "examples/look_at_a_picture.py", "--model", smolvlm_folder()]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    print(printed)
    assert "Reward 1.0" in printed or "Reward 0.5" in printed
    assert_audit_passes(tmp_path / "pictures", smolvlm_folder())
