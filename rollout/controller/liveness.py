"""Whether the process that holds a bridge, a pause or a sleep is alive.

Ray is asked, since it sees each of its processes end, however that happens. A heartbeat would take a trainer
that is frozen, or holds the GIL for long, for a dead one.
"""

from __future__ import annotations

import os
import socket

import ray

from rollout import cluster
from rollout.cluster import ray_internals
from rollout.errors import SyncError
from rollout.protocol.messages import ClientProcess


def this_process() -> ClientProcess:
    context = ray.get_runtime_context()
    in_task = context.get_actor_id() is None and not ray_internals.in_driver()
    job_id = context.get_job_id() if in_task else ""
    return ClientProcess(
        context.get_worker_id(), cluster.this_node(), socket.gethostname(), os.getpid(), job_id
    )


def is_alive(process: ClientProcess) -> bool:
    # A process's death is reported by its node, so nobody reports those of a node that died.
    nodes = (node["NodeID"] for node in cluster.live_nodes())
    return ray_internals.worker_is_alive(process.worker_id) and process.node_id in nodes


def has_died(process: ClientProcess) -> bool:
    """Ray ends a task's worker when it has no use for it. What the task did then stands for as long as its job runs."""
    if is_alive(process):
        return False
    dismissed = bool(process.job_id) and ray_internals.worker_was_dismissed(process.worker_id)
    return not (dismissed and ray_internals.job_is_alive(process.job_id))


def refuse_if_alive(trainer: ClientProcess | None) -> None:
    """Raise a `SyncError` that names the trainer, if there is one and it is alive."""
    if trainer is not None and is_alive(trainer):
        raise SyncError("its bridge is open", "check", str(trainer))
