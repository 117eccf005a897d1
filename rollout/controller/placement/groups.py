"""Placement groups of one bundle, and particular GPUs in them.

Ray has no way to ask for a GPU by id, but it gives the lowest free ids. So unwanted GPUs are held in groups of
their own for a moment, and the next request gets others.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Collection, Mapping
from typing import Any, Self

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rollout import cluster
from rollout.errors import ServiceError

GRANT_S = 5.0
"""How long a node that seems to have room may take to grant it."""
REPORT_S = 2.0
"""How long Ray may take to report resources as free again."""
_WORKER_S = 120.0
SEES_EVERY_GPU = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
"""A runtime environment in which Ray hides no GPU from a process that has asked for none."""


def request(name: str, need: Mapping[str, float], nodes: str | None) -> Any:
    """A detached group. `nodes` is a node id or a label selector over node ids."""
    selector = [{"ray.io/node-id": nodes}] if nodes else None
    return placement_group([dict(need)], name=name, lifetime="detached", bundle_label_selector=selector)


async def granted(group: Any, timeout_s: float = GRANT_S) -> bool:
    return await asyncio.to_thread(group.wait, timeout_s)


def node_of(group: Any) -> str | None:
    """None until Ray has placed it."""
    entry = placement_group_table(group)
    return entry["bundles_to_node_id"][0] if entry["state"] == "CREATED" else None


def _assigned_gpus() -> tuple[str, ...]:
    return cluster.gpu_numbers(map(str, ray.get_gpu_ids()))


async def gpu_ids(group: Any) -> tuple[str, ...]:
    """Only a task inside a group can tell which GPUs it has, so the group must be idle."""
    # The task never touches CUDA, so its worker can be used again.
    task = ray.remote(num_cpus=0, num_gpus=group.bundle_specs[0]["GPU"], max_calls=0)(_assigned_gpus)
    return await _result(
        task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()
    )


def _visible_gpus(count: int) -> dict[str, str]:
    ids = (cluster.visible_gpus() or list(map(str, range(count))))[:count]
    return dict(zip(cluster.gpu_numbers(ids), ids, strict=True))


async def gpus_of_node(node: str, count: int) -> dict[str, str]:
    """The id of each GPU that Ray has there, free or not, by its number and in Ray's order."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(num_cpus=0, runtime_env=SEES_EVERY_GPU, scheduling_strategy=there)(_visible_gpus)
    return await _result(task.remote(count))


async def _result(reply: Any) -> Any:
    try:
        return await asyncio.wait_for(reply, _WORKER_S)
    except TimeoutError:
        raise ServiceError(f"Ray started no worker on a GPU node within {_WORKER_S:g} s") from None


class Holds:
    """GPUs that nobody else can get until the `with` block ends. The groups' names begin with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._groups = f"{prefix}hold-", list[Any]()

    def remove_leftovers(self) -> None:
        """Those of a controller that died while it held them."""
        cluster.remove_groups(self._prefix)

    async def take(self, node: str, count: int, unwanted: Collection[str]) -> dict[str, Any]:
        """Hold a node's free GPUs until `count` are not `unwanted`, or none is left. Returns the group of each."""
        found: dict[str, Any] = {}
        while len(found) < count:
            group = request(self._prefix + uuid.uuid4().hex[:8], {"GPU": 1 if unwanted else count}, node)
            self._groups.append(group)
            if not await granted(group):
                break
            found |= {gpu: group for gpu in await gpu_ids(group) if gpu not in unwanted}
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for group in self._groups:
            remove_placement_group(group)
