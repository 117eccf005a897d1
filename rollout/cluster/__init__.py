"""Joining or starting a Ray cluster, and asking what is on it."""

from rollout.cluster.connection import acquire, address, endpoints, reachable, release, started_by_hand
from rollout.cluster.nodes import (
    HEAD,
    available,
    await_gone,
    is_loopback,
    live_nodes,
    memory_domain,
    remove_groups,
    resources,
    services,
    this_node,
)
from rollout.cluster.private import (
    gpu_numbers,
    hidden_count,
    hidden_gpus,
    private_folder,
    start_private,
    stop_private,
    visible_gpus,
)
from rollout.cluster.registry import forget, known, recall, records, remember
from rollout.common.processes import await_exit, family, is_running, kill

__all__ = [
    "HEAD",
    "acquire",
    "address",
    "available",
    "await_exit",
    "await_gone",
    "endpoints",
    "family",
    "forget",
    "gpu_numbers",
    "hidden_count",
    "hidden_gpus",
    "is_loopback",
    "is_running",
    "kill",
    "known",
    "live_nodes",
    "memory_domain",
    "private_folder",
    "reachable",
    "recall",
    "records",
    "release",
    "remember",
    "remove_groups",
    "resources",
    "services",
    "start_private",
    "started_by_hand",
    "stop_private",
    "this_node",
    "visible_gpus",
]
