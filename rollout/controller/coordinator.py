"""Decides who may sync, and when, and passes each bridge's calls on to its sync.

A target is the base, or an adapter. Each has one bridge and at most one running sync. Ray repeats the calls that a
controller's death cut off, so every call here is safe to repeat.
"""

from __future__ import annotations

import asyncio
import time
from typing import Any

import numpy as np

from rollout.controller.adapter_sync import AdapterSync
from rollout.controller.base_sync import BaseSync
from rollout.controller.bridges import refuse_if_alive
from rollout.controller.metrics import Metrics
from rollout.controller.pins import Pins
from rollout.controller.state import BASE, Bridge, TrainerProcess
from rollout.controller.supervisor import Supervisor
from rollout.controller.sync import Sync
from rollout.errors import SyncError
from rollout.protocol.messages import (
    AdapterOutcome,
    AdapterRequest,
    Delivery,
    SyncOutcome,
    SyncPlan,
    SyncRequest,
    kept_paths,
)

_PIN_POLL_S = 0.25


class SyncCoordinator:
    """The controller's side of bridges, and of clients that pin the version."""

    def __init__(self, fleet: Supervisor, metrics: Metrics, adopted: asyncio.Future[None]) -> None:
        """`adopted` ends once the sync that an earlier controller was in has been finished or undone."""
        self._fleet, self._metrics, self._adopted = fleet, metrics, adopted
        self._pins = Pins(fleet.launch.config.recovery.client_timeout_s, fleet.state.pins, time.monotonic())
        self._syncs: dict[str, Sync] = {}
        """The base's latest, and the adapters' running ones."""
        self._cut_off = ""
        """The key of the sync that an earlier controller died in."""

    def stop(self) -> None:
        for sync in self._syncs.values():
            sync.abandon("the service stopped", peer="the controller")

    # For any bridge.

    async def attach(
        self, bridge: str, target: str = BASE, trainer: TrainerProcess | None = None, force: bool = True
    ) -> None:
        """Make `bridge` the one that may sync `target`. Without `force`, raise if that fences out a live trainer."""
        fleet = self._fleet
        earlier = fleet.state.bridges.get(target, Bridge(""))
        if earlier.id == bridge:
            return
        if not force:
            refuse_if_alive(earlier.trainer)
        fleet.state.bridges[target] = Bridge(bridge, trainer)
        if target == BASE:
            fleet.linked = {}
        fleet.changed()
        if target in self._syncs:
            self._syncs[target].abandon("a newer bridge has taken over", peer="the other bridge")

    async def detach(self, bridge: str, target: str = BASE) -> None:
        """`bridge` is closed. The bridges before it stay fenced out. It waits for an adapter's kept copy."""
        fleet = self._fleet
        if fleet.state.bridges.get(target, Bridge("")).id == bridge:
            fleet.state.bridges[target] = Bridge(bridge)
            fleet.changed()
        await fleet.adapters.written(target)

    async def record_sync(self, paused_s: float, phases: dict[str, float]) -> None:
        self._metrics.sync(paused_s, phases)

    def _fence(self, bridge: str, target: str) -> None:
        """Raises if another bridge has attached since this one. After a lost state, the first to call is the one."""
        if self._fleet.state.bridges.setdefault(target, Bridge(bridge)).id != bridge:
            raise SyncError(
                "a newer bridge has taken over, and fenced this one out", "check", "the other bridge"
            )

    async def _admit(self, bridge: str, target: str) -> bool:
        """Whether a sync may start. While the version is pinned, it says no after a moment."""
        self._fence(bridge, target)
        await asyncio.shield(self._adopted)
        self._fence(bridge, target)
        admitted = self._pins.admit_sync(time.monotonic())
        self._store_pins()
        if not admitted:
            await self._fleet.next_change(_PIN_POLL_S)
        return admitted

    def _start(self, target: str, sync: Sync) -> None:
        async def run() -> None:
            await sync.run()
            if sync.outcome.exception():
                self._metrics.count("sync_failures")
            if target != BASE and self._syncs.get(target) is sync:
                del self._syncs[target]  # it holds the adapter in Ray's object store

        if target in self._syncs:
            self._syncs[target].abandon("the bridge began another sync")
        self._syncs[target] = sync
        self._fleet.tasks.spawn(run())

    # An adapter's sync, which is one call.

    async def push_adapter(
        self, bridge: str, request: AdapterRequest, content: np.ndarray
    ) -> AdapterOutcome | None:
        """None while the version is pinned: then ask again."""
        if not await self._admit(bridge, request.name):
            return None
        self._start(request.name, sync := AdapterSync(self._fleet, request, content))
        pushed = await sync.result()
        self._metrics.sync(pushed.outcome.paused_s, pushed.outcome.phases)
        return pushed

    # The base's sync, in the order of the calls.

    async def begin(self, bridge: str, request: SyncRequest) -> SyncPlan | None:
        """None while the version is pinned: then ask again."""
        if not await self._admit(bridge, BASE):
            return None
        self._start(BASE, sync := BaseSync(self._fleet, request))
        return await asyncio.shield(sync.plan)

    async def join(self, bridge: str, key: str, invitations: dict[str, dict[str, Any]]) -> None:
        self._running(bridge, key).join(invitations)

    async def transfer(self, bridge: str, key: str, direct: bool) -> list[str]:
        return await self._running(bridge, key).transfer(direct)

    async def losses(self, bridge: str, key: str, known: list[str]) -> dict[str, SyncError]:
        if self._fleet.state.committed.key == key:
            return {}
        return await self._running(bridge, key).losses(known)

    async def reserve(self, bridge: str, key: str) -> list[str]:
        """The files of the kept copy, for a sync that must write them before its commit."""
        parts = len(self._running(bridge, key).request.trainer_uuids)
        return kept_paths(self._fleet.store.reserve(key, parts), parts)

    async def finish(self, bridge: str, key: str, delivery: Delivery) -> SyncOutcome:
        if self._fleet.state.committed.key == key and self._find(key) is None:
            await asyncio.shield(self._adopted)
            return self._fleet.state.outcome
        sync = self._running(bridge, key)
        sync.deliver(delivery)
        return await asyncio.shield(sync.outcome)

    async def abandon(self, key: str, cause: str, phase: str, peer: str) -> None:
        if (sync := self._find(key)) is not None:
            sync.abandon(cause, phase, peer)

    async def write_kept(self, key: str, part: int, offset: int, data: bytes) -> None:
        await asyncio.to_thread(self._fleet.store.write, key, part, offset, data)

    def _find(self, key: str) -> BaseSync | None:
        sync = self._syncs.get(BASE)
        return sync if isinstance(sync, BaseSync) and sync.key == key else None

    def _running(self, bridge: str, key: str) -> BaseSync:
        if (sync := self._find(key)) is not None:
            return sync
        self._fence(bridge, BASE)
        if BASE not in self._syncs and self._cut_off != key:
            self._cut_off = key
            self._metrics.count("sync_failures")
        raise SyncError(
            "it restarted before the commit; the old version serves", "transfer", "the controller"
        )

    # For clients.

    async def pin(self, pin: str) -> int | None:
        """The version, now pinned. None if a sync comes first: then ask again."""
        await asyncio.shield(self._adopted)
        syncing = not all(sync.ended for sync in self._syncs.values())
        if not self._pins.take(pin, time.monotonic(), syncing):
            await self._fleet.next_change(_PIN_POLL_S)
            return None
        self._store_pins()
        return self._fleet.state.version

    async def renew_pin(self, pin: str) -> None:
        self._pins.renew(pin, time.monotonic())

    async def unpin(self, pin: str) -> int:
        """The version at the pin's end. Asked again after a restart, it may be a later one."""
        self._pins.release(pin)
        self._store_pins()
        return self._fleet.state.version

    def _store_pins(self) -> None:
        if self._fleet.state.pins != (held := self._pins.held(time.monotonic())):
            self._fleet.state.pins = held
            self._fleet.changed()
