"""The named actor that clients and bridges find the service by. Tokens never pass through it.

Ray restarts it when it dies and repeats the calls that were cut off, so every call here is safe to repeat.
"""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.placement_group import placement_group_table, remove_placement_group

from rollout import cluster
from rollout.cluster import installation
from rollout.common import processes
from rollout.controller.coordinator import SyncCoordinator
from rollout.controller.launcher import EngineLauncher
from rollout.controller.metrics import Metrics
from rollout.controller.monitor import Monitor, fleet_idle_cause
from rollout.controller.placement import demand
from rollout.controller.placement.reservation import GpusByNode
from rollout.controller.recovery import CONFIRM_S, recover
from rollout.controller.state import FleetState
from rollout.controller.store import StateStore
from rollout.controller.supervisor import PING_S, Supervisor
from rollout.engine.actor import EngineActor
from rollout.errors import ServiceError
from rollout.protocol.calls import R, call
from rollout.protocol.messages import (
    UNSYNCED,
    EngineRoute,
    FleetView,
    Launch,
    ModelInfo,
    Versions,
)
from rollout.protocol.metrics import ClientReport
from rollout.types import ServiceStatus, TrainerGpus

log = logging.getLogger(__name__)

WATCH_S = 2.0


class Controller:
    """The Ray actor. Its supervisor looks after the engines, and its coordinator after syncs and pins."""

    def __init__(self, launch: Launch, anchor: Any) -> None:
        """`anchor` is a placement group that Ray removes when the service's owner dies, if it has one."""
        _log_to_stderr()
        installation.publish(launch.config.name)
        self._launch, self._anchor = launch, anchor
        self._folder = Path(
            launch.config.sync.keep_dir or tempfile.gettempdir(), f"rollout-{launch.service_id}"
        )
        self._store = StateStore(self._folder)
        self._taking_over: asyncio.Future[Supervisor] | None = None
        self._stopped = False
        self._watcher: psutil.Process | None = None
        self._metrics, self._monitor = Metrics(launch.config), Monitor()
        # Nobody may call a restarted controller for a while, and its engines need watching meanwhile.
        call(ray.get_runtime_context().current_actor, Controller.status)

    async def _fleet(self) -> Supervisor:
        """The supervisor, once it knows the fleet. It is made on first use, which is on the actor's event loop."""
        if self._stopped:
            raise ServiceError(f"service {self._launch.config.name!r} has stopped")
        self._taking_over = self._taking_over or asyncio.ensure_future(self._take_over())
        return await asyncio.shield(self._taking_over)

    async def _take_over(self) -> Supervisor:
        launch, recovery = self._launch, self._launch.config.recovery
        stored = self._store.load("state", FleetState)
        state = stored or FleetState(launch.config.engines, recovery.max_restarts, recovery.start_timeout_s)
        state.incarnation += 1
        launcher = EngineLauncher(launch, state, self._store)
        adapters = await recover(state, launcher, CONFIRM_S if stored else recovery.stall_timeout_s)
        if state.members or stored:
            log.warning(
                "the controller has restarted, at version %d with %d engines",
                state.version,
                len(state.members),
            )
        else:
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise ServiceError(
                    f"cannot use {self._folder.parent} as sync.keep_dir: {error.strerror}"
                ) from None
        self._metrics.adopt(state.members)
        fleet = Supervisor(launch, state, self._store, launcher, adapters)
        self._coordinator = SyncCoordinator(fleet, self._metrics, fleet.adopt())
        fleet.tasks.spawn(self._tend(fleet))
        return fleet

    async def _tend(self, fleet: Supervisor) -> None:
        fatal, evicted = None, set[str]()
        while not self._stopped:
            try:
                if self._anchor and placement_group_table(self._anchor)["state"] == "REMOVED":
                    await self.stop()
                    ray.kill(ray.get_runtime_context().current_actor)
                    return
                fleet.top_up()
                self._guard_folder()
                await self._coordinator.tend()
                overdue = fleet.state.overdue(time.time(), self._launch.config.sync.hold_timeout_s)
                for member in overdue:
                    if member.id not in evicted:
                        fleet.tasks.spawn(fleet.call(member, EngineActor.evict, False))
                evicted = {member.id for member in overdue}
                if fatal != (fatal := self._fatal(fleet)):
                    fleet.changed()
                self._metrics.export(self._status(fleet), fleet.health)
            except Exception:
                log.exception("the controller's round failed, and will be tried again")
            await asyncio.sleep(fleet.ping_s)

    def _guard_folder(self) -> None:
        """If Ray's node ends, nobody calls `stop`. A watcher ends with its folder, which may come back."""
        if self._folder.exists() and not (self._watcher and processes.is_running(self._watcher)):
            self._watcher = processes.remove_after(str(self._folder), [cluster.raylet(), psutil.Process()])

    def _fatal(self, fleet: Supervisor) -> str | None:
        return fleet.state.fatal(time.time(), self._launch.config.sync.hold_timeout_s)

    # For clients.

    async def describe(self) -> tuple[Launch, ModelInfo] | None:
        """The service's settings and model, or None until the first engine is up."""
        if (fleet := await self._fleet()).model is None:
            await fleet.next_change(WATCH_S)
            if fatal := self._fatal(fleet):
                raise ServiceError(fatal)
        return (self._launch.for_clients(), fleet.model) if fleet.model else None

    async def watch(self, seen: tuple[int, int] | None, report: ClientReport | None = None) -> FleetView:
        """The fleet, as soon as it differs from the revision `seen`, or after a short while."""
        state = (fleet := await self._fleet()).state

        async def change() -> None:
            if seen == (state.incarnation, fleet.revision):
                await fleet.next_change(WATCH_S)

        if report is None:
            await change()
        else:
            self._metrics.add(report.measured)
            self._monitor.note_report(report)
            await self._monitor.until_asked(report.id, change())
        engines = {
            m.id: EngineRoute(
                fleet.handles[m.id], state.version_of(m), m.state == "serving", fleet.adapters.served_by(m)
            )
            for m in fleet.started()
        }
        return FleetView(
            (state.incarnation, fleet.revision),
            state.versions,
            engines,
            self._fatal(fleet),
            state.restarts,
            state.last_failure,
            fleet.adapters.lost,
        )

    async def version(self) -> int:
        return (await self._fleet()).state.version

    async def step_of(self, version: int) -> int | None:
        return (await self._fleet()).state.step_of(version)

    async def versions(self, since: int | None = None) -> Versions:
        """With the adapters' pushes after version `since`, if that is given."""
        state = (await self._fleet()).state
        if since is None or since == state.version:
            return state.versions
        return state.versions._replace(pushes=[push for push in state.adapter_pushes if push[0] > since])

    async def is_stopped(self) -> bool:
        """Whether the engines are paused or asleep."""
        return (await self._fleet()).state.pause.stopped

    async def status(self, ask_clients: bool = False) -> ServiceStatus:
        """Without `ask_clients`, it has their last reports."""
        fleet = await self._fleet()
        await asyncio.gather(fleet.ping_all(), *([self._monitor.ask_clients()] if ask_clients else []))
        is_kept = fleet.adapters.all_kept() and not (
            fleet.state.committed.version and fleet.restorer.kept_copy_fault()
        )
        gpus = fleet.launcher.placer.reservation.describe()
        return dataclasses.replace(self._status(fleet), kept=is_kept, trainer_gpus=gpus)

    def _status(self, fleet: Supervisor) -> ServiceStatus:
        """The part that is quick to tell."""
        state, syncing = fleet.state, self._coordinator.syncing
        engines, gateways = self._monitor.engines(state, fleet.health, syncing), self._monitor.gateways()
        return ServiceStatus(
            name=self._launch.config.name,
            model=self._launch.config.model,
            version=state.version,
            engines=engines,
            paused=state.pause.paused,
            digest=state.committed.manifest.digest if state.committed.manifest else None,
            target_engines=state.target,
            restarts=state.restarts,
            controller_pid=os.getpid(),
            last_failure=state.last_failure,
            step=state.step,
            adapters=state.versions.adapters,
            asleep=bool(state.pause.sleep),
            syncing=syncing,
            tokens_per_second=sum(engine.tokens_per_second for engine in engines),
            idle=fleet_idle_cause(engines),
            clients=self._monitor.clients(),
            gateways=gateways,
            sessions=sum(gateway.sessions for gateway in gateways),
        )

    async def trainer_gpus(self) -> list[TrainerGpus]:
        fleet = await self._fleet()
        return await fleet.launcher.placer.trainer_gpus()

    async def reserved_gpus(self) -> GpusByNode:
        """For the cluster's other services, whose engines keep off them too."""
        return (await self._fleet()).launcher.placer.reservation.with_shared

    async def engine_gpus(self) -> set[str]:
        """The UUIDs of the GPUs that the engines are on."""
        started = [member.info for member in (await self._fleet()).state.members.values() if member.info]
        return {uuid for info in started for uuid in info.uuids if uuid}

    async def ready(self) -> bool:
        """Whether the fleet serves at its full size. Raises if it cannot get there by itself."""
        fleet = await self._fleet()
        if not fleet.state.ready:
            await fleet.next_change(PING_S)
        if fatal := self._fatal(fleet):
            raise ServiceError(fatal)
        return fleet.state.ready

    async def scale(self, engines: int) -> None:
        fleet, config = await self._fleet(), self._launch.config.replace(engines=engines)
        if fleet.waits_for_wake and engines > len(fleet.state.staying()):
            raise ServiceError("a new engine needs memory that the trainer has now: wake the service first")
        if engines > fleet.state.target and not config.recovery.wait_for_nodes_s:
            nodes = cluster.resources()
            if cause := demand.shortfall(config, self._launch.device, nodes, config.trainer_gpus):
                raise ServiceError(cause)
        fleet.launcher.placer.growing = engines > fleet.state.target
        leaving = fleet.state.scale(engines, fleet.launcher.node_ids())
        fleet.changed()
        fleet.top_up()
        for member in leaving:
            fleet.tasks.spawn(fleet.retire(member))

    async def stop(self) -> None:
        """End every engine and remove what was kept. The caller then kills this actor."""
        if self._stopped:
            return
        fleet, self._stopped = await self._fleet(), True
        self._coordinator.stop()
        for member in fleet.state.scale(0) + list(fleet.state.members.values()):
            fleet.lose(member, "the service stopped")
        fleet.launcher.placer.release_all()
        self._store.remove()
        processes.kill([self._watcher] if self._watcher else [])
        if self._anchor:
            remove_placement_group(self._anchor)
        # Open `watch` calls must return first, or Ray would print that it is retrying them.
        await asyncio.sleep(0.1)

    # For bridges, pins and engines.

    async def coordinate(self, method: Callable[..., Awaitable[R]], *args: Any, **kwargs: Any) -> R:
        """Run one of `SyncCoordinator`'s methods."""
        await self._fleet()
        return await method(self._coordinator, *args, **kwargs)

    async def read_unsynced(self) -> bytes:
        return await asyncio.to_thread((await self._fleet()).store.read_whole, UNSYNCED)

    async def read_kept(self, key: str, part: int, offset: int) -> bytes:
        return await asyncio.to_thread((await self._fleet()).store.read, key, part, offset)


def _log_to_stderr() -> None:
    """Ray keeps an actor's standard error in the node's log folder. This process is the controller's alone."""
    handler, ours = logging.StreamHandler(), logging.getLogger("rollout")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)
