"""One sync of a checkpoint folder, for `rollout push`. It spares a live trainer, which a new bridge does not."""

from __future__ import annotations

from pathlib import Path

import torch

from rollout.client.client import RolloutClient, service_info
from rollout.errors import InputError, ServiceError, SyncError, WeightsError
from rollout.models.float32 import refuse_rounded
from rollout.sources import WeightSource
from rollout.sources.lora import LoraFolder
from rollout.sources.quantised import open_source
from rollout.types import SyncReport
from rollout.weights.tensors import finite
from trainer_bridge.adapter import adapter_packer
from trainer_bridge.bridge import TrainerBridge
from trainer_bridge.served_base import BaseCheck
from trainer_bridge.settings import SettingsCheck


class _DeferentialBridge(TrainerBridge):
    """A bridge whose construction raises a `SyncError` where it would fence out a live trainer."""

    _fences_live_trainer = False


def push_folder(
    client: RolloutClient, folder: Path, step: int | None, force: bool, adapter: str | None = None
) -> SyncReport:
    """Making a bridge is what fences a trainer out, so everything that could refuse the folder comes first."""
    service = service_info(client)
    source = None
    if adapter is not None:
        adapter_packer(client).pack(LoraFolder(folder).read())
        BaseCheck(client).check_folder(LoraFolder(folder))
    elif (transport := service.launch.config.sync.transport) in ("nccl", "ipc"):
        raise InputError(
            f"a folder is sent from host memory, which sync.transport {transport!r} rules out; use 'auto'"
        )
    else:
        source = open_source(folder, service.model.layout)
        source.check()
        SettingsCheck(client).check(folder)
        for name, tensor in source.tensors_called(service.model.rounded_hashes):
            refuse_rounded(name, tensor, service.model.rounded_hashes)
    bridge: TrainerBridge
    try:
        bridge = _DeferentialBridge(client, folder, adapter=adapter)
    except SyncError as refusal:
        if not force:
            raise ServiceError(
                f"a live trainer ({refusal.peer}) has a bridge to {service.controller.name!r}, and a push would "
                "fence it out, so that its syncs fail; stop it first, or give --force"
            ) from None
        if source is not None:
            _check_values(source)
        bridge = TrainerBridge(client, folder, adapter=adapter)
    with bridge:
        return bridge.sync(step)


def _check_values(source: WeightSource) -> None:
    """Read the whole folder, for the faults that its headers do not show. The pass itself checks a tied head."""
    for spec, (_, tensor) in zip(source.specs, source.tensors(), strict=True):
        if not finite(tensor.to(getattr(torch, spec.dtype))):
            raise WeightsError(f"{spec.name} holds a NaN or an infinity as {spec.dtype}")
