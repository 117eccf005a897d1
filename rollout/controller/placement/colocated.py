"""Places colocated engines. Their GPUs stay free in Ray, so a trainer asks Ray for whole GPUs as it always does.

The service chooses a pool of GPUs, which other services keep off. A replacement takes those that were left behind.
"""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from ray.util.placement_group import placement_group_table

from rollout import cluster
from rollout.controller.placement import demand, groups
from rollout.controller.placement.placer import Placer
from rollout.controller.store import StateStore
from rollout.errors import ServiceError
from rollout.protocol.messages import Launch


@dataclasses.dataclass
class _StoredGpus:
    """What must outlive the controller."""

    pool: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """By node: each GPU's number, and its id as that node's `CUDA_VISIBLE_DEVICES` spells it."""
    used: dict[str, tuple[str, tuple[str, ...]]] = dataclasses.field(default_factory=dict)
    """The node and the GPUs' numbers, by the name of an engine's group."""


class SharingPlacer(Placer):
    """An engine's group books only CPUs."""

    def __init__(self, launch: Launch, store: StateStore, prefix: str, unplaced: Callable[[], int]) -> None:
        super().__init__(launch, store, prefix, unplaced)
        self._store, self._hint = store, launch.trainer_hint
        self._stored = store.load("shared", _StoredGpus) or _StoredGpus()
        self._publish()

    def gpu_ids(self, name: str) -> tuple[str, ...]:
        node, numbers = self._stored.used[name]
        return tuple(self._stored.pool[node][number] for number in numbers)

    def release(self, name: str) -> None:
        super().release(name)
        if self._stored.used.pop(name, None):
            self._store.save("shared", self._stored)

    async def _place(self, name: str, patience_s: float, taken: list[str]) -> Any:
        deadline = time.monotonic() + patience_s
        while True:
            async with self._lock:
                await self.reservation.update(self._spare, 0)
                for node in self._nodes_in_order(taken):
                    if group := await self._share(name, node):
                        return self._placed(name, group, node["NodeID"])
            if time.monotonic() > deadline:
                raise ServiceError(
                    f"the cluster is too small: no node has {self._size} GPU(s) that no engine uses and no other "
                    "service keeps, with CPUs to spare"
                )
            await asyncio.sleep(groups.REPORT_S)

    def _nodes_in_order(self, taken: list[str]) -> list[dict[str, Any]]:
        """Those of the pool come first, and then the trainer's."""
        nodes = [node for node in cluster.live_nodes() if node["Resources"].get("GPU", 0) >= self._size]
        pool, first = self._stored.pool, self._hint and self._hint.node_id
        for dead in pool.keys() - {node["NodeID"] for node in nodes}:
            del pool[dead]
        nodes.sort(
            key=lambda node: (
                not self._idle(node["NodeID"]),
                node["NodeID"] not in pool,
                node["NodeID"] != first,
            )
        )
        return [node for node in nodes if node["NodeID"] not in taken]

    def _idle(self, node: str) -> list[str]:
        used = {
            number for there, numbers in self._stored.used.values() if there == node for number in numbers
        }
        return [number for number in self._stored.pool.get(node, ()) if number not in used]

    async def _share(self, name: str, node: dict[str, Any]) -> Any:
        """The engine's group on that node, or None if there is no room."""
        key = node["NodeID"]
        if (lacking := self._size - len(self._idle(key))) > 0:
            if len(more := await self._more(key, int(node["Resources"]["GPU"]), lacking)) < lacking:
                return None
            self._stored.pool[key] = self._stored.pool.get(key, {}) | more
        group = groups.request(
            name, {"CPU": demand.bundle(self._config, "cuda", [node["Resources"]])["CPU"]}, key
        )
        self._stored.used[name] = key, tuple(self._idle(key)[: self._size])
        self._store.save("shared", self._stored)
        self._publish()
        if await groups.granted(group):
            return group
        self.release(name)
        return None

    async def _more(self, node: str, total: int, count: int) -> dict[str, str]:
        """GPUs for the pool: the trainer's own if they are known, or else the first, which Ray gives out first too."""
        unwanted = {*self._stored.pool.get(node, ()), *self.reservation.off_limits().get(node, ())}
        if total - len(unwanted) < count:
            return {}
        ids = await groups.gpus_of_node(node, total)
        own = self._hint.ids if self._hint and self._hint.node_id == node else ()
        if not (chosen := [n for n in own if n in ids and n not in unwanted]) and self._has_other_engines(
            node
        ):
            with groups.Holds(
                self._prefix
            ) as holds:  # theirs are among the busy ones, so only free ones will do
                chosen = list(await holds.take(node, count, unwanted))
        elif len(chosen) < count:
            chosen += [number for number in ids if number not in unwanted and number not in chosen]
        return {number: ids[number] for number in chosen[:count]}

    def _has_other_engines(self, node: str) -> bool:
        return any(
            "/engine-" in group["name"]
            and group["bundles_to_node_id"][0] == node
            and group["bundles"][0].get("GPU")
            for group in placement_group_table().values()
            if group["state"] == "CREATED"
        )

    def _publish(self) -> None:
        self.reservation.shared = {node: tuple(gpus) for node, gpus in self._stored.pool.items()}
