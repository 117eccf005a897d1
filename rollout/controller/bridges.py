"""Whether the process that holds a service's bridge is alive.

Ray is asked, since it sees each of its processes end, however that happens. A heartbeat would take a trainer
that is frozen, or holds the GIL for long, for a dead one.
"""

from __future__ import annotations

import os
import socket

import ray

from rollout import cluster
from rollout.cluster import ray_internals
from rollout.controller.state import TrainerProcess
from rollout.errors import SyncError


def this_process() -> TrainerProcess:
    worker_id = ray.get_runtime_context().get_worker_id()
    return TrainerProcess(worker_id, cluster.this_node(), socket.gethostname(), os.getpid())


def refuse_if_alive(trainer: TrainerProcess | None) -> None:
    """Raise a `SyncError` that names the trainer, if there is one and it is alive."""
    if trainer is None or not ray_internals.worker_is_alive(trainer.worker_id):
        return
    # A process's death is reported by its node, so nobody reports those of a node that died.
    if any(node["NodeID"] == trainer.node_id for node in cluster.live_nodes()):
        raise SyncError("its bridge is open", "check", f"pid {trainer.pid} on {trainer.host}")
