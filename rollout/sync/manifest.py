"""Where each tensor lies in the flat image of a version, and how the image is cut into buckets.

The image holds the tensors in order, each at a multiple of `ALIGN`. It is the format of both the staging
copy and the kept copy, and does not depend on the bucket size. A bucket is a range of it.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rollout.errors import WeightsError
from rollout.models.layout import DRAFT_PREFIX, TensorSpec

FORMAT = 1
ALIGN = 256
BACKEND = "rollout"
"""The receiver's name among vLLM's weight-transfer engines."""
SETTINGS = "rollout_weights"
"""The receiver's key in vLLM's `additional_config`."""


class Slot(NamedTuple):
    """One tensor's place in the image."""

    spec: TensorSpec
    start: int
    nbytes: int


class Bucket(NamedTuple):
    """Neighbouring tensors that travel in one broadcast."""

    first: int
    """The position of its first tensor among all tensors."""
    slots: tuple[Slot, ...]
    start: int
    nbytes: int
    draft: bool


def nbytes_of(spec: TensorSpec) -> int:
    bits = re.search(r"\d+", "8" if spec.dtype == "bool" else spec.dtype)
    if bits is None or int(bits[0]) % 8:
        raise WeightsError(f"{spec.name} has dtype {spec.dtype}, which cannot be sent")
    return math.prod(spec.shape) * int(bits[0]) // 8


def place(specs: Sequence[TensorSpec]) -> tuple[Slot, ...]:
    slots, end = [], 0
    for spec in specs:
        nbytes = nbytes_of(spec)
        start = end + -end % ALIGN if nbytes else end
        slots.append(Slot(spec, start, nbytes))
        end = start + nbytes
    return tuple(slots)


def span(slots: Sequence[Slot]) -> int:
    """The bytes that these neighbours cover, with the padding between them."""
    return slots[-1].start + slots[-1].nbytes - _start(slots) if slots else 0


def _start(slots: Sequence[Slot]) -> int:
    return next((slot.start for slot in slots if slot.nbytes), slots[-1].start)


def cut(slots: Sequence[Slot], bucket_bytes: int) -> tuple[Bucket, ...]:
    """No tensor is split, so a larger one gets a bucket of its own. Policy and draft never share one."""
    runs: list[list[Slot]] = []
    for slot in slots:
        fits = runs and slot.start + slot.nbytes - runs[-1][0].start <= bucket_bytes
        if fits and _is_draft(slot) == _is_draft(runs[-1][0]):
            runs[-1].append(slot)
        else:
            runs.append([slot])
    buckets, first = [], 0
    for run in runs:
        buckets.append(Bucket(first, tuple(run), _start(run), span(run), _is_draft(run[0])))
        first += len(run)
    return tuple(buckets)


def _is_draft(slot: Slot) -> bool:
    return slot.spec.name.startswith(DRAFT_PREFIX)


@dataclass(frozen=True)
class WeightManifest:
    """All that a receiver must know about one version's bytes before they arrive."""

    specs: tuple[TensorSpec, ...]
    checksums: tuple[int, ...]
    """One for each tensor, so that the digest does not depend on the buckets."""
    algorithm: str
    bucket_bytes: int
    format: int = FORMAT

    @cached_property
    def buckets(self) -> tuple[Bucket, ...]:
        return cut(place(self.specs), self.bucket_bytes)

    @cached_property
    def nbytes(self) -> int:
        return sum(map(nbytes_of, self.specs))

    @cached_property
    def file_bytes(self) -> int:
        """The size of the image, and so of the kept copy."""
        return span(place(self.specs))

    @cached_property
    def digest(self) -> str:
        content = json.dumps([self.format, self.algorithm, self.specs, self.checksums])
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightManifest, (self.specs, self.checksums, self.algorithm, self.bucket_bytes, self.format)

    def to_plain(self) -> dict[str, Any]:
        """As data that JSON and msgpack can carry."""
        return {
            "format": self.format,
            "specs": [[name, list(shape), dtype] for name, shape, dtype in self.specs],
            "checksums": list(self.checksums),
            "algorithm": self.algorithm,
            "bucket_bytes": self.bucket_bytes,
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> WeightManifest:
        if plain.get("format") != FORMAT:
            raise WeightsError(f"the weights are in format {plain.get('format')}, and this reads {FORMAT}")
        specs = tuple(TensorSpec(name, tuple(shape), dtype) for name, shape, dtype in plain["specs"])
        return cls(specs, tuple(plain["checksums"]), plain["algorithm"], plain["bucket_bytes"])
