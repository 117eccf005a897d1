"""RMS norm in one pass, compiled at its first use. In torch it is eight calls, twice in each layer."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .elements import KINDS, at, kernel, narrow, widen


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The weight is contiguous, and has the dtype of `x`. As in vLLM, it scales values that are already rounded."""
    out, width = torch.empty_like(x := x.contiguous()), x.shape[-1]
    _rms_norm(
        x.data_ptr(), weight.data_ptr(), out.data_ptr(), x.numel() // width, width, epsilon, KINDS[x.dtype]
    )
    return out


@kernel
def _rms_norm(
    x_at: int, weight_at: int, out_at: int, rows: int, width: int, epsilon: float, kind: Any
) -> None:
    x, weight, out = at(x_at, kind), at(weight_at, kind), at(out_at, kind)
    for first in range(0, rows * width, width):
        squares = np.float32(0)
        for col in range(width):
            squares += widen(x[first + col]) * widen(x[first + col])
        factor = np.float32(1 / np.sqrt(squares / width + epsilon))
        for col in range(width):
            normed = widen(narrow(widen(x[first + col]) * factor, kind))
            out[first + col] = narrow(normed * widen(weight[col]), kind)
