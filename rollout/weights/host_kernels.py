"""The loops behind `Table`, for host memory. Numba compiles each at its first use. They release the GIL."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from torch import Tensor

from rollout.weights.parts import (
    ADDRESS,
    COL_SKIP,
    COL_STRIDE,
    COLS,
    ELEMENT_WORDS,
    EXPONENT,
    KEY_COL,
    KEY_ROW,
    LEFT,
    ROW_SKIP,
    ROW_STRIDE,
    ROWS,
    SLOT,
    TOP,
    WORD_BYTES,
)


def checksum(table: Any, base: int, sums: Tensor, broken: Tensor) -> None:
    _checksum(table.parts.numpy(), base, *(each.numpy() for each in (*table.keys, sums, broken)))


def copy(table: Any, base: int, targets: Any) -> None:
    _copy(table.parts.numpy(), base, targets.parts.numpy())


def patch(table: Any, targets: Any, changes: Tensor, sums: Tensor | None) -> None:
    arrays = (each.numpy() for each in (table.parts, targets.parts, changes.view(-1, 3), *table.keys))
    _patch(*arrays, np.empty(0, np.int64) if sums is None else sums.numpy(), sums is None)


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    kind = numba.types.voidptr
    return kind(address), lambda target, builder, _, args: builder.inttoptr(
        args[0], target.get_value_type(kind)
    )


@numba.njit(nogil=True)
def _address(part: Any, row: int, col: int) -> int:
    down, across = part[TOP] + row, part[LEFT] + col
    down, across = down + (down & part[ROW_SKIP]), across + (across & part[COL_SKIP])
    return part[ADDRESS] + down * part[ROW_STRIDE] + across * part[COL_STRIDE]


@numba.njit(nogil=True)
def _load(address: int, nbytes: int) -> int:
    if nbytes == 1:
        return numba.carray(_pointer(address), 1, np.int8)[0]
    return numba.carray(_pointer(address), 1, np.int16)[0]


@numba.njit(nogil=True)
def _store(address: int, nbytes: int, word: int) -> None:
    if nbytes == 1:
        numba.carray(_pointer(address), 1, np.int8)[0] = word
    else:
        numba.carray(_pointer(address), 1, np.int16)[0] = word


@numba.njit(nogil=True)
def _is_contiguous(part: Any) -> bool:
    return part[COL_STRIDE] == part[WORD_BYTES] and not part[COL_SKIP]


@numba.njit(nogil=True)
def _checksum(parts: Any, base: int, row_keys: Any, col_keys: Any, sums: Any, broken: Any) -> None:
    for index, part in enumerate(parts):
        cols, keys, gathered = part[COLS], col_keys[part[KEY_COL] :], np.empty(part[COLS], np.int16)
        exponents = np.zeros(cols, np.int16)
        exponents[part[ELEMENT_WORDS] - 1 :: part[ELEMENT_WORDS]] = part[EXPONENT]
        for row in range(part[ROWS]):
            words = gathered
            if part[WORD_BYTES] == 2 and _is_contiguous(part):
                words = numba.carray(_pointer(base + _address(part, row, 0)), cols, np.int16)
            else:
                for col in range(cols):
                    words[col] = _load(base + _address(part, row, col), part[WORD_BYTES])
            total, bad = np.int64(0), False
            for col in range(cols):
                total += np.int64(words[col]) * np.int64(keys[col])
            for col in range(cols if part[EXPONENT] else 0):
                bad |= (exponents[col] != 0) & (words[col] & exponents[col] == exponents[col])
            sums[part[SLOT]] += total * row_keys[part[KEY_ROW] + row]
            if bad:
                broken[index] = 1


@numba.njit(nogil=True)
def _copy(sources: Any, base: int, targets: Any) -> None:
    for index, source in enumerate(sources):
        target, cols, size = targets[index], source[COLS], source[WORD_BYTES]
        for row in range(source[ROWS]):
            if _is_contiguous(source) and _is_contiguous(target):
                old = numba.carray(_pointer(base + _address(source, row, 0)), cols * size, np.uint8)
                new = numba.carray(_pointer(_address(target, row, 0)), cols * size, np.uint8)
                for byte in range(cols * size):
                    new[byte] = old[byte]
            else:
                for col in range(cols):
                    _store(_address(target, row, col), size, _load(base + _address(source, row, col), size))


@numba.njit(nogil=True)
def _patch(
    packed: Any, targets: Any, changes: Any, row_keys: Any, col_keys: Any, sums: Any, write: bool
) -> None:
    for index, target in enumerate(targets):
        start, cols, size = packed[index, ADDRESS], target[COLS], target[WORD_BYTES]
        words = target[ROWS] * cols
        for change in range(_first_from(changes, start), _first_from(changes, start + words * size)):
            for byte in range(0, 2, size):
                word = (_offset(changes, change) + byte - start) // size
                if not 0 <= word < words:
                    continue
                row, col = divmod(word, cols)
                value = changes[change, 2] if size == 2 else np.int8(changes[change, 2] >> 8 * byte)
                if write:
                    _store(_address(target, row, col), size, value)
                else:
                    key = row_keys[target[KEY_ROW] + row] * col_keys[target[KEY_COL] + col]
                    sums[target[SLOT]] += (value - _load(_address(target, row, col), size)) * key


@numba.njit(nogil=True)
def _offset(changes: Any, index: int) -> Any:
    """In bytes."""
    return 2 * (np.int64(changes[index, 1]) << 16 | np.int64(changes[index, 0]) & 0xFFFF)


@numba.njit(nogil=True)
def _first_from(changes: Any, offset: int) -> int:
    low, high = 0, len(changes)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if _offset(changes, middle) < offset else (low, middle)
    return low
