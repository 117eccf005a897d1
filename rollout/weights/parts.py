"""A part of a tensor as it lies in memory, the numbers that describe it to a kernel, and its checksum's keys.

The checksum, `mix64`, catches accidents, not forgeries.
It is the wrapping sum of each 16-bit word times a key of its row and a key of its column. Words are signed, and the
words of an 8-bit tensor are its bytes. So the checksums of a tensor's parts add up to its own, however it is cut, and
a changed word moves the sum by a known amount. Row keys are odd and column keys are never zero, so a change within one
word always shows. `rollout.weights.table` computes it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.weights.sharding import Rect

INTERLEAVE = 32
"""vLLM's kernel for experts on an H100 wants this many rows of the up projection, then as many of the gate, in turn."""

# The fields of a description. Columns count words, which are bytes if the elements are. The word (r, c) is at
#     ADDRESS + skip(TOP + r, ROW_SKIP) * ROW_STRIDE + skip(LEFT + c, COL_SKIP) * COL_STRIDE
# where skip(i, mask) = i + (i & mask) steps over what is interleaved, and a mask of 0 steps over nothing.
ADDRESS, TOP, ROW_SKIP, ROW_STRIDE, LEFT, COL_SKIP, COL_STRIDE = range(7)
ROWS, COLS, WORD_BYTES, ELEMENT_WORDS = range(7, 11)
KEY_ROW, KEY_COL, SLOT = range(11, 14)
"""Its first word's place in its tensor, and the checksum that it adds to."""
EXPONENT = 14
"""The bits of an element's last word that are all set in NaN and infinity, or 0 to test nothing."""
ALIGNED, FIRST_TILE = 15, 16
"""For a GPU: whether its rows are whole runs of `VECTOR_BYTES`, and how many tiles the parts before it have."""
FIELDS = 17

VECTOR_BYTES = 16
TILE_ROWS, TILE_COLS = 128, 256

Descriptions = NDArray[np.int64]

_EXPONENTS = {
    torch.bfloat16: 0x7F80,
    torch.float16: 0x7C00,
    torch.float32: 0x7F80,
    torch.float64: 0x7FF0,
    torch.float8_e4m3fn: 0x7F,
    torch.float8_e5m2: 0x7C,
}
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_keys: dict[torch.device, tuple[Tensor, Tensor]] = {}


class Part(NamedTuple):
    """A matrix, and the position of its first element in the matrix of its tensor."""

    data: Tensor
    row: int = 0
    col: int = 0
    interleaved: int | None = None
    """A dimension along which each `INTERLEAVE` of its own are followed by as many of another part's. `data` then
    has its shape, strides and first element, but only `read` has its values."""

    def read(self) -> Tensor:
        if self.interleaved is None:
            return self.data
        both, own = self._with_the_other(self.interleaved)
        return both.index_select(self.interleaved, own)

    def write(self, values: Tensor) -> None:
        if self.interleaved is None:
            self.data.copy_(values)
        else:
            both, own = self._with_the_other(self.interleaved)
            both.index_copy_(self.interleaved, own, values.to(both.device, both.dtype))

    def _with_the_other(self, dim: int) -> tuple[Tensor, Tensor]:
        shape, own = list(self.data.shape), torch.arange(self.data.shape[dim], device=self.data.device)
        shape[dim] += (shape[dim] - 1) & -INTERLEAVE
        return self.data.as_strided(shape, self.data.stride()), own + (own & -INTERLEAVE)


def can_describe(matrix: Tensor) -> bool:
    """The words of a row must be evenly spaced."""
    return matrix.element_size() <= 2 or matrix.stride(1) == 1 or matrix.shape[1] == 1


def describe(parts: Sequence[Part]) -> Descriptions:
    """Each part's slot is its position."""
    found = np.zeros((len(parts), FIELDS), np.int64)
    for slot, (data, row, col, interleaved) in enumerate(parts):
        if not can_describe(data):
            raise ValueError(f"the rows of a {data.dtype} matrix must be contiguous")
        (rows, cols), (down, across), size = data.shape, data.stride(), data.element_size()
        word, words = min(size, 2), max(size // 2, 1)
        found[slot, : SLOT + 1] = (
            data.data_ptr(),
            *(0, -INTERLEAVE * (interleaved == 0), down * size),
            *(0, -INTERLEAVE * (interleaved == 1), across * word if cols > 1 else word),
            *(rows, cols * words, word, words),
            *(row, col * words, slot),
        )
    return found


def describe_packed(
    starts: Sequence[int], rects: Sequence[Rect], dtypes: Sequence[torch.dtype], test_finite: bool = False
) -> Descriptions:
    """Contiguous matrices that begin at these offsets in a buffer, and hold these rectangles of their tensors."""
    found, sizes = np.zeros((len(starts), FIELDS), np.int64), np.array([d.itemsize for d in dtypes], np.int64)
    row, rows, col, cols = np.array(rects, np.int64).reshape(-1, 4).T
    word, words = np.minimum(sizes, 2), np.maximum(sizes // 2, 1)
    found[:, [ADDRESS, ROW_STRIDE, COL_STRIDE]] = np.c_[starts, cols * sizes, word]
    found[:, [ROWS, COLS, WORD_BYTES, ELEMENT_WORDS]] = np.c_[rows, cols * words, word, words]
    found[:, [KEY_ROW, KEY_COL, SLOT]] = np.c_[row, col * words, np.arange(len(starts))]
    if test_finite:
        found[:, EXPONENT] = [_EXPONENTS.get(dtype, 0) for dtype in dtypes]
    return found


def narrow(outer: Descriptions, inner: Descriptions) -> Descriptions:
    """The words of each of `outer` that have the same place in their tensor as those of `inner`."""
    found = outer.copy()
    found[:, [TOP, LEFT]] += inner[:, [KEY_ROW, KEY_COL]] - outer[:, [KEY_ROW, KEY_COL]]
    found[:, [ROWS, COLS, KEY_ROW, KEY_COL]] = inner[:, [ROWS, COLS, KEY_ROW, KEY_COL]]
    return found


# As signed 64-bit numbers: the golden ratio, and SplitMix64's two multipliers.


def keys(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The 64-bit keys of at least `count` rows, and the 32-bit keys of as many columns. Any stream may read them."""
    both = _keys.get(device)  # another thread may replace it
    if both is None or len(both[0]) < count:
        index = torch.arange(1, max(2 * count, 1 << 12) + 1, device="cpu")
        rows, cols = index * _STEP, index
        for multiplier in _MULTIPLIERS:
            rows = (rows ^ ((rows >> 32) & 0xFFFFFFFF)) * multiplier
            cols = ((cols ^ (cols >> 16)) * (multiplier & 0x7FFFFFFF)) & 0xFFFFFFFF  # one to one
        rows, cols = (rows ^ ((rows >> 32) & 0xFFFFFFFF)) | 1, (cols ^ (cols >> 16)).to(torch.int32)
        both = _keys[device] = rows.to(device), cols.to(device)
    return both
