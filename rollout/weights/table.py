"""Checksums, copies and patches any number of parts in one launch, and with no temporary.

A round of a mixture of experts has thousands of pieces. torch would need several launches for each, and ten passes over
their bytes. So the parts are listed in a table, which `gpu_kernels` or `host_kernels` runs through.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from rollout.weights.parts import (
    ADDRESS,
    ALIGNED,
    COL_SKIP,
    COL_STRIDE,
    COLS,
    FIRST_TILE,
    KEY_COL,
    KEY_ROW,
    LEFT,
    ROW_STRIDE,
    ROWS,
    TILE_COLS,
    TILE_ROWS,
    VECTOR_BYTES,
    WORD_BYTES,
    Descriptions,
    Part,
    describe,
    describe_packed,
    keys,
)
from rollout.weights.sharding import Rect


def kernels_for(device: torch.device) -> ModuleType:
    """Both take a while to import, and compile at their first use."""
    if device.type == "cuda":
        from rollout.weights import gpu_kernels

        return gpu_kernels
    from rollout.weights import host_kernels

    return host_kernels


class Table:
    """Parts in memory that `device` can reach: its own, or for a GPU also pinned host memory.

    It does not keep that memory alive. If its addresses are offsets, each call is given the `buffer` that they are in.
    Making one waits for the current stream. Its calls are queued there, and do not wait.
    """

    def __init__(self, parts: Descriptions, device: torch.device) -> None:
        self._kernels, self.count = kernels_for(device), len(parts)
        field = (parts := parts.copy()).T
        word, rows, cols = field[[WORD_BYTES, ROWS, COLS]]
        edges = (field[ADDRESS] + field[LEFT] * word) | field[ROW_STRIDE] | cols * word
        contiguous = (field[COL_STRIDE] == word) & (field[COL_SKIP] == 0)
        field[ALIGNED] = contiguous & (edges % VECTOR_BYTES == 0)
        tiles = -(-rows // TILE_ROWS) * -(-cols // TILE_COLS)
        field[FIRST_TILE], self.tiles = tiles.cumsum() - tiles, int(tiles.sum())
        self.nbytes = int((rows * cols * word).sum())
        self.parts = torch.from_numpy(parts).to(device)
        reach = np.maximum(field[KEY_ROW] + rows, field[KEY_COL] + cols)
        self.keys = keys(int(reach.max(initial=0)), device)

    def add_checksums(self, sums: Tensor, buffer: Tensor | None = None, broken: Tensor | None = None) -> None:
        """Add each part's checksum to its slot of `sums`.

        If the parts are tested, `broken` has an int64 for each, and those with a NaN or an infinity are set to 1.
        """
        if self.tiles:
            self._kernels.checksum(self, _address(buffer), sums, sums if broken is None else broken)

    def copy_to(self, targets: Table, buffer: Tensor) -> None:
        """Copy each part out of `buffer`, to the part of `targets` that has the same position."""
        if self.tiles:
            self._kernels.copy(self, _address(buffer), targets)

    def patch(self, targets: Table, changes: Tensor, sums: Tensor | None) -> None:
        """Write changed words to `targets`. Given `sums`, write nothing, and add what they would do to the checksums.

        A change is three words: two for its position in the buffer that this table describes, and one for its value.
        They must be in order. Any that is not, or that is outside the parts, is left out or counted wrongly, and so
        shows in the checksums.
        """
        if self.tiles and len(changes):
            self._kernels.patch(self, targets, changes.view(torch.int16), sums)


def checksums(parts: Sequence[Part]) -> Tensor:
    """One for each part. The parts are on one device."""
    device = parts[0].data.device if parts else torch.device("cpu")
    sums = torch.zeros(len(parts), dtype=torch.int64, device=device)
    Table(describe(parts), device).add_checksums(sums)
    return sums


def warm_up(device: torch.device) -> None:
    """Compile and load every kernel. On a GPU, loading one waits for any exchange that is in flight."""
    data, sums = (
        torch.zeros(2, 8, dtype=torch.int16, device=device),
        torch.zeros(1, dtype=torch.int64, device=device),
    )
    packed = Table(describe_packed([0], [Rect(0, 1, 0, 8)], [data.dtype]), device)
    target = Table(describe([Part(data[1:])]), device)
    packed.add_checksums(sums, data)
    packed.copy_to(target, data)
    for checked in (sums, None):
        packed.patch(target, data[0, :3], checked)
    sums.cpu()


def _address(buffer: Tensor | None) -> int:
    address = 0 if buffer is None else buffer.data_ptr()
    if address % VECTOR_BYTES:
        raise ValueError(f"a buffer must begin at a multiple of {VECTOR_BYTES} bytes")
    return address
