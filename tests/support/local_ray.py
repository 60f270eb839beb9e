"""Settings under which Ray stays on loopback."""

import os

from tests.support.models import ROOT


def ray_environment(home):
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks cloud metadata services where it is.
    settings = {
        "HOME": home,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_raylet_start_wait_time_s": 120,
        "RAY_worker_register_timeout_seconds": 300,
        "RAY_worker_niceness": 0,  # By default, Ray's workers starve on a busy machine.
    }
    return {name: str(value) for name, value in settings.items()}


def confine_ray(monkeypatch, home):
    for name, value in ray_environment(home).items():
        monkeypatch.setenv(name, value)
