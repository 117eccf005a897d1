"""A private Ray cluster, which this process owns. It listens on loopback and contacts no other machine."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray

from rollout.cluster.gpus import HIDDEN_LABEL, HIDDEN_VARIABLE, gpu_numbers, machine_gpus
from rollout.common.env import environment
from rollout.common.processes import family, kill
from rollout.common.reaper import reap_on_exit

_PRIVATE_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, a busy trainer would starve the engines of CPU
}

_cleanups: list[Callable[[], None]] = []
_private: tuple[Path, list[psutil.Process]] | None = None


def start_private(*, trainer_gpus: int = 0, **options: Any) -> None:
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
    with environment(env), _no_cloud_lookup(folder), _loopback_addresses(), _any_agent_port():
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
    """If this process started the cluster: a folder that goes when the cluster or the process does."""
    return _private[0] if _private and ray.is_initialized() else None


def _loopback_addresses() -> contextlib.AbstractContextManager[Any]:
    """Ray read the variable when it was imported. Without this, it takes the address of the default route."""
    return mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


def _any_agent_port() -> contextlib.AbstractContextManager[Any]:
    """Ray's agent has a fixed port, and a second cluster on the machine that finds it taken runs no jobs."""
    from ray._private import parameter

    free = functools.partial(parameter.RayParams, dashboard_agent_listen_port=0)
    return mock.patch.object(parameter, "RayParams", free)


@contextlib.contextmanager
def _no_cloud_lookup(folder: Path) -> Iterator[None]:
    """Ray's API server asks cloud metadata addresses where it runs, even with usage statistics off,
    unless its home folder has a bootstrap file. So that one process gets a home of its own."""
    from ray._private import services

    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    (folder / ".ray").symlink_to(Path.home() / ".ray")
    start_api_server = services.start_api_server

    def start_elsewhere(*args: Any, **kwargs: Any) -> Any:
        user_base = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
        with environment({"HOME": str(folder), "PYTHONUSERBASE": user_base}):
            return start_api_server(*args, **kwargs)

    with mock.patch.object(services, "start_api_server", start_elsewhere):
        yield
