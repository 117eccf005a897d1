"""The noise that the engines' samplers draw tokens with. It depends on a sample's seed and a position alone.

A sampler holds a race. Each token gets an exponentially distributed time, which is divided by its probability, and
the least time wins. The position is that of the token before the one that is drawn. Saved runs are replayed with
these formulas, so a sampler that draws in another way needs another name.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

CPU = "cpu-race-1"
"""The CPU plugin's `torch` runner."""
VLLM = "vllm-murmur3"
"""vLLM's own Gumbel kernel, on a GPU or under the `triton` runner."""
SAMPLERS = (CPU, VLLM)

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def cpu_race_times(
    seeds: NDArray[np.int64], positions: NDArray[np.int64], vocab: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each row: the times of the runs of tokens that the vocabulary is cut into, and of the places in a run."""
    width = math.isqrt(vocab - 1) + 1
    streams = _splitmix(_splitmix(seeds.astype(np.uint64) + _GOLDEN) + positions.astype(np.uint64) * _GOLDEN)
    bits = _splitmix(streams[:, None] + np.arange(1, 2 * width + 1, dtype=np.uint64) * _GOLDEN)
    times = -np.log(((bits >> np.uint64(12)).astype(np.int64) + 0.5) * 2.0**-52)
    return times[:, : -(-vocab // width)], times[:, width:]


def vllm_race_times(
    seeds: NDArray[np.int64], positions: NDArray[np.int64], tokens: NDArray[np.int64]
) -> NDArray[np.float64]:
    """The times of each row's `tokens`: MurmurHash3 of the seed's two halves, the position and the token."""
    state = np.zeros((len(seeds), 1), np.uint32)
    for word in (seeds[:, None], seeds[:, None] >> 32, positions[:, None], tokens):
        block = _rotate(word.astype(np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
        state = _rotate(state ^ block, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(16)  # the length in bytes
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> np.uint32(shift))) * np.uint32(factor)
    return -np.log1p(-(state + 0.5) * 2.0**-32)


def _splitmix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _rotate(x: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    return (x << np.uint32(bits)) | (x >> np.uint32(32 - bits))
