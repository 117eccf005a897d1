"""Every use of a private Ray name.

Each function imports what it needs, so that a name which Ray has moved breaks only the feature that uses it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from rollout.common.env import environment

HEAD_RESOURCE = "node:__internal_head__"
"""The resource that only the head node has."""
_RECORDS = "rollout"


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """Return what is free on each node, by node id."""
    from ray._private.state import available_resources_per_node

    return available_resources_per_node()


def worker_is_alive(worker_id: str) -> bool:
    """Return whether a driver or worker is still connected."""
    return (record := _worker_record(worker_id)) is not None and record.is_alive


def worker_was_dismissed(worker_id: str) -> bool:
    """Return whether Ray ended a worker in good order, as it does one that is idle or has run its `max_calls`."""
    from ray.core.generated.common_pb2 import WorkerExitType

    intended = WorkerExitType.INTENDED_SYSTEM_EXIT, WorkerExitType.INTENDED_USER_EXIT
    return (record := _worker_record(worker_id)) is not None and record.exit_type in intended


def _worker_record(worker_id: str) -> Any:
    """Ray's public state API needs the dashboard."""
    from ray import WorkerID
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import WorkerTableData

    record = state._connect_and_get_accessor().get_worker_info(WorkerID.from_hex(worker_id))
    return None if record is None else WorkerTableData.FromString(record)


def job_is_alive(job_id: str) -> bool:
    from ray._private.state import jobs

    return any(job["JobID"] == job_id and not job["IsDead"] for job in jobs())


def in_driver() -> bool:
    from ray._private.worker import WORKER_MODE, global_worker

    return global_worker.mode != WORKER_MODE


def machine_gpu_count() -> int:
    """Count this machine's NVIDIA GPUs, as Ray does when it starts a node."""
    from ray._private.accelerators import NvidiaGPUAcceleratorManager

    return NvidiaGPUAcceleratorManager.get_current_node_num_accelerators()


def dashboard_address() -> str | None:
    """Return the `HOST:PORT` of the connected cluster's dashboard, if it has one."""
    from ray._private.worker import global_worker

    return global_worker.node.webui_url or None


def is_this_cluster(address: str) -> bool:
    """Return whether the GCS at `address` is the connected one, which may have several addresses."""
    from ray._private.worker import global_worker
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    return GcsClient(address=address).cluster_id == global_worker.node.cluster_id


def logs_folder() -> str:
    """Return the folder of Ray's logs on this node."""
    from ray._private.worker import global_worker

    return global_worker.node.get_logs_dir_path()


def join_host_port(host: str, port: int) -> str:
    """Return `HOST:PORT`, with brackets around an IPv6 host."""
    from ray._common.network_utils import build_address

    return build_address(host, port)


def read_cluster_address() -> str | None:
    """Return the address that the last `ray start` on this machine saved. That cluster may have ended."""
    from ray._private.utils import read_ray_address

    return read_ray_address()


def write_cluster_address(address: str, temp_folder: Path) -> None:
    """Save a cluster's address in its temporary folder, as `ray start` does."""
    from ray._private.utils import write_ray_address

    write_ray_address(address, str(temp_folder))


def head_options(temp_folder: Path, metrics_port: int | None) -> dict[str, Any]:
    """Return the arguments of `ray.init` that set a new cluster's temporary folder and Prometheus port."""
    return {"_temp_dir": str(temp_folder), "_metrics_export_port": metrics_port}


def loopback_addresses() -> contextlib.AbstractContextManager[Any]:
    """Make Ray give this process a loopback address, and not that of the default route.

    Setting `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` is not enough, because Ray reads it on import.
    """
    return mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)


def any_agent_port() -> contextlib.AbstractContextManager[Any]:
    """Make a new node's dashboard agent listen on a free port.

    Its port is otherwise fixed, and a second cluster on the machine that finds it taken runs no jobs.
    """
    from ray._private import parameter

    free = functools.partial(parameter.RayParams, dashboard_agent_listen_port=0)
    return mock.patch.object(parameter, "RayParams", free)


@contextlib.contextmanager
def no_cloud_lookup(folder: Path) -> Iterator[None]:
    """Keep a new cluster's API server from asking cloud metadata addresses where it runs.

    It asks even with usage statistics off, unless its home folder has a bootstrap file. So that one process
    gets `folder` as its home.
    """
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


def in_job_driver() -> bool:
    """Return whether this process is the command of a Ray job, or was started by that command."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def job_client(url: str, *, get_timeout_s: float, other_timeout_s: float) -> Any:
    """Return a `JobSubmissionClient` whose requests time out. Ray's own would wait for ever."""
    from ray.job_submission import JobSubmissionClient

    class ClientWithTimeouts(JobSubmissionClient):
        """Adds a timeout to each HTTP request."""

        def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
            timeout = get_timeout_s if method == "GET" else other_timeout_s
            return super()._do_request(method, endpoint, **({"timeout": timeout} | options))

    return ClientWithTimeouts(url)


def silence_job_client() -> None:
    """Stop Ray from logging each step of a job's submission."""
    for name in (
        "dashboard.modules.dashboard_sdk",
        "dashboard.modules.job.sdk",
        "_private.runtime_env.packaging",
    ):
        logging.getLogger(f"ray.{name}").setLevel(logging.CRITICAL)


def upload_limit_bytes() -> int:
    """Return the size of the largest upload that the job API accepts."""
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    return DASHBOARD_CLIENT_MAX_SIZE


def walk_working_dir(folder: Path, skip: Callable[[Path], bool], visit: Callable[[Path], None]) -> None:
    """Call `visit` on each file and folder that Ray would ship, except those for which `skip` is true.

    Ray leaves out what `.gitignore` and `.rayignore` list, and some names such as `.git` and `__pycache__`.
    """
    from ray._private.ray_constants import get_runtime_env_default_excludes
    from ray._private.runtime_env.packaging import _dir_travel

    names = get_runtime_env_default_excludes()
    _dir_travel(
        folder, [skip, lambda path: path != folder and path.name in names], visit, include_gitignore=True
    )


def put_record(key: str, data: bytes) -> None:
    """Store bytes in the GCS, where they last as long as the cluster."""
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, data, overwrite=True, namespace=_RECORDS)


def get_record(key: str) -> bytes | None:
    from ray.experimental.internal_kv import _internal_kv_get

    return _internal_kv_get(key, namespace=_RECORDS)


def delete_records(prefix: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(prefix, del_by_prefix=True, namespace=_RECORDS)


def export_zero(counter: Any, tags: dict[str, str]) -> None:
    """Make a `ray.util.metrics.Counter` appear before its first event. Its own `inc` refuses 0."""
    counter._record(0, tags=tags)
