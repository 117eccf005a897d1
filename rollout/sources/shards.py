"""Finds the checkpoint's tensors within a rank's own shards, so that a sharded trainer need gather nothing.

The conversions to the checkpoint's layout are run on meta tensors. Where each result is a view of one weight,
its strides say which part of the rank's shard it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.sources.flat import FlatShard
from rollout.sources.unwrap import is_dtensor, is_sharded
from rollout.weights.sharding import Box, extent, whole


class Shard(NamedTuple):
    """The part of one checkpoint tensor that lies in this rank's shard of one weight."""

    name: str
    box: Box
    weight: int
    held: int
    """Which of the rank's boxes of that weight it lies in."""
    corner: tuple[int, ...]
    """Its first element, within the shard."""
    dims: tuple[int | None, ...]
    """The shard's dimension for each of its own. None stands for one of size 1."""

    def view(self, local: Tensor) -> Tensor:
        strides = local.stride()
        offset = int(local.storage_offset()) + sum(map(int.__mul__, self.corner, strides))
        return local.as_strided(
            extent(self.box), [1 if dim is None else strides[dim] for dim in self.dims], offset
        )


class NoView(Exception):
    """A tensor cannot be read from the shards alone."""


def local_tensor(weight: Any) -> Tensor:
    with torch.no_grad():
        return weight.to_local().detach() if is_sharded(weight) else weight.detach()


def local_views(weight: Tensor) -> list[Tensor]:
    """One for each of the boxes that this rank holds."""
    if isinstance(weight, FlatShard):
        return [view for _, view in weight.local_boxes()]
    return [local_tensor(weight)]


def find_shards(
    weights: Sequence[Tensor], metas: Sequence[Tensor], converted: Iterator[tuple[str, Tensor]], leads: bool
) -> list[Shard]:
    """`converted` is made from `metas`, which stand for `weights`. The first rank sends what is not sharded."""
    sources = {meta.untyped_storage(): index for index, meta in enumerate(metas)}
    held = [_held(weight, leads) for weight in weights]
    shards = []
    for name, view in converted:
        if (index := sources.get(view.untyped_storage())) is None or view.dtype != metas[index].dtype:
            raise NoView(f"{name} is computed, and is no part of one weight")
        if view.numel():
            for number, box in enumerate(held[index]):
                shards += _overlap(name, view, (index, number), metas[index], box)
    return shards


def _held(weight: Any, leads: bool) -> list[Box]:
    if isinstance(weight, FlatShard):
        return [box for box, _ in weight.local_boxes()]
    if not is_dtensor(weight):
        return [whole(tuple(weight.shape))] if leads else []
    if any(placement.is_partial() for placement in weight.placements):
        raise NoView("a weight is a partial sum")
    if weight.device_mesh.get_coordinate() is None:
        return []
    (chunk,) = weight.__create_chunk_list__()
    if not (local := local_tensor(weight)).numel():
        return []
    if tuple(chunk.sizes) != tuple(local.shape):
        raise NoView("a shard is not one box of its weight")
    return [tuple((start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))]


def _overlap(name: str, view: Tensor, which: tuple[int, int], source: Tensor, held: Box) -> list[Shard]:
    by_stride = {stride: dim for dim, stride in enumerate(source.stride()) if source.shape[dim] > 1}
    dims = tuple(
        by_stride.get(stride, -1) if size > 1 else None
        for size, stride in zip(view.shape, view.stride(), strict=True)
    )
    first = [
        int(view.storage_offset()) // stride % size
        for size, stride in zip(source.shape, source.stride(), strict=True)
    ]
    sizes = {dim: size for dim, size in zip(dims, view.shape, strict=True) if dim is not None}
    spans = [(start, start + sizes.get(dim, 1)) for dim, start in enumerate(first)]
    if (
        -1 in dims
        or len(sizes) + dims.count(None) < len(dims)
        or any(stop > size for (_, stop), size in zip(spans, source.shape, strict=True))
    ):
        raise NoView(f"{name} is not a box of one weight")
    common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(spans, held, strict=True)]
    if any(start >= stop for start, stop in common):
        return []
    box = tuple((0, 1) if d is None else (common[d][0] - first[d], common[d][1] - first[d]) for d in dims)
    return [Shard(name, box, *which, tuple(a - c for (a, _), (c, _) in zip(common, held, strict=True)), dims)]
