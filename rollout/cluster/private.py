"""A private Ray cluster, which this process owns. It listens on loopback and contacts no other machine."""

from __future__ import annotations

import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import ray

from rollout.cluster.gpus import HIDDEN_LABEL, HIDDEN_VARIABLE, gpu_numbers, machine_gpus
from rollout.common.env import environment
from rollout.common.processes import family, kill
from rollout.common.reaper import reap_on_exit
from rollout.compat import ray as ray_compat

_PRIVATE_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, a busy trainer would starve the engines of CPU
}

_cleanups: list[Callable[[], None]] = []
_private: tuple[Path, list[psutil.Process]] | None = None
"""The temporary folder and the root processes of the cluster that this process started."""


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
        ray_compat.no_cloud_lookup(folder),
        ray_compat.loopback_addresses(),
        ray_compat.any_agent_port(),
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
