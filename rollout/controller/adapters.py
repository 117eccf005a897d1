"""Which adapters each engine holds, and where a copy of each can be had.

An engine that lacks an adapter's committed version gets none of its new requests, and goes on serving the others.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import ray

from rollout.controller.fleet import Fleet
from rollout.controller.state import EngineRecord
from rollout.engine.actor import EngineActor
from rollout.errors import RolloutError, ServiceError, SyncError
from rollout.protocol.messages import AdapterRequest, AdapterVersion, CommitResult
from rollout.weights.adapter_format import require_digest
from rollout.weights.sharding import Corrupt

log = logging.getLogger(__name__)


class FleetAdapters:
    """The fleet's adapters, for syncs and restores alike."""

    def __init__(self, fleet: Fleet, held: Mapping[str, dict[str, int]]) -> None:
        """`held` is what the engines of an earlier controller hold."""
        self.lost: dict[str, str] = {}
        """Why no engine can be given an adapter, until its next push."""
        self._fleet = fleet
        self._held = dict(held)
        self._writing: dict[str, asyncio.Task[str | None]] = {}
        """The write of each adapter's latest kept copy."""
        self._base_digest = (0, "")

    # Who holds what.

    def served_by(self, member: EngineRecord) -> frozenset[str]:
        """The adapters whose committed version an engine holds."""
        held, committed = self._held.get(member.id, {}), self._fleet.state.adapters
        return frozenset(name for name, push in committed.items() if held.get(name) == push.version)

    def lacking(self, member: EngineRecord) -> list[AdapterVersion]:
        """Those that it does not hold, and that are still to be had."""
        left_out = {*self.served_by(member), *self.lost}
        return [push for name, push in self._fleet.state.adapters.items() if name not in left_out]

    def holders(self, push: AdapterVersion) -> list[EngineRecord]:
        return [member for member in self._fleet.started() if push.name in self.served_by(member)]

    def seen(self, member: EngineRecord, held: Mapping[str, int]) -> None:
        """Take what an engine says that it holds, with no commit in progress."""
        if held != self._held.get(member.id, {}):
            self._held[member.id] = dict(held)
            self.lost = {name: why for name, why in self.lost.items() if name not in self.served_by(member)}
            self._fleet.announce()

    def forget(self, member: EngineRecord) -> None:
        self._held.pop(member.id, None)

    async def give_up(self, push: AdapterVersion, why: str) -> None:
        """Declare an adapter lost, unless an engine holds it. A sync that is still committing it ends first."""
        state = self._fleet.state
        async with self._fleet.weights_lock:
            if state.adapters.get(push.name) != push or self.holders(push):
                return
        cause = f"no engine holds version {push.version}, of adapter {push.name!r}, and {why}: push it again"
        state.last_failure = self.lost[push.name] = cause
        log.error("%s", cause)
        self._fleet.changed()

    # Removing one.

    async def remove(self, name: str) -> None:
        """Call it with the fleet's `weights_lock` held."""
        fleet = self._fleet
        if name in fleet.state.adapters:
            fleet.decide(lambda state: state.remove_adapter(name))
            log.info("adapter %r is removed", name)
        self.lost.pop(name, None)
        fleet.announce()
        await asyncio.gather(*(self.remove_from(member, name) for member in fleet.started()))
        await self.written(name)
        self._writing.pop(name, None)
        await fleet.store.keep_only(fleet.state.kept_parts)

    async def remove_from(self, member: EngineRecord, name: str) -> None:
        fleet, version = self._fleet, self._fleet.state.version
        with contextlib.suppress(RolloutError):  # if the engine lives, its next ping shows what is left
            await fleet.until_reached(lambda: fleet.call(member, EngineActor.remove_adapter, name, version))
        if self._held.get(member.id, {}).get(name, 0) <= version:
            self._held.get(member.id, {}).pop(name, None)

    # Giving one to an engine.

    async def stage(self, member: EngineRecord, push: AdapterRequest | AdapterVersion, stored: Any) -> None:
        """`stored` is the packed adapter, in Ray's object store."""
        await self._fleet.call(member, EngineActor.stage_adapter, push.name, push.key, push.digest, stored)

    async def commit(self, member: EngineRecord, push: AdapterVersion, clear_cache: bool) -> CommitResult:
        result, self._base_digest = await self._fleet.call(
            member, EngineActor.commit_adapter, push, clear_cache
        )
        held = self._held.setdefault(member.id, {})
        held[push.name] = max(push.version, held.get(push.name, 0))  # a restore may be overtaken by a sync
        if push.name in self.served_by(member):
            self.lost.pop(push.name, None)
        return result

    def base_digest(self, version: int) -> str:
        """As the engine of the last commit read it back. It is empty if no engine of that version has committed."""
        return self._base_digest[1] if self._base_digest[0] == version else ""

    # The copies.

    def keep(self, request: AdapterRequest | AdapterVersion, content: np.ndarray) -> asyncio.Task[str | None]:
        """Start to write the kept copy. The task's result says why there is none, if there is none."""
        store, fault = self._fleet.store, None
        try:
            if self._fleet.launch.config.sync.keep:
                store.reserve(request.key, 1)
            else:
                fault = "sync.keep is off"
        except SyncError as error:
            fault = error.cause

        def write() -> str | None:
            try:
                require_digest(content, request.digest)
                store.write_whole(request.key, content.data)
            except Corrupt as error:
                return str(error)
            except SyncError as error:
                return f"the kept copy cannot be written: {error.cause}"
            return None

        async def run() -> str | None:
            why = fault or await asyncio.to_thread(write)
            if why and self._fleet.launch.config.sync.keep:
                log.warning("only the engines hold adapter %r: %s", request.name, why)
            return why

        self._writing[request.name] = self._fleet.tasks.spawn(run())
        return self._writing[request.name]

    async def written(self, name: str) -> None:
        if name in self._writing:
            await asyncio.shield(self._writing[name])

    def all_kept(self) -> bool:
        return not any(self._fleet.store.fault(push.key) for push in self._fleet.state.adapters.values())

    async def write_missing(self) -> None:
        """Write each kept copy that is missing again, from an engine that holds the adapter."""
        fleet = self._fleet
        for push in list(fleet.state.adapters.values()):
            await self.written(push.name)
            if not fleet.store.fault(push.key) or not (holders := self.holders(push)):
                continue
            content = await fleet.call(holders[-1], EngineActor.export_adapter, push.name)
            if fleet.state.adapters.get(push.name) != push:
                continue
            if why := await asyncio.shield(self.keep(push, np.frombuffer(content, np.uint8))):
                raise ServiceError(why)

    async def fetch(self, push: AdapterVersion) -> Any:
        """It in Ray's object store, from the kept copy, which holds no engine up, or else from a peer. Or None."""
        fleet = self._fleet

        def checked(content: bytes) -> Any:
            require_digest(content, push.digest)
            return ray.put(np.frombuffer(content, np.uint8))

        await self.written(push.name)
        try:
            return await asyncio.to_thread(lambda: checked(fleet.store.read_whole(push.key)))
        except (Corrupt, SyncError) as error:
            kept = error.cause if isinstance(error, SyncError) else str(error)
        for peer in self.holders(push):
            with contextlib.suppress(RolloutError):
                exported = await fleet.call(peer, EngineActor.export_adapter, push.name)
                return await asyncio.to_thread(checked, exported)
        keep = fleet.launch.config.sync.keep
        await self.give_up(push, f"its kept copy cannot be read ({kept})" if keep else "sync.keep is off")
        return None
