"""Settings under which Ray stays on loopback."""

from tests.support.models import ROOT


def confine_ray(monkeypatch, home):
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks cloud metadata services where it is.
    settings = {
        "HOME": home,
        "PYTHONPATH": ROOT,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_raylet_start_wait_time_s": 120,
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
