"""Real SGLang and vLLM on the CPU, serving SmolLM2 or a vision model in float32. One runs at a time."""

import asyncio
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.models import ROOT, smol_folder
from tests.support.processes import free_port, require_loopback_only, started, wait_until_healthy

OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
SGLANG = (
    "sglang",
    "-m sglang.launch_server --device cpu --attention-backend torch_native --sampling-backend pytorch"
    " --context-length 2048 --max-total-tokens 16384 --disable-overlap-schedule --sleep-on-idle"
    " --admin-api-key test-admin --model-path",
    {
        "PYTHONPATH": str(Path(__file__).with_name("stubs")),
        "TORCHDYNAMO_DISABLE": "1",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
    },
)
VLLM_FLAGS = "-m vllm.entrypoints.openai.api_server --max-model-len 2048 --enforce-eager --enable-prompt-tokens-details"
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
}
SERVERS = {
    "sglang": SGLANG,
    "vllm": ("vllm", f"{VLLM_FLAGS} --enable-scale-out --model", VLLM_ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"}),
    "vllm-completions": ("vllm", f"{VLLM_FLAGS} --logprobs-mode processed_logprobs --model", VLLM_ENVIRONMENT),
}


@contextmanager
def running_server(name, home, folder=None, more_flags=(), more_environment=None):
    require_loopback_only()
    venv, flags, environment = SERVERS[name]
    port = free_port()
    programs, url, log = ROOT / ".venvs" / venv / "bin", f"http://127.0.0.1:{port}", home / "engine.log"
    command = [programs / "python", *flags.split(), folder or smol_folder(), *more_flags]
    command += ["--served-model-name", "smol", "--host", "127.0.0.1", "--port", port, "--dtype", "float32"]
    environment = OFFLINE | environment | (more_environment or {})
    environment |= {"HOME": str(home), "PATH": f"{programs}:/usr/bin:/bin"}
    with started(command, log, env=environment, cwd=home) as process:
        asyncio.run(wait_until_healthy(url, process, log))
        yield url, process


@pytest.fixture(scope="session", params=SERVERS)
def server(request, tmp_path_factory):
    """The engine's name and address."""
    with running_server(request.param, tmp_path_factory.mktemp(request.param)) as (url, _):
        yield request.param, url
