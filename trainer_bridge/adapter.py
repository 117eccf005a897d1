"""The trainer's side of an adapter's push, for a `TrainerBridge` that has `adapter=`."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import time
import uuid
from dataclasses import replace
from typing import TYPE_CHECKING

import ray
import torch.distributed as dist
from torch import nn

from rollout.client.client import service_info
from rollout.config import SyncConfig
from rollout.controller.coordinator import SyncCoordinator
from rollout.controller.liveness import this_process
from rollout.errors import InputError, RolloutError, WeightsError
from rollout.protocol.messages import AdapterRequest
from rollout.sampling import Sampling
from rollout.sources.lockstep import Lockstep, widest_mesh
from rollout.sources.lora import Factors, Lora, LoraFolder, open_lora
from rollout.sources.lora_packer import Packer
from rollout.sources.snapshot import Label, write_adapter
from rollout.types import SyncReport
from rollout.weights.adapter_format import digest_of, join_digests
from trainer_bridge.ranks import Ranks
from trainer_bridge.served_base import BaseCheck
from trainer_bridge.settings import SettingsCheck
from trainer_bridge.sync import as_label

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient

log = logging.getLogger("rollout.bridge")


class AdapterSender:
    """Syncs one adapter. Its methods are collective: the ranks gather the factors, and the first one sends them."""

    def __init__(
        self,
        client: RolloutClient | None,
        model: object,
        name: str,
        ranks: Ranks,
        group: dist.ProcessGroup | None,
        force: bool,
    ) -> None:
        self._name, self._ranks, self._group = name, ranks, group
        self._id, self._count = uuid.uuid4().hex[:12], itertools.count()
        self._model, self._source = model, open_lora(model, name)
        self._last: dict[str, Label] = {}
        """The last push, by the adapter's own digest."""
        # Only the first rank reads a folder's base.
        self._base = BaseCheck(client, ranks, group) if isinstance(model, nn.Module) else BaseCheck(client)

        def attach() -> SettingsCheck:
            assert client is not None
            if not isinstance(name, str) or Sampling(adapter=name).adapter != name:
                raise InputError(f"`adapter` must be a name, not {name!r:.80}")
            self._service = service_info(client)
            self._packer = adapter_packer(client)
            self._coordinator = self._service.controller.coordinator
            self._coordinator.call(SyncCoordinator.attach, self._id, name, this_process(), force)
            return SettingsCheck(client)

        self._settings = ranks.decide(attach)

    def check(self) -> None:
        """An adapter is checked as it is read."""

    def push(self, options: SyncConfig, step: int | None, began: float) -> SyncReport:
        lora, clear_cache = self._gather(), options.clear_cache
        self._ranks.decide(lambda: self._packer.check(lora))
        self._check_base()

        def send() -> SyncReport:
            data = self._packer.pack(lora)
            key = f"{self._id}-{next(self._count)}"
            request = AdapterRequest(self._name, key, digest_of(data), clear_cache, as_label(step))
            stored, sealed = ray.put(data), time.perf_counter()
            while (
                pushed := self._coordinator.call(SyncCoordinator.push_adapter, self._id, request, stored)
            ) is None:
                pass  # the version is pinned
            self._last = {request.digest: Label(pushed.version, request.step, pushed.digest)}
            outcome, total_s = pushed.outcome, time.perf_counter() - began
            log.info(
                "sync of adapter %r to version %d (step %s) in %.3f s, %d tokens to recompute",
                *(self._name, pushed.version, step, total_s, outcome.recomputed_tokens),
            )
            report = SyncReport(
                version=pushed.version,
                mode="staged",
                transport="ray",
                paused_s=outcome.paused_s,
                total_s=total_s,
                nbytes=self._packer.nbytes,
                digest=pushed.digest,
                phases={"seal": sealed - began} | outcome.phases,
                clear_cache=clear_cache,
                step=step,
                lost_engines=tuple(outcome.lost_engines),
                recomputed_tokens=outcome.recomputed_tokens,
                sent_bytes=len(data),
                adapter=self._name,
            )
            self._coordinator.start(SyncCoordinator.record_sync, replace(report, step=request.step))
            return report

        return self._ranks.decide(send)

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        lora = self._gather()

        def write() -> None:
            self._packer.check(lora)
            try:
                own = digest_of(self._packer.pack(lora))
            except WeightsError as error:
                raise WeightsError(error.cause, phase="snapshot") from None
            label = self._last.get(own, Label(digest=join_digests("", own)))
            write_adapter(path, lora, self._service.model.dtype, self._service.launch.config.model, label)

        self._ranks.decide(write)

    def close(self) -> None:
        """Wait for the kept copy. A controller that is gone is not waited for."""
        if self._ranks.rank == 0:
            with contextlib.suppress(RolloutError):
                self._coordinator.call(SyncCoordinator.detach, self._id, self._name)

    def _check_base(self) -> None:
        """The adapter travels alone, so the rest of the trainer's forward pass must be the engines' already."""
        if isinstance(folder := self._source, LoraFolder):
            self._ranks.decide(lambda: self._base.check_folder(folder))
        elif isinstance(model := self._model, nn.Module):
            self._ranks.gather(lambda: self._settings.check(model))
            self._base.check_model(model)

    def _gather(self) -> Lora:
        lora: Lora = {}
        self._ranks.gather(lambda: lora.update(self._source.read()))
        factors = [factor for down, up, _ in lora.values() for factor in (down, up)]
        if (mesh := widest_mesh(factors)) is None:
            return lora
        if self._group is None and dist.get_world_size() > 1:
            raise InputError("the model is sharded: pass `group=` and call the bridge on every rank")
        whole = iter(Lockstep(mesh, self._group).gather(factors))
        return {name: Factors(next(whole), next(whole), each.scale) for name, each in lora.items()}


def adapter_packer(client: RolloutClient) -> Packer:
    """One that refuses what the service's engines could not serve."""
    service = service_info(client)
    if (lora := service.launch.config.lora) is None:
        raise InputError("`adapter` was given, but the service takes no adapters: set `lora` in its config")
    model = service.model
    return Packer(model.layout, model.dtype, lora.max_rank, frozenset(model.adaptable))
