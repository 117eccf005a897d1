"""Gets each engine its placement group: packed onto few nodes, and never on a GPU of a trainer's."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import placement_group_table, remove_placement_group

from rollout import cluster
from rollout.controller.placement import demand, groups
from rollout.controller.placement.demand import NodeResources
from rollout.controller.placement.reservation import Reservation
from rollout.controller.store import StateStore
from rollout.errors import ServiceError
from rollout.protocol.messages import Launch
from rollout.types import TrainerGpus


class Placer:
    """An engine has a group on each of its nodes, placed one at a time. `unplaced()` counts those to come."""

    def __init__(self, launch: Launch, store: StateStore, prefix: str, unplaced: Callable[[], int]) -> None:
        self._config, self._device = launch.config, launch.device
        self._prefix, self._unplaced = prefix, unplaced
        self.reservation = Reservation(launch, store, prefix)
        self.nodes: dict[str, str] = {}
        """The node of each group of a GPU engine, by its name."""
        self.growing = False
        """The fleet is starting or was scaled up, as opposed to replacing what it lost."""
        self._released: list[tuple[str, float]] = []
        self._lock, self._size = asyncio.Lock(), demand.ranks_on_a_node(launch.config)
        self._spreading = asyncio.Lock()
        if launch.device == "cuda":  # an earlier controller may have left engines
            groups.Holds(prefix).remove_leftovers()
            for group in placement_group_table().values():
                if group["name"].startswith(prefix) and group["state"] == "CREATED":
                    self.nodes[group["name"]] = group["bundles_to_node_id"][0]

    async def trainer_gpus(self) -> list[TrainerGpus]:
        """For a trainer to use. Nodes may have joined or died since an engine was last placed."""
        async with self._lock:
            await self.reservation.update(self._spare, self._unplaced())
            return self.reservation.hand_out()

    def gpu_ids(self, name: str) -> tuple[str, ...]:
        """The GPUs of a group that has been placed, unless Ray gives them to its actor."""
        return ()

    async def place(self, names: Sequence[str], patience_s: float) -> list[Any]:
        """Ready, detached groups with these names, on different nodes. Raises `ServiceError` if no room comes."""
        for name in names:
            self.release(name)
        placed = list[Any]()
        # Two engines that each held some of their nodes could wait for one another.
        async with self._spreading if len(names) > 1 else contextlib.nullcontext():
            for name in names:
                placed.append(
                    await self._place(name, patience_s, list(filter(None, map(groups.node_of, placed))))
                )
        return placed

    async def _place(self, name: str, patience_s: float, taken: list[str]) -> Any:
        need = demand.bundle(self._config, self._device, cluster.resources())
        queued, deadline = None, None
        while True:
            async with self._lock:
                await self.reservation.update(self._spare, self._unplaced())
                if queued is not None and (there := groups.node_of(queued)):
                    if there not in self.reservation.off_limits():
                        return self._placed(name, queued, there)
                    self.release(name)
                    queued = None
                for node in self._candidates(taken):
                    self.release(name)
                    queued = None
                    if group := await self._claim(name, node):
                        return self._placed(name, group, node.id)
                growing, self.growing = self.growing, False
                if growing and await self.reservation.reconsider(len(self.nodes), self._unplaced()):
                    continue
                # A group that waits in Ray's queue is also what makes an autoscaler add a node.
                away = ",".join([*self.reservation.off_limits(), *taken])
                queued = queued or groups.request(name, need, f"!in({away})" if away else None)
            deadline = deadline or time.monotonic() + patience_s
            if not await groups.granted(queued, 1) and time.monotonic() > deadline:
                raise ServiceError(self._no_room(need))

    def release(self, name: str) -> None:
        with contextlib.suppress(ValueError):
            remove_placement_group(ray.util.get_placement_group(name))
        if node := self.nodes.pop(name, None):
            self._released.append((node, time.monotonic()))

    def release_all(self) -> None:
        """A GPU engine that was being placed may hold more than its own group."""
        if self._device == "cuda":
            cluster.remove_groups(self._prefix)

    def _placed(self, name: str, group: Any, node: str) -> Any:
        if self._device == "cuda":
            self.nodes[name] = node
        self.growing &= self._unplaced() > 0
        return group

    def _spare(self) -> list[NodeResources]:
        return self._survey(surely=True)

    def _survey(self, surely: bool = False) -> list[NodeResources]:
        """Ray's figures lag, so our own engines' comings and goings are added.

        Nor do they say whether the free GPUs are a trainer's. `surely` supposes so. Otherwise `_claim` finds out.
        """
        self._released = [
            (node, at) for node, at in self._released if time.monotonic() - at < groups.REPORT_S
        ]
        available, off_limits = cluster.available(), self.reservation.off_limits()
        engines, released = Counter(self.nodes.values()), Counter(node for node, _ in self._released)
        size, nodes = self._size, []
        for node in cluster.live_nodes():
            key, total = node["NodeID"], node["Resources"]
            if total.get("GPU"):
                theirs = len(off_limits.get(key, ()))
                free = available.get(key, {}).get("GPU", 0) + released[key] * size - (theirs if surely else 0)
                most = total["GPU"] - engines[key] * size - theirs
                nodes.append(NodeResources(key, total, int(max(min(free, most), 0)), engines[key]))
        return nodes

    def _candidates(self, taken: list[str]) -> list[NodeResources]:
        """CPU engines have none: Ray spreads them, and so they share out the cores."""
        if self._device != "cuda":
            return []
        nodes = [node for node in self._survey() if node.id not in taken]
        nodes = demand.packing_order(nodes, self._size, self._unplaced())
        # Packing could leave the last engine with all its room on one node.
        return (
            sorted(nodes, key=lambda node: -(node.free // self._size))
            if self._config.nodes_per_engine > 1
            else nodes
        )

    async def _claim(self, name: str, node: NodeResources) -> Any:
        """The engine's group on `node`, or None if the room was not there after all."""
        size, theirs = self._size, self.reservation.off_limits().get(node.id, set())
        with groups.Holds(self._prefix) as holds:
            usable = await holds.take(node.id, size, theirs) if theirs else {}
            if theirs and len(usable) < size:
                return None
            for hold in usable.values():  # the trainer's stay held, so Ray gives the engine these
                remove_placement_group(hold)
            group = groups.request(name, demand.bundle(self._config, "cuda", [node.total]), node.id)
            if await groups.granted(group) and not (
                theirs and theirs.intersection(await groups.gpu_ids(group))
            ):
                return group
        remove_placement_group(group)
        return None

    def _no_room(self, need: Mapping[str, float]) -> str:
        free = {resource: ray.available_resources().get(resource, 0) for resource in need}
        where = "one node" if (nodes := self._config.nodes_per_engine) == 1 else f"each of {nodes} nodes"
        cause = f"{demand.describe(need)} needed on {where}, {demand.describe(free)} available"
        kept = sum(map(len, self.reservation.off_limits().values()))
        return f"the cluster is too small: {cause}" + (
            f", and {kept} GPUs are kept for trainers" if kept else ""
        )
