"""Decides who may sync, pause or pin, and when, and passes each bridge's calls on to its sync.

A target is the base, or an adapter. Each has one bridge and at most one running sync. Ray repeats the calls that a
controller's death cut off, so every call here is safe to repeat.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rollout.controller import liveness
from rollout.controller.adapter_sync import AdapterSync
from rollout.controller.base_sync import BaseSync
from rollout.controller.kept_repair import KeptCopyRepair
from rollout.controller.metrics import Metrics
from rollout.controller.pins import Pins
from rollout.controller.state import BASE, Bridge
from rollout.controller.supervisor import Supervisor
from rollout.controller.sync import Sync
from rollout.errors import ServiceError, SyncError
from rollout.protocol.messages import (
    AdapterOutcome,
    AdapterRequest,
    ClientProcess,
    Delivery,
    NoMemory,
    SyncOutcome,
    SyncPlan,
    SyncRequest,
    kept_paths,
    why_removed,
)
from rollout.types import SyncReport

log = logging.getLogger(__name__)

_PIN_POLL_S = 0.25
_REMEMBERED_REPORTS = 1024
_WAKE_RETRY_S = 2.0


class SyncCoordinator:
    """The controller's side of bridges, and of clients that pin the version or stop generation."""

    def __init__(self, fleet: Supervisor, metrics: Metrics, adopted: asyncio.Future[None]) -> None:
        """`adopted` ends once the sync that an earlier controller was in has been finished or undone."""
        self._fleet, self._metrics, self._adopted = fleet, metrics, adopted
        self._pins = Pins(fleet.launch.config.recovery.client_timeout_s, fleet.state.pins, time.monotonic())
        self._syncs: dict[str, Sync] = {}
        """The base's latest, and the adapters' running ones."""
        self._reports = deque[tuple[float, SyncReport]](maxlen=_REMEMBERED_REPORTS)
        self._cut_off = ""
        """The key of the sync that an earlier controller died in."""
        self._repair = KeptCopyRepair(fleet)
        self._stopping = 0
        """The pauses and sleeps that have had their turn, and are not yet in force."""
        self._stuck_since: float | None = None
        """Since when a sync has waited for pins whose samples cannot go on."""
        self._ending_stop: asyncio.Task[None] | None = None

    @property
    def syncing(self) -> bool:
        return any(not sync.ended for sync in self._syncs.values())

    async def tend(self) -> None:
        """End what a process that has died was holding, and see to the kept copies. The controller repeats it."""
        state = self._fleet.state
        self._repair.tend()
        bridge = state.bridges.get(BASE)  # an adapter's push needs its trainer no more once it has begun
        if bridge and bridge.trainer and await _all_died([bridge.trainer]):
            self._release(bridge.id, BASE, f"its process died ({bridge.trainer})")
        if state.pause.stopped and (self._ending_stop is None or self._ending_stop.done()):
            self._ending_stop = self._fleet.tasks.spawn(self._end_stop_of_the_dead())

    async def _end_stop_of_the_dead(self) -> None:
        fleet, state = self._fleet, self._fleet.state

        def report(what: str, holders: Iterable[ClientProcess]) -> None:
            state.last_failure = (
                f"{', '.join(map(str, holders))} died during its {what}, which was then ended"
            )
            log.warning("%s", state.last_failure)

        pause = state.pause
        if await _all_died(pause.paused_by) and state.pause == pause:
            report("pause", pause.paused_by)
            await fleet.set_paused(False)
        if await _all_died(pause.slept_by) and state.pause.sleep == pause.sleep:
            report("sleep", pause.slept_by)
            try:
                await fleet.set_asleep(False, only_sleep=pause.sleep)
            except NoMemory:  # its other ranks may hold the memory for a while yet
                state.wake_failed_since = state.wake_failed_since or time.time()
                await asyncio.sleep(_WAKE_RETRY_S)

    def stop(self) -> None:
        for sync in self._syncs.values():
            sync.abandon("the service stopped", peer="the controller")

    # For any bridge.

    async def attach(
        self, bridge: str, target: str = BASE, trainer: ClientProcess | None = None, force: bool = True
    ) -> None:
        """Make `bridge` the one that may sync `target`. Without `force`, raise if that fences out a live trainer."""
        fleet = self._fleet
        earlier = fleet.state.bridges.get(target, Bridge(""))
        if earlier.id == bridge:
            return
        if not force:
            liveness.refuse_if_alive(earlier.trainer)
        fleet.state.bridges[target] = Bridge(bridge, trainer)
        if target == BASE:
            fleet.linked = {}
        fleet.changed()
        if target in self._syncs:
            self._syncs[target].abandon("a newer bridge has taken over", peer="the other bridge")

    async def detach(self, bridge: str, target: str = BASE) -> bool:
        """`bridge` is closed. The bridges before it stay fenced out. Returns whether to call `await_kept`."""
        was_open = self._release(bridge, target, "its bridge was closed")
        if target != BASE:
            await self._fleet.adapters.written(target)
            return False
        syncing = BASE in self._syncs and not self._syncs[BASE].ended
        return was_open and (syncing or self._repair.base_is_missing)

    async def await_kept(self) -> None:
        """Wait until the kept copy is whole, or one more try to write it has failed."""
        async with self._fleet.weights_lock:
            self._repair.trainer_stopped()
        await self._repair.repair()

    def _release(self, bridge: str, target: str, why: str) -> bool:
        """Returns whether it was the target's bridge."""
        fleet = self._fleet
        if fleet.state.bridges.get(target, Bridge("")).id != bridge:
            return False
        fleet.state.bridges[target] = Bridge(bridge)
        fleet.changed()
        if target == BASE:
            self._repair.trainer_stopped()
            if BASE in self._syncs:
                self._syncs[BASE].abandon(why)
        return True

    async def record_sync(self, report: SyncReport) -> None:
        """Only the bridge knows how long its trainer waited."""
        self._metrics.sync(report)
        self._reports.append((time.time(), report))

    async def reports(self, since: float | None) -> tuple[float, list[tuple[float, SyncReport]]]:
        """The time now, and the syncs that have ended `since` an earlier answer's, each with its end."""
        later = itertools.takewhile(
            lambda each: since is not None and each[0] > since, reversed(self._reports)
        )
        return time.time(), list(later)[::-1]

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
        if self._take_turn():
            self._stuck_since = None
            return True
        self._raise_if_stuck()
        await self._fleet.next_change(_PIN_POLL_S)
        return False

    def _take_turn(self) -> bool:
        admitted = self._pins.admit_sync(time.monotonic(), self._is_stopped())
        self._store_pins()
        return admitted

    def _is_stopped(self) -> bool:
        return self._fleet.state.pause.stopped or bool(self._stopping)

    def _raise_if_stuck(self) -> None:
        """Only a pin's own thread can stop generation under it. If that thread goes on to sync, it waits for itself."""
        now, timeout_s = time.monotonic(), self._fleet.launch.config.sync.timeout_s
        self._stuck_since = (self._stuck_since or now) if self._is_stopped() else None
        if self._stuck_since is not None and now - self._stuck_since > timeout_s:
            self._stuck_since = None
            cause = f"the version stayed pinned for {timeout_s:g} s while the engines were paused or asleep"
            raise SyncError(f"{cause}: resume or wake them first", "check", "a `pin_version` block")

    def _start(self, target: str, sync: Sync) -> None:
        async def run() -> None:
            await sync.run()
            if sync.outcome.exception():
                self._metrics.count("sync_failures")
                if target == BASE:  # it may have cancelled the write of the last one's copy
                    self._repair.trainer_stopped()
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
        return await sync.result()

    async def remove_adapter(self, name: str) -> None:
        await asyncio.shield(self._adopted)
        if name in self._syncs:
            self._syncs[name].abandon(why_removed(name), peer="a client")
        async with self._fleet.weights_lock:
            await self._fleet.adapters.remove(name)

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
        await self.kept_copy_failed(key)  # if it has committed, the trainer never began the copy

    async def kept_copy_failed(self, key: str) -> None:
        if self._fleet.state.committed.key == key:
            self._repair.trainer_stopped()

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

    async def set_paused(self, paused: bool, by: ClientProcess, at_once: bool = False) -> bool:
        """False while the version is pinned: then ask again. `at_once` is for a caller that holds a pin itself."""
        return await self._stop_or_go(paused, at_once, lambda: self._fleet.set_paused(paused, [by]))

    async def set_asleep(self, asleep: bool, by: ClientProcess, at_once: bool = False) -> bool:
        """Like `set_paused`."""
        launch = self._fleet.launch
        if launch.device == "cuda" and not (
            launch.config.colocate or launch.config.engine_args.get("enable_sleep_mode")
        ):
            if asleep:
                raise ServiceError("GPU engines can sleep only if they were started with `colocate: true`")
            return True
        return await self._stop_or_go(asleep, at_once, lambda: self._fleet.set_asleep(asleep, [by]))

    async def _stop_or_go(self, stop: bool, at_once: bool, change: Callable[[], Awaitable[None]]) -> bool:
        """A stop waits for pins, since the sync that is likely to follow would wait for their samples."""
        if stop and not (at_once or self._is_stopped() or self._take_turn()):
            await self._fleet.next_change(_PIN_POLL_S)
            return False
        self._stopping += stop
        try:
            await change()
        finally:
            self._stopping -= stop
        return True

    async def pin(self, pin: str, at_once: bool = False) -> int | None:
        """The version, now pinned. None if a sync, a pause or a sleep comes first: then ask again.

        `at_once` is for a caller that holds a pin, the pause or the sleep itself, and so would wait for itself.
        """
        await asyncio.shield(self._adopted)
        blocked = self.syncing or (self._is_stopped() and not at_once)
        if not self._pins.take(pin, time.monotonic(), blocked, at_once):
            await self._fleet.next_change(_PIN_POLL_S)
            return None
        self._store_pins()
        return self._fleet.state.version

    async def renew_pin(self, pin: str) -> None:
        self._pins.renew(pin, time.monotonic())

    async def unpin(self, pin: str) -> int:
        """The version at the pin's end. Asked again after a restart, it may be a later one."""
        self._pins.release(pin, time.monotonic())
        self._store_pins()
        return self._fleet.state.version

    def _store_pins(self) -> None:
        if self._fleet.state.pins != (held := self._pins.held(time.monotonic())):
            self._fleet.state.pins = held
            self._fleet.changed()


async def _all_died(processes: Sequence[ClientProcess]) -> bool:
    return bool(processes) and await asyncio.to_thread(all, map(liveness.has_died, processes))
