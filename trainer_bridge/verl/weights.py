"""The part in verl's training workers: each hands the generator of its weights to a bridge."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from verl.checkpoint_engine.base import CheckpointEngine
from verl.workers.rollout.base import BaseRollout

from rollout import RolloutClient, SyncReport
from rollout.sources.weight import Named
from trainer_bridge.bridge import TrainerBridge
from trainer_bridge.verl.options import VerlOptions


class _WorkerBridge:
    """A worker's one bridge. verl may send by both of the classes below, and two bridges would fence each other out."""

    def __init__(self, service: str) -> None:
        self._weights: list[Named] = []
        self._step: int | None = None
        client = RolloutClient.connect(service) if dist.get_rank() == 0 else None
        self._bridge = TrainerBridge(client, self._weights.pop, group=dist.group.WORLD)

    def sync(self, weights: Named, step: int | None) -> SyncReport:
        """verl gives no step when it sends the same weights again."""
        self._weights[:], self._step = [weights], self._step if step is None else step
        return self._bridge.sync(self._step)


_bridge_to = functools.cache(_WorkerBridge)


class ServiceRollout(BaseRollout):
    """What verl's `sync` and `colocate_async` modes send weights through."""

    async def update_weights(self, weights: Named, global_steps: int | None = None, **_: Any) -> None:
        _bridge_to(VerlOptions.of(self.config).name).sync(weights, global_steps)

    async def resume(self, tags: list[str]) -> None:
        """A sleep lasts as long as the process that asked for it, so verl's trainer sleeps and wakes the engines."""

    async def release(self) -> None:
        """As for `resume`."""


class ServiceCheckpointEngine(CheckpointEngine):
    """What verl's `separate_async` mode sends weights through. The service has its own groups and receivers."""

    def __init__(self, **_: Any) -> None:
        self._service = VerlOptions().name

    def init_process_group(self, service: str) -> None:
        self._service = service

    async def send_weights(self, weights: Named, global_steps: int | None = None) -> None:
        _bridge_to(self._service).sync(weights, global_steps)

    def _unused(self, *_: Any, **__: Any) -> None:
        raise TypeError(
            "this checkpoint engine works only with actor_rollout_ref.rollout.name=rollout_service"
        )

    prepare = build_topology = finalize = receive_weights = _unused
