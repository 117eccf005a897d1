"""What identifies one version's weights: each tensor's name, shape, dtype and checksum."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from rollout.errors import WeightsError
from rollout.models.layout import TensorSpec

FORMAT = 2
"""Of the checksums, and of the messages and files that carry weights."""
_DIGEST_PREFIX = '[2, "mix64"'
"""Stored trajectories carry digests, so the text that is hashed must never change."""
TAG_LENGTH = 8
Transport = Literal["nccl", "ipc", "shm", "gloo"]
"""Fastest first. `ipc` is CUDA IPC, and `shm` is its twin in host memory."""
BACKEND = "rollout"
"""The receiver's name among vLLM's weight-transfer engines."""
SETTINGS = "rollout_weights"
"""The receiver's key in vLLM's `additional_config`."""


@functools.cache
def itemsize(dtype: str) -> int:
    bits = re.search(r"\d+", "8" if dtype == "bool" else dtype)
    if bits is None or int(bits[0]) % 8:
        raise WeightsError(f"a tensor of dtype {dtype} cannot be sent")
    return int(bits[0]) // 8


def nbytes_of(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * itemsize(spec.dtype)


def layout_tag(specs: Iterable[TensorSpec]) -> str:
    """Identifies the names, shapes and dtypes."""
    return _hash(sorted(specs))[:TAG_LENGTH]


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@functools.lru_cache(4)
def _outline(specs: tuple[TensorSpec, ...]) -> tuple[str, str, int]:
    """Their tag, their JSON and their size. Those of a mixture of experts take 0.1 s, and tokens wait for a digest."""
    return layout_tag(specs), json.dumps(specs), sum(map(nbytes_of, specs))


@dataclass(frozen=True)
class WeightManifest:
    """One version's tensors, with a checksum for each. It does not depend on how they were sharded or sent."""

    specs: tuple[TensorSpec, ...]
    checksums: tuple[int, ...]

    @classmethod
    def of(cls, checksums: Mapping[TensorSpec, int]) -> WeightManifest:
        specs = tuple(sorted(checksums))
        return cls(specs, tuple(checksums[spec] for spec in specs))

    @functools.cached_property
    def nbytes(self) -> int:
        return _outline(self.specs)[2]

    @functools.cached_property
    def digest(self) -> str:
        """It begins with the `layout_tag`, so that other weights can be told from another naming of the same."""
        tag, specs, _ = _outline(self.specs)
        text = f"{_DIGEST_PREFIX}, {specs}, {json.dumps(self.checksums)}]"
        return (tag + hashlib.sha256(text.encode()).hexdigest())[:32]

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> WeightManifest:
        return msgspec.msgpack.decode(data, type=cls)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle is slow on the many specs of a mixture of experts, and a commit passes them on twice."""
        return _unpickle, (self.encode(),)


def _unpickle(data: bytes) -> WeightManifest:
    """Ray would pickle a class method by value, which takes a search through every loaded module."""
    return WeightManifest.decode(data)
