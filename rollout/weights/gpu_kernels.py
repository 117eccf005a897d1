"""The Triton kernels behind `Table`.

A program of `checksum` or `copy` takes one tile of one part. No argument is specialised, so each kernel is compiled
and loaded once, and never in the middle of a transfer.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.weights import parts

# A kernel can read no other globals than these.
ADDRESS, TOP, ROW_SKIP, ROW_STRIDE = map(
    tl.constexpr, (parts.ADDRESS, parts.TOP, parts.ROW_SKIP, parts.ROW_STRIDE)
)
LEFT, COL_SKIP, COL_STRIDE = map(tl.constexpr, (parts.LEFT, parts.COL_SKIP, parts.COL_STRIDE))
ROWS, COLS, WORD_BYTES = map(tl.constexpr, (parts.ROWS, parts.COLS, parts.WORD_BYTES))
ELEMENT_WORDS, EXPONENT = map(tl.constexpr, (parts.ELEMENT_WORDS, parts.EXPONENT))
KEY_ROW, KEY_COL, SLOT = map(tl.constexpr, (parts.KEY_ROW, parts.KEY_COL, parts.SLOT))
ALIGNED, FIRST_TILE, FIELDS = map(tl.constexpr, (parts.ALIGNED, parts.FIRST_TILE, parts.FIELDS))
VECTOR_BYTES, TILE_ROWS, TILE_COLS = map(tl.constexpr, (parts.VECTOR_BYTES, parts.TILE_ROWS, parts.TILE_COLS))
VECTOR_ROWS, SCALAR_ROWS = tl.constexpr(32), tl.constexpr(4)
"""How many rows of a tile are in registers at once. More would leave room for too few programs on a multiprocessor."""
CHANGES_AT_ONCE, PROGRAMS_FOR_A_PART = tl.constexpr(512), tl.constexpr(32)

WARPS = 8


def checksum(table: Any, base: int, sums: Tensor, broken: Tensor) -> None:
    _launch(_checksum, (table.tiles,), table.parts, table.count, base, *table.keys, sums, broken)


def copy(table: Any, base: int, targets: Any) -> None:
    _launch(_copy, (table.tiles,), table.parts, table.count, base, targets.parts)


def patch(table: Any, targets: Any, changes: Tensor, sums: Tensor | None) -> None:
    grid, tables = (table.count, PROGRAMS_FOR_A_PART.value), (table.parts, targets.parts)
    moved = table.parts if sums is None else sums
    _launch(_patch, grid, *tables, changes, len(changes) // 3, *table.keys, moved, int(sums is None))


def _launch(kernel: Any, grid: tuple[int, ...], table: Tensor, *args: Any) -> None:
    with torch.cuda.device_of(table):
        kernel[grid](table, *args, num_warps=WARPS)


@triton.jit
def _find_tile(table: tl.tensor, count: tl.tensor) -> tuple:
    """This program's part, and the first row and column of its tile."""
    tile, low, high = tl.program_id(0), count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        later = tl.load(table + middle * FIELDS + FIRST_TILE) > tile
        low, high = tl.where(later, low, middle), tl.where(later, middle, high)
    part = table + low * FIELDS
    within = (tile - tl.load(part + FIRST_TILE)).to(tl.int32)
    across = tl.cdiv(tl.load(part + COLS).to(tl.int32), TILE_COLS)
    return low, within // across * TILE_ROWS, within % across * TILE_COLS


@triton.jit
def _row_addresses(part: tl.tensor, rows: tl.tensor) -> tl.tensor:
    down = tl.load(part + TOP) + rows
    return tl.load(part + ADDRESS) + (down + (down & tl.load(part + ROW_SKIP))) * tl.load(part + ROW_STRIDE)


@triton.jit
def _col_offsets(part: tl.tensor, cols: tl.tensor) -> tl.tensor:
    across = tl.load(part + LEFT) + cols
    return (across + (across & tl.load(part + COL_SKIP))) * tl.load(part + COL_STRIDE)


@triton.jit
def _pointers(
    part: tl.tensor,
    base: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    WORD: tl.constexpr,
    VECTORS: tl.constexpr,
) -> tuple:
    """To these rows and columns, and which of them the part has. With `VECTORS` they can be read 16 bytes at once."""
    starts, width = base + _row_addresses(part, rows), tl.load(part + COLS).to(tl.int32)
    if VECTORS:
        LANES: tl.constexpr = 8 * VECTOR_BYTES // WORD.primitive_bitwidth
        firsts = tl.multiple_of((starts + _col_offsets(part, 0)).to(tl.pointer_type(WORD)), VECTOR_BYTES)
        pointers, width = firsts[:, None] + cols[None, :], width // LANES * LANES
    else:
        pointers = (starts[:, None] + _col_offsets(part, cols)[None, :]).to(tl.pointer_type(WORD))
    return pointers, (rows < tl.load(part + ROWS))[:, None] & (cols < width)[None, :]


@triton.jit
def _sum_tile(
    part: tl.tensor,
    base: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    row_keys: tl.tensor,
    col_keys: tl.tensor,
    WORD: tl.constexpr,
    VECTORS: tl.constexpr,
) -> tuple:
    """The tile's checksum, and whether it has a NaN or an infinity."""
    ROWS_AT_ONCE: tl.constexpr = VECTOR_ROWS if VECTORS else SCALAR_ROWS
    cols, height, words = left + tl.arange(0, TILE_COLS), tl.load(part + ROWS), tl.load(part + ELEMENT_WORDS)
    keys = tl.load(col_keys + tl.load(part + KEY_COL) + cols, cols < tl.load(part + COLS), 0)
    exponents = tl.where((cols + 1) & (words - 1) == 0, tl.load(part + EXPONENT), 0).to(tl.int32)
    exponents = tl.where(exponents == 0, 1 << 16, exponents)  # a bit that no word has
    totals, unset = tl.zeros([ROWS_AT_ONCE], tl.int64), tl.full([ROWS_AT_ONCE], 1, tl.int32)
    first = top
    while first < tl.minimum(top + TILE_ROWS, height):
        rows = first + tl.arange(0, ROWS_AT_ONCE)
        pointers, inside = _pointers(part, base, rows, cols, WORD, VECTORS)
        values = tl.load(pointers, inside, 0).to(tl.int32)
        by_row = tl.sum(values.to(tl.int64) * keys[None, :].to(tl.int64), 1)
        totals += by_row * tl.load(row_keys + tl.load(part + KEY_ROW) + rows, rows < height, 0)
        unset = tl.minimum(unset, tl.min(~(values & 0xFFFF) & exponents[None, :], 1))
        first += ROWS_AT_ONCE
    return tl.sum(totals), tl.min(unset) == 0


@triton.jit(do_not_specialize=range(7))
def _checksum(
    table: tl.tensor,
    count: tl.int32,
    base: tl.int64,
    row_keys: tl.tensor,
    col_keys: tl.tensor,
    sums: tl.tensor,
    broken: tl.tensor,
) -> None:
    index, top, left = _find_tile(table, count)
    part = table + index * FIELDS
    if tl.load(part + WORD_BYTES) == 2:
        if tl.load(part + ALIGNED) != 0:
            total, bad = _sum_tile(part, base, top, left, row_keys, col_keys, tl.int16, True)
        else:
            total, bad = _sum_tile(part, base, top, left, row_keys, col_keys, tl.int16, False)
    elif tl.load(part + ALIGNED) != 0:
        total, bad = _sum_tile(part, base, top, left, row_keys, col_keys, tl.int8, True)
    else:
        total, bad = _sum_tile(part, base, top, left, row_keys, col_keys, tl.int8, False)
    tl.atomic_add(sums + tl.load(part + SLOT), total, sem="relaxed")
    tl.store(broken + index, 1, bad)


@triton.jit
def _copy_tile(
    source: tl.tensor,
    base: tl.tensor,
    target: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    WORD: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    ROWS_AT_ONCE: tl.constexpr = VECTOR_ROWS if VECTORS else SCALAR_ROWS
    cols, first = left + tl.arange(0, TILE_COLS), top
    while first < tl.minimum(top + TILE_ROWS, tl.load(source + ROWS)):
        rows = first + tl.arange(0, ROWS_AT_ONCE)
        old, inside = _pointers(source, base, rows, cols, WORD, VECTORS)
        new, _ = _pointers(target, 0, rows, cols, WORD, VECTORS)
        tl.store(new, tl.load(old, inside), inside)
        first += ROWS_AT_ONCE


@triton.jit(do_not_specialize=range(4))
def _copy(sources: tl.tensor, count: tl.int32, base: tl.int64, targets: tl.tensor) -> None:
    index, top, left = _find_tile(sources, count)
    source, target = sources + index * FIELDS, targets + index * FIELDS
    aligned = tl.load(source + ALIGNED) & tl.load(target + ALIGNED) != 0
    if tl.load(source + WORD_BYTES) == 2:
        if aligned:
            _copy_tile(source, base, target, top, left, tl.int16, True)
        else:
            _copy_tile(source, base, target, top, left, tl.int16, False)
    elif aligned:
        _copy_tile(source, base, target, top, left, tl.int8, True)
    else:
        _copy_tile(source, base, target, top, left, tl.int8, False)


@triton.jit
def _offsets(changes: tl.tensor, index: tl.tensor, present: tl.tensor) -> tl.tensor:
    """In bytes."""
    low, high = tl.load(changes + 3 * index, present, 0), tl.load(changes + 3 * index + 1, present, 0)
    return 2 * (high.to(tl.int64) << 16 | low.to(tl.int64) & 0xFFFF)


@triton.jit
def _first_from(changes: tl.tensor, count: tl.tensor, offset: tl.tensor) -> tl.tensor:
    low, high = count * 0, count
    while low < high:
        middle = (low + high) // 2
        before = _offsets(changes, middle, middle < count) < offset
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
    return low


@triton.jit
def _patch_words(
    target: tl.tensor,
    words: tl.tensor,
    values: tl.tensor,
    present: tl.tensor,
    row_keys: tl.tensor,
    col_keys: tl.tensor,
    write: tl.tensor,
) -> tl.tensor:
    """`words` count from the part's first. Returns what each value adds to the checksum, or 0 if it is written."""
    width = tl.load(target + COLS).to(tl.int32)
    inside = present & (words >= 0) & (words < tl.load(target + ROWS) * width)
    rows, cols = words.to(tl.int32) // width, words.to(tl.int32) % width
    pointers = (_row_addresses(target, rows) + _col_offsets(target, cols)).to(tl.pointer_type(values.dtype))
    tl.store(pointers, values, inside & (write != 0))
    counted = inside & (write == 0)
    keys = tl.load(row_keys + tl.load(target + KEY_ROW) + rows, counted, 0)
    keys *= tl.load(col_keys + tl.load(target + KEY_COL) + cols, counted, 0).to(tl.int64)
    return (values.to(tl.int64) - tl.load(pointers, counted, 0).to(tl.int64)) * keys


@triton.jit(do_not_specialize=range(8))
def _patch(
    packed: tl.tensor,
    targets: tl.tensor,
    changes: tl.tensor,
    count: tl.int32,
    row_keys: tl.tensor,
    col_keys: tl.tensor,
    sums: tl.tensor,
    write: tl.int32,
) -> None:
    """A part's programs take its changes in turns."""
    target, start = targets + tl.program_id(0) * FIELDS, tl.load(packed + tl.program_id(0) * FIELDS + ADDRESS)
    size = tl.load(target + WORD_BYTES)
    stop = _first_from(changes, count, start + tl.load(target + ROWS) * tl.load(target + COLS) * size)
    first = _first_from(changes, count, start) + tl.program_id(1) * CHANGES_AT_ONCE
    moved = tl.zeros([CHANGES_AT_ONCE], tl.int64)
    while first < stop:
        index = first + tl.arange(0, CHANGES_AT_ONCE)
        present = index < stop
        offsets, values = (
            _offsets(changes, index, present) - start,
            tl.load(changes + 3 * index + 2, present, 0),
        )
        if size == 2:
            moved += _patch_words(target, offsets >> 1, values, present, row_keys, col_keys, write)
        else:
            moved += _patch_words(target, offsets, values.to(tl.int8), present, row_keys, col_keys, write)
            moved += _patch_words(
                target, offsets + 1, (values >> 8).to(tl.int8), present, row_keys, col_keys, write
            )
        first += PROGRAMS_FOR_A_PART * CHANGES_AT_ONCE
    tl.atomic_add(sums + tl.load(target + SLOT), tl.sum(moved), write == 0, sem="relaxed")
