"""`mix64`, the 64-bit checksum of weights. It catches accidents, not forgeries.

It is the wrapping sum of each 16-bit word times a key of its row and a key of its column. So the checksums of a
tensor's parts add up to its own, however it is cut, and a changed word moves the sum by a known amount.
Row keys are odd and column keys are never zero, so a change within one word always shows.

The torch ops here are the definition, and run on any device. `host_kernels` is quicker on large host tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

HOST_KERNEL_BYTES = 1 << 20
"""Less than this is not worth compiling a kernel for."""

# As signed 64-bit numbers: the golden ratio, and SplitMix64's two multipliers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_WORDS_AT_ONCE = 1 << 23
"""The products take 8 bytes for each word."""

_keys: dict[torch.device, tuple[Tensor, Tensor]] = {}


class Part(NamedTuple):
    """A matrix, and the position of its first element in the matrix of its tensor."""

    data: Tensor
    row: int
    col: int


def words(matrix: Tensor) -> Tensor:
    """The matrix as 16-bit words, or as bytes if its elements are smaller. Its rows must be contiguous."""
    if matrix.stride(1) != 1:  # torch gives a single column any stride
        matrix = matrix.as_strided(matrix.shape, (matrix.stride(0), 1))
    return matrix.view(torch.int8 if matrix.element_size() == 1 else torch.int16)


def keys(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The 64-bit keys of at least `count` rows, and the 32-bit keys of as many columns."""
    both = _keys.get(device)  # another thread may replace it
    if both is None or len(both[0]) < count:
        index = torch.arange(1, max(2 * count, 1 << 12) + 1, device=device)
        rows, cols = index * _STEP, index
        for multiplier in _MULTIPLIERS:
            rows = (rows ^ ((rows >> 32) & 0xFFFFFFFF)) * multiplier
            cols = ((cols ^ (cols >> 16)) * (multiplier & 0x7FFFFFFF)) & 0xFFFFFFFF  # one to one
        both = _keys[device] = (rows ^ ((rows >> 32) & 0xFFFFFFFF)) | 1, (cols ^ (cols >> 16)).to(torch.int32)
    return both


def checksums(parts: Sequence[Part]) -> Tensor:
    """One for each part. The parts are on one device, and this does not wait for it."""
    return _measure(parts, False)[0]


def checksums_if_finite(parts: Sequence[Part]) -> tuple[Tensor, int | None]:
    """The checksums, and the position of the first part that holds NaN or infinity, if any does."""
    sums, finite = _measure(parts, True)
    return sums, None if finite.all() else int(finite.int().argmin())


def suit_host_kernels(parts: Sequence[Part]) -> bool:
    large = sum(part.data.nbytes for part in parts) >= HOST_KERNEL_BYTES
    return large and all(part.data.is_cpu and part.data.element_size() > 1 for part in parts)


def _measure(parts: Sequence[Part], test_finite: bool) -> tuple[Tensor, Tensor]:
    if not parts:
        return torch.zeros(0, dtype=torch.int64), torch.ones(0, dtype=torch.bool)
    if suit_host_kernels(parts):
        return _on_host(parts)
    # Parts of one shape, as experts and the senders' shards are, share their kernel launches.
    batches: defaultdict[Any, list[int]] = defaultdict(list)
    for index, (data, _, col) in enumerate(parts):
        alone = index if data.nbytes > _WORDS_AT_ONCE else None
        batches[data.shape, data.dtype, col, alone].append(index)
    sums: dict[int, Tensor] = {}
    finite: dict[int, Tensor] = {}
    for (*_, col, _), batch in batches.items():
        stack = torch.stack([parts[i].data for i in batch]) if len(batch) > 1 else parts[batch[0]].data[None]
        sums.update(zip(batch, _mix64(stack, [parts[i].row for i in batch], col), strict=True))
        if test_finite:
            values = stack.bfloat16() if stack.element_size() == 1 else stack  # float8 lacks the op
            finite.update(zip(batch, values.isfinite().flatten(1).all(1), strict=True))
    order = range(len(parts))
    flags = torch.stack([finite[index] for index in order]) if test_finite else torch.ones(0)
    return torch.stack([sums[index] for index in order]), flags


def _mix64(stack: Tensor, first_rows: Sequence[int], col: int) -> Tensor:
    count, rows, _ = stack.shape
    data = words(stack.flatten(0, 1))
    col *= data.shape[1] // stack.shape[2]
    row_keys, col_keys = keys(max(max(first_rows) + rows, col + data.shape[1]), data.device)
    col_keys = col_keys[col : col + data.shape[1]].long()
    chunks = data.split(max(_WORDS_AT_ONCE // data.shape[1], 1))
    by_row = torch.cat([(chunk * col_keys).sum(1) for chunk in chunks])
    return (by_row.view(count, rows) * torch.stack([row_keys[row : row + rows] for row in first_rows])).sum(1)


def _on_host(parts: Sequence[Part]) -> tuple[Tensor, Tensor]:
    from rollout.sync import host_kernels

    done = host_kernels.Pass(keys)
    for part in parts:
        done.add(*part)
    done.run()
    return torch.tensor(done.sums), torch.tensor(done.finite, dtype=torch.bool)
