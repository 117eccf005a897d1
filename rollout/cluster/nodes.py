"""The nodes of the connected cluster, and their resources."""

from __future__ import annotations

import ipaddress
from typing import Any

import ray

from rollout.compat import ray as ray_compat

HEAD = ray_compat.HEAD_RESOURCE
"""The resource that only the head node has."""


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def resources() -> list[dict[str, float]]:
    """What each live node has, whether or not it is in use."""
    return [node["Resources"] for node in live_nodes()]


def available() -> dict[str, dict[str, float]]:
    """What is free on each node, by node id. It can be a moment out of date."""
    return ray_compat.free_resources_by_node()


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def is_loopback() -> bool:
    return all(ipaddress.ip_address(node["NodeManagerAddress"]).is_loopback for node in ray.nodes())
