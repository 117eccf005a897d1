"""`mix64`, the 64-bit checksum of weights. It catches accidents, not forgeries.

It is the wrapping sum of each 16-bit word times a key of its row and a key of its column. Words are signed, and the
words of an 8-bit tensor are its bytes. So the checksums of a tensor's parts add up to its own, however it is cut, and
a changed word moves the sum by a known amount. Row keys are odd and column keys are never zero, so a change within one
word always shows. `rollout.sync.table` computes it.
"""

from __future__ import annotations

import torch
from torch import Tensor

# As signed 64-bit numbers: the golden ratio, and SplitMix64's two multipliers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)

_keys: dict[torch.device, tuple[Tensor, Tensor]] = {}


def keys(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The 64-bit keys of at least `count` rows, and the 32-bit keys of as many columns. Any stream may read them."""
    both = _keys.get(device)  # another thread may replace it
    if both is None or len(both[0]) < count:
        index = torch.arange(1, max(2 * count, 1 << 12) + 1, device="cpu")
        rows, cols = index * _STEP, index
        for multiplier in _MULTIPLIERS:
            rows = (rows ^ ((rows >> 32) & 0xFFFFFFFF)) * multiplier
            cols = ((cols ^ (cols >> 16)) * (multiplier & 0x7FFFFFFF)) & 0xFFFFFFFF  # one to one
        rows, cols = (rows ^ ((rows >> 32) & 0xFFFFFFFF)) | 1, (cols ^ (cols >> 16)).to(torch.int32)
        both = _keys[device] = rows.to(device), cols.to(device)
    return both
