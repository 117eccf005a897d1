"""Which part of each tensor each rank of an engine holds. It is the same for every engine of a service."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from rollout.errors import RolloutError
from rollout.models.layout import TensorSpec
from rollout.sync.geometry import Box, Rect, Shape, rects_of, tiles, whole
from rollout.sync.manifest import WeightManifest, itemsize

Sums = NDArray[np.int64]
"""A checksum for each need."""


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


class Need(NamedTuple):
    """A rectangle of a tensor that one rank holds."""

    rank: int
    tensor: int
    rect: Rect


@dataclass(frozen=True)
class Shares:
    """Any two ranks hold a box both or not at all, and the different boxes of a tensor cover it exactly once.

    So the ranks' checksums add up to the tensor's, and an engine can give back all that it was sent.
    """

    specs: tuple[TensorSpec, ...]
    boxes: tuple[tuple[tuple[Box, ...], ...], ...]
    """By rank, then by tensor."""

    @classmethod
    def divide(cls, specs: Sequence[TensorSpec], wanted: Sequence[Mapping[str, Sequence[Box]]]) -> Shares:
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
    def decode(cls, data: bytes) -> Shares:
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
    def needs(self) -> list[Need]:
        """Those of rank 0, then those of rank 1, and so on."""

        @functools.cache
        def rects(boxes: tuple[Box, ...], shape: Shape) -> list[Rect]:
            return [rect for box in boxes for rect in rects_of(box, shape)]

        return [
            Need(rank, tensor, rect)
            for rank, share in enumerate(self.boxes)
            for tensor, boxes in enumerate(share)
            for rect in rects(boxes, self.specs[tensor].shape)
        ]

    @functools.cached_property
    def spans(self) -> list[range]:
        """Each rank's positions in `needs`."""
        ends = np.searchsorted([need.rank for need in self.needs], range(self.ranks + 1)).tolist()
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def nbytes(self, rank: int) -> int:
        needs = map(self.needs.__getitem__, self.spans[rank])
        return sum(rect.size * itemsize(self.specs[tensor].dtype) for _, tensor, rect in needs)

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
        for rank, tensor, rect in self.needs:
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
        first = [seen.setdefault((tensor, rect), index) for index, (_, tensor, rect) in enumerate(self.needs)]
        return np.array(first, np.intp), np.array([need.tensor for need in self.needs], np.intp)
