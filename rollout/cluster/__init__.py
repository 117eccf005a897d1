"""Joining a Ray cluster, or starting a private one that is bound to loopback and calls nobody."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import itertools
import json
import logging
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rollout.common.env import environment
from rollout.common.reaper import reap_on_exit
from rollout.errors import ServiceError, one_line
from rollout.protocol.messages import NAMESPACE

HEAD = "node:__internal_head__"
"""The resource that only the head node has."""

_PRIVATE_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, a busy trainer would starve the engines of CPU
}
_RECORD_FORMAT = 1
_HIDDEN_VARIABLE, _HIDDEN_LABEL = "ROLLOUT_HIDDEN_GPUS", "rollout-hidden-gpus"
"""A private cluster's node has the ids of the trainer's GPUs in the first, and their number in the second."""

_lock = threading.RLock()
_users = 0
_cleanups: list[Callable[[], None]] = []
_connected_here = False
_private: tuple[Path, list[psutil.Process]] | None = None


def acquire(
    address: str | None = None, *, start: bool = True, hold: bool = True, trainer_gpus: int = 0
) -> None:
    """Be connected to Ray: as already, else at `address`, `RAY_ADDRESS` or a running `ray start`, else anew.

    Without `hold` there is no `release` to come: a connection made for the caller then lasts until exit.
    """
    global _users, _connected_here
    with _lock:
        if not ray.is_initialized():
            _users = 0
            address = address or os.environ.get("RAY_ADDRESS") or started_by_hand()
            if address and address != "local":
                _join(address)
            elif start:
                start_private(trainer_gpus=trainer_gpus)
            else:
                raise ServiceError("no Ray cluster is running here; give its address or set RAY_ADDRESS")
            _connected_here = hold
        _users += hold


def release() -> None:
    """Undo `acquire`. The last user disconnects, unless the connection was the caller's own."""
    global _users, _connected_here
    with _lock:
        _users -= 1
        if _users <= 0 and _connected_here:
            _connected_here = False
            stop_private()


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


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    await_exit(processes, 5)


def await_exit(processes: list[psutil.Process], timeout_s: float) -> None:
    """Unlike `psutil.wait_procs`, this does not wait for a zombie that nobody reaps."""
    deadline = time.monotonic() + timeout_s
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def family(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def private_folder() -> Path | None:
    """If this process started the cluster: a folder that goes when the cluster or the process does."""
    return _private[0] if _private and ray.is_initialized() else None


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def resources() -> list[dict[str, float]]:
    """What each live node has, whether or not it is in use."""
    return [node["Resources"] for node in live_nodes()]


def available() -> dict[str, dict[str, float]]:
    """What is free on each node, by node id. It can be a moment out of date."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def hidden_gpus() -> tuple[str, ...]:
    """In a worker of a private cluster: the ids of the GPUs that it hides from Ray, for the trainer."""
    return tuple(filter(None, os.environ.get(_HIDDEN_VARIABLE, "").split(",")))


def hidden_count() -> int:
    """How many those are, in any process."""
    return sum(int(node["Labels"].get(_HIDDEN_LABEL, 0)) for node in live_nodes())


def remove_groups(prefix: str) -> None:
    """Remove the placement groups whose names begin with `prefix`, which kills their actors."""
    for group in ray.util.placement_group_table().values():
        if group["name"].startswith(prefix) and group["state"] != "REMOVED":
            identity = ray.PlacementGroupID(bytes.fromhex(group["placement_group_id"]))
            remove_placement_group(PlacementGroup(identity))


def is_loopback() -> bool:
    return all(ipaddress.ip_address(node["NodeManagerAddress"]).is_loopback for node in ray.nodes())


def address() -> str | None:
    """Of the cluster that this process is connected to."""
    return ray.get_runtime_context().gcs_address if ray.is_initialized() else None


def endpoints() -> dict[str, Any]:
    """The cluster's `address`, any `jobs` API, each node's `metrics`, and this node's `logs`."""
    from ray._common.network_utils import build_address
    from ray._private.worker import global_worker

    node = global_worker.node
    exports = [(each["NodeManagerAddress"], each["MetricsExportPort"]) for each in live_nodes()]
    return {
        "address": address(),
        "jobs": f"http://{node.webui_url}" if node.webui_url else None,
        "metrics": [f"http://{build_address(host, port)}/metrics" for host, port in exports if port > 0],
        "logs": node.get_logs_dir_path(),
    }


def services() -> list[str]:
    """The names of the services on this cluster. Engines' names have slashes."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    return sorted(
        each["name"] for each in actors if each["namespace"] == NAMESPACE and "/" not in each["name"]
    )


def await_gone(name: str) -> None:
    """Ray frees a killed controller's name a moment later."""
    deadline = time.monotonic() + 10
    while name in services() and time.monotonic() < deadline:
        time.sleep(0.05)


def start_private(*, trainer_gpus: int = 0, **options: Any) -> None:
    global _private
    folder = Path(tempfile.mkdtemp(prefix="rollout-"))
    _cleanups.append(reap_on_exit(str(folder)))
    env = dict(_PRIVATE_ENV)
    if trainer_gpus:
        gpus = _machine_gpus()
        hidden, rest = gpus[:trainer_gpus], gpus[trainer_gpus:]
        env |= {"CUDA_VISIBLE_DEVICES": ",".join(rest), _HIDDEN_VARIABLE: ",".join(gpu_numbers(hidden))}
        options["labels"] = {_HIDDEN_LABEL: str(len(hidden))}
    before = psutil.Process().children()
    options = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR} | options
    with environment(env), _no_cloud_lookup(folder), _loopback_addresses(), _any_agent_port():
        ray.init("local", **options)
    _private = folder, [child for child in psutil.Process().children() if child not in before]


def visible_gpus() -> list[str] | None:
    """The ids that this process is limited to, if it is."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return list(itertools.takewhile(lambda gpu: gpu not in ("", "-1"), map(str.strip, visible.split(","))))


def gpu_numbers(ids: Iterable[str]) -> tuple[str, ...]:
    """This machine's GPU ids with each UUID turned into its number, so that two spellings can be compared."""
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


def _machine_gpus() -> list[str]:
    if (visible := visible_gpus()) is not None:
        return visible
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    return [str(gpu) for gpu in range(NvidiaGPUAcceleratorManager.get_current_node_num_accelerators())]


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


def _join(address: str) -> None:
    if address.startswith(("http://", "https://")):
        raise ServiceError(f"{address} is a job API's URL; a cluster's own address is like HEAD:6379")
    if address != "auto" and not reachable(address):
        raise ServiceError(f"cannot reach a Ray cluster at {address}")
    local = address.startswith(("127.", "localhost:"))
    try:
        with _loopback_addresses() if local else contextlib.nullcontext():
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # noqa: BLE001 - connection, version and token errors share no base
        raise ServiceError(f"cannot join the Ray cluster at {address}: {one_line(error)}") from None


def reachable(address: str) -> bool:
    """Ray itself retries a dead address for minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def started_by_hand() -> str | None:
    """The cluster of the last `ray start` on this machine. Its record outlives it, so it is tried first."""
    from ray._private.utils import read_ray_address

    address = read_ray_address()
    return address if address and reachable(address) else None


def records() -> Path:
    """Where this user's notes on this machine's services are. Machines may share a home folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path.home() / ".cache") / "rollout" / socket.gethostname()


def _record(name: str) -> Path:
    return records() / f"{name.replace('/', '_')}.json"


def remember(name: str) -> None:
    """Note which cluster the service is on, so that other processes here can find it by name alone."""
    with contextlib.suppress(OSError):  # a read-only home only means that others need the address
        _record(name).parent.mkdir(parents=True, exist_ok=True)
        _record(name).write_text(json.dumps({"format": _RECORD_FORMAT, "address": address()}))


def recall(name: str) -> str | None:
    try:
        address = json.loads(_record(name).read_text())["address"]
    except (OSError, ValueError, KeyError):
        return None
    return address if reachable(address) else None


def known() -> dict[str, str]:
    """The address of each remembered service whose cluster still answers."""
    return {path.stem: place for path in records().glob("*.json") if (place := recall(path.stem))}


def forget(name: str) -> None:
    if recall(name) in (None, address()):
        with contextlib.suppress(OSError):
            _record(name).unlink()
