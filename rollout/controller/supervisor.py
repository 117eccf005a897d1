"""Keeps the fleet at its size: starts engines, watches them, and replaces those that fail.

Engines and their placement groups are detached and named, so that they outlive a killed controller and its
successor finds them again. Each member has one task here, from its start to its end.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Coroutine
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout.controller.placer import Placer
from rollout.controller.state import FleetState, Member
from rollout.engine.actor import EngineActor
from rollout.errors import ServiceError, one_line
from rollout.protocol.messages import NAMESPACE, Health, Launch, ModelInfo
from rollout.sync.store import Keep

log = logging.getLogger(__name__)

PING_S = 0.5
_PINGS_A_SECOND = 32
"""Over all engines, so that a large fleet leaves the controller free for syncs."""
_LONGEST_PING_S = 4.0
_PLACEMENT_S = 20.0


def cause_of(error: BaseException) -> str:
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray killed its actor, because its node ran out of memory"
    return "its actor died" if isinstance(error, ray.exceptions.RayActorError) else one_line(error)


class Supervisor:
    def __init__(self, launch: Launch, keep: Keep) -> None:
        self.launch, self.keep, self._recovery = launch, keep, launch.config.recovery
        self.state: FleetState = keep.load("state") or FleetState(
            launch.config.engines, self._recovery.max_restarts, self._recovery.start_timeout_s
        )
        self.state.incarnation += 1
        self.model: ModelInfo | None = keep.load("model")
        self._prefix = f"{launch.config.name}/{launch.service_id}/"
        self.placer = Placer(launch, keep, self._prefix, self._unplaced)
        self.placer.growing = not self.state.was_ready
        self.handles: dict[str, Any] = {}
        self.health: dict[str, Health] = {}
        self.weights_lock = asyncio.Lock()
        """Held while any engine's weights may change, so that a restore and a push never overlap."""
        self.group: tuple[str, ...] | None = None
        """The engines in the bridge's process group, while it is known to be sound."""
        self.revision = 0
        self._changed = asyncio.Event()
        self._lives: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    @property
    def ping_s(self) -> float:
        return min(max(PING_S, len(self.state.members) / _PINGS_A_SECOND), _LONGEST_PING_S)

    def adopt(self) -> asyncio.Task[None]:
        """Take over the engines that an earlier controller left, at once, so that no client sees them gone.

        The task finishes or undoes the sync that it was in.
        """
        known = [member for member in self.state.members.values() if member.info is not None]
        for member in known:
            with contextlib.suppress(ValueError):
                self.handles[member.id] = ray.get_actor(self._name(member), NAMESPACE)
        for member in self.state.members.values():
            self._lives[member.id] = self.spawn(self._live(member))
        for member in list(self.state.members.values()):
            if member.state == "draining" or (member.info is not None and member.id not in self.handles):
                self.lose(member, "its actor died")
        self.changed()

        async def settle() -> None:
            async with self.weights_lock:
                await asyncio.gather(*(self.restore(member) for member in known))

        return self.spawn(settle())

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def changed(self) -> None:
        """Store the state, then tell whoever waits. Only a commit must stop if the disk is full."""
        try:
            self.keep.save("state", self.state)
        except OSError as error:
            log.error("cannot store the controller's state: %s", error)
        self.revision += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def next_change(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)

    def top_up(self) -> None:
        while member := self.state.launch(time.time()):
            self.changed()
            self._lives[member.id] = self.spawn(self._live(member))

    def lose(self, member: Member, cause: str) -> None:
        if member.id not in self.state.members:
            return
        if member.state != "draining":
            log.warning("%s leaves the fleet: %s", member.id, cause)
        name = self._name(member)
        with contextlib.suppress(ValueError):
            ray.kill(self.handles.pop(member.id, None) or ray.get_actor(name, NAMESPACE))
        self.placer.release(name)
        self.health.pop(member.id, None)
        self.state.lose(member, cause, time.time())
        self.changed()
        if (life := self._lives.pop(member.id, None)) and life is not asyncio.current_task():
            life.cancel()

    async def call(self, member: Member, method: str, *args: Any) -> Any:
        """Call an engine. The wait ends when it answers, or when it is found dead or stalled and is dropped."""
        if member.id not in self.handles:
            raise ServiceError(self.farewell(member))
        reply = asyncio.wrap_future(getattr(self.handles[member.id], method).remote(*args).future())
        try:
            await asyncio.wait([reply, self._lives[member.id]], return_when=asyncio.FIRST_COMPLETED)
            if not reply.done():
                raise ServiceError(self.farewell(member))
            return reply.result()
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            self.lose(member, cause_of(error))
            raise ServiceError(cause_of(error)) from None
        finally:
            reply.add_done_callback(lambda done: done.cancelled() or done.exception())

    def farewell(self, member: Member) -> str:
        failure = self.state.last_failure or ""
        return failure.partition(": ")[2] if failure.startswith(f"{member.id}:") else "it left the fleet"

    async def ping(self, member: Member, timeout: float) -> bool:
        """Refresh the member's health, and drop it if it has failed. False if it did not answer in time."""
        try:
            health = await asyncio.wait_for(self.call(member, "health"), timeout)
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

    def started(self) -> list[Member]:
        return [member for member in self.state.members.values() if member.id in self.handles]

    async def ping_all(self, timeout: float = 1.0) -> None:
        await asyncio.gather(*(self.ping(member, timeout) for member in self.started()))

    async def restore(self, member: Member) -> None:
        """Bring an engine to the committed weights, or drop it. The caller holds `weights_lock`."""
        self.group = None
        try:
            whole = await self.call(member, "restore", self.state.committed, self.state.paused)
            await self.call(member, "set_paused", self.state.paused)  # it may have changed meanwhile
        except Exception as error:  # noqa: BLE001 - an engine that cannot be made whole goes, whatever the cause
            self.lose(member, one_line(error))
        else:
            self.state.restored(member, whole, time.time())
            self.changed()

    async def retire(self, member: Member) -> None:
        """Move a draining engine's requests, then end it. It is left alone during a sync that it is part of."""
        async with self.weights_lock:
            with contextlib.suppress(ServiceError, TimeoutError):
                await asyncio.wait_for(self.call(member, "evict", True), self._recovery.stall_timeout_s)
            self.lose(member, "scaled down")

    async def _live(self, member: Member) -> None:
        try:
            if member.info is None:
                await self._start(member)
                self.spawn(self._restore(member))
            while member.id in self.state.members:
                if not await self.ping(member, self._recovery.stall_timeout_s):
                    raise ServiceError(f"its actor did not answer for {self._recovery.stall_timeout_s:g} s")
                await asyncio.sleep(self.ping_s)
        except Exception as error:  # noqa: BLE001 - every failure has the same remedy
            self.lose(member, cause_of(error))

    async def _restore(self, member: Member) -> None:
        async with self.weights_lock:
            if member.state == "restoring":  # a push, or another's restore, may have reached it first
                await asyncio.gather(*(self.restore(m) for m in self.started() if m.state == "restoring"))

    async def _start(self, member: Member) -> None:
        handle = await self._place(member)
        try:
            info, model = await asyncio.wait_for(handle.start.remote(), self._recovery.start_timeout_s)
        except TimeoutError:
            raise ServiceError(f"it did not start within {self._recovery.start_timeout_s:g} s") from None
        sync = self.launch.config.sync
        if info.staging == "none" and (sync.mode == "staged" or sync.rolling):
            raise ServiceError("a staging copy of the weights fits neither its GPU nor its host memory")
        if self.model is None:
            self.model = model
            self.keep.save("model", model)
        elif model.fingerprint != self.model.fingerprint and self.state.committed.version == 0:
            raise ServiceError(f"its copy of {self.launch.config.model!r} is not the fleet's version 0")
        told = False
        while told != self.state.paused:  # before a push can reach it
            told = self.state.paused
            await asyncio.wait_for(handle.set_paused.remote(told), self._recovery.stall_timeout_s)
        self.handles[member.id], member.info = handle, info
        self.state.kv_cache_bytes = self.state.kv_cache_bytes or info.kv_cache_bytes
        if member.state == "starting":
            member.state = "restoring"
        self.changed()

    async def _place(self, member: Member) -> Any:
        name = self._name(member)
        with contextlib.suppress(ValueError):
            return ray.get_actor(name, NAMESPACE)  # an earlier controller started it
        # At the first start a full cluster is the user's mistake. Later, a lost node may come back.
        first_wait = max(_PLACEMENT_S, self._recovery.wait_for_nodes_s)
        patience = (
            self._recovery.start_timeout_s if self.state.was_ready and self.state.restarts else first_wait
        )
        group = await self.placer.place(name, patience)
        (need,) = group.bundle_specs
        launch = dataclasses.replace(self.launch, kv_cache_bytes=self.state.kv_cache_bytes)
        return (
            ray.remote(self.launch.engine_class or EngineActor)
            .options(
                name=name,
                namespace=NAMESPACE,
                lifetime="detached",
                get_if_exists=True,
                num_cpus=need["CPU"],
                num_gpus=need.get("GPU", 0),
                max_concurrency=10_000,  # two calls for each client, however many its requests
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
            )
            .remote(launch, member.id)
        )

    def node_ids(self) -> dict[str, str]:
        """Where each GPU engine is, by its id."""
        return {name.removeprefix(self._prefix): node for name, node in self.placer.nodes.items()}

    def _unplaced(self) -> int:
        placed = self.node_ids()
        return max(self.state.target - sum(member.id in placed for member in self.state.staying()), 0)

    def _name(self, member: Member) -> str:
        return self._prefix + member.id
