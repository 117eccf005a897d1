"""The weight-transfer engine inside each vLLM worker: it reserves the memory for syncs, and loads the model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_world_group
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly
from vllm.model_executor.models.utils import StageMissingLayer

from rollout.engine.worker.load_plan import LoadPlan
from rollout.engine.worker.read_back import ReadBack
from rollout.errors import ConfigError
from rollout.models.headers import read_tensors
from rollout.models.layout import DRAFT_PREFIX, TensorSpec
from rollout.models.wrappers import BaseLayers
from rollout.protocol.manifest import BACKEND, SETTINGS
from rollout.weights import buffers
from rollout.weights.placement import Placement
from rollout.weights.plan import buffer_size
from rollout.weights.receiver import WeightReceiver
from rollout.weights.sharding import EngineSharding, Sums
from rollout.weights.table import warm_up
from rollout.weights.tensors import NamedTensors
from rollout.weights.transports.group import indexed
from scheduler_ext.protocol import ROUTING
from scheduler_ext.worker.experts import RouterReader

T = TypeVar("T")


@dataclass
class InitInfo(WeightTransferInitInfo):
    """The arguments with which a worker joins the senders' group."""

    invitation: dict[str, Any]
    receiver: int
    paced: bool
    blocked_s: float


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    """Whole tensors for the model's own `load_weights`."""

    tensors: NamedTensors


class VllmTransferEngine(WeightTransferEngine):
    """Our weight-transfer engine, in each of vLLM's workers.

    vLLM builds it after it loads the model, and before it sizes the KV cache.
    """

    init_info_cls, update_info_cls = InitInfo, UpdateInfo

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: torch.nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        self.base_layers = BaseLayers(model)
        """Loads see the model without its LoRA layers, which change the parameters' names."""
        with self.base_layers.alone():
            self._prepare(vllm_config, device, model)

    def _prepare(self, vllm_config: Any, device: torch.device, model: torch.nn.Module) -> None:
        settings, device, rank = (
            vllm_config.additional_config[SETTINGS],
            indexed(device),
            get_world_group().rank,
        )
        specs = [TensorSpec(name, tuple(shape), dtype) for name, shape, dtype in settings["specs"]]
        self.policy = model
        self.refusal: str | None = None
        self._reloading = False
        self.from_checkpoint = False
        """The next update brings whole tensors for `load_weights`, and does not write to the placement."""
        self.plan = LoadPlan(model, specs)
        with set_current_vllm_config(vllm_config):
            self.plan.rehearse(self.model_config, device)
            if self.plan.spoiled:
                self._reload_checkpoint()
        if self.model_config.quantization and (name := self.plan.misquantised()):
            self.refusal = f"vLLM's model and the checkpoint disagree on whether {name} is in FP8"
        self.has_draft = get_pp_group().is_last_rank
        """The earlier stages of a pipeline never do."""
        wanted = {
            n: boxes
            for n, boxes in self.plan.wanted().items()
            if self.has_draft or not n.startswith(DRAFT_PREFIX)
        }
        sharding = EngineSharding.divide(specs, _from_all_ranks(wanted))
        self.optional = frozenset(sharding.index[name] for name in settings["optional"] if self._has_towers())
        """The tensors that a push may lack. vLLM wants them in every update, because it loaded them at start."""
        self.plan.accept(sharding.boxes[rank])
        placement = Placement(
            sharding,
            rank,
            device,
            self.plan.live,
            self.parallel_config.local_world_size,
            self.plan.interleaved,
        )
        self.staging = self._choose_staging(settings["mode"], settings["bucket_bytes"], sharding, device)
        self.reserve_space = functools.partial(
            buffers.Space.reserve,
            self.staging,
            buffers.staging_bytes(sharding, rank),
            settings["bucket_bytes"],
            device,
        )
        self.receiver = WeightReceiver(placement, self.reserve_space(), f"rank {rank}")
        warm_up(device)
        self.towers = self.optional if settings["images"] else frozenset()
        skipped = set(() if self.towers else settings["optional"])
        self._served = [s for s in specs if s.name not in skipped and not s.name.startswith(DRAFT_PREFIX)]
        """The tensors that a sample can pass through, which read-back covers."""
        self._checkpoint_sums = placement.expect(read_tensors(self.model_config.model, self._served))
        self.fill_host_copy()
        covered = frozenset(sharding.index[spec.name] for spec in self._served)
        self.read_back = ReadBack(model, self.plan, placement, covered)
        routers = (
            RouterReader.bind(vllm_config, model) if vllm_config.additional_config.get(ROUTING) else None
        )
        self.routers = routers if all(_from_all_ranks(routers is not None)) else None
        """It is for the `InputRecorder`, which comes too late to make it."""

    def expected_sums(self, version: int) -> Sums | None:
        """The checksums that the model must have. A tower that was not pushed has the checkpoint's."""
        placement = self.receiver.placement
        if not version:
            return self._checkpoint_sums
        if placement.sums is None or not (original := self.towers - placement.pushed):
            return placement.sums
        return np.where(
            [target_slice.tensor in original for target_slice in placement.target_slices],
            self._checkpoint_sums,
            placement.sums,
        )

    def fill_host_copy(self) -> None:
        """Put version 0 in the host copy, which vLLM's own loader does not pass through."""
        placement = self.receiver.placement
        held = {
            placement.sharding.specs[index]
            for index in placement.via_host
            if placement.sharding.boxes[placement.rank][index]
        }
        specs = [spec for spec in self._served if spec in held]
        placement.write_tensors(read_tensors(self.vllm_config.model_config.model, specs))

    def _reload_checkpoint(self) -> None:
        loader = get_model_loader(self.vllm_config.load_config)
        self.from_checkpoint = True
        self.start_weight_update()
        self.receive_weights(UpdateInfo(loader.get_all_weights(self.model_config, self.model)))
        self.finish_weight_update()
        self.from_checkpoint = False

    def _has_towers(self) -> bool:
        multimodal = self.model_config.multimodal_config
        text_only = multimodal is not None and multimodal.language_model_only
        return not (
            text_only and any(isinstance(module, StageMissingLayer) for module in self.model.modules())
        )

    def _choose_staging(
        self, mode: str, bucket_bytes: int, sharding: EngineSharding, device: torch.device
    ) -> buffers.Staging:
        """All ranks choose alike."""
        nbytes, room = max(buffers.staging_bytes(sharding, rank) for rank in range(sharding.ranks)), None
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            budget = total * self.vllm_config.cache_config.resolved_gpu_memory_utilization
            room = int(min(free, budget - torch.cuda.memory_allocated(device))) - 2 * buffer_size(
                bucket_bytes
            )
        on_devices, on_hosts = zip(
            *_from_all_ranks((room, buffers.host_room() // self.parallel_config.local_world_size)),
            strict=True,
        )
        try:
            return buffers.choose_staging(
                mode, nbytes, None if room is None else min(on_devices), min(on_hosts)
            )
        except ConfigError as error:  # raised here, it would reach only vLLM's log
            self.refusal = str(error)
            return "none"

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self.receiver.join(init_info.invitation, init_info.receiver, init_info.paced, init_info.blocked_s)

    def start_weight_update(self) -> None:
        """vLLM's reload walks the model a dozen times, which takes as long as a copy, so it starts only if needed."""
        self._reloading = False
        if self.model is not self.policy or not self.plan.runs_as_loaded:
            self._start_reload()

    def _start_reload(self) -> None:
        if not self._reloading:
            with self._keeping_layout():
                start_reload(self.model)
            self._reloading = True

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        buffers.drain(self.device)  # vLLM's own version waits for the whole device

    @torch.no_grad()
    def receive_weights(self, update_info: UpdateInfo) -> None:
        self._start_reload()
        tensors = ((name.removeprefix(DRAFT_PREFIX), tensor) for name, tensor in update_info.tensors)
        if not reloads_directly(self.model):  # a layerwise reload holds tensors until their layer is complete
            tensors = ((name, tensor.clone()) for name, tensor in tensors)
        with contextlib.nullcontext() if self.model is self.policy else _sparing(self.policy, self.model):
            self.model.load_weights(tensors)

    def finish_weight_update(self) -> None:
        if self._reloading:
            with self._keeping_layout():
                finish_reload(self.model, self.model_config, self.device)

    def _keeping_layout(self) -> contextlib.AbstractContextManager[None]:
        pushed = self.model is self.policy and not self.from_checkpoint
        return self.plan.keeping_layout() if pushed else contextlib.nullcontext()

    def shutdown(self) -> None:
        if self.receiver.endpoint is not None:
            self.receiver.endpoint.close()


def _from_all_ranks(value: T) -> Sequence[T]:
    world = get_world_group()
    values = [value] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=world.cpu_group)
    return values


@contextlib.contextmanager
def _sparing(policy: torch.nn.Module, draft: torch.nn.Module) -> Iterator[None]:
    """Keep a draft's tensors out of the parameters that it borrows from the policy, such as embeddings."""
    own = set(policy.parameters())
    borrowed = {name: p for name, p in draft.named_parameters(remove_duplicate=False) if p in own}
    for name in borrowed:  # or vLLM misses them in an update that brings the head alone
        mark_loaded(draft, name)
    loaders: dict[Any, Any] = {p: getattr(p, "weight_loader", None) for p in borrowed.values()}
    for parameter in loaders:
        parameter.weight_loader = lambda *args, **kwargs: None
    try:
        yield
    finally:
        for parameter, loader in loaders.items():
            if loader is None:
                del parameter.weight_loader
            else:
                parameter.weight_loader = loader


WeightTransferEngineFactory.register_engine(BACKEND, VllmTransferEngine)
