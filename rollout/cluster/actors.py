"""The services and placement groups on the connected cluster."""

from __future__ import annotations

import time

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from rollout.protocol.messages import NAMESPACE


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
