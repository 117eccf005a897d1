"""Collects facts about each node for `rollout doctor`, and checks them in pure functions."""

from __future__ import annotations

import os
import platform
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from rollout.errors import RolloutError, one_line

_PACKAGES = ("rollout-service", "vllm", "torch", "nccl4py", "ray", "transformers", "xgrammar")
_FLASHINFER = ("flashinfer-python", "flashinfer-cubin", "flashinfer-jit-cache")
_MISSING = "missing"
_NODE_SPECIFIC = re.compile(
    r"NCCL_(DEBUG.*|SOCKET_IFNAME|IB_HCA|IB_GID_INDEX|HOSTID|VERSION|HOME|ROOT|.*_(FILE|DIR|PATH))"
)
"""Settings that name a node's own devices and files, or that change only what is logged."""


class Caution(RolloutError):
    """Raised by a check when a run would work, but slowly."""


class Unchecked(RolloutError):
    """Raised by a check that does not apply here, or cannot run."""


@dataclass(frozen=True)
class Survey:
    """What one process finds on its node."""

    versions: dict[str, str]
    flashinfer: dict[str, str]
    driver: str
    """The NVIDIA driver's version, or why it could not be read."""
    driver_cuda: int | None
    """The newest major version of CUDA that the driver runs."""
    torch_cuda: int | None
    nccl: dict[str, str]
    niceness: int
    shm_free: int
    keep_dir: str
    keep_free: int | None
    """None if nothing can be written there."""


def survey(keep_dir: str | None) -> Survey:
    import torch

    folder = Path(keep_dir or tempfile.gettempdir()).absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    writable = existing.is_dir() and os.access(existing, os.W_OK)
    driver, driver_cuda = _driver()
    return Survey(
        versions={"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
        flashinfer={name: _version(name).partition("+")[0] for name in _FLASHINFER},
        driver=driver,
        driver_cuda=driver_cuda,
        torch_cuda=int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None,
        nccl={name: value for name, value in os.environ.items() if name.startswith("NCCL_")},
        niceness=os.nice(0),
        shm_free=shutil.disk_usage("/dev/shm").free,
        keep_dir=str(folder),
        keep_free=shutil.disk_usage(existing).free if writable else None,
    )


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return _MISSING


def _driver() -> tuple[str, int | None]:
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000
    except pynvml.NVMLError as error:
        return one_line(error), None


# Each check below takes surveys by node name. It returns a summary, or raises an error that names the problem.


def versions(nodes: Mapping[str, Survey], here: Survey) -> str:
    for place, node in nodes.items():
        for package, version in node.versions.items():
            if version != here.versions[package] or version == _MISSING:
                raise RolloutError(f"{package} is {version} on {place}, and {here.versions[package]} here")
    shared = f"{min(node.shm_free for node in nodes.values()) / 2**30:.1f} GiB"
    listed = ", ".join(f"{package} {version}" for package, version in here.versions.items())
    return f"{listed} on every node; at least {shared} of shared memory free"


def driver(nodes: Mapping[str, Survey]) -> str:
    for place, node in _some(nodes).items():
        if node.driver_cuda is None:
            raise RolloutError(f"the NVIDIA driver on {place} does not answer: {node.driver}")
        if node.torch_cuda is None:
            raise RolloutError(f"torch on {place} was built without CUDA")
        if node.driver_cuda < node.torch_cuda:
            raise RolloutError(
                f"driver {node.driver} on {place} runs CUDA {node.driver_cuda}, and torch was built for "
                f"CUDA {node.torch_cuda}: upgrade the driver"
            )
    return f"{', '.join(sorted({node.driver for node in nodes.values()}))} runs the CUDA that torch was built for"


def kernels(nodes: Mapping[str, Survey]) -> str:
    library, *compiled = _FLASHINFER
    found = [(place, name, node.flashinfer) for place, node in _some(nodes).items() for name in compiled]
    for place, name, installed in found:
        if installed[name] not in (installed[library], _MISSING):
            raise RolloutError(
                f"{name} is {installed[name]} on {place}, and {library} is {installed[library]}, so FlashInfer "
                "cannot be imported: run `vllm download-kernels` there"
            )
    for place, name, installed in found:
        if installed[name] == _MISSING:
            raise Caution(
                f"{name} is missing on {place}, so engines must compile FlashInfer's kernels as they start, or "
                "do without them: run `vllm download-kernels` there"
            )
    return "FlashInfer's compiled kernels are installed on every GPU node"


def kept_copy(head: Survey, model_bytes: int) -> str:
    if head.keep_free is None:
        raise RolloutError(f"sync.keep_dir, {head.keep_dir}, cannot be written on the head node")
    sizes = (
        f"two copies of the weights take {2 * model_bytes / 1e9:.3g} GB, and {head.keep_dir} on the head node"
    )
    if head.keep_free < 2 * model_bytes:
        raise RolloutError(f"{sizes} has only {head.keep_free / 1e9:.3g} GB free: set sync.keep_dir")
    return f"{sizes} has {head.keep_free / 1e9:.3g} GB free"


def nccl_settings(ends: Mapping[str, Survey]) -> str:
    """NCCL does not reconcile its settings, and ranks that disagree can hang."""
    names = sorted({name for end in ends.values() for name in end.nccl if not _NODE_SPECIFIC.fullmatch(name)})
    for name in names:
        places = {repr(end.nccl[name]) if name in end.nccl else "unset": place for place, end in ends.items()}
        if len(places) > 1:
            values = ", and ".join(f"{value} on {place}" for value, place in places.items())
            raise RolloutError(f"{name} is {values}: set it alike for the trainer and for Ray on every node")
    return f"the same everywhere: {', '.join(names)}" if names else "none that must agree is set anywhere"


def priority(nodes: Mapping[str, Survey], here: Survey) -> str:
    for place, node in nodes.items():
        if node.niceness > here.niceness:
            raise Caution(
                f"Ray runs workers at nice {node.niceness} on {place}, so a busy trainer would starve the "
                "engines of CPU: start Ray there with RAY_worker_niceness=0"
            )
    return "Ray's workers run at this process's priority"


def _some(nodes: Mapping[str, Survey]) -> Mapping[str, Survey]:
    if not nodes:
        raise Unchecked("no engine would run on a GPU here")
    return nodes
