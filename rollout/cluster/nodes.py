"""What is on the connected cluster: its nodes, resources, services and placement groups."""

from __future__ import annotations

import ipaddress
import os
import time
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rollout.cluster import ray_internals
from rollout.protocol.messages import NAMESPACE

HEAD = ray_internals.HEAD_RESOURCE
"""The resource that only the head node has."""


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def node_name(node: dict[str, Any]) -> str:
    """Return how a message names one of `live_nodes`."""
    return f"node {node['NodeManagerAddress']} ({node['NodeID'][:6]})"


def resources() -> list[dict[str, float]]:
    """Return the resources of each live node, whether or not they are in use."""
    return [node["Resources"] for node in live_nodes()]


def available() -> dict[str, dict[str, float]]:
    """Return what is free on each node, by node id. The answer can be a moment out of date."""
    return ray_internals.free_resources_by_node()


def this_node() -> str:
    """Return the id of the node that this process is on."""
    return ray.get_runtime_context().get_node_id()


def memory_domain() -> str:
    """Return a name that is the same for processes which can share memory, and pass it over a Unix socket.

    It does not ask Ray, which would start a cluster in a process that has none, such as a trainer's later ranks.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    namespaces = (os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("net", "ipc", "pid"))
    return "/".join(map(str, [boot, os.geteuid(), *namespaces]))


def is_loopback() -> bool:
    """Return whether every node has a loopback address."""
    return all(ipaddress.ip_address(node["NodeManagerAddress"]).is_loopback for node in ray.nodes())


def services() -> list[str]:
    """Return the names of the services on this cluster. An actor with a slash in its name is an engine."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    return sorted(
        each["name"] for each in actors if each["namespace"] == NAMESPACE and "/" not in each["name"]
    )


def await_gone(name: str) -> None:
    """Wait until a stopped service's name is free. Ray frees it a moment after the controller is killed."""
    deadline = time.monotonic() + 10
    while name in services() and time.monotonic() < deadline:
        time.sleep(0.05)


def remove_groups(prefix: str) -> None:
    """Remove the placement groups whose names begin with `prefix`, which kills their actors."""
    for group in ray.util.placement_group_table().values():
        if group["name"].startswith(prefix) and group["state"] != "REMOVED":
            identity = ray.PlacementGroupID(bytes.fromhex(group["placement_group_id"]))
            remove_placement_group(PlacementGroup(identity))


def raylet() -> psutil.Process:
    """Return the process that runs this worker's node."""
    parents = psutil.Process().parents()
    return next((parent for parent in parents if parent.name() == "raylet"), parents[0])
