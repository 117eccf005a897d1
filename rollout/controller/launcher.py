"""Creates, finds and kills engine actors. It is all of Ray that the supervisor needs.

Engines and their placement groups are detached and named, so that they outlive a killed controller and its
successor finds them again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout.controller.placement.colocated import SharingPlacer
from rollout.controller.placement.groups import SEES_EVERY_GPU
from rollout.controller.placement.placer import Placer
from rollout.controller.state import FleetState
from rollout.controller.store import StateStore
from rollout.engine.actor import EngineActor
from rollout.engine.follower import FollowerActor, part_names
from rollout.protocol.messages import NAMESPACE, Launch

_PLACEMENT_S = 20.0


class EngineLauncher:
    """Turns an engine's id into a Ray actor on each of its nodes, in a placement group of its own."""

    def __init__(self, launch: Launch, state: FleetState, store: StateStore) -> None:
        self._launch, self._state = launch, state
        self._prefix = f"{launch.config.name}/{launch.service_id}/"
        shares = launch.config.colocate and launch.device == "cuda"
        self.placer = (SharingPlacer if shares else Placer)(launch, store, self._prefix, self._unplaced)
        self.placer.growing = not state.was_ready

    def find(self, engine_id: str) -> Any:
        """The engine's actor, or None if it has none."""
        with contextlib.suppress(ValueError):
            return ray.get_actor(self._prefix + engine_id, NAMESPACE)
        return None

    def placed(self) -> dict[int, bool]:
        """The number of each engine that Ray has had a placement group for, and whether it still has one."""
        found: dict[int, bool] = {}
        for group in ray.util.placement_group_table().values():
            if match := re.fullmatch(re.escape(self._prefix) + r"engine-(\d+)(/.*)?", group["name"]):
                found[int(match[1])] = found.get(int(match[1]), False) or group["state"] != "REMOVED"
        return found

    async def create(self, engine_id: str) -> Any:
        """Wait for room, and return a new actor. Raises `ServiceError` if there is no room in time."""
        names, state, recovery = (
            part_names(self._launch, engine_id),
            self._state,
            self._launch.config.recovery,
        )
        # At the first start a full cluster is the user's mistake. Later, a lost node may come back.
        first_wait = max(_PLACEMENT_S, recovery.wait_for_nodes_s)
        patience = recovery.start_timeout_s if state.was_ready and state.restarts else first_wait
        self.kill(engine_id)  # an earlier controller may have got halfway
        first, *others = await self.placer.place(names, patience)
        for name, group in zip(names[1:], others, strict=True):
            self._actor(FollowerActor, name, group)
        return self._actor(self._launch.engine_class or EngineActor, names[0], first, engine_id)

    def _actor(self, kind: type, name: str, group: Any, *args: Any) -> Any:
        (need,), gpu_ids = group.bundle_specs, self.placer.gpu_ids(name)
        launch = dataclasses.replace(self._launch, kv_cache_bytes=self._state.kv_cache_bytes, gpu_ids=gpu_ids)
        if self._state.committed.version and self._state.fingerprint:
            launch = dataclasses.replace(launch, fingerprint=self._state.fingerprint)
        return (
            ray.remote(kind)
            .options(
                name=name,
                namespace=NAMESPACE,
                lifetime="detached",
                get_if_exists=True,
                num_cpus=need["CPU"],
                num_gpus=need.get("GPU", 0),
                max_concurrency=10_000,  # two calls for each client, however many its requests
                enable_task_events=False,  # or Ray's GCS would keep a record of every poll
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0),
                runtime_env=SEES_EVERY_GPU if gpu_ids else None,
            )
            .remote(launch, *args)
        )

    def kill(self, engine_id: str) -> None:
        for name in part_names(self._launch, engine_id):
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(name, NAMESPACE))
            self.placer.release(name)

    def node_ids(self) -> dict[str, str]:
        """Where each GPU engine is, by its id."""
        return {name.removeprefix(self._prefix): node for name, node in self.placer.nodes.items()}

    def _unplaced(self) -> int:
        names = (name for member in self._state.staying() for name in part_names(self._launch, member.id))
        wanted = self._state.target * self._launch.config.nodes_per_engine
        return max(wanted - sum(name in self.placer.nodes for name in names), 0)
