"""Compiled twins of the torch ops that touch every byte or every change of a sync, for tensors in host memory.

A chain of torch ops makes several passes over memory, and on a CPU costs more than the wire does.
Numba compiles each of these at its first use. They release the GIL.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray
from torch import Tensor

from rollout.sync import host_vectors as vectors
from rollout.sync.host_vectors import COMPARE, COPY, LANES, READ

Keys = Callable[[int, torch.device], tuple[Tensor, Tensor]]

_EXPONENTS = {
    torch.bfloat16: 0x7F80_7F80_7F80_7F80,
    torch.float16: 0x7C00_7C00_7C00_7C00,
    torch.float32: 0x7F80_0000_7F80_0000,
    torch.float64: 0x7FF0_0000_0000_0000,
}
"""For four neighbouring words, the bits that are all set in NaN and infinity."""
_BATCH, _AHEAD = 1024, 64
"""Changed words lie far apart, so each is a cache miss. These many are asked for before the first is used."""


class Pass:
    """Checksums matrices whose rows are contiguous, and tests them for NaN. They are queued, and run in one call.

    With `most`, it also finds the words that its copies change, for as long as they are no more than that.
    """

    def __init__(self, keys: Keys, most: int | None = None) -> None:
        self.sums, self.finite = list[int](), list[int]()
        self.changes: list[NDArray[np.int16]] = []
        """For each matrix, rows of three words. They are whole only if `count` is at most `most`."""
        self.count = 0
        self._keys, self._most = keys, most
        self._queue: list[tuple[int, ...]] = []
        self._held: list[Tensor] = []

    def add(self, data: Tensor, row: int, col: int, copy: Tensor | None = None, position: int = 0) -> None:
        """The same pass makes the contiguous `copy` equal to `data`. Its words are numbered from `position`."""
        size = data.element_size()
        source = data.data_ptr(), data.stride(0) * size, _EXPONENTS.get(data.dtype, 0)
        target = (READ, 0) if copy is None else (COPY if self._most is None else COMPARE, copy.data_ptr())
        rows, cols = data.shape
        self._queue.append(
            (*source, *target, position, row, row + rows, col * size // 2, (col + cols) * size // 2)
        )
        self._held.append(data)

    def run(self) -> None:
        if not self._queue:
            return
        jobs = np.array(self._queue, np.int64)
        row_keys, col_keys = self._keys(int(jobs[:, 6:].max()), torch.device("cpu"))
        room = np.empty((max((self._most or 0) - self.count, 0), 3), np.int16)
        sums, finite, ends = _mix64_each(jobs, row_keys.numpy(), col_keys.numpy(), room.reshape(-1)).tolist()
        self.sums += sums
        self.finite += finite
        self.changes += [room[start:end] for start, end in pairwise([0, *ends])]
        self.count += ends[-1]
        self._queue, self._held = [], []


@numba.njit(nogil=True)
def _mix64_each(jobs: Any, row_keys: Any, col_keys: Any, changes: Any) -> Any:
    results, count = np.empty((3, len(jobs)), np.int64), np.int64(0)
    for index in range(len(jobs)):
        words_at, stride, masks, mode, copy_at, position, top, bottom, left, right = jobs[index]
        source, target = (words_at, stride, masks), (mode, copy_at, position)
        total, finite, count = _mix64(
            source, row_keys[top:bottom], col_keys[left:right], target, changes, count
        )
        results[0, index], results[1, index], results[2, index] = total, finite, count
    return results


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


def copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    """Copy contiguous tensors of whole words. An ordinary copy reads its target into the cache before it writes it."""
    jobs = [
        (each.data_ptr(), to.data_ptr(), to.nbytes // 2) for each, to in zip(sources, targets, strict=True)
    ]
    _copy_each(np.array(jobs, np.int64).reshape(-1, 3))


@numba.njit(nogil=True)
def _copy_each(jobs: Any) -> None:
    for source, target, count in jobs:
        words, copy, first = _words(source, count), _words(target, count), min(-target // 2 % LANES, count)
        last = count - (count - first) % LANES
        for at in range(first):
            copy[at] = words[at]
        for at in range(first, last, LANES):
            vectors.stream_block(source + 2 * at, target + 2 * at)
        for at in range(last, count):
            copy[at] = words[at]
    vectors.fence()


@numba.njit(nogil=True)
def resolve(changes: Any, pieces: Any, storages: Any, both_keys: Any, sums: Any, found: Any) -> bool:
    """`Patcher._resolve`, given the address of each piece's storage. Returns whether the changes are in order.

    `found` gets the offsets, the values, and how many of them each piece has.
    """
    (row_keys, col_keys), (offsets, values, counts), count = both_keys, found, np.uint64(0)
    weights = np.empty(_BATCH, np.int64)
    for index in range(pieces.shape[1]):
        start, stop, width, offset, stride, row, first_col, need = pieces[:, index]
        first, last = _first_from(changes, start), _first_from(changes, stop)
        if not 0 <= last - first <= len(offsets) - np.int64(count):
            return False
        words, before, inverse = _words(storages[index], 1 << 31), np.int64(start) - 1, 1 / width
        total, counts[index] = np.int64(0), last - first
        for batch in range(first, last, _BATCH):  # the old words are fetched while the next are located
            size = min(_BATCH, last - batch)
            for change in range(size):
                position = _position(changes, batch + change)
                if not before < position < stop:
                    return False
                rows = np.int64((position - start + 0.5) * inverse)
                col, before = position - start - rows * width, position
                at, spot = count + np.uint64(change), offset + rows * stride + col
                vectors.prefetch(storages[index] + 2 * spot)
                offsets[at], values[at] = spot, changes[np.uint64(batch + change), 2]
                weights[change] = (
                    np.int64(col_keys[np.uint64(first_col + col)]) * row_keys[np.uint64(row + rows)]
                )
            for change in range(size):
                at = count + np.uint64(change)
                total += (np.int64(values[at]) - np.int64(words[np.uint32(offsets[at])])) * weights[change]
            count += np.uint64(size)
        sums[need] += total
    return True


@numba.njit(nogil=True)
def scatter(storages: Any, counts: Any, offsets: Any, values: Any) -> None:
    """Write the first `counts[0]` values to the words at the address `storages[0]`, and so on."""
    start = 0
    for index in range(len(storages)):
        words, stop = _words(storages[index], 1 << 31), start + counts[index]
        for change in range(start, stop):
            vectors.prefetch(
                storages[index] + 2 * np.int64(offsets[np.uint64(min(change + _AHEAD, stop - 1))])
            )
            words[np.uint32(offsets[np.uint64(change)])] = values[np.uint64(change)]
        start = stop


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
