"""What the compiled kernels share: they take tensors by address, in float32 or bfloat16, and compute in float32.

A decoding step makes hundreds of calls on a few rows each, and NumPy views would cost more than many of them.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic

KINDS = {torch.float32: np.float32(0), torch.bfloat16: np.uint16(0)}
"""A kernel is compiled for the type of this argument."""
kernel = numba.njit(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
_WORD = ir.IntType(32)


@intrinsic
def at(_: Any, address: Any, kind: Any) -> Any:
    """The elements at an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(kind)(numba.int64, kind), generate


@intrinsic
def widen(_: Any, value: Any) -> Any:
    """An element as a float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if value == numba.float32:
            return args[0]
        return builder.bitcast(builder.shl(builder.zext(args[0], _WORD), _WORD(16)), ir.FloatType())

    return numba.float32(value), generate


@intrinsic
def narrow(_: Any, value: Any, kind: Any) -> Any:
    """A float32 as an element. It rounds as torch does: to the nearest, ties to even, and NaN stays NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if kind == numba.float32:
            return args[0]
        bits = builder.bitcast(args[0], _WORD)
        odd = builder.and_(builder.lshr(bits, _WORD(16)), _WORD(1))
        rounded = builder.lshr(builder.add(bits, builder.add(odd, _WORD(0x7FFF))), _WORD(16))
        is_nan = builder.icmp_unsigned(">", builder.and_(bits, _WORD(0x7FFF_FFFF)), _WORD(0x7F80_0000))
        return builder.trunc(builder.select(is_nan, _WORD(0x7FC0), rounded), ir.IntType(16))

    return kind(numba.float32, kind), generate
