"""The product of a large float32 weight and a decoding batch. It is compiled at its first use.

BLAS waits for each part of the weight to come from memory. This asks for the next part while it multiplies.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

SHAPES = {"AVX512": (8, 32), "AVX2": (4, 16)}
"""A tile of the result, in rows of the weight and rows of the batch. Its sums fill half of the registers."""


def product(x: Tensor, weight: Tensor, height: int, width: int) -> Tensor:
    """`x @ weight.T`. The weight is contiguous, and has a multiple of `height` rows."""
    out = np.empty((len(x), len(weight)), np.float32)
    _compiled(height, width)(x.contiguous().numpy(), weight.detach().numpy(), out)
    return torch.from_numpy(out)


def _tile_product(height: int, width: int) -> Any:
    @intrinsic
    def multiply(_: Any, weight: Any, columns: Any, out: Any) -> Any:
        """`out = weight @ columns`, for contiguous `[height, depth]` and `[depth, width]`."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            left, right, result = (
                context.make_array(kind)(context, builder, arg)
                for kind, arg in zip(signature.args, args, strict=True)
            )
            depth, word, line = (
                builder.extract_value(right.shape, 0),
                ir.IntType(32),
                ir.VectorType(ir.FloatType(), width),
            )
            hint = ir.FunctionType(ir.VoidType(), [left.data.type, word, word, word])
            prefetch = cgutils.get_or_insert_function(builder.module, hint, "llvm.prefetch.p0")
            lines_in, lines_out = (builder.bitcast(each.data, line.as_pointer()) for each in (right, result))
            rows = [
                builder.gep(left.data, [builder.mul(depth, depth.type(row))]) for row in range(height + 1)
            ]
            sums = [cgutils.alloca_once_value(builder, line(None)) for _ in range(height)]
            with cgutils.for_range(builder, depth) as loop:
                ahead = builder.gep(rows[height], [builder.mul(loop.index, depth.type(height))])
                builder.call(
                    prefetch, [ahead, word(0), word(2), word(1)]
                )  # past the weight's end it does nothing
                batch = builder.load(builder.gep(lines_in, [loop.index]), align=4)
                for row, total in zip(rows, sums, strict=False):
                    one = builder.insert_element(
                        line(None), builder.load(builder.gep(row, [loop.index])), word(0)
                    )
                    spread = builder.shuffle_vector(one, one, ir.VectorType(word, width)(None))
                    term = builder.fmul(spread, batch, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
            for number, total in enumerate(sums):
                builder.store(builder.load(total), builder.gep(lines_out, [word(number)]), align=4)

        return numba.void(weight, columns, out), generate

    return multiply


@cache
def _compiled(height: int, width: int) -> Any:
    tile_product = _tile_product(height, width)

    @numba.njit(nogil=True)
    def run(x: Any, weight: Any, out: Any) -> None:
        columns = np.zeros((-(-len(x) // width), x.shape[1], width), np.float32)
        for row in range(len(x)):
            for col in range(x.shape[1]):
                columns[row // width, col, row % width] = x[row, col]
        tile = np.empty((height, width), np.float32)
        for top in range(0, len(weight), height):
            for part in range(len(columns)):
                tile_product(weight[top : top + height], columns[part], tile)
                for row in range(min(width, len(x) - part * width)):
                    line = out[part * width + row, top : top + height]
                    for step in range(height):
                        line[step] = tile[step, row]

    return run
