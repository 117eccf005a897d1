"""The nodes of the connected cluster, and their resources."""

from __future__ import annotations

import ipaddress
import os
from pathlib import Path
from typing import Any

import ray

from rollout.compat import ray as ray_compat

HEAD = ray_compat.HEAD_RESOURCE
"""The resource that only the head node has."""


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def resources() -> list[dict[str, float]]:
    """Return the resources of each live node, whether or not they are in use."""
    return [node["Resources"] for node in live_nodes()]


def available() -> dict[str, dict[str, float]]:
    """Return what is free on each node, by node id. The answer can be a moment out of date."""
    return ray_compat.free_resources_by_node()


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
