"""64-bit checksums of byte tensors. They catch accidents, not forgeries.

`xxh3` is for host memory. `mix64` is made of torch ops, so that bytes on a GPU never visit the host.
Either one can be computed on any device, since the two ends of a push may differ.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import xxhash

# Odd constants, as signed 64-bit numbers: the golden ratio, and SplitMix64's two multipliers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)

_HOST_CHUNK = 1 << 19
_DEVICE_CHUNK = 1 << 23


def algorithm_for(device: torch.device) -> str:
    return "xxh3" if device.type == "cpu" else "mix64"


def checksums(algorithm: str, parts: Sequence[torch.Tensor]) -> list[int]:
    """One unsigned checksum for each flat uint8 tensor. Waits for the device once."""
    if algorithm == "xxh3":
        return [_xxh3(part) for part in parts]
    return [value % 2**64 for value in torch.stack([_mix64(part) for part in parts]).tolist()]


def _xxh3(data: torch.Tensor) -> int:
    if data.is_cpu:
        return xxhash.xxh3_64_intdigest(data.numpy().data)
    state = xxhash.xxh3_64()
    for chunk in data.split(_DEVICE_CHUNK):
        state.update(chunk.cpu().numpy().data)
    return state.intdigest()


def _mix64(data: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of every 8-byte word, each scrambled with its position.

    Scrambling is one-to-one, so a change within one word always shows. It is not linear, so changes in
    several words do not cancel, as two sign flips do in a weighted sum.
    """
    total = torch.full((), len(data), dtype=torch.int64, device=data.device)
    size = _HOST_CHUNK if data.is_cpu else _DEVICE_CHUNK
    for start in range(0, len(data), size):
        words = _words(data[start : start + size])
        mixed = torch.arange(start // 8 + 1, start // 8 + 1 + len(words), device=data.device)
        torch.add(words, mixed, alpha=_STEP, out=mixed)
        low, high = mixed.view(torch.int32).view(-1, 2).unbind(1)
        low ^= high
        for multiplier in _MULTIPLIERS:
            mixed *= multiplier
            low ^= high
        total += mixed.sum()
    return total


def _words(chunk: torch.Tensor) -> torch.Tensor:
    if len(chunk) % 8 or chunk.storage_offset() % 8 or chunk.data_ptr() % 8:
        chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 8)])
    return chunk.view(torch.int64)
