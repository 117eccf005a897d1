"""The product of a few rows and a large weight, compiled at its first use.

BLAS copies the weight before it starts, and torch's bfloat16 fallback reads it once for each row. This reads it once.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from .elements import KINDS, at, kernel, narrow, widen

_ROWS = 4
"""Rows that share one pass over two of the weight's. Their eight sums stay in registers."""


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, summed in float32. All have one dtype, and the weight and the bias are contiguous."""
    x, (outputs, depth) = x.contiguous(), weight.shape
    out = x.new_empty(*x.shape[:-1], outputs)
    addresses = x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()
    _product(*addresses, x.numel() // depth, depth, outputs, KINDS[x.dtype])
    return out


@kernel
def _product(
    x_at: int, weight_at: int, bias_at: int, out_at: int, rows: int, depth: int, outputs: int, kind: Any
) -> None:
    given, weight, bias, out = at(x_at, kind), at(weight_at, kind), at(bias_at, kind), at(out_at, kind)
    x, half, last = np.empty((rows, depth), np.float32), (outputs + 1) // 2, rows - 1
    for row in range(rows):
        for col in range(depth):
            x[row, col] = widen(given[row * depth + col])
    for upper in range(half):
        lower = min(upper + half, outputs - 1)  # two straight runs through memory are prefetched best
        for r0 in range(0, rows, _ROWS):
            r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
            a0 = a1 = a2 = a3 = widen(bias[upper]) if bias_at else np.float32(0)
            b0 = b1 = b2 = b3 = widen(bias[lower]) if bias_at else np.float32(0)
            for col in range(depth):
                a, b = widen(weight[upper * depth + col]), widen(weight[lower * depth + col])
                x0, x1, x2, x3 = x[r0, col], x[r1, col], x[r2, col], x[r3, col]
                a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
                b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
            for row, a, b in ((r0, a0, b0), (r1, a1, b1), (r2, a2, b2), (r3, a3, b3)):
                out[row * outputs + upper], out[row * outputs + lower] = narrow(a, kind), narrow(b, kind)
