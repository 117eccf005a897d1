"""The product of a large float32 weight and a decoding batch, for AVX-512. It is compiled at its first use.

BLAS waits for each part of the weight to come from memory. This asks for the next part while it multiplies.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

HEIGHT, WIDTH = 8, 32
"""A tile of the result, in rows of the weight and rows of the batch. Its sums fill half of the registers."""


@intrinsic
def _tile(_: Any, weight: Any, columns: Any, out: Any) -> Any:
    """`out = weight @ columns`, for contiguous `[HEIGHT, depth]` and `[depth, WIDTH]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left, right, result = (
            context.make_array(kind)(context, builder, arg)
            for kind, arg in zip(signature.args, args, strict=True)
        )
        depth, word, line = (
            builder.extract_value(right.shape, 0),
            ir.IntType(32),
            ir.VectorType(ir.FloatType(), WIDTH),
        )
        hint = ir.FunctionType(ir.VoidType(), [left.data.type, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, hint, "llvm.prefetch.p0")
        lines_in, lines_out = (builder.bitcast(each.data, line.as_pointer()) for each in (right, result))
        rows = [builder.gep(left.data, [builder.mul(depth, depth.type(row))]) for row in range(HEIGHT + 1)]
        sums = [cgutils.alloca_once_value(builder, line(None)) for _ in range(HEIGHT)]
        with cgutils.for_range(builder, depth) as loop:
            ahead = builder.gep(rows[HEIGHT], [builder.mul(loop.index, depth.type(HEIGHT))])
            builder.call(
                prefetch, [ahead, word(0), word(2), word(1)]
            )  # past the weight's end it does nothing
            batch = builder.load(builder.gep(lines_in, [loop.index]), align=4)
            for row, total in zip(rows, sums, strict=False):
                one = builder.insert_element(
                    line(None), builder.load(builder.gep(row, [loop.index])), word(0)
                )
                spread = builder.shuffle_vector(one, one, ir.VectorType(word, WIDTH)(None))
                term = builder.fmul(spread, batch, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for number, total in enumerate(sums):
            builder.store(builder.load(total), builder.gep(lines_out, [word(number)]), align=4)

    return numba.void(weight, columns, out), generate


@numba.njit(nogil=True)
def product(x: Any, weight: Any, out: Any) -> None:
    """`out = x @ weight.T`. The weight is contiguous, and has a multiple of `HEIGHT` rows."""
    columns = np.zeros((-(-len(x) // WIDTH), x.shape[1], WIDTH), np.float32)
    for row in range(len(x)):
        for col in range(x.shape[1]):
            columns[row // WIDTH, col, row % WIDTH] = x[row, col]
    tile = np.empty((HEIGHT, WIDTH), np.float32)
    for top in range(0, len(weight), HEIGHT):
        for part in range(len(columns)):
            _tile(weight[top : top + HEIGHT], columns[part], tile)
            for row in range(min(WIDTH, len(x) - part * WIDTH)):
                line = out[part * WIDTH + row, top : top + HEIGHT]
                for step in range(HEIGHT):
                    line[step] = tile[step, row]
