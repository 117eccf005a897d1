"""Parts of tensors. A tensor counts as a matrix with its last dimension as columns, and a part as rectangles of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A start and a stop in each dimension."""


class Rect(NamedTuple):
    """Some neighbouring rows and columns of a tensor's matrix."""

    row: int
    rows: int
    col: int
    cols: int

    @property
    def size(self) -> int:
        return self.rows * self.cols

    def overlap(self, other: Rect) -> Rect | None:
        row, col = max(self.row, other.row), max(self.col, other.col)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        cols = min(self.col + self.cols, other.col + other.cols) - col
        return Rect(row, rows, col, cols) if rows > 0 and cols > 0 else None

    def split(self, most: int) -> Iterator[Rect]:
        """Rectangles of at most `most` elements, with whole rows where a row fits."""
        rows, cols = max(most // self.cols, 1), min(most, self.cols)
        for row, col in itertools.product(range(0, self.rows, rows), range(0, self.cols, cols)):
            yield Rect(self.row + row, min(rows, self.rows - row), self.col + col, min(cols, self.cols - col))

    def within(self, outer: Rect, block: Tensor) -> Tensor:
        """This rectangle's elements of `block`, which holds those of `outer`."""
        if self == outer:
            return block
        row, col = self.row - outer.row, self.col - outer.col
        return block[row : row + self.rows, col : col + self.cols]


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(itertools.starmap(slice, box))


def rects_of(box: Box, shape: Shape) -> list[Rect]:
    """A box of a matrix is one rectangle. With more dimensions it may be many, such as one for each expert."""
    if 0 in extent(box):
        return []
    if len(shape) < 2:
        start, stop = box[0] if box else (0, 1)
        return [Rect(0, 1, start, stop - start)]
    cut = _last_cut(box, shape)
    steps = [math.prod(shape[dim + 1 : -1]) for dim in range(cut + 1)]
    rows, (col, stop) = extent(box)[cut] * steps[cut], box[-1]
    corners = itertools.product(*itertools.starmap(range, box[:cut]), [box[cut][0]])
    return [Rect(sum(map(int.__mul__, corner, steps)), rows, col, stop - col) for corner in corners]


def blocks_of(tensor: Tensor, box: Box, shape: Shape) -> list[Tensor]:
    """One matrix for each of `rects_of`, from a tensor that holds the box. They are views if its strides allow."""
    if 0 in extent(box):
        return []
    if len(shape) < 2:
        return [tensor.reshape(1, -1)]
    outer = itertools.product(*map(range, tensor.shape[: _last_cut(box, shape)]))
    return [(tensor[index] if index else tensor).reshape(-1, tensor.shape[-1]) for index in outer]


def _last_cut(box: Box, shape: Shape) -> int:
    """The innermost of the row dimensions that the box does not span."""
    return max((dim for dim in range(len(shape) - 1) if box[dim] != (0, shape[dim])), default=0)


def tiles(boxes: Iterable[Box], shape: Shape) -> bool:
    """Whether the boxes cover each element exactly once."""
    rects = sorted(rect for box in boxes for rect in rects_of(box, shape))
    reaching: Sequence[Rect] = ()
    for rect in rects:
        reaching = [other for other in reaching if other.row + other.rows > rect.row]
        if any(map(rect.overlap, reaching)):
            return False
        reaching.append(rect)
    return sum(rect.size for rect in rects) == math.prod(shape)
