"""Named by VERL_USE_EXTERNAL_MODULES, so that each of verl's processes imports it."""

import pkgutil

import torch
import torch.distributed
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

SERVER_MODULE = "tests.trainers.verl_on_cpu.server"


class CpuDevice:
    """Stands where verl expects `torch.cuda`. There is no device memory to measure or to free."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def mem_get_info(self, *_):
        return 1 << 34, 1 << 34

    def get_device_name(self, *_):
        return "CPU"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cpu, name, lambda *_, **__: 0)


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    vendor_name = "cpu"
    device_module = CpuDevice()

    def is_available(self, **_):
        return True

    def current_device(self):
        return "cpu"

    def device_count(self):
        return 1

    def communication_backend_name(self):
        return "gloo"

    def _do_nothing(self, *_):
        pass

    def is_platform_available(self, use_smi_check=False):
        return True

    set_device = synchronize = manual_seed = manual_seed_all = set_allocator_settings = empty_cache = _do_nothing


def use_gloo_alone():
    """verl names a backend for the CPU and one for the device, and torch refuses the CPU twice."""
    init = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend=None, **options: init(backend="gloo", **options)


def register_the_server():
    from verl.workers.rollout import base, replica  # These look the platform up, so it has to be registered first.

    base._ROLLOUT_REGISTRY["cpu", "async"] = f"{SERVER_MODULE}.WeightSender"
    replica.RolloutReplicaRegistry.register("cpu", lambda: pkgutil.resolve_name(f"{SERVER_MODULE}:Replica"))


use_gloo_alone()
register_the_server()
