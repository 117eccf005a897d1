"""The trainer's side of the base model's syncs and snapshots, for a `TrainerBridge` without `adapter=`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import nn

from rollout.client.client import service_info
from rollout.config import SyncConfig
from rollout.errors import InputError
from rollout.models.float32 import refuse_rounded, rounded_error
from rollout.models.headers import stays_float32
from rollout.models.layout import DRAFT_PREFIX, Layout
from rollout.sources import Transform, WeightSource
from rollout.sources.names import held_head
from rollout.sources.quantised import open_source
from rollout.sources.rounding import MergeLossReporter
from rollout.sources.snapshot import write_snapshot
from rollout.sources.unwrap import Model
from rollout.sources.weight import Named
from rollout.types import SyncReport
from rollout.weights.sender import TrainerWeights
from rollout.weights.sharding import EngineSharding
from trainer_bridge.ranks import Passes, Ranks
from trainer_bridge.served_base import read_version_zero
from trainer_bridge.settings import SettingsCheck
from trainer_bridge.shard_reader import ShardReader
from trainer_bridge.sync import SyncClient

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient


class BaseModelSender:
    """Syncs a whole model, with its draft model or MTP head if the engines use one. Its methods are collective."""

    def __init__(
        self,
        client: RolloutClient | None,
        model: Model,
        draft: Model | None,
        transform: Transform | None,
        ranks: Ranks,
        group: dist.ProcessGroup | None,
        force: bool,
    ) -> None:
        self._client, self._ranks, self._grouped = client, ranks, group is not None

        def describe() -> tuple[SyncConfig, Layout, Layout | None, Layout | None, bytes]:
            assert client is not None
            service = service_info(client)
            served = service.model
            if draft is not None and served.draft_layout is None:
                raise InputError("`draft` was given, but the service has no draft model")
            return (
                service.launch.config.sync,
                served.layout,
                served.draft_layout,
                served.mtp_layout,
                served.sharding,
            )

        def attach() -> tuple[SettingsCheck, Mapping[str, int]]:
            assert client is not None
            self.sync_client.attach(service_info(client).controller.coordinator, force)
            return SettingsCheck(client), service_info(client).model.rounded_hashes

        defaults, layout, draft_layout, mtp_layout, sharding = ranks.decide(describe)
        self.sync_client = SyncClient(EngineSharding.decode(sharding), defaults)
        self._settings, self._rounded_hashes = ranks.decide(attach)
        self._model, self._transformed = model, transform is not None
        in_head = held_head(model, layout) if mtp_layout and transform is None else None
        rest = in_head and (lambda name: not in_head(name))
        self.policy = open_source(model, layout, transform=transform, group=group, only=rest)
        self._sources = {"": self.policy}
        self._head: WeightSource | None = None
        """The trainer's MTP head. A snapshot holds it even if the engines do not use it."""
        uses_mtp = draft_layout == mtp_layout
        if draft is not None and draft_layout is not None:
            self._sources[DRAFT_PREFIX] = open_source(draft, draft_layout, group=group)
            if uses_mtp:
                self._head = self._sources[DRAFT_PREFIX]
        if in_head and mtp_layout and self._head is None:
            self._head = open_source(model, mtp_layout, group=group, only=in_head)
            if uses_mtp:
                self._sources[DRAFT_PREFIX] = self._head
        self._reader = ShardReader(self.sync_client.sharding, self._sources, self._ranks)
        self._merge_loss = MergeLossReporter(source.rounding for source in self._sources.values())

    def check(self) -> None:
        for source in self._sources.values():
            source.check()
        if self._reader.sharded and not self._grouped and dist.get_world_size() > 1:
            raise InputError("the model is sharded: pass `group=` and call the bridge on every rank")

    def push(self, options: SyncConfig, step: int | None, began: float) -> SyncReport:
        def send(weights: TrainerWeights) -> SyncReport:
            return self._merge_loss.add_to(self.sync_client.push(weights, options, step, began))

        if (
            isinstance(self._model, nn.Module) or not self._transformed
        ):  # or the folder may be of another model
            self._ranks.gather(lambda: self._settings.check(self._model))
        if self._rounded_hashes:
            self._refuse_rounded()
        return self._reader.run(send)

    def _refuse_rounded(self) -> None:
        """The small tensors are read too, since they may have been cast back to float32."""
        hashes = self._rounded_hashes
        small = set(filter(stays_float32, hashes))

        def check(passes: Passes) -> None:
            for name, _, dtype in self.policy.offered:
                if name in hashes and dtype in ("bfloat16", "float16"):
                    raise rounded_error(name)
            with passes() as tensors:
                for name, tensor in tensors:
                    refuse_rounded(name, tensor, hashes)

        self._ranks.lead(check, lambda: self.policy.tensors_called(small), self.policy.sharded)

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        saved = [self.policy] if self._head is None else [self.policy, self._head]

        def write(passes: Passes) -> None:
            assert self._client is not None
            model, specs = service_info(self._client).model, [spec for each in saved for spec in each.specs]
            lacking = model.layout.lacking(self.policy.specs)
            if self._head is None and model.mtp_layout and model.mtp_layout == model.draft_layout:
                lacking += model.mtp_layout.tensors
            frozen = read_version_zero(self._client, lacking) if lacking else ()
            files = dict(model.files)
            if self._settings.is_overridden:
                files["config.json"] = self._settings.served.encode()
            with passes() as tensors:
                write_snapshot(path, itertools.chain(tensors, frozen), [*specs, *lacking], files)

        def tensors() -> Named:
            for source in saved:
                yield from source.tensors()

        if self._head is not None and self._head not in self._sources.values():
            self._ranks.gather(self._head.check)
        self._ranks.lead(write, tensors, any(source.sharded for source in saved))

    def close(self) -> None:
        self.sync_client.close()
