"""Keeps the fleet at its size: starts engines, watches them, and replaces those that fail.

Each member has one task here, from its start to its end.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import logging
import time
from typing import Any

import ray

from rollout.common.tasks import BackgroundTasks, first_of, ignore_result
from rollout.controller.launcher import EngineLauncher
from rollout.controller.state import FleetState, Member
from rollout.controller.store import StateStore
from rollout.engine.actor import EngineActor
from rollout.errors import RolloutError, ServiceError, one_line
from rollout.protocol.calls import Method, P, R, call
from rollout.protocol.messages import Committed, Health, Launch, ModelInfo
from rollout.sync.engine import EngineUpdater

log = logging.getLogger(__name__)

PING_S = 0.5
_PINGS_A_SECOND = 32
"""Over all engines, so that a large fleet leaves the controller free for syncs."""
_LONGEST_PING_S = 4.0


def cause_of(error: BaseException) -> str:
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray killed its actor, because its node ran out of memory"
    return "its actor died" if isinstance(error, ray.exceptions.RayActorError) else one_line(error)


class Supervisor:
    """Owns the `FleetState`, and makes every call from the controller to an engine."""

    def __init__(
        self, launch: Launch, state: FleetState, store: StateStore, launcher: EngineLauncher
    ) -> None:
        self.launch, self.state, self.launcher = launch, state, launcher
        self.model = store.load("model", ModelInfo)
        self.handles: dict[str, Any] = {}
        """The actors of the members that have started."""
        self.health: dict[str, Health] = {}
        self.weights_lock = asyncio.Lock()
        """Held while any engine's weights may change, so that a restore and a sync never overlap."""
        self.group: tuple[str, ...] | None = None
        """The engines in the bridge's process group, while that group is known to work."""
        self.revision = 0
        self.tasks = BackgroundTasks()
        self._store, self._recovery = store, launch.config.recovery
        self._changed = asyncio.Event()
        self._watchers: dict[str, asyncio.Task[None]] = {}

    @property
    def ping_s(self) -> float:
        return min(max(PING_S, len(self.state.members) / _PINGS_A_SECOND), _LONGEST_PING_S)

    def started(self) -> list[Member]:
        return [member for member in self.state.members.values() if member.id in self.handles]

    # The state.

    def changed(self) -> None:
        """Store the state, then wake whoever waits for a change."""
        try:
            self._store.save("state", self.state)
        except OSError as error:
            log.error("cannot store the controller's state: %s", error)
        self.revision += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def next_change(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)

    def commit(self, committed: Committed) -> None:
        """Make `committed` the fleet's version. If that cannot be stored, raise and change nothing."""
        decided = copy.copy(self.state)
        decided.commit(committed)
        self._store.save("state", decided)
        self.state.commit(committed)
        self.changed()

    # Calls to engines.

    async def call(
        self, member: Member, method: Method[EngineActor, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call an engine. The wait ends when it answers, or when it is found dead or stalled and is dropped."""
        if member.id not in self.handles:
            raise ServiceError(self.why_lost(member))
        reply = asyncio.wrap_future(call(self.handles[member.id], method, *args, **kwargs).future())
        ignore_result(reply)
        try:
            await first_of(reply, self._watchers[member.id])
            if not reply.done():
                raise ServiceError(self.why_lost(member))
            return reply.result()
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            self.lose(member, cause_of(error))
            raise ServiceError(cause_of(error)) from None

    async def update(
        self, member: Member, step: Method[EngineUpdater, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run one of `EngineUpdater`'s methods on an engine."""
        return await self.call(member, EngineActor.update, step, args, kwargs)

    async def ping(self, member: Member, timeout: float) -> bool:
        """Refresh the member's health, and drop it if it has failed. Returns False if it did not answer in time."""
        try:
            health = await asyncio.wait_for(self.call(member, EngineActor.health), timeout)
        except TimeoutError:
            return False
        except ServiceError:
            return True
        if health.failure:
            self.lose(member, health.failure)
        elif health.stalled_s > self._recovery.stall_timeout_s:
            self.lose(member, f"it made no progress for {self._recovery.stall_timeout_s:g} s")
        elif member.id in self.state.members:
            self.health[member.id] = health
        return True

    async def ping_all(self, timeout: float = 1.0) -> None:
        await asyncio.gather(*(self.ping(member, timeout) for member in self.started()))

    async def set_paused(self, paused: bool) -> None:
        self.state.paused = paused
        self.changed()

        async def tell(member: Member) -> None:
            try:
                await self.call(member, EngineActor.set_paused, paused)
            except RolloutError as error:
                self.lose(member, str(error))

        await asyncio.gather(*map(tell, self.started()))

    async def restore(self, member: Member) -> None:
        """Bring an engine to the committed weights, or drop it. The caller holds `weights_lock`."""
        self.group = None
        try:
            valid = await self.update(member, EngineUpdater.restore, self.state.committed, self.state.paused)
            await self.call(
                member, EngineActor.set_paused, self.state.paused
            )  # it may have changed meanwhile
        except Exception as error:  # noqa: BLE001 - an engine that cannot be restored goes, whatever the cause
            self.lose(member, one_line(error))
        else:
            self.state.restored(member, valid, time.time())
            self.changed()

    # An engine's life.

    def adopt(self) -> asyncio.Task[None]:
        """Take over the engines that an earlier controller left, at once, so that no client sees them gone.

        The returned task finishes or undoes the sync that the earlier controller was in.
        """
        known = [member for member in self.state.members.values() if member.info is not None]
        for member in known:
            if (handle := self.launcher.find(member.id)) is not None:
                self.handles[member.id] = handle
        for member in self.state.members.values():
            self._watchers[member.id] = self.tasks.spawn(self._watch(member))
        for member in list(self.state.members.values()):
            if member.state == "draining" or (member.info is not None and member.id not in self.handles):
                self.lose(member, "its actor died")
        self.changed()

        async def restore_all() -> None:
            async with self.weights_lock:
                await asyncio.gather(*map(self.restore, known))

        return self.tasks.spawn(restore_all())

    def top_up(self) -> None:
        """Start the engines that the fleet is short of."""
        while member := self.state.launch(time.time()):
            self.changed()
            self._watchers[member.id] = self.tasks.spawn(self._watch(member))

    async def _watch(self, member: Member) -> None:
        try:
            if member.info is None:
                await self._start(member)
                self.tasks.spawn(self._restore_new(member))
            while member.id in self.state.members:
                if not await self.ping(member, self._recovery.stall_timeout_s):
                    raise ServiceError(f"its actor did not answer for {self._recovery.stall_timeout_s:g} s")
                await asyncio.sleep(self.ping_s)
        except Exception as error:  # noqa: BLE001 - every failure has the same remedy
            self.lose(member, cause_of(error))

    async def _start(self, member: Member) -> None:
        handle = self.launcher.find(member.id) or await self.launcher.create(member.id)
        try:
            info, model = await asyncio.wait_for(
                call(handle, EngineActor.start), self._recovery.start_timeout_s
            )
        except TimeoutError:
            raise ServiceError(f"it did not start within {self._recovery.start_timeout_s:g} s") from None
        sync = self.launch.config.sync
        if info.staging == "none" and (sync.mode == "staged" or sync.rolling):
            raise ServiceError("a staging copy of the weights fits neither its GPU nor its host memory")
        if self.model is None:
            self.model = model
            self._store.save("model", model)
        elif model.fingerprint != self.model.fingerprint and self.state.committed.version == 0:
            raise ServiceError(f"its copy of {self.launch.config.model!r} is not the fleet's version 0")
        told = False
        while told != self.state.paused:  # before a sync can reach it
            told = self.state.paused
            await asyncio.wait_for(call(handle, EngineActor.set_paused, told), self._recovery.stall_timeout_s)
        self.handles[member.id], member.info = handle, info
        self.state.kv_cache_bytes = self.state.kv_cache_bytes or info.kv_cache_bytes
        if member.state == "starting":
            member.state = "restoring"
        self.changed()

    async def _restore_new(self, member: Member) -> None:
        async with self.weights_lock:
            if member.state == "restoring":  # a sync, or another engine's restore, may have reached it first
                await asyncio.gather(*(self.restore(m) for m in self.started() if m.state == "restoring"))

    async def retire(self, member: Member) -> None:
        """Move a draining engine's requests, then end it. It is left alone during a sync that it is part of."""
        async with self.weights_lock:
            with contextlib.suppress(ServiceError, TimeoutError):
                await asyncio.wait_for(
                    self.call(member, EngineActor.evict, True), self._recovery.stall_timeout_s
                )
            self.lose(member, "scaled down")

    def lose(self, member: Member, cause: str) -> None:
        """Kill an engine, and take it out of the fleet."""
        if member.id not in self.state.members:
            return
        if member.state != "draining":
            log.warning("%s leaves the fleet: %s", member.id, cause)
        self.launcher.kill(member.id)
        self.handles.pop(member.id, None)
        self.health.pop(member.id, None)
        self.state.lose(member, cause, time.time())
        self.changed()
        if (watcher := self._watchers.pop(member.id, None)) and watcher is not asyncio.current_task():
            watcher.cancel()

    def why_lost(self, member: Member) -> str:
        failure = self.state.last_failure or ""
        return failure.partition(": ")[2] if failure.startswith(f"{member.id}:") else "it left the fleet"
