"""Sampling whose randomness is a pure function of a request's seed and the token's position."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """One number in [0, 1) for each pair of seed and position."""
    stream = _mix(seeds.astype(np.uint64) + _GOLDEN)
    bits = _mix(stream + (positions.astype(np.uint64) + np.uint64(1)) * _GOLDEN)
    return (bits >> np.uint64(11)) * 2.0**-53


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_unused: object,
) -> Tensor:
    """Draw one token for each row."""
    heat = temperature[slots]
    logits = logits.float()
    if apply_temperature:
        logits = logits / torch.where(heat > 0, heat, 1.0)[:, None]
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    point = torch.from_numpy(uniform(seeds[slots].numpy(), positions.numpy()))[:, None] * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, point, right=True)[:, 0].clamp_max(logits.shape[1] - 1)
    return torch.where(heat > 0, drawn, logits.argmax(-1))
