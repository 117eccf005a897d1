"""The trainer's side of the base model's syncs and snapshots, for a `TrainerBridge` without `adapter=`."""

from __future__ import annotations

import abc
import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from rollout.client.client import service_info
from rollout.config import SyncConfig
from rollout.errors import InputError
from rollout.models.float32 import refuse_rounded, rounded_error
from rollout.models.headers import stays_float32
from rollout.models.layout import DRAFT_PREFIX, Layout
from rollout.protocol.manifest import WeightManifest
from rollout.sources import Transform, WeightSource
from rollout.sources.names import held_head
from rollout.sources.quantised import open_source
from rollout.sources.rounding import MergeLossReporter
from rollout.sources.snapshot import Checksums, Label, write_snapshot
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


class BaseModelSender(abc.ABC):
    """Syncs a whole model, with its draft model or MTP head if the engines use one. Its methods are collective."""

    def __init__(
        self,
        client: RolloutClient | None,
        model: Any,
        draft: Model | None,
        transform: Transform | None,
        ranks: Ranks,
        group: dist.ProcessGroup | None,
        force: bool,
    ) -> None:
        self._client, self._ranks, self._group = client, ranks, group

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

        defaults, self._layout, draft_layout, self._mtp_layout, sharding = ranks.decide(describe)
        self.sync_client = SyncClient(EngineSharding.decode(sharding), defaults)
        self._settings, self._rounded_hashes = ranks.decide(attach)
        self._timeout_s = defaults.timeout_s
        self._uses_mtp = draft_layout is not None and draft_layout == self._mtp_layout
        self._draft: WeightSource | None = None
        if draft is not None and draft_layout is not None:
            self._draft = open_source(draft, draft_layout, group=group)
        self._open(model, transform)

    @abc.abstractmethod
    def _open(self, model: Any, transform: Transform | None) -> None: ...

    @abc.abstractmethod
    def check(self) -> None:
        """Refuse what can be seen to be wrong before a pass. It does not communicate."""

    @abc.abstractmethod
    def push(self, options: SyncConfig, step: int | None, began: float) -> SyncReport: ...

    @abc.abstractmethod
    def snapshot(self, path: str | os.PathLike[str]) -> None: ...

    def close(self) -> None:
        self.sync_client.close()

    def _require_group(self) -> None:
        if self._group is None and dist.get_world_size() > 1:
            raise InputError("the model is sharded: pass `group=` and call the bridge on every rank")

    def _write_snapshot(self, path: str | os.PathLike[str], passes: Passes) -> None:
        """On the first rank. What the pass lacks of the tensors that the engines use comes from version 0."""
        assert self._client is not None
        client, head = self._client, self._mtp_layout.tensors if self._mtp_layout else ()

        def filled(tensors: Named) -> Named:
            unseen = {spec.name: spec for spec in (*self._layout.tensors, *(head if self._uses_mtp else ()))}
            for name, tensor in tensors:
                unseen.pop(name, None)
                yield name, tensor
            if unseen:
                yield from read_version_zero(client, list(unseen.values()))

        files = dict(service_info(client).model.files)
        if self._settings.is_overridden:
            files["config.json"] = self._settings.served.encode()
        specs, optional = [*self._layout.tensors, *head], frozenset(spec.name for spec in head)
        with passes() as tensors:
            write_snapshot(path, filled(tensors), specs, files, optional=optional, label=self._label)

    def _label(self, sums: Checksums) -> Label:
        """The weights have the last sync's version only if no bit of them has changed since."""
        served = {spec: sums[spec] for spec in self._layout.tensors}
        text = {spec: value for spec, value in served.items() if spec.name not in self._layout.optional}
        version = step = None
        if self.sync_client.last is not None:
            sent = dict(zip((manifest := self.sync_client.last[0]).specs, manifest.checksums, strict=True))
            if all(sent.get(spec, value) == value for spec, value in served.items()):
                _, version, step = self.sync_client.last
        image_digest = WeightManifest.of(served).digest if len(text) < len(served) else None
        return Label(version, step, WeightManifest.of(text).digest, image_digest)


class ModelSender(BaseModelSender):
    """Syncs from a Module, a mapping or a folder, which can be read in any order and more than once."""

    def _open(self, model: Model, transform: Transform | None) -> None:
        layout, mtp_layout, group = self._layout, self._mtp_layout, self._group
        self._model, self._transformed = model, transform is not None
        in_head = held_head(model, layout) if mtp_layout and transform is None else None
        rest = in_head and (lambda name: not in_head(name))
        self.policy = open_source(model, layout, transform=transform, group=group, only=rest)
        self._sources = {"": self.policy}
        self._head = self._draft if self._uses_mtp else None
        """The trainer's MTP head. A snapshot holds it even if the engines do not use it."""
        if self._draft is not None:
            self._sources[DRAFT_PREFIX] = self._draft
        if in_head and mtp_layout and self._head is None:
            self._head = open_source(model, mtp_layout, group=group, only=in_head)
            if self._uses_mtp:
                self._sources[DRAFT_PREFIX] = self._head
        self._reader = ShardReader(self.sync_client.sharding, self._sources, self._ranks)
        self._merge_loss = MergeLossReporter(source.rounding for source in self._sources.values())

    def check(self) -> None:
        for source in self._sources.values():
            source.check()
        if self._reader.sharded:
            self._require_group()

    def push(self, options: SyncConfig, step: int | None, began: float) -> SyncReport:
        def send(weights: TrainerWeights) -> SyncReport:
            report = self.sync_client.push(weights, options, step, began)
            if not weights.views:  # or nothing was merged
                return weights.rank_group.decide(lambda: self._merge_loss.add_to(report))
            return report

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

        def tensors() -> Named:
            for source in saved:
                yield from source.tensors()

        if self._head is not None and self._head not in self._sources.values():
            self._ranks.gather(self._head.check)
        sharded = any(source.sharded for source in saved)
        self._ranks.lead(functools.partial(self._write_snapshot, path), tensors, sharded)
