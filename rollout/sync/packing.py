"""Casts a round's pieces into its bytes, checksums them, and perhaps finds how they differ from the old bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.sync import checksum
from rollout.sync.checksum import Part


class Packed(NamedTuple):
    """What packing one round found."""

    sums: Tensor
    """For each piece."""
    broken: int | None
    """The first piece with a NaN or an infinity."""
    changes: Tensor | None = None
    """Rows of three words: two for a changed word's position in the round, and one for its new value."""


@torch.no_grad()
def pack(sources: Iterable[Tensor], parts: Sequence[Part]) -> Packed:
    for source, part in zip(sources, parts, strict=True):
        part.data.copy_(source)
    return Packed(*checksum.checksums_if_finite(parts))


def compare(new: Tensor, old: Tensor, most: int) -> Tensor | None:
    """The changes between two rounds' bytes, in order, or None if there are more than `most`."""
    new, old = new.view(torch.int16), old.view(torch.int16)
    if (changed := new != old).count_nonzero() > most:
        return None
    positions = changed.nonzero().flatten()
    return torch.stack([positions.short(), (positions >> 16).short(), new[positions]], 1)


@torch.no_grad()
def pack_on_host(sources: Iterable[Tensor], parts: Sequence[Part], data: Tensor, most: int | None) -> Packed:
    """`pack`, and with `most` also `compare` against what `data` held, in one pass over host memory.

    A list of sources is quicker than an iterator, each of whose tensors is read before the next is asked for.
    """
    from rollout.sync import host_kernels

    done, positions = host_kernels.Pass(checksum.keys, most), []
    for source, (target, row, col) in zip(sources, parts, strict=True):
        plain = source.is_cpu and source.stride(1) == 1 and not source.is_neg()
        if casts := not plain or (source.dtype, source.shape) != (target.dtype, target.shape):
            source = (target if most is None else torch.empty_like(target)).copy_(source)
        positions.append((target.data_ptr() - data.data_ptr()) // 2)
        done.add(source, row, col, None if source is target else target, positions[-1])
        if casts or not isinstance(sources, list):
            done.run()
    done.run()
    changes = None
    if most is not None and done.count <= most:
        in_order = [done.changes[index] for index in np.argsort(positions)]
        changes = torch.from_numpy(np.concatenate([np.empty((0, 3), np.int16), *in_order]))
    sums = torch.tensor(done.sums, dtype=torch.int64)
    return Packed(sums, done.finite.index(0) if 0 in done.finite else None, changes)
