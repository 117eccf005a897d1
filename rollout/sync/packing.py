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


def pack_on_host(
    sources: Iterable[Tensor], parts: Sequence[Part], data: Tensor, spare: Sequence[Tensor], most: int | None
) -> Packed:
    """`pack`, and with `most` also `compare` against what `data` held, in one pass over host memory.

    It may overwrite the two `spare` buffers when it compares.
    """
    from rollout.sync import host_kernels

    found, results, spans = None if most is None else host_kernels.Found(spare[1][: 6 * most]), [], []
    for source, (target, row, col) in zip(sources, parts, strict=True):
        plain = source.is_cpu and source.stride(1) == 1 and not source.is_neg()
        if not plain or (source.dtype, source.shape) != (target.dtype, target.shape):
            cast = spare[0][: target.nbytes].view(target.dtype).view(target.shape) if found else target
            source = cast.copy_(source)
        keys = checksum.host_keys(Part(target, row, col))
        position, first = (target.data_ptr() - data.data_ptr()) // 2, found.count if found else 0
        copy = None if source is target else target
        results.append(host_kernels.mix64(source, *keys, copy, found, position))
        spans.append((position, first, found.count if found else 0))
    sums, finite = zip(*results, strict=True)
    changes = None
    if found and 3 * found.count <= len(found.changes):
        rows = found.changes.reshape(-1, 3)
        changes = torch.from_numpy(np.concatenate([rows[first:stop] for _, first, stop in sorted(spans)]))
    return Packed(torch.tensor(sums), finite.index(False) if False in finite else None, changes)
