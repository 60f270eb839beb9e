"""What verl's server manager is asked, and what is kept of its answer."""

import asyncio
from types import SimpleNamespace

import pytest

from gateway.backends.base import Job
from gateway.options import Sampling
from recorder.turn import pack_ids
from trainer_bridge.adapters.verl_backend import VerlServers


class Rollout(dict):
    name = "vllm"


@pytest.mark.parametrize(("is_deterministic", "expected"), [(False, "party"), (True, "session")])
async def test_a_group_shares_a_request_id_unless_verl_hands_that_to_its_engine(is_deterministic, expected):
    request_ids = []

    async def generate(request_id, **_):
        request_ids.append(request_id)
        extra = {"num_cached_tokens": 2}
        return SimpleNamespace(token_ids=[7], log_probs=[-1.0], stop_reason="", routed_experts=None, extra_fields=extra)

    rollout = Rollout(full_determinism=is_deterministic)
    servers = VerlServers(SimpleNamespace(generate=generate), asyncio.get_running_loop(), rollout, "model")
    job = Job(
        session_id="session",
        prompt=pack_ids([1, 2, 3]),
        sampling=Sampling(),
        max_tokens=1,
        stop_ids=frozenset(),
        routing_key="party",
    )
    assert (await servers.generate(job)).cached_tokens == 2
    assert request_ids == [expected]
