"""Which GPUs are the trainer's. They stay free in Ray, so a trainer can ask Ray for them or use them directly.

Every service's engines keep off every service's reserved GPUs. The caller makes one call at a time.
"""

from __future__ import annotations

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Protocol

import ray

from rollout import cluster
from rollout.controller.placement import demand, groups
from rollout.controller.placement.demand import NodeResources
from rollout.controller.store import StateStore
from rollout.protocol.calls import call
from rollout.protocol.messages import NAMESPACE, Launch
from rollout.types import TrainerGpus

log = logging.getLogger(__name__)

GpusByNode = Mapping[str, tuple[str, ...]]


class _OtherController(Protocol):
    """Another service's controller, as this one calls it."""

    async def reserved_gpus(self) -> GpusByNode: ...


@dataclasses.dataclass
class _StoredReservation:
    """The part of a reservation that must outlive the controller."""

    wanted: int
    """`trainer_gpus`, less those that the trainer turned out to hold through Ray already."""
    gpus: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    chosen: bool = False
    """The first choice has been made."""
    handed_out: bool = False
    """A trainer has asked which they are, and so may be using them without Ray."""


class Reservation:
    """Chooses this service's `trainer_gpus`, and learns those of the cluster's other services."""

    def __init__(self, launch: Launch, store: StateStore, prefix: str) -> None:
        self._launch, self._store, self._prefix = launch, store, prefix
        self._size = demand.ranks_on_a_node(launch.config)
        self._stored = store.load("trainer", _StoredReservation) or _StoredReservation(
            launch.config.trainer_gpus
        )
        self._of_others: dict[str, GpusByNode] = {}
        self.shared: GpusByNode = {}
        """Those of colocated engines, which are the trainer's too."""

    @property
    def gpus(self) -> GpusByNode:
        """Those that Ray knows of."""
        return self._stored.gpus

    @property
    def with_shared(self) -> GpusByNode:
        return {**self.gpus, **self.shared}

    def describe(self) -> list[TrainerGpus]:
        """With those that a private cluster hides from Ray."""
        hidden = {cluster.this_node(): cluster.hidden_gpus()}
        return [
            TrainerGpus(node["NodeManagerAddress"], node["NodeID"], ids)
            for node in (cluster.live_nodes() if self._launch.device == "cuda" else ())
            if (ids := hidden.get(node["NodeID"], ()) + self.with_shared.get(node["NodeID"], ()))
        ]

    def hand_out(self) -> list[TrainerGpus]:
        self._stored.handed_out = True
        self._store.save("trainer", self._stored)
        return self.describe()

    def off_limits(self) -> dict[str, set[str]]:
        """The GPUs of every service's trainer, by node."""
        found: dict[str, set[str]] = {}
        for gpus in (self.gpus, *self._of_others.values()):
            for node, ids in gpus.items():
                found.setdefault(node, set()).update(ids)
        return found

    async def update(self, survey: Callable[[], list[NodeResources]], unplaced: int) -> None:
        """Make up the trainer's number from the GPUs that `unplaced` engines can spare. Nodes come and go."""
        if self._launch.device != "cuda":
            return
        await self._ask_others()
        stored, hint = self._stored, self._launch.trainer_hint
        before, live = dataclasses.asdict(stored), {node["NodeID"] for node in cluster.live_nodes()}
        if stored.wanted and hint and hint.ids and not stored.chosen:
            stored.gpus[hint.node_id] = hint.ids[: stored.wanted]
        stored.gpus = {node: ids for node, ids in stored.gpus.items() if node in live}
        await self._fill(survey, unplaced)
        if not stored.chosen and self._lacking():
            await asyncio.sleep(groups.REPORT_S)  # GPUs that were freed a moment ago may still look busy
            await self._fill(survey, unplaced)
            busy = sum(int(node.total["GPU"]) - node.free - node.engines * self._size for node in survey())
            if held := min(self._lacking(), max(busy - _count(self.gpus), 0)):
                log.warning(
                    "no GPUs are spare for %d of trainer_gpus, so those in use count as the trainer's", held
                )
                stored.wanted -= held
        stored.chosen = True
        if self._launch.config.trainer_gpus and dataclasses.asdict(stored) != before:
            self._store.save("trainer", stored)

    async def reconsider(self, placed: int, unplaced: int) -> bool:
        """For a growing fleet that finds no room. Returns whether the next `update` will choose afresh.

        It will if the reserved GPUs lie idle and unasked for while others are in use, which must be the trainer's.
        """
        if not self.gpus or self._stored.handed_out:
            return False
        await asyncio.sleep(groups.REPORT_S)
        free = {node: each.get("GPU", 0) for node, each in cluster.available().items()}
        idle = sum(min(len(ids), free.get(node, 0)) for node, ids in self.gpus.items())
        in_use = sum(node.get("GPU", 0) for node in cluster.resources()) - sum(free.values())
        elsewhere = in_use - placed * self._size - (_count(self.gpus) - idle)
        if not idle or elsewhere < unplaced * self._size:
            return False
        self._stored.gpus, self._stored.chosen = {}, False
        return True

    def _lacking(self) -> int:
        return self._stored.wanted - _count(self.gpus)

    async def _fill(self, survey: Callable[[], list[NodeResources]], unplaced: int) -> None:
        async def reserve(node: str, count: int) -> None:
            with groups.Holds(self._prefix) as holds:
                if found := await holds.take(node, count, self.off_limits().get(node, ())):
                    self._stored.gpus[node] = (*self.gpus.get(node, ()), *found)

        if self._lacking():
            first = self._launch.trainer_hint.node_id if self._launch.trainer_hint else None
            shares = demand.trainer_shares(survey(), self._lacking(), self._size, unplaced, first)
            await asyncio.gather(*(reserve(node, count) for node, count in shares.items()))
            await asyncio.sleep(groups.REPORT_S if shares else 0)  # until the holds no longer show as busy

    async def _ask_others(self) -> None:
        """A controller that does not answer is taken to have what it had."""

        async def ask(name: str) -> GpusByNode:
            try:
                return await asyncio.wait_for(
                    call(ray.get_actor(name, NAMESPACE), _OtherController.reserved_gpus), groups.GRANT_S
                )
            except (ValueError, AttributeError, TimeoutError, ray.exceptions.RayError):
                return self._of_others.get(name, {})

        names = [name for name in cluster.services() if name != self._launch.config.name]
        self._of_others = dict(zip(names, await asyncio.gather(*map(ask, names)), strict=True))


def _count(gpus: GpusByNode) -> int:
    return sum(map(len, gpus.values()))
