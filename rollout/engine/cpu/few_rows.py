"""The product of a few rows and a large weight, compiled at its first use.

BLAS copies the weight before it starts, and torch's bfloat16 fallback reads it once for each row. This reads it once.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

_ROWS = 4
"""Rows that share one pass over two of the weight's. Their eight sums stay in registers."""


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32. The weight is a contiguous float32 or bfloat16 matrix."""
    wide, out = x.float().contiguous().numpy(), np.empty((len(x), len(weight)), np.float32)
    bits = weight.detach().view(torch.uint16 if weight.dtype == torch.bfloat16 else torch.float32)
    _product(wide, bits.numpy(), out)
    return torch.from_numpy(out)


@intrinsic
def widen(_: Any, value: Any) -> Any:
    """A float32 as it is, or the one whose upper half is these 16 bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if value == numba.float32:
            return args[0]
        word = ir.IntType(32)
        return builder.bitcast(builder.shl(builder.zext(args[0], word), word(16)), ir.FloatType())

    return numba.float32(value), generate


@numba.njit(nogil=True, fastmath={"reassoc", "contract"})
def _product(x: Any, weight: Any, out: Any) -> None:
    half, last = (len(weight) + 1) // 2, len(x) - 1
    for upper in range(half):
        lower = min(upper + half, len(weight) - 1)  # two straight runs through memory are prefetched best
        for r0 in range(0, len(x), _ROWS):
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = np.float32(0)
            for col in range(x.shape[1]):
                a, b = widen(weight[upper, col]), widen(weight[lower, col])
                x0, x1, x2, x3 = x[r0, col], x[r1, col], x[r2, col], x[r3, col]
                a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
                b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
            out[r0, upper], out[r1, upper], out[r2, upper], out[r3, upper] = a0, a1, a2, a3
            out[r0, lower], out[r1, lower], out[r2, lower], out[r3, lower] = b0, b1, b2, b3
