"""Gets each engine its placement group: packed onto few nodes, and never on a GPU of the trainer's.

The trainer's GPUs stay free in Ray, so that a trainer can ask Ray for them or use them directly. Ray has no way
to ask for a GPU by id, so on a node that it shares with the trainer an engine is placed while those are held.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout.errors import ServiceError
from rollout.fleet import cluster, placement
from rollout.fleet.keep import Keep
from rollout.fleet.placement import Node
from rollout.messages import Launch
from rollout.types import TrainerGpus

_NODE_LABEL = "ray.io/node-id"
_CLAIM_S = 5.0
"""How long a node that seemed to have room may take to grant it."""
_WORKER_S = 120.0
_REPORT_S = 3.0
"""How long Ray may take to report resources as free again."""


@dataclasses.dataclass
class _Reservation:
    wanted: int
    """`trainer_gpus`, less those that the trainer turned out to hold through Ray already."""
    gpus: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """By node id."""
    settled: bool = False


class Placer:
    """One for each controller. `unplaced()` counts the engines that still need a place."""

    def __init__(self, launch: Launch, keep: Keep, prefix: str, unplaced: Callable[[], int]) -> None:
        self._launch, self._keep, self._prefix, self._unplaced = launch, keep, prefix, unplaced
        self._reserved: _Reservation = keep.load("trainer") or _Reservation(launch.config.trainer_gpus)
        self.nodes: dict[str, str] = {}
        """The node of each GPU engine that has a place, by its name."""
        self._freed: list[tuple[str, int, float]] = []
        self._lock = asyncio.Lock()
        if launch.device == "cuda":  # an earlier controller may have left engines, and holds
            cluster.remove_groups(f"{prefix}hold-")
            for group in placement_group_table().values():
                if group["name"].startswith(f"{prefix}engine-") and group["state"] == "CREATED":
                    self.nodes[group["name"]] = group["bundles_to_node_id"][0]

    def trainer_gpus(self) -> list[TrainerGpus]:
        """Those reserved so far, with any that a private cluster hides from Ray."""
        if self._launch.device != "cuda":
            return []
        hidden = {cluster.this_node(): cluster.hidden_gpus()}
        return [
            TrainerGpus(node["NodeManagerAddress"], node["NodeID"], ids)
            for node in cluster.live_nodes()
            if (ids := hidden.get(node["NodeID"], ()) + self._reserved.gpus.get(node["NodeID"], ()))
        ]

    async def complete_reservation(self) -> None:
        """Nodes may have joined or died since the last engine was placed."""
        async with self._lock:
            await self._reserve()

    async def place(self, name: str, patience_s: float) -> Any:
        """A ready, detached group called `name`. Raises `ServiceError` if there is no room in time."""
        self.release(name)
        need = placement.bundle(self._launch.config, self._launch.device, cluster.resources())
        waiting, since = None, time.monotonic()
        while True:
            queued = time.monotonic()
            async with self._lock:
                since += time.monotonic() - queued if waiting is None else 0
                if waiting is not None and await _ready(waiting, 0):
                    return self._placed(name, waiting)
                await self._reserve()
                for node in self._candidates():
                    self.release(name)
                    waiting = None
                    if group := await self._claim(name, node):
                        return self._placed(name, group)
                # A group that waits in Ray's queue is also what makes an autoscaler add a node.
                waiting = waiting or self._group(name, need, self._away_from_trainer())
            if await _ready(waiting, 1):
                return self._placed(name, waiting)
            if time.monotonic() - since > patience_s:
                raise ServiceError(self._no_room(need))

    def release(self, name: str) -> None:
        with contextlib.suppress(ValueError):
            remove_placement_group(ray.util.get_placement_group(name))
        if node := self.nodes.pop(name, None):
            self._freed.append((node, self._launch.config.tensor_parallel, time.monotonic()))

    def _placed(self, name: str, group: Any) -> Any:
        if self._launch.device == "cuda":
            self.nodes[name] = placement_group_table(group)["bundles_to_node_id"][0]
        return group

    def _survey(self) -> list[Node]:
        self._freed = [each for each in self._freed if time.monotonic() - each[2] < _REPORT_S]
        available, engines, nodes = cluster.available(), Counter(self.nodes.values()), []
        for node in cluster.live_nodes():
            key, total = node["NodeID"], node["Resources"]
            free = available.get(key, {}).get("GPU", 0) + sum(n for at, n, _ in self._freed if at == key)
            ours = engines[key] * self._launch.config.tensor_parallel + len(self._reserved.gpus.get(key, ()))
            if total.get("GPU"):
                nodes.append(Node(key, total, int(max(min(free, total["GPU"] - ours), 0)), engines[key]))
        return nodes

    def _candidates(self) -> list[Node]:
        """CPU engines have none: Ray spreads them, and so they share out the cores."""
        if self._launch.device != "cuda":
            return []
        return placement.packing_order(self._survey(), self._launch.config.tensor_parallel, self._unplaced())

    async def _reserve(self) -> None:
        reserved, hint = self._reserved, self._launch.trainer_hint
        if not reserved.wanted or self._launch.device != "cuda":
            return
        before = dataclasses.asdict(reserved)
        live = {node["NodeID"] for node in cluster.live_nodes()}
        if hint and hint.ids and not reserved.settled:
            reserved.gpus[hint.node_id] = hint.ids[: reserved.wanted]
        reserved.gpus = {node: ids for node, ids in reserved.gpus.items() if node in live}

        def short() -> int:
            return reserved.wanted - sum(map(len, reserved.gpus.values()))

        # A node that already has some gets no more, since Ray would offer the same ones again.
        nodes, size = self._survey(), self._launch.config.tensor_parallel
        busy = sum(
            n.total["GPU"] - n.free - n.engines * size - len(reserved.gpus.get(n.id, ())) for n in nodes
        )
        first = hint.node_id if hint else None
        shares = placement.trainer_shares(nodes, short(), size, self._unplaced(), first, set(reserved.gpus))
        found = await asyncio.gather(*(self._first_free(node, count) for node, count in shares.items()))
        reserved.gpus |= {node: ids for node, ids in zip(shares, found, strict=True) if ids}
        if not reserved.settled:
            reserved.wanted -= min(short(), int(busy))
            reserved.settled = True
        if dataclasses.asdict(reserved) != before:
            self._keep.save("trainer", reserved)

    async def _first_free(self, node: str, count: int) -> tuple[str, ...]:
        async with self._holds() as held:
            ids = await self._hold(node, count, held)
        self._freed.append((node, len(ids), time.monotonic()))
        return ids

    async def _claim(self, name: str, node: Node) -> Any:
        """The engine's group on `node`, or None if the room was not there after all."""
        size, theirs = self._launch.config.tensor_parallel, set(self._reserved.gpus.get(node.id, ()))
        async with self._holds() as held:
            # Ray gives the lowest free ids. Take GPUs until enough are not the trainer's, and free only those.
            usable: list[Any] = []
            while theirs and len(usable) < size:
                if not (ids := await self._hold(node.id, 1, held)):
                    return None
                usable += [] if theirs.intersection(ids) else held[-1:]
            for hold in usable:
                remove_placement_group(hold)
            group = self._group(name, placement.bundle(self._launch.config, "cuda", [node.total]), node.id)
            if await _ready(group, _CLAIM_S) and not (theirs and theirs.intersection(await _gpu_ids(group))):
                return group
        remove_placement_group(group)
        return None

    @contextlib.asynccontextmanager
    async def _holds(self) -> AsyncIterator[list[Any]]:
        held: list[Any] = []
        try:
            yield held
        finally:
            for group in held:
                remove_placement_group(group)

    async def _hold(self, node: str, count: int, held: list[Any]) -> tuple[str, ...]:
        """Take `count` free GPUs of a node, and return their ids. There are none if it lacks that many."""
        held.append(group := self._group(f"{self._prefix}hold-{uuid.uuid4().hex[:8]}", {"GPU": count}, node))
        return await _gpu_ids(group) if await _ready(group, _CLAIM_S) else ()

    def _group(self, name: str, need: Mapping[str, float], nodes: str | None) -> Any:
        selector = [{_NODE_LABEL: nodes}] if nodes else None
        return placement_group([dict(need)], name=name, lifetime="detached", bundle_label_selector=selector)

    def _away_from_trainer(self) -> str | None:
        return f"!in({','.join(self._reserved.gpus)})" if self._reserved.gpus else None

    def _no_room(self, need: Mapping[str, float]) -> str:
        free = {resource: ray.available_resources().get(resource, 0) for resource in need}
        kept = sum(map(len, self._reserved.gpus.values()))
        return (
            f"the cluster is too small: {placement.describe(need)} needed on one node, "
            f"{placement.describe(free)} available" + (f", and {kept} GPUs are the trainer's" if kept else "")
        )


async def _ready(group: Any, timeout_s: float) -> bool:
    if timeout_s:
        return await asyncio.to_thread(group.wait, timeout_s)
    return placement_group_table(group)["state"] == "CREATED"


def _assigned_gpus() -> tuple[str, ...]:
    return tuple(map(str, ray.get_gpu_ids()))


async def _gpu_ids(group: Any) -> tuple[str, ...]:
    """As `CUDA_VISIBLE_DEVICES` spells them. Only a task inside a group can tell."""
    # The task never touches CUDA, so its worker can be used again.
    task = ray.remote(num_cpus=0, num_gpus=group.bundle_specs[0]["GPU"], max_calls=0)(_assigned_gpus)
    reply = task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()
    try:
        return await asyncio.wait_for(reply, _WORKER_S)
    except TimeoutError:
        raise ServiceError(f"Ray started no worker on a GPU node within {_WORKER_S:g} s") from None
