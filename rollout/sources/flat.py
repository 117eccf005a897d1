"""The weights of DeepSpeed ZeRO-3 and FSDP1, which flatten their parameters and give each rank an equal slice."""

from __future__ import annotations

import functools
import math
import sys
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from rollout.errors import WeightsError
from rollout.weights.sharding import Box, Shape, extent, whole


class FlatShard(Tensor):
    """Stands for a weight, with its shape and dtype, as a DTensor does. No operation runs on it.

    The weight begins at `offset` in a flat buffer, of which each rank of the mesh has one equal `shard`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    shard: Tensor
    offset: int
    device_mesh: DeviceMesh

    @staticmethod
    def __new__(cls: Any, shard: Tensor, offset: int, shape: Shape, mesh: DeviceMesh) -> FlatShard:
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=shard.dtype, device=shard.device)
        made.shard, made.offset, made.device_mesh = shard.detach(), offset, mesh
        return made

    @classmethod
    def __torch_dispatch__(cls, operation: Any, *_: Any) -> Any:
        raise WeightsError(f"{operation} needs a whole weight, and this one is partitioned among the ranks")

    def detach(self) -> FlatShard:
        return self

    def to_local(self) -> Tensor:
        """This rank's elements, flat."""
        rank = self.device_mesh.get_local_rank()
        start, stop = self._span(rank)
        first = self.offset + start - rank * len(self.shard)
        return self.shard[first : first + stop - start]

    def local_boxes(self) -> list[tuple[Box, Tensor]]:
        """This rank's elements as boxes of the weight, each with a view of them."""
        boxes = flat_boxes(*self._span(self.device_mesh.get_local_rank()), tuple(self.shape))
        views = self.to_local().split([math.prod(extent(box)) for box in boxes]) if boxes else ()
        return [(box, view.view(extent(box))) for box, view in zip(boxes, views, strict=True)]

    def full_tensor(self) -> Tensor:
        """It is collective. FSDP1's buffer may hold the whole model, so it is not gathered for a small part."""
        mesh, buffer = self.device_mesh, len(self.shard) * self.device_mesh.size()
        if 2 * self.numel() > buffer:
            flat = torch.empty(buffer, dtype=self.dtype, device=mesh.device_type)
            dist.all_gather_into_tensor(flat, self.shard.to(flat.device), mesh.get_group())
            return flat[self.offset : self.offset + self.numel()].view(self.shape)
        flat = torch.empty(self.numel(), dtype=self.dtype, device=mesh.device_type)
        for rank in range(mesh.size()):
            if len(part := flat[slice(*self._span(rank))]):
                if rank == mesh.get_local_rank():
                    part.copy_(self.to_local())
                dist.broadcast(part, group=mesh.get_group(), group_src=rank)
        return flat.view(self.shape)

    def _span(self, rank: int) -> tuple[int, int]:
        """The elements of the weight that a rank has."""
        start, stop = (
            min(max(each * len(self.shard) - self.offset, 0), self.numel()) for each in (rank, rank + 1)
        )
        return start, stop


def flat_boxes(start: int, stop: int, shape: Shape) -> list[Box]:
    """The elements from `start` to `stop` of a flattened tensor, in order: a row's end, whole rows, a row's start."""
    if start >= stop:
        return []
    if not shape:
        return [()]
    inner = math.prod(shape[1:])
    first, last = -(-start // inner), stop // inner

    def within(row: int) -> list[Box]:
        inside = flat_boxes(max(start - row * inner, 0), min(stop - row * inner, inner), shape[1:])
        return [((row, row + 1), *box) for box in inside]

    if first > last:
        return within(last)
    rows = [((first, last), *whole(shape[1:]))] if first < last else []
    return [*within(first - 1), *rows, *within(last)]


def without_fsdp1(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, _fsdp1()) else module


def reshard_fsdp1(module: nn.Module) -> None:
    """Free an FSDP1 unit's gathered weights, as its backward pass would. Any other module is left alone."""
    handle: Any = module._handle if isinstance(module, _fsdp1()) else None
    # Before its first forward pass it has gathered nothing, and cannot reshard.
    if handle is not None and handle.uses_sharded_strategy and hasattr(handle.flat_param, "_local_shard"):
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False


class FlatShards:
    """Finds what stands for each partitioned parameter of a model, as it is now. It changes nothing in the model."""

    def __init__(self, model: object = None) -> None:
        self._found: dict[int, Tensor] = {}
        self.flattened: defaultdict[nn.Module, dict[str, Tensor]] = defaultdict(dict)
        """The parameters that FSDP1 has taken from each module, which may no longer list them."""
        kind = _fsdp1()
        for module in model.modules() if isinstance(model, nn.Module) and kind else ():
            if isinstance(module, kind) and module._handle is not None:
                self._add_unit(module._handle)

    def resolve(self, name: str, tensor: Any) -> Any:
        """The tensor itself, unless it is partitioned. A tied parameter always gives the same object."""
        if hasattr(tensor, "ds_tensor") and id(tensor) not in self._found:
            self._found[id(tensor)] = _of_zero3(name, tensor)
        return self._found.get(id(tensor), tensor)

    def _add_unit(self, handle: Any) -> None:
        flat = handle.flat_param
        if any(flat._param_extensions) or not all(flat._contiguities):
            raise WeightsError("FSDP1 holds tensor-parallel or strided parameters: give the bridge an export")
        # After a forward pass, the parameter's data may be a gathered copy in the compute dtype.
        shard = getattr(flat, "_local_shard", flat.data)
        if (flat.shape, flat.dtype) == (shard.shape, shard.dtype):
            shard = flat.data  # the model may have been moved since
        offsets, position = [], 0
        for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
            if not is_padding:
                offsets.append(position)
            position += numel
        own = {}
        for (name, module, _), shape, offset in zip(flat._param_infos, flat._shapes, offsets, strict=True):
            if handle.uses_sharded_strategy:
                weight: Tensor = FlatShard(
                    shard, offset, shape, _mesh(handle.process_group, handle.device.type)
                )
            else:
                weight = shard[offset : offset + shape.numel()].view(shape)
            own[module, name] = weight
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            own[module, name] = own[first_module, first_name]
        for (module, name), weight in own.items():
            self._found[id(getattr(module, name))] = self.flattened[module][name] = weight


def _of_zero3(name: str, parameter: Any) -> FlatShard:
    """`ds_tensor` is what the optimizer writes to, also while a gathered copy of the parameter is at hand."""
    shard, group = parameter.ds_tensor, parameter.ds_process_group or dist.group.WORLD
    if shard is None or len(shard) * dist.get_world_size(group) < math.prod(parameter.ds_shape):
        raise WeightsError(f"DeepSpeed has moved {name} to NVMe: give the bridge an export that gathers it")
    return FlatShard(shard, 0, parameter.ds_shape, _mesh(group, parameter.device.type))


@functools.lru_cache(16)
def _mesh(group: dist.ProcessGroup, device_type: str) -> DeviceMesh:
    return DeviceMesh.from_group(group, device_type)


def _fsdp1() -> Any:
    """Nothing is an instance of a class that was never imported."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
