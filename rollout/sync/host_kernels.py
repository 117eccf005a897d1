"""Compiled twins of the torch ops that touch every byte or every change of a sync, for tensors in host memory.

A chain of torch ops makes several passes over memory, and on a CPU costs more than the wire does.
Numba compiles each of these at its first use. They release the GIL.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from rollout.sync import host_vectors as vectors
from rollout.sync.host_vectors import COMPARE, COPY, LANES, READ

_EXPONENTS = {
    torch.bfloat16: 0x7F80_7F80_7F80_7F80,
    torch.float16: 0x7C00_7C00_7C00_7C00,
    torch.float32: 0x7F80_0000_7F80_0000,
    torch.float64: 0x7FF0_0000_0000_0000,
}
"""For four neighbouring words, the bits that are all set in NaN and infinity."""


class Found:
    """Collects changes in `room`, as three words each. `count` goes on when that is full."""

    def __init__(self, room: Tensor) -> None:
        self.changes, self.count = room.numpy().view(np.int16), 0


_NOTHING = Found(torch.empty(0, dtype=torch.uint8, device="cpu"))


def mix64(
    data: Tensor,
    row_keys: Any,
    col_keys: Any,
    copy: Tensor | None = None,
    found: Found | None = None,
    position: int = 0,
) -> tuple[int, bool]:
    """The checksum of a matrix whose rows are contiguous, and whether it is finite.

    The same pass makes the contiguous `copy` equal to it. `found` gets the words that this changes, numbered
    from `position`.
    """
    mode, into = READ if copy is None else COMPARE if found else COPY, found or _NOTHING
    source = data.data_ptr(), data.stride(0) * data.element_size(), _EXPONENTS.get(data.dtype, 0)
    target = mode, 0 if copy is None else copy.data_ptr(), position
    total, finite, into.count = _mix64(source, row_keys, col_keys, target, into.changes, into.count)
    return total, finite


@numba.njit(nogil=True)
def _mix64(
    source: Any, row_keys: Any, col_keys: Any, target: Any, changes: Any, count: int
) -> tuple[Any, bool, int]:
    (words_at, stride, masks), (mode, copy_at, position) = source, target
    total, broken, cols = np.int64(0), False, len(col_keys)
    differs, blocks = np.zeros(cols // 64 + 1, np.uint64), cols // LANES
    for row in range(len(row_keys)):
        words, copy = _words(words_at + row * stride, cols), _words(copy_at + 2 * row * cols, cols)
        comparing = mode == COMPARE and 3 * count <= len(changes)
        args = words.ctypes.data, col_keys.ctypes.data, copy.ctypes.data, differs.ctypes.data, blocks, masks
        if mode == READ:
            subtotal, bad = vectors.read_row(*args)
        elif comparing:
            subtotal, bad = vectors.compare_row(*args)
        elif (copy_at | 2 * cols) % (2 * LANES):
            subtotal, bad = vectors.copy_row(*args)
        else:
            subtotal, bad = vectors.stream_row(*args)
        for col in range(blocks * LANES, cols):
            mask = masks >> 16 * (col % 4) & 0xFFFF
            subtotal += np.int64(words[col]) * np.int64(col_keys[col])
            bad |= mask != 0 and words[col] & mask == mask
            if comparing:
                differs[col // 64] |= np.uint64(words[col] != copy[col]) << np.uint64(col % 64)
            elif mode != READ:
                copy[col] = words[col]
        total, broken = total + subtotal * row_keys[row], broken | bad
        for group in range(len(differs) if comparing else 0):
            bits, differs[group] = differs[group], 0
            while bits:
                at, slot = np.uint64(64 * group) + trailing_zeros(bits), np.uint64(3 * count)
                copy[at], where = words[at], position + row * cols + np.int64(at)
                if slot < len(changes):
                    changes[slot], changes[slot + np.uint64(1)] = np.int16(where), np.int16(where >> 16)
                    changes[slot + np.uint64(2)] = words[at]
                count, bits = count + 1, bits & (bits - np.uint64(1))
    vectors.fence()
    return total, not broken, count


@numba.njit(nogil=True, inline="always")
def _words(address: int, count: int) -> Any:
    return numba.carray(vectors.as_pointer(address), count, np.int16)


@numba.njit(nogil=True)
def resolve(
    changes: Any, pieces: Any, words: Any, both_keys: Any, sums: Any, offsets: Any, values: Any
) -> int:
    """`Patcher._resolve` for the pieces of one storage. It fills `offsets` and `values`, and returns how far."""
    (row_keys, col_keys), count = both_keys, np.uint64(0)
    for index in range(pieces.shape[1]):
        start, stop, width, offset, stride, row, first_col, need = pieces[:, index]
        first, last = _first_from(changes, start), _first_from(changes, stop)
        weights, before, inverse = np.empty(max(last - first, 0), np.int64), np.int64(start) - 1, 1 / width
        for change in range(len(weights)):
            position = _position(changes, first + change)
            if not before < position < stop:
                return -1
            rows = np.int64((position - start + 0.5) * inverse)
            col, before = position - start - rows * width, position
            at = count + np.uint64(change)
            offsets[at], values[at] = offset + rows * stride + col, changes[np.uint64(first + change), 2]
            weights[change] = np.int64(col_keys[np.uint64(first_col + col)]) * row_keys[np.uint64(row + rows)]
        total = np.int64(0)
        for change in range(len(weights)):  # a short loop lets many cache misses overlap
            at = count + np.uint64(change)
            total += (np.int64(values[at]) - np.int64(words[np.uint32(offsets[at])])) * weights[change]
        sums[need] += total
        count += np.uint64(len(weights))
    return int(np.int64(count))


@numba.njit(nogil=True)
def _position(changes: Any, index: int) -> Any:
    return np.int64(changes[np.uint64(index), 1]) << 16 | np.int64(changes[np.uint64(index), 0]) & 0xFFFF


@numba.njit(nogil=True)
def _first_from(changes: Any, position: int) -> int:
    low, high = 0, len(changes)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if _position(changes, middle) < position else (low, middle)
    return low
