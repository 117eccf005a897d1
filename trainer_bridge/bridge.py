"""Pushes a trainer's weights to the service."""

from __future__ import annotations

import itertools
import os
import threading
import time
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch.distributed as dist

from rollout.client.client import refuse_sync_under_own_pin, service_info
from rollout.config import SyncConfig, SyncMode
from rollout.errors import InputError
from rollout.models import checkpoint
from rollout.models.fp8 import Fp8
from rollout.models.headers import read_tensors
from rollout.models.layout import DRAFT_PREFIX, Layout, TensorSpec
from rollout.sources import Transform, WeightSource
from rollout.sources.names import held_head
from rollout.sources.quantised import open_source, read_quantised
from rollout.sources.rounding import MergeLossReporter
from rollout.sources.snapshot import write_snapshot
from rollout.sources.unwrap import Model
from rollout.sources.weight import Named
from rollout.types import SyncReport
from rollout.weights.sender import TrainerWeights
from rollout.weights.sharding import EngineSharding
from trainer_bridge.adapter import AdapterSender
from trainer_bridge.ranks import Passes, Ranks
from trainer_bridge.shard_reader import ShardReader
from trainer_bridge.sync import SyncClient

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient


T = TypeVar("T")


class TrainerBridge:
    """A new bridge fences out the one before it.

    `model` and `draft` are each a Module, a mapping of name to tensor or a checkpoint folder, read at every sync.
    An MTP head among the tensors of a Module or a mapping needs no `draft`.

    With `adapter`, `model` is a PEFT model or its folder, and only its LoRA is pushed, under that name. The bridge
    then fences out only the earlier ones of that adapter.
    With `group`, construction, `sync` and `snapshot` are collective, and every rank returns or raises alike.
    Only the group's first rank talks to the service, so the others may pass None for `client`.
    """

    _fences_live_trainer = True

    def __init__(
        self,
        client: RolloutClient | None,
        model: Model,
        *,
        group: dist.ProcessGroup | None = None,
        transform: Transform | None = None,
        draft: Model | None = None,
        adapter: str | None = None,
    ) -> None:
        self._client, self._ranks, self._grouped = client, Ranks(group), group is not None
        self._lock = threading.Lock()
        self._closed = False

        def describe() -> tuple[SyncConfig, Layout, Layout | None, Layout | None, bytes]:
            if client is None:
                raise InputError("the first rank needs a client")
            service = service_info(client)
            if adapter is not None and (transform is not None or draft is not None):
                raise InputError(
                    "an adapter is pushed alone, so `adapter` cannot go with `transform` or `draft`"
                )
            if draft is not None and service.model.draft_layout is None:
                raise InputError("`draft` was given, but the service has no draft model")
            return (
                service.launch.config.sync,
                service.model.layout,
                service.model.draft_layout,
                service.model.mtp_layout,
                service.model.sharding,
            )

        def attach() -> None:
            assert client is not None
            self._sync_client.attach(service_info(client).controller, self._fences_live_trainer)

        self._defaults, layout, draft_layout, mtp_layout, sharding = self._ranks.decide(describe)
        self._adapter: AdapterSender | None = None
        if adapter is not None:
            self._adapter = AdapterSender(
                client, model, adapter, self._ranks, group, self._fences_live_trainer
            )
            return
        self._sync_client = SyncClient(EngineSharding.decode(sharding), self._defaults)
        self._ranks.decide(attach)
        in_head = held_head(model, layout) if mtp_layout and transform is None else None
        rest = in_head and (lambda name: not in_head(name))
        self._policy = open_source(model, layout, transform=transform, group=group, only=rest)
        self._sources = {"": self._policy}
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
        self._reader = ShardReader(self._sync_client.sharding, self._sources, self._ranks)
        self._merge_loss = MergeLossReporter(source.rounding for source in self._sources.values())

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

        def push(weights: TrainerWeights) -> SyncReport:
            return self._merge_loss.add_to(self._sync_client.push(weights, options, step, began))

        def check() -> None:
            self._check()
            if self._client is not None:
                refuse_sync_under_own_pin(self._client)

        with self._lock:
            self._ranks.gather(check)
            if self._adapter:
                return self._adapter.push(options.clear_cache, step, began)
            return self._reader.run(push)

    def snapshot(self, path: str | os.PathLike[str]) -> None:
        """Write the model's present weights, as an engine would get them, to a checkpoint folder.

        It loads in transformers, serves as a service's `model`, and is what `audit` needs for a version.
        Parts that the trainer lacks, such as a vision tower or an MTP head that the engines use,
        are copied from the service's checkpoint. With `adapter` it is the adapter alone, as PEFT saves one.
        """
        if self._adapter:
            with self._lock:
                self._ranks.gather(self._check)
                return self._adapter.snapshot(path)

        saved = [self._policy] if self._head is None else [self._policy, self._head]

        def write(passes: Passes) -> None:
            assert self._client is not None
            model, specs = service_info(self._client).model, [spec for each in saved for spec in each.specs]
            lacking = model.layout.lacking(self._policy.specs)
            if self._head is None and model.mtp_layout and model.mtp_layout == model.draft_layout:
                lacking += model.mtp_layout.tensors
            frozen = _from_checkpoint(self._client, lacking) if lacking else ()
            with passes() as tensors:
                write_snapshot(path, itertools.chain(tensors, frozen), [*specs, *lacking], model.files)

        def tensors() -> Named:
            for source in saved:
                yield from source.tensors()

        def check() -> None:
            self._check()
            if self._head is not None and self._head not in self._sources.values():
                self._head.check()

        with self._lock:
            self._ranks.gather(check)
            self._ranks.lead(write, tensors, any(source.sharded for source in saved))
        return None

    def close(self) -> None:
        """Wait until the kept copy is written, and leave the process groups. The service goes on."""
        with self._lock:
            self._closed = True
            (self._adapter or self._sync_client).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self) -> None:
        if self._closed:
            raise InputError("this bridge is closed")
        if self._adapter:
            return
        for source in self._sources.values():
            source.check()
        if self._reader.sharded and not self._grouped and dist.get_world_size() > 1:
            raise InputError("the model is sharded: pass `group=` and call the bridge on every rank")


def _from_checkpoint(client: RolloutClient, specs: list[TensorSpec]) -> Named:
    folder = checkpoint.locate_policy(config := service_info(client).launch.config)
    if checkpoint.fingerprint(folder) != service_info(client).model.fingerprint:
        raise InputError(f"a snapshot needs {specs[0].name} from version 0, which {folder} no longer holds")
    scheme, stored = service_info(client).model.layout.fp8, Fp8.of_config(checkpoint.read_config(config))
    return read_tensors(str(folder), specs) if stored or not scheme else read_quantised(folder, specs, scheme)
