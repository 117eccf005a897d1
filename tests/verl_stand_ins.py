"""What verl needs to train a tiny model without a GPU. Its processes load this through VERL_USE_EXTERNAL_MODULES."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class NoCuda:
    """In place of `torch.cuda`. Whatever is not named here answers 0."""

    ANSWERS = (
        ("is_available", False),
        ("get_device_name", "CPU"),
        ("current_device", "cpu"),
        ("mem_get_info", (1, 1)),
    )

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return mock.Mock(return_value=dict(self.ANSWERS).get(name, 0))


class DeviceId(str):
    """verl uses it both as a device and as the index in a device's name."""

    def __format__(self, _):
        return "0"


class CpuPlatform(PlatformCUDA):
    device_name, device_module = "cpu", NoCuda()

    def is_available(self):
        return True

    def communication_backend_name(self):
        return "gloo"

    def current_device(self):
        return DeviceId("cpu")

    def nvtx_range(self, msg):
        return contextlib.nullcontext()


for name in (
    "set_device",
    "synchronize",
    "manual_seed",
    "manual_seed_all",
    "set_allocator_settings",
    "empty_cache",
):
    setattr(CpuPlatform, name, mock.Mock(return_value=None))
set_platform(CpuPlatform())
torch.set_num_threads(1)


def init_gloo(backend=None, stock=dist.init_process_group, **options):
    """verl asks for one backend on the CPU and one on the device, which here would name the CPU twice."""
    return stock("gloo", **options)


dist.init_process_group = init_gloo
_init_utils._check_module_states_for_sync_module_states = mock.Mock()  # FSDP1 wants them on a GPU
