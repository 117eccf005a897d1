"""Pushes a trainer's weights to the service."""

from __future__ import annotations

import os
import threading
import time
from typing import TYPE_CHECKING, Any, Self

import torch.distributed as dist
from torch import nn

from rollout.client.client import refuse_sync_under_own_pin, service_info
from rollout.config import SyncConfig, SyncMode
from rollout.errors import InputError
from rollout.sources import Transform
from rollout.sources.export import Export
from rollout.sources.unwrap import Model
from rollout.types import SyncReport
from trainer_bridge.adapter import AdapterSender
from trainer_bridge.base_model import BaseModelSender, ModelSender
from trainer_bridge.export import ExportSender
from trainer_bridge.ranks import Ranks

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient


class TrainerBridge:
    """Sends a trainer's weights to the engines. Only the newest bridge may sync.

    `model` and `draft` are each a Module, a mapping of name to tensor or a checkpoint folder, read at every sync.
    `model` may also be an export: a function that returns an iterator of `(name, tensor)`, which each rank calls
    once for each sync. An MTP head among the tensors of a Module, a mapping or an export needs no `draft`.

    With `adapter`, `model` is a PEFT model or its folder, and only its LoRA is pushed, under that name. The bridge
    then fences out only the earlier ones of that adapter.
    With `group`, construction, `sync` and `snapshot` are collective, and every rank returns or raises alike.
    Only the group's first rank talks to the service, so the others may pass None for `client`.
    """

    _fences_live_trainer = True

    def __init__(
        self,
        client: RolloutClient | None,
        model: Model | Export,
        *,
        group: dist.ProcessGroup | None = None,
        transform: Transform | None = None,
        draft: Model | None = None,
        adapter: str | None = None,
    ) -> None:
        self._client, self._ranks = client, Ranks(group)
        self._lock = threading.Lock()
        self._closed = False

        def defaults() -> SyncConfig:
            if client is None:
                raise InputError("the first rank needs a client")
            if adapter is not None and (transform is not None or draft is not None):
                raise InputError(
                    "an adapter is pushed alone, so `adapter` cannot go with `transform` or `draft`"
                )
            return service_info(client).launch.config.sync

        self._defaults, force = self._ranks.decide(defaults), self._fences_live_trainer
        self._target: BaseModelSender | AdapterSender
        if adapter is None:
            kind = ExportSender if callable(model) and not isinstance(model, nn.Module) else ModelSender
            self._target = kind(client, model, draft, transform, self._ranks, group, force)
        else:
            self._target = AdapterSender(client, model, adapter, self._ranks, group, force)

    def sync(
        self,
        step: int | None = None,
        *,
        mode: SyncMode | None = None,
        clear_cache: bool | None = None,
        rolling: bool | None = None,
        delta: bool | None = None,
    ) -> SyncReport:
        """Make the model's present weights the next version. Running requests carry on under it.

        `step` only labels the report and the status. The keywords override the service's `sync` settings for this call.
        It waits while a client pins the version. On a `SyncError` the version is unchanged.
        Do not change the weights until the call returns.
        """
        began = time.perf_counter()
        given = {"mode": mode, "clear_cache": clear_cache, "rolling": rolling, "delta": delta}
        settings: dict[str, Any] = self._defaults.model_dump() | {
            key: value for key, value in given.items() if value is not None
        }
        if mode == "direct" and rolling is None:
            settings["rolling"] = False
        options = SyncConfig(**settings)

        def check() -> None:
            self._check()
            if self._client is not None:
                refuse_sync_under_own_pin(self._client)

        with self._lock:
            self._ranks.gather(check)
            return self._target.push(options, step, began)

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the model's present weights, as an engine would get them, to a checkpoint folder.

        It loads in transformers, serves as a service's `model`, and is what `audit` needs for a version.
        Parts that the trainer lacks, such as a vision tower or an MTP head that the engines use,
        are copied from the service's checkpoint. With `adapter` it is the adapter alone, as PEFT saves one.
        Its `rollout_snapshot.json` has their digest, and the last sync's version and step if that sent the same.
        """
        with self._lock:
            self._ranks.gather(self._check)
            self._target.snapshot(path)

    def close(self) -> None:
        """Wait until the kept copy is written, and leave the process groups. The service goes on."""
        with self._lock:
            self._closed = True
            self._target.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self) -> None:
        if self._closed:
            raise InputError("this bridge is closed")
        self._target.check()
