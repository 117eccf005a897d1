"""The named actor that clients and bridges find the service by. Tokens never pass through it.

Ray restarts it when it dies and repeats the calls that were cut off, so every call here is safe to repeat.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group_table, remove_placement_group

from rollout import cluster
from rollout.controller import placement
from rollout.controller.metrics import Metrics
from rollout.controller.reservation import GpusByNode
from rollout.controller.supervisor import PING_S, Supervisor
from rollout.errors import RolloutError, ServiceError, SyncError
from rollout.protocol.messages import (
    FleetView,
    Health,
    Launch,
    ModelInfo,
    Route,
    SyncOutcome,
    SyncPlan,
    SyncRequest,
)
from rollout.sync.coordinator import Push
from rollout.sync.store import Keep
from rollout.types import EngineStatus, ServiceStatus, TrainerGpus
from scheduler_ext.protocol import GAUGES

log = logging.getLogger(__name__)

WATCH_S = 2.0


class Controller:
    def __init__(self, launch: Launch, anchor: Any) -> None:
        """`anchor` is a placement group that Ray removes when the service's owner dies, if it has one."""
        self._launch, self._anchor = launch, anchor
        self._supervisor: Supervisor | None = None
        self._push: Push | None = None
        self._stopped = False
        self._metrics = Metrics(launch.config.name)
        # Nobody may call a restarted controller for a while, and its engines need watching meanwhile.
        ray.get_runtime_context().current_actor.status.remote()

    @property
    def _fleet(self) -> Supervisor:
        """Made on first use, which is on the actor's event loop."""
        if self._stopped:
            raise ServiceError(f"service {self._launch.config.name!r} has stopped")
        if self._supervisor is None:
            parent = Path(self._launch.config.sync.keep_dir or tempfile.gettempdir())
            self._supervisor = Supervisor(self._launch, Keep(parent / f"rollout-{self._launch.service_id}"))
            self._adopted = self._supervisor.adopt()
            self._supervisor.spawn(self._tend())
        return self._supervisor

    async def _tend(self) -> None:
        fleet, fatal, evicted = self._fleet, None, set[str]()
        while not self._stopped:
            try:
                if self._anchor and placement_group_table(self._anchor)["state"] == "REMOVED":
                    await self.stop()
                    ray.kill(ray.get_runtime_context().current_actor)
                    return
                fleet.top_up()
                overdue = fleet.state.overdue(time.time(), self._launch.config.sync.hold_timeout_s)
                for member in overdue:
                    if member.id not in evicted:
                        fleet.spawn(fleet.call(member, "evict", False))
                evicted = {member.id for member in overdue}
                if fatal != (fatal := self._fatal()):
                    fleet.changed()
                self._metrics.fleet(fleet.state, fleet.health)
            except Exception:
                log.exception("the controller's round failed, and will be tried again")
            await asyncio.sleep(fleet.ping_s)

    def _fatal(self) -> str | None:
        return self._fleet.state.fatal(time.time(), self._launch.config.sync.hold_timeout_s)

    # For clients.

    async def describe(self) -> tuple[Launch, ModelInfo] | None:
        """None until the first engine is up."""
        if (fleet := self._fleet).model is None:
            await fleet.next_change(WATCH_S)
            if fatal := self._fatal():
                raise ServiceError(fatal)
        return (self._launch, fleet.model) if fleet.model else None

    async def watch(
        self, seen: tuple[int, int] | None, client: str = "", backlog: int = 0, counts: Any = None
    ) -> FleetView:
        """The fleet, as soon as it differs from the revision `seen`, or after a short while."""
        fleet, state = self._fleet, self._fleet.state
        self._metrics.client(client, backlog, counts or {})
        if seen == (state.incarnation, fleet.revision):
            await fleet.next_change(WATCH_S)
        engines = {m.id: Route(fleet.handles[m.id], m.version, m.state == "serving") for m in fleet.started()}
        return FleetView((state.incarnation, fleet.revision), state.committed.version, engines, self._fatal())

    async def version(self) -> int:
        return self._fleet.state.committed.version

    async def status(self) -> ServiceStatus:
        fleet, state = self._fleet, self._fleet.state
        await fleet.ping_all()
        engines = []
        for member in state.members.values():
            health, info = fleet.health.get(member.id, Health()), member.info
            engines.append(
                EngineStatus(
                    id=member.id,
                    state=member.state,
                    version=member.version,
                    pid=info.pid if info else None,
                    active_requests=health.active,
                    core_pid=info.core_pid if info else None,
                    node=info.node if info else None,
                    kv_usage=health.stats.get("kv_usage", 0.0),
                    counters={name: value for name, value in health.stats.items() if name not in GAUGES},
                )
            )
        return ServiceStatus(
            name=self._launch.config.name,
            model=self._launch.config.model,
            version=state.committed.version,
            engines=engines,
            paused=state.paused,
            digest=state.committed.manifest.digest if state.committed.manifest else None,
            target_engines=state.target,
            restarts=state.restarts,
            controller_pid=os.getpid(),
            last_failure=state.last_failure,
            trainer_gpus=fleet.placer.reservation.describe(),
        )

    async def trainer_gpus(self) -> list[TrainerGpus]:
        return await self._fleet.placer.trainer_gpus()

    async def reserved_gpus(self) -> GpusByNode:
        """For the cluster's other services, whose engines keep off them too."""
        return self._fleet.placer.reservation.gpus

    async def engine_gpus(self) -> set[str]:
        """By UUID."""
        started = [member.info for member in self._fleet.state.members.values() if member.info]
        return {uuid for info in started for uuid in info.uuids if uuid}

    async def ready(self) -> bool:
        """Whether the fleet serves at its full size. Raises if it cannot get there by itself."""
        fleet = self._fleet
        if not fleet.state.ready:
            await fleet.next_change(PING_S)
        if fatal := self._fatal():
            raise ServiceError(fatal)
        return fleet.state.ready

    async def set_paused(self, paused: bool) -> None:
        fleet = self._fleet
        fleet.state.paused = paused
        fleet.changed()

        async def tell(member: Any) -> None:
            try:
                await fleet.call(member, "set_paused", paused)
            except RolloutError as error:
                fleet.lose(member, str(error))

        await asyncio.gather(*map(tell, fleet.started()))

    async def scale(self, engines: int) -> None:
        fleet, config = self._fleet, self._launch.config.replace(engines=engines)
        if engines > fleet.state.target and not config.recovery.wait_for_nodes_s:
            nodes = cluster.resources()
            if cause := placement.shortfall(config, self._launch.device, nodes, config.trainer_gpus):
                raise ServiceError(cause)
        fleet.placer.growing = engines > fleet.state.target
        leaving = fleet.state.scale(engines, fleet.node_ids())
        fleet.changed()
        fleet.top_up()
        for member in leaving:
            fleet.spawn(fleet.retire(member))

    async def stop(self) -> None:
        """End every engine and remove what was kept. The caller then kills this actor."""
        if self._stopped:
            return
        fleet, self._stopped = self._fleet, True
        if self._push:
            self._push.abandon("the service stopped", peer="the controller")
        for member in fleet.state.scale(0) + list(fleet.state.members.values()):
            fleet.lose(member, "the service stopped")
        fleet.placer.release_all()
        fleet.keep.remove()
        if self._anchor:
            remove_placement_group(self._anchor)
        await asyncio.sleep(
            0.1
        )  # open `watch` calls return first, or Ray would print that it is retrying them

    # For bridges.

    async def attach(self, bridge: str) -> None:
        """Make `bridge` the one that may push."""
        fleet = self._fleet
        if fleet.state.bridge != bridge:
            fleet.state.bridge, fleet.group = bridge, None
            fleet.changed()
            if self._push:
                self._push.abandon("a newer bridge has taken over", peer="the other bridge")

    def _check_fence(self, bridge: str) -> None:
        if self._fleet.state.bridge != bridge:
            raise SyncError(
                "a newer bridge has taken over, and fenced this one out", "check", "the other bridge"
            )

    async def reserve(self, bridge: str, key: str) -> str | None:
        """Where the push `key` should write the kept copy."""
        self._check_fence(bridge)
        if not self._launch.config.sync.keep:
            return None
        fleet = self._fleet
        own = all(old.name.startswith(bridge) for old in fleet.keep.folder.glob("*.weights"))
        return fleet.keep.reserve(key, fleet.state.committed, recycle=own)

    async def write_kept(self, key: str, offset: int, data: bytes) -> None:
        await asyncio.to_thread(self._fleet.keep.write, key, offset, data)

    async def read_kept(self, key: str, offset: int) -> bytes:
        return await asyncio.to_thread(self._fleet.keep.read, key, offset)

    async def begin(self, bridge: str, request: SyncRequest) -> SyncPlan:
        self._check_fence(bridge)
        await asyncio.shield(self._adopted)
        self._check_fence(bridge)
        if self._push:
            self._push.abandon("the bridge began another sync")
        self._push = push = Push(self._fleet, request)
        self._fleet.spawn(push.run())
        return await self._counted(push.plan)

    async def finish(self, key: str, invitation: dict[str, Any] | None) -> SyncOutcome:
        """Run the push that `begin` planned. The bridge sends meanwhile."""
        fleet = self._fleet
        if self._push and self._push.request.key == key:
            with contextlib.suppress(asyncio.InvalidStateError):
                self._push.invitation.set_result(invitation)
            return await self._counted(self._push.outcome)
        if fleet.state.committed.key == key:
            await asyncio.shield(self._adopted)
            return fleet.state.outcome
        if not key.startswith(fleet.state.bridge):
            self._check_fence("")
        raise SyncError(
            "it restarted before the commit; the old version serves", "transfer", "the controller"
        )

    async def _counted(self, step: asyncio.Future[Any]) -> Any:
        try:
            return await asyncio.shield(step)
        except SyncError:
            self._metrics.count("sync_failures")
            raise

    async def abandon(self, key: str, cause: str, phase: str, peer: str) -> None:
        if self._push and self._push.request.key == key:
            self._push.abandon(cause, phase, peer)

    async def record_sync(self, paused_s: float, phases: dict[str, float]) -> None:
        self._metrics.sync(paused_s, phases)
