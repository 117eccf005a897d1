"""Which part of each tensor each rank of an engine holds. It is the same for every engine of a service.

A tensor counts as a matrix with its last dimension as columns, and a part as rectangles of it.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from rollout.errors import RolloutError
from rollout.models.layout import TensorSpec
from rollout.protocol.manifest import WeightManifest, itemsize

if TYPE_CHECKING:
    from torch import Tensor


Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""A start and a stop in each dimension."""
Sums = NDArray[np.int64]
"""A checksum for each need."""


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


class Corrupt(RolloutError):
    """Weights do not match their checksums."""


def require_checksums(found: WeightManifest, expected: WeightManifest) -> None:
    """Raise `Corrupt` unless each tensor in `found` has the checksum that it has in `expected`."""
    if found == expected:
        return
    right = dict(zip(expected.specs, expected.checksums, strict=True))
    for spec, checksum in zip(found.specs, found.checksums, strict=True):
        if checksum != right.get(spec):
            raise Corrupt(f"{spec.name} does not match its checksum")


class TargetSlice(NamedTuple):
    """A rectangle of a tensor that one rank holds."""

    rank: int
    tensor: int
    rect: Rect


@dataclass(frozen=True)
class EngineSharding:
    """Any two ranks hold a box both or not at all, and the different boxes of a tensor cover it exactly once.

    So the ranks' checksums add up to the tensor's, and an engine can give back all that it was sent.
    """

    specs: tuple[TensorSpec, ...]
    boxes: tuple[tuple[tuple[Box, ...], ...], ...]
    """By rank, then by tensor."""

    @classmethod
    def divide(
        cls, specs: Sequence[TensorSpec], wanted: Sequence[Mapping[str, Sequence[Box]]]
    ) -> EngineSharding:
        """From what each rank asks for. Where that does not add up, the ranks that ask get the whole tensor."""
        adds_up = functools.cache(tiles)
        columns = []
        for index, (name, shape, _) in enumerate(specs):
            asked = [tuple(rank.get(name, ())) for rank in wanted]
            if not any(asked):  # it still counts towards the digest, so one rank keeps it
                asked[index % len(asked)] = (whole(shape),)
            elif not adds_up(frozenset(itertools.chain(*asked)), shape):
                asked = [(whole(shape),) if boxes else () for boxes in asked]
            columns.append(asked)
        return cls(tuple(specs), tuple(zip(*columns, strict=True)))

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)

    @classmethod
    def decode(cls, data: bytes) -> EngineSharding:
        return msgspec.msgpack.decode(zlib.decompress(data), type=cls)

    @property
    def ranks(self) -> int:
        return len(self.boxes)

    @functools.cached_property
    def fingerprint(self) -> int:
        return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(self))

    @functools.cached_property
    def index(self) -> dict[str, int]:
        return {spec.name: index for index, spec in enumerate(self.specs)}

    @functools.cached_property
    def target_slices(self) -> list[TargetSlice]:
        """Those of rank 0, then those of rank 1, and so on."""

        @functools.cache
        def rects(boxes: tuple[Box, ...], shape: Shape) -> list[Rect]:
            return [rect for box in boxes for rect in rects_of(box, shape)]

        return [
            TargetSlice(rank, tensor, rect)
            for rank, share in enumerate(self.boxes)
            for tensor, boxes in enumerate(share)
            for rect in rects(boxes, self.specs[tensor].shape)
        ]

    @functools.cached_property
    def spans(self) -> list[range]:
        """Each rank's positions in `target_slices`."""
        ends = np.searchsorted(
            [target_slice.rank for target_slice in self.target_slices], range(self.ranks + 1)
        ).tolist()
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def nbytes(self, rank: int) -> int:
        target_slices = map(self.target_slices.__getitem__, self.spans[rank])
        return sum(rect.size * itemsize(self.specs[tensor].dtype) for _, tensor, rect in target_slices)

    @functools.cached_property
    def progress(self) -> list[float]:
        """For each tensor, how far through their shares the ranks that hold it are when they reach it.

        Sent in this order, tensors keep every rank busy. In the checkpoint's order the stages of a pipeline would
        receive one after the other.
        """
        totals, reached, found = (
            [*map(self.nbytes, range(self.ranks))],
            [0] * self.ranks,
            [0.0] * len(self.specs),
        )
        for rank, tensor, rect in self.target_slices:
            found[tensor] = max(found[tensor], reached[rank] / totals[rank])
            reached[rank] += rect.size * itemsize(self.specs[tensor].dtype)
        return found

    def manifest(self, sums: Sums, specs: Sequence[TensorSpec]) -> WeightManifest:
        """The manifest of the tensors `specs`, from the checksums of all needs."""
        first, tensors = self._copies
        if len(differing := np.flatnonzero(sums != sums[first])):
            raise Corrupt(f"the ranks' copies of {self.specs[tensors[differing[0]]].name} differ")
        totals = np.zeros(len(self.specs), np.int64)
        np.add.at(totals, tensors, np.where(first == np.arange(len(first)), sums, 0))
        if (key := tuple(specs)) not in self._sorted:
            ordered = tuple(sorted(specs))
            self._sorted[key] = ordered, [self.index[spec.name] for spec in ordered]
        ordered, indices = self._sorted[key]
        return WeightManifest(ordered, tuple(totals.view(np.uint64)[indices].tolist()))

    def verify(self, sums: Sums, manifest: WeightManifest) -> None:
        require_checksums(self.manifest(sums, manifest.specs), manifest)

    @functools.cached_property
    def _sorted(self) -> dict[tuple[TensorSpec, ...], tuple[tuple[TensorSpec, ...], list[int]]]:
        """Each set of tensors that a manifest was made of, in a manifest's order, with their positions here."""
        return {}

    @functools.cached_property
    def _copies(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For each need, the first need of the same rectangle, and its tensor."""
        seen: dict[tuple[int, Rect], int] = {}
        first = [
            seen.setdefault((tensor, rect), index)
            for index, (_, tensor, rect) in enumerate(self.target_slices)
        ]
        return np.array(first, np.intp), np.array(
            [target_slice.tensor for target_slice in self.target_slices], np.intp
        )
