"""The trainer's side of syncs and snapshots from an export, which gives its tensors once, in an order of its own."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import deque
from collections.abc import Generator, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.config import SyncConfig
from rollout.errors import WeightsError
from rollout.models.layout import DRAFT_PREFIX, TensorSpec
from rollout.sources import Transform
from rollout.sources.export import Export, ExportConverter
from rollout.sources.weight import Named
from rollout.types import SyncReport
from rollout.weights.buffers import HOST
from rollout.weights.sender import EvenShares, TrainerWeights
from rollout.weights.transports.group import device_uuid
from trainer_bridge.base_model import BaseModelSender
from trainer_bridge.export_pass import read_export
from trainer_bridge.ranks import read_to_end


class ExportSender(BaseModelSender):
    """Syncs from an export. Every rank has every tensor, so each sends an even share.

    A transfer is planned for an order of tensors. So the first sync reads a rank's share into host memory before it
    sends any, and later ones hold there only what comes before its turn.
    """

    def _open(self, model: Export, transform: Transform | None) -> None:
        self._export = model
        self._converter = ExportConverter(self._layout, self._mtp_layout, transform, self._rounded_hashes)
        self._shares = EvenShares(self.sync_client.sharding, self._ranks.size)
        self._specs: dict[str, TensorSpec] = {}
        """Those of the last sync, in its order, if it succeeded."""
        self._early: dict[str, Tensor] = {}
        """This rank's shares of the tensors that have come before their turn."""
        self._device = HOST

    def check(self) -> None:
        """An export is checked as it is read."""
        if self._draft is not None:
            self._draft.check()
            if self._draft.sharded:
                self._require_group()

    def push(self, options: SyncConfig, step: int | None, began: float) -> SyncReport:
        gathers = dist.is_initialized() and dist.get_world_size() > 1
        tensors = self._to_sync()

        @contextlib.contextmanager
        def open_pass() -> Iterator[Iterator[Tensor]]:
            with read_to_end(tensors) if gathers else contextlib.nullcontext():
                yield self._in_turn(tensors)

        def read_ahead() -> None:
            with open_pass():
                for name, block in self._shares.cut(self._noting_order(tensors), self._ranks.rank):
                    self._hold(name, block)

        try:
            if not self._specs:
                self._ranks.gather(read_ahead)
                self._divide()
            weights = TrainerWeights(
                *(self._ranks, list(self._specs.values()), self._source_slices, self._uuids, self._device),
                open_pass,
                views=False,
                gathers=gathers,
                once=True,
            )
            return self.sync_client.push(weights, options, step, began)
        except BaseException:
            self._specs = {}
            raise
        finally:
            self._early = {}
            tensors.close()

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        head = self._draft if self._uses_mtp else None

        def tensors() -> Named:
            for name, tensor in self._exported():
                if head is None or not self._converter.is_head(name):
                    yield name, tensor
            if head is not None:
                yield from head.tensors()

        self._ranks.lead(functools.partial(self._write_snapshot, path), tensors, sharded=True)

    def _exported(self) -> Named:
        with read_export(self._export, self._ranks, len(self._layout.tensors), self._timeout_s) as exported:
            yield from self._converter.convert(exported)

    def _to_sync(self) -> Generator[tuple[str, Tensor], None, None]:
        for name, tensor in self._exported():
            if not self._converter.is_head(name):
                yield name, tensor
            elif self._uses_mtp and self._draft is None:
                yield DRAFT_PREFIX + name, tensor
        if self._draft is not None:
            yield from ((DRAFT_PREFIX + name, tensor) for name, tensor in self._draft.tensors())

    def _noting_order(self, tensors: Named) -> Named:
        """The weights travel from the device of the largest tensor."""
        sharding, largest = self.sync_client.sharding, -1
        for name, tensor in tensors:
            self._specs[name] = sharding.specs[sharding.index[name]]
            if tensor.numel() > largest:
                largest, self._device = tensor.numel(), tensor.device
            yield name, tensor

    def _divide(self) -> None:
        facts = self._ranks.gather(
            lambda: (self._shares.source_slices(self._specs, self._ranks.rank), device_uuid(self._device))
        )
        self._source_slices = [source_slices for source_slices, _ in facts]
        self._uuids = [uuid for _, uuid in facts]

    def _in_turn(self, tensors: Named) -> Iterator[Tensor]:
        """A matrix for each of this rank's source slices."""

        def known() -> Named:
            for name, tensor in tensors:
                if name not in self._specs:
                    raise WeightsError(f"{name} was not in the last sync's export. The next sync may have it")
                yield name, tensor

        blocks, specs = self._shares.cut(known(), self._ranks.rank), self.sync_client.sharding.specs
        for source_slice in self._source_slices[self._ranks.rank]:
            if (wanted := specs[source_slice.tensor].name) in self._early:
                yield self._early.pop(wanted)
                continue
            for name, block in blocks:
                if name == wanted:
                    yield block
                    break
                self._hold(name, block)
            else:
                raise WeightsError(f"missing tensors: {wanted}, which the last sync's export had")
        deque(blocks, maxlen=0)  # a fault may show only at the end

    def _hold(self, name: str, block: Tensor) -> None:
        self._early[name] = block.to(HOST, getattr(torch, self._specs[name].dtype), copy=True)
