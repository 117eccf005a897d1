"""Reads a kept copy of format 1: whole tensors in the manifest's order, each at a multiple of 256 bytes."""

from __future__ import annotations

import os
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from rollout.sync.manifest import WeightManifest, nbytes_of
from rollout.sync.shares import Corrupt

_ALIGN = 256
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_CHUNK = 1 << 19


def read_tensors(path: str, manifest: WeightManifest) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, once it has matched its checksum."""
    with open(path, "rb") as file:
        for spec, expected in zip(manifest.specs, manifest.checksums, strict=True):
            data = torch.empty(nbytes_of(spec), dtype=torch.uint8)
            if len(data):
                file.seek(-file.tell() % _ALIGN, os.SEEK_CUR)
            if (
                file.readinto(data.numpy().data) < len(data)
                or _checksum(manifest.algorithm, data) != expected
            ):
                raise Corrupt(f"{spec.name} does not match its checksum")
            yield spec.name, data.view(getattr(torch, spec.dtype)).view(spec.shape)


def _checksum(algorithm: str, data: Tensor) -> int:
    """A trainer on a host used xxh3. One on a GPU summed each 8-byte word, scrambled with its position."""
    if algorithm == "xxh3":
        return xxhash.xxh3_64_intdigest(data.numpy().data)
    total = len(data)
    for start in range(0, len(data), _CHUNK):
        chunk = data[start : start + _CHUNK]
        words = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 8)]).view(torch.int64)
        mixed = words + torch.arange(start // 8 + 1, start // 8 + 1 + len(words)) * _STEP
        low, high = mixed.view(torch.int32).view(-1, 2).unbind(1)
        low ^= high
        for multiplier in _MULTIPLIERS:
            mixed *= multiplier
            low ^= high
        total += int(mixed.sum())
    return total % 2**64
