"""Makes this process look to vLLM like a node of eight H100s, on which every tensor lands on the CPU.

Only the driver is pretended, and two FP8 kernels that run at a load. The platform, configs, model classes and
loaders are vLLM's own for CUDA.
"""

import ctypes
import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from rollout.errors import RolloutError
from rollout.models.fp8 import Fp8

NAME, MEMORY, CAPABILITY, MULTIPROCESSORS = "NVIDIA H100 80GB HBM3", 81_559 << 20, (9, 0), 132
_NO_DEVICE = 100


def install(scratch):
    """Call it before anything imports vLLM's platform."""
    os.environ.update(ROLLOUT_CPU_RUNNER="", VLLM_LOGGING_LEVEL="ERROR", VLLM_CACHE_ROOT=str(scratch))
    _load_driver(Path(scratch))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # only then does vLLM keep Triton when it finds no driver for it
    import vllm.triton_utils

    del os.environ["CUDA_VISIBLE_DEVICES"]
    _answer_nvml()
    _answer_torch()

    import vllm.platforms

    vllm.platforms._current_platform = None  # it was chosen while NVML still failed
    platform = type(vllm.platforms.current_platform)
    assert vllm.platforms.current_platform.is_cuda()
    for name, value in {
        "current_device": "cpu",
        "is_pin_memory_available": False,
        "device_count": 8,
        "num_compute_units": MULTIPROCESSORS,
    }.items():
        setattr(platform, name, staticmethod(_giving(value)))
    # vLLM would inspect each architecture in a fresh interpreter, which has no pretend driver.
    mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()).start()
    _be_the_only_rank()
    kernels = "vllm.model_executor.kernels.linear.fp8.flashinfer"
    mock.patch(f"{kernels}._dynamic_flashinfer_deepgemm_blockscale_gemm_op", _fp8_product).start()


def _fp8_product(x, values, scales, *_):
    """After each load, MLA dequantises a weight by multiplying the identity with it."""
    return (x.float() @ Fp8().dequantise(values, scales).T).to(x.dtype)


def call(function, *args, **kwargs):
    """Errors other than ours come back as text, since many of vLLM's cannot be pickled."""
    try:
        return function(*args, **kwargs)
    except RolloutError:
        raise
    except Exception as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def _giving(value):
    return lambda *_, **__: value


def _load_driver(scratch):
    """vLLM's extensions link to `libcuda`. This one has each symbol that they import, and finds no device."""
    extensions = Path(find_spec("vllm").origin).parent.rglob("*.so")
    imports = subprocess.run(["nm", "-Du", *extensions], capture_output=True, text=True, check=True).stdout
    symbols = sorted(set(re.findall(r"\bcu[A-Z]\w+", imports)))
    source = "".join(f"int {symbol}(void) {{ return {_NO_DEVICE}; }}\n" for symbol in symbols)
    library = scratch / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)


def _answer_nvml():
    from vllm.utils.import_utils import import_pynvml

    vars(import_pynvml()).update(
        nvmlInit=_giving(None),
        nvmlShutdown=_giving(None),
        nvmlDeviceGetCount=_giving(8),
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetUUID="GPU-{}".format,
        nvmlDeviceGetName=_giving(NAME),
        nvmlDeviceGetCudaComputeCapability=_giving(CAPABILITY),
        nvmlDeviceGetMemoryInfo=_giving(SimpleNamespace(total=MEMORY, free=MEMORY, used=0)),
    )


def _answer_torch():
    major, minor = CAPABILITY
    properties = SimpleNamespace(
        name=NAME, total_memory=MEMORY, major=major, minor=minor, multi_processor_count=MULTIPROCESSORS
    )
    idle = type("Idle", (), {"__init__": _giving(None)})
    vars(torch.cuda).update(
        current_device=_giving(0),
        get_device_capability=_giving(CAPABILITY),
        get_device_properties=_giving(properties),
        Stream=idle,
        Event=idle,
    )
    vars(torch.accelerator).update(
        empty_cache=_giving(None),
        synchronize=_giving(None),
        max_memory_allocated=_giving(0),
        current_device_index=_giving(0),
    )


def _group(rank, size):
    return SimpleNamespace(
        **dict.fromkeys(["rank", "local_rank", "rank_in_group"], rank),
        **dict.fromkeys(["is_first_rank", "is_last_rank"], True),
        **dict.fromkeys(["cpu_group", "device_communicator"]),
        world_size=size,
        ranks=list(range(size)),
        unique_name="pretend",
        device=torch.device("cpu"),
        device_group=SimpleNamespace(size=_giving(size), rank=_giving(rank)),
    )


def _be_the_only_rank():
    from vllm.distributed import parallel_state

    for group in ("WORLD", "TP", "PP", "DP", "EP", "DCP", "PCP", "ETP"):
        setattr(parallel_state, f"_{group}", _group(0, 1))


def as_rank(rank, size):
    """Within it, a model is built as one rank of a tensor-parallel engine."""
    groups = dict.fromkeys(["_WORLD", "_TP", "_EP", "_ETP"], _group(rank, size))
    return mock.patch.multiple("vllm.distributed.parallel_state", **groups)


class TensorsOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else moved(kwargs["device"])
        if str(function) == "deep_gemm.transform_sf_into_required_layout":
            # On an H100, DeepGEMM only checks a weight's float32 scales for blocks of 128 by 128, and returns them.
            scales = args[0] if args else kwargs["sf"]
            assert scales.dtype == torch.float32 and scales.is_contiguous()
            return scales
        if function is torch.Tensor.to:
            args = tuple(map(moved, args))
        return function(*args, **kwargs)
