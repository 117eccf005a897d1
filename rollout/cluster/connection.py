"""This process's connection to Ray, which its services and clients share."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
from typing import Any

import ray

from rollout.cluster import ray_internals
from rollout.cluster.nodes import live_nodes
from rollout.cluster.private import start_private, stop_private
from rollout.errors import ServiceError, one_line

_lock = threading.RLock()
_users = 0
_connected_here = False
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = ray.is_initialized()


os.register_at_fork(after_in_child=_note_fork)


def refuse_if_forked() -> None:
    """A fork copies the connection to Ray without the threads that serve it, so any wait on it would never end."""
    if _forked:
        raise ServiceError(
            "this process was forked from one that is connected to Ray, and so cannot reach the service. Start it "
            "with 'spawn' or 'forkserver', as in DataLoader(multiprocessing_context='spawn'), or use num_workers=0"
        )


def acquire(
    address: str | None = None, *, start: bool = True, hold: bool = True, trainer_gpus: int = 0
) -> None:
    """Connect to Ray, unless this process is already connected.

    The cluster is the one at `address`, else at `RAY_ADDRESS`, else the one that `ray start` began here. If
    there is none and `start` is true, start a private cluster.

    If `hold` is true, the caller must call `release` later. Otherwise a new connection lasts until exit.
    """
    global _users, _connected_here
    refuse_if_forked()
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


def address() -> str | None:
    """Return the address of the cluster that this process is connected to, if any."""
    return ray.get_runtime_context().gcs_address if ray.is_initialized() else None


def endpoints() -> dict[str, Any]:
    """Return the cluster's `address`, any `jobs` API, each node's `metrics` URL, and this node's `logs`."""
    dashboard = ray_internals.dashboard_address()
    exports = [(each["NodeManagerAddress"], each["MetricsExportPort"]) for each in live_nodes()]
    return {
        "address": address(),
        "jobs": f"http://{dashboard}" if dashboard else None,
        "metrics": [
            f"http://{ray_internals.join_host_port(host, port)}/metrics" for host, port in exports if port > 0
        ],
        "logs": ray_internals.logs_folder(),
    }


def reachable(address: str) -> bool:
    """Return whether anything listens at `address`. Ray itself would retry a dead address for minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def why_out_of_reach(place: str) -> str | None:
    """Return why this connected process cannot use a service at that address, or None if it is its own cluster."""
    refuse_if_forked()
    if place in ("auto", "local", address()):
        return None
    if not reachable(place):
        return f"cannot reach a Ray cluster at {place}"
    with contextlib.suppress(ray.exceptions.RayError):  # our own cluster would have taken our token
        if ray_internals.is_this_cluster(place):
            return None
    return (
        f"this process is on the Ray cluster at {address()}, and Ray lets it join no second one, such as that at "
        f"{place}. Start the service on this process's cluster, with `rollout up CONFIG --address {address()}` in "
        "the service's own environment"
    )


def started_by_hand() -> str | None:
    """Return the address of the cluster that `ray start` last began on this machine, if it still answers."""
    address = ray_internals.read_cluster_address()
    return address if address and reachable(address) else None


def _join(address: str) -> None:
    if address.startswith(("http://", "https://")):
        raise ServiceError(f"{address} is a job API's URL; a cluster's own address is like HEAD:6379")
    if address != "auto" and not reachable(address):
        raise ServiceError(f"cannot reach a Ray cluster at {address}")
    local = address.startswith(("127.", "localhost:"))
    try:
        with ray_internals.loopback_addresses() if local else contextlib.nullcontext():
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # noqa: BLE001 - connection, version and token errors share no base
        cause = one_line(error)
        if "Version mismatch" in cause:  # Ray's message has the Python and the Ray of both sides
            cause += ". Install the cluster's Python and Ray in this process's environment"
        raise ServiceError(f"cannot join the Ray cluster at {address}: {cause}") from None
