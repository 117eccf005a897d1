"""A private Ray cluster, which this process owns. It listens on loopback and contacts no other machine.

It hides the trainer's GPUs from Ray.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil
import ray

from rollout.cluster import ray_internals
from rollout.cluster.nodes import live_nodes
from rollout.common.env import environment
from rollout.common.processes import family, kill, reap_on_exit

_PRIVATE_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, a busy trainer would starve the engines of CPU
}

_cleanups: list[Callable[[], None]] = []
_private: tuple[Path, list[psutil.Process]] | None = None
"""The temporary folder and the root processes of the cluster that this process started."""
HIDDEN_VARIABLE = "ROLLOUT_HIDDEN_GPUS"
"""The environment variable in which a private cluster's workers find the ids of the hidden GPUs."""
HIDDEN_LABEL = "rollout-hidden-gpus"
"""The node label that says how many GPUs are hidden."""


def start_private(*, trainer_gpus: int = 0, **options: Any) -> None:
    """Start a private cluster and connect to it. `options` go to `ray.init`.

    The first `trainer_gpus` GPUs are hidden from Ray, so that no engine is placed on them.
    """
    global _private
    folder = Path(tempfile.mkdtemp(prefix="rollout-"))
    _cleanups.append(reap_on_exit(str(folder)))
    env = dict(_PRIVATE_ENV)
    if trainer_gpus:
        gpus = machine_gpus()
        hidden, rest = gpus[:trainer_gpus], gpus[trainer_gpus:]
        env |= {"CUDA_VISIBLE_DEVICES": ",".join(rest), HIDDEN_VARIABLE: ",".join(gpu_numbers(hidden))}
        options["labels"] = {HIDDEN_LABEL: str(len(hidden))}
    before = psutil.Process().children()
    options = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR} | options
    with (
        environment(env),
        ray_internals.no_cloud_lookup(folder),
        ray_internals.loopback_addresses(),
        ray_internals.any_agent_port(),
    ):
        ray.init("local", **options)
    _private = folder, [child for child in psutil.Process().children() if child not in before]


def stop_private() -> None:
    """Disconnect from Ray, and end the cluster if this process started it."""
    global _private
    (folder, roots), _private = _private or (None, []), None
    processes = [process for root in roots for process in family(root)]
    ray.shutdown()
    kill(processes)  # Ray's agents and idle workers would linger for some seconds
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    while _cleanups:
        _cleanups.pop()()


def private_folder() -> Path | None:
    """Return a folder that is removed when the cluster or this process ends.

    Return None unless this process started the cluster.
    """
    return _private[0] if _private and ray.is_initialized() else None


def visible_gpus() -> list[str] | None:
    """Return the ids in `CUDA_VISIBLE_DEVICES`, or None if it is not set."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return list(itertools.takewhile(lambda gpu: gpu not in ("", "-1"), map(str.strip, visible.split(","))))


def machine_gpus() -> list[str]:
    """Return the ids of the GPUs that this process can use."""
    if (visible := visible_gpus()) is not None:
        return visible
    return [str(gpu) for gpu in range(ray_internals.machine_gpu_count())]


def gpu_numbers(ids: Iterable[str]) -> tuple[str, ...]:
    """Replace each UUID among this machine's GPU ids by its number, so that ids can be compared."""
    import pynvml

    def number(gpu: str) -> str:
        if gpu.startswith("GPU-"):
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                for index in range(pynvml.nvmlDeviceGetCount()):
                    if pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)).startswith(gpu):
                        return str(index)
        return gpu

    return tuple(map(number, ids))


def hidden_gpus() -> tuple[str, ...]:
    """Return the ids of the hidden GPUs. Only a worker of a private cluster knows them."""
    return tuple(filter(None, os.environ.get(HIDDEN_VARIABLE, "").split(",")))


def hidden_count() -> int:
    """Return how many GPUs are hidden. Any connected process can ask."""
    return sum(int(node["Labels"].get(HIDDEN_LABEL, 0)) for node in live_nodes())
