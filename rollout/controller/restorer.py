"""Brings engines to the committed base and adapters: from what they hold, from a peer, or from a kept copy.

A restore never blocks a sync. A sync interrupts it, and then gives the engine the next version.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable

from rollout.common.tasks import wait_awake
from rollout.controller.adapters import FleetAdapters
from rollout.controller.fleet import Fleet
from rollout.controller.state import EngineRecord
from rollout.engine.updater import EngineUpdater
from rollout.errors import ServiceError, SyncError, one_line
from rollout.protocol.messages import AdapterVersion, Committed

log = logging.getLogger(__name__)


class Restorer:
    """Restores engines, with a task for each until it is up to date or gone."""

    def __init__(self, fleet: Fleet, adapters: FleetAdapters) -> None:
        self._fleet, self._adapters = fleet, adapters
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._settled: dict[str, asyncio.Event] = {}
        """For each engine in its care: set once it serves the committed version, or nothing."""
        self._bringing: dict[str, asyncio.Task[None]] = {}
        """The tasks that bring engines their adapters. A sync of the base leaves these alone."""
        self._damaged: dict[str, str] = {}
        """Why a kept copy failed to load, by its key."""
        self._peer_sends = 0

    def add(self, member: EngineRecord, partly_loaded: bool = False) -> None:
        """An engine that is `partly_loaded` is known to lack the weights, and gets no new requests from now on."""
        fleet = self._fleet
        fleet.linked.pop(member.id, None)
        if member.id not in fleet.state.members:
            return
        if partly_loaded and member.state == "serving":
            member.state = "restoring"
            fleet.changed()
        self._settled.setdefault(member.id, asyncio.Event()).clear()
        self._start(member)

    def bring_adapters(self, member: EngineRecord) -> asyncio.Task[None]:
        """Give an engine that has the committed base each adapter that it lacks, while it serves the others."""
        if member.id not in self._bringing:
            self._bringing[member.id] = task = self._fleet.tasks.spawn(self._bring_adapters(member))
            task.add_done_callback(lambda _: self._bringing.pop(member.id))
        return self._bringing[member.id]

    def discard(self, member: EngineRecord) -> None:
        if (task := self._tasks.pop(member.id, None)) and task is not asyncio.current_task():
            task.cancel()
        if settled := self._settled.pop(member.id, None):
            settled.set()

    def interrupt(self) -> None:
        """For a sync, which holds the fleet's `weights_lock`. The restores begin again once it lets go of that."""
        for engine in self._settled:
            self._start(self._fleet.state.members[engine])

    async def settled(self, members: Iterable[EngineRecord], timeout_s: float) -> None:
        if waits := [self._settled[member.id].wait() for member in members if member.id in self._settled]:
            with contextlib.suppress(TimeoutError):
                await wait_awake(asyncio.gather(*waits), timeout_s)

    def kept_copy_fault(self) -> str | None:
        """Why the committed version cannot be had from the kept copy, if that is so."""
        key = self._fleet.state.committed.kept_key
        return self._damaged.get(key) or self._fleet.store.fault(key)

    def _start(self, member: EngineRecord) -> None:
        if (task := self._tasks.get(member.id)) is not None:
            task.cancel()
        self._tasks[member.id] = self._fleet.tasks.spawn(self._restore(member))

    async def _restore(self, member: EngineRecord) -> None:
        fleet = self._fleet
        async with fleet.weights_lock:
            target, update_id = fleet.state.committed, fleet.next_update()
        try:
            up_to_date = await fleet.until_reached(
                lambda: fleet.update(member, EngineUpdater.restore, update_id, target)
            )
            if not up_to_date and member.state == "serving":
                member.state = "restoring"
                fleet.changed()
            self._settled[member.id].set()
            asked = set[str]()
            while not up_to_date:
                if not fleet.waits_for_wake:  # or else a sync, too, may bring the weights
                    if up_to_date := await self._from_elsewhere(member, target, asked):
                        break
                    self._leave_waiting(member, target)
                await fleet.next_change(fleet.ping_s)
            if self._adapters.lacking(member):
                await asyncio.shield(self.bring_adapters(member))
        except Exception as error:  # noqa: BLE001 - an engine that cannot be restored goes, whatever the cause
            fleet.lose(member, one_line(error))
        else:
            self.discard(member)
            fleet.state.restored(member, True, time.time())
            fleet.changed()

    async def _from_elsewhere(self, member: EngineRecord, target: Committed, asked: set[str]) -> bool:
        asleep = self._fleet.state.pause.sleep  # so a peer would have to wake
        if asleep and await self._from_kept(member, target):
            return True
        return await self._from_peers(member, target, asked) or await self._from_kept(member, target)

    async def _from_peers(self, member: EngineRecord, target: Committed, asked: set[str]) -> bool:
        fleet, sync = self._fleet, self._fleet.launch.config.sync
        if target.manifest is None:
            return False
        while peers := [p for p in fleet.started() if fleet.state.is_up_to_date(p) and p.id not in asked]:
            self._peer_sends += 1
            peer, update_id = peers[self._peer_sends % len(peers)], fleet.next_update()
            assert peer.info is not None
            asked.add(peer.id)
            key = f"{target.key}-for-{member.id}-{update_id.incarnation}-{update_id.serial}"
            try:
                offer = await fleet.update(
                    peer,
                    EngineUpdater.send_to_peer,
                    target.version,
                    key,
                    peer.info.node,
                    sync.bucket_bytes,
                    sync.timeout_s,
                )
                await fleet.update(member, EngineUpdater.load_from_peer, update_id, target, key, offer)
            except (SyncError, ServiceError) as error:
                log.warning(
                    "%s could not get version %d from %s: %s", member.id, target.version, peer.id, error
                )
                if isinstance(error, SyncError) and error.phase in ("load", "abort"):
                    raise
            else:
                log.info("%s has version %d from %s", member.id, target.version, peer.id)
                return True
        return False

    async def _from_kept(self, member: EngineRecord, target: Committed) -> bool:
        fleet = self._fleet
        if self.kept_copy_fault() or fleet.state.committed.key != target.key:
            return False
        target = fleet.state.committed  # its copy may have been written again, to other files
        try:
            await fleet.until_reached(
                lambda: fleet.update(member, EngineUpdater.load_kept, fleet.next_update(), target)
            )
        except SyncError as error:
            if error.phase != "verify":
                raise
            self._damaged = {
                target.kept_key: f"it is damaged: {error.cause}"
            }  # another engine would do no better
            return False
        log.info("%s has version %d from the kept copy", member.id, target.version)
        return True

    async def _bring_adapters(self, member: EngineRecord) -> None:
        for push in self._adapters.lacking(member):
            try:
                await self._bring_adapter(member, push)
            except Exception as error:  # noqa: BLE001 - the supervisor's next ping tries again
                if member.id not in self._fleet.state.members:
                    return
                log.warning("%s still lacks adapter %r: %s", member.id, push.name, one_line(error))

    async def _bring_adapter(self, member: EngineRecord, push: AdapterVersion) -> None:
        adapters = self._adapters
        stored = await adapters.fetch(push)
        if stored is None or push not in adapters.lacking(member):
            return
        try:
            await adapters.stage(member, push, stored)
        except SyncError as error:
            if adapters.holders(push):  # the bytes were right, so the fault is in this engine
                self._fleet.lose(member, f"it cannot load adapter {push.name!r}: {error.cause}")
            else:
                await adapters.give_up(push, f"{member.id} cannot load it ({error.cause})")
            return
        await adapters.commit(member, push, True)
        self._fleet.announce()

    def _leave_waiting(self, member: EngineRecord, target: Committed) -> None:
        """It goes on looking, since the trainer may still be writing the kept copy."""
        fleet = self._fleet
        if member.waiting_since is None:
            kept = (
                f"the kept copy: {self.kept_copy_fault()}"
                if fleet.launch.config.sync.keep
                else "sync.keep is off"
            )
            fleet.state.last_failure = (
                f"no engine can give version {target.version} to {member.id}, and {kept}"
            )
            log.error("%s", fleet.state.last_failure)
            fleet.state.restored(member, False, time.time())
            fleet.changed()
