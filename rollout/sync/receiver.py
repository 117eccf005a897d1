"""The weight-transfer engine inside each vLLM worker: it holds the reserved memory and writes the model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import reloads_directly
from vllm.model_executor.models.utils import StageMissingLayer

from rollout.errors import ConfigError
from rollout.models.layout import DRAFT_PREFIX, Layout, TensorSpec
from rollout.sync import staging
from rollout.sync.buckets import NamedTensors
from rollout.sync.checksum import checksums
from rollout.sync.copier import Copier
from rollout.sync.manifest import BACKEND, SETTINGS
from rollout.sync.transports.channel import indexed
from rollout.sync.transports.member import GroupMember


@dataclass
class Join(WeightTransferInitInfo):
    """The arguments with which a worker joins the sender's group."""

    invitation: dict[str, Any]
    rank: int
    name: str


@dataclass
class Batch(WeightTransferUpdateInfo):
    """Some of the tensors of one weight update."""

    tensors: NamedTensors


class Receiver(WeightTransferEngine):
    """Reserves the memory for syncs, and writes the tensors that arrive into the model.

    vLLM builds it after it loads the model and before it sizes the KV cache.
    """

    init_info_cls, update_info_cls = Join, Batch

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: torch.nn.Module) -> None:
        super().__init__(config, vllm_config, device, model)
        self.policy = model
        self.member: GroupMember | None = None
        self.refusal: str | None = None
        self._copier = Copier(model, device)
        self._planned = False
        sizes = dict(vllm_config.additional_config[SETTINGS])
        self.optional = _loaded(sizes.pop("optional"), vllm_config, model)
        """The tensors that a push may lack. vLLM wants them in every update, because it loaded them at start."""
        self.staging, self.space = self._reserve(**sizes)
        # CUDA loads a kernel at its first use, which can wait on a broadcast that is in flight.
        checksums("mix64", [self.space.buffers[0][:4099], self.space.buffers[0][:4096]])

    def _reserve(self, mode: str, image_bytes: int, buffer_bytes: int) -> tuple[str, staging.Space]:
        device, world = indexed(self.device), get_world_group()
        room = None
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            budget = total * self.vllm_config.cache_config.resolved_gpu_memory_utilization
            room = int(min(free, budget - torch.cuda.memory_allocated(device))) - 2 * buffer_bytes
        rooms = [(room, staging.host_room())] * world.world_size
        if world.world_size > 1:  # all ranks must choose alike
            torch.distributed.all_gather_object(rooms, rooms[0], group=world.cpu_group)
        device_room = None if room is None else min(pair[0] or 0 for pair in rooms)
        try:
            where = staging.choose_staging(mode, image_bytes, device_room, min(pair[1] for pair in rooms))
        except ConfigError as error:  # raised here, it would reach only vLLM's log
            where, self.refusal = "none", str(error)
        image, share = None, (0, 1)
        if where == "host" and world.world_size > 1:
            path = staging.create_shared(image_bytes) if world.rank_in_group == 0 else None
            image = staging.open_shared(world.broadcast_object(path), image_bytes)
            share = world.rank_in_group, world.world_size
        elif where != "none":
            image = staging.allocate(
                image_bytes, device if where == "device" else torch.device("cpu")
            ).zero_()
        return where, staging.Space.reserve(buffer_bytes, device, image, share)

    def init_transfer_engine(self, init_info: Join) -> None:
        self.member = GroupMember(init_info.invitation, init_info.rank, init_info.name, self.device)

    def start_weight_update(self) -> None:
        self._planned = False
        start_reload(self.model)

    def announce(self, specs: Sequence[TensorSpec]) -> None:
        """Declare which tensors the current update brings the policy. Each must stay valid for its whole batch."""
        self._planned = reloads_directly(self.model) and self._copier.prepare(specs)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type == "cuda":  # vLLM waits for the whole device, and so for the next broadcast
            torch.cuda.current_stream(self.device).synchronize()

    @torch.no_grad()
    def receive_weights(self, update_info: Batch) -> None:
        if self._planned:
            self._copier.copy(update_info.tensors)
            return
        tensors = ((name.removeprefix(DRAFT_PREFIX), tensor) for name, tensor in update_info.tensors)
        if not reloads_directly(self.model):  # a layerwise reload holds tensors until their layer is complete
            tensors = ((name, tensor.clone()) for name, tensor in tensors)
        with contextlib.nullcontext() if self.model is self.policy else _sparing(self.policy, self.model):
            self.model.load_weights(tensors)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if self.member is not None:
            self.member.close()


def _loaded(optional: list[Any], vllm_config: Any, model: torch.nn.Module) -> Layout:
    """The optional tensors, or none if vLLM built the model without its towers."""
    multimodal = vllm_config.model_config.multimodal_config
    text_only = multimodal is not None and multimodal.language_model_only
    if text_only and any(isinstance(module, StageMissingLayer) for module in model.modules()):
        return Layout(())
    specs = tuple(TensorSpec(name, tuple(shape), dtype) for name, shape, dtype in optional)
    return Layout(specs, optional=frozenset(spec.name for spec in specs))


@contextlib.contextmanager
def _sparing(policy: torch.nn.Module, draft: torch.nn.Module) -> Iterator[None]:
    """Keep a draft's tensors out of the parameters that it borrows from the policy, such as embeddings."""
    own = set(policy.parameters())
    loaders: dict[Any, Any] = {p: getattr(p, "weight_loader", None) for p in draft.parameters() if p in own}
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


WeightTransferEngineFactory.register_engine(BACKEND, Receiver)
